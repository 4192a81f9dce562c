package uringlog.interop;

import static uringlog.interop.Checks.run;
import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.bodies;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.create;
import static uringlog.interop.Clients.message;
import static uringlog.interop.Clients.queueCount;
import static uringlog.interop.Clients.same;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashSet;
import java.util.List;
import java.util.Set;
import java.util.UUID;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendStatus;

/** RocketMQ's unmodified Java client against {@code uringlog serve}. Everything is on 127.0.0.1. */
public final class Network {
    private final Path binary;
    private final Path work;
    private final Path certificates;

    private Network(Path binary, Path work, Path certificates) {
        this.binary = binary;
        this.work = work;
        this.certificates = certificates;
    }

    /** Takes the uringlog binary, a new directory, a directory of certificates, and a NameServer's classpath. */
    public static void main(String[] arguments) {
        Checks.main(() -> {
            var network = new Network(Path.of(arguments[0]), Files.createDirectories(Path.of(arguments[1])), Path.of(arguments[2]));
            network.alone();
            network.tls();
            network.killedUnderLoad();
            network.twoNodes(arguments[3]);
        });
    }

    private void alone() throws Exception {
        try (var server = Server.uringlog(binary, work.resolve("alone"))) {
            run(server, "sync, async, one-way, batch and compressed sends", Sending::everyKindOfSend);
            run(server, "offsets, and lookups by time, key and id", Sending::lookups);
            run(server, "transactions, decided at once, when asked, and never", Sending::transactions);
            run(server, "a delayed message comes, and not early", Sending::delayed);
            run(server, "a push consumer with tags", Consuming::pushWithTags);
            run(server, "a lite-pull consumer that resumes", Consuming::litePullResumes);
            run(server, "an orderly consumer", Consuming::orderly);
            run(server, "retries and dead letters", Consuming::retriesAndDeadLetters);
            run(server, "a rebalance between two consumers", Consuming::rebalance);
            run(server, "an SQL filter is refused", Consuming::sqlIsRefused);
            server.stop();
        }
    }

    /** scripts/interop has given this JVM its certificate, and has it check the server's. */
    private void tls() throws Exception {
        String[] flags = {"--tls-cert", certificates + "/server.pem", "--tls-key", certificates + "/server.key", "--tls-client-ca", certificates + "/ca.pem"};
        try (var server = Server.uringlog(binary, work.resolve("tls"), flags)) {
            run(server, "TLS with a client certificate, enforced", clients -> {
                var producer = new DefaultMQProducer("secretive");
                producer.setUseTLS(true);
                same(clients.start(producer).send(message("secrets", "sealed")).getSendStatus(), SendStatus.SEND_OK);
                var consumer = clients.consumer("confidants", "secrets", "*");
                consumer.setUseTLS(true);
                var given = Clients.consume(consumer, message -> true);
                await("the message", () -> !given.isEmpty());
                same(bodies(given), List.of("sealed"));
            });
        }
    }

    private void killedUnderLoad() throws Exception {
        try (var server = Server.uringlog(binary, work.resolve("killed"))) {
            run(server, "every SEND_OK is consumed after kill -9", clients -> {
                var producer = clients.producer();
                Set<String> acknowledged = ConcurrentHashMap.newKeySet();
                var numbers = new AtomicInteger();
                var threads = Executors.newFixedThreadPool(16);
                for (int thread = 0; thread < 16; thread++) {
                    // Each ends at its first failure.
                    threads.submit(() -> {
                        for (String body; numbers.get() < 1_000_000; ) {
                            body = numbers.incrementAndGet() + "-".repeat(1000);
                            if (producer.send(message("survivors", body)).getSendStatus() == SendStatus.SEND_OK) {
                                acknowledged.add(body);
                            }
                        }
                        return null;
                    });
                }
                await("a roll", () -> acknowledged.size() > 8000);
                server.kill();
                threads.shutdown();
                check(threads.awaitTermination(Clients.PATIENCE_SECONDS, TimeUnit.SECONDS), "the producers hang");
                server.start();
                var given = clients.consume("rescuers", "survivors");
                await("every acknowledged message", () -> given.size() >= acknowledged.size() && new HashSet<>(bodies(given)).containsAll(acknowledged));
            });
        }
    }

    private void twoNodes(String classpath) throws Exception {
        try (var names = Server.nameServer(classpath, work.resolve("names"));
                var a = Server.uringlog(binary, work.resolve("a"), "--name", "a", "--namesrv", names.address());
                var b = Server.uringlog(binary, work.resolve("b"), "--name", "b", "--namesrv", names.address(), "--io", "syscall")) {
            run(names, "two nodes share a topic behind a NameServer, and one stops", clients -> {
                var producer = clients.producer();
                await("both to register", () -> queueCount(producer, "TBW102") == 8);
                var sent = new HashSet<String>();
                same(send(producer, sent), Set.of("a", "b"));
                await("the topic's route", () -> queueCount(producer, "spread") == 8);
                b.stop();
                same(send(producer, sent), Set.of("a"));
                b.start();
                await("the node to return", () -> queueCount(producer, "spread") == 8);
                await("the producer to use it", () -> send(producer, sent).size() == 2);
                a.kill();
                same(send(producer, sent), Set.of("b"));
                a.start();
                await("the other to return", () -> queueCount(producer, "spread") == 8);
                var given = clients.consume("gatherers", "spread");
                await("the messages of both", () -> bodies(given).containsAll(sent));
            });
            b.stop();
            try (var broker = Server.broker(classpath, work.resolve("java"), names, "timerWheelEnable=false")) {
                run(names, "a node and a Java broker at " + broker.address() + " share the topic", clients -> {
                    var producer = clients.producer();
                    await("the broker to register", () -> queueCount(producer, "TBW102") == 8);
                    create(producer, "spread", 4);
                    var sent = new HashSet<String>();
                    await("the producer to use both", () -> send(producer, sent).equals(Set.of("a", "java")));
                    var given = clients.consume("mixers", "spread");
                    await("the messages of both", () -> bodies(given).containsAll(sent));
                });
            }
        }
    }

    /** Returns the nodes that took the messages. No send may fail. */
    private static Set<String> send(DefaultMQProducer producer, Set<String> sent) throws Exception {
        var nodes = new HashSet<String>();
        for (int count = 0; count < 40; count++) {
            String body = UUID.randomUUID().toString();
            nodes.add(producer.send(message("spread", body)).getMessageQueue().getBrokerName());
            sent.add(body);
        }
        return nodes;
    }
}
