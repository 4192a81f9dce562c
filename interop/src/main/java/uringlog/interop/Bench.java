package uringlog.interop;

import com.google.gson.Gson;
import com.sun.jna.Native;
import com.sun.jna.NativeLong;
import java.io.BufferedReader;
import java.io.InputStreamReader;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.HexFormat;
import java.util.Map;
import java.util.Properties;
import java.util.Random;
import java.util.concurrent.CompletableFuture;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import java.util.zip.CRC32;
import org.apache.rocketmq.store.PutMessageResult;
import org.apache.rocketmq.store.util.LibC;

/**
 * RocketMQ's store under the load of {@code uringlog bench}: 8 queues, one tag and one key for each message.
 *
 * <p>Each line of input is one run, as {@code name=value} words, and gets one line of JSON. So one JVM serves many
 * runs, and its JIT is warm. Words that are not the workload's are settings of the store.
 */
public final class Bench {
    private static final int QUEUES = 8;
    /** Multiplying a message's number by this scatters the keys over the index, as {@code uringlog bench} does. */
    private static final long SCATTER = 0x9E3779B97F4A7C15L;
    private static final HexFormat HEX = HexFormat.of();

    private final Properties run;
    private final Broker broker;
    /** RocketMQ allocates a large buffer for each new thread, so the warm-up's threads also run the timed phase. */
    private final ExecutorService producers;
    private final byte[] body;
    private final AtomicLong keys = new AtomicLong();
    private final AtomicLong done = new AtomicLong();
    private final AtomicLong errors = new AtomicLong();
    private final AtomicInteger samples = new AtomicInteger();
    private final long[] appendNanos;
    private final long[] ackNanos;

    private Bench(Properties run) throws Exception {
        this.run = run;
        broker = new Broker(Path.of(run.getProperty("dir")), run);
        producers = Executors.newFixedThreadPool((int) number("threads"));
        body = new byte[(int) number("size")];
        new Random(1).nextBytes(body);
        appendNanos = new long[(int) (number("rate") * (number("seconds") + number("warmup") + 1))];
        ackNanos = new long[appendNanos.length];
    }

    /** Takes no arguments. */
    public static void main(String[] arguments) {
        try {
            var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
            for (String line; (line = input.readLine()) != null; ) {
                var run = new Properties();
                Arrays.stream(line.split(" ")).map(word -> word.split("=", 2)).forEach(pair -> run.setProperty(pair[0], pair[1]));
                var bench = new Bench(run);
                Map<String, Object> result = bench.measure();
                bench.producers.shutdown();
                bench.closeWithoutPause();
                // This unmaps the files, so that deleting them returns their space.
                bench.broker.store.getCommitLog().destroy();
                System.gc();
                System.out.println(new Gson().toJson(result));
            }
        } catch (Exception failure) {
            failure.printStackTrace();
        }
        Runtime.getRuntime().halt(0);
    }

    /** The store's shutdown begins with a sleep of 1 to 3 s. A pending interrupt ends it, and the rest goes on. */
    private void closeWithoutPause() {
        Thread.currentThread().interrupt();
        broker.close();
        Thread.interrupted();
    }

    private double number(String name) {
        return Double.parseDouble(run.getProperty(name, "0"));
    }

    private Map<String, Object> measure() throws Exception {
        phase(number("warmup"));
        double rate = phase(number("seconds"));
        if (number("read") > 0) {
            read();
            double cached = read();
            return Map.of("cached", cached, "cold", readCold());
        }
        return Map.of("msgs_per_sec", rate, "errors", errors.get(), "append_us", percentiles(appendNanos), "ack_us", percentiles(ackNanos));
    }

    /** Returns messages per second, up to the moment when all are flushed and dispatched. */
    private double phase(double seconds) throws Exception {
        done.set(0);
        samples.set(0);
        long start = System.nanoTime();
        var running = new CompletableFuture<?>[(int) number("threads")];
        Runnable producer = () -> produce(start, start + (long) (seconds * 1e9));
        Arrays.setAll(running, id -> CompletableFuture.runAsync(producer, producers));
        retainUntil(CompletableFuture.allOf(running));
        long end = Long.MIN_VALUE;
        for (long flushed; (flushed = broker.store.flush()) != end; ) {
            end = flushed;
        }
        broker.awaitDispatch();
        return done.get() * 1e9 / (System.nanoTime() - start);
    }

