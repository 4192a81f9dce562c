package uringlog.interop;

import java.io.IOException;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.net.Socket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.TimeUnit;

/** A server process on 127.0.0.1: {@code uringlog serve}, or a real NameServer or broker. */
final class Server implements AutoCloseable {
    private final List<String> command;
    private final Path log;
    private final int port;
    private Process process;

    private Server(List<String> command, Path log, int port) throws Exception {
        this.command = command;
        this.log = log;
        this.port = port;
        start();
    }

    static Server uringlog(Path binary, Path dir, String... flags) throws Exception {
        int port = freePort();
        var command = new ArrayList<>(List.of(binary.toString(), "serve", dir.toString(), "--listen", "127.0.0.1:" + port));
        command.addAll(List.of("--segment-size", "8MiB", "--queues", "4", "--retry-delays", "100ms,100ms,300ms,600ms", "--transaction-check", "300ms"));
        command.addAll(List.of(flags));
        return new Server(command, Path.of(dir + ".log"), port);
    }

    static Server nameServer(String classpath, Path dir) throws Exception {
        return rocketMq(classpath, dir, "namesrv.NamesrvStartup");
    }

    /** It listens for replicas on every address, so it must run in a network that has only loopback. */
    static Server broker(String classpath, Path dir, Server names) throws Exception {
        return rocketMq(classpath, dir, "broker.BrokerStartup", "brokerName=java", "brokerIP1=127.0.0.1", "brokerIP2=127.0.0.1",
                "namesrvAddr=" + names.address(), "haListenPort=" + freePort(), "storePathRootDir=" + dir.resolve("store"),
                "mappedFileSizeCommitLog=8388608", "defaultTopicQueueNums=4", "timerWheelEnable=false", "diskMaxUsedSpaceRatio=95");
    }

    private static Server rocketMq(String classpath, Path dir, String main, String... settings) throws Exception {
        int port = freePort();
        Path file = Files.createDirectories(dir).resolve("settings");
        Files.writeString(file, "bindAddress=127.0.0.1\nlistenPort=" + port + "\nrocketmqHome=" + dir + "\n" + String.join("\n", settings));
        var command = List.of("java", "-XX:TieredStopAtLevel=1", "-Duser.home=" + dir, "--add-opens", "java.base/java.nio=ALL-UNNAMED",
                "-cp", classpath, "org.apache.rocketmq." + main, "-c", file.toString());
        return new Server(command, dir.resolve("log"), port);
    }

    String address() {
        return "127.0.0.1:" + port;
    }

    void start() throws Exception {
        process = new ProcessBuilder(command).redirectErrorStream(true).redirectOutput(ProcessBuilder.Redirect.appendTo(log.toFile())).start();
        Clients.await("the server to listen", () -> {
            Clients.check(process.isAlive(), "the server ended: " + Files.readString(log));
            try (var socket = new Socket(InetAddress.getLoopbackAddress(), port)) {
                return socket.isConnected();
            } catch (IOException notYet) {
                return false;
            }
        });
    }

    /** Sends SIGTERM, and checks that the server ends well. */
    void stop() throws Exception {
        process.destroy();
        Clients.check(process.waitFor(30, TimeUnit.SECONDS) && process.exitValue() == 0, "it did not end well: " + Files.readString(log));
    }

    /** Sends SIGKILL. */
    void kill() {
        process.destroyForcibly().onExit().join();
    }

    @Override
    public void close() {
        kill();
    }

    private static int freePort() throws IOException {
        try (var socket = new ServerSocket(0, 1, InetAddress.getLoopbackAddress())) {
            return socket.getLocalPort();
        }
    }
}
