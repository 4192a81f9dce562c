package uringlog.interop;

import com.google.gson.Gson;
import java.io.BufferedReader;
import java.io.IOException;
import java.io.InputStreamReader;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Properties;
import java.util.Random;
import java.util.concurrent.FutureTask;
import java.util.stream.Stream;
import net.openhft.chronicle.bytes.BytesStore;
import net.openhft.chronicle.core.io.BackgroundResourceReleaser;
import net.openhft.chronicle.queue.ChronicleQueue;
import net.openhft.chronicle.queue.ExcerptAppender;
import net.openhft.chronicle.queue.RollCycles;

/**
 * Chronicle Queue under a buffered load from one producer. Each line of input is one run, as {@code name=value} words,
 * and gets one line of JSON.
 *
 * <p>Chronicle Queue rolls by time. To roll by size like the other engines, it gets a clock that advances by one cycle
 * for each segment's worth of messages.
 */
public final class ChronicleBench {
    private static final RollCycles CYCLE = RollCycles.FAST_HOURLY;
    private static final int APPENDS_PER_CLOCK_READ = 64;

    private final Properties run;
    private final Path dir;
    private volatile long clockMillis = System.currentTimeMillis();
    private long bytesInCycle;

    private ChronicleBench(Properties run) {
        this.run = run;
        dir = Path.of(run.getProperty("dir"));
    }

    /** Takes no arguments. */
    public static void main(String[] arguments) {
        // Otherwise the library reports its use over the network.
        System.setProperty("chronicle.analytics.disable", "true");
        System.setProperty("chronicle.announcer.disable", "true");
        try {
            var input = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
            for (String line; (line = input.readLine()) != null; ) {
                var run = new Properties();
                for (String word : line.split(" ")) {
                    String[] pair = word.split("=", 2);
                    run.setProperty(pair[0], pair[1]);
                }
                double rate = new ChronicleBench(run).measure();
                // This unmaps the files, so that deleting them returns their space.
                BackgroundResourceReleaser.releasePendingResources();
                System.out.println(new Gson().toJson(Map.of("msgs_per_sec", rate)));
            }
        } catch (Exception failure) {
            failure.printStackTrace();
        }
        Runtime.getRuntime().halt(0);
    }

    private double number(String name) {
        return Double.parseDouble(run.getProperty(name, "0"));
    }

    private double measure() throws Exception {
        var builder = ChronicleQueue.singleBuilder(dir).rollCycle(CYCLE).timeProvider(() -> clockMillis);
        try (ChronicleQueue queue = builder.build(); ExcerptAppender appender = queue.createAppender()) {
            phase(appender, number("warmup"));
            return phase(appender, number("seconds"));
        }
    }

    /** Returns messages per second, up to the moment when the files are synced. */
    private double phase(ExcerptAppender appender, double seconds) throws Exception {
        byte[] bytes = new byte[(int) number("size")];
        new Random(1).nextBytes(bytes);
        BytesStore<?, ?> body = BytesStore.wrap(bytes);
        long segment = (long) number("segment");
        long count = 0;
        FutureTask<Void> retention = null;
        long start = System.nanoTime();
        while (System.nanoTime() - start < seconds * 1e9) {
            for (int at = 0; at < APPENDS_PER_CLOCK_READ; at++) {
                appender.writeBytes(body);
            }
            count += APPENDS_PER_CLOCK_READ;
            bytesInCycle += (long) APPENDS_PER_CLOCK_READ * bytes.length;
            if (bytesInCycle >= segment) {
                bytesInCycle = 0;
                clockMillis += CYCLE.lengthInMillis();
                await(retention);
                retention = new FutureTask<>(this::trim);
                new Thread(retention).start();
            }
        }
        await(retention);
        for (Path file : cycleFiles()) {
            try (FileChannel channel = FileChannel.open(file)) {
                channel.force(false);
            }
        }
        return count * 1e9 / (System.nanoTime() - start);
    }

    private static void await(FutureTask<Void> task) throws Exception {
        if (task != null) {
            task.get();
        }
    }

    private Void trim() throws IOException {
        List<Path> files = cycleFiles();
        int kept = number("retain") > 0 ? (int) Math.ceil(number("retain") / number("segment")) : files.size();
        for (int at = 0; at < files.size() - kept; at++) {
            Files.delete(files.get(at));
        }
        return null;
    }

    /** Oldest first. */
    private List<Path> cycleFiles() throws IOException {
        try (Stream<Path> files = Files.list(dir)) {
            return files.filter(file -> file.toString().endsWith(".cq4")).sorted().toList();
        }
    }
}
