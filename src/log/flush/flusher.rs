//! Syncing the log: RocketMQ's GroupCommitService and FlushRealTimeService in one.
//!
//! `turns.rs` says who starts a sync, and `pipeline.rs` runs it. This file joins them, and says when one is due.
//!
//! Invariant: the durable offset moves only to an end that was written before its sync began, and only after that
//! sync and all before it have succeeded. The first failure stops all writing, and no sync is tried again.

use std::ops::Range;
use std::sync::{Arc, Mutex};
use std::task::{Poll, Waker};
use std::time::Instant;

use super::commit_delay::Synced;
use super::metrics::SyncCounts;
use super::pipeline::Pipeline;
use super::turns::{Policy, Turns};
use crate::io::Io;
use crate::log::write::SegmentWriter;
use crate::log::{Log, Offsets};
use crate::sync::{Stoppable, Waited, Watch, deadline_after, lock, wait_any};
use crate::{Flush, Options, Result};

/// Producers sync for themselves after this many syncs in a row for which only they waited.
const STREAK: u32 = 8;
/// An owner waits for each sync. Below this many bytes, its syncs are made as a producer's are, which saves two hand-offs.
const SMALL_SPAN: u64 = 64 << 10;
/// Under `Interval`, this much is synced without waiting for the timer, so that the disk is kept busy.
const EAGER_BYTES: u64 = 32 << 20;

/// Makes the log durable, on its own thread or on that of a blocked producer.
#[derive(Debug)]
pub struct Flusher {
    log: Log,
    writer: Arc<dyn SegmentWriter>,
    options: Options,
    turns: Turns,
    /// For the producer whose turn it is. The flusher's thread has its own.
    producers_pipeline: Mutex<Pipeline>,
    counts: Mutex<SyncCounts>,
}

impl Flusher {
    pub fn new(log: Log, writer: Arc<dyn SegmentWriter>, options: &Options, producers_io: Io) -> Self {
        let gathers_appends = options.flush == Flush::GroupCommit && !log.offsets.has_owner();
        let spacing = gathers_appends.then_some(options.min_sync_interval);
        let mut policy = Policy { streak: STREAK, large_bytes: options.overlap_bytes, spacing };
        if gathers_appends {
            policy.large_bytes = policy.large_bytes.min(options.unsynced_limit().div_ceil(2));
        }
        Self {
            turns: Turns::new(Arc::clone(&log.offsets), policy),
            producers_pipeline: Mutex::new(Pipeline::new(producers_io, log.clone(), Arc::clone(&writer))),
            log,
            writer,
            options: options.clone(),
            counts: Mutex::default(),
        }
    }

    pub fn offsets(&self) -> &Offsets {
        &self.log.offsets
    }

    pub fn counts(&self) -> SyncCounts {
        lock(&self.counts).clone()
    }

    /// Blocks until the log is acknowledged up to `end`, or has stopped. The caller may make the sync itself.
    pub fn wait_for(&self, end: u64) -> Waited {
        self.turns.wait(end, |span| self.sync_blocking(span, true))
    }

    /// For a caller who will not block in [`wait_for`](Self::wait_for), so that the flusher's thread must sync.
    pub fn wake(&self) {
        self.turns.call_flusher();
    }

    /// Waits for a producer's sync, if one is under way. Once the log has stopped, no other starts.
    pub fn await_producers(&self) {
        drop(lock(&self.producers_pipeline));
    }

    /// Makes `end` the log's end. All must be durable, and no append may go in meanwhile.
    pub fn restart_at(&self, end: u64) {
        self.writer.restart_at(end);
        self.turns.restart_at(end);
    }

