package uringlog.interop;

import java.io.IOException;
import java.io.Reader;
import java.lang.reflect.Field;
import java.net.InetSocketAddress;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.attribute.FileTime;
import java.util.List;
import java.util.Properties;
import java.util.concurrent.atomic.AtomicLong;
import java.util.concurrent.locks.LockSupport;
import java.util.stream.Stream;
import org.apache.rocketmq.common.BrokerConfig;
import org.apache.rocketmq.common.MixAll;
import org.apache.rocketmq.common.message.MessageDecoder;
import org.apache.rocketmq.store.ConsumeQueue;
import org.apache.rocketmq.store.DefaultMessageStore;
import org.apache.rocketmq.store.config.MessageStoreConfig;
import org.apache.rocketmq.store.index.IndexService;

/** RocketMQ's own message store, open on a directory. */
final class Broker implements AutoCloseable {
    static final InetSocketAddress HOST = new InetSocketAddress("127.0.0.1", 10911);

    final DefaultMessageStore store;
    private final Path dir;

    Broker(Path dir, Properties settings) throws Exception {
        this.dir = dir;
        var config = new MessageStoreConfig();
        MixAll.properties2Object(settings, config);
        config.setStorePathRootDir(dir.toString());
        config.setStorePathCommitLog(dir.resolve("commitlog").toString());
        config.setHaListenPort(0);
        config.setCleanFileForciblyEnable(false);
        var broker = new BrokerConfig();
        broker.setBrokerIP1("127.0.0.1");
        store = Line.create(config, broker);
        // RocketMQ names an index file by the millisecond. Ours are so small that two could get the same name.
        var dispatched = new AtomicLong();
        store.getDispatcherList().addFirst(request -> {
            if (config.getMaxIndexNum() < 1000 && dispatched.incrementAndGet() % 16 == 0) {
                LockSupport.parkNanos(1_100_000);
            }
        });
        if (!store.load()) {
            throw new IOException("RocketMQ cannot load " + dir);
        }
        store.start();
        awaitDispatch();
    }

    static Properties settings(Path file) throws IOException {
        var settings = new Properties();
        try (Reader reader = Files.newBufferedReader(file)) {
            settings.load(reader);
        }
        return settings;
    }

    /** Fills in what a broker's send processor would. */
    static Line.Inner finish(Line.Inner message) {
        message.setPropertiesString(MessageDecoder.messageProperties2String(message.getProperties()));
        message.setTagsCode(message.getTags() == null ? 0 : message.getTags().hashCode());
        return message;
    }

    void awaitDispatch() throws InterruptedException {
        long deadline = System.nanoTime() + 120_000_000_000L;
        while (store.dispatchBehindBytes() > 0) {
            if (System.nanoTime() > deadline) {
                throw new IllegalStateException("RocketMQ's dispatch is stuck");
            }
            Thread.sleep(1);
        }
    }

    /** Has retention delete the oldest segments, and the queue and index files behind them. */
    void expire(int segments) throws Exception {
        try (Stream<Path> files = Files.list(dir.resolve("commitlog"))) {
            for (Path file : files.sorted().limit(segments).toList()) {
                Files.setLastModifiedTime(file, FileTime.fromMillis(0));
            }
        }
        for (int round = 0; round < segments; round++) {
            store.getCommitLog().deleteExpiredFile(3_600_000, 0, 1000, false);
        }
        long min = store.getMinPhyOffset();
        for (var topic : store.getConsumeQueueTable().values()) {
            for (Object queue : List.copyOf(topic.values())) {
                ((ConsumeQueue) queue).deleteExpiredFile(min);
            }
        }
        ((IndexService) field(store, "indexService").get(store)).deleteExpiredFile(min);
    }

    @Override
    public void close() {
        store.shutdown();
    }

    /** The replication service would listen on every interface, and has no setting for that. */
    static void listenOnLoopback(Object replication) throws IOException {
        try {
            Object acceptor = field(replication, "acceptSocketService").get(replication);
            field(acceptor, "socketAddressListen").set(acceptor, new InetSocketAddress("127.0.0.1", 0));
        } catch (ReflectiveOperationException cause) {
            throw new IOException("cannot bind replication to loopback", cause);
        }
    }

    static Field field(Object owner, String name) throws NoSuchFieldException {
        for (Class<?> type = owner.getClass(); type != null; type = type.getSuperclass()) {
            for (Field field : type.getDeclaredFields()) {
                if (field.getName().equals(name)) {
                    field.setAccessible(true);
                    return field;
                }
            }
        }
        throw new NoSuchFieldException(name);
    }
}
