package uringlog.interop;

import org.apache.rocketmq.common.BrokerConfig;
import org.apache.rocketmq.store.DefaultMessageStore;
import org.apache.rocketmq.store.MessageExtBrokerInner;
import org.apache.rocketmq.store.config.MessageStoreConfig;
import org.apache.rocketmq.store.stats.BrokerStatsManager;

/** What differs in RocketMQ 4.9. */
final class Line {
    static final boolean HAS_RECORD_CRC = false;

    private Line() {}

    static final class Inner extends MessageExtBrokerInner {
        private static final long serialVersionUID = 1;
    }

    static DefaultMessageStore create(MessageStoreConfig config, BrokerConfig broker) throws Exception {
        var stats = new BrokerStatsManager("interop", false);
        var store = new DefaultMessageStore(config, stats, (topic, queue, offset, tags, time, bits, properties) -> {}, broker);
        Broker.listenOnLoopback(store.getHaService());
        return store;
    }
}