    private void retainUntil(CompletableFuture<Void> finished) throws Exception {
        while (true) {
            try {
                finished.get(10, TimeUnit.MILLISECONDS);
                return;
            } catch (TimeoutException stillRunning) {
                long stored = broker.store.getMaxPhyOffset() - broker.store.getMinPhyOffset();
                if (number("retain") > 0 && stored > number("retain")) {
                    broker.expire(1);
                }
            }
        }
    }

    private void produce(long start, long end) {
        int inFlight = (int) number("inflight");
        double rate = number("rate");
        long limit = number("read") > 0 ? (long) number("read") : Long.MAX_VALUE;
        var window = new Semaphore(inFlight);
        for (long slot = 0; System.nanoTime() < end && slot < limit; slot++) {
            long due = rate > 0 ? start + (long) (slot * 1e9 / rate) : 0;
            while (rate > 0 && System.nanoTime() < due) {
                LockSupport.parkNanos(due - System.nanoTime());
            }
            window.acquireUninterruptibly();
            Line.Inner message = message();
            long began = rate > 0 ? System.nanoTime() : 0;
            var outcome = broker.store.asyncPutMessage(message);
            long took = rate > 0 ? System.nanoTime() - began : 0;
            outcome.thenAccept((PutMessageResult result) -> {
                (result.isOk() ? done : errors).incrementAndGet();
                if (rate > 0) {
                    int at = samples.getAndIncrement();
                    appendNanos[at] = took;
                    ackNanos[at] = System.nanoTime() - due;
                }
                window.release();
            });
        }
        window.acquireUninterruptibly(inFlight);
    }

    private Line.Inner message() {
        long key = keys.incrementAndGet();
        var message = new Line.Inner();
        message.setTopic("bench-0");
        message.setQueueId((int) (key % QUEUES));
        message.setBody(body);
        message.setBornHost(Broker.HOST);
        message.setStoreHost(Broker.HOST);
        String name = HEX.toHexDigits(key * SCATTER);
        message.setTags("load");
        message.setKeys(name);
        message.setTagsCode("load".hashCode());
        message.setPropertiesString("TAGS\u0001load\u0002KEYS\u0001" + name + "\u0002");
        return message;
    }

    /** Reads each queue to its end through getMessage, and uses every byte, as a consumer does. */
    private double read() {
        long start = System.nanoTime();
        long count = 0;
        var crc = new CRC32();
        for (int queue = 0; queue < QUEUES; queue++) {
            for (long at = 0, before = -1; at != before; ) {
                var result = broker.store.getMessage("bench", "bench-0", queue, before = at, 32, null);
                for (ByteBuffer bytes : result.getMessageBufferList()) {
                    crc.update(bytes);
                    count++;
                }
                at = result.getNextBeginOffset();
                result.release();
            }
        }
        return count * 1e9 / (System.nanoTime() - start);
    }

    private double readCold() throws Exception {
        // The kernel drops only pages that are not mapped.
        int size = broker.store.getMessageStoreConfig().getMappedFileSizeCommitLog();
        for (long start = 0; start < broker.store.getMaxPhyOffset(); start += size) {
            var data = broker.store.getCommitLogData(start);
            LibC.INSTANCE.madvise(Native.getDirectBufferPointer(data.getByteBuffer()), new NativeLong(size), LibC.MADV_DONTNEED);
            data.release();
            String file = "%s/commitlog/%020d".formatted(run.getProperty("dir"), start);
            new ProcessBuilder("dd", "if=" + file, "iflag=nocache", "count=0", "status=none").inheritIO().start().waitFor();
        }
        // A virtual machine's host may have taken back free memory. This gives each engine pages that it has not.
        new ProcessBuilder("dd", "if=/dev/zero", "of=/dev/null", "bs=400M", "count=1", "status=none").inheritIO().start().waitFor();
        return read();
    }

    private Map<String, Double> percentiles(long[] nanos) {
        long[] sorted = Arrays.copyOf(nanos, Math.max(1, samples.get()));
        Arrays.sort(sorted);
        int last = sorted.length - 1;
        return Map.of("p50", sorted[last / 2] / 1e3, "p99", sorted[(int) (last * 0.99)] / 1e3, "p999", sorted[(int) (last * 0.999)] / 1e3);
    }
}
