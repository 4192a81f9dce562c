//! Sends: RocketMQ's SendMessageProcessor.
//!
//! A send has two steps. [`append`] runs before the connection reads on, so that its sends keep their order.
//! [`Appended::acknowledge`] runs in a task, so that many sends can share one sync.
//!
//! Invariant: success is answered only once the store has acknowledged the message.

use std::time::Duration;

use bytes::Buf;
use tokio::time::timeout;

use super::request::Request;
use super::response::{ErrorResponse, Reply};
use crate::format::properties::{MULTI_DISPATCH, UNIQ_KEY};
use crate::remoting::codes::request::{SEND, SEND_BATCH};
use crate::remoting::codes::status;
use crate::remoting::frame::{Frame, sized, sized_text};
use crate::server::state::topics::{Access, RETRY_PREFIX};
use crate::server::state::{OwnedBatch, OwnedMessage, State, Work, retries};
use crate::{Store, Ticket, Transaction};

const MAX_BATCH: usize = 32 << 10;
/// RocketMQ's `syncFlushTimeout`.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// The properties by which a message asks for something that we cannot do.
const UNSUPPORTED: [(&str, &str); 10] = [
    ("REPLY_TO_CLIENT", "request and reply"),
    ("DELAY", "delayed delivery"),
    ("TIMER_DELAY_SEC", "delayed delivery"),
    ("TIMER_DELAY_MS", "delayed delivery"),
    ("TIMER_DELIVER_MS", "delayed delivery"),
    ("__STARTDELIVERTIME", "delayed delivery"),
    ("TIMER_DEL_UNIQKEY", "recalling a message"),
    ("_SYS_MSG_PRIORITY_", "a message's priority"),
    ("__LITE_TOPIC", "a lite topic"),
    (MULTI_DISPATCH, "a light message queue"),
];

/// A send that has its place in the log.
#[derive(Debug)]
pub struct Appended {
    ticket: Ticket,
    queue: u32,
    count: usize,
    unique_key: Option<String>,
}

pub async fn append(state: &State, request: &mut Request) -> Reply<Appended> {
    let body = std::mem::take(&mut request.frame.body);
    let request = &*request;
    let max_body = state.store.direct().options().get_max_message_size();
    if body.len() as u64 > max_body {
        let text = format!("the body has {} bytes; the maximum message size is {max_body}", body.len());
        return Err(ErrorResponse::new(status::MESSAGE_ILLEGAL, text));
    }
    // The second version of the header has the same fields, with one letter for each name.
    let name =
        |long: &'static str, short: &'static str| if request.frame.code == SEND { long } else { short };
    let is_batch = request.optional(name("batch", "m"))?.unwrap_or(request.frame.code == SEND_BATCH);
    let properties = request.frame.text(name("properties", "i")).unwrap_or_default();
    // `outer` is the message that the header describes. In a batch it only wraps the others, and is not stored.
    let (messages, outer_body) =
        if is_batch { (parse_batch(&body)?, Vec::new()) } else { (Vec::new(), body) };
    let mut outer = OwnedMessage::new(request.field(name("flag", "h"))?, outer_body, properties);
    let mut batch = OwnedBatch {
        topic: request.field(name("topic", "b"))?,
        queue: 0,
        sys_flag: request.field::<i32>(name("sysFlag", "f"))? as u32,
        born_ms: request.field(name("bornTimestamp", "g"))?,
        born_host: request.peer().address,
        redeliveries: request.optional(name("reconsumeTimes", "j"))?.unwrap_or(0),
        transaction: Transaction::None,
        messages,
    };

    let mut producer_group = None;
    // Clients send to their retry topic when a send-back has failed, or when they have given up on a message.
    if let Some(group) = batch.topic.strip_prefix(RETRY_PREFIX).map(str::to_owned) {
        let max_retries = request.optional(name("maxReconsumeTimes", "l"))?;
        // An orderly consumer retries by itself, so what it sends here has failed for good.
        let level = if state.locks.is_used_by(&group) {
            retries::DEAD_LETTER_LEVEL
        } else {
            outer.property("DELAY").and_then(|level| level.parse().ok()).unwrap_or(0)
        };
        outer.remove_property("DELAY");
        retries::redirect(&state.topics, &mut batch, &group, level, max_retries)?;
    } else {
        for message in batch.messages.iter().chain([&outer]) {
            check_supported(message)?;
        }
        batch.queue = choose_queue(state, &batch.topic, request.field(name("queueId", "e"))?)?;
        if let Some(group) = transaction_group(&outer, is_batch)? {
            state.groups.check_producer(request.peer().id, group)?;
            producer_group = Some(group.to_owned());
            batch.transaction = Transaction::Prepared;
        }
    }

    let unique_key = outer.property(UNIQ_KEY).map(str::to_owned);
    if !is_batch {
        batch.messages.push(outer);
    }
    let queue = batch.queue;
    let count = batch.messages.len();
    let ticket = state.appender.append_batch(batch).await?;
    // The producer can now be asked about its transaction, even before its first heartbeat.
    if let Some(group) = producer_group {
        state.groups.add_producer(request.peer().id, group);
    }
    Ok(Appended { ticket, queue, count, unique_key })
}

