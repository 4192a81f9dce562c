//! The lines of `dump`. They say all that `put` needs to make a copy in which each message is delivered once.

use std::collections::{HashMap, HashSet};
use std::io::Write;
use std::num::NonZeroI32;

use anyhow::Result;
use uringlog::{LogOffset, Record, Store, Transaction};

use super::{Stored, stored, with_body, write_line};
use crate::fingerprint::Fingerprint;

/// Prints every record in the log, and then the timed messages that wait, up to the first error.
pub fn write_dump(out: &mut impl Write, store: &Store) -> Result<()> {
    let (records, waiting) = store.scan_with_timed();
    // A message that was taken over from a broker's record gets no line of its own, for as long as that record has one.
    let taken_over: HashMap<_, _> = (waiting.clone().flatten())
        .filter_map(|timed| Some(((timed.moved_from?, timed.born_ms), (timed.offset, timed.deliver_at_ms))))
        .collect();
    let mut printed = HashSet::new();
    #[cfg(feature = "server")]
    let brokers_work = store.brokers_work();
    // A store whose queues cannot be read must still give up its log, so this error waits until the end.
    let mut failure: Option<uringlog::Error> = None;
    for record in records {
        let record = record?;
        let mut line = with_fingerprint(store, &record);
        #[cfg(feature = "server")]
        let is_finished = brokers_work.is_finished(&record);
        #[cfg(not(feature = "server"))]
        let is_finished = Ok(false);
        match (is_finished, taken_over.get(&(record.offset(), record.born_ms()))) {
            (Ok(true), Some(&(timed, time_ms))) => {
                line.forward_at_ms = Some(time_ms);
                printed.insert(timed);
            }
            (Ok(true), None) => line.finished = Some(true),
            (other, _) => failure = failure.or(other.err()),
        }
        write_line(out, &line)?;
    }
    for timed in waiting {
        let timed = timed?;
        if printed.contains(&timed.offset) {
            continue;
        }
        let line = Stored {
            offset: timed.offset.0,
            size: timed.size,
            id: timed.id.to_string(),
            topic: &timed.topic,
            queue: timed.queue,
            tag: timed.tag.as_deref(),
            keys: timed.keys.iter().map(String::as_str).collect(),
            properties: timed
                .properties
                .iter()
                .map(|(name, value)| (name.as_str(), value.as_str()))
                .collect(),
            flag: timed.flag,
            sys_flag: timed.sys_flag,
            redeliveries: NonZeroI32::new(timed.redeliveries),
            deliver_at_ms: Some(timed.deliver_at_ms),
            born_ms: timed.born_ms,
            store_ms: timed.store_ms,
            ..with_body(&timed.body)
        };
        write_line(out, &line)?;
    }
    failure.map_or(Ok(()), |error| Err(error.into()))
}

/// A commit or rollback gets the fingerprint of its prepared message, by which `put` finds that in another store.
fn with_fingerprint<'a>(store: &Store, record: &'a Record) -> Stored<'a> {
    let mut line = stored(record);
    if let Some(offset) = line.prepared_offset {
        let prepared = store.read(LogOffset(offset)).ok();
        let prepared = prepared.filter(|record| record.transaction() == Transaction::Prepared);
        line.prepared = Some(prepared.as_ref().map(Fingerprint::of));
    }
    line
}
