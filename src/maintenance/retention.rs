//! Deciding which of the oldest segments may go, and deleting them.
//!
//! Invariant: a segment never goes while it holds the last acknowledged record, an undecided transaction or
//! a message that waits for its time.
//! Each deletion is durable before the next, so no crash leaves a gap.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::consumed::consumed_before;
use crate::clock::Clock;
use crate::derived::Derived;
use crate::io::Io;
use crate::log::{self, Cursor};
use crate::mapped::{FIRST_STEP, FreeSpace, Recycler};
use crate::{ErrorKind, LogOffset, Options, Result};

/// What a deletion did, or would do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trimmed {
    /// Segments deleted.
    pub segments: u64,
    /// The first offset that the log then holds.
    pub min_offset: LogOffset,
    /// The undecided transaction that kept more from being deleted, if one did.
    pub held_by: Option<LogOffset>,
}

/// A store's retention options, applied to its log.
#[derive(Debug)]
pub struct Retention {
    derived: Arc<Derived>,
    clock: Clock,
    max_age: Option<Duration>,
    max_bytes: Option<u64>,
    deletes_consumed: bool,
    segment_age: Option<Duration>,
    /// Set if segments are deleted to keep this much free.
    keeps_free: Option<FreeSpace>,
}

impl Retention {
    pub fn new(derived: Arc<Derived>, options: &Options) -> Self {
        Self {
            derived,
            clock: options.clock.clone(),
            max_age: options.retention_age,
            max_bytes: options.retention_bytes,
            deletes_consumed: options.retention_consumed,
            segment_age: options.segment_age,
            keeps_free: options.delete_when_full.then(|| FreeSpace::new(options)),
        }
    }

    /// How often retention must be applied although nothing is appended.
    pub fn period(&self) -> Option<Duration> {
        const SHORTEST: Duration = Duration::from_millis(100);
        const LONGEST: Duration = Duration::from_secs(10);
        let ages = self.max_age.into_iter().chain(self.segment_age);
        let by_age = ages.map(|age| (age / 4).clamp(SHORTEST, LONGEST));
        // Neither the free space nor a position that another process saves raises an event.
        let is_polled = self.keeps_free.is_some() || self.deletes_consumed;
        by_age.chain(is_polled.then_some(Duration::from_secs(1))).min()
    }

    /// The offset before which the options let the log go, when it is acknowledged up to `end`.
    pub fn expired_before(&self, end: u64) -> Result<u64> {
        let segments = &self.derived.log().segments;
        let start = segments.start();
        let size = segments.size();
        let mut before = start;
        if let Some(max_bytes) = self.max_bytes.filter(|&max_bytes| end.saturating_sub(start) > max_bytes) {
            let used: u64 = self.used_lens(end).sum();
            before = before.max(self.enough_to_free(used.saturating_sub(max_bytes), end));
        }
        if self.deletes_consumed && end > start + size {
            before = before.max(segments.floor(consumed_before(&self.derived, end)?));
        }
        if let Some(free_space) = self.keeps_free {
            // There must be room for the next segment and the one after it. Those of a quiet store stay small.
            let expected_len = self.used_lens(end).fold(size.min(FIRST_STEP), u64::max);
            let short = free_space.shortfall(self.derived.disk(), segments.dir(), 2 * expected_len)?;
            // Deleted segments that readers still hold will be freed without deleting more.
            let short = short.saturating_sub(segments.pinned_bytes());
            before = before.max(self.enough_to_free(short, end));
        }
        before = self.too_old_before(before, end);
        // The tables' entries are written again before their segments go. If they made up most of the log, that
        // would never end.
        let live_bytes = if before > start { self.derived.tables().live_bytes() } else { 0 };
        if live_bytes > size / 2 {
            before = before.min(segments.floor(end.saturating_sub(2 * live_bytes + size))).max(start);
        }
        Ok(before)
    }

    /// The disk space of each segment up to `end`, oldest first. One that was rolled by age takes only what it holds.
    fn used_lens(&self, end: u64) -> impl Iterator<Item = u64> {
        let segments = &self.derived.log().segments;
        let starts = (segments.start()..end).step_by(segments.size() as usize);
        starts.map(move |start| log::used_len(segments, start).min(end - start))
    }

