//! Finding the timer messages that a broker has neither delivered nor recalled.
//!
//! A wheel notes its progress in a file, which can be some seconds old. A broker with `timerRocksDBEnable` notes it in
//! RocksDB, which we cannot read. But each delivery is a later record in the same log, so the log tells.

use std::collections::{HashMap, VecDeque};

use super::broker_files::{self, Tables};
use super::queues::{REAL_TOPIC, TIMER_TOPIC, for_each};
use crate::format::properties::UNIQ_KEY;
use crate::rocketmq::delays::TIMER_OUT;
use crate::{LogOffset, Record, Result, Store};

/// A broker stores a distant message again from time to time, with one of these. The last copy stands for it.
pub const COPY_MARKS: [&str; 2] = ["TIMER_ROLL_TIMES", "TIMER_ROLL_LABEL"];
/// A record with this property recalls the message whose unique key it names.
pub const RECALLS: &str = "TIMER_DEL_UNIQKEY";

/// What a timer message, its copies and its delivery have in common.
#[derive(PartialEq, Eq, Hash)]
struct Identity {
    topic: String,
    key: String,
    due_ms: i64,
    body_crc: u32,
}

impl Identity {
    fn of(record: &Record, topic: &str) -> Self {
        Self {
            topic: topic.to_owned(),
            key: record.property(UNIQ_KEY).unwrap_or_default().to_owned(),
            due_ms: record.property(TIMER_OUT).and_then(|time| time.parse().ok()).unwrap_or(0),
            body_crc: crc32fast::hash(record.stored_body()),
        }
    }
}

struct Timer {
    offset: LogOffset,
    is_copy: bool,
}

pub fn find(store: &Store, tables: &Tables) -> Result<Vec<LogOffset>> {
    // The wheel's progress also passes over the timers that are in RocksDB.
    let in_rocksdb = broker_files::has_database(store.disk(), broker_files::MESSAGE_DATABASE)?;
    let progress = tables.timers.filter(|_| !in_rocksdb).unwrap_or_default();
    let mut waiting: HashMap<Identity, VecDeque<Timer>> = HashMap::new();
    let mut recalls: HashMap<String, LogOffset> = HashMap::new();
    for_each(store, TIMER_TOPIC, 0, 0, |record| {
        let identity = Identity::of(&record, record.property(REAL_TOPIC).unwrap_or_default());
        if let Some(key) = record.property(RECALLS) {
            // Brokers differ in whether the key names the topic.
            recalls.insert(key.to_owned(), record.offset());
            recalls.insert(format!("{}+{key}", identity.topic), record.offset());
        } else if record.queue_offset().0 >= progress.enqueued || identity.due_ms >= progress.read_ms {
            let twins = waiting.entry(identity).or_default();
            let is_copy = COPY_MARKS.iter().any(|mark| record.property(mark).is_some());
            if is_copy {
                twins.pop_front();
            }
            twins.push_back(Timer { offset: record.offset(), is_copy });
        }
        Ok(())
    })?;
    for (identity, twins) in &mut waiting {
        if let Some(&recall) = recalls.get(&format!("{}+{}", identity.topic, identity.key)) {
            twins.retain(|timer| timer.offset > recall && !timer.is_copy);
        }
    }
    remove_delivered(store, &mut waiting)?;
    Ok(waiting.into_values().flatten().map(|timer| timer.offset).collect())
}

fn remove_delivered(store: &Store, waiting: &mut HashMap<Identity, VecDeque<Timer>>) -> Result<()> {
    let Some(first) = waiting.values().flatten().map(|timer| timer.offset).min() else { return Ok(()) };
    for record in store.scan(first) {
        let record = record?;
        if record.property(TIMER_OUT).is_some()
            && let Some(twins) = waiting.get_mut(&Identity::of(&record, record.topic()))
            && twins.front().is_some_and(|timer| timer.offset < record.offset())
        {
            twins.pop_front();
        }
    }
    Ok(())
}
