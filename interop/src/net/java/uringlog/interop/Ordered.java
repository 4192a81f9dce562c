package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.body;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.create;
import static uringlog.interop.Clients.message;
import static uringlog.interop.Clients.queueCount;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Queue;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.ExecutorService;
import java.util.concurrent.Executors;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.concurrent.atomic.AtomicIntegerArray;
import java.util.stream.IntStream;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.MessageExt;

/**
 * Ordered producers and consumers go through a rolling restart of a cluster, and then the death of its leader. They keep
 * their default settings, so the pauses that it prints are those that users see.
 */
public final class Ordered {
    private static final String TOPIC = "ledger";
    private static final int QUEUES = 4;
    private static final int KEYS = 8;
    private static final int SENDS_PER_PHASE = 100;

    /** For each key, how many of its messages have been acknowledged, consumed in order, and consumed in any order. */
    private final AtomicIntegerArray sent = new AtomicIntegerArray(KEYS);
    private final AtomicIntegerArray consumed = new AtomicIntegerArray(KEYS);
    private final AtomicIntegerArray seen = new AtomicIntegerArray(KEYS);
    private final AtomicInteger failures = new AtomicInteger();
    private final AtomicInteger repeats = new AtomicInteger();
    private final Queue<String> outOfOrder = new ConcurrentLinkedQueue<>();
    private final Pause sending = new Pause();
    private final Pause orderly = new Pause();
    private final Pause concurrent = new Pause();

    private Ordered() {
    }

    /** Takes the uringlog binary, and a new directory. */
    public static void main(String[] arguments) {
        Checks.main(() -> {
            try (var group = new Group(Path.of(arguments[0]), Files.createDirectories(Path.of(arguments[1])));
                    var clients = new Clients(group.addresses())) {
                new Ordered().run(group, clients);
            }
        });
    }

    private void run(Group group, Clients clients) throws Exception {
        var admin = clients.producer();
        await("the topic's queues", () -> {
            create(admin, TOPIC, QUEUES);
            return queueCount(admin, TOPIC) == QUEUES;
        });
        var threads = start(clients);
        // A queue that changes hands waits for its next owner's rebalance, so the consumers first settle.
        Thread.sleep(23_000);
        endPhase(null);

        Checks.step("each node is restarted in turn, and no message is out of order", () -> {
            int first = group.leader();
            for (int turn = 0; turn < Group.SIZE; turn++) {
                group.restart((first + turn) % Group.SIZE + 1);
            }
            endPhase("Restarts");
        });
        Checks.step("the leader is killed, and no message is out of order", () -> {
            group.killLeader();
            endPhase("Kill");
        });
        threads.shutdown();
        check(threads.awaitTermination(Clients.PATIENCE_SECONDS, TimeUnit.SECONDS), "the producers hang");
    }

    private ExecutorService start(Clients clients) throws Exception {
        for (int number = 0; number < 2; number++) {
            var consumer = withDefaults(clients, new DefaultMQPushConsumer("accountants"));
            consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
                messages.forEach(this::consumeInOrder);
                return ConsumeOrderlyStatus.SUCCESS;
            });
            consumer.start();
        }
        Clients.consume(withDefaults(clients, new DefaultMQPushConsumer("auditors")), message -> {
            int[] keyAndNumber = parse(message);
            concurrent.note(keyAndNumber[0]);
            seen.accumulateAndGet(keyAndNumber[0], keyAndNumber[1] + 1, Math::max);
            return true;
        });
        var producer = new DefaultMQProducer("clerks");
        clients.point(producer, producer::shutdown);
        restoreDefaults(producer);
        producer.start();
        var threads = Executors.newFixedThreadPool(KEYS);
        IntStream.range(0, KEYS).forEach(key -> threads.submit(() -> {
            for (; !threads.isShutdown(); Thread.sleep(20)) {
                sendNext(producer, key);
            }
            return null;
        }));
        return threads;
    }

    /** A message that fails is sent again, before any later one of its key. */
    private void sendNext(DefaultMQProducer producer, int key) {
        try {
            var message = message(TOPIC, key + " " + sent.get(key));
            var result = producer.send(message, (queues, ignored, argument) -> queues.get(key % queues.size()), null);
            if (result.getMessageQueue().getQueueId() != key % QUEUES) {
                outOfOrder.add("key " + key + " went to " + result.getMessageQueue());
            }
            if (result.getSendStatus() == SendStatus.SEND_OK) {
                sent.incrementAndGet(key);
                sending.note(key);
            }
        } catch (Exception failure) {
            failures.incrementAndGet();
        }
    }

    private void consumeInOrder(MessageExt message) {
        int[] keyAndNumber = parse(message);
        int key = keyAndNumber[0];
        int expected = consumed.getAndAccumulate(key, keyAndNumber[1] + 1, Math::max);
        if (keyAndNumber[1] > expected) {
            outOfOrder.add(body(message) + " came before " + expected);
        } else if (keyAndNumber[1] < expected) {
            repeats.incrementAndGet();
        }
        orderly.note(key);
    }

    /** Waits until each key has gone on, and prints the pauses under a title, if there is one. */
    private void endPhase(String title) throws Exception {
        int[] goals = IntStream.range(0, KEYS).map(key -> sent.get(key) + SENDS_PER_PHASE).toArray();
        for (var progress : List.of(sent, seen, consumed)) {
            await("every key", () -> IntStream.range(0, KEYS).allMatch(key -> progress.get(key) >= goals[key]));
        }
        check(outOfOrder.isEmpty(), outOfOrder);
        String figures = String.format("sending paused for %.1f s, consuming for %.1f s, and in order for %.1f s; %d sends failed, and %d messages came again",
                sending.take(), concurrent.take(), orderly.take(), failures.getAndSet(0), repeats.getAndSet(0));
        if (title != null) {
            System.out.printf("      %s: %s.%n", title, figures);
        }
    }

    private static DefaultMQPushConsumer withDefaults(Clients clients, DefaultMQPushConsumer consumer) throws Exception {
        clients.subscribe(consumer, TOPIC, "*");
        restoreDefaults(consumer);
        return consumer;
    }

    private static void restoreDefaults(ClientConfig client) {
        var defaults = new ClientConfig();
        client.setMqClientApiTimeout(defaults.getMqClientApiTimeout());
        client.setPollNameServerInterval(defaults.getPollNameServerInterval());
        client.setHeartbeatBrokerInterval(defaults.getHeartbeatBrokerInterval());
    }

    private static int[] parse(MessageExt message) {
        String[] words = body(message).split(" ");
        return new int[] {Integer.parseInt(words[0]), Integer.parseInt(words[1])};
    }
}
