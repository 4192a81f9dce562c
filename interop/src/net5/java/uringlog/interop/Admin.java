package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.awaitCommitted;
import static uringlog.interop.Clients.bodies;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.consume;
import static uringlog.interop.Clients.message;
import static uringlog.interop.Clients.queueCount;
import static uringlog.interop.Clients.refused;
import static uringlog.interop.Clients.same;

import java.nio.file.Files;
import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import java.util.Queue;
import java.util.Set;
import java.util.regex.Pattern;
import org.apache.rocketmq.client.consumer.DefaultMQPushConsumer;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.client.producer.SendResult;
import org.apache.rocketmq.client.producer.SendStatus;
import org.apache.rocketmq.common.MQVersion;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.common.message.MessageQueue;
import org.apache.rocketmq.tools.admin.DefaultMQAdminExt;
import org.apache.rocketmq.tools.command.SubCommand;
import org.apache.rocketmq.tools.command.broker.BrokerConsumeStatsSubCommand;
import org.apache.rocketmq.tools.command.broker.BrokerStatusSubCommand;
import org.apache.rocketmq.tools.command.broker.GetBrokerConfigCommand;
import org.apache.rocketmq.tools.command.cluster.ClusterListSubCommand;
import org.apache.rocketmq.tools.command.connection.ConsumerConnectionSubCommand;
import org.apache.rocketmq.tools.command.connection.ProducerConnectionSubCommand;
import org.apache.rocketmq.tools.command.consumer.ConsumerProgressSubCommand;
import org.apache.rocketmq.tools.command.consumer.ConsumerStatusSubCommand;
import org.apache.rocketmq.tools.command.consumer.DeleteSubscriptionGroupCommand;
import org.apache.rocketmq.tools.command.consumer.UpdateSubGroupSubCommand;
import org.apache.rocketmq.tools.command.message.ConsumeMessageCommand;
import org.apache.rocketmq.tools.command.message.PrintMessageSubCommand;
import org.apache.rocketmq.tools.command.message.QueryMsgByIdSubCommand;
import org.apache.rocketmq.tools.command.message.QueryMsgByKeySubCommand;
import org.apache.rocketmq.tools.command.message.QueryMsgByOffsetSubCommand;
import org.apache.rocketmq.tools.command.message.QueryMsgByUniqueKeySubCommand;
import org.apache.rocketmq.tools.command.message.SendMessageCommand;
import org.apache.rocketmq.tools.command.namesrv.AddWritePermSubCommand;
import org.apache.rocketmq.tools.command.namesrv.WipeWritePermSubCommand;
import org.apache.rocketmq.tools.command.offset.ResetOffsetByTimeCommand;
import org.apache.rocketmq.tools.command.offset.SkipAccumulationSubCommand;
import org.apache.rocketmq.tools.command.stats.StatsAllSubCommand;
import org.apache.rocketmq.tools.command.topic.DeleteTopicSubCommand;
import org.apache.rocketmq.tools.command.topic.TopicClusterSubCommand;
import org.apache.rocketmq.tools.command.topic.TopicListSubCommand;
import org.apache.rocketmq.tools.command.topic.TopicRouteSubCommand;
import org.apache.rocketmq.tools.command.topic.TopicStatusSubCommand;
import org.apache.rocketmq.tools.command.topic.UpdateTopicPermSubCommand;
import org.apache.rocketmq.tools.command.topic.UpdateTopicSubCommand;

/** RocketMQ's mqadmin commands, and the figures that they print. */
public final class Admin {
    private interface Starter {
        Server start(String name, String cluster) throws Exception;
    }

    private static final String DATE = "20\\d\\d-\\d\\d-\\d\\d .*";
    /** A little more than the time between a node's registrations. */
    private static final long RENEWAL_MILLIS = 35_000;

    private final Clients clients;
    private final String routes;
    private final String node;
    private final boolean control;
    private final DefaultMQProducer producer;
    /** The messages of "orders". The first 8 alternate between its two queues, and the other 5 are in queue 0. */
    private final List<SendResult> sent = new ArrayList<>();
    private long afterFirstEight;
    private DefaultMQPushConsumer watcher;
    private Queue<MessageExt> watched;

    private Admin(Clients clients, Server routes, Server node, boolean control) throws Exception {
        this.clients = clients;
        this.routes = routes.address();
        this.node = node.address();
        this.control = control;
        producer = clients.producer();
    }

