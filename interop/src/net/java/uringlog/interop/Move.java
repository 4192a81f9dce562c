package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.awaitCommitted;
import static uringlog.interop.Clients.body;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.create;
import static uringlog.interop.Clients.message;
import static uringlog.interop.Clients.queueCount;
import static uringlog.interop.Clients.same;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.Set;
import java.util.TreeMap;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.TimeUnit;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.consumer.ConsumeFromWhere;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** A real broker's directory goes to {@code uringlog serve} and back, each time with work in flight. */
public final class Move {
    /** A delay level, and its default length. */
    private record Delay(int level, long millis) {}

    private static final Delay HALF_MINUTE = new Delay(4, 30_000);
    private static final Delay MINUTE = new Delay(5, 60_000);
    private static final String TOPIC = "orders";
    private static final String GROUP = "shippers";
    /** Neither a broker's default nor ours. */
    private static final int QUEUES = 3;

    private final Path binary;
    private final Path dir;
    private final boolean timers;
    private final Arrivals arrivals = new Arrivals();
    private final Set<String> waiting = ConcurrentHashMap.newKeySet();
    private final Queue<String> failed = new ConcurrentLinkedQueue<>();
    private final Map<Integer, Integer> queueOfKey = new TreeMap<>();
    private volatile Delay wait;
    private long firstDue;

    private Move(Path binary, Path dir, boolean timers) {
        this.binary = binary;
        this.dir = dir;
        this.timers = timers;
    }

    /** Takes the uringlog binary, a new directory, the classpaths of a NameServer and a broker, and the broker's line: 4 or 5. */
    public static void main(String[] arguments) {
        Checks.main(() -> {
            Path work = Path.of(arguments[1]);
            var move = new Move(Path.of(arguments[0]), work.resolve("broker"), arguments[4].equals("5"));
            // A 5.x broker notes decisions in batches, and would ask again about one that it has not noted yet.
            try (var names = Server.nameServer(arguments[2], work.resolve("names"));
                    var broker = Server.broker(arguments[3], move.dir, names,
                            "transactionCheckInterval=3000", "transactionTimeOut=3000", "transactionOpBatchInterval=100", Server.KEEPS_ASKING)) {
                move.thereAndBack(names, broker);
            }
        });
    }

    private void thereAndBack(Server names, Server broker) throws Exception {
        Checks.run(names, "the broker is given work", clients -> {
            createTopic(clients.producer(), TOPIC, QUEUES);
            // The work must outlast the stop, which takes a 5.x broker up to 20 s.
            leaveWork(clients, "broker", timers ? MINUTE : HALF_MINUTE);
        });
        Checks.step("the broker stops with work in flight", () -> stop(broker));
        Checks.step("recover says what it took over", () -> {
            String said = uringlog("recover");
            check(said.lines().anyMatch(it -> it.contains("taken over")), said);
        });
        try (var node = serve(names, broker)) {
            Checks.run(names, "uringlog delivers the broker's work once, and keys keep their queues", clients -> finishWork(clients, "uringlog"));
            Checks.run(names, "uringlog is given work", clients -> {
                createTopic(clients.producer(), "invoices", 5);
                leaveWork(clients, "uringlog", HALF_MINUTE);
            });
            Checks.step("uringlog stops with work in flight", () -> stop(node));
        }
        Checks.step("hand-back hands all of it over", () -> uringlog("hand-back"));
        Checks.run(names, "the broker delivers that work once, and nothing earlier again", clients -> {
            broker.start();
            finishWork(clients, "broker again");
            same(queueCount(clients.producer(), "invoices"), 5);
        });
        Checks.step("the broker stops again", broker::stop);
        try (var node = serve(names, broker)) {
            Checks.run(names, "a second move brings nothing again", clients -> finishWork(clients, "uringlog again"));
            node.stop();
        }
    }

    private Server serve(Server names, Server broker) throws Exception {
        return Server.inPlaceOf(broker, binary, dir, "--name", "java", "--namesrv", names.address(), "--transaction-check", "2s");
    }

    /** Leaves work of each kind that is done, which must not come again, and work of each kind that waits. */
    private void leaveWork(Clients clients, String server, Delay delay) throws Exception {
        wait = delay;
        var producer = clients.producer();
        var consumer = startConsumer(clients);
        sendKeyed(producer, server + ": consumed");
        arrivals.awaitAll();

        firstDue = System.currentTimeMillis() + wait.millis();
        producer.send(waits(arrivals.delayed(TOPIC, server + ": waiting delay", wait.level(), wait.millis())));
        producer.send(arrivals.delayed(TOPIC, server + ": past delay", 1, 1000));
        producer.send(waits(arrivals.expect(TOPIC, server + ": waiting retry")));
        producer.send(arrivals.expect(TOPIC, server + ": past retry"));
        if (timers) {
            producer.send(waits(arrivals.timed(TOPIC, server + ": waiting timer", "TIMER_DELIVER_MS", wait.millis())));
            producer.send(arrivals.timed(TOPIC, server + ": past timer", "TIMER_DELIVER_MS", 1000));
        }
        var transactor = startTransactor(clients, false);
        transactor.sendMessageInTransaction(message(TOPIC, server + ": ROLLBACK_MESSAGE"), null);
        transactor.sendMessageInTransaction(waits(arrivals.expect(TOPIC, server + ": UNKNOW")), null);
        transactor.sendMessageInTransaction(arrivals.expect(TOPIC, server + ": COMMIT_MESSAGE"), null);
        await("the failure", () -> failed.contains(server + ": waiting retry"));
        arrivals.awaitAllBut(waiting);
        drain(consumer);
        arrivals.awaitAllBut(waiting);
        sendKeyed(producer, server + ": backlog");
    }

