//! Removing the queue and index files that list only what has expired. No checkpoint may be under way, and the saved catalog
//! must say what has expired. It may go on listing the files.

use std::sync::Arc;

use super::State;
use super::queue::{Queue, partition_point};
use crate::Result;
use crate::format::catalog::QueueFiles;
use crate::format::entry::Entry;
use crate::io::Io;

impl State {
    pub fn remove_expired_files(&self, io: &mut Io) -> Result<()> {
        let segments = &self.log.segments;
        let log_start = segments.start();
        self.tables().expire_jobs(log_start);
        self.thinning().clamp(log_start, u64::MAX);
        for queue in self.queues() {
            let stored = queue.contents().stored.clone();
            if stored.files.len() > 1 {
                let left = queue.dir.expire(io, stored, log_start.max(queue.shared.expired_before()))?;
                queue.contents().mark_stored(left);
            }
        }
        let files = self.lists().index_files.clone();
        let left = self.index.expire(io, files, segments)?;
        self.lists().index_files = left;
        Ok(())
    }

    /// The queues of deleted topics that have expired, and may still have a directory.
    pub fn deleted_queues(&self) -> Vec<Arc<Queue>> {
        let segments = &self.log.segments;
        // If such a topic were used again within the first segment, a broker would skip its messages. See `Entry::void`.
        let mut queues = if self.dispatched.get() > segments.size() { self.queues() } else { Vec::new() };
        queues.retain(|queue| {
            let exists = queue.exists();
            let contents = queue.contents();
            let QueueFiles { end, last_offset, .. } = contents.stored;
            let has_expired = last_offset < segments.start().max(queue.shared.expired_before());
            !exists && end > 0 && has_expired && contents.pending.is_empty() && !contents.is_removed
        });
        queues
    }

    /// A broker takes an entry for expired only if its segment is gone. This has it step over the others too. All entries must
    /// be in the files, and the expired files removed.
    pub fn void_expired_entries(&self, io: &mut Io) -> Result<()> {
        let segments = &self.log.segments;
        let void = Entry::void(segments.size());
        if self.dispatched.get() <= void.offset + u64::from(void.size) {
            return Ok(());
        }
        for queue in self.queues() {
            let stored = queue.contents().stored.clone();
            let expired_before = queue.shared.expired_before();
            if stored.files.is_empty() || (expired_before <= segments.start() && stored.start < stored.end) {
                continue;
            }
            let entry = |at: u64| queue.entries(at, 1).map(|entries| entries.first().copied());
            let end = queue.first_from(expired_before.max(segments.start()))?.min(stored.end);
            let first = queue.dir.first_stored(&stored);
            let is_done = |entry: Entry| entry.is_void() || (entry.offset < segments.start());
            let mut start = partition_point(first..end, |at| Ok(entry(at)?.is_some_and(is_done)))?;
            if end == stored.end && entry(end - 1)? == Some(Entry::FILLER) {
                start = start.min(end - 1);
            }
            let would_hide_live = entry(end)?.is_some_and(|live| live.offset < segments.size());
            if start < end && !would_hide_live {
                queue.dir.overwrite(io, start..end, void)?;
            }
        }
        Ok(())
    }
}