    /// The flusher's thread.
    pub fn run(&self, mut io: Io) -> Result<()> {
        let waker = io.waker()?;
        let mut pipeline = Pipeline::new(io, self.log.clone(), Arc::clone(&self.writer));
        while self.wait_until_due() {
            let can_overlap = pipeline.can_overlap() && self.syncs_at_once();
            let Some(span) = self.turns.start(|unsynced| self.choose_end(unsynced, can_overlap)) else {
                continue;
            };
            if self.offsets().has_owner() && span.end - span.start < SMALL_SPAN {
                self.sync_blocking(span, false);
            } else if let Err(cause) = self.sync_while_busy(&mut pipeline, span, &waker) {
                // The waiters need not wait for the other requests.
                let failure = self.offsets().fail(cause);
                pipeline.abandon();
                return Err(failure);
            }
        }
        Ok(())
    }

    fn sync_blocking(&self, span: Range<u64>, by_producer: bool) {
        let mut pipeline = lock(&self.producers_pipeline);
        let synced = pipeline.run(span);
        if synced.is_err() {
            pipeline.abandon();
        }
        // Whoever is woken next may need the pipeline at once, to sync or to close.
        drop(pipeline);
        match synced {
            Ok(synced) => self.finish(synced, by_producer),
            Err(cause) => _ = self.offsets().fail(cause),
        }
    }

    /// Syncs a span, and starts more for as long as enough is appended while one is under way.
    fn sync_while_busy(&self, pipeline: &mut Pipeline, first: Range<u64>, waker: &Waker) -> Result<()> {
        let written = self.offsets().written();
        let least = self.options.overlap_bytes;
        // Two spans overlap best if each has about half of what the producers keep in flight.
        let mut half = least;
        pipeline.start(first)?;
        while let Some(started) = pipeline.end() {
            let mut enough = Watch::new(started + half);
            let may_start = pipeline.has_room() && self.syncs_at_once();
            if may_start && written.poll(&mut enough, waker) == Poll::Ready(true) {
                written.cancel(&mut enough);
                if let Some(span) = self.turns.start_another(|unsynced| self.choose_end(unsynced, true)) {
                    pipeline.start(span)?;
                }
                continue;
            }
            let polled = pipeline.poll();
            written.cancel(&mut enough);
            if let Some(synced) = polled? {
                let in_flight = written.get() - (synced.end - synced.bytes);
                half = (in_flight * 7 / 16).clamp(least, 8 * least);
                self.finish(synced, false);
            }
        }
        Ok(())
    }

    /// A large span ends where the next can start while it is under way.
    fn choose_end(&self, unsynced: Range<u64>, can_overlap: bool) -> u64 {
        let is_large = can_overlap && unsynced.end - unsynced.start >= self.options.overlap_bytes;
        let end = self.offsets().overlap_end();
        if is_large && unsynced.start < end { end.min(unsynced.end) } else { unsynced.end }
    }

    fn finish(&self, synced: Synced, by_producer: bool) {
        lock(&self.counts).record(synced, by_producer);
        self.turns.finish(synced);
    }

    /// Blocks until a sync is due. Returns false if the store stops first.
    fn wait_until_due(&self) -> bool {
        let (offsets, options) = (self.offsets(), &self.options);
        self.turns.stand_back();
        let next_restart = (offsets.restarts(), offsets.restarts().get() + 1);
        let durable = offsets.durable().get();
        wait_any([(offsets.written(), durable + 1), next_restart], None);

        let has_timer = options.flush == Flush::Interval;
        // Starting at half the bound lets appends go on during the sync.
        let enough = options.unsynced_limit().div_ceil(2).min(if has_timer { EAGER_BYTES } else { u64::MAX });
        let reasons =
            [(offsets.written(), durable + enough), (offsets.requested(), durable + 1), next_restart];
        let dirty_since = Instant::now();
        let mut is_due = self.syncs_at_once();
        while !is_due {
            is_due = wait_any(reasons, deadline_after(options.flush_interval).filter(|_| has_timer))
                != Waited::TimedOut
                || offsets.written().get() - durable >= options.flush_min_bytes
                || dirty_since.elapsed() >= options.flush_thorough_interval;
        }
        !offsets.is_stopped()
    }

    /// A log that has an owner is synced when that asks, since nothing is acknowledged before that anyway.
    fn syncs_at_once(&self) -> bool {
        self.options.flush.is_durable() && !self.offsets().has_owner()
    }
}