    /**
     * Takes the uringlog binary, a new directory, RocketMQ's classpath, and what to check: "alone", "behind" a NameServer,
     * or a real "broker", which shows that the checks ask for what a broker does.
     */
    public static void main(String[] arguments) {
        Checks.main(() -> {
            Path binary = Path.of(arguments[0]);
            Path work = Files.createDirectories(Path.of(arguments[1]));
            if (arguments[3].equals("alone")) {
                try (var node = Server.uringlog(binary, work.resolve("a"), "--name", "a")) {
                    Checks.with(node, clients -> new Admin(clients, node, node, false).commands());
                }
                return;
            }
            try (var names = Server.nameServer(arguments[2], work.resolve("names"))) {
                boolean control = arguments[3].equals("broker");
                // A pull that a broker still holds would create a deleted group again.
                behind(names, control, (name, cluster) -> control
                        ? Server.broker(arguments[2], work.resolve(name), names, "brokerName=" + name, "brokerClusterName=" + cluster,
                                "autoCreateSubscriptionGroup=false")
                        : Server.uringlog(binary, work.resolve(name), "--name", name, "--cluster", cluster, "--namesrv", names.address()));
            }
        });
    }

    /** A node of another cluster is drained first, so that it renews its registration while the commands run. */
    private static void behind(Server names, boolean control, Starter starter) throws Exception {
        try (var node = starter.start("a", "DefaultCluster"); var spare = starter.start("spare", "Spares"); var clients = new Clients(names.address())) {
            var admin = new Admin(clients, names, node, control);
            await("both to register", () -> queueCount(admin.producer, "TBW102") == 8);
            Checks.attempt("wipeWritePerm", () -> admin.drain(spare));
            long drained = System.currentTimeMillis();
            admin.commands();
            Checks.attempt("a drained node stays drained, until addWritePerm", () -> {
                await("a renewal", () -> {
                    same(queueCount(admin.producer, "spared"), 0);
                    Thread.sleep(500);
                    return System.currentTimeMillis() > drained + RENEWAL_MILLIS;
                });
                admin.run(new TopicRouteSubCommand(), "-t spared -l").has("Spares spare \\S+ 2 2 4");
                admin.run(new AddWritePermSubCommand(), "-b spare");
                same(admin.producer.send(message("spared", "again")).getSendStatus(), SendStatus.SEND_OK);
            });
        }
    }

    private void drain(Server spare) throws Exception {
        run(new UpdateTopicSubCommand(), "-b " + spare.address() + " -t spared -r 2 -w 2");
        await("the topic's route", () -> queueCount(producer, "spared") == 2);
        run(new WipeWritePermSubCommand(), "-b spare").has("wipe write perm of broker\\[spare] .* OK, [1-9]\\d*");
        same(queueCount(producer, "spared"), 0);
    }

    private void commands() throws Exception {
        Checks.step("updateTopic -b", () -> updateTopic("-b " + node, "orders", 2));
        Checks.attempt("updateTopic -c", () -> updateTopic("-c DefaultCluster", "drafts", 3));
        Checks.attempt("updateTopic with message.type", () -> {
            updateTopic("-c DefaultCluster -a +message.type=FIFO", "fifo", 1);
            same(tool().examineTopicConfig(node, "fifo").getAttributes().get("message.type"), "FIFO");
        });
        Checks.attempt("updateSubGroup", () -> {
            run(new UpdateSubGroupSubCommand(), "-c DefaultCluster -g laggards -r 7").has("create subscription group to " + node + " success.");
            same(tool().getAllSubscriptionGroup(node, 10_000).getSubscriptionGroupTable().get("laggards").getRetryMaxTimes(), 7);
        });
        Checks.step("one group falls behind, and one keeps up", this::traffic);
        topics();
        groups();
        messages();
        nodes();
        if (!control) {
            Checks.attempt("updateTopic with a topic's own settings", this::ownSettings);
        }
        changes();
    }

    private void updateTopic(String where, String topic, int queues) throws Exception {
        run(new UpdateTopicSubCommand(), where + " -t " + topic + " -r " + queues + " -w " + queues).has("create topic to " + node + " success.");
        await("the topic's route", () -> queueCount(producer, topic) == queues);
    }

