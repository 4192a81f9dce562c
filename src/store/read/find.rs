//! Looking messages up by log offset, by id, by key, and listing the undecided ones.

use std::ops::{Bound, ControlFlow, RangeBounds, RangeInclusive};
use std::sync::Arc;

use super::{Scan, Source};
use crate::format::index::key_hash;
use crate::format::properties::Lookup;
use crate::log::{self, Cursor};
use crate::state::index::Query;
use crate::{Error, ErrorKind, MessageId, Record, Result, Transaction};

/// The record that starts at `offset`.
pub fn read(source: &Source, offset: u64) -> Result<Record> {
    let segments = &source.log().segments;
    let end = source.end_with_tables()?;
    let start = segments.start();
    if offset >= end {
        source.check_end()?;
    }
    if !(start..end).contains(&offset) {
        let text = format!("no record starts at log offset {offset}; the log holds {start} to {end}");
        return Err(Error::new(ErrorKind::NotFound, text).at(offset));
    }
    log::check_in_use(segments, offset, end)?;
    match Cursor::default().at(segments, offset) {
        Ok(found) if source.state().is_visible(found.view) => return found.record(),
        Ok(_) => {}
        Err(_) => log::check_start(segments, offset)?,
    }
    Err(log::no_record_at(offset))
}

pub fn find_by_id(source: &Source, id: MessageId) -> Result<Record> {
    let record = read(source, id.offset().0)?;
    if record.id() != id {
        return Err(Error::new(ErrorKind::NotFound, format!("the id {id} names another store's address")));
    }
    Ok(record)
}

/// The prepared messages that no visible record has decided, oldest first.
pub fn undecided(source: &Source) -> Result<Vec<Record>> {
    let end = source.catch_up()?;
    let mut cursor = Cursor::default();
    let mut records = Vec::new();
    for offset in source.state().undecided_before(end) {
        match cursor.at(&source.log().segments, offset).and_then(|found| found.record()) {
            // It has been decided meanwhile, and has expired.
            Err(error) if error.kind() == ErrorKind::NotFound => {}
            Ok(stub) if stub.view().is_filler() => {}
            record => records.push(record?),
        }
    }
    Ok(records)
}

/// The first `limit` messages that have this key and were stored within `store_ms`.
pub fn find_by_key(
    source: &Arc<Source>,
    topic: &str,
    key: &str,
    store_ms: impl RangeBounds<i64>,
    limit: usize,
) -> Result<Vec<Record>> {
    let query = key_query(source, topic, key, &store_ms)?;
    if limit == 0 {
        return Ok(Vec::new());
    }
    let is_wanted = |record: &Result<Record>| is_match(source, record, topic, key, &store_ms);
    match search_index(source, |visit| source.state().candidates(query, visit), is_wanted, limit) {
        // The index may be what is damaged, so the log is searched. If that is damaged too, the scan says so.
        Err(damage) if damage.kind() == ErrorKind::Damaged => {
            let found =
                Scan::new(source, None).filter(is_wanted).take(limit).collect::<Result<Vec<Record>>>()?;
            source.state().report_damage(&damage);
            Ok(found)
        }
        found => found,
    }
}

/// The last `limit` such messages that `is_kept` accepts, newest first.
pub fn find_newest(
    source: &Arc<Source>,
    topic: &str,
    key: &str,
    store_ms: impl RangeBounds<i64>,
    limit: usize,
    is_kept: impl Fn(&Record) -> bool,
) -> Result<Vec<Record>> {
    let query = key_query(source, topic, key, &store_ms)?;
    if limit == 0 {
        return Ok(Vec::new());
    }
    let is_wanted = |record: &Result<Record>| {
        is_match(source, record, topic, key, &store_ms) && record.as_ref().map_or(true, &is_kept)
    };
    match search_index(source, |visit| source.state().newest_candidates(query, visit), is_wanted, limit) {
        // This search can do without the index.
        Err(damage) if damage.kind() == ErrorKind::Damaged => {
            let all = find_by_key(source, topic, key, store_ms, usize::MAX)?;
            Ok(all.into_iter().rev().filter(is_kept).take(limit).collect())
        }
        found => found,
    }
}

/// Brings the index up to date, and returns what to ask it.
fn key_query(source: &Source, topic: &str, key: &str, store_ms: &impl RangeBounds<i64>) -> Result<Query> {
    let end = source.catch_up()?;
    source.check_end()?;
    let state = source.state();
    let (deleted_before, hidden_before) =
        state.topics().get(topic).map_or((0, 0), |topic| (topic.deleted_before(), topic.hidden_before()));
    let mut from = hidden_before;
    if hidden_before > deleted_before {
        // A transaction does not expire before it is decided.
        from =
            state.undecided_before(end).range(deleted_before..hidden_before).next().copied().unwrap_or(from);
    }
    Ok(Query { hash: key_hash(topic, key), from, store_ms: enclosing(store_ms) })
}

/// The index knows only hashes, so the record decides. An error counts as a match too, and ends the search.
fn is_match(
    source: &Source,
    record: &Result<Record>,
    topic: &str,
    key: &str,
    store_ms: &impl RangeBounds<i64>,
) -> bool {
    match record {
        Ok(record) => {
            record.topic() == topic
                && store_ms.contains(&record.store_ms())
                && !matches!(record.transaction(), Transaction::RolledBack(_))
                && Lookup::of(record.view().properties()).indexed_keys().any(|has| has == key)
                && source.state().is_visible(record.view())
                && !source.state().is_superseded(record.view())
        }
        // `NotFound` means that it has expired meanwhile.
        Err(error) => error.kind() != ErrorKind::NotFound,
    }
}

/// The first `limit` wanted records among those whose offsets `candidates` passes on.
fn search_index(
    source: &Source,
    candidates: impl FnOnce(&mut dyn FnMut(u64) -> ControlFlow<()>) -> Result<()>,
    is_wanted: impl Fn(&Result<Record>) -> bool,
    limit: usize,
) -> Result<Vec<Record>> {
    let mut cursor = Cursor::default();
    let mut found = Vec::new();
    candidates(&mut |offset| {
        let record = cursor.at(&source.log().segments, offset).and_then(|at| at.record());
        if !is_wanted(&record) {
            return ControlFlow::Continue(());
        }
        let is_last = record.is_err() || found.len() + 1 >= limit;
        found.push(record);
        if is_last { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
    })?;
    found.into_iter().collect()
}

/// A closed range that holds all of `times`.
fn enclosing(times: &impl RangeBounds<i64>) -> RangeInclusive<i64> {
    let value = |bound: Bound<&i64>, unbounded: i64| match bound {
        Bound::Included(&time) | Bound::Excluded(&time) => time,
        Bound::Unbounded => unbounded,
    };
    value(times.start_bound(), i64::MIN)..=value(times.end_bound(), i64::MAX)
}
