//! Sends: RocketMQ's SendMessageProcessor.
//!
//! Invariant: success is answered only once the store has acknowledged the message.

use std::time::Duration;

use tokio::time::timeout;
use uringlog::{Ticket, Transaction};

use super::codes::{request, status};
use super::frame::Frame;
use super::node::Node;
use super::parcel::{Item, Parcel};
use super::requests::{Refusal, Reply, Request};
use super::retry;
use super::topics::{Access, RETRY_PREFIX};

/// RocketMQ's `syncFlushTimeout`.
const FLUSH_TIMEOUT: Duration = Duration::from_secs(5);
/// The properties by which a message asks for something that we cannot do.
const LACKING: [(&str, &str); 10] = [
    ("REPLY_TO_CLIENT", "request and reply"),
    ("DELAY", "delayed delivery"),
    ("TIMER_DELAY_SEC", "delayed delivery"),
    ("TIMER_DELAY_MS", "delayed delivery"),
    ("TIMER_DELIVER_MS", "delayed delivery"),
    ("__STARTDELIVERTIME", "delayed delivery"),
    ("TIMER_DEL_UNIQKEY", "recalling a message"),
    ("_SYS_MSG_PRIORITY_", "a message's priority"),
    ("__LITE_TOPIC", "a lite topic"),
    ("INNER_MULTI_DISPATCH", "a light message queue"),
];

/// A send that has its place in the log.
#[derive(Debug)]
pub struct Sent {
    ticket: Ticket,
    queue: u32,
    count: usize,
    unique_key: Option<String>,
}

pub async fn append(request: &mut Request) -> Reply<Sent> {
    let body = std::mem::take(&mut request.frame.body);
    let (request, node) = (&*request, &*request.node);
    if body.len() as u64 > node.max_body {
        let text =
            format!("the body has {} bytes; the maximum message size is {}", body.len(), node.max_body);
        return Err(Refusal::new(status::MESSAGE_ILLEGAL, text));
    }
    // The second version of the header has the same fields, with one letter for each name.
    let name = |long: &'static str, short: &'static str| {
        if request.frame.code == request::SEND { long } else { short }
    };
    let is_batch = request.optional(name("batch", "m"))?.unwrap_or(request.frame.code == request::SEND_BATCH);
    let properties = request.frame.text(name("properties", "i")).unwrap_or_default();
    let (items, body) = if is_batch { (Item::parse_batch(&body)?, Vec::new()) } else { (Vec::new(), body) };
    let mut head = Item::new(request.field(name("flag", "h"))?, body, properties);
    let mut parcel = Parcel {
        topic: request.field(name("topic", "b"))?,
        queue: 0,
        sys_flag: request.field::<i32>(name("sysFlag", "f"))? as u32,
        born_ms: request.field(name("bornTimestamp", "g"))?,
        born_host: request.peer().address,
        redeliveries: request.optional(name("reconsumeTimes", "j"))?.unwrap_or(0),
        transaction: Transaction::None,
        items,
    };

    let mut producer_group = None;
    // Clients send to their retry topic when they cannot hand a message back, or have given up on it.
    if let Some(group) = parcel.topic.strip_prefix(RETRY_PREFIX).map(str::to_owned) {
        let level = head.get("DELAY").and_then(|level| level.parse().ok()).unwrap_or(0);
        let max = request.optional(name("maxReconsumeTimes", "l"))?;
        let level = if node.locks.is_used_by(&group) { retry::DEAD } else { level };
        head.remove("DELAY");
        retry::address(node, &mut parcel, &group, level, max)?;
    } else {
        parcel.items.iter().chain([&head]).try_for_each(check_supported)?;
        let queue: i32 = request.field(name("queueId", "e"))?;
        let queues = node.topics.check(&parcel.topic, queue.max(0) as u32, Access::Write)?.write_queues;
        parcel.queue = queue.try_into().unwrap_or_else(|_| fastrand::u32(..queues));
        if head.get("TRAN_MSG").is_some_and(|value| value.eq_ignore_ascii_case("true")) {
            let group = head.get("PGROUP").filter(|_| !is_batch);
            let group = group.ok_or_else(|| {
                Refusal::new(status::MESSAGE_ILLEGAL, "a transaction needs one message, and a producer group")
            })?;
            request.peer().roles.borrow().check_producer(group)?;
            producer_group = Some(group.to_owned());
            parcel.transaction = Transaction::Prepared;
        }
    }

    let unique_key = head.get("UNIQ_KEY").map(str::to_owned);
    if !is_batch {
        parcel.items.push(head);
    }
    let (queue, count) = (parcel.queue, parcel.items.len());
    let ticket = parcel.append(node).await?;
    if let Some(group) = producer_group {
        request.peer().roles.borrow_mut().add_producer(group);
    }
    Ok(Sent { ticket, queue, count, unique_key })
}

fn check_supported(item: &Item) -> Reply<()> {
    let asked = item
        .pairs()
        .filter(|&(name, value)| name != "DELAY" || !value.parse().is_ok_and(|level: i32| level <= 0));
    let mut lacking = asked.filter_map(|(name, _)| LACKING.iter().find(|lacking| lacking.0 == name));
    lacking.next().map_or(Ok(()), |(_, what)| Err(Refusal::unsupported(status::MESSAGE_ILLEGAL, what)))
}

impl Sent {
    pub async fn acknowledge(self, node: &Node) -> Reply {
        let Self { ticket, queue, count, unique_key } = self;
        let (offset, queue_offset, mut ids) =
            (ticket.offset(), ticket.queue_offset(), vec![ticket.id().to_string()]);
        let code = match timeout(FLUSH_TIMEOUT, ticket).await {
            Ok(receipt) => receipt.map(|_| status::SUCCESS).map_err(|error| node.refusal(&error))?,
            Err(_) => status::FLUSH_DISK_TIMEOUT,
        };
        if count > 1 && code == status::SUCCESS {
            // The batch is stored, so failing to name all its messages must not fail the send.
            let all = node.on_store(&node.pools.reads, move |store| {
                store.scan(offset).take(count).map(|record| Ok(record?.id().to_string())).collect()
            });
            ids = all.await.unwrap_or(ids);
        }
        let remark = (code != status::SUCCESS)
            .then(|| format!("the sync has not finished in {FLUSH_TIMEOUT:?}; it may yet succeed"));
        let response = Frame { remark, ..Frame::new(code) }
            .with("msgId", ids.join(","))
            .with("queueOffset", queue_offset);
        Ok(unique_key
            .into_iter()
            .fold(response.with("queueId", queue), |response, key| response.with("transactionId", key)))
    }
}
