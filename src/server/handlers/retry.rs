//! Messages that a consumer has failed on.
//!
//! A group's retry topic has a queue for each delay level. So within a queue messages fall due in order, and a
//! pull only has to stop at the first that is not. Nothing needs a timer, or can be lost in one.

use std::time::Duration;

use uringlog::{LogOffset, Transaction};

use super::node::Node;
use super::parcel::Parcel;
use super::requests::{Refusal, Reply, Request, success};
use super::topics::{Access, DEAD_PREFIX, RETRY_PREFIX};

/// The delay level that asks for the dead-letter topic.
pub const DEAD: i32 = -1;
const DEFAULT_RETRIES: i32 = 16;
/// The first redelivery's level, if the consumer names none. Each later one takes the next.
const FIRST_LEVEL: i32 = 3;

/// The consumer moves past the message only when this has succeeded.
pub async fn send_back(request: &Request) -> Reply {
    let (node, group, offset) =
        (&*request.node, request.field::<String>("group")?, LogOffset(request.field("offset")?));
    let copying = request.peer().copying.lock().await;
    if request.peer().is_gone() {
        return Err(Refusal::error("the connection is closed"));
    }
    let record = node.on_store(&node.pools.reads, move |store| store.read(offset)).await?;
    if !matches!(record.transaction(), Transaction::None | Transaction::Committed(_)) {
        return Err(Refusal::error(format_args!("the record at {offset} was never delivered")));
    }
    let mut parcel = Parcel::of(&record);
    for item in &mut parcel.items {
        item.remove("TRAN_MSG");
        item.set_if_absent("RETRY_TOPIC", record.topic());
        item.set_if_absent("ORIGIN_MESSAGE_ID", record.id());
    }
    parcel.redeliveries = parcel.redeliveries.saturating_add(1);
    address(node, &mut parcel, &group, request.field("delayLevel")?, request.optional("maxReconsumeTimes")?)?;
    let ticket = parcel.append(node).await?;
    drop(copying);
    ticket.await.map(|_| success()).map_err(|error| node.refusal(&error))
}

/// Addresses a message, which counts the coming redelivery already, to the group's retry or dead-letter topic.
pub fn address(
    node: &Node,
    parcel: &mut Parcel,
    group: &str,
    level: i32,
    max_retries: Option<i32>,
) -> Reply<()> {
    let is_dead = level < 0 || parcel.redeliveries > max_retries.unwrap_or(DEFAULT_RETRIES);
    parcel.topic = [if is_dead { DEAD_PREFIX } else { RETRY_PREFIX }, group].concat();
    let queues = node.topics.check(&parcel.topic, 0, Access::Write)?.write_queues;
    let level = if level == 0 { parcel.redeliveries.saturating_add(FIRST_LEVEL - 1) } else { level };
    parcel.queue = if is_dead { 0 } else { (level.max(1) as u32).min(queues) - 1 };
    Ok(())
}

/// How long after it was stored a message of this queue may be delivered.
pub fn delay(node: &Node, topic: &str, queue: u32) -> Duration {
    let delays = &node.args.retry_delays;
    delays
        .get(queue as usize)
        .or(delays.last())
        .copied()
        .filter(|_| topic.starts_with(RETRY_PREFIX))
        .unwrap_or_default()
}
