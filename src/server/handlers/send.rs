//! Sends: RocketMQ's SendMessageProcessor.
//!
//! A send has two steps. [`append`] runs before the connection reads on, so that its sends keep their order.
//! [`Appended::acknowledge`] runs in a task, so that many sends can share one sync.
//!
//! Invariant: success is answered only once the store has acknowledged the message.

use std::time::Duration;

use bytes::Buf;
use tokio::time::timeout;

use super::recall;
use super::request::Request;
use super::response::{ErrorResponse, Reply};
use crate::format::properties::{MULTI_DISPATCH, UNIQ_KEY};
use crate::rocketmq::remoting::codes::request::{SEND, SEND_BATCH};
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::{Frame, sized, sized_text};
use crate::rocketmq::topics::{Access, RETRY_PREFIX};
use crate::rocketmq::{OwnedBatch, OwnedMessage, delays, transactions};
use crate::server::shared::{ServeError, Shared, retries};
use crate::{MessageId, Ticket, Transaction};

const MAX_BATCH: usize = 32 << 10;
/// The memory that a message of a batch takes beyond its bytes, until it is answered.
const MESSAGE_OVERHEAD: usize = 512;
/// RocketMQ's `syncFlushTimeout`.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// A broker's default region. Clients drop the traces of a message that names none.
const REGION: &str = "DefaultRegion";
/// The properties by which a message asks for something that we cannot do.
const UNSUPPORTED: [(&str, &str); 5] = [
    ("REPLY_TO_CLIENT", "request and reply"),
    ("TIMER_DEL_UNIQKEY", "recalling a message by its key"),
    ("_SYS_MSG_PRIORITY_", "a message's priority"),
    ("__LITE_TOPIC", "a lite topic"),
    (MULTI_DISPATCH, "a light message queue"),
];

/// A send that has its place in the log.
#[derive(Debug)]
pub struct Appended {
    ticket: Ticket,
    queue: u32,
    ids: Vec<MessageId>,
    unique_key: Option<String>,
    recall_handle: Option<String>,
}

pub async fn append(shared: &Shared, request: &mut Request) -> Reply<Appended> {
    let body = std::mem::take(&mut request.frame.body);
    let request = &*request;
    let max_body = shared.store.direct().options().max_message_size;
    if body.len() as u64 > max_body {
        let text = format!("the body has {} bytes; the maximum message size is {max_body}", body.len());
        return Err(ErrorResponse::new(status::MESSAGE_ILLEGAL, text));
    }
    // The second version of the header has the same fields, with one letter for each name.
    let name =
        |long: &'static str, short: &'static str| if request.frame.code == SEND { long } else { short };
    let is_batch = request.optional(name("batch", "m")).unwrap_or(request.frame.code == SEND_BATCH);
    let properties = request.frame.text(name("properties", "i")).unwrap_or_default();
    // `outer` is the message that the header describes. In a batch it only wraps the others, and is not stored.
    let (messages, outer_body) =
        if is_batch { (parse_batch(request, body).await?, Vec::new()) } else { (Vec::new(), body) };
    let mut outer = OwnedMessage::new(request.field(name("flag", "h"))?, outer_body, properties);
    let mut batch = OwnedBatch {
        topic: request.field(name("topic", "b"))?,
        queue: 0,
        sys_flag: request.field::<i32>(name("sysFlag", "f"))? as u32,
        born_ms: request.field(name("bornTimestamp", "g"))?,
        born_host: request.peer().address,
        redeliveries: request.optional(name("reconsumeTimes", "j")).unwrap_or(0),
        transaction: Transaction::None,
        deliver_at_ms: None,
        proposed_queues: request.optional(name("defaultTopicQueueNums", "d")),
        messages,
    };

    let unique_key = outer.property(UNIQ_KEY).map(str::to_owned);
    let level = outer.property(delays::LEVEL).and_then(|level| level.parse().ok()).unwrap_or(0);
    let retry_group = batch.topic.strip_prefix(RETRY_PREFIX).map(str::to_owned);
    let mut producer_group = None;
    if retry_group.is_none() {
        batch.messages.iter().chain([&outer]).try_for_each(check_supported)?;
        let now_ms = shared.now_ms();
        let sender = request.frame.text(name("producerGroup", "a"));
        producer_group = transaction_group(&outer, sender, is_batch)?.map(str::to_owned);
        for message in batch.messages.iter_mut().chain([&mut outer]) {
            delays::forget_served(message, now_ms);
            if producer_group.is_none() {
                transactions::remove_request(message);
            }
        }
        if (is_batch || producer_group.is_some())
            && batch.messages.iter().chain([&outer]).any(delays::is_delayed)
        {
            return Err(ErrorResponse::new(
                status::MESSAGE_ILLEGAL,
                "a batch or a transaction cannot be delayed",
            ));
        }
        batch.deliver_at_ms = shared
            .delay_levels
            .schedule(&mut outer, now_ms)
            .map_err(|error| ServeError::BadMessage(error.to_string()))?;
        batch.queue = choose_queue(shared, &batch, request.field(name("queueId", "e"))?)?;
    }
    if let Some(group) = &producer_group {
        shared.groups.check_producer(request.peer().id, group)?;
        batch.transaction = Transaction::Prepared;
    }
    if !is_batch {
        batch.messages.push(outer);
    }
    // Clients send to their retry topic when a send-back has failed, or when they have given up on a message.
    if let Some(group) = retry_group {
        // An orderly consumer retries by itself, so what it sends here has failed for good.
        let level = if shared.locks.is_used_by(&group) { retries::DEAD_LETTER_LEVEL } else { level };
        let max_retries = request.optional(name("maxReconsumeTimes", "l"));
        retries::redirect(
            &shared.topics,
            &shared.retry_delays,
            &mut batch,
            &group,
            level,
            max_retries,
            shared.now_ms(),
        )?;
    }
    let for_tracing =
        format!("MSG_REGION\x01{REGION}\x02TRACE_ON\x01true\x02CLUSTER\x01{}", shared.identity.cluster);
    for message in &mut batch.messages {
        message.add_if_room("MSG_REGION", &for_tracing);
    }

    let ticket = shared.appender.append_batch(&batch).await?;
    shared.traffic.add_sent(&batch.topic, batch.messages.len(), ticket.receipt().end.0 - ticket.offset().0);
    // The producer can now be asked about its transaction, even before its first heartbeat.
    if let Some(group) = producer_group {
        shared.groups.add_producer(request.peer().id, group, request.signer.clone());
    }
    let ids = match batch.messages.len() {
        1 => vec![ticket.id()],
        _ => shared.store.direct().ids_of(&batch.to_messages(), ticket.receipt()).unwrap_or_default(),
    };
    let waits = ticket.queue_offset().is_none() && !batch.topic.starts_with(RETRY_PREFIX);
    let recall_handle = Option::zip(batch.deliver_at_ms.filter(|_| waits), unique_key.as_deref())
        .map(|(due_ms, key)| recall::handle(shared, &batch.topic, due_ms, key, ticket.offset()));
    Ok(Appended { ticket, queue: batch.queue, ids, unique_key, recall_handle })
}

