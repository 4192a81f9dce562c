//! Taking over a broker's work in flight, as timed and prepared messages.
//!
//! Invariant: each record is taken once. A group of our own has a position in each of the broker's queues, which moves
//! in one append with the copy. A prepared copy cannot share its append, so it is known by its mark until then.

use std::collections::{BTreeSet, HashSet};

use super::pending::{HALF_TOPIC, REAL_QUEUE, REAL_TOPIC, TIMER_TOPIC};
use super::report::Moved;
use crate::format::entry::SCHEDULE_TOPIC;
use crate::format::properties;
use crate::format::record::View;
use crate::server::state::delays::{self, TIMER_DELIVER, TIMER_OUT};
use crate::server::state::topics::RETRY_PREFIX;
use crate::server::state::{MOVED_FROM, OwnedBatch};
use crate::{
    ErrorKind, LogOffset, Message, Position, QueueInfo, QueueOffset, Record, Result, Store, Transaction,
};

/// Its positions say how far each of a broker's own queues has been taken over.
pub const GROUP: &str = "CID_RMQ_SYS_URINGLOG";

pub fn is_work_queue(queue: &QueueInfo) -> bool {
    [SCHEDULE_TOPIC, TIMER_TOPIC, HALF_TOPIC].contains(&queue.topic.as_str())
}

/// Takes the records at `pending` that have not been taken before.
pub fn take(
    store: &Store,
    pending: &BTreeSet<LogOffset>,
    queues: &[QueueInfo],
    moved: &mut Moved,
) -> Result<()> {
    let prepared: HashSet<LogOffset> =
        store.undecided()?.iter().filter_map(|record| source_of(record.view())).collect();
    let mut taken_before = std::collections::HashMap::new();
    for queue in queues.iter().filter(|queue| is_work_queue(queue)) {
        let position = store.position(GROUP, &queue.topic, queue.queue)?.unwrap_or_default();
        taken_before.insert((queue.topic.as_str(), queue.queue), position);
    }
    let mut unusable = 0;
    for &offset in pending {
        let record = store.read(offset)?;
        let is_taken =
            taken_before.get(&(record.topic(), record.queue())).is_some_and(|at| record.queue_offset() < *at);
        if is_taken || prepared.contains(&offset) {
            continue;
        }
        match take_one(store, &record, moved) {
            Err(error) if error.kind() == ErrorKind::InvalidInput => {
                tracing::warn!("the broker's message at log offset {offset} cannot be taken over: {error}");
                unusable += 1;
            }
            taken => taken?,
        }
    }
    if unusable > 0 {
        moved
            .left_behind
            .push(format!("{unusable} waiting messages that are too large, or name no legal topic"));
    }
    let ends = queues.iter().filter(|queue| is_work_queue(queue));
    store.save_positions(&Vec::from_iter(
        ends.map(|it| Position::new(GROUP, &it.topic, it.queue, it.max_offset)),
    ))
}

fn take_one(store: &Store, record: &Record, moved: &mut Moved) -> Result<()> {
    let mut copy = OwnedBatch::copy_of(record.view());
    copy.topic = record.property(REAL_TOPIC).unwrap_or_default().to_owned();
    copy.queue = record.property(REAL_QUEUE).and_then(|queue| queue.parse().ok()).unwrap_or(0);
    for message in &mut copy.messages {
        message.remove_properties(|name| [REAL_TOPIC, REAL_QUEUE, delays::LEVEL].contains(&name));
    }
    let mark = record.offset().to_string();
    let messages: Vec<Message<'_>> =
        copy.to_messages().into_iter().map(|it| it.property(MOVED_FROM, &mark)).collect();
    let Some(message) = messages.into_iter().next() else { return Ok(()) };
    if record.topic() == HALF_TOPIC {
        drop(store.prepare(message)?);
        moved.transactions += 1;
        return Ok(());
    }
    let time = |name: &str| record.property(name).and_then(|time| time.parse::<i64>().ok());
    let (due_ms, count) = match record.topic() {
        // The wheel's own time is rounded down.
        TIMER_TOPIC => (time(TIMER_OUT).max(time(TIMER_DELIVER)), &mut moved.timers),
        _ if copy.topic.starts_with(RETRY_PREFIX) => (store.tag_code(record)?, &mut moved.retries),
        _ => (store.tag_code(record)?, &mut moved.delayed),
    };
    let position =
        Position::new(GROUP, record.topic(), record.queue(), QueueOffset(record.queue_offset().0 + 1));
    drop(store.append_atomic(&[message.deliver_at_ms(due_ms.unwrap_or(0))], &[position])?);
    *count += 1;
    Ok(())
}

/// Cancels and rolls back our copies of the work that a broker has finished, or stored again, since we took it.
///
/// Only a record that is still there can show that. For those before `handed_back_before`, nothing can.
pub fn withdraw_finished(
    store: &Store,
    pending: &BTreeSet<LogOffset>,
    handed_back_before: u64,
) -> Result<()> {
    let is_finished = |copy: View<'_>| {
        source_of(copy).is_some_and(|source| {
            source.0 >= handed_back_before && !pending.contains(&source) && store.read(source).is_ok()
        })
    };
    for waiting in store.waiting()? {
        let waiting = waiting?;
        if waiting.message().is_some_and(is_finished) {
            match store.cancel(waiting.id()) {
                // It has just fallen due.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                cancelled => drop(cancelled?),
            }
        }
    }
    for record in store.undecided()?.iter().filter(|record| is_finished(record.view())) {
        debug_assert_eq!(record.transaction(), Transaction::Prepared);
        drop(store.roll_back(record.offset())?);
    }
    store.flush()
}

/// The broker's record that a message is a copy of.
fn source_of(copy: View<'_>) -> Option<LogOffset> {
    properties::get(copy.properties(), MOVED_FROM)?.parse().ok().map(LogOffset)
}
