//! The thread that syncs the log: RocketMQ's GroupCommitService and FlushRealTimeService in one.
//!
//! Invariant: one sync runs at a time. The durable offset moves only to a target that was read before the sync
//! began, and only after it succeeded. The first failure stops all writing before the next sync can begin.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::commit_delay::{CommitDelay, Synced};
use super::metrics::{SyncCounts, SyncMetrics};
use crate::io::Io;
use crate::log::write::SegmentWriter;
use crate::log::{Log, Offsets};
use crate::sync::{Stoppable, WaitGroup, Waited, Watermark, deadline_after, lock, wait_any};
use crate::{Error, Flush, Options, Result};

/// A producer is alone once this many appends in a row were each the only unsynced one, and were waited for.
/// It then syncs on its own thread, which saves waking the flusher and being woken by it.
const LONE_STREAK: u32 = 8;
/// While a producer is alone, the flusher checks this often that it is still syncing.
const LONE_CHECK: Duration = Duration::from_millis(2);
/// Under `Interval`, this much is synced without waiting for the timer, so that the disk is kept busy.
const EAGER_BYTES: u64 = 32 << 20;

#[derive(Debug)]
pub struct Flusher {
    log: Log,
    writer: Arc<dyn SegmentWriter>,
    options: Options,
    /// Held during each sync. The `Io` in it is for a lone producer; the flusher's thread has its own.
    sync_lock: Mutex<Io>,
    /// See [`LONE_STREAK`]. `Relaxed` is enough, since `wakeups` publishes a reset.
    streak: AtomicU32,
    /// Counts the times that a lone producer's streak was ended, which wakes the flusher.
    wakeups: Watermark,
    /// The threads that block on their tickets.
    waiters: WaitGroup,
    metrics: SyncMetrics,
}

impl Flusher {
    pub fn new(log: Log, writer: Arc<dyn SegmentWriter>, options: &Options, lone_producers_io: Io) -> Self {
        Self {
            log,
            writer,
            options: options.clone(),
            sync_lock: Mutex::new(lone_producers_io),
            streak: AtomicU32::new(0),
            wakeups: Watermark::new(0),
            waiters: WaitGroup::default(),
            metrics: SyncMetrics::default(),
        }
    }

    pub fn offsets(&self) -> &Offsets {
        &self.log.offsets
    }

    pub fn counts(&self) -> SyncCounts {
        self.metrics.snapshot()
    }

    pub fn run(&self, mut io: Io) -> Result<()> {
        let mut commit_delay = CommitDelay::default();
        while self.wait_until_due() {
            let guard = lock(&self.sync_lock);
            let synced = self.sync(&mut io, false)?;
            drop(guard);
            if self.options.flush == Flush::GroupCommit {
                let is_saturated = synced.is_some_and(|synced| commit_delay.wait(self.offsets(), synced));
                io.set_spinning(is_saturated);
            }
        }
        Ok(())
    }

    /// The thread that drains the write path's buffers between syncs, so that readers need not wait for one.
    pub fn run_drain(&self, mut io: Io) -> Result<()> {
        let offsets = self.offsets();
        while !offsets.is_stopped() {
            self.writer.drain(&mut io, offsets.written().get())?;
            offsets.written().wait(offsets.in_file().get() + 1, None);
        }
        Ok(())
    }

    /// Blocks until the log is acknowledged up to `end`, or has stopped.
    pub fn wait_for(&self, end: u64) -> Waited {
        self.waiters.wait(self.offsets().acknowledged(), end)
    }

    /// For a caller who is about to block on the append at `start..end`. A lone producer makes the sync here.
    pub fn sync_if_alone(&self, start: u64, end: u64) {
        let offsets = self.offsets();
        let durable = offsets.durable().get();
        if durable >= end {
            return;
        }
        // After a roll, a blank record lies between the durable offset and the append.
        let is_first_unsynced = durable == start || start.is_multiple_of(self.log.segments.size());
        let is_last = offsets.written().get() == end;
        if !is_first_unsynced || !is_last {
            self.wake();
        } else if self.streak.load(Ordering::Relaxed) < LONE_STREAK {
            self.streak.fetch_add(1, Ordering::Relaxed);
        } else if let Ok(mut io) = self.sync_lock.try_lock() {
            // A failure reaches the caller through the wait that follows.
            let _ = self.sync(&mut io, true);
        } else {
            offsets.requested().advance(end);
        }
    }

