//! Finding where a queue's live messages begin, and others by their store times, which never fall.

use std::ops::Range;

use super::resolve::{Resolved, Resolver};
use crate::log::Cursor;
use crate::state::State;
use crate::state::queue::{FirstYoung, Queue, partition_point};
use crate::{ErrorKind, Result};

/// The queue offsets of the messages that have neither expired nor been deleted. Some within them may be gone.
pub fn live_offsets(state: &State, queue: &Queue) -> Result<Range<u64>> {
    let kept = queue.bounds(state.log().segments.start())?;
    let Some(cutoff_ms) = state.topics().cutoff_ms(&queue.shared) else { return Ok(kept) };
    let known = queue.contents().first_young.filter(|known| known.cutoff_ms <= cutoff_ms);
    let low = known.map_or(kept.start, |known| known.queue_offset.clamp(kept.start, kept.end));
    if known.is_some_and(|known| known.store_ms > Some(cutoff_ms)) {
        return Ok(low..kept.end);
    }
    let store_ms_at = |at: u64| match store_ms_at(state, queue, at) {
        // The read that gets there reports it.
        Err(error) if error.kind() == ErrorKind::Damaged => Ok(Some(cutoff_ms + 1)),
        other => other,
    };
    let queue_offset = partition_point(low..kept.end, |at| Ok(store_ms_at(at)? <= Some(cutoff_ms)))?;
    let store_ms = if queue_offset < kept.end { store_ms_at(queue_offset)? } else { None };
    queue.contents().first_young = Some(FirstYoung { cutoff_ms, queue_offset, store_ms });
    Ok(queue_offset..kept.end)
}

/// When the message at a queue offset was stored. If it is gone, this is the time of a record near it. `None` if it has expired.
pub fn store_ms_at(state: &State, queue: &Queue, at: u64) -> Result<Option<i64>> {
    let entry = queue.entries(at, 1)?.first().copied().unwrap_or_default();
    let resolved = if entry.is_gone() {
        Resolved::Gone
    } else {
        Resolver::default().resolve(state, queue, at, entry)?
    };
    match resolved {
        Resolved::Found(_, record) => Ok(Some(record.store_ms())),
        Resolved::Expired => Ok(None),
        Resolved::Gone => {
            match Cursor::new(entry.offset).next(&state.log().segments, state.dispatched().get()) {
                Ok(next) => Ok(Some(next.map_or(i64::MAX, |next| next.view.store_ms()))),
                Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
                Err(error) => Err(error),
            }
        }
    }
}

/// The log offset of a queue's first message from a queue offset on. If damage hides that, it is an earlier one.
pub fn first_record_from(state: &State, queue: &Queue, mut at: u64) -> Result<Option<u64>> {
    let mut count = 1;
    while let entries @ [_, ..] = &queue.entries(at, count)?[..] {
        let Some((at, &entry)) = (at..).zip(entries).find(|(_, entry)| !entry.is_gone()) else {
            at += entries.len() as u64;
            count = 4096;
            continue;
        };
        return match Resolver::default().resolve(state, queue, at, entry) {
            Ok(Resolved::Found(_, record)) => Ok(Some(record.offset().0)),
            Ok(Resolved::Gone | Resolved::Expired) => Ok(Some(entry.offset)),
            // The record is damaged, or else the log before it.
            Err(error) if error.kind() == ErrorKind::Damaged => Ok(Some(error.offset().map_or(0, |at| at.0))),
            Err(error) => Err(error),
        };
    }
    Ok(None)
}
