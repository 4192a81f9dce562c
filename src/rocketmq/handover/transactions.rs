//! Finding the transactions that a broker has not decided.

use std::collections::{HashMap, HashSet};

use super::broker_files::Tables;
use super::queues::{
    CHECKER_GROUP, DECISION_TOPIC, HALF_TOPIC, REAL_TOPIC, ROCKSDB_DECISION_TOPIC, ROCKSDB_HALF_TOPIC,
    for_each,
};
use crate::format::properties::UNIQ_KEY;
use crate::{LogOffset, Record, Result, Store, Transaction};

const FIRST_COPY: &str = "TRAN_PREPARED_QUEUE_OFFSET";
/// A broker stores a message again, with one of these, each time that it asks about it or puts that off.
pub const COPY_MARKS: [&str; 2] = [FIRST_COPY, "TRANSACTION_CHECK_TIMES"];
/// In [`ROCKSDB_DECISION_TOPIC`], the log offset of the message that has been decided.
pub const DECIDES: &str = "TRANS_OFFSET";

pub fn find(store: &Store, tables: &Tables) -> Result<Vec<LogOffset>> {
    let mut pending = Vec::new();
    for record in open_in_queue(store, tables)?.into_iter().chain(open_in_rocksdb(store)?) {
        if !is_committed(store, &record)? {
            pending.push(record.offset());
        }
    }
    Ok(pending)
}

fn open_in_queue(store: &Store, tables: &Tables) -> Result<Vec<Record>> {
    let position = |topic: &str| tables.position(topic, CHECKER_GROUP, 0).unwrap_or(0);
    let mut decided: HashSet<u64> = HashSet::new();
    for_each(store, DECISION_TOPIC, 0, position(DECISION_TOPIC), |record| {
        let offsets = String::from_utf8_lossy(record.body());
        decided.extend(offsets.split(',').filter_map(|offset| offset.trim().parse::<u64>().ok()));
        Ok(())
    })?;
    let mut open: HashMap<String, Record> = HashMap::new();
    let mut closed = HashSet::new();
    for_each(store, HALF_TOPIC, 0, position(HALF_TOPIC), |record| {
        let key = record.property(UNIQ_KEY).map_or_else(|| record.id().to_string(), str::to_owned);
        // A message that is sent again keeps its key, and begins a new transaction.
        if COPY_MARKS.iter().all(|mark| record.property(mark).is_none()) {
            closed.remove(&key);
        }
        let first = record.property(FIRST_COPY).and_then(|offset| offset.parse().ok());
        if first.into_iter().chain([record.queue_offset().0]).any(|offset| decided.contains(&offset)) {
            open.remove(&key);
            closed.insert(key);
        } else if !closed.contains(&key) {
            open.insert(key, record);
        }
        Ok(())
    })?;
    Ok(open.into_values().collect())
}

/// A broker with `transRocksDBEnable` has two more topics. RocksDB holds only an index of them.
pub fn open_in_rocksdb(store: &Store) -> Result<Vec<Record>> {
    let mut decided: HashSet<u64> = HashSet::new();
    for_each(store, ROCKSDB_DECISION_TOPIC, 0, 0, |record| {
        decided.extend(record.property(DECIDES).and_then(|offset| offset.parse::<u64>().ok()));
        Ok(())
    })?;
    let mut open = Vec::new();
    for_each(store, ROCKSDB_HALF_TOPIC, 0, 0, |record| {
        if !decided.contains(&record.offset().0) {
            open.push(record);
        }
        Ok(())
    })?;
    Ok(open)
}

/// A broker that was killed may have delivered a commit without noting the decision.
fn is_committed(store: &Store, half: &Record) -> Result<bool> {
    let Some(key) = half.property(UNIQ_KEY) else { return Ok(false) };
    let found = store.find(half.property(REAL_TOPIC).unwrap_or_default(), key, .., usize::MAX)?;
    // An earlier commit with this key is of an earlier send, unless `half` is a late copy of that send.
    let is_of_this_send =
        |commit: &&Record| commit.offset() > half.offset() || commit.born_ms() == half.born_ms();
    Ok(found
        .iter()
        .filter(is_of_this_send)
        .any(|found| matches!(found.transaction(), Transaction::Committed(_))))
}