    private void finishWork(Clients clients, String server) throws Exception {
        var producer = clients.producer();
        await("the topic's route", () -> queueCount(producer, TOPIC) > 0);
        same(queueCount(producer, TOPIC), QUEUES);
        // A producer is asked about transactions only by a server that it has sent to.
        sendKeyed(startTransactor(clients, true), server + ": new");
        var consumer = startConsumer(clients);
        waiting.clear();
        await("the work to come due", () -> System.currentTimeMillis() >= firstDue);
        arrivals.awaitAll();
        // A second copy of what has just come would come before this.
        producer.send(arrivals.delayed(TOPIC, server + ": last", 2, 5000));
        arrivals.awaitAll();
        drain(consumer);
        arrivals.awaitAll();
        same(List.copyOf(failed), failed.stream().distinct().toList());
    }

    private void sendKeyed(DefaultMQProducer producer, String prefix) throws Exception {
        for (int key = 0; key < 10; key++) {
            SendResult sent = producer.send(arrivals.expect(TOPIC, prefix + " " + key), (queues, it, at) -> queues.get((Integer) at % queues.size()), key);
            same(sent.getSendStatus(), SendStatus.SEND_OK);
            queueOfKey.putIfAbsent(key, sent.getMessageQueue().getQueueId());
            same(sent.getMessageQueue().getQueueId(), queueOfKey.get(key));
        }
    }

    /** It fails the first delivery of a message whose body ends in "retry". */
    private DefaultMQPushConsumer startConsumer(Clients clients) throws Exception {
        var consumer = clients.consumer(GROUP, TOPIC, "*");
        // A new group that starts at the end can miss a message that is sent while it finds its queues.
        consumer.setConsumeFromWhere(ConsumeFromWhere.CONSUME_FROM_FIRST_OFFSET);
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            String body = body(messages.get(0));
            if (body.endsWith("retry") && messages.get(0).getReconsumeTimes() == 0) {
                boolean waits = body.endsWith("waiting retry");
                context.setDelayLevelWhenNextConsume(waits ? wait.level() : 1);
                arrivals.expectAfter(body, waits ? wait.millis() : 1000);
                failed.add(body);
                return ConsumeConcurrentlyStatus.RECONSUME_LATER;
            }
            arrivals.add(messages.get(0));
            return ConsumeConcurrentlyStatus.CONSUME_SUCCESS;
        });
        consumer.start();
        return consumer;
    }

    /** It decides as a body's last word says. One that {@code commits} does so whatever it is asked about, so a lost decision shows. */
    private static TransactionMQProducer startTransactor(Clients clients, boolean commits) throws Exception {
        var producer = new TransactionMQProducer("transactors");
        producer.setTransactionListener(new TransactionListener() {
            @Override
            public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
                return LocalTransactionState.valueOf(body(message).split(": ")[1]);
            }

            @Override
            public LocalTransactionState checkLocalTransaction(MessageExt message) {
                return commits ? LocalTransactionState.COMMIT_MESSAGE : LocalTransactionState.UNKNOW;
            }
        });
        return clients.start(producer);
    }

    private Message waits(Message message) {
        waiting.add(body(message));
        return message;
    }

    private static void drain(DefaultMQPushConsumer consumer) throws Exception {
        awaitCommitted(consumer, TOPIC);
        awaitCommitted(consumer, "%RETRY%" + GROUP);
        consumer.shutdown();
    }

    private static void createTopic(DefaultMQProducer producer, String topic, int queues) throws Exception {
        await("the server to register", () -> queueCount(producer, "TBW102") > 0);
        create(producer, topic, queues);
        await("the topic's route", () -> queueCount(producer, topic) == queues);
    }

    private void stop(Server server) throws Exception {
        server.stop();
        check(!Files.exists(Server.store(dir).resolve("abort")), "the store was not closed");
        check(System.currentTimeMillis() < firstDue, "the machine is too slow: the work came due before the server had stopped");
    }

    /** Runs a command on the closed store, and returns what it printed. */
    private String uringlog(String command) throws Exception {
        Path output = dir.resolve(command + ".log");
        var process = new ProcessBuilder(binary.toString(), command, Server.store(dir).toString(), "--config", Server.settings(dir).toString())
                .redirectErrorStream(true).redirectOutput(output.toFile()).start();
        check(process.waitFor(Clients.PATIENCE_SECONDS, TimeUnit.SECONDS) && process.exitValue() == 0, command + " failed: " + Files.readString(output));
        Files.readString(output).lines().forEach(line -> System.out.println("      " + line));
        return Files.readString(output);
    }
}