    /// Ends a lone producer's streak, so that the flusher syncs again. The caller will not sync for itself.
    pub fn wake(&self) {
        if self.streak.load(Ordering::Relaxed) == 0 {
            return;
        }
        if self.streak.swap(0, Ordering::Relaxed) >= LONE_STREAK {
            self.wakeups.bump();
        }
    }

    /// Blocks until a sync is due. Returns false if the store stops first.
    fn wait_until_due(&self) -> bool {
        let offsets = self.offsets();
        self.wait_out_lone_producer();
        let durable = offsets.durable().get();
        if offsets.written().wait(durable + 1, None) != Waited::Reached {
            return false;
        }
        if !self.options.flush.is_durable() {
            self.let_bytes_collect(durable);
        }
        !offsets.is_stopped()
    }

    fn wait_out_lone_producer(&self) {
        let offsets = self.offsets();
        loop {
            let durable = offsets.durable().get();
            let wakeups = self.wakeups.get();
            if self.streak.load(Ordering::Relaxed) < LONE_STREAK {
                return;
            }
            let calls =
                [(&self.wakeups, wakeups + 1), (offsets.requested(), durable + 1), (offsets.stopped(), 1)];
            let was_called = wait_any(calls, deadline_after(LONE_CHECK)) != Waited::TimedOut;
            if was_called || offsets.durable().get() == durable {
                self.streak.store(0, Ordering::Relaxed);
            }
        }
    }

    /// Under a strategy that acknowledges at once, waits for its timer, for enough bytes, or for a request.
    fn let_bytes_collect(&self, durable: u64) {
        let offsets = self.offsets();
        let options = &self.options;
        let has_timer = options.flush == Flush::Interval;
        // Starting at half the bound lets appends go on during the sync.
        let half_the_bound = options.unsynced_limit().div_ceil(2);
        let enough = if has_timer { half_the_bound.min(EAGER_BYTES) } else { half_the_bound };
        let dirty_since = Instant::now();
        loop {
            let tick = deadline_after(options.flush_interval).filter(|_| has_timer);
            let waited =
                wait_any([(offsets.written(), durable + enough), (offsets.requested(), durable + 1)], tick);
            if waited != Waited::TimedOut
                || offsets.written().get() - durable >= options.flush_min_bytes
                || dirty_since.elapsed() >= options.flush_thorough_interval
            {
                return;
            }
        }
    }

    /// Syncs all that is written, and wakes those who wait for it. The sync lock must be held.
    /// Returns `None` if there was nothing to sync.
    fn sync(&self, io: &mut Io, by_lone_producer: bool) -> Result<Option<Synced>> {
        debug_assert!(self.sync_lock.try_lock().is_err(), "one sync runs at a time");
        let offsets = self.offsets();
        let from = offsets.durable().get();
        let target = offsets.written().get();
        let appends = offsets.appends();
        let began = Instant::now();
        offsets.check()?;
        if target <= from {
            return Ok(None);
        }
        self.sync_segments(io, from, target).map_err(|cause| offsets.fail(cause))?;
        offsets.check()?;
        let synced =
            Synced { bytes: target - from, appends, written: offsets.written().get(), took: began.elapsed() };
        self.metrics.record(synced, by_lone_producer);
        offsets.set_durable(target);
        Ok(Some(synced))
    }

    fn sync_segments(&self, io: &mut Io, from: u64, target: u64) -> Result<()> {
        let segments = &self.log.segments;
        self.writer.drain(io, target)?;
        for start in (segments.floor(from)..target).step_by(segments.size() as usize) {
            let file = segments.get(start).ok_or_else(Error::closed)?;
            file.sync(io, from..target)?;
            // The sync of a file that has been deleted succeeds too.
            file.check_in_place(io.disk())?;
        }
        Ok(())
    }
}
