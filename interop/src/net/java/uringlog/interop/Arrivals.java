package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.body;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.message;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import java.util.Queue;
import java.util.Set;
import java.util.concurrent.ConcurrentHashMap;
import java.util.concurrent.ConcurrentLinkedQueue;
import org.apache.rocketmq.common.message.Message;
import org.apache.rocketmq.common.message.MessageAccessor;
import org.apache.rocketmq.common.message.MessageExt;

/** The messages that a group should get, each once and not before its time, and those that it got. */
final class Arrivals {
    private record Arrival(String body, long time) {}

    private final Map<String, Long> due = new ConcurrentHashMap<>();
    private final Queue<Arrival> arrived = new ConcurrentLinkedQueue<>();

    Message expect(String topic, String body) {
        expectAfter(body, 0);
        return message(topic, body);
    }

    void expectAfter(String body, long millis) {
        due.put(body, System.currentTimeMillis() + millis);
    }

    /** A message with a delay level, which should mean {@code millis}. */
    Message delayed(String topic, String body, int level, long millis) {
        var message = message(topic, body);
        message.setDelayTimeLevel(level);
        expectAfter(body, millis);
        return message;
    }

    /** A timer message, by one of the three properties that the 5.x client sets. */
    Message timed(String topic, String body, String property, long millis) {
        var message = message(topic, body);
        expectAfter(body, millis);
        long value = switch (property) {
            case "TIMER_DELAY_SEC" -> millis / 1000;
            case "TIMER_DELAY_MS" -> millis;
            default -> due.get(body);
        };
        MessageAccessor.putProperty(message, property, Long.toString(value));
        return message;
    }

    boolean add(MessageExt message) {
        return arrived.add(new Arrival(body(message), System.currentTimeMillis()));
    }

    void awaitAll() throws Exception {
        awaitAllBut(Set.of());
    }

    /** Waits for all that is expected, except for some messages that must not have come yet. */
    void awaitAllBut(Set<String> waiting) throws Exception {
        List<String> expected = due.keySet().stream().filter(it -> !waiting.contains(it)).sorted().toList();
        try {
            await("the messages", () -> got().containsAll(expected));
        } catch (AssertionError late) {
            throw new AssertionError("these never came: " + expected.stream().filter(it -> !got().contains(it)).toList());
        }
        for (Arrival arrival : arrived) {
            long early = due.getOrDefault(arrival.body(), 0L) - arrival.time();
            check(early <= 0, arrival.body() + " came " + early + " ms early");
        }
        var surplus = new ArrayList<>(got());
        expected.forEach(surplus::remove);
        check(surplus.isEmpty(), "these came twice, or should not have come: " + surplus);
    }

    private List<String> got() {
        return arrived.stream().map(Arrival::body).toList();
    }
}
