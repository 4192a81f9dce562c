//! Applying a store's retention options to its log, and deciding which of the oldest segments may go whole.
//!
//! Invariant: a segment never goes while it holds the last acknowledged record, an undecided transaction, a
//! message that waits for its time, or a broker's work in flight that has not been taken over.

use std::sync::Arc;
use std::time::Duration;

use super::backlog::Backlog;
use super::sizes::SizeBounds;
use super::verdict::Verdict;
use crate::clock::Clock;
use crate::format::broker_topics::{TAKE_OVER_GROUP, WORK_TOPICS};
use crate::log::{self, Cursor};
use crate::state::State;
use crate::{LogOffset, Options, Result};

/// A store time from another machine may be this far ahead, although neither clock is wrong.
const CLOCK_SKEW_MS: i64 = 10_000;

/// What retention did, or would do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trimmed {
    /// Segments deleted.
    pub segments: u64,
    /// The first offset that the log then holds.
    pub min_offset: LogOffset,
    /// The record that kept more from being deleted, if one did. It is an undecided transaction, around which the log is
    /// thinned, or a message that waits in one of a RocketMQ broker's own queues and has not been taken over.
    pub held_by: Option<LogOffset>,
    /// Segments thinned. A plan does not foresee those.
    pub thinned: u64,
    /// The topics from which a bound on the log's size took messages that their own settings would keep, and how many.
    pub taken: Vec<(String, u64)>,
}

impl Trimmed {
    /// Adds what was done next.
    pub(crate) fn then(mut self, later: Self) -> Self {
        self.taken.extend(later.taken);
        Self {
            segments: self.segments + later.segments,
            thinned: self.thinned + later.thinned,
            taken: self.taken,
            ..later
        }
    }
}

/// A store's retention options, applied to its log.
#[derive(Debug)]
pub struct Retention {
    state: Arc<State>,
    clock: Clock,
    max_age: Option<Duration>,
    /// The segments before this offset are known to be older than that.
    aged_before: u64,
    deletes_consumed: bool,
    segment_age: Option<Duration>,
    pub(super) bounds: SizeBounds,
    pub(super) follows_topics: bool,
}

impl Retention {
    pub fn new(state: Arc<State>, options: &Options) -> Self {
        Self {
            state,
            clock: options.clock.clone(),
            max_age: options.retention_age,
            aged_before: 0,
            deletes_consumed: options.retention_consumed,
            segment_age: options.segment_age,
            bounds: SizeBounds::new(options),
            follows_topics: options.follows_topics,
        }
    }

    /// How often retention must be applied although nothing is appended.
    pub(super) fn period(&self) -> Option<Duration> {
        const SHORTEST: Duration = Duration::from_millis(100);
        const LONGEST: Duration = Duration::from_secs(10);
        let of_topics =
            self.state.tables().topics.settings().filter_map(|(_, topic)| topic.retention_age).min();
        let ages = self.max_age.into_iter().chain(self.segment_age).chain(of_topics);
        let by_age = ages.map(|age| (age / 4).clamp(SHORTEST, LONGEST));
        // Neither the free space nor a position that another process saves raises an event.
        let is_polled = self.bounds.watches_free_space() || self.deletes_consumed;
        by_age.chain(is_polled.then_some(Duration::from_secs(1))).min()
    }

    /// What may go of a log that is acknowledged and dispatched up to `end`, if all before `forced` must.
    pub(super) fn judge(&mut self, forced: u64, end: u64) -> Result<Verdict> {
        let state = &*self.state;
        let segments = &state.log().segments;
        let start = segments.start();
        let size = segments.size();
        if !self.follows_topics && self.max_age.is_none() && !self.deletes_consumed && forced == 0 {
            return Ok(Verdict::default());
        }
        let forced = forced.max(state.thinning().forced_before).min(segments.floor(end.saturating_sub(1)));
        self.aged_before = self.too_old_before(self.aged_before.max(start), end);
        let mut verdict =
            Verdict::uniform(self.aged_before, forced).by_topic(state, self.deletes_consumed, end)?;
        // The tables' rows are written again before their segments go. If they made up most of the log, that
        // would never end.
        let live_bytes = if verdict.deletable >= start + size { state.tables().live_bytes() } else { 0 };
        if live_bytes > size / 2 {
            verdict.deletable = verdict.deletable.min(end.saturating_sub(2 * live_bytes + size));
        }
        Ok(verdict)
    }

    /// What a round of retention would delete.
    pub fn foresee(mut self, end: u64) -> Result<Trimmed> {
        let verdict = self.judge(0, end)?;
        let kept_from = self.plan(verdict.deletable, end)?.min_offset.0;
        let forced = self.bounds.forced_before(&self.state, &Backlog::new(), kept_from, end)?;
        let verdict = self.judge(forced, end)?;
        Ok(Trimmed { taken: verdict.taken, ..self.plan(verdict.deletable, end)? })
    }

    /// The end of the segments from `from` on whose records are all too old.
    fn too_old_before(&self, from: u64, end: u64) -> u64 {
        let Some(max_age) = self.max_age.filter(|_| self.clock.is_trusted()) else { return from };
        let size = self.state.log().segments.size();
        let now_ms = self.clock.now_ms();
        let cutoff = now_ms.saturating_sub(max_age.as_millis().try_into().unwrap_or(i64::MAX));
        let mut before = from;
        for next in (from.saturating_add(size)..end).step_by(size as usize) {
            if self.state.log().segments.lacks(next - size..next) {
                before = if before == next - size { next } else { before };
                continue;
            }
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
    pub(super) fn plan(&self, wanted: u64, end: u64) -> Result<Trimmed> {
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
            thinned: 0,
            taken: Vec::new(),
        })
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
    pub(super) fn oldest_brokers_work(&self) -> Result<Option<u64>> {
        let state = &self.state;
        let mut offsets = Vec::new();
        for topic in WORK_TOPICS {
            for queue in state.topics().get(topic).iter().flat_map(|shared| state.queues_of(topic, shared)) {
                let taken = state.position(TAKE_OVER_GROUP, topic, queue.id)?.unwrap_or(0);
                let first = taken.max(queue.bounds(state.log().segments.start())?.start);
                offsets.extend(queue.entries(first, 1)?.first().map(|entry| entry.offset));
            }
        }
        Ok(offsets.into_iter().min())
    }
}
