//! From a queue entry to its record.
//!
//! An entry is trusted only if the record that it points at agrees. Otherwise the log is searched for the
//! record, so a damaged queue file makes a read slow, but not wrong.

use crate::format::entry::Entry;
use crate::format::names;
use crate::format::record::View;
use crate::log::{self, Cursor};
use crate::state::State;
use crate::state::queue::Queue;
use crate::{Error, ErrorKind, Record, Result};

#[derive(Debug)]
pub enum Resolved {
    /// The record, and its queue offset. That is later than the entry's if the messages in between are gone.
    Found(u64, Record),
    /// Thinning has removed it, and the queue goes on after it.
    Gone,
    /// The queue now starts after it.
    Expired,
}

/// Finds the records for one reader's entries.
#[derive(Debug, Default)]
pub struct Resolver {
    cursor: Cursor,
    /// The end of the last record found, which the next lies beyond.
    last_end: Option<u64>,
}

impl Resolver {
    /// The record for `entry`, which is at queue offset `at` and is not marked as gone.
    pub fn resolve(&mut self, state: &State, queue: &Queue, at: u64, entry: Entry) -> Result<Resolved> {
        match self.at_its_place(state, queue, at, entry)? {
            Some(record) => Ok(Resolved::Found(at, record)),
            None => self.resolve_otherwise(state, queue, at, entry),
        }
    }

    /// The record, if it is just what its entry says.
    #[inline(always)]
    pub fn at_its_place(
        &mut self,
        state: &State,
        queue: &Queue,
        at: u64,
        entry: Entry,
    ) -> Result<Option<Record>> {
        match self.cursor.at(&state.log().segments, entry.offset) {
            Ok(found) if found.view.queue_offset() == at && belongs(found.view, queue) => {
                self.last_end = Some(found.view.end());
                found.record().map(Some)
            }
            _ => Ok(None),
        }
    }

    #[cold]
    fn resolve_otherwise(&mut self, state: &State, queue: &Queue, at: u64, entry: Entry) -> Result<Resolved> {
        if let Ok(found) = self.cursor.at(&state.log().segments, entry.offset)
            && belongs(found.view, queue)
            && lies_between_neighbours(queue, at, entry)?
        {
            return Ok(Resolved::Found(at, found.record()?));
        }
        let resolved = self.resolve_by_search(state, queue, at, entry)?;
        if let Resolved::Found(_, record) = &resolved {
            self.last_end = Some(record.view().end());
        }
        Ok(resolved)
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

    /// For an entry that does not point at its record. Unless that is known to be gone, it is searched for in the log.
    fn resolve_by_search(&self, state: &State, queue: &Queue, at: u64, entry: Entry) -> Result<Resolved> {
        let segments = &state.log().segments;
        let has_expired = || -> Result<bool> { Ok(at < queue.bounds(segments.start())?.start) };
        if has_expired()? {
            return Ok(Resolved::Expired);
        }
        // It may have been marked since it was read.
        if queue.entries(at, 1)?.first().is_some_and(|entry| entry.is_gone()) {
            return Ok(Resolved::Gone);
        }
        let found = match self.search(state, queue, at) {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Resolved::Expired),
            found => found?,
        };
        // A read-only store has entries in memory, which get no marks.
        let is_thinned = || {
            log::emptied_until(segments, entry.offset).is_some()
                || Cursor::default().at(segments, entry.offset).is_ok_and(|found| found.view.is_stub())
        };
        let damage = |what: String| Error::damaged(&queue.dir.file_of(at), what);
        match found {
            Some(record) if record.offset().0 == { entry.offset } => {
                Ok(Resolved::Found(record.queue_offset().0, record))
            }
            // Retention may have taken the record during the search.
            _ if has_expired()? => Ok(Resolved::Expired),
            Some(record) => {
                if record.queue_offset().0 == at || !is_thinned() {
                    state.report_damage(&damage(format!("entry {at} is wrong")));
                }
                Ok(Resolved::Found(record.queue_offset().0, record))
            }
            None if is_thinned() => Ok(Resolved::Gone),
            None => Err(damage(format!("the log has no record for entry {at}"))),
        }
    }

    /// Reads the log for the queue's first record at or after queue offset `at`.
    fn search(&self, state: &State, queue: &Queue, at: u64) -> Result<Option<Record>> {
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
                return found.record().map(Some);
            }
        }
        Ok(None)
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