async fn parse_batch(request: &Request, body: Vec<u8>) -> Reply<Vec<OwnedMessage>> {
    let mut rest = &body[..];
    let mut count = 0;
    while !rest.is_empty() {
        count += 1;
        if parse_batch_entry(&mut rest).is_none() || count > MAX_BATCH {
            let text =
                format!("message {count} of the batch is malformed, or there are more than {MAX_BATCH}");
            return Err(ErrorResponse::new(status::MESSAGE_ILLEGAL, text));
        }
    }
    request.permit.reserve(count * MESSAGE_OVERHEAD).await;
    let mut rest = &body[..];
    let entries = std::iter::from_fn(|| parse_batch_entry(&mut rest));
    Ok(entries.map(|(flag, body, properties)| OwnedMessage::new(flag, body.to_vec(), properties)).collect())
}

/// A message's flag, body and properties.
fn parse_batch_entry<'a>(input: &mut &'a [u8]) -> Option<(i32, &'a [u8], &'a str)> {
    // The entry's size, and then a magic number and a checksum, which clients leave at zero.
    input.split_off(..12)?;
    Some((input.try_get_i32().ok()?, sized(input, 4)?, sized_text(input, 2)?))
}

fn check_supported(message: &OwnedMessage) -> Reply<()> {
    for (name, _) in message.properties() {
        if let Some((_, feature)) = UNSUPPORTED.iter().find(|(property, _)| *property == name) {
            return Err(ErrorResponse::unsupported(status::MESSAGE_ILLEGAL, feature));
        }
    }
    Ok(())
}

/// Checks that the queue may be written. A negative number leaves the choice to the server.
fn choose_queue(shared: &Shared, batch: &OwnedBatch, asked: i32) -> Reply<u32> {
    let queues = shared.topics.check(&batch.topic, asked.max(0) as u32, Access::Write)?;
    Ok(u32::try_from(asked).unwrap_or_else(|_| fastrand::u32(..queues.write.max(1))))
}

/// The producer group, if the message begins a transaction.
fn transaction_group<'a>(
    message: &'a OwnedMessage,
    sender: Option<&str>,
    is_batch: bool,
) -> Reply<Option<&'a str>> {
    if !transactions::is_requested(message, sender) {
        return Ok(None);
    }
    match message.property(transactions::GROUP) {
        Some(group) if !is_batch => Ok(Some(group)),
        _ => Err(ErrorResponse::new(
            status::MESSAGE_ILLEGAL,
            "a transaction needs one message, and a producer group",
        )),
    }
}

impl Appended {
    /// Waits for the store's acknowledgement, and returns the response.
    pub async fn acknowledge(self, shared: &Shared) -> Reply {
        let Self { ticket, queue, ids, unique_key, recall_handle } = self;
        // Clients need a number here, also for a message that waits outside its queue.
        let queue_offset = ticket.queue_offset().unwrap_or_default();
        let ids: Vec<String> = ids.iter().map(MessageId::to_string).collect();
        let mut response = match timeout(FLUSH_TIMEOUT, shared.store.acknowledged(ticket)).await {
            Ok(acknowledged) => {
                acknowledged?;
                Frame::new(status::SUCCESS)
            }
            Err(_) => {
                let remark = format!("the sync has not finished in {FLUSH_TIMEOUT:?}; it may yet succeed");
                Frame { remark: Some(remark), ..Frame::new(status::FLUSH_DISK_TIMEOUT) }
            }
        };
        response = response.with("TRACE_ON", true).with("MSG_REGION", REGION);
        response =
            response.with("msgId", ids.join(",")).with("queueOffset", queue_offset).with("queueId", queue);
        if let Some(key) = unique_key {
            response = response.with("transactionId", key);
        }
        if let Some(handle) = recall_handle {
            response = response.with("recallHandle", handle);
        }
        Ok(response)
    }
}
