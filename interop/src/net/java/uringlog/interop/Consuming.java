package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.bodies;
import static uringlog.interop.Clients.body;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.consume;
import static uringlog.interop.Clients.message;
import static uringlog.interop.Clients.refused;
import static uringlog.interop.Clients.same;

import java.util.ArrayList;
import java.util.Collection;
import java.util.Collections;
import java.util.List;
import java.util.Set;
import java.util.concurrent.ConcurrentLinkedQueue;
import java.util.stream.Collectors;
import java.util.stream.IntStream;
import org.apache.rocketmq.client.consumer.MessageSelector;
import org.apache.rocketmq.client.consumer.listener.ConsumeOrderlyStatus;
import org.apache.rocketmq.client.consumer.listener.MessageListenerOrderly;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.MessageExt;

/** What consumers do. */
final class Consuming {
    private Consuming() {}

    static void pushWithTags(Clients clients) throws Exception {
        var given = consume(clients.consumer("taggers", "tagged", "paid || shipped"), message -> true);
        var producer = clients.producer();
        for (String tag : List.of("new", "paid", "lost", "new", "new", "shipped")) {
            var message = message("tagged", tag);
            message.setTags(tag);
            producer.send(message, (queues, it, argument) -> queues.get(0), null);
        }
        await("two messages", () -> given.size() >= 2);
        same(bodies(given), List.of("paid", "shipped"));
    }

    static void litePullResumes(Clients clients) throws Exception {
        var producer = clients.producer();
        for (String round : List.of("first", "second")) {
            for (int at = 0; at < 8; at++) {
                producer.send(message("pulled", round));
            }
            var puller = clients.puller("pullers");
            puller.setAutoCommit(false);
            puller.subscribe("pulled", "*");
            puller.start();
            var given = new ArrayList<MessageExt>();
            await("eight messages", () -> given.addAll(puller.poll(100)) && given.size() >= 8);
            same(bodies(given), Collections.nCopies(8, round));
            commit(puller);
            puller.shutdown();
        }
    }

    @SuppressWarnings("deprecation")
    private static void commit(org.apache.rocketmq.client.consumer.DefaultLitePullConsumer puller) {
        puller.commitSync();
    }

    static void orderly(Clients clients) throws Exception {
        var producer = clients.producer();
        for (int at = 0; at < 100; at++) {
            producer.send(message("ordered", at), (queues, it, key) -> queues.get((Integer) key % 2), at);
        }
        var consumer = clients.consumer("sequencers", "ordered", "*");
        consumer.setMaxReconsumeTimes(2);
        consumer.setSuspendCurrentQueueTimeMillis(10);
        var done = new ConcurrentLinkedQueue<Integer>();
        consumer.registerMessageListener((MessageListenerOrderly) (messages, context) -> {
            int number = Integer.parseInt(body(messages.get(0)));
            return number != 50 && done.add(number) ? ConsumeOrderlyStatus.SUCCESS : ConsumeOrderlyStatus.SUSPEND_CURRENT_QUEUE_A_MOMENT;
        });
        consumer.start();
        var dead = clients.consume("undertakers", "%DLQ%sequencers");
        await("all in order", () -> done.size() >= 99 && !dead.isEmpty());
        for (int parity : List.of(0, 1)) {
            same(done.stream().filter(it -> it % 2 == parity).toList(), IntStream.range(0, 100).filter(it -> it % 2 == parity && it != 50).boxed().toList());
        }
        same(bodies(dead), List.of("50"));
    }

    static void retriesAndDeadLetters(Clients clients) throws Exception {
        var consumer = clients.consumer("triers", "flaky", "*");
        consumer.setMaxReconsumeTimes(2);
        var given = consume(consumer, message -> body(message).equals("once") && message.getReconsumeTimes() == 1);
        var dead = clients.consume("mourners", "%DLQ%triers");
        var producer = clients.producer();
        producer.send(message("flaky", "once"));
        String id = producer.send(message("flaky", "always")).getMsgId();
        await("the retries", () -> given.size() >= 5 && !dead.isEmpty());
        same(given.stream().map(it -> it.getTopic() + " " + body(it) + " " + it.getReconsumeTimes()).sorted().toList(),
                List.of("flaky always 0", "flaky always 1", "flaky always 2", "flaky once 0", "flaky once 1"));
        same(dead.stream().map(MessageExt::getMsgId).toList(), List.of(id));
        check(dead.peek().getStoreTimestamp() - dead.peek().getBornTimestamp() >= 300 + 600, "the retries did not wait");
    }

    static void rebalance(Clients clients) throws Exception {
        var producer = clients.producer();
        var first = clients.consume("sharers", "shared");
        await("one consumer to have all queues", () -> probe(producer, List.of(first)).equals(List.of(4)));
        var joiner = clients.consumer("sharers", "shared", "*");
        var second = consume(joiner, message -> true);
        await("each to have two", () -> probe(producer, List.of(first, second)).equals(List.of(2, 2)));
        check(Collections.disjoint(queuesOf(first), queuesOf(second)), "a queue has two consumers");
        joiner.shutdown();
        await("the first to have all again", () -> probe(producer, List.of(first)).equals(List.of(4)));
    }

    static void sqlIsRefused(Clients clients) throws Exception {
        var consumer = clients.consumer("analysts", "tagged", "*");
        consumer.subscribe("tagged", MessageSelector.bySql("region = 'eu'"));
        refused("SQL92 is not supported", () -> consume(consumer, message -> true));
    }

    /** Sends to each queue, and returns how many queues each consumer then gets messages from. */
    private static List<Integer> probe(DefaultMQProducer producer, List<Collection<MessageExt>> consumers) throws Exception {
        consumers.forEach(Collection::clear);
        for (int queue = 0; queue < 4; queue++) {
            producer.send(message("shared", queue), (queues, it, at) -> queues.get((Integer) at), queue);
        }
        Thread.sleep(300);
        return consumers.stream().map(given -> queuesOf(given).size()).toList();
    }

    private static Set<Integer> queuesOf(Collection<MessageExt> messages) {
        return messages.stream().map(MessageExt::getQueueId).collect(Collectors.toSet());
    }
}
