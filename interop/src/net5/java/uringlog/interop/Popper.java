package uringlog.interop;

import java.util.List;
import java.util.concurrent.CompletableFuture;
import org.apache.rocketmq.client.consumer.AckCallback;
import org.apache.rocketmq.client.consumer.AckResult;
import org.apache.rocketmq.client.consumer.AckStatus;
import org.apache.rocketmq.client.consumer.PopCallback;
import org.apache.rocketmq.client.consumer.PopResult;
import org.apache.rocketmq.client.impl.MQClientAPIImpl;
import org.apache.rocketmq.client.impl.MQClientManager;
import org.apache.rocketmq.client.producer.DefaultMQProducer;
import org.apache.rocketmq.common.message.MessageConst;
import org.apache.rocketmq.common.message.MessageExt;
import org.apache.rocketmq.remoting.protocol.header.AckMessageRequestHeader;
import org.apache.rocketmq.remoting.protocol.header.ExtraInfoUtil;
import org.apache.rocketmq.remoting.protocol.header.PopMessageRequestHeader;

/** Pops and acknowledges with the calls of RocketMQ's client that the proxy uses. */
record Popper(MQClientAPIImpl api, String address, String group, String topic) {
    private static final long TIMEOUT_MILLIS = 30_000;

    /** It shares the producer's connection. */
    static Popper of(DefaultMQProducer producer, String address, String group, String topic) {
        return new Popper(MQClientManager.getInstance().getOrCreateMQClientInstance(producer).getMQClientAPIImpl(), address, group, topic);
    }

    List<MessageExt> pop(int count, long invisibleMillis, long waitMillis) throws Exception {
        var header = new PopMessageRequestHeader();
        header.setConsumerGroup(group);
        header.setTopic(topic);
        header.setQueueId(-1);
        header.setMaxMsgNums(count);
        header.setInvisibleTime(invisibleMillis);
        header.setPollTime(waitMillis);
        header.setBornTime(System.currentTimeMillis());
        var popped = new CompletableFuture<List<MessageExt>>();
        api.popMessageAsync("java", address, header, TIMEOUT_MILLIS, new PopCallback() {
            @Override
            public void onSuccess(PopResult result) {
                popped.complete(result.getMsgFoundList() == null ? List.of() : result.getMsgFoundList());
            }

            @Override
            public void onException(Throwable failure) {
                popped.completeExceptionally(failure);
            }
        });
        return popped.get();
    }

    /** Sends an acknowledgement for each message, and then waits for them all. */
    void ack(List<MessageExt> messages) throws Exception {
        var all = new CompletableFuture<?>[messages.size()];
        for (int at = 0; at < all.length; at++) {
            all[at] = ack(messages.get(at).getProperty(MessageConst.PROPERTY_POP_CK));
        }
        CompletableFuture.allOf(all).get();
    }

    private CompletableFuture<Void> ack(String handle) throws Exception {
        String[] parts = ExtraInfoUtil.split(handle);
        var header = new AckMessageRequestHeader();
        header.setConsumerGroup(group);
        header.setTopic(ExtraInfoUtil.getRealTopic(parts, topic, group));
        header.setQueueId(ExtraInfoUtil.getQueueId(parts));
        header.setOffset(ExtraInfoUtil.getQueueOffset(parts));
        header.setExtraInfo(handle);
        var status = new CompletableFuture<AckStatus>();
        api.ackMessageAsync(address, TIMEOUT_MILLIS, new AckCallback() {
            @Override
            public void onSuccess(AckResult result) {
                status.complete(result.getStatus());
            }

            @Override
            public void onException(Throwable failure) {
                status.completeExceptionally(failure);
            }
        }, header);
        return status.thenAccept(found -> Clients.same(found, AckStatus.OK));
    }
}
