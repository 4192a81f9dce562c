//! Letting go of what writing needed, behind the durable offset: memory, cached pages, descriptors and locks.

use std::collections::VecDeque;

use super::{Layout, Segments};
use crate::Options;
use crate::io::{Claim, Disk, WriteLock};

/// How far the durable offset moves between two updates of where readahead is allowed.
pub const READAHEAD_STEP: u64 = 64 << 20;
/// Memory and cached pages are given back in pieces of this size, which is that of the largest folio.
const RELEASE_STEP: u64 = 2 << 20;
/// On the direct write path, this much of the log stays in memory for dispatch and for readers at the tail,
const KEPT_IN_MEMORY: u64 = 32 << 20;
/// and never more than this many segments, since each keeps its descriptors.
const SEGMENTS_IN_MEMORY: u64 = 4;

#[derive(Debug)]
pub struct Retirer {
    /// How much of the durable log keeps its memory or its pages. `None` leaves that to the kernel.
    kept: Option<u64>,
    in_memory: bool,
    /// The log before this offset has given them back.
    released: u64,
    /// The segments before this offset have been retired.
    retired: u64,
    /// The durable offset at the last update of readahead.
    readahead: u64,
    /// The locks on the segments that are still written, each with the segment's end.
    locks: VecDeque<(u64, Vec<WriteLock>, Claim)>,
}

impl Retirer {
    /// For a log that is durable up to `end`.
    pub fn new(segments: &Segments, layout: Layout, options: &Options, end: u64) -> Self {
        let in_memory = layout.is_direct();
        let kept = match options.cache_size {
            size if in_memory => {
                Some(size.unwrap_or(KEPT_IN_MEMORY).min(SEGMENTS_IN_MEMORY * segments.size()))
            }
            size => size,
        };
        let start = segments.floor(end);
        Self { kept, in_memory, released: start, retired: start, readahead: end, locks: VecDeque::new() }
    }

    /// Keeps the locks on a segment until that is durable. A copy of the store made of hard links shares the file.
    pub fn keep_locks(&mut self, segment_end: u64, claim: Claim, write_locks: Vec<WriteLock>) {
        self.locks.push_back((segment_end, write_locks, claim));
    }

    /// Forgets the segments that reach beyond the log's new end.
    pub fn restart_at(&mut self, segments: &Segments, end: u64) {
        let within_log = |offset: u64| offset.min(segments.floor(end)).max(segments.start());
        self.released = within_log(self.released);
        self.retired = within_log(self.retired);
        self.readahead = end;
        self.locks.retain(|(segment_end, ..)| *segment_end <= end);
    }

    /// Lets go of all that `durable` allows. Returns the durable offset at which there is more to do.
    pub fn step(&mut self, disk: &Disk, segments: &Segments, durable: u64) -> u64 {
        let release_at = self.release(disk, segments, durable);
        // Releasing memory maps the file, which takes its descriptor.
        let finished = if self.in_memory { self.released } else { durable };
        while self.retired + segments.size() <= finished {
            if let Some(file) = segments.get(self.retired) {
                file.retire();
            }
            self.retired += segments.size();
        }
        self.locks.retain(|(end, ..)| *end > durable);
        if durable >= self.readahead + READAHEAD_STEP {
            segments.allow_readahead(durable, durable);
            self.readahead = durable;
        }
        let next_segment = segments.floor(durable) + segments.size();
        next_segment.min(release_at).min(self.readahead + READAHEAD_STEP)
    }

    fn release(&mut self, disk: &Disk, segments: &Segments, durable: u64) -> u64 {
        let Some(kept) = self.kept else { return u64::MAX };
        loop {
            let end = (self.released + RELEASE_STEP).min(segments.floor(self.released) + segments.size());
            let due_at = end.saturating_add(kept);
            if durable < due_at {
                return due_at;
            }
            if let Some(file) = segments.get(self.released)
                && let Err(error) = file.release(disk, self.released..end)
            {
                tracing::debug!("a part of the log stays in memory: {error}");
            }
            self.released = end;
        }
    }
}
