package uringlog.interop;

import com.google.gson.JsonObject;
import java.io.IOException;
import java.lang.management.ManagementFactory;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.HashMap;
import java.util.List;
import java.util.Set;
import java.util.TreeSet;

/** Passes stores between RocketMQ and uringlog, and checks that both serve the same from them. */
public final class Judge {
    private static final int COUNT = 400;
    /** Where a record holds its own log offset. */
    private static final int OFFSET_AT = 28;
    private static final String SETTINGS = """
            mappedFileSizeCommitLog=65536
            mappedFileSizeConsumeQueue=400
            maxHashSlotNum=16
            maxIndexNum=200
            maxMsgsNumBatch=10000
            flushDiskType=SYNC_FLUSH
            """;
    private static final String RECORD_CRC = "enabledAppendPropCRC=true\nforceVerifyPropCRC=true\n";

    private interface Scenario {
        void run(Uringlog store) throws Exception;
    }

    private final Path binary;
    private final Path work;
    private int passed;

    private Judge(Path binary, Path work) {
        this.binary = binary;
        this.work = work;
    }

    /** Takes the uringlog binary and an empty directory; or, as its own child, "halt", a store and its settings. */
    public static void main(String[] arguments) {
        int status = 1;
        try {
            if (arguments[0].equals("halt")) {
                var broker = new Broker(Path.of(arguments[1]), Broker.settings(Path.of(arguments[2])));
                new Samples(2).write(broker, COUNT);
                Files.write(Path.of(arguments[1] + ".view"), View.of(broker));
            } else {
                new Judge(Path.of(arguments[0]), Path.of(arguments[1])).runAll();
            }
            status = 0;
        } catch (Exception | AssertionError failure) {
            failure.printStackTrace();
        }
        Runtime.getRuntime().halt(status);
    }

    private void runAll() throws Exception {
        check("uringlog thins, and hands back", SETTINGS, Thinned::handBack);
        check("RocketMQ writes and closes", SETTINGS, store -> brokerWrites(store, 0));
        check("RocketMQ writes and its retention trims", SETTINGS, store -> brokerWrites(store, 2));
        check("RocketMQ writes and is killed", SETTINGS, Judge::brokerIsKilled);
        for (String extra : Line.HAS_RECORD_CRC ? List.of("", RECORD_CRC) : List.of("")) {
            String suffix = extra.isEmpty() ? "" : ", forceVerifyPropCRC";
            check("uringlog writes and closes" + suffix, SETTINGS + extra, store -> weWrite(store, false));
            check("uringlog writes and is killed" + suffix, SETTINGS + extra, store -> weWrite(store, true));
        }
        for (String path : List.of("staged", "direct")) {
            check("uringlog writes and closes, " + path, SETTINGS, store -> weWrite(store, false, "--write-path", path));
            check("uringlog writes and is killed, " + path, SETTINGS, store -> weWrite(store, true, "--write-path", path));
        }
        for (String path : List.of("mmap", "staged", "direct")) {
            check("uringlog recycles and closes, " + path, SETTINGS, store -> weRecycle(store, false, path));
            check("uringlog recycles and is killed, " + path, SETTINGS, store -> weRecycle(store, true, path));
        }
        check("uringlog writes and trims", SETTINGS, Judge::weTrim);
        check("default queue and index sizes", "mappedFileSizeCommitLog=1048576\nmaxMsgsNumBatch=10000\n", store -> weWrite(store, false));
        check("the two take turns", SETTINGS, Judge::takeTurns);
        check("uringlog's state survives RocketMQ's turn", SETTINGS, Judge::stateSurvives);
        check("each is kept out by the other's lock", SETTINGS, Judge::locks);
        System.out.println("interop: " + passed + " passed, 0 failed");
    }

    private void check(String name, String settings, Scenario scenario) throws Exception {
        Path home = Files.createDirectories(work.resolve("case-" + passed));
        System.out.println("  " + name);
        scenario.run(new Uringlog(binary, home.resolve("store"), Files.writeString(home.resolve("broker.conf"), settings)));
        passed++;
    }

    static Broker open(Uringlog store) throws Exception {
        return new Broker(store.dir(), Broker.settings(store.config()));
    }

