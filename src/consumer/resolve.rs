//! From a queue entry to its record.
//!
//! An entry is believed only if the record bears it out. Otherwise the record is sought in the log, so a
//! damaged queue file makes a read slow, but not wrong.

use crate::derived::Derived;
use crate::derived::queue::Queue;
use crate::format::entry::Entry;
use crate::format::record::View;
use crate::log::Cursor;
use crate::{Error, ErrorKind, Record, Result};

#[derive(Debug, Default)]
pub struct Resolver {
    cursor: Cursor,
    /// The end of the last record found, which the next lies beyond.
    after: Option<u64>,
}

impl Resolver {
    /// The record at a queue offset, or the next one if a repair lost that, with the offset that it stands at.
    /// `None` if it has expired.
    pub fn resolve(
        &mut self,
        derived: &Derived,
        queue: &Queue,
        at: u64,
        entry: Entry,
    ) -> Result<Option<(u64, Record)>> {
        let segments = &derived.log().segments;
        let record = match self.cursor.at(segments, entry.offset) {
            Ok(found) if belongs(found.view, queue) && found.view.queue_offset() == at => found.record()?,
            Ok(found) if belongs(found.view, queue) && lies_between_neighbours(queue, at, entry)? => {
                return Ok(Some((at, found.record()?)));
            }
            _ if at < queue.bounds(segments.start())?.start => return Ok(None),
            _ => match self.search(derived, queue, at) {
                Ok(record) if record.offset().0 == { entry.offset } => record,
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                found => {
                    let record = found?;
                    if at < queue.bounds(segments.start())?.start {
                        return Ok(None);
                    }
                    derived.report_damage(&Error::damaged(
                        &queue.dir.file_of(at),
                        format_args!("entry {at} is wrong"),
                    ));
                    record
                }
            },
        };
        self.after = Some(record.view().end());
        Ok(Some((record.queue_offset().0, record)))
    }

    pub fn expect(&self, entry: Entry) {
        self.cursor.expect(entry.offset, entry.size as usize);
    }

    /// Lets go of the segment, so that an idle reader does not keep a deleted one's disk space.
    pub fn release(&mut self) {
        self.cursor = Cursor::default();
    }

    #[cold]
    fn search(&self, derived: &Derived, queue: &Queue, at: u64) -> Result<Record> {
        let segments = &derived.log().segments;
        let mut cursor = Cursor::default();
        let before = queue.entries(at.saturating_sub(1), 1)?.first().map(|entry| entry.offset);
        let before = before.and_then(|offset| cursor.at(segments, offset).ok()).map(|found| found.view);
        let before = before.filter(|&view| belongs(view, queue) && view.queue_offset() < at).map(View::end);
        cursor.offset = self.after.max(before).unwrap_or(0).max(segments.start());
        while let Some(found) = cursor.next(segments, derived.dispatched().get())? {
            let view = found.checked()?;
            if belongs(view, queue) && view.queue_offset() >= at {
                return found.record();
            }
        }
        Err(Error::damaged(&queue.dir.file_of(at), format_args!("the log has no record for entry {at}")))
    }
}

fn belongs(view: View<'_>, queue: &Queue) -> bool {
    view.queue() == queue.id && view.topic_bytes() == queue.topic.as_bytes() && view.transaction().is_queued()
}

/// Whether no other record of the queue can be meant, although this one's own queue offset differs.
fn lies_between_neighbours(queue: &Queue, at: u64, entry: Entry) -> Result<bool> {
    let neighbour = |at: u64| queue.entries(at, 1).map(|entries| entries.first().copied());
    let after_previous = at > 0
        && neighbour(at - 1)?.is_some_and(|before| before.is_present() && before.offset < { entry.offset });
    Ok(after_previous && neighbour(at + 1)?.is_none_or(|after| after.offset > { entry.offset }))
}
