package uringlog.interop;

import java.lang.reflect.Method;
import java.nio.charset.StandardCharsets;
import java.util.ArrayDeque;
import java.util.Arrays;
import java.util.Comparator;
import java.util.Deque;
import java.util.List;
import java.util.Queue;
import java.util.concurrent.Callable;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.atomic.AtomicInteger;
import java.util.function.Predicate;
import org.apache.rocketmq.client.ClientConfig;
import org.apache.rocketmq.client.consumer.DefaultLitePullConsumer;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.listener.ConsumeConcurrentlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerConcurrently;
import org.apache.rocketmq.client.consumer.store.ReadOffsetType;
import org.apache.rocketmq.client.consumer.store.RemoteBrokerOffsetStore;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageExt;

/** RocketMQ's own clients, each with a connection of its own, pointed at one address. Closing ends them all. */
final class Clients implements AutoCloseable {
    /** The limit of every wait. It is there to end a hang: a client with default settings can take 80 s to find a new leader. */
    static final int PATIENCE_SECONDS = 180;

    private static final AtomicInteger INSTANCES = new AtomicInteger();
    /** A JVM that has just started on a busy machine can spend the client's default of 3 s on loading classes. */
    private static final int REQUEST_TIMEOUT_MILLIS = 20_000;

    private final String address;
    private final Deque<Runnable> shutdowns = new ArrayDeque<>();

    Clients(String address) {
        this.address = address;
    }

    DefaultMQProducer producer() throws MQClientException {
        return start(new DefaultMQProducer("producers"));
    }

    <T extends DefaultMQProducer> T start(T producer) throws MQClientException {
        point(producer, producer::shutdown);
        producer.setSendMsgTimeout(REQUEST_TIMEOUT_MILLIS);
        producer.start();
        return producer;
    }

    /** A push consumer that has no listener yet. */
    DefaultMQPushConsumer consumer(String group, String topic, String tags) throws MQClientException {
        return subscribe(new DefaultMQPushConsumer(group), topic, tags);
    }

    DefaultMQPushConsumer subscribe(DefaultMQPushConsumer consumer, String topic, String tags) throws MQClientException {
        point(consumer, consumer::shutdown);
        consumer.setConsumeThreadMin(4);
        consumer.subscribe(topic, tags);
        return consumer;
    }

    DefaultLitePullConsumer puller(String group) {
        var consumer = new DefaultLitePullConsumer(group);
        point(consumer, consumer::shutdown);
        return consumer;
    }

    Queue<MessageExt> consume(String group, String topic) throws MQClientException {
        return consume(consumer(group, topic, "*"), message -> true);
    }

    /** Starts a consumer. Returns all that it is given, whether or not it {@code succeeds}. */
    static Queue<MessageExt> consume(DefaultMQPushConsumer consumer, Predicate<MessageExt> succeeds) throws MQClientException {
        var given = new ConcurrentLinkedQueue<MessageExt>();
        consumer.registerMessageListener((MessageListenerConcurrently) (messages, context) -> {
            given.addAll(messages);
            return messages.stream().allMatch(succeeds) ? ConsumeConcurrentlyStatus.CONSUME_SUCCESS : ConsumeConcurrentlyStatus.RECONSUME_LATER;
        });
        consumer.start();
        return given;
    }

    /** By the request that {@code mqadmin updateTopic} makes. The two lines of the client differ in its parameters. */
    static void create(DefaultMQProducer producer, String topic, int queues) throws Exception {
        var method = Arrays.stream(DefaultMQProducer.class.getMethods())
                .filter(it -> it.getName().equals("createTopic")).min(Comparator.comparingInt(Method::getParameterCount)).orElseThrow();
        method.invoke(producer, Arrays.copyOf(new Object[] {"TBW102", topic, queues}, method.getParameterCount()));
    }

    /** The queues that a topic's route lets a producer send to. */
    static int queueCount(DefaultMQProducer producer, String topic) {
        try {
            return producer.fetchPublishMessageQueues(topic).size();
        } catch (MQClientException noRoute) {
            return 0;
        }
    }

    /** Has a push consumer report its positions, until the server has them at the end of every queue of a topic. */
    @SuppressWarnings("deprecation")
    static void awaitCommitted(DefaultMQPushConsumer consumer, String topic) throws Exception {
        var stored = new RemoteBrokerOffsetStore(MQClientManager.getInstance().getOrCreateMQClientInstance(consumer), consumer.getConsumerGroup());
        for (var queue : consumer.fetchSubscribeMessageQueues(topic)) {
            await("the position in " + queue, () -> {
                consumer.getDefaultMQPushConsumerImpl().persistConsumerOffset();
                return Math.max(0, stored.readOffset(queue, ReadOffsetType.READ_FROM_STORE)) == consumer.maxOffset(queue);
            });
        }
    }

    static Message message(String topic, Object body) {
        return new Message(topic, body.toString().getBytes(StandardCharsets.UTF_8));
    }

    static String body(Message message) {
        return new String(message.getBody(), StandardCharsets.UTF_8);
    }

    static List<String> bodies(java.util.Collection<MessageExt> messages) {
        return messages.stream().map(Clients::body).sorted().toList();
    }

    static void check(boolean holds, Object otherwise) {
        if (!holds) {
            throw new AssertionError(otherwise);
        }
    }

    static void same(Object found, Object expected) {
        check(expected.equals(found), "expected " + expected + ", but found " + found);
    }

    static void await(String what, Callable<Boolean> done) throws Exception {
        for (long start = System.nanoTime(); !done.call(); Thread.sleep(20)) {
            check(System.nanoTime() - start < TimeUnit.SECONDS.toNanos(PATIENCE_SECONDS), "waited in vain for " + what);
        }
    }

    /** Checks that an action fails, and that the error or one of its causes holds a text. */
    static void refused(String text, Callable<?> action) {
        try {
            action.call();
        } catch (Exception failure) {
            for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
                if (cause.toString().contains(text)) {
                    return;
                }
            }
            throw new AssertionError("the error does not say: " + text, failure);
        }
        throw new AssertionError("it should have failed with: " + text);
    }

    @Override
    public void close() {
        shutdowns.forEach(Runnable::run);
    }

    void point(ClientConfig client, Runnable shutdown) {
        client.setNamesrvAddr(address);
        client.setClientIP("127.0.0.1");
        client.setInstanceName("client-" + INSTANCES.incrementAndGet());
        client.setMqClientApiTimeout(REQUEST_TIMEOUT_MILLIS);
        client.setPollNameServerInterval(300);
        client.setHeartbeatBrokerInterval(1000);
        shutdowns.push(shutdown);
    }
}
