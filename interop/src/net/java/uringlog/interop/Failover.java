package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.body;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.create;
import static uringlog.interop.Clients.message;
import static uringlog.interop.Clients.queueCount;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;

/** The leader of a cluster is killed while RocketMQ's clients send and consume. It prints the pauses that they see. */
public final class Failover {
    private static final String TOPIC = "survivors";
    private static final int QUEUES = 4;
    private static final int THREADS = 8;
    private static final int SENDS_PER_PHASE = 2000;

    private final Path binary;
    private final Path work;
    private final String classpath;
    private final int pollMillis;

    private Failover(Path binary, Path work, String classpath, int pollMillis) {
        this.binary = binary;
        this.work = work;
        this.classpath = classpath;
        this.pollMillis = pollMillis;
    }

    /** Takes the uringlog binary, a new directory, the classpath of a NameServer and a broker, and how often clients poll routes, in ms. */
    public static void main(String[] arguments) {
        Checks.main(() -> {
            var failover = new Failover(Path.of(arguments[0]), Files.createDirectories(Path.of(arguments[1])), arguments[2], Integer.parseInt(arguments[3]));
            failover.runAll();
        });
    }

    private void runAll() throws Exception {
        Set<String> acknowledged = ConcurrentHashMap.newKeySet();
        Path survivor;
        try (var group = new Group(binary, work.resolve("alone"), "--spread-sends")) {
            Checks.step("routes show all three nodes, and every SEND_OK is consumed",
                    () -> killUnderLoad(group, group.addresses(), 1, new ClientConfig().getPollNameServerInterval(), acknowledged));
            survivor = group.stop();
        }
        try (var names = Server.nameServer(classpath, work.resolve("names"))) {
            var broker = Server.broker(classpath, survivor, names);
            Checks.run(names, "a broker serves all of it from a node's directory", clients -> consumeAll(clients, acknowledged));
            broker.kill();
        }
        try (var names = Server.nameServer(classpath, work.resolve("more-names"));
                var first = new Group(binary, work.resolve("first"), "--namesrv", names.address())) {
            Checks.step("one group is behind a NameServer", () -> killUnderLoad(first, names.address(), 1, pollMillis, ConcurrentHashMap.newKeySet()));
            first.startKilled();
            try (var second = new Group(binary, work.resolve("second"), "--namesrv", names.address())) {
                Checks.step("two groups share the topic", () -> killUnderLoad(second, names.address(), 2, pollMillis, ConcurrentHashMap.newKeySet()));
            }
        }
    }

    private void killUnderLoad(Group group, String routes, int groups, int producerPollMillis, Set<String> acknowledged) throws Exception {
        try (var clients = new Clients(routes)) {
            var admin = clients.producer();
            await("the topic's queues", () -> {
                if (queueCount(admin, "TBW102") >= groups * QUEUES) {
                    create(admin, TOPIC, QUEUES);
                }
                return queueCount(admin, TOPIC) >= groups * QUEUES;
            });
            var producer = new DefaultMQProducer("loaders");
            // The pauses are those that users see, so these two clients keep their default timeouts.
            int defaultTimeout = producer.getMqClientApiTimeout();
            clients.point(producer, producer::shutdown);
            producer.setMqClientApiTimeout(defaultTimeout);
            producer.setPollNameServerInterval(producerPollMillis);
            producer.start();
            var consumer = clients.consumer("rescuers", TOPIC, "*");
            consumer.setMqClientApiTimeout(defaultTimeout);
            consumer.setPollNameServerInterval(pollMillis);
            Set<String> consumed = ConcurrentHashMap.newKeySet();
            var consuming = new Pause();
            Clients.consume(consumer, message -> {
                consuming.note(0);
                consumed.add(body(message));
                return true;
            });

            var sending = new Pause();
            var failures = new AtomicInteger();
            var numbers = new AtomicInteger();
            var threads = Executors.newFixedThreadPool(THREADS);
            for (int thread = 0; thread < THREADS; thread++) {
                threads.submit(() -> {
                    for (; !threads.isShutdown(); Thread.sleep(2)) {
                        String body = groups + "." + numbers.incrementAndGet() + "-".repeat(200);
                        if (trySend(producer, body)) {
                            sending.note(0);
                            acknowledged.add(body);
                        } else {
                            failures.incrementAndGet();
                        }
                    }
                    return null;
                });
            }
            await("load before the kill", () -> acknowledged.size() > SENDS_PER_PHASE && consumed.size() > SENDS_PER_PHASE);
            group.killLeader();
            int before = acknowledged.size();
            await("sends after the kill", () -> acknowledged.size() > before + SENDS_PER_PHASE);
            threads.shutdown();
            check(threads.awaitTermination(Clients.PATIENCE_SECONDS, TimeUnit.SECONDS), "the producers hang");
            await("every acknowledged message", () -> consumed.containsAll(acknowledged));
            System.out.printf("      %d SEND_OK, and %d sends failed. Sending paused for %.1f s, and consuming for %.1f s.%n",
                    acknowledged.size(), failures.get(), sending.take(), consuming.take());
        }
    }

    private static boolean trySend(DefaultMQProducer producer, String body) {
        try {
            return producer.send(message(TOPIC, body)).getSendStatus() == SendStatus.SEND_OK;
        } catch (Exception failure) {
            return false;
        }
    }

    private static void consumeAll(Clients clients, Set<String> expected) throws Exception {
        var producer = clients.producer();
        await("the broker's route", () -> queueCount(producer, "TBW102") > 0);
        create(producer, TOPIC, QUEUES);
        await("the topic's route", () -> queueCount(producer, TOPIC) > 0);
        var consumer = clients.consumer("latecomers", TOPIC, "*");
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        Set<String> consumed = ConcurrentHashMap.newKeySet();
        Clients.consume(consumer, message -> {
            consumed.add(body(message));
            return true;
        });
        await("every acknowledged message", () -> consumed.containsAll(expected));
    }
}
