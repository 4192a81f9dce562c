package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.bodies;
import static uringlog.interop.Clients.body;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.message;
import static uringlog.interop.Clients.refused;
import static uringlog.interop.Clients.same;

import java.util.List;
import java.util.Set;
import java.util.concurrent.CompletableFuture;
import java.util.stream.Collectors;
import org.apache.rocketmq.client.producer.LocalTransactionState;
import org.apache.rocketmq.client.producer.SendCallback;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.client.producer.TransactionListener;
import org.apache.rocketmq.client.producer.TransactionMQProducer;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageClientExt;
import org.apache.rocketmq.common.message.MessageExt;

/** What producers do. */
final class Sending {
    private Sending() {}

    static void everyKindOfSend(Clients clients) throws Exception {
        var producer = clients.producer();
        var full = message("sends", "sync");
        full.setTags("päid");
        full.setKeys(List.of("a", "b"));
        full.setFlag(-7);
        full.putUserProperty("region", "eu \"west\"");
        SendResult sent = producer.send(full);
        same(sent.getSendStatus(), SendStatus.SEND_OK);
        same(producer.send(message("sends", "async"), sent.getMessageQueue()).getQueueOffset(), sent.getQueueOffset() + 1);
        same(async(clients, message("sends", "async")).getSendStatus(), SendStatus.SEND_OK);
        producer.sendOneway(message("sends", "one-way"));
        SendResult batch = producer.send(List.of(message("sends", "batch 1"), message("sends", "batch 22"), message("sends", "batch 3")));
        String large = "z".repeat(200_000);
        producer.send(message("sends", large));

        var given = clients.consume("all", "sends");
        await("eight messages", () -> given.size() >= 8);
        same(bodies(given), List.of("async", "async", "batch 1", "batch 22", "batch 3", "one-way", "sync", large));
        MessageExt first = given.stream().filter(it -> body(it).equals("sync")).findAny().orElseThrow();
        same(List.of(first.getMsgId(), offsetId(first), first.getTags(), first.getKeys(), first.getFlag(), first.getUserProperty("region")),
                List.of(sent.getMsgId(), sent.getOffsetMsgId(), "päid", "a b", -7, "eu \"west\""));
        same(given.stream().filter(it -> body(it).startsWith("batch")).map(Sending::offsetId).collect(Collectors.toSet()),
                Set.of(batch.getOffsetMsgId().split(",")));
        check(given.stream().allMatch(it -> it.getStoreSize() < 2000), "the large body was not stored compressed");
    }

    @SuppressWarnings("deprecation")
    static void lookups(Clients clients) throws Exception {
        var producer = clients.producer();
        var keyed = message("lookups", "wanted");
        keyed.setKeys("order-17");
        var queue = producer.send(message("lookups", "before")).getMessageQueue();
        Thread.sleep(5);
        long between = System.currentTimeMillis();
        SendResult sent = producer.send(keyed, queue);
        same(List.of(producer.minOffset(queue), producer.searchOffset(queue, between), producer.maxOffset(queue)), List.of(0L, 1L, 2L));
        check(producer.earliestMsgStoreTime(queue) < between, "the first message's time is wrong");
        same(bodies(producer.queryMessage("lookups", "order-17", 10, 0, Long.MAX_VALUE).getMessageList()), List.of("wanted"));
        same(body(producer.viewMessage("lookups", sent.getOffsetMsgId())), "wanted");
        refused("no message", () -> producer.queryMessage("lookups", "order-18", 10, 0, Long.MAX_VALUE));
    }

    static void transactions(Clients clients) throws Exception {
        var producer = new TransactionMQProducer("transactors");
        producer.setTransactionListener(new TransactionListener() {
            @Override
            public LocalTransactionState executeLocalTransaction(Message message, Object argument) {
                return LocalTransactionState.valueOf(body(message).split(" ")[0]);
            }

            @Override
            public LocalTransactionState checkLocalTransaction(MessageExt message) {
                return LocalTransactionState.valueOf(body(message).split(" ")[1]);
            }
        });
        clients.start(producer);
        for (String states : List.of("ROLLBACK_MESSAGE COMMIT_MESSAGE", "UNKNOW ROLLBACK_MESSAGE", "UNKNOW UNKNOW",
                "COMMIT_MESSAGE ROLLBACK_MESSAGE", "UNKNOW COMMIT_MESSAGE")) {
            var message = message("transactions", states);
            // No check may overtake the producer's own decision, which it would contradict.
            message.putUserProperty("CHECK_IMMUNITY_TIME_IN_SECONDS", "5");
            same(producer.sendMessageInTransaction(message, null).getSendStatus(), SendStatus.SEND_OK);
        }
        var delivered = clients.consume("deliveries", "transactions");
        var abandoned = clients.consume("auditors", "TRANS_CHECK_MAX_TIME_TOPIC");
        await("the decisions", () -> delivered.size() >= 2 && !abandoned.isEmpty());
        same(bodies(delivered), List.of("COMMIT_MESSAGE ROLLBACK_MESSAGE", "UNKNOW COMMIT_MESSAGE"));
        same(bodies(abandoned), List.of("UNKNOW UNKNOW"));
    }

    static void delayed(Clients clients) throws Exception {
        var producer = clients.producer();
        var arrivals = new Arrivals();
        producer.send(arrivals.expect("delays", "at once"));
        Clients.consume(clients.consumer("waiters", "delays", "*"), arrivals::add);
        arrivals.awaitAll();
        producer.send(arrivals.delayed("delays", "later", 1, 1000));
        arrivals.awaitAll();
    }

    private static SendResult async(Clients clients, Message message) throws Exception {
        var result = new CompletableFuture<SendResult>();
        clients.producer().send(message, new SendCallback() {
            @Override
            public void onSuccess(SendResult sent) {
                result.complete(sent);
            }

            @Override
            public void onException(Throwable failure) {
                result.completeExceptionally(failure);
            }
        });
        return result.get();
    }

    private static String offsetId(MessageExt message) {
        return ((MessageClientExt) message).getOffsetMsgId();
    }
}
