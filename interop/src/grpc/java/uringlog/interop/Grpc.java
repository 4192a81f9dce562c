package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.same;

import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Collection;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.function.Predicate;
import java.util.stream.IntStream;
import org.apache.rocketmq.client.apis.ClientConfiguration;
import org.apache.rocketmq.client.apis.ClientException;
import org.apache.rocketmq.client.apis.ClientServiceProvider;
import org.apache.rocketmq.client.apis.consumer.ConsumeResult;
import org.apache.rocketmq.client.apis.consumer.FilterExpression;
import org.apache.rocketmq.client.apis.consumer.SimpleConsumer;
import org.apache.rocketmq.client.apis.message.MessageBuilder;
import org.apache.rocketmq.client.apis.message.MessageView;
import org.apache.rocketmq.client.apis.producer.Producer;
import org.apache.rocketmq.client.apis.producer.TransactionResolution;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.common.TopicConfig;
import org.apache.rocketmq.remoting.protocol.subscription.CustomizedRetryPolicy;
import org.apache.rocketmq.remoting.protocol.subscription.GroupRetryPolicyType;
import org.apache.rocketmq.remoting.protocol.subscription.SubscriptionGroupConfig;

/** RocketMQ's gRPC client, through Apache's proxy, against {@code uringlog serve} or a real broker as the control. */
public final class Grpc {
    private static final ClientServiceProvider PROVIDER = ClientServiceProvider.loadService();
    /** A lease that outlasts every wait, so that a message that comes twice is a fault. */
    private static final Duration LONG = Duration.ofHours(1);
    /** A time that a check waits out, and that a request beats even on a busy machine. */
    private static final Duration BRIEF = Duration.ofSeconds(10);
    private static final Map<String, String> TOPICS =
            Map.of("simple", "NORMAL", "leased", "NORMAL", "pushed", "NORMAL", "fifo", "FIFO", "delayed", "DELAY", "decided", "TRANSACTION");

    private final ClientConfiguration configuration;
    private final Clients classic;
    private final Producer producer;
    private final boolean isOurs;

    private Grpc(Server proxy, Clients classic, boolean isOurs) throws ClientException {
        this.configuration = ClientConfiguration.newBuilder().setEndpoints(proxy.address()).enableSsl(false)
                .setRequestTimeout(Duration.ofSeconds(20)).build();
        this.classic = classic;
        this.isOurs = isOurs;
        this.producer = PROVIDER.newProducerBuilder().setClientConfiguration(configuration).setTopics(TOPICS.keySet().toArray(String[]::new))
                .setTransactionChecker(message -> TransactionResolution.COMMIT).build();
    }

    /** Takes the uringlog binary, a new directory, the classpaths of the proxy and of a broker, and "grpc" or "grpc-broker". */
    public static void main(String[] arguments) {
        Checks.main(() -> {
            Path work = Files.createDirectories(Path.of(arguments[1]));
            boolean isOurs = arguments[4].equals("grpc");
            // The checker commits, which shows a rollback that was lost. So no check may overtake the producer's own decision.
            String timeout = "transactionTimeOut=" + BRIEF.toMillis();
            // A new proxy drops checks until its first heartbeat for the producer, so the server must not give up meanwhile.
            Path settings = Files.write(Server.settings(work), List.of(timeout, Server.KEEPS_ASKING));
            // Alone, the server is its own NameServer.
            var names = isOurs
                    ? Server.uringlog(Path.of(arguments[0]), work.resolve("store"), "--config", settings.toString())
                    : Server.nameServer(arguments[3], work.resolve("names"));
            var server = isOurs ? names : Server.broker(arguments[3], work.resolve("broker"), names, "recallMessageEnable=true",
                    "transactionCheckInterval=3000", timeout, "transactionOpBatchInterval=100", Server.KEEPS_ASKING);
            var classic = new Clients(names.address());
            setUp(classic, server);
            var grpc = new Grpc(Server.proxy(arguments[2], work.resolve("proxy"), names), classic, isOurs);
            Checks.attempt("a simple consumer with a filter", grpc::simple);
            Checks.attempt("a lease that ends, and one that is changed", grpc::leases);
            Checks.attempt("a push consumer's retries and dead letters", grpc::pushed);
            Checks.attempt("FIFO, with a retry and a dead letter", grpc::fifo);
            Checks.attempt("a delayed message comes, and a recalled one does not", grpc::delayed);
            Checks.attempt("transactions, committed, rolled back and asked about", grpc::transactions);
        });
    }

