//! The service that syncs the log: RocketMQ's GroupCommitService and FlushRealTimeService in one.
//!
//! Invariant: one sync runs at a time. The durable offset moves only to a target that was read before the
//! sync began, and only after it succeeded. The first failure stops all writing before the turn passes on.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::commit_delay::CommitDelay;
use super::metrics::SyncMetrics;
use crate::io::Io;
use crate::log::Offsets;
use crate::log::{Log, Staging};
use crate::sync::{WaitGroup, Waited, Watermark, deadline_after, lock, wait_any};
use crate::{Error, Flush, Options, Result};

/// After this many appends in a row that were alone and waited for, appends no longer wake the service.
const LONE_STREAK: u32 = 8;
/// How often the service then looks whether the lone producer is still at it.
const LONE_CHECK: Duration = Duration::from_millis(2);
/// Under `Interval`, this much is synced without waiting for the timer, so that the disk is kept busy.
const EAGER_BYTES: u64 = 32 << 20;

#[derive(Debug)]
pub struct Flusher {
    log: Log,
    staging: Option<Arc<Staging>>,
    options: Options,
    /// Held for each sync. The `Io` in it is for callers that sync for themselves.
    sync_lock: Mutex<Io>,
    /// See [`LONE_STREAK`]. It only steers: `wakeups` publishes a reset.
    streak: AtomicU32,
    wakeups: Watermark,
    /// The threads that block on their tickets.
    pub waiters: WaitGroup,
    pub metrics: SyncMetrics,
}

impl Flusher {
    pub fn new(log: Log, staging: Option<Arc<Staging>>, options: &Options, for_callers: Io) -> Self {
        let (sync_lock, streak, wakeups) = (Mutex::new(for_callers), AtomicU32::new(0), Watermark::new(0));
        Self {
            log,
            staging,
            options: options.clone(),
            sync_lock,
            streak,
            wakeups,
            waiters: WaitGroup::default(),
            metrics: SyncMetrics::default(),
        }
    }

    pub fn offsets(&self) -> &Offsets {
        &self.log.offsets
    }

    pub fn run(&self, mut io: Io) -> Result<()> {
        let (offsets, mut commit_delay) = (self.offsets(), CommitDelay::default());
        while self.wait_until_due() {
            let (sync_lock, began) = (lock(&self.sync_lock), Instant::now());
            let (from, appends) = (offsets.durable.get(), offsets.appends());
            let mut written = from;
            // What is appended from here on comes from those whom this sync wakes.
            self.sync(&mut io, || written = offsets.written.get())?;
            drop(sync_lock);
            if self.options.flush == Flush::GroupCommit {
                let saturated = commit_delay.wait(
                    offsets,
                    written,
                    offsets.durable.get() - from,
                    appends,
                    began.elapsed(),
                );
                io.set_spinning(saturated);
            }
        }
        Ok(())
    }

    /// The service that moves staged bytes into the files between syncs, so that readers see them.
    pub fn run_drain(&self, mut io: Io) -> Result<()> {
        let offsets = self.offsets();
        while !offsets.is_stopped() {
            self.commit(&mut io, offsets.written.get())?;
            offsets.written.wait(offsets.in_file().get() + 1, None);
        }
        Ok(())
    }

    /// For a caller who is about to block on the append at `start..end`. If appends keep coming one at a time,
    /// it syncs on the caller's thread, which saves the hand-offs to the service and back.
    pub fn sync_if_alone(&self, start: u64, end: u64) {
        let offsets = self.offsets();
        let durable = offsets.durable.get();
        if durable >= end {
            return;
        }
        // After a roll, a blank lies in between.
        let is_first = durable == start || start.is_multiple_of(self.log.segments.size());
        if !is_first || offsets.written.get() != end {
            return self.wake();
        }
        let streak = self.streak.load(Ordering::Relaxed);
        if streak < LONE_STREAK {
            self.streak.fetch_add(1, Ordering::Relaxed);
        } else if let Ok(mut io) = self.sync_lock.try_lock() {
            // A failure reaches the caller through the wait that follows.
            let _ = self.sync(&mut io, || self.metrics.note_direct());
        } else {
            offsets.requested.advance(end);
        }
    }

    /// Has the service attend to appends again, since their owner will not.
    pub fn wake(&self) {
        if self.streak.load(Ordering::Relaxed) > 0 && self.streak.swap(0, Ordering::Relaxed) >= LONE_STREAK {
            self.wakeups.bump();
        }
    }

    /// False when the store stops.
    fn wait_until_due(&self) -> bool {
        let (offsets, options) = (self.offsets(), &self.options);
        loop {
            let (durable, wakeups) = (offsets.durable.get(), self.wakeups.get());
            if self.streak.load(Ordering::Relaxed) < LONE_STREAK {
                break;
            }
            let calls = [(&self.wakeups, wakeups + 1), (&offsets.requested, durable + 1), (&offsets.stop, 1)];
            if wait_any(calls, deadline_after(LONE_CHECK)) != Waited::TimedOut
                || offsets.durable.get() == durable
            {
                self.streak.store(0, Ordering::Relaxed);
            }
        }
        let durable = offsets.durable.get();
        if offsets.written.wait(durable + 1, None) != Waited::Reached {
            return false;
        }
        if !options.flush.is_durable() {
            // Starting at half the bound lets appends go on during the sync.
            let half = options.unsynced_limit().div_ceil(2);
            let (crowded, timer) =
                if options.flush == Flush::Interval { (half.min(EAGER_BYTES), true) } else { (half, false) };
            let dirty_since = Instant::now();
            loop {
                let tick = deadline_after(options.flush_interval).filter(|_| timer);
                let waited = wait_any(
                    [(&offsets.written, durable + crowded), (&offsets.requested, durable + 1)],
                    tick,
                );
                if waited != Waited::TimedOut
                    || offsets.written.get() - durable >= options.flush_min_bytes
                    || dirty_since.elapsed() >= options.flush_thorough_interval
                {
                    break;
                }
            }
        }
        !offsets.is_stopped()
    }

    /// Syncs all that is written, and calls `before_waking` if there was any. The turn must be held.
    fn sync(&self, io: &mut Io, before_waking: impl FnOnce()) -> Result<()> {
        let Log { segments, offsets, .. } = &self.log;
        let (from, target, began) = (offsets.durable.get(), offsets.written.get(), Instant::now());
        let appends = offsets.appends();
        offsets.check()?;
        if target <= from {
            return Ok(());
        }
        let mut starts = (segments.floor(from)..target).step_by(segments.size() as usize);
        self.commit(io, target)
            .and_then(|()| {
                starts.try_for_each(|start| {
                    let file = segments.get(start).ok_or_else(Error::closed)?;
                    file.sync(io, from..target)?;
                    // The sync of a file that has been deleted succeeds too.
                    file.check_in_place(io.disk())
                })
            })
            .map_err(|cause| offsets.fail(cause))?;
        offsets.check()?;
        offsets.note_group(target - from);
        self.metrics.note_sync(target - from, appends, began.elapsed());
        before_waking();
        offsets.durable.advance(target);
        Ok(())
    }

    fn commit(&self, io: &mut Io, target: u64) -> Result<()> {
        let Log { segments, offsets, .. } = &self.log;
        self.staging.as_ref().map_or(Ok(()), |staging| staging.commit(io, segments, offsets, target))
    }
}
