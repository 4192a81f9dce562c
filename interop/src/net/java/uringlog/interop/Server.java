package uringlog.interop;

import java.io.IOException;
import java.net.InetAddress;
import java.net.Socket;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;

/** A server process on 127.0.0.1: {@code uringlog serve}, or a real NameServer, broker or proxy. */
final class Server implements AutoCloseable {
    /** A broker's setting, by which an undecided transaction is not given up while a check runs. */
    static final String KEEPS_ASKING = "transactionCheckMax=100000";

    /** Below the ports that connections are given, so that none takes the port of a server that is down. */
    private static final AtomicInteger PORTS = new AtomicInteger(10911);
    private static final int JVM_ENDED_BY_SIGTERM = 143;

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
        int port = reservePorts();
        var command = new ArrayList<>(List.of(binary.toString(), "serve", dir.toString(), "--listen", "127.0.0.1:" + port));
        command.addAll(List.of("--segment-size", "8MiB", "--queues", "4", "--retry-delays", "100ms,100ms,300ms,600ms", "--transaction-check", "300ms"));
        command.addAll(List.of(flags));
        return new Server(command, Path.of(dir + ".log"), port);
    }

    /** Serves the store of a stopped broker, at its address and with its settings. */
    static Server inPlaceOf(Server broker, Path binary, Path dir, String... flags) throws Exception {
        var command = new ArrayList<>(List.of(binary.toString(), "serve", store(dir).toString(), "--config", settings(dir).toString()));
        command.addAll(List.of("--listen", broker.address()));
        command.addAll(List.of(flags));
        return new Server(command, dir.resolve("uringlog.log"), broker.port);
    }

    static Server nameServer(String classpath, Path dir) throws Exception {
        return rocketMq(classpath, dir, "namesrv.NamesrvStartup", reservePorts(), List.of());
    }

    /** It listens for replicas on every address, so it must run in a network that has only loopback. Later settings win. */
    static Server broker(String classpath, Path dir, Server names, String... more) throws Exception {
        int port = reservePorts();
        var settings = new ArrayList<>(List.of("brokerName=java", "brokerIP1=127.0.0.1", "brokerIP2=127.0.0.1",
                "namesrvAddr=" + names.address(), "haListenPort=" + (port + 1), "storePathRootDir=" + store(dir),
                "mappedFileSizeCommitLog=8388608", "defaultTopicQueueNums=4", "diskMaxUsedSpaceRatio=95"));
        settings.addAll(List.of(more));
        // A 4.9 broker does not start without this file.
        Files.writeString(Files.createDirectories(dir.resolve("conf")).resolve("logback_broker.xml"), "<configuration/>");
        return rocketMq(classpath, dir, "broker.BrokerStartup", port, settings);
    }

    /** Apache's proxy, whose address is that of its gRPC port. It listens on every address, as a broker does. */
    static Server proxy(String classpath, Path dir, Server names) throws Exception {
        int port = reservePorts();
        Path file = settings(Files.createDirectories(dir));
        Files.writeString(file, """
                {"rocketMQClusterName": "DefaultCluster", "proxyMode": "cluster", "namesrvAddr": "%s", "grpcServerPort": %d,
                 "remotingListenPort": %d, "localServeAddr": "127.0.0.1", "remotingAccessAddr": "127.0.0.1", "enableBatchAck": true,
                 "transactionHeartbeatPeriodSecond": 1,
                 "minInvisibleTimeMillsForRecv": 1000, "grpcClientConsumerMinLongPollingTimeoutMillis": 1000}
                """.formatted(names.address(), port, port + 1));
        var command = List.of("env", "ROCKETMQ_HOME=" + dir, "java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Duser.home=" + dir,
                "-Djava.io.tmpdir=" + dir, "-cp", classpath, "org.apache.rocketmq.proxy.ProxyStartup",
                "-pc", file.toString(), "-pm", "cluster", "-n", names.address());
        return new Server(command, dir.resolve("log"), port);
    }

    /** A port that nothing else in this network takes. Those around it are free too, since a broker takes three. */
    static int reservePorts() {
        return PORTS.getAndAdd(10);
    }

    static Path store(Path brokerDir) {
        return brokerDir.resolve("store");
    }

    static Path settings(Path dir) {
        return dir.resolve("settings");
    }

    private static Server rocketMq(String classpath, Path dir, String main, int port, List<String> settings) throws Exception {
        Path file = settings(Files.createDirectories(dir));
        Files.writeString(file, "bindAddress=127.0.0.1\nlistenPort=" + port + "\nrocketmqHome=" + dir + "\n" + String.join("\n", settings));
        var command = List.of("java", "-XX:TieredStopAtLevel=1", "-XX:+UseSerialGC", "-Duser.home=" + dir, "-Djava.io.tmpdir=" + dir,
                "--add-opens", "java.base/java.nio=ALL-UNNAMED", "--add-opens", "java.base/sun.nio.ch=ALL-UNNAMED",
                "--add-opens", "java.base/jdk.internal.ref=ALL-UNNAMED", "-cp", classpath, "org.apache.rocketmq." + main, "-c", file.toString());
        return new Server(command, dir.resolve("log"), port);
    }

    String log() throws IOException {
        return Files.readString(log);
    }

    String address() {
        return "127.0.0.1:" + port;
    }

    void start() throws Exception {
        process = new ProcessBuilder(command).redirectErrorStream(true).redirectOutput(ProcessBuilder.Redirect.appendTo(log.toFile())).start();
        Clients.await("the server of " + log + " to listen", () -> {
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
        int well = command.get(0).equals("java") ? JVM_ENDED_BY_SIGTERM : 0;
        Clients.check(process.waitFor(Clients.PATIENCE_SECONDS, TimeUnit.SECONDS) && process.exitValue() == well, "it did not end well: " + log());
    }

    /** Sends SIGKILL. */
    void kill() {
        process.destroyForcibly().onExit().join();
    }

    @Override
    public void close() {
        kill();
    }
}
