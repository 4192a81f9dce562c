//! Deciding which of the oldest segments may go, and deleting them.
//!
//! Invariant: a segment never goes while it holds the last acknowledged record, an undecided transaction, a
//! message that waits for its time, or a broker's work in flight that has not been taken over.
//! Each deletion is durable before the next, so no crash leaves a gap.

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use super::consumed::consumed_before;
use crate::clock::Clock;
use crate::format::broker_topics::{TAKE_OVER_GROUP, WORK_TOPICS};
use crate::io::Io;
use crate::log::{self, Cursor};
use crate::mapped::{FIRST_STEP, FreeSpace, Recycler};
use crate::state::State;
use crate::sync::{Watermark, lock};
use crate::{ErrorKind, LogOffset, Options, Result};

/// Under a bound on its size, the log may grow this many segments beyond the start of the one at which retention was
/// last applied. One more is kept ready.
const SEGMENTS_AHEAD: u64 = 3;
/// A store time from another machine may be this far ahead, although neither clock is wrong.
const CLOCK_SKEW_MS: i64 = 10_000;

/// What a deletion did, or would do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trimmed {
    /// Segments deleted.
    pub segments: u64,
    /// The first offset that the log then holds.
    pub min_offset: LogOffset,
    /// The record that kept more from being deleted, if one did. It is an undecided transaction, or a message that
    /// waits in one of a RocketMQ broker's own queues and has not been taken over.
    pub held_by: Option<LogOffset>,
}

/// Lets the log's owner keep retention from deleting what it still needs.
#[derive(Debug)]
pub struct Hold {
    /// Retention would delete the log before this offset.
    pub expired: Watermark,
    /// The owner no longer needs the log before this offset.
    pub released: Watermark,
}

/// A store's retention options, applied to its log.
#[derive(Debug)]
pub struct Retention {
    state: Arc<State>,
    clock: Clock,
    max_age: Option<Duration>,
    max_bytes: Option<u64>,
    deletes_consumed: bool,
    segment_age: Option<Duration>,
    /// Set if segments are deleted to keep this much free.
    keeps_free: Option<FreeSpace>,
}

