package uringlog.interop;

import static uringlog.interop.Clients.await;
import static uringlog.interop.Clients.bodies;
import static uringlog.interop.Clients.check;
import static uringlog.interop.Clients.message;
import static uringlog.interop.Clients.same;

import java.nio.file.Path;
import java.util.ArrayList;
import java.util.List;
import org.apache.rocketmq.common.message.MessageExt;

/** A real broker's directory goes to {@code uringlog serve} and back, while pop consumers hold messages. */
public final class PopMove {
    private static final String TOPIC = "jobs";
    private static final long LONG_MILLIS = 600_000;

    private PopMove() {}

    /** Takes the uringlog binary, a new directory, and the classpath of a NameServer and a broker. */
    public static void main(String[] arguments) {
        Checks.main(() -> {
            Path binary = Path.of(arguments[0]);
            Path dir = Path.of(arguments[1], "broker");
            var names = Server.nameServer(arguments[2], Path.of(arguments[1], "names"));
            var broker = Server.broker(arguments[2], dir, names);
            var producer = new Clients(names.address()).producer();
            var popper = Popper.of(producer, broker.address(), "workers", TOPIC);
            var held = new ArrayList<MessageExt>();
            Checks.step("the broker stops with popped messages", () -> {
                await("the broker to register", () -> Clients.queueCount(producer, "TBW102") > 0);
                Clients.create(producer, TOPIC, 1);
                await("the topic's route", () -> Clients.queueCount(producer, TOPIC) == 1);
                for (String body : List.of("held", "done", "abandoned", "waiting")) {
                    producer.send(message(TOPIC, body));
                }
                held.addAll(take(popper, 1, LONG_MILLIS));
                popper.ack(take(popper, 1, LONG_MILLIS));
                take(popper, 1, 5000);
                broker.stop();
            });
            Checks.step("uringlog goes on with the leases", () -> {
                var node = Server.inPlaceOf(broker, binary, dir, "--name", "java", "--namesrv", names.address());
                var given = take(popper, 2, LONG_MILLIS);
                same(bodies(given), List.of("abandoned", "waiting"));
                same(popper.pop(8, LONG_MILLIS, 1000), List.of());
                popper.ack(held);
                popper.ack(given.stream().filter(it -> Clients.body(it).equals("abandoned")).toList());
                node.stop();
            });
            Checks.step("the broker delivers what was not acknowledged, and nothing before it", () -> {
                var command = List.of(binary.toString(), "hand-back", Server.store(dir).toString(), "--config", Server.settings(dir).toString());
                check(new ProcessBuilder(command).inheritIO().start().waitFor() == 0, "hand-back failed");
                broker.start();
                same(bodies(take(popper, 1, LONG_MILLIS)), List.of("waiting"));
                same(bodies(popper.pop(8, LONG_MILLIS, 8000)), List.of());
            });
        });
    }

    private static List<MessageExt> take(Popper popper, int count, long invisibleMillis) throws Exception {
        var given = new ArrayList<MessageExt>();
        await(count + " messages", () -> {
            given.addAll(popper.pop(count - given.size(), invisibleMillis, 1000));
            return given.size() >= count;
        });
        return given;
    }
}