    private static void setUp(Clients classic, Server server) throws Exception {
        var producer = classic.producer();
        var api = MQClientManager.getInstance().getOrCreateMQClientInstance(producer).getMQClientAPIImpl();
        await("the server to register", () -> Clients.queueCount(producer, "TBW102") > 0);
        for (var topic : TOPICS.entrySet()) {
            var config = new TopicConfig(topic.getKey(), 2, 2);
            config.setAttributes(Map.of("+message.type", topic.getValue()));
            api.createTopic(server.address(), "TBW102", config, 20_000);
            await("the route", () -> Clients.queueCount(producer, topic.getKey()) == 2);

            var group = new SubscriptionGroupConfig();
            group.setGroupName(group(topic.getKey()));
            group.setConsumeMessageOrderly(topic.getValue().equals("FIFO"));
            group.setRetryMaxTimes(2);
            var delays = new CustomizedRetryPolicy();
            delays.setNext(new long[] {1000, 1000, 1000, 1000, 1000});
            group.getGroupRetryPolicy().setType(GroupRetryPolicyType.CUSTOMIZED);
            group.getGroupRetryPolicy().setCustomizedRetryPolicy(delays);
            api.createSubscriptionGroup(server.address(), group, 20_000);
        }
    }

    private void simple() throws Exception {
        for (int number = 0; number < 40; number++) {
            producer.send(message("simple", number).setTag(number % 2 == 0 ? "even" : "odd").build());
        }
        var consumer = consumer("simple", "even");
        var given = receive(consumer, 20, LONG);
        same(Set.copyOf(bodies(given)), Set.copyOf(IntStream.range(0, 20).mapToObj(it -> "" + 2 * it).toList()));
        for (var message : given) {
            same(message.getDeliveryAttempt(), 1);
            consumer.ack(message);
        }
        same(consumer.receive(16, LONG), List.of());
    }

    private void leases() throws Exception {
        producer.send(message("leased", "job").build());
        var consumer = consumer("leased", "*");
        long began = System.currentTimeMillis();
        receive(consumer, 1, Duration.ofSeconds(2));
        var second = receive(consumer, 1, LONG).get(0);
        check(System.currentTimeMillis() - began >= 2000, "it came again within its lease");
        same(second.getDeliveryAttempt(), 2);
        consumer.changeInvisibleDuration(second, Duration.ofSeconds(1));
        var third = receive(consumer, 1, BRIEF).get(0);
        same(third.getDeliveryAttempt(), 3);
        consumer.changeInvisibleDuration(third, BRIEF);
        consumer.ack(third);
        // A broker takes any handle that has not expired. The proxy has one error for all that are refused.
        if (isOurs) {
            Clients.refused("InternalErrorException", () -> {
                consumer.ack(third);
                return null;
            });
        }
        Thread.sleep(BRIEF.toMillis());
        same(consumer.receive(16, LONG), List.of());
    }

    private void pushed() throws Exception {
        var given = push("pushed", message -> body(message).equals("good") || (body(message).equals("late") && message.getDeliveryAttempt() > 1));
        for (String body : List.of("good", "late", "bad")) {
            producer.send(message("pushed", body).build());
        }
        same(deadLetters("pushed"), List.of("bad"));
        await("the retry", () -> given.size() >= 6);
        same(bodies(given).stream().sorted().toList(), List.of("bad", "bad", "bad", "good", "late", "late"));
    }

