package uringlog.interop;

import java.io.IOException;
import java.util.concurrent.ConcurrentHashMap;
import org.apache.rocketmq.common.BrokerConfig;
import org.apache.rocketmq.common.message.MessageExtBrokerInner;
import org.apache.rocketmq.store.DefaultMessageStore;
import org.apache.rocketmq.store.config.MessageStoreConfig;
import org.apache.rocketmq.store.ha.DefaultHAService;
import org.apache.rocketmq.store.stats.BrokerStatsManager;

/** What differs in RocketMQ 5. */
final class Line {
    static final boolean HAS_RECORD_CRC = true;

    private Line() {}

    static final class Inner extends MessageExtBrokerInner {
        private static final long serialVersionUID = 1;
    }

    static DefaultMessageStore create(MessageStoreConfig config, BrokerConfig broker) throws Exception {
        var stats = new BrokerStatsManager("interop", false);
        var store = new DefaultMessageStore(
                config, stats, (topic, queue, offset, tags, time, bits, properties) -> {}, broker, new ConcurrentHashMap<>());
        // The store makes the listener and binds it in one call, so the address is changed from within.
        Broker.field(store, "haService").set(store, new DefaultHAService() {
            @Override
            public void init(DefaultMessageStore owner) throws IOException {
                super.init(owner);
                Broker.listenOnLoopback(this);
            }
        });
        return store;
    }
}
