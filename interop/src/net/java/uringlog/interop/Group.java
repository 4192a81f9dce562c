package uringlog.interop;

import static uringlog.interop.Clients.await;

import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.regex.Pattern;
import java.util.stream.Collectors;

/** Three {@code uringlog serve} processes that replicate one store. */
final class Group implements AutoCloseable {
    static final int SIZE = 3;
    private static final int DOWNTIME_MILLIS = 4000;
    private static final Pattern ANSWERS = Pattern.compile("\"silent_ms\":\\d{1,2}\\b");
    private static final Pattern LEADER = Pattern.compile("\"leader\":(\\d+)");

    private final Path binary;
    private final Path dir;
    private final String peers;
    private final List<Server> nodes = new ArrayList<>();
    private Server killed;

    Group(Path binary, Path dir, String... flags) throws Exception {
        this.binary = binary;
        this.dir = dir;
        var addresses = new ArrayList<String>();
        for (int id = 1; id <= SIZE; id++) {
            addresses.add(id + "=127.0.0.1:" + Server.reservePorts());
        }
        peers = String.join(",", addresses);
        for (int id = 1; id <= SIZE; id++) {
            var all = new ArrayList<>(List.of("--node-id", Integer.toString(id), "--peers", peers));
            all.addAll(List.of(flags));
            nodes.add(Server.uringlog(binary, Server.store(Files.createDirectories(home(id))), all.toArray(String[]::new)));
        }
        await("a leader", () -> leader() > 0);
    }

    /** What clients take as their NameServer. */
    String addresses() {
        return nodes.stream().map(Server::address).collect(Collectors.joining(";"));
    }

    void killLeader() throws Exception {
        killed = nodes.get(leader() - 1);
        killed.kill();
    }

    /** Restarts a node as an operator would, and waits until all have caught up. */
    void restart(int id) throws Exception {
        nodes.get(id - 1).stop();
        Thread.sleep(DOWNTIME_MILLIS);
        nodes.get(id - 1).start();
        await("the node's return", () -> ANSWERS.matcher(status()).results().count() == SIZE);
    }

    void startKilled() throws Exception {
        killed.start();
        killed = null;
    }

    /** Stops the nodes that run. Returns a directory for {@link Server#broker}, whose store is the last leader's. */
    Path stop() throws Exception {
        Path home = home(leader());
        for (Server node : nodes) {
            if (node != killed) {
                node.stop();
            }
        }
        return home;
    }

    @Override
    public void close() {
        nodes.forEach(Server::close);
    }

    private Path home(int id) {
        return dir.resolve("node" + id);
    }

    /** The leader's id, or 0. */
    int leader() throws Exception {
        var found = LEADER.matcher(status());
        return found.find() ? Integer.parseInt(found.group(1)) : 0;
    }

    /** As JSON. It is empty if no node leads. */
    private String status() throws Exception {
        var status = new ProcessBuilder(binary.toString(), "cluster", "status", "--json", "--peer", peers).redirectErrorStream(true).start();
        var text = new String(status.getInputStream().readAllBytes(), StandardCharsets.UTF_8);
        return status.waitFor() == 0 ? text : "";
    }
}
