package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.body;
import static uringlog.interop.Clients.consume;
import static uringlog.interop.Clients.message;
import static uringlog.interop.Clients.queueCount;
import static uringlog.interop.Clients.refused;
import static uringlog.interop.Clients.same;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.List;
import java.util.Set;
import java.util.stream.Stream;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.consumer.rebalance.AllocateMessageQueueAveragely;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.common.message.MessageExt;

/** Delays, timers, tracing and accounts, as an application uses them. */
public final class Applications {
    private static final String TRACES = "RMQ_SYS_TRACE_TOPIC";

    private Applications() {}

    /** Takes the uringlog binary, a new directory, and a NameServer's classpath. */
    public static void main(String[] arguments) {
        Checks.main(() -> {
            Path binary = Path.of(arguments[0]);
            Path work = Files.createDirectories(Path.of(arguments[1]));
            Checks.attempt("delay levels, never early", () -> {
                try (var node = Server.uringlog(binary, work.resolve("levels"), "--delay-levels", "1s,2s,3s")) {
                    Checks.with(node, Applications::delayLevels);
                }
            });
            try (var node = Server.uringlog(binary, work.resolve("alone"))) {
                Checks.attempt("timers, never early", () -> Checks.with(node, Applications::timers));
                Checks.attempt("tracing", () -> Checks.with(node, Applications::tracing));
            }
            Checks.attempt("--no-auto-create", () -> {
                try (var node = Server.uringlog(binary, work.resolve("closed"), "--no-auto-create")) {
                    Checks.with(node, clients -> refused("No route info", () -> clients.producer().send(message("unheard-of", "lost"))));
                }
            });
            String accounts = Files.writeString(work.resolve("plain_acl.yml"), Accounts.FILE).toString();
            try (var node = Server.uringlog(binary, work.resolve("guarded"), "--accounts", accounts)) {
                Accounts.checkAll("on a lone node", node, node);
            }
            try (var names = Server.nameServer(arguments[2], work.resolve("names"));
                    var node = Server.uringlog(binary, work.resolve("behind"), "--accounts", accounts, "--namesrv", names.address())) {
                Accounts.checkAll("behind a NameServer", names, node);
                Checks.attempt("tracing behind a NameServer", () -> {
                    node.stop();
                    try (var open = Server.uringlog(binary, work.resolve("traced"), "--namesrv", names.address())) {
                        Checks.with(names, Applications::tracing);
                        open.stop();
                    }
                });
            }
        });
    }

    /** A level past the last one means the last one. */
    private static void delayLevels(Clients clients) throws Exception {
        var producer = clients.producer();
        var arrivals = new Arrivals();
        producer.send(arrivals.delayed("levels", "level 0", 0, 0));
        var given = consume(clients.consumer("waiters", "levels", "*"), arrivals::add);
        arrivals.awaitAll();
        var full = arrivals.delayed("levels", "level 3", 3, 3000);
        full.setTags("paid");
        full.setKeys("order-17");
        full.putUserProperty("region", "eu");
        SendResult sent = producer.send(full);
        producer.send(arrivals.delayed("levels", "level 18", 18, 3000));
        producer.send(arrivals.delayed("levels", "level 2", 2, 2000));
        producer.send(arrivals.delayed("levels", "level 1", 1, 1000));
        arrivals.awaitAll();
        MessageExt got = given.stream().filter(it -> body(it).equals("level 3")).findAny().orElseThrow();
        same(List.of(got.getTopic(), got.getQueueId(), got.getMsgId(), got.getTags(), got.getKeys(), got.getUserProperty("region")),
                List.of("levels", sent.getMessageQueue().getQueueId(), sent.getMsgId(), "paid", "order-17", "eu"));
    }

    private static void timers(Clients clients) throws Exception {
        var producer = clients.producer();
        var arrivals = new Arrivals();
        producer.send(arrivals.timed("timers", "in the past", "TIMER_DELIVER_MS", -5000));
        consume(clients.consumer("sleepers", "timers", "*"), arrivals::add);
        arrivals.awaitAll();
        producer.send(arrivals.timed("timers", "in an hour", "TIMER_DELAY_SEC", 3_600_000));
        producer.send(arrivals.timed("timers", "at a time", "TIMER_DELIVER_MS", 2500));
        producer.send(arrivals.timed("timers", "in seconds", "TIMER_DELAY_SEC", 2000));
        producer.send(arrivals.timed("timers", "in milliseconds", "TIMER_DELAY_MS", 1500));
        arrivals.awaitAllBut(Set.of("in an hour"));
    }

    @SuppressWarnings("deprecation")
    private static void tracing(Clients clients) throws Exception {
        var producer = clients.start(new DefaultMQProducer("tracers", null, true, null));
        await("the server to register", () -> queueCount(producer, "TBW102") > 0);
        SendResult sent = producer.send(message("traced", "followed"));
        same(List.of(sent.isTraceOn(), sent.getRegionId()), List.of(true, "DefaultRegion"));
        var consumer = new DefaultMQPushConsumer("trackers", null, new AllocateMessageQueueAveragely(), true, null);
        var given = consume(clients.subscribe(consumer, "traced", "*"), message -> true);
        await("the message", () -> !given.isEmpty());
        same(Stream.of("TRACE_ON", "MSG_REGION", "CLUSTER").map(given.peek()::getProperty).toList(), List.of("true", "DefaultRegion", "DefaultCluster"));
        var traces = clients.consume("detectives", TRACES);
        await("the traces", () -> steps(traces, sent.getMsgId()).size() >= 3);
        same(steps(traces, sent.getMsgId()), List.of("Pub", "SubAfter", "SubBefore"));
        // This is how a console finds them.
        same(steps(producer.queryMessage(TRACES, sent.getMsgId(), 32, 0, Long.MAX_VALUE).getMessageList(), sent.getMsgId()),
                List.of("Pub", "SubAfter", "SubBefore"));
    }

    /** The kinds of the trace records about one message. */
    private static List<String> steps(java.util.Collection<MessageExt> traces, String id) {
        return traces.stream().flatMap(it -> Stream.of(body(it).split("\2"))).filter(it -> it.contains(id)).map(it -> it.split("\1")[0]).sorted().toList();
    }
}