impl Retention {
    pub fn new(state: Arc<State>, options: &Options) -> Self {
        Self {
            state,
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

    /// How far the log may grow, once retention has been applied while it was acknowledged up to `end`.
    pub fn size_limit(&self, end: u64) -> u64 {
        let segments = &self.state.log().segments;
        self.max_bytes.map_or(u64::MAX, |_| segments.floor(end) + SEGMENTS_AHEAD * segments.size())
    }

    /// The offset before which the options let the log go, when it is acknowledged up to `end`.
    pub fn expired_before(&self, end: u64) -> Result<u64> {
        let segments = &self.state.log().segments;
        let start = segments.start();
        let size = segments.size();
        let mut before = start;
        if let Some(max_bytes) = self.max_bytes.filter(|&max_bytes| end.saturating_sub(start) > max_bytes) {
            let used: u64 = self.used_lens(end).sum();
            before = before.max(self.enough_to_free(used.saturating_sub(max_bytes), end));
        }
        if self.deletes_consumed && end > start + size {
            before = before.max(segments.floor(consumed_before(&self.state, end)?));
        }
        if let Some(free_space) = self.keeps_free {
            // There must be room for the next segment and the one after it. Those of a quiet store stay small.
            let expected_len = self.used_lens(end).fold(size.min(FIRST_STEP), u64::max);
            let short = free_space.shortfall(self.state.disk(), segments.dir(), 2 * expected_len)?;
            // Deleted segments that readers still hold will be freed without deleting more.
            let short = short.saturating_sub(segments.pinned_bytes());
            before = before.max(self.enough_to_free(short, end));
        }
        before = self.too_old_before(before, end);
        // The tables' rows are written again before their segments go. If they made up most of the log, that
        // would never end.
        let live_bytes = if before > start { self.state.tables().live_bytes() } else { 0 };
        if live_bytes > size / 2 {
            before = before.min(segments.floor(end.saturating_sub(2 * live_bytes + size))).max(start);
        }
        Ok(before)
    }

    /// The disk space of each segment up to `end`, oldest first. One that was rolled by age takes only what it holds.
    fn used_lens(&self, end: u64) -> impl Iterator<Item = u64> {
        let segments = &self.state.log().segments;
        let starts = (segments.start()..end).step_by(segments.size() as usize);
        starts.map(move |start| log::used_len(segments, start, end).min(end - start))
    }

    /// The end of the fewest segments whose deletion frees `bytes`, or else of all up to `end`.
    fn enough_to_free(&self, mut bytes: u64, end: u64) -> u64 {
        let segments = &self.state.log().segments;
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
        let Some(max_age) = self.max_age.filter(|_| self.clock.is_trusted()) else { return from };
        let size = self.state.log().segments.size();
        let now_ms = self.clock.now_ms();
        let cutoff = now_ms.saturating_sub(max_age.as_millis().try_into().unwrap_or(i64::MAX));
        let mut before = from;
        for next in (from.saturating_add(size)..end).step_by(size as usize) {
            // If a later segment has expired, one that cannot be dated has too.
            match self.newest_ms(next - size, now_ms, cutoff, end) {
                Ok(newest_ms) if newest_ms <= cutoff => before = next,
                Ok(newest_ms) if newest_ms <= now_ms => break,
                Ok(_) => {}
                Err(error) => tracing::debug!("retention cannot date a segment: {error}"),
            }
        }
        before
    }

    /// How much of the log before `wanted` may go, when it is acknowledged and dispatched up to `end`.
    pub fn plan(&self, wanted: u64, end: u64) -> Result<Trimmed> {
        let segments = &self.state.log().segments;
        let start = segments.start();
        let last_byte = end.saturating_sub(1);
        let wanted = segments.floor(wanted.min(last_byte)).max(start);
        let oldest_undecided = self.state.undecided_before(end).first().copied();
        let oldest_work = if wanted > start { self.oldest_brokers_work()? } else { None };
        let held_by = oldest_undecided.into_iter().chain(oldest_work).min().filter(|&oldest| oldest < wanted);
        let before = held_by.map_or(wanted, |oldest| segments.floor(oldest).max(start));
        Ok(Trimmed {
            segments: (before - start) / segments.size(),
            min_offset: LogOffset(before),
            held_by: held_by.map(LogOffset),
        })
    }

    /// Deletes the segments of a plan, or hands them to the recycler. The catalog must no longer need them.
    pub fn delete(&self, io: &mut Io, plan: &Trimmed, recycler: Option<&Recycler>) -> Result<()> {
        let log = self.state.log();
        while log.segments.start() < plan.min_offset.0 {
            log.ensure(plan.min_offset.0 < log.offsets.acknowledged().get(), "the last record stays")?;
            // One that was closed early has given its blocks back.
            let was_full =
                || log::early_blank(&log.segments, log.segments.start(), log.visible().get()).is_none();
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
            let folios =
                log.segments.get(log.segments.start()).and_then(|file| file.folios.as_ref()?.handed_on());
            log.segments.forget_first();
            if let Some((recycler, (freed, blank))) = recycler.zip(set_aside) {
                recycler.offer(io, freed, blank, folios)?;
            }
        }
        Ok(())
    }

    /// Renames the oldest segment for recycling. Returns its new path, and the position of its blank.
    fn set_aside_first(&self, io: &mut Io, recycler: &Recycler) -> Result<(PathBuf, u64)> {
        let segments = &self.state.log().segments;
        let start = segments.start();
        let blank = log::blank_offset(segments, start, start >= recycler.own_from())?;
        Ok((recycler.set_aside(io, &segments.path(start))?, blank - start))
    }

    /// A time after which nothing was appended to the full segment at `start`. It is exact unless it is before `cutoff`.
    fn newest_ms(&self, start: u64, now_ms: i64, cutoff: i64, end: u64) -> Result<i64> {
        let segments = &self.state.log().segments;
        // The next segment's first record is quick to read, and no record before it is newer.
        let mut next = Cursor::new(start + segments.size());
        if matches!(next.next_checked(segments, end), Ok(Some(first)) if first.store_ms() <= cutoff) {
            return Ok(cutoff);
        }
        let last_store_ms = log::last_store_ms(segments, start)?;
        if last_store_ms <= now_ms.saturating_add(CLOCK_SKEW_MS) {
            return Ok(last_store_ms);
        }
        // Store times never fall, so they stay in the future after a clock that was ahead has been set right.
        self.state.disk().modified_ms(&segments.path(start))
    }

    /// The log offset of the first message in a broker's own queues that has not been taken over.
    fn oldest_brokers_work(&self) -> Result<Option<u64>> {
        let state = &self.state;
        let mut offsets = Vec::new();
        for topic in WORK_TOPICS {
            let ids = state.topics().get(topic).map(|topic| lock(&topic.queues).clone());
            for queue in ids.into_iter().flatten().filter_map(|id| state.queue(topic, id)) {
                let taken = state.position(TAKE_OVER_GROUP, topic, queue.id)?.unwrap_or(0);
                let first = taken.max(queue.bounds(state.log().segments.start())?.start);
                offsets.extend(queue.entries(first, 1)?.first().map(|entry| entry.offset));
            }
        }
        Ok(offsets.into_iter().min())
    }
}
