//! Consume queues: from a queue offset to a record in the log.
//!
//! A queue's newest entries are in memory, and a checkpoint moves them to its files. No queue keeps a
//! descriptor or a mapping, so the number of queues meets no limit of the host's.

mod discover;
mod files;

use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard};

pub use discover::{addresses, expired_end, infer_file_size};
pub use files::{QueueDir, Unsynced};

use super::topics::Topic;
use crate::Result;
use crate::format::catalog::QueueFiles;
use crate::format::entry::Entry;
use crate::format::record::FIXED_LEN;
use crate::sync::{Watermark, lock};

pub const DIR: &str = "consumequeue";

/// One queue of one topic.
#[derive(Debug)]
pub struct Queue {
    pub topic: String,
    pub id: u32,
    /// What it shares with the topic's other queues.
    pub shared: Arc<Topic>,
    pub dir: QueueDir,
    /// The log offset up to which dispatch had got when it last added to this queue. Readers wait on it.
    pub notifications: Watermark,
    contents: Mutex<Contents>,
}

/// A queue's entries: those in its files, and then those in memory.
#[derive(Debug)]
pub struct Contents {
    /// What the files hold.
    pub stored: QueueFiles,
    /// The entries from `stored.end` on.
    pub pending: Vec<Entry>,
    /// The last result of [`Queue::bounds`], which takes reads to find.
    first_live: Option<FirstLive>,
}

/// The first entry whose record has not expired, for as long as the log starts at `log_start`.
#[derive(Clone, Copy, Debug)]
struct FirstLive {
    queue_offset: u64,
    log_start: u64,
}

impl Contents {
    /// The queue offset that the next message gets.
    pub fn end(&self) -> u64 {
        self.stored.end + self.pending.len() as u64
    }

    /// How many pending entries are for records before a log offset.
    pub fn pending_before(&self, offset: u64) -> usize {
        self.pending.partition_point(|entry| entry.offset < offset)
    }

    /// Notes that the files now hold these entries, which need no longer be in memory.
    pub fn mark_stored(&mut self, stored: QueueFiles) {
        if (self.stored.end..=self.end()).contains(&stored.end) {
            self.shrink_if_idle();
            self.pending.drain(..(stored.end - self.stored.end) as usize);
            self.stored = stored;
        }
    }

    /// Gives back memory that is little used. A busy queue keeps its buffer, since growing a new one after each
    /// checkpoint would fragment the heap.
    pub fn shrink_if_idle(&mut self) {
        self.pending.shrink_to(self.pending.len() * 4);
    }
}

impl Queue {
    pub fn new(topic: &str, id: u32, shared: Arc<Topic>, dir: QueueDir, stored: QueueFiles) -> Self {
        let contents = Mutex::new(Contents { stored, pending: Vec::new(), first_live: None });
        Self { topic: topic.to_owned(), id, shared, dir, notifications: Watermark::new(0), contents }
    }