    private void ownSettings() throws Exception {
        updateTopic("-c DefaultCluster -a +retention.ms=3600000,+compression.type=zstd", "packed", 1);
        same(tool().examineTopicConfig(node, "packed").getAttributes().get("retention.ms"), "3600000");
        String text = "again ".repeat(300);
        SendResult result = producer.send(message("packed", text));
        MessageExt stored = tool().viewMessage("packed", result.getOffsetMsgId());
        same(List.of(Clients.body(stored), stored.getStoreSize() < text.length() / 2), List.of(text, true));
    }

    private void traffic() throws Exception {
        while (sent.size() < 8) {
            send(sent.size() % 2);
        }
        var laggard = clients.consumer("laggards", "orders", "*");
        var given = consume(laggard, message -> true);
        await("eight messages", () -> given.size() >= 8);
        awaitCommitted(laggard, "orders");
        laggard.shutdown();
        afterFirstEight = System.currentTimeMillis();
        while (sent.size() < 13) {
            send(0);
        }
        run(new UpdateSubGroupSubCommand(), "-b " + node + " -g watchers");
        watcher = clients.consumer("watchers", "orders", "paid");
        watched = consume(watcher, message -> true);
        await("all messages", () -> watched.size() >= 13);
        awaitCommitted(watcher, "orders");
    }

    private void send(int queue) throws Exception {
        var message = message("orders", "order-" + sent.size());
        message.setTags("paid");
        message.setKeys(List.of("key-" + sent.size(), "customer"));
        sent.add(producer.send(message, new MessageQueue("orders", "a", queue)));
    }

    private void topics() {
        Checks.attempt("topicList", () -> run(new TopicListSubCommand(), "").has("orders", "drafts", "fifo", "%RETRY%watchers"));
        Checks.attempt("topicRoute", () -> {
            run(new TopicRouteSubCommand(), "-t orders -l").has("DefaultCluster a \\{0=" + node + "} 2 2 6", "Total: 1 2 2");
            run(new TopicRouteSubCommand(), "-t %RETRY%watchers -l").has("DefaultCluster a \\S+ 1 1 6");
        });
        Checks.attempt("topicStatus", () -> run(new TopicStatusSubCommand(), "-t orders").has("a 0 0 9 " + DATE, "a 1 0 4 " + DATE).times(2, "a .*"));
        Checks.attempt("topicClusterList", () -> same(run(new TopicClusterSubCommand(), "-t orders").lines(), List.of("DefaultCluster")));
    }

    private void groups() {
        Checks.attempt("consumerProgress -g", () -> run(new ConsumerProgressSubCommand(), "-g laggards")
                .has("orders a 0 9 4 5 0 " + DATE, "orders a 1 4 4 0 0 " + DATE, "Consume Diff Total: 5", "Consume Inflight Total: 0"));
        Checks.attempt("consumerProgress", () -> run(new ConsumerProgressSubCommand(), "")
                .has("laggards 0 OFFLINE \\d+ 5", "watchers 1 " + version() + " PUSH CLUSTERING \\d+ 0"));
        Checks.attempt("consumerConnection", () -> run(new ConsumerConnectionSubCommand(), "-g watchers")
                .has(connection(watcher.buildMQClientId()), "orders paid", "ConsumeType: CONSUME_PASSIVELY", "MessageModel: CLUSTERING",
                        "ConsumeFromWhere: CONSUME_FROM_LAST_OFFSET").times(1, ".* JAVA .*"));
        Checks.attempt("producerConnection", () -> soon(() -> run(new ProducerConnectionSubCommand(), "-g producers -t orders")
                .has("0001 " + connection(producer.buildMQClientId())).times(1, ".* JAVA .*")));
        Checks.attempt("consumerStatus", () -> run(new ConsumerStatusSubCommand(), "-g watchers -i " + watcher.buildMQClientId())
                .has("#Consumer Offset#", "orders a 0 9", "orders a 1 4"));
        Checks.attempt("brokerConsumeStats", () -> run(new BrokerConsumeStatsSubCommand(), "-b " + node).has("orders laggards a 0 9 4 5 .*", "Diff Total: 5"));
        // A broker samples its counts every ten seconds.
        Checks.attempt("statsAll", () -> soon(() -> run(new StatsAllSubCommand(), "-t orders")
                .has("orders laggards 5 \\S+ \\S+ 13 8", "orders watchers 0 \\S+ \\S+ 13 13")));
    }

