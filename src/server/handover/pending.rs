//! Finding a broker's work in flight: the records in its own topics that it has not finished with.

use std::collections::{BTreeSet, HashMap, HashSet};

use super::broker_files::Tables;
use crate::format::entry::SCHEDULE_TOPIC;
use crate::format::properties::UNIQ_KEY;
use crate::server::state::delays::TIMER_OUT;
use crate::{LogOffset, QueueInfo, QueueOffset, Record, Result, Start, Store, Transaction};

pub const TIMER_TOPIC: &str = "rmq_sys_wheel_timer";
/// Holds the prepared messages of transactions.
pub const HALF_TOPIC: &str = "RMQ_SYS_TRANS_HALF_TOPIC";
/// Each of its messages lists queue offsets in [`HALF_TOPIC`] that have been decided.
pub const DECISION_TOPIC: &str = "RMQ_SYS_TRANS_OP_HALF_TOPIC";
/// The group under which a broker keeps its place in those two.
pub const CHECKER_GROUP: &str = "CID_RMQ_SYS_TRANS";
/// Where a message in one of these topics is to go.
pub const REAL_TOPIC: &str = "REAL_TOPIC";
pub const REAL_QUEUE: &str = "REAL_QID";

/// The log offsets of the records that are still to be delivered or decided. Those of one queue are in its order.
pub fn find(store: &Store, tables: &Tables, queues: &[QueueInfo]) -> Result<BTreeSet<LogOffset>> {
    let mut pending = BTreeSet::new();
    for queue in queues.iter().filter(|queue| queue.topic == SCHEDULE_TOPIC) {
        let delivered = tables.delays.get(&(queue.queue + 1)).copied().unwrap_or(0);
        for_each(store, SCHEDULE_TOPIC, queue.queue, delivered, |record| {
            _ = pending.insert(record.offset())
        })?;
    }
    pending.extend(timers(store, tables)?);
    pending.extend(transactions(store, tables)?);
    Ok(pending)
}

fn timers(store: &Store, tables: &Tables) -> Result<Vec<LogOffset>> {
    let progress = tables.timers.unwrap_or_default();
    // By topic and unique key, each with its time.
    let mut waiting: HashMap<String, Vec<(i64, LogOffset)>> = HashMap::new();
    for_each(store, TIMER_TOPIC, 0, 0, |record| {
        let due_ms = record.property(TIMER_OUT).and_then(|time| time.parse().ok()).unwrap_or(0);
        let topic = record.property(REAL_TOPIC).unwrap_or_default();
        if let Some(recalled) = record.property("TIMER_DEL_UNIQKEY") {
            // Brokers differ in whether the key names the topic.
            waiting.remove(recalled);
            waiting.remove(&format!("{topic}+{recalled}"));
        } else if record.queue_offset().0 >= progress.enqueued || due_ms >= progress.read_ms {
            let copies = waiting
                .entry(format!("{topic}+{}", record.property(UNIQ_KEY).unwrap_or_default()))
                .or_default();
            // A broker stores a distant message again from time to time. The last copy stands for it.
            let is_copy = record.property("TIMER_ROLL_TIMES").is_some();
            if let Some(at) = is_copy.then(|| copies.iter().position(|(time, _)| *time == due_ms)).flatten() {
                copies.remove(at);
            }
            copies.push((due_ms, record.offset()));
        }
    })?;
    Ok(waiting.into_values().flatten().map(|(_, offset)| offset).collect())
}

fn transactions(store: &Store, tables: &Tables) -> Result<Vec<LogOffset>> {
    let position = |topic: &str| tables.position(topic, CHECKER_GROUP, 0).unwrap_or(0);
    let mut decided: HashSet<u64> = HashSet::new();
    for_each(store, DECISION_TOPIC, 0, position(DECISION_TOPIC), |record| {
        let offsets = String::from_utf8_lossy(record.body());
        decided.extend(offsets.split(',').filter_map(|offset| offset.trim().parse::<u64>().ok()));
    })?;
    // A broker stores a message again each time that it asks about it, so one transaction can have several records.
    let mut open: HashMap<String, Record> = HashMap::new();
    let mut closed = HashSet::new();
    for_each(store, HALF_TOPIC, 0, position(HALF_TOPIC), |record| {
        let key = record.property(UNIQ_KEY).map_or_else(|| record.id().to_string(), str::to_owned);
        let first = record.property("TRAN_PREPARED_QUEUE_OFFSET").and_then(|offset| offset.parse().ok());
        if first.into_iter().chain([record.queue_offset().0]).any(|offset| decided.contains(&offset)) {
            open.remove(&key);
            closed.insert(key);
        } else if !closed.contains(&key) {
            open.insert(key, record);
        }
    })?;
    let mut pending = Vec::new();
    for (key, record) in open {
        // A broker that was killed may have delivered a commit without noting the decision.
        let copies = store.find(record.property(REAL_TOPIC).unwrap_or_default(), &key, .., usize::MAX)?;
        if !copies.iter().any(|copy| matches!(copy.transaction(), Transaction::Committed(_))) {
            pending.push(record.offset());
        }
    }
    Ok(pending)
}

/// Visits a queue's messages from an offset on, or from the first that is left.
fn for_each(store: &Store, topic: &str, queue: u32, from: u64, mut visit: impl FnMut(Record)) -> Result<()> {
    let mut reader = store.reader(topic, queue, Start::Earliest)?;
    let bounds = reader.bounds()?;
    reader.seek(Start::At(QueueOffset(from).clamp(bounds.start, bounds.end)))?;
    while let Some(record) = reader.try_next()? {
        visit(record);
    }
    Ok(())
}