    pub fn contents(&self) -> MutexGuard<'_, Contents> {
        lock(&self.contents)
    }

    /// Wakes the readers of this queue and of its topic, now that dispatch has got to this log offset.
    pub fn notify(&self, dispatched: u64) {
        self.notifications.advance(dispatched);
        self.shared.notifications.advance(dispatched);
    }

    /// Adds the entry for the record that has this queue offset. Returns the log offset of the pending one before.
    #[inline(always)]
    pub fn push(&self, queue_offset: u64, entry: Entry) -> Option<u64> {
        let mut contents = self.contents();
        let previous = contents.pending.last().map(|last| last.offset);
        if queue_offset != contents.end() {
            self.realign(&mut contents, queue_offset, entry);
        }
        contents.pending.push(entry);
        previous
    }

    /// Handles a record whose queue offset is not the queue's next. We write no such jump, but a broker or a repair
    /// can leave one.
    #[cold]
    fn realign(&self, contents: &mut Contents, queue_offset: u64, entry: Entry) {
        let start = contents.stored.start;
        let end = contents.end();
        let has_entries = start != end;
        let last_offset = contents.pending.last().map_or(contents.stored.last_offset, |last| last.offset);
        // If a broker's own file lists the record next, it is the record's queue offset that is wrong. No checksum
        // covers that field in a broker's record.
        let listed_next = self
            .dir
            .read(end, 1)
            .is_ok_and(|next| next.first().is_some_and(|next| next.offset == { entry.offset }));
        let listed_later = || self.dir.read(queue_offset, 1).is_ok_and(|later| later.first() == Some(&entry));
        if has_entries && listed_next && !listed_later() {
            return;
        }
        if has_entries {
            tracing::warn!("queue {}/{} goes from offset {} to {queue_offset}", self.topic, self.id, end - 1);
        }
        let could_be_lost = entry.offset.saturating_sub(last_offset) / FIXED_LEN as u64;
        if has_entries && queue_offset > end && queue_offset - end <= could_be_lost {
            // The gap is filled with copies of this entry. Our readers deliver its message once, and a broker
            // delivers it for each copy.
            contents.pending.resize((queue_offset - contents.stored.end) as usize, entry);
        } else if queue_offset > start && queue_offset < end {
            // The later record wins, as in RocketMQ.
            contents.pending.truncate(queue_offset.saturating_sub(contents.stored.end) as usize);
            self.dir.truncate(&mut contents.stored, queue_offset);
        } else {
            contents.pending.clear();
            contents.stored = QueueFiles { start: queue_offset, end: queue_offset, ..QueueFiles::default() };
        }
        contents.first_live = None;
    }

    /// Up to `max` entries from `from` on. One that its file has lost comes back as zeros.
    pub fn entries(&self, from: u64, max: u64) -> Result<Vec<Entry>> {
        let contents = self.contents();
        let stored_end = contents.stored.end;
        if let Some(skip) = from.checked_sub(stored_end) {
            let rest = contents.pending.get(skip as usize..).unwrap_or_default();
            return Ok(rest[..rest.len().min(max as usize)].to_vec());
        }
        drop(contents);
        self.dir.read(from, max.min(stored_end - from))
    }

    /// Whether the queue has had a message, and that was not before its topic was deleted.
    pub fn exists(&self) -> bool {
        let contents = self.contents();
        let last_offset = contents.pending.last().map_or(contents.stored.last_offset, |last| last.offset);
        contents.end() > 0 && last_offset >= self.shared.deleted_before()
    }

    /// The queue offsets whose records are in a log that starts at `log_start`, and have not been deleted.
    pub fn bounds(&self, log_start: u64) -> Result<Range<u64>> {
        let is_deleted = self.shared.deleted_before() > log_start;
        let log_start = log_start.max(self.shared.deleted_before());
        let contents = self.contents();
        let start = contents.stored.start;
        let end = contents.end();
        if log_start == 0 {
            return Ok(start..end);
        }
        if let Some(known) = contents.first_live
            && known.log_start == log_start
        {
            return Ok(known.queue_offset..end);
        }
        let low = start.max(self.dir.first_live_file(&contents.stored, log_start));
        drop(contents);
        let queue_offset = partition_point(low..end, |at| {
            Ok(self.entries(at, 1)?.first().is_some_and(|entry| entry.has_expired(log_start)))
        })?;
        // A deletion can be ahead of dispatch, which may then add more entries that it covers. And another log may have
        // taken this one's place meanwhile.
        let mut contents = self.contents();
        if (queue_offset < end || !is_deleted) && contents.stored.start == start {
            contents.first_live = Some(FirstLive { queue_offset, log_start });
        }
        Ok(queue_offset..end)
    }
}

/// A binary search for the first number in `range` for which `before` is false. `before` must be true for all
/// lower numbers, and false for all higher ones.
pub fn partition_point(range: Range<u64>, mut before: impl FnMut(u64) -> Result<bool>) -> Result<u64> {
    let Range { mut start, mut end } = range;
    while start < end {
        let middle = start + (end - start) / 2;
        if before(middle)? { start = middle + 1 } else { end = middle }
    }
    Ok(start)
}