    private void messages() {
        Checks.attempt("queryMsgById", () -> shows(run(new QueryMsgByIdSubCommand(), "-t orders -i " + sent.get(3).getOffsetMsgId()), 3)
                .has(".*consumerGroup=watchers, trackType=CONSUMED,.*"));
        Checks.attempt("queryMsgByUniqueKey", () -> shows(run(new QueryMsgByUniqueKeySubCommand(), "-t orders -i " + sent.get(9).getMsgId()), 9)
                .has(".*consumerGroup=watchers, trackType=CONSUMED,.*", ".*consumerGroup=laggards, trackType=NOT_ONLINE,.*"));
        Checks.attempt("queryMsgByOffset", () -> shows(run(new QueryMsgByOffsetSubCommand(), "-t orders -b a -i 1 -o 2"), 5));
        Checks.attempt("queryMsgByKey", () -> {
            run(new QueryMsgByKeySubCommand(), "-t orders -k key-5").has(sent.get(5).getMsgId() + " 1 2( .*)?").times(1, "\\w+ \\d \\d+.*");
            run(new QueryMsgByKeySubCommand(), "-t orders -k customer -m 2")
                    .has(sent.get(11).getMsgId() + " 0 7( .*)?", sent.get(12).getMsgId() + " 0 8( .*)?").times(2, "\\w+ \\d \\d+.*");
        });
        Checks.attempt("printMsg", () -> {
            var printed = run(new PrintMessageSubCommand(), "-t orders").has("minOffset=0, maxOffset=9, .*queueId=0]", "minOffset=0, maxOffset=4, .*queueId=1]");
            for (int at = 0; at < sent.size(); at++) {
                printed.times(1, "MSGID: " + sent.get(at).getMsgId() + " .* BODY: order-" + at);
            }
        });
        Checks.attempt("sendMessage", () -> {
            run(new SendMessageCommand(), "-t drafts -p sketch -k pencil -c rough -b a -i 2").has("a 2 SEND_OK \\w+");
            soon(() -> run(new TopicStatusSubCommand(), "-t drafts").has("a 0 0 0", "a 1 0 0", "a 2 0 1 " + DATE));
        });
        Checks.attempt("consumeMessage", () -> run(new ConsumeMessageCommand(), "-t orders -b a -i 0 -o 4 -c 2")
                .has("MSGID: .* BODY: order-8", "MSGID: .* BODY: order-9").times(2, "MSGID: .*"));
    }

    /** The command leaves the body in a file of its own choosing. */
    private Printed shows(Printed printed, int at) throws Exception {
        Path file = Path.of(printed.after("Message Body Path:"));
        String body = Files.readString(file);
        Files.delete(file);
        same(body, "order-" + at);
        SendResult result = sent.get(at);
        return printed.has("Topic: orders", "Tags: \\[paid]", "Keys: \\[key-" + at + " customer]", "Store Host: " + node,
                "Queue ID: " + result.getMessageQueue().getQueueId(), "Queue Offset: " + result.getQueueOffset(), "CommitLog Offset: " + logOffset(result));
    }

    private void nodes() {
        Checks.attempt("clusterList", () -> run(new ClusterListSubCommand(), "-c DefaultCluster")
                .has("DefaultCluster a 0 " + node + " (V|uringlog-)\\d\\S+ .* 0\\.\\d\\d [01]\\.\\d{4} true").lacks(".*null.*"));
        Checks.attempt("clusterList -m", () -> run(new ClusterListSubCommand(), "-c DefaultCluster -m").has("DefaultCluster a 0 0 14 [1-9]\\d*"));
        Checks.attempt("brokerStatus", () -> {
            var printed = run(new BrokerStatusSubCommand(), "-b " + node).has("putMessageTimesTotal : 14", "commitLogMinOffset : 0", "brokerActive : true");
            long first = Long.parseLong(printed.after("earliestMessageTimeStamp :"));
            check(Long.parseLong(printed.after("bootTimestamp :")) <= first && first <= afterFirstEight, printed);
            long end = Long.parseLong(printed.after("commitLogMaxOffset :"));
            check(end > logOffset(sent.get(12)), printed);
            printed.has("msgPutTotalTodayNow : 14");
        });
        Checks.attempt("getBrokerConfig", () -> run(new GetBrokerConfigCommand(), "-b " + node).has("brokerName = a", "brokerClusterName = DefaultCluster",
                "listenPort = " + node.split(":")[1], "defaultTopicQueueNums = 4", "autoCreateTopicEnable = true", "mappedFileSizeCommitLog = 8388608"));
    }

