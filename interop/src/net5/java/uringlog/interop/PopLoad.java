package uringlog.interop;

import java.util.ArrayList;
import java.util.Collections;
import java.util.concurrent.Callable;
import java.util.concurrent.Executors;
import java.util.concurrent.atomic.AtomicInteger;

/** Sixteen workers that pop the backlog of {@code bench-0} in a new group, and acknowledge each message by itself. */
public final class PopLoad {
    private static final int WORKERS = 16;

    private PopLoad() {}

    /** Takes the server's address, the messages in one pop, and the seconds to warm up and to measure. Prints JSON. */
    public static void main(String[] arguments) {
        Checks.main(() -> {
            var producer = new Clients(arguments[0]).producer();
            var rates = new ArrayList<Double>();
            for (String seconds : new String[] {arguments[2], arguments[3]}) {
                var popper = Popper.of(producer, arguments[0], "workers" + System.nanoTime(), "bench-0");
                rates.add(run(popper, Integer.parseInt(arguments[1]), Double.parseDouble(seconds)));
            }
            System.out.println("{\"msgs_per_sec\":" + rates.get(1) + "}");
        });
    }

    private static double run(Popper popper, int count, double seconds) throws Exception {
        var done = new AtomicInteger();
        long start = System.nanoTime();
        Callable<Void> worker = () -> {
            while (System.nanoTime() - start < seconds * 1e9) {
                var messages = popper.pop(count, 600_000, 0);
                popper.ack(messages);
                done.addAndGet(messages.size());
            }
            return null;
        };
        for (var ended : Executors.newFixedThreadPool(WORKERS).invokeAll(Collections.nCopies(WORKERS, worker))) {
            ended.get();
        }
        return done.get() * 1e9 / (System.nanoTime() - start);
    }
}