    private void fifo() throws Exception {
        Set<String> failed = ConcurrentHashMap.newKeySet();
        var given = push("fifo", message -> !body(message).equals("b3") && !(body(message).equals("a2") && failed.add("a2")));
        for (int number = 0; number < 6; number++) {
            for (String key : List.of("a", "b", "c")) {
                producer.send(message("fifo", key + number).setMessageGroup(key).build());
            }
        }
        await("every message", () -> given.size() >= 21);
        var expected = Map.of("a", "a0a1a2a2a3a4a5", "b", "b0b1b2b3b3b3b4b5", "c", "c0c1c2c3c4c5");
        expected.forEach((key, order) -> same(String.join("", bodies(given).stream().filter(it -> it.startsWith(key)).toList()), order));
        same(deadLetters("fifo"), List.of("b3"));
    }

    private void delayed() throws Exception {
        long due = System.currentTimeMillis() + BRIEF.toMillis();
        var recalled = producer.send(message("delayed", "recalled").setDeliveryTimestamp(due - 1000).build());
        producer.send(message("delayed", "kept").setDeliveryTimestamp(due).build());
        same(producer.recallMessage("delayed", recalled.getRecallHandle()).getMessageId().toString(), recalled.getMessageId().toString());
        var consumer = consumer("delayed", "*");
        same(bodies(receive(consumer, 1, LONG)), List.of("kept"));
        // A broker's wheel rounds down to the second.
        check(System.currentTimeMillis() >= (isOurs ? due : due - 1000), "it came early");
        same(consumer.receive(16, LONG), List.of());
    }

    private void transactions() throws Exception {
        for (String body : List.of("rolled back", "committed", "asked about")) {
            var transaction = producer.beginTransaction();
            producer.send(message("decided", body).build(), transaction);
            if (body.equals("committed")) {
                transaction.commit();
            } else if (body.equals("rolled back")) {
                transaction.rollback();
            }
        }
        same(Set.copyOf(bodies(receive(consumer("decided", "*"), 2, LONG))), Set.of("committed", "asked about"));
    }

    private SimpleConsumer consumer(String topic, String tags) throws ClientException {
        return PROVIDER.newSimpleConsumerBuilder().setClientConfiguration(configuration).setConsumerGroup(group(topic))
                .setAwaitDuration(Duration.ofSeconds(1)).setSubscriptionExpressions(Map.of(topic, new FilterExpression(tags))).build();
    }

    /** Starts a push consumer. Returns all that it is given, whether or not it {@code succeeds}. */
    private Collection<MessageView> push(String topic, Predicate<MessageView> succeeds) throws ClientException {
        var given = new ConcurrentLinkedQueue<MessageView>();
        PROVIDER.newPushConsumerBuilder().setClientConfiguration(configuration).setConsumerGroup(group(topic))
                .setSubscriptionExpressions(Map.of(topic, FilterExpression.SUB_ALL)).setMessageListener(message -> {
                    given.add(message);
                    return succeeds.test(message) ? ConsumeResult.SUCCESS : ConsumeResult.FAILURE;
                }).build();
        return given;
    }

    private List<String> deadLetters(String topic) throws Exception {
        var given = classic.consume("undertakers-" + topic, "%DLQ%" + group(topic));
        await("a dead letter", () -> !given.isEmpty());
        return Clients.bodies(given);
    }

    private static List<MessageView> receive(SimpleConsumer consumer, int count, Duration lease) throws Exception {
        var given = new ArrayList<MessageView>();
        await(count + " messages", () -> {
            given.addAll(consumer.receive(16, lease));
            return given.size() >= count;
        });
        same(given.size(), count);
        return given;
    }

    private static MessageBuilder message(String topic, Object body) {
        return PROVIDER.newMessageBuilder().setTopic(topic).setBody(body.toString().getBytes(StandardCharsets.UTF_8));
    }

    private static String group(String topic) {
        return topic + "-group";
    }

    private static String body(MessageView message) {
        return StandardCharsets.UTF_8.decode(message.getBody()).toString();
    }

    private static List<String> bodies(Collection<MessageView> messages) {
        return messages.stream().map(Grpc::body).toList();
    }
}