    private void changes() {
        Checks.attempt("resetOffsetByTime, of a live group", () -> {
            same(watched.size(), 13);
            watched.clear();
            run(new ResetOffsetByTimeCommand(), "-g watchers -t orders -s " + afterFirstEight).has("a 0 4", "a 1 4");
            // A pull that a broker holds learns of the reset only when a message wakes it.
            send(0);
            await("the messages again", () -> watched.size() >= 6);
            awaitCommitted(watcher, "orders");
            same(bodies(watched), List.of("order-10", "order-11", "order-12", "order-13", "order-8", "order-9"));
        });
        Checks.attempt("skipAccumulatedMessage", () -> {
            long end = sent.size() - 4;
            run(new SkipAccumulationSubCommand(), "-g laggards -t orders").has("a 0 (.* )?" + end, "a 1 (.* )?4");
            run(new ConsumerProgressSubCommand(), "-g laggards").has("orders a 0 " + end + " " + end + " 0 .*", "Consume Diff Total: 0");
        });
        Checks.attempt("updateTopicPerm", () -> {
            run(new UpdateTopicPermSubCommand(), "-c DefaultCluster -t drafts -p 4").has("update topic perm from 6 to 4 in " + node + " success.");
            soon(() -> run(new TopicRouteSubCommand(), "-t drafts -l").has("DefaultCluster a \\S+ 3 3 4"));
            same(queueCount(producer, "drafts"), 0);
            // A broker leaves it at the route, and takes a send that names a queue.
            if (!control) {
                refused("CODE: 16", () -> producer.send(message("drafts", "late"), new MessageQueue("drafts", "a", 0)));
            }
        });
        Checks.attempt("deleteSubGroup", () -> {
            run(new DeleteSubscriptionGroupCommand(), "-c DefaultCluster -g laggards -r true").has("delete subscription group \\[laggards] .* success.");
            var tool = tool();
            check(!tool.getAllSubscriptionGroup(node, 10_000).getSubscriptionGroupTable().containsKey("laggards"), "the group is still listed");
            same(tool.queryTopicConsumeByWho("orders").getGroupList(), Set.of("watchers"));
            run(new TopicListSubCommand(), "").lacks("%RETRY%laggards");
        });
        Checks.attempt("deleteTopic", () -> {
            run(new DeleteTopicSubCommand(), "-c DefaultCluster -t drafts").has("delete topic \\[drafts] from cluster .* success.");
            run(new TopicListSubCommand(), "").has("orders").lacks("drafts");
            refused("CODE: 17", () -> run(new TopicRouteSubCommand(), "-t drafts"));
            updateTopic("-b " + node, "drafts", 3);
            run(new PrintMessageSubCommand(), "-t drafts").lacks("MSGID: .*");
        });
    }

    private Printed run(SubCommand command, String arguments) throws Exception {
        return Printed.by(command, routes, arguments);
    }

    /** The library behind the commands, for what none of them prints. */
    private DefaultMQAdminExt tool() throws Exception {
        var tool = new DefaultMQAdminExt();
        clients.point(tool, tool::shutdown);
        tool.start();
        return tool;
    }

    /** Repeats a check of a figure that trails the events, and reports its last failure. */
    private static void soon(Checks.Action action) throws Exception {
        for (long end = System.currentTimeMillis() + Clients.PATIENCE_SECONDS * 1000L; ; Thread.sleep(500)) {
            try {
                action.run();
                return;
            } catch (Exception | AssertionError failure) {
                if (System.currentTimeMillis() > end) {
                    throw failure;
                }
            }
        }
    }

    private static long logOffset(SendResult result) {
        return Long.parseLong(result.getOffsetMsgId().substring(16), 16);
    }

    private static String connection(String clientId) {
        return Pattern.quote(clientId) + " 127\\.0\\.0\\.1:\\d+ JAVA " + version();
    }

    private static String version() {
        return MQVersion.getVersionDesc(MQVersion.CURRENT_VERSION);
    }
}