    private static void brokerWrites(Uringlog store, int expire) throws Exception {
        Set<String> expected;
        try (Broker broker = open(store)) {
            new Samples(1).write(broker, COUNT);
            broker.expire(expire);
            require(broker.store.getMinPhyOffset() == expire * 65536L, "retention did not run");
            expected = View.of(broker);
        }
        readsAndAdopts(store, expected);
    }

    private static void brokerIsKilled(Uringlog store) throws Exception {
        var line = new ArrayList<>(List.of(ProcessHandle.current().info().command().orElse("java")));
        line.addAll(ManagementFactory.getRuntimeMXBean().getInputArguments());
        line.addAll(List.of("-cp", System.getProperty("java.class.path"), Judge.class.getName()));
        line.addAll(List.of("halt", store.dir().toString(), store.config().toString()));
        require(new ProcessBuilder(line).inheritIO().start().waitFor() == 0, "the child failed");
        require(Files.exists(store.dir().resolve("abort")), "the child closed its store");
        readsAndAdopts(store, new TreeSet<>(Files.readAllLines(Path.of(store.dir() + ".view"))));
    }

    /** uringlog must serve the same before and after it has rebuilt the queues and index, and so must RocketMQ. */
    private static void readsAndAdopts(Uringlog store, Set<String> expected) throws Exception {
        store.run("verify");
        agree(expected, View.of(store));
        store.run("recover");
        store.run("verify");
        agree(expected, View.of(store));
        brokerAgrees(store);
    }

    private static void weWrite(Uringlog store, boolean kill, String... flags) throws Exception {
        // After the kill, the files hold the first half's entries, and the second half's were only in memory.
        end(store.put(new Samples(3).jsonLines(COUNT / 2), flags), false);
        end(store.put(new Samples(4).jsonLines(COUNT / 2), flags), kill);
        require(store.json("dump").size() == COUNT, "messages are missing");
        brokerAgrees(store);
    }

    private static void weTrim(Uringlog store) throws Exception {
        end(store.put(new Samples(5).jsonLines(COUNT).replace("\"sys_flag\":4", "\"sys_flag\":0")), false);
        store.run("trim", "--retention-size", "128KiB");
        require(store.json("dump").get(0).get("offset").getAsLong() > 0, "retention did not run");
        brokerAgrees(store);
    }

    /** The records have one size, so the log ends where a stale record starts. */
    private static void weRecycle(Uringlog store, boolean kill, String path) throws Exception {
        String line = "{\"topic\":\"same\",\"keys\":[\"k\"],\"body\":\"" + "x".repeat(2000) + "\"}\n";
        Process writer = store.put(line, "--write-path", path, "--recycle", "--retention-size", "128KiB", "--warm", "off");
        // A segment is recycled only if retention has freed one in time.
        for (int sent = 0; !tailIsRecycled(store); sent += 10) {
            require(sent < 5000, "no segment was recycled");
            Uringlog.send(writer, line.repeat(10));
        }
        end(writer, kill);
        if (kill) {
            try {
                open(store).close();
                throw new AssertionError("RocketMQ opened a store with stale records");
            } catch (IOException refused) {
                require(refused.getMessage().contains("cannot load"), "RocketMQ failed otherwise: " + refused);
            }
            store.run("recover");
        }
        brokerAgrees(store);
    }

    /** Whether the segment being written still has a stale record in its 26th place. */
    private static boolean tailIsRecycled(Uringlog store) throws Exception {
        List<Path> segments;
        try (var files = Files.list(store.dir().resolve("commitlog"))) {
            segments = files.filter(file -> file.getFileName().toString().matches("[0-9]{20}")).sorted().toList();
        }
        for (Path segment : segments.subList(Math.max(0, segments.size() - 2), segments.size())) {
            ByteBuffer bytes = ByteBuffer.wrap(Files.readAllBytes(segment));
            int size = bytes.limit() == 0 ? 0 : bytes.getInt(0);
            long offset = size == 0 ? 0 : bytes.getLong(25 * size + OFFSET_AT);
            if (offset > 0 && offset < Long.parseLong(segment.getFileName().toString())) {
                return true;
            }
        }
        return false;
    }

