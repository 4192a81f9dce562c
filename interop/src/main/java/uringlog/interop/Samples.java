package uringlog.interop;

import com.google.gson.Gson;
import java.net.InetSocketAddress;
import java.util.ArrayList;
import java.util.Base64;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.common.message.MessageExtBatch;
import org.apache.rocketmq.store.PutMessageResult;

/** Seeded messages of every kind, for either store to write. */
final class Samples {
    private static final String[] TOPICS = {"orders", "pay-events_2", "%RETRY%group|a", "L".repeat(127)};
    private static final String[] TAGS = {null, "paid", "Aa", "BB", "polygenelubricants", "订单😀"};
    private static final String[] KEYS = {null, "Aa", "BB", "dup dup", "键1 😀key", "k1", "k2 k3"};
    private static final int[] SYS_FLAGS = {0, 0, 0, 0, 0, 0, 0x301, 0x4, 0x8, 0xC};
    private static final InetSocketAddress IPV6 = new InetSocketAddress("2001:db8::1", 40001);

    private final Random random;
    private final long seed;
    private int made;

    Samples(long seed) {
        this.seed = seed;
        random = new Random(seed);
    }

    private Line.Inner next() {
        var message = new Line.Inner();
        // A topic that only the first records have is wholly expired by retention.
        message.setTopic(made++ < 3 ? "early-" + seed : pick(TOPICS));
        message.setQueueId(made <= 3 ? 0 : random.nextInt(2));
        byte[] body = new byte[random.nextInt(8) == 0 ? 0 : random.nextInt(900)];
        random.nextBytes(body);
        message.setBody(body);
        message.setFlag(random.nextInt());
        message.setSysFlag(made <= 3 ? 0 : SYS_FLAGS[random.nextInt(SYS_FLAGS.length)]);
        message.setBornTimestamp(1_700_000_000_000L + made);
        message.setBornHost(Broker.HOST);
        message.setStoreHost(Broker.HOST);
        var properties = new HashMap<String, String>(Map.of("城市", "Zürich"));
        properties.put("TAGS", pick(TAGS));
        properties.put("KEYS", pick(KEYS));
        properties.put("UNIQ_KEY", random.nextInt(10) == 0 ? "U" + seed + "-" + made : null);
        properties.put("RETRY_TOPIC", random.nextInt(10) == 0 ? "orders" : null);
        properties.values().removeIf(value -> value == null);
        MessageAccessor.setProperties(message, properties);
        return message;
    }

    private String pick(String[] choices) {
        return choices[random.nextInt(choices.length)];
    }

    /** Input for {@code uringlog put --format jsonl}. */
    String jsonLines(int count) {
        var lines = new StringBuilder();
        var gson = new Gson();
        for (int at = 0; at < count; at++) {
            Line.Inner message = next();
            var properties = new HashMap<>(message.getProperties());
            var line = new HashMap<String, Object>(Map.of("topic", message.getTopic(), "queue", message.getQueueId()));
            line.put("tag", properties.remove("TAGS"));
            line.put("keys", properties.containsKey("KEYS") ? properties.remove("KEYS").split(" ") : null);
            line.put("properties", properties);
            line.put("flag", message.getFlag());
            line.put("sys_flag", message.getSysFlag());
            line.put("body_base64", Base64.getEncoder().encodeToString(message.getBody()));
            lines.append(gson.toJson(line)).append('\n');
        }
        return lines.toString();
    }

    /** Appends through RocketMQ, with IPv6 hosts, delayed messages and batches among the rest. */
    void write(Broker broker, int count) throws InterruptedException {
        while (made < count) {
            Line.Inner message = next();
            int kind = made > 3 && made + 2 < count && message.getSysFlag() == 0 ? random.nextInt(12) : -1;
            if (kind == 0) {
                message.setBornHost(IPV6);
                message.setBornHostV6Flag();
            } else if (kind == 1) {
                message.setStoreHost(IPV6);
                message.setStoreHostAddressV6Flag();
            } else if (kind == 2) {
                message.setTopic("SCHEDULE_TOPIC_XXXX");
                message.setQueueId(17);
                message.setDelayTimeLevel(18);
                MessageAccessor.putProperty(message, "REAL_TOPIC", "orders");
                MessageAccessor.putProperty(message, "REAL_QID", "0");
            }
            PutMessageResult result = kind == 3 ? broker.store.putMessages(batch(message)) : broker.store.putMessage(Broker.finish(message));
            if (!result.isOk()) {
                throw new IllegalStateException("RocketMQ refused a message: " + result);
            }
        }
        broker.awaitDispatch();
    }

    private MessageExtBatch batch(Line.Inner first) {
        List<Message> messages = new ArrayList<>(List.of(first, next(), next()));
        var batch = new MessageExtBatch();
        batch.setTopic(first.getTopic());
        batch.setQueueId(first.getQueueId());
        batch.setBody(MessageDecoder.encodeMessages(messages));
        batch.setBornTimestamp(first.getBornTimestamp());
        batch.setBornHost(Broker.HOST);
        batch.setStoreHost(Broker.HOST);
        batch.setWaitStoreMsgOK(true);
        return batch;
    }
}