    /// The end of the fewest segments whose deletion frees `bytes`, or else of all up to `end`.
    fn enough_to_free(&self, mut bytes: u64, end: u64) -> u64 {
        let segments = &self.derived.log().segments;
        let mut before = segments.start();
        for len in self.used_lens(end) {
            if bytes == 0 {
                break;
            }
            bytes = bytes.saturating_sub(len);
            before += segments.size();
        }
        before
    }

    /// The end of the segments from `from` on whose records are all too old.
    fn too_old_before(&self, from: u64, end: u64) -> u64 {
        let Some(max_age) = self.max_age else { return from };
        let size = self.derived.log().segments.size();
        let cutoff = self.clock.now_ms().saturating_sub(max_age.as_millis().try_into().unwrap_or(i64::MAX));
        let mut before = from;
        for next in (from.saturating_add(size)..end).step_by(size as usize) {
            match self.is_older(next - size, cutoff, end) {
                Ok(true) => before = next,
                Ok(false) => break,
                // If a later segment has expired, this one has too.
                Err(error) => tracing::debug!("retention cannot date a segment: {error}"),
            }
        }
        before
    }

    /// How much of the log before `wanted` may go, when it is acknowledged and dispatched up to `end`.
    pub fn plan(&self, wanted: u64, end: u64) -> Trimmed {
        let segments = &self.derived.log().segments;
        let start = segments.start();
        let last_byte = end.saturating_sub(1);
        let wanted = segments.floor(wanted.min(last_byte)).max(start);
        let oldest_undecided = self.derived.undecided_before(end).first().copied();
        let held_by = oldest_undecided.filter(|&prepared| prepared < wanted);
        let before = held_by.map_or(wanted, |prepared| segments.floor(prepared));
        Trimmed {
            segments: (before - start) / segments.size(),
            min_offset: LogOffset(before),
            held_by: held_by.map(LogOffset),
        }
    }

    /// Deletes the segments of a plan, or hands them to the recycler. The catalog must no longer need them.
    pub fn delete(&self, io: &mut Io, plan: &Trimmed, recycler: Option<&Recycler>) -> Result<()> {
        let log = self.derived.log();
        while log.segments.start() < plan.min_offset.0 {
            debug_assert!(plan.min_offset.0 < log.offsets.acknowledged().get(), "the last record stays");
            // A quiet store would have to overwrite a whole recycled segment each time that it rolls by age.
            let was_full = || log::early_blank(&log.segments, log.segments.start()).is_none();
            let recycler = recycler.filter(|recycler| recycler.has_room() && was_full());
            let set_aside = match recycler.map(|recycler| self.set_aside_first(io, recycler)).transpose() {
                Err(error) if error.kind() != ErrorKind::Failed => {
                    tracing::debug!("a segment is not recycled: {error}");
                    None
                }
                set_aside => set_aside?,
            };
            if set_aside.is_none() {
                io.disk().remove(&log.segments.path(log.segments.start()))?;
            }
            io.sync_dir(log.segments.dir())?;
            log.segments.forget_first();
            if let Some((recycler, (freed, blank))) = recycler.zip(set_aside) {
                recycler.offer(io, freed, blank)?;
            }
        }
        Ok(())
    }

    /// Renames the oldest segment for recycling. Returns its new path, and the position of its blank.
    fn set_aside_first(&self, io: &mut Io, recycler: &Recycler) -> Result<(PathBuf, u64)> {
        let segments = &self.derived.log().segments;
        let start = segments.start();
        let blank = log::blank_offset(segments, start, start >= recycler.own_from())?;
        Ok((recycler.set_aside(io, &segments.path(start))?, blank - start))
    }

    /// Whether no record in the full segment at `start` is newer than `cutoff`.
    fn is_older(&self, start: u64, cutoff: i64, end: u64) -> Result<bool> {
        let segments = &self.derived.log().segments;
        // The next segment's first record is quick to read, and no record before it is newer.
        let mut next = Cursor::new(start + segments.size());
        if matches!(next.next_checked(segments, end), Ok(Some(first)) if first.store_ms() <= cutoff) {
            return Ok(true);
        }
        Ok(log::last_store_ms(segments, start)? <= cutoff)
    }
}