fn parse_batch(mut body: &[u8]) -> Reply<Vec<OwnedMessage>> {
    let mut messages = Vec::new();
    while !body.is_empty() {
        match parse_batch_entry(&mut body) {
            Some(message) if messages.len() < MAX_BATCH => messages.push(message),
            _ => {
                let number = messages.len() + 1;
                let text =
                    format!("message {number} of the batch is malformed, or there are more than {MAX_BATCH}");
                return Err(ErrorResponse::new(status::MESSAGE_ILLEGAL, text));
            }
        }
    }
    Ok(messages)
}

fn parse_batch_entry(input: &mut &[u8]) -> Option<OwnedMessage> {
    // The entry's size, and then a magic number and a checksum, which clients leave at zero.
    input.split_off(..12)?;
    let flag = input.try_get_i32().ok()?;
    let body = sized(input, 4)?;
    let properties = sized_text(input, 2)?;
    Some(OwnedMessage::new(flag, body.to_vec(), properties))
}

fn check_supported(message: &OwnedMessage) -> Reply<()> {
    for (name, value) in message.properties() {
        let asks_for_no_delay = name == "DELAY" && value.parse().is_ok_and(|level: i32| level <= 0);
        if asks_for_no_delay {
            continue;
        }
        if let Some((_, feature)) = UNSUPPORTED.iter().find(|(property, _)| *property == name) {
            return Err(ErrorResponse::unsupported(status::MESSAGE_ILLEGAL, feature));
        }
    }
    Ok(())
}

/// Checks that the queue may be written. A negative number leaves the choice to the server.
fn choose_queue(state: &State, topic: &str, asked: i32) -> Reply<u32> {
    let topic = state.topics.check(topic, asked.max(0) as u32, Access::Write)?;
    Ok(u32::try_from(asked).unwrap_or_else(|_| fastrand::u32(..topic.write_queues)))
}

/// The producer group, if the message begins a transaction.
fn transaction_group(message: &OwnedMessage, is_batch: bool) -> Reply<Option<&str>> {
    if !message.property("TRAN_MSG").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return Ok(None);
    }
    match message.property("PGROUP") {
        Some(group) if !is_batch => Ok(Some(group)),
        _ => Err(ErrorResponse::new(
            status::MESSAGE_ILLEGAL,
            "a transaction needs one message, and a producer group",
        )),
    }
}

impl Appended {
    /// Waits for the store's acknowledgement, and returns the response.
    pub async fn acknowledge(self, state: &State) -> Reply {
        let Self { ticket, queue, count, unique_key } = self;
        let offset = ticket.offset();
        let queue_offset = ticket.queue_offset();
        let mut ids = vec![ticket.id().to_string()];
        let mut response = match timeout(FLUSH_TIMEOUT, state.store.acknowledged(ticket)).await {
            Ok(acknowledged) => {
                acknowledged?;
                Frame::new(status::SUCCESS)
            }
            Err(_) => {
                let remark = format!("the sync has not finished in {FLUSH_TIMEOUT:?}; it may yet succeed");
                Frame { remark: Some(remark), ..Frame::new(status::FLUSH_DISK_TIMEOUT) }
            }
        };
        if count > 1 && response.code == status::SUCCESS {
            let read_ids = move |store: &Store| {
                store.scan(offset).take(count).map(|record| Ok(record?.id().to_string())).collect()
            };
            // The batch is stored, so failing to name all its messages must not fail the send.
            ids = state.store.run(Work::Read, read_ids).await.unwrap_or(ids);
        }
        response =
            response.with("msgId", ids.join(",")).with("queueOffset", queue_offset).with("queueId", queue);
        if let Some(key) = unique_key {
            response = response.with("transactionId", key);
        }
        Ok(response)
    }
}
