//! Consume queues: from a queue offset to a record in the log.
//!
//! A queue's newest entries are in memory, and a checkpoint moves them to its files. No queue keeps a
//! descriptor or a mapping, so the number of queues meets no limit of the host's.

mod discover;
mod files;
mod marks;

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
/// A longer gap is filled in several steps, so that a checkpoint can free the memory in between.
const MAX_FILL: u64 = 64 << 10;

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
    /// Likewise, in a topic that has an age of its own.
    pub first_young: Option<FirstYoung>,
    /// Whether its directory is known to be gone.
    pub is_removed: bool,
}

/// The first message that was stored after `cutoff_ms`, or the queue's end.
#[derive(Clone, Copy, Debug)]
pub struct FirstYoung {
    pub cutoff_ms: i64,
    pub queue_offset: u64,
    pub store_ms: Option<i64>,
}

/// What a queue has done to make room for a record at its queue offset.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Alignment {
    Ready,
    /// It has added so many entries for messages that are gone. They may not be enough.
    Filled(usize),
    /// The record has expired, and the queue starts after it.
    Expired,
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

    /// The log offset in the last entry.
    pub fn last_offset(&self) -> u64 {
        self.pending.last().map_or(self.stored.last_offset, |last| last.offset)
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
        let contents = Mutex::new(Contents {
            stored,
            pending: Vec::new(),
            first_live: None,
            first_young: None,
            is_removed: false,
        });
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

    /// Adds the next entry. Returns the log offset of the pending one before.
    #[inline(always)]
    pub fn push(&self, entry: Entry) -> Option<u64> {
        let mut contents = self.contents();
        let previous = contents.pending.last().map(|last| last.offset);
        contents.pending.push(entry);
        previous
    }

    /// Readies the queue for a record that has been parsed. Its queue offset need not be the next, since thinning, a repair
    /// and a broker leave jumps.
    pub fn align(&self, queue_offset: u64, entry: Entry) -> Alignment {
        let contents = &mut *self.contents();
        let start = contents.stored.start;
        let end = contents.end();
        if queue_offset == end {
            return Alignment::Ready;
        }
        let has_entries = start != end;
        let last_offset = contents.last_offset();
        if !has_entries
            && queue_offset < end
            && entry.offset <= last_offset
            && last_offset < self.shared.expired_before()
        {
            return Alignment::Expired;
        }
        // If a broker's own file lists the record next, it is the record's queue offset that is wrong. No checksum
        // covers that field in a broker's record.
        let is_listed_at = |at: u64| {
            let is_it = |listed: &Entry| listed.offset == { entry.offset } && !listed.is_gone();
            self.dir.read(at, 1).is_ok_and(|listed| listed.first().is_some_and(is_it))
        };
        if has_entries && is_listed_at(end) && !is_listed_at(queue_offset) {
            return Alignment::Ready;
        }
        let could_be_gone = entry.offset.saturating_sub(last_offset) / FIXED_LEN as u64;
        let is_gap = has_entries && queue_offset > end && queue_offset - end <= could_be_gone;
        if is_gap && last_offset >= self.shared.hidden_before() {
            // A broker does not know the mark, and delivers this record for each entry of a short gap.
            let offset = if queue_offset - end > MAX_FILL { last_offset } else { entry.offset };
            let count = (queue_offset - end).min(MAX_FILL) as usize;
            contents.pending.extend(std::iter::repeat_n(Entry { offset, ..entry }.gone(), count));
            return Alignment::Filled(count);
        }
        if has_entries && !is_gap {
            tracing::warn!("queue {}/{} goes from offset {} to {queue_offset}", self.topic, self.id, end - 1);
        }
        if queue_offset > start && queue_offset < end {
            // The later record wins, as in RocketMQ.
            contents.pending.truncate(queue_offset.saturating_sub(contents.stored.end) as usize);
            self.dir.truncate(&mut contents.stored, queue_offset);
        } else {
            contents.pending.clear();
            contents.stored = QueueFiles { start: queue_offset, end: queue_offset, ..QueueFiles::default() };
        }
        contents.first_live = None;
        contents.first_young = None;
        Alignment::Ready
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
        contents.end() > 0 && contents.last_offset() >= self.shared.deleted_before()
    }

    /// The first queue offset whose record lies at or after a log offset, or else the queue's end.
    pub fn first_from(&self, offset: u64) -> Result<u64> {
        let contents = self.contents();
        let end = contents.end();
        if contents.last_offset() < offset {
            return Ok(end);
        }
        let low = contents.stored.start.max(self.dir.first_live_file(&contents.stored, offset));
        drop(contents);
        partition_point(low..end, |at| {
            Ok(self.entries(at, 1)?.first().is_some_and(|entry| entry.has_expired(offset)))
        })
    }

    /// The queue offsets whose records are in a log that starts at `log_start`, and are not hidden. Some of them may be
    /// too old for their topic all the same.
    pub fn bounds(&self, log_start: u64) -> Result<Range<u64>> {
        let is_deleted = self.shared.hidden_before() > log_start;
        let log_start = log_start.max(self.shared.hidden_before());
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
        drop(contents);
        let queue_offset = self.first_from(log_start)?.min(end);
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
