package uringlog.interop;

import static uringlog.interop.Judge.require;

import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.stream.IntStream;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.common.message.MessageExt;

/** A store whose topics have expired, been compacted, erased and packed goes to a broker, and comes back. */
final class Thinned {
    private static final int COUNT = 600;
    private static final int KEYS = 7;
    private static final String LINE = "{\"topic\":\"%s\",\"keys\":[\"%s\"],\"body\":\"%s\"}\n";

    private Thinned() {}

    static void handBack(Uringlog store) throws Exception {
        Judge.end(store.put(LINE.formatted("clicks", "c", "first")), false);
        store.run("topic", "audit", "--compress", "lz4");
        store.run("topic", "table", "--compact", "--compress", "zstd");
        var lines = new StringBuilder();
        for (int at = 0; at < COUNT; at++) {
            lines.append(LINE.formatted("clicks", "c", "x".repeat(1500)));
            lines.append(LINE.formatted("table", "k" + at % KEYS, body(at)));
            if (at % 50 == 0) {
                lines.append(LINE.formatted("audit", "a", body(at))).append(LINE.formatted("secret", "s", "SECRET"));
            }
        }
        Judge.end(store.put(lines.toString()), false);
        store.run("topic", "clicks", "--retention-age", "1ms");
        store.run("delete", "--topic", "secret", "--erase");
        Thread.sleep(200);
        store.run("trim");
        store.run("hand-back");

        Map<String, List<String>> expected = Map.of(
                "audit", IntStream.range(0, COUNT / 50).mapToObj(at -> body(50 * at)).toList(),
                "table", IntStream.range(COUNT - KEYS, COUNT).mapToObj(Thinned::body).toList(),
                "clicks", List.of(),
                "secret", List.of());
        try (Broker broker = Judge.open(store)) {
            for (var topic : expected.entrySet()) {
                List<String> read = read(broker, topic.getKey());
                require(read.equals(topic.getValue()), "RocketMQ reads " + read.size() + " messages of " + topic.getKey());
                append(broker, topic.getKey());
                read.add("anew");
                require(read(broker, topic.getKey()).equals(read), "RocketMQ loses its own append to " + topic.getKey());
            }
            // Its index still leads to some fillers, which a client drops since they lack the key.
            var found = broker.store.queryMessage("clicks", "c", 10_000, 0, Long.MAX_VALUE);
            require(found.getMessageBufferList().stream().map(bytes -> MessageDecoder.decode(bytes.slice(), false))
                    .noneMatch(it -> it != null && "c".equals(it.getKeys())), "RocketMQ finds an expired message by its key");
            found.release();
        }
        store.run("recover");
        store.run("verify");
        List<String> audit = store.json("get", "--topic", "audit", "--queue", "0").stream().map(it -> it.get("body").getAsString()).toList();
        require(audit.size() == COUNT / 50 + 1 && audit.get(0).equals(body(0)), "the broker's turn has lost a message");
    }

    private static String body(int number) {
        return ("value " + number + ". ").repeat(40);
    }

    private static void append(Broker broker, String topic) throws Exception {
        var message = new Line.Inner();
        message.setTopic(topic);
        message.setBody("anew".getBytes(StandardCharsets.UTF_8));
        message.setBornHost(Broker.HOST);
        message.setStoreHost(Broker.HOST);
        require(broker.store.putMessage(Broker.finish(message)).isOk(), "RocketMQ refuses an append to " + topic);
        broker.awaitDispatch();
    }

    /** Pulls a queue from offset 0 as a consumer would, and unpacks the bodies as its client would. */
    private static List<String> read(Broker broker, String topic) throws Exception {
        var bodies = new ArrayList<String>();
        long end = broker.store.getMaxOffsetInQueue(topic, 0);
        for (long at = 0; at < end; ) {
            var result = broker.store.getMessage("judge", topic, 0, at, 32, null);
            for (var bytes : result.getMessageBufferList()) {
                MessageExt message = MessageDecoder.decode(bytes.slice(), true, true);
                require(message != null && message.getTopic().equals(topic), "RocketMQ gives a filler or another topic's message for " + topic);
                bodies.add(new String(message.getBody(), StandardCharsets.UTF_8));
            }
            require(result.getNextBeginOffset() > at, "RocketMQ is stuck at offset " + at + " of " + topic + ": " + result.getStatus());
            at = result.getNextBeginOffset();
            result.release();
        }
        return bodies;
    }
}
