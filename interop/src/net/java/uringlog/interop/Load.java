package uringlog.interop;

import java.util.Arrays;
import java.util.Random;
import java.util.concurrent.Semaphore;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.Message;

/** The load of {@code uringlog bench --connect} from RocketMQ's own producer: 1 KiB bodies with a tag and a key. */
public final class Load {
    private static final int MAX_SAMPLES = 8 << 20;

    private final long[] nanos = new long[MAX_SAMPLES];
    private final AtomicInteger samples = new AtomicInteger();
    private final AtomicInteger errors = new AtomicInteger();

    private Load() {}

    /** Takes the address for route lookups, the sends in flight, and the seconds to warm up and to measure. Prints JSON. */
    public static void main(String[] arguments) {
        try {
            var producer = new Clients(arguments[0]).producer();
            int inFlight = Integer.parseInt(arguments[1]);
            new Load().run(producer, inFlight, Double.parseDouble(arguments[2]));
            System.out.println(new Load().run(producer, inFlight, Double.parseDouble(arguments[3])));
        } catch (Exception failure) {
            failure.printStackTrace();
            Runtime.getRuntime().halt(1);
        }
        Runtime.getRuntime().halt(0);
    }

    private String run(DefaultMQProducer producer, int inFlight, double seconds) throws Exception {
        var body = new byte[1024];
        new Random(1).nextBytes(body);
        var window = new Semaphore(inFlight);
        long start = System.nanoTime();
        for (int key = 0; System.nanoTime() - start < seconds * 1e9 && key < MAX_SAMPLES; key++) {
            window.acquire();
            long began = System.nanoTime();
            producer.send(new Message("bench-0", "load", Integer.toHexString(key), body), new SendCallback() {
                @Override
                public void onSuccess(SendResult result) {
                    if (result.getSendStatus() == SendStatus.SEND_OK) {
                        nanos[samples.getAndIncrement()] = System.nanoTime() - began;
                    } else {
                        errors.incrementAndGet();
                    }
                    window.release();
                }

                @Override
                public void onException(Throwable failure) {
                    errors.incrementAndGet();
                    window.release();
                }
            });
        }
        window.acquire(inFlight);
        double rate = samples.get() * 1e9 / (System.nanoTime() - start);
        long[] sorted = Arrays.stream(nanos, 0, Math.max(1, samples.get())).sorted().toArray();
        return "{\"msgs_per_sec\":" + rate + ",\"errors\":" + errors + ",\"ack_us\":{\"p50\":" + sorted[sorted.length / 2] / 1e3
                + ",\"p99\":" + sorted[(int) (sorted.length * 0.99)] / 1e3 + "}}";
    }
}
