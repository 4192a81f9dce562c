package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.awaitCommitted;
import static uringlog.interop.Clients.bodies;
import static uringlog.interop.Clients.body;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.consume;
import static uringlog.interop.Clients.create;
import static uringlog.interop.Clients.message;
import static uringlog.interop.Clients.queueCount;
import static uringlog.interop.Clients.same;

import java.util.Arrays;
import java.util.List;
import java.util.concurrent.Callable;
import org.apache.rocketmq.acl.common.AclClientRPCHook;
import org.apache.rocketmq.acl.common.SessionCredentials;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.exception.MQBrokerException;
import org.apache.rocketmq.client.exception.MQClientException;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.remoting.RPCHook;

/** What each account of a plain accounts file may do, and may not. */
@SuppressWarnings("deprecation")
final class Accounts {
    static final String FILE = """
            accounts:
              - accessKey: operator
                secretKey: operator-secret
                admin: true
              - accessKey: shopfront
                secretKey: shopfront-secret
                whiteRemoteAddress:
                admin: false
                defaultTopicPerm: DENY
                defaultGroupPerm: DENY
                topicPerms:
                  - both=PUB|SUB
                  - outbox=PUB
                  - inbox=SUB
                  - forbidden=DENY
                groupPerms:
                  # A comment, as in RocketMQ's sample.
                  - clerks=SUB
                  - outcasts=DENY
            """;
    private static final int NO_PERMISSION = 16;
    private static final List<String> TOPICS = List.of("both", "outbox", "inbox", "forbidden", "unlisted");
    private static final RPCHook SHOP = signer("shopfront", "shopfront-secret");

    private final Clients clients;
    private final boolean alone;
    private final DefaultMQProducer operator;

    private Accounts(Clients clients, boolean alone) throws Exception {
        this.clients = clients;
        this.alone = alone;
        operator = producer(signer("operator", "operator-secret"));
    }

    static void checkAll(String where, Server routes, Server node) throws Exception {
        Checks.with(routes, clients -> {
            var accounts = new Accounts(clients, routes == node);
            Checks.step("an administrator creates topics and sends, " + where, accounts::administrator);
            Checks.attempt("an account sends, consumes and retries where it may", accounts::allowed);
            Checks.attempt("an account is denied other topics, groups and administration", accounts::limited);
            Checks.attempt("no signature, a wrong secret and an unknown key are denied", accounts::strangers);
        });
        Checks.attempt("the log holds no secret", () -> check(!node.log().contains("-secret"), node.log()));
    }

    private void administrator() throws Exception {
        await("the server to register", () -> queueCount(operator, "TBW102") > 0);
        for (String topic : TOPICS) {
            create(operator, topic, 1);
            await("the topic's route", () -> queueCount(operator, topic) == 1);
            same(operator.send(message(topic, "first")).getSendStatus(), SendStatus.SEND_OK);
        }
    }

    private void allowed() throws Exception {
        var producer = producer(SHOP);
        same(producer.send(message("outbox", "second")).getSendStatus(), SendStatus.SEND_OK);
        same(producer.send(List.of(message("both", "batched"), message("both", "flaky"))).getSendStatus(), SendStatus.SEND_OK);
        same(pull(SHOP, "clerks", "inbox"), List.of("first"));
        var consumer = clients.subscribe(new DefaultMQPushConsumer("clerks", SHOP, new AllocateMessageQueueAveragely()), "both", "*");
        var given = consume(consumer, message -> !body(message).equals("flaky") || message.getReconsumeTimes() > 0);
        await("the messages and the retry", () -> given.size() >= 4);
        same(bodies(given), List.of("batched", "first", "flaky", "flaky"));
        awaitCommitted(consumer, "both");
        // A client whose send-back is denied tries again by itself.
        same(operator.maxOffset(queue("%RETRY%clerks")), 1L);
        consumer.shutdown();
    }

    private void limited() throws Exception {
        var producer = producer(SHOP);
        for (String topic : List.of("inbox", "forbidden", "unlisted")) {
            deniedSend(producer, topic);
        }
        for (String topic : List.of("outbox", "forbidden", "unlisted")) {
            denied("a pull from " + topic, () -> pull(SHOP, "clerks", topic));
        }
        for (String group : List.of("outcasts", "others")) {
            denied("a pull by " + group, () -> pull(SHOP, group, "both"));
        }
        denied("a change of a topic", () -> {
            create(producer, "both", 2);
            return null;
        });
        same(queueCount(operator, "both"), 1);
    }

    private void strangers() throws Exception {
        for (RPCHook stranger : Arrays.asList(null, signer("shopfront", "guessed-secret"), signer("intruder", "shopfront-secret"))) {
            var producer = producer(stranger);
            deniedSend(producer, "both");
            denied("a stranger's pull", () -> pull(stranger, "clerks", "both"));
            check(!alone || queueCount(producer, "both") == 0, "a stranger was given a route");
        }
    }

    private void deniedSend(DefaultMQProducer producer, String topic) throws Exception {
        long end = operator.maxOffset(queue(topic));
        denied("a send to " + topic, () -> producer.send(message(topic, "denied")));
        same(operator.maxOffset(queue(topic)), end);
    }

    /** The server must answer with a refusal. A lone node may refuse the route already, which the client reports as none. */
    private void denied(String what, Callable<?> action) {
        try {
            action.call();
        } catch (Exception failure) {
            for (Throwable cause = failure; cause != null; cause = cause.getCause()) {
                int code = cause instanceof MQBrokerException it ? it.getResponseCode() : cause instanceof MQClientException it ? it.getResponseCode() : -1;
                boolean noRoute = cause.toString().contains("No route info") || cause.toString().matches("(?s).*The broker\\[.*] not exist.*");
                if (code == NO_PERMISSION || alone && noRoute) {
                    return;
                }
            }
            throw new AssertionError(what + " failed, but not for want of permission", failure);
        }
        throw new AssertionError(what + " was allowed");
    }

    private List<String> pull(RPCHook signer, String group, String topic) throws Exception {
        var consumer = new org.apache.rocketmq.client.consumer.DefaultMQPullConsumer(group, signer);
        clients.point(consumer, consumer::shutdown);
        consumer.start();
        try {
            return bodies(consumer.pull(queue(topic), "*", 0, 32).getMsgFoundList());
        } finally {
            consumer.shutdown();
        }
    }

    private MessageQueue queue(String topic) throws Exception {
        return operator.fetchPublishMessageQueues(topic).get(0);
    }

    private DefaultMQProducer producer(RPCHook signer) throws Exception {
        return clients.start(new DefaultMQProducer("producers", signer));
    }

    private static RPCHook signer(String key, String secret) {
        return new AclClientRPCHook(new SessionCredentials(key, secret));
    }
}