    private static void takeTurns(Uringlog store) throws Exception {
        for (int turn = 0; turn < 3; turn++) {
            try (Broker broker = open(store)) {
                new Samples(10 + turn).write(broker, 150);
            }
            end(store.put(new Samples(20 + turn).jsonLines(150)), turn == 1);
            store.run("verify");
        }
        require(store.json("dump").size() == 900, "messages are missing");
        var queued = store.json("dump").stream().filter(it -> (it.get("sys_flag").getAsInt() & 4) == 0).toList();
        var next = new HashMap<String, Long>();
        for (var it : queued) {
            require(next.merge(it.get("topic") + "/" + it.get("queue"), 1L, Long::sum) == it.get("queue_offset").getAsLong() + 1, "a gap at " + it);
        }
        brokerAgrees(store);
    }

    /** Numbered appends are batches that end in a state record. One segment is rolled by age, before it is full. */
    private static void stateSurvives(Uringlog store) throws Exception {
        String numbered = "{\"topic\":\"numbered\",\"queue\":%d,\"producer\":\"p\",\"sequence\":%d,\"body\":\"x\"}\n";
        String timed = "{\"topic\":\"timed\",\"deliver_at_ms\":99999999999999,\"body\":\"x\"}\n";
        var lines = new StringBuilder(timed);
        for (int sequence = 0; sequence < 20; sequence++) {
            lines.append(numbered.formatted(sequence % 3, sequence));
        }
        Process writer = store.put(lines.toString(), "--segment-age", "100ms");
        for (int waited = 0; stat(store).get("max_offset").getAsLong() < 65536; waited++) {
            require(waited < 300, "the segment was not rolled");
            Thread.sleep(100);
        }
        Uringlog.send(writer, numbered.formatted(0, 20));
        end(writer, true);
        brokerAgrees(store);

        end(store.put("{\"topic\":\"doomed\",\"body\":\"x\"}\n"), false);
        store.run("seek", "--group", "g", "--topic", "numbered", "--to", "latest");
        store.run("delete", "--topic", "doomed");
        String groups = stat(store).get("groups").toString();
        try (Broker broker = open(store)) {
            new Samples(30).write(broker, 150);
        }
        end(store.put(numbered.formatted(1, 19) + numbered.formatted(0, 20)), false);
        store.run("verify");
        require(store.json("dump").size() == 172, "a message is missing, doubled, or back from its deletion");
        require(stat(store).get("groups").toString().equals(groups), "the positions have changed");
        long delayed = store.json("dump").stream().filter(it -> it.get("topic").getAsString().equals("SCHEDULE_TOPIC_XXXX")).count();
        require(stat(store).get("waiting_messages").getAsLong() == 1 + delayed, "the timed message is lost");
    }

    private static JsonObject stat(Uringlog store) throws Exception {
        return store.json("stat", "--json").get(0);
    }

    private static void locks(Uringlog store) throws Exception {
        try (Broker broker = open(store)) {
            new Samples(6).write(broker, 10);
            Uringlog.Outcome refused = store.attempt("recover");
            require(refused.status() == 1 && refused.err().contains("locked"), "uringlog ignored the lock: " + refused);
            agree(View.of(broker), View.of(store));
        }
        Process writer = store.put(new Samples(7).jsonLines(1));
        try {
            open(store).close();
            throw new AssertionError("RocketMQ ignored the lock");
        } catch (RuntimeException refused) {
            require(String.valueOf(refused.getMessage()).contains("Lock failed"), "RocketMQ failed otherwise: " + refused);
        } finally {
            end(writer, true);
        }
    }

    private static void brokerAgrees(Uringlog store) throws Exception {
        Set<String> ours = View.of(store);
        try (Broker broker = open(store)) {
            agree(View.of(broker), ours);
        }
    }

    static void end(Process writer, boolean kill) throws Exception {
        if (kill) {
            writer.toHandle().destroyForcibly();
        } else {
            writer.getOutputStream().close();
        }
        require((writer.waitFor() == 0) != kill, "put ended with " + writer.exitValue());
    }

    private static void agree(Set<String> theirs, Set<String> ours) {
        require(ours.size() > 10, "there is too little to compare");
        require(theirs.equals(ours), "only RocketMQ: " + lacking(theirs, ours) + "\nonly uringlog: " + lacking(ours, theirs));
    }

    private static List<String> lacking(Set<String> all, Set<String> some) {
        return all.stream().filter(line -> !some.contains(line)).limit(3).toList();
    }

    static void require(boolean holds, String otherwise) {
        if (!holds) {
            throw new AssertionError(otherwise);
        }
    }
}
