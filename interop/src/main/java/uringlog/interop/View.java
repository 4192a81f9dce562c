package uringlog.interop;

import com.google.gson.JsonElement;
import com.google.gson.JsonObject;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.List;
import java.util.Map;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.stream.Stream;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.store.DefaultMessageStore;

/** All that a store serves, as one line for each record, queue and key, so that two stores can be compared. */
final class View {
    private static final int BLANK_MAGIC = 0xCBD43194;
    /** uringlog hides the records of this topic, and a broker puts them in no queue. */
    private static final String STATE_TOPIC = "%URINGLOG%";

    private View() {}

    static Set<String> of(Broker broker) throws Exception {
        DefaultMessageStore store = broker.store;
        var lines = new TreeSet<String>();
        var keys = new TreeSet<String>();
        for (long offset = store.getMinPhyOffset(); offset < store.getMaxPhyOffset(); ) {
            var data = store.getCommitLogData(offset);
            ByteBuffer bytes = data.getByteBuffer();
            offset += bytes.getInt(0);
            if (bytes.getInt(4) != BLANK_MAGIC && !decode(bytes).getTopic().equals(STATE_TOPIC)) {
                MessageExt it = decode(bytes);
                var properties = new TreeMap<>(it.getProperties());
                properties.keySet().removeAll(Set.of("TAGS", "KEYS", "__CRC32#", "__BATCH#", "__SYNC#"));
                lines.add(line("record", it.getCommitLogOffset(), it.getStoreSize(), it.getMsgId(), it.getTopic(), it.getQueueId(),
                        it.getQueueOffset(), it.getTags(), split(it.getKeys()), properties, it.getFlag(), it.getSysFlag(),
                        it.getBornTimestamp(), it.getStoreTimestamp(), Arrays.hashCode(it.getBody() == null ? new byte[0] : it.getBody())));
                indexed(it).forEach(key -> keys.add(it.getTopic() + " " + key));
            }
            data.release();
        }
        var queues = new ArrayList<Map.Entry<String, Integer>>();
        store.getConsumeQueueTable().forEach((topic, ids) -> ids.keySet().forEach(id -> queues.add(Map.entry(topic, id))));
        for (var address : queues) {
            String topic = address.getKey();
            int queue = address.getValue();
            long min = store.getMinOffsetInQueue(topic, queue);
            long max = store.getMaxOffsetInQueue(topic, queue);
            var found = new ArrayList<String>();
            for (long at = min; at < max; at++) {
                var result = store.getMessage("judge", topic, queue, at, 1, null);
                result.getMessageBufferList().stream().map(View::decode).filter(it -> it.getTopic().equals(topic))
                        .forEach(it -> found.add(it.getQueueOffset() + "@" + it.getCommitLogOffset()));
                result.release();
            }
            if (max > 0) {
                // Of a queue whose messages have all expired, RocketMQ 4.9 leaves the minimum where it was,
                // and can serve another topic's record for it.
                lines.add(line("queue", topic, queue, found.isEmpty() ? max : min, max, found));
            }
        }
        for (String entry : keys) {
            String[] pair = entry.split(" ");
            var result = store.queryMessage(pair[0], pair[1], 10_000, 0, Long.MAX_VALUE);
            // RocketMQ matches on the hash alone, and may list a record twice.
            Stream<MessageExt> found = result.getMessageBufferList().stream().map(View::decode);
            found = found.filter(it -> it.getTopic().equals(pair[0]) && indexed(it).contains(pair[1]));
            lines.add(line("key", entry, found.map(MessageExt::getCommitLogOffset).distinct().sorted().toList()));
            result.release();
        }
        return lines;
    }

    static Set<String> of(Uringlog store) throws Exception {
        var lines = new TreeSet<String>();
        var keys = new TreeSet<String>();
        for (JsonObject it : store.json("dump")) {
            if (it.has("deliver_at_ms")) {
                continue; // It still waits, so RocketMQ sees no such message.
            }
            Map<String, String> properties = new TreeMap<>();
            it.getAsJsonObject("properties").asMap().forEach((name, value) -> properties.put(name, value.getAsString()));
            List<String> own = it.getAsJsonArray("keys").asList().stream().map(JsonElement::getAsString).toList();
            byte[] body = it.has("body") ? text(it, "body").getBytes(StandardCharsets.UTF_8) : Base64.getDecoder().decode(text(it, "body_base64"));
            lines.add(line("record", it.get("offset"), it.get("size"), text(it, "id"), text(it, "topic"), it.get("queue"),
                    it.get("queue_offset"), text(it, "tag"), own, properties, it.get("flag"), it.get("sys_flag"),
                    it.get("born_ms"), it.get("store_ms"), Arrays.hashCode(body)));
            Stream.concat(own.stream(), Stream.ofNullable(properties.get("UNIQ_KEY"))).forEach(key -> keys.add(text(it, "topic") + " " + key));
        }
        for (JsonElement element : store.json("stat", "--json").get(0).getAsJsonArray("queues")) {
            JsonObject queue = element.getAsJsonObject();
            var found = store.json("get", "--topic", text(queue, "topic"), "--queue", text(queue, "queue"));
            lines.add(line("queue", text(queue, "topic"), queue.get("queue"), queue.get("min_offset"), queue.get("max_offset"),
                    found.stream().map(it -> it.get("queue_offset") + "@" + it.get("offset")).toList()));
        }
        for (String entry : keys) {
            String[] pair = entry.split(" ");
            lines.add(line("key", entry, store.json("find", "--topic", pair[0], "--key", pair[1]).stream().map(it -> it.get("offset")).toList()));
        }
        return lines;
    }

    private static MessageExt decode(ByteBuffer bytes) {
        return MessageDecoder.decode(bytes.slice(), true, false);
    }

    private static List<String> split(String keys) {
        return Stream.ofNullable(keys).flatMap(all -> Arrays.stream(all.split(" "))).filter(key -> !key.isEmpty()).toList();
    }

    private static List<String> indexed(MessageExt message) {
        return Stream.concat(split(message.getKeys()).stream(), Stream.ofNullable(message.getProperty("UNIQ_KEY"))).toList();
    }

    private static String text(JsonObject object, String name) {
        return object.get(name).isJsonNull() ? null : object.get(name).getAsString();
    }

    private static String line(Object... parts) {
        return Arrays.toString(parts);
    }
}
