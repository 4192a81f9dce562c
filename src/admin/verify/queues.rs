//! The queues' part of a verification: each record must have its entry.

use super::Verification;
use crate::format::entry::Entry;
use crate::format::properties::Lookup;
use crate::format::record::View;
use crate::log::{Cursor, QueueMap};
use crate::state::State;
use crate::state::queue::{self, QueueDir};
use crate::{Error, Result};

/// How many entries are read at a time.
const READ_AHEAD: u64 = 64;

pub struct QueueCheck<'a> {
    state: &'a State,
    /// The files must have the entries of all records before this offset.
    covered: u64,
    /// Whether entries beyond `covered` must be right if they are there. Our own may be torn by a crash.
    strict: bool,
    queues: QueueMap<EntryReader>,
}

/// Reads one queue's entries from its files, several at a time.
struct EntryReader {
    dir: QueueDir,
    hidden_before: u64,
    /// The queue offset after the last entry that was taken.
    next: u64,
    /// The entries from `next` on. They are reversed, so that `pop` gives the next.
    entries: Vec<Entry>,
}

impl EntryReader {
    /// The entry at a queue offset. One that is missing is all zeros.
    fn take(&mut self, at: u64) -> Result<Entry> {
        if self.next != at || self.entries.is_empty() {
            self.entries = self.dir.read(at, READ_AHEAD)?;
            self.entries.reverse();
        }
        self.next = at + 1;
        Ok(self.entries.pop().unwrap_or_default())
    }
}

impl<'a> QueueCheck<'a> {
    pub fn new(state: &'a State, covered: u64, strict: bool) -> Self {
        Self { state, covered, strict, queues: QueueMap::default() }
    }

    /// Checks the entry for this record.
    pub fn check(&mut self, view: View<'_>, lookup: Lookup<'_>, report: &mut Verification) -> Result<()> {
        let topic = view.topic();
        let id = view.queue();
        let at = view.queue_offset();
        let required = view.offset() < self.covered;
        if !view.transaction().is_queued() || (!required && !self.strict) {
            return Ok(());
        }
        crate::log::check_supported(view)?;
        let reader = self.queues.get_or_insert_with(topic, id, || EntryReader {
            dir: self.state.queue_dir(topic, id),
            hidden_before: self.state.topics().get(topic).map_or(0, |topic| topic.hidden_before()),
            next: at,
            entries: Vec::new(),
        });
        if view.offset() < reader.hidden_before {
            // Its entry may have been removed.
            return Ok(());
        }
        let found = reader.take(at)?;
        let expected = Entry::of(view, lookup.tag);
        // A code that is not the tag's hash depends on a broker's settings, so any value is accepted.
        let accepts_any_code = !expected.code_is_hash(topic) || (self.strict && !found.code_is_hash(topic));
        let code = if accepts_any_code { found.code } else { expected.code };
        if found == (Entry { code, ..expected }) || found == expected.gone() || found.is_void() {
            report.queue_entries += 1;
        } else if (required || found.is_present()) && report.has_room() && !self.is_superseded(view, found) {
            report.note(Err(self.describe(view, found)?))?;
        }
        Ok(())
    }

    /// Says why the entry for a record is not the right one.
    fn describe(&self, view: View<'_>, found: Entry) -> Result<Error> {
        let at = view.queue_offset();
        let dir = self.state.queue_dir(view.topic(), view.queue());
        let path = dir.file_of(at);
        let record = format!("the record at log offset {}", view.offset());
        let size = dir.file_size();
        let what = match self.state.disk().len(&path)? {
            None => format!("it is missing, and should list {record}"),
            Some(len) if len != size => format!("it has {len} bytes, and should have {size}"),
            Some(_) if found == Entry::default() => format!("entry {at} is empty, and should list {record}"),
            Some(_) => format!("entry {at} does not match {record}"),
        };
        Ok(Error::damaged(&path, what))
    }

    /// Whether the entry is that of a later record with the same queue offset, which a broker can write.
    fn is_superseded(&self, view: View<'_>, entry: Entry) -> bool {
        let address = |view: View<'_>| (view.topic().to_owned(), view.queue(), view.queue_offset());
        let mut cursor = Cursor::default();
        entry.offset > view.offset()
            && cursor
                .at(&self.state.log().segments, entry.offset)
                .is_ok_and(|later| address(later.view) == address(view))
    }

    /// In a closed store, nothing may follow a queue's last entry.
    pub fn check_ends(&self, report: &mut Verification) -> Result<()> {
        for (topic, id) in queue::addresses(self.state.disk())? {
            let Some(EntryReader { dir, hidden_before, next, .. }) = self.queues.get(&topic, id) else {
                continue;
            };
            let is_live =
                |entry: &Entry| entry.is_present() && !entry.is_gone() && !entry.has_expired(*hidden_before);
            if dir.read(*next, 1)?.first().is_some_and(is_live) {
                report.note(Err(Error::damaged(
                    &dir.file_of(*next),
                    format_args!("entry {next} has no record in the log"),
                )))?;
            }
        }
        Ok(())
    }
}
