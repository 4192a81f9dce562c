//! From a queue entry to its record.
//!
//! An entry is trusted only if the record that it points at agrees. Otherwise the log is searched for the
//! record, so a damaged queue file makes a read slow, but not wrong.

use crate::format::entry::Entry;
use crate::format::names;
use crate::format::record::View;
use crate::log::Cursor;
use crate::state::State;
use crate::state::queue::Queue;
use crate::{Error, ErrorKind, Record, Result};

/// Finds the records for one reader's entries.
#[derive(Debug, Default)]
pub struct Resolver {
    cursor: Cursor,
    /// The end of the last record found, which the next lies beyond.
    last_end: Option<u64>,
}

impl Resolver {
    /// The record for `entry`, which is at queue offset `at`, and the record's queue offset. That is later than
    /// `at` if a repair lost the record, in which case the next one is returned. `None` if it has expired.
    #[inline(always)]
    pub fn resolve(
        &mut self,
        state: &State,
        queue: &Queue,
        at: u64,
        entry: Entry,
    ) -> Result<Option<(u64, Record)>> {
        match self.cursor.at(&state.log().segments, entry.offset) {
            Ok(found) if found.view.queue_offset() == at && belongs(found.view, queue) => {
                self.last_end = Some(found.view.end());
                Ok(Some((at, found.record()?)))
            }
            _ => self.resolve_otherwise(state, queue, at, entry),
        }
    }

    #[cold]
    fn resolve_otherwise(
        &mut self,
        state: &State,
        queue: &Queue,
        at: u64,
        entry: Entry,
    ) -> Result<Option<(u64, Record)>> {
        if let Ok(found) = self.cursor.at(&state.log().segments, entry.offset)
            && belongs(found.view, queue)
            && lies_between_neighbours(queue, at, entry)?
        {
            return Ok(Some((at, found.record()?)));
        }
        let Some(record) = self.resolve_by_search(state, queue, at, entry)? else { return Ok(None) };
        self.last_end = Some(record.view().end());
        Ok(Some((record.queue_offset().0, record)))
    }

    /// Whether it has found any record.
    pub fn has_read(&self) -> bool {
        self.last_end.is_some()
    }

    /// Has the processor fetch the record of an entry that will be resolved soon.
    #[inline]
    pub fn prefetch(&self, entry: Entry) {
        self.cursor.prefetch(entry.offset, entry.size as usize);
    }

    /// Lets go of the segment, so that an idle reader does not keep a deleted one's disk space.
    pub fn release(&mut self) {
        self.cursor = Cursor::default();
    }

    /// For an entry that does not point at its record. Either the record has expired, which gives `None`, or it
    /// is searched for in the log.
    fn resolve_by_search(
        &self,
        state: &State,
        queue: &Queue,
        at: u64,
        entry: Entry,
    ) -> Result<Option<Record>> {
        let has_expired = || -> Result<bool> { Ok(at < queue.bounds(state.log().segments.start())?.start) };
        if has_expired()? {
            return Ok(None);
        }
        let record = match self.search(state, queue, at) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
            found => found?,
        };
        if record.offset().0 != { entry.offset } {
            // Retention may have deleted the record during the search.
            if has_expired()? {
                return Ok(None);
            }
            let damage = Error::damaged(&queue.dir.file_of(at), format_args!("entry {at} is wrong"));
            state.report_damage(&damage);
        }
        Ok(Some(record))
    }

    /// Reads the log for the queue's first record at or after queue offset `at`.
    fn search(&self, state: &State, queue: &Queue, at: u64) -> Result<Record> {
        let segments = &state.log().segments;
        let mut cursor = Cursor::default();
        // If the previous entry is right, the search can start after its record.
        let mut previous_end = None;
        if let Some(previous) = queue.entries(at.saturating_sub(1), 1)?.first()
            && let Ok(found) = cursor.at(segments, previous.offset)
            && belongs(found.view, queue)
            && found.view.queue_offset() < at
        {
            previous_end = Some(found.view.end());
        }
        cursor.offset = self.last_end.max(previous_end).unwrap_or(0).max(segments.start());
        while let Some(found) = cursor.next(segments, state.dispatched().get())? {
            let view = found.checked()?;
            if belongs(view, queue) && view.queue_offset() >= at {
                return found.record();
            }
        }
        Err(Error::damaged(&queue.dir.file_of(at), format_args!("the log has no record for entry {at}")))
    }
}

/// Whether the record has a place in this queue.
#[inline(always)]
fn belongs(view: View<'_>, queue: &Queue) -> bool {
    view.queue() == queue.id
        && names::is_same(view.topic_bytes(), queue.topic.as_bytes())
        && view.transaction().is_queued()
}

/// Whether the entry points between the records of its two neighbours. If so, it can mean no other record of the
/// queue, even though the record states another queue offset.
fn lies_between_neighbours(queue: &Queue, at: u64, entry: Entry) -> Result<bool> {
    let neighbour = |at: u64| queue.entries(at, 1).map(|entries| entries.first().copied());
    let after_previous = at > 0
        && neighbour(at - 1)?.is_some_and(|before| before.is_present() && before.offset < { entry.offset });
    Ok(after_previous && neighbour(at + 1)?.is_none_or(|after| after.offset > { entry.offset }))
}
