//! Taking over a broker's work in flight, as timed and prepared messages.
//!
//! Invariant: each record is taken once. A group of our own has a position in each of the broker's queues, which moves
//! in one append with the copy. A prepared copy cannot share its append, so it is known by its mark until then.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::ops::Range;

use super::levels::Levels;
use super::queues::{HALF_TOPICS, REAL_QUEUE, REAL_TOPIC, TIMER_TOPIC, WORK_TOPICS};
use super::report::Moved;
use crate::format::broker_topics::TAKE_OVER_GROUP;
use crate::format::record::View;
use crate::format::{packing, properties};
use crate::rocketmq::OwnedBatch;
use crate::rocketmq::delays::{self, TIMER_DELIVER, TIMER_OUT};
use crate::rocketmq::topics::RETRY_PREFIX;
use crate::{
    Error, ErrorKind, LogOffset, Message, Position, QueueInfo, QueueOffset, Record, Result, Store,
    Transaction,
};

fn is_work_queue(queue: &QueueInfo) -> bool {
    WORK_TOPICS.contains(&queue.topic.as_str())
}

/// The records in a broker's queues that have been taken over.
pub struct Taken<'a> {
    /// By topic and queue, the offsets that have not been looked at.
    left: HashMap<(&'a str, u32), Range<QueueOffset>>,
    prepared: HashSet<LogOffset>,
}

impl<'a> Taken<'a> {
    pub fn read(store: &Store, queues: &'a [QueueInfo]) -> Result<Self> {
        let prepared = store.undecided()?.iter().filter_map(|record| source_of(record.view())).collect();
        let mut left = HashMap::new();
        for queue in queues.iter().filter(|queue| is_work_queue(queue)) {
            let position = store.position(TAKE_OVER_GROUP, &queue.topic, queue.queue)?.unwrap_or_default();
            left.insert((queue.topic.as_str(), queue.queue), position..queue.max_offset);
        }
        Ok(Self { left, prepared })
    }

    pub fn is_all(&self) -> bool {
        self.left.values().all(Range::is_empty)
    }

    pub fn contains(&self, record: &Record) -> bool {
        let left = self.left.get(&(record.topic(), record.queue()));
        left.is_some_and(|left| record.queue_offset() < left.start)
            || self.prepared.contains(&record.offset())
    }
}

/// Takes the records at `pending` that have not been taken before.
pub fn take(
    store: &Store,
    pending: &BTreeSet<LogOffset>,
    queues: &[QueueInfo],
    levels: &mut Levels<'_>,
    moved: &mut Moved,
) -> Result<()> {
    let taken = Taken::read(store, queues)?;
    let mut unusable = 0;
    for &offset in pending {
        let record = store.read(offset)?;
        if taken.contains(&record) {
            continue;
        }
        if let Some(error) = take_one(store, &record, levels, moved)? {
            tracing::warn!("the broker's message at log offset {offset} cannot be taken over: {error}");
            unusable += 1;
        }
    }
    if unusable > 0 {
        moved.left_behind.push(format!(
            "{unusable} waiting messages that name no legal topic, or have illegal properties"
        ));
    }
    let ends = queues.iter().filter(|queue| is_work_queue(queue));
    store.save_positions(&Vec::from_iter(
        ends.map(|it| Position::new(TAKE_OVER_GROUP, &it.topic, it.queue, it.max_offset)),
    ))
}

/// Returns the rule that the message breaks, if no store could take it. It fails if other options would let this one.
fn take_one(
    store: &Store,
    record: &Record,
    levels: &mut Levels<'_>,
    moved: &mut Moved,
) -> Result<Option<Error>> {
    let mut copy = OwnedBatch::copy_of(record.view());
    copy.topic = record.property(REAL_TOPIC).unwrap_or_default().to_owned();
    copy.queue = record.property(REAL_QUEUE).and_then(|queue| queue.parse().ok()).unwrap_or(0);
    for message in &mut copy.messages {
        message.remove_properties(|name| [REAL_TOPIC, REAL_QUEUE, delays::LEVEL].contains(&name));
    }
    let mark = record.offset().to_string();
    let messages: Vec<Message<'_>> =
        copy.to_messages().into_iter().map(|it| it.property(properties::MOVED, &mark)).collect();
    let Some(message) = messages.into_iter().next() else { return Ok(None) };
    if let Err(error) = message.validate() {
        return Ok(Some(error));
    }
    let explain = |error: Error| match error.kind() {
        ErrorKind::InvalidInput => Error::invalid(format!(
            "cannot take over the broker's waiting message at log offset {}: {error}; raise --max-message-size",
            record.offset()
        )),
        _ => error,
    };
    if HALF_TOPICS.contains(&record.topic()) {
        drop(store.prepare(message).map_err(explain)?);
        moved.transactions += 1;
        return Ok(None);
    }
    let (due_ms, count) = match record.topic() {
        TIMER_TOPIC => (timer_due_ms(record), &mut moved.timers),
        _ if copy.topic.starts_with(RETRY_PREFIX) => (levels.due_ms(record)?, &mut moved.retries),
        _ => (levels.due_ms(record)?, &mut moved.delayed),
    };
    let position = Position::new(
        TAKE_OVER_GROUP,
        record.topic(),
        record.queue(),
        QueueOffset(record.queue_offset().0 + 1),
    );
    drop(store.append_atomic(&[message.deliver_at_ms(due_ms)], &[position]).map_err(explain)?);
    *count += 1;
    Ok(None)
}

/// The wheel's own time is rounded down, so the producer's counts, unless a delay has overruled it.
fn timer_due_ms(record: &Record) -> i64 {
    let time = |name: &str| record.property(name).and_then(|time| time.parse::<i64>().ok());
    let is_overruled =
        ["TIMER_DELAY_SEC", "TIMER_DELAY_MS"].iter().any(|name| record.property(name).is_some());
    time(TIMER_OUT).max(time(TIMER_DELIVER).filter(|_| !is_overruled)).unwrap_or(0)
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
            source.0 >= handed_back_before
                && !pending.contains(&source)
                && store.read(source).is_ok_and(|source| is_copy_of(copy, &source))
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

/// A message that has come from another store may still have the mark that it got there.
fn is_copy_of(copy: View<'_>, source: &Record) -> bool {
    WORK_TOPICS.contains(&source.topic())
        && source.born_ms() == copy.born_ms()
        && (source.stored_body() == copy.body()
            || packing::unpack(copy.sys_flag(), copy.body(), source.body().len())
                .is_ok_and(|plain| plain == source.body()))
}

/// The broker's record that a message is a copy of.
fn source_of(copy: View<'_>) -> Option<LogOffset> {
    properties::get(copy.properties(), properties::MOVED)?.parse().ok().map(LogOffset)
}
