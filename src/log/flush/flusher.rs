//! The service that syncs the log: RocketMQ's GroupCommitService and FlushRealTimeService in one.
//!
//! Invariant: one sync runs at a time. The durable offset moves only to a target that was read before the
//! sync began, and only after it succeeded. The first failure stops all writing before the turn passes on.

use std::sync::atomic::{AtomicU32, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::commit_delay::Gather;
use super::metrics::Meter;
use crate::io::Io;
use crate::log::Progress;
use crate::log::{Log, Staging};
use crate::sync::{Herd, Waited, Watermark, deadline_after, lock, wait_any};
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
    turn: Mutex<Io>,
    /// See [`LONE_STREAK`]. It only steers: `roused` publishes a reset.
    streak: AtomicU32,
    roused: Watermark,
    /// The threads that block on their tickets.
    pub herd: Herd,
    pub meter: Meter,
}

impl Flusher {
    pub fn new(log: Log, staging: Option<Arc<Staging>>, options: &Options, for_callers: Io) -> Self {
        let (turn, streak, roused) = (Mutex::new(for_callers), AtomicU32::new(0), Watermark::new(0));
        Self {
            log,
            staging,
            options: options.clone(),
            turn,
            streak,
            roused,
            herd: Herd::default(),
            meter: Meter::default(),
        }
    }

    pub fn progress(&self) -> &Progress {
        &self.log.progress
    }

    pub fn run(&self, mut io: Io) -> Result<()> {
        let (progress, mut gather) = (self.progress(), Gather::default());
        while self.wait_until_due() {
            let (turn, began) = (lock(&self.turn), Instant::now());
            let (from, appends) = (progress.durable.get(), progress.appends());
            let mut written = from;
            // What is appended from here on comes from those whom this sync wakes.
            self.sync(&mut io, || written = progress.written.get())?;
            drop(turn);
            if self.options.flush == Flush::GroupCommit {
                let saturated =
                    gather.wait(progress, written, progress.durable.get() - from, appends, began.elapsed());
                io.set_spinning(saturated);
            }
        }
        Ok(())
    }

    /// The service that moves staged bytes into the files between syncs, so that readers see them.
    pub fn run_commits(&self, mut io: Io) -> Result<()> {
        let progress = self.progress();
        while !progress.is_stopped() {
            self.commit(&mut io, progress.written.get())?;
            progress.written.wait(progress.committed().get() + 1, None);
        }
        Ok(())
    }

    /// For a caller who is about to block on the append at `start..end`. If appends keep coming one at a time,
    /// it syncs on the caller's thread, which saves the hand-offs to the service and back.
    pub fn offer_turn(&self, start: u64, end: u64) {
        let progress = self.progress();
        let durable = progress.durable.get();
        if durable >= end {
            return;
        }
        // After a roll, a blank lies in between.
        let is_first = durable == start || start.is_multiple_of(self.log.segments.size());
        if !is_first || progress.written.get() != end {
            return self.rouse();
        }
        let streak = self.streak.load(Ordering::Relaxed);
        if streak < LONE_STREAK {
            self.streak.fetch_add(1, Ordering::Relaxed);
        } else if let Ok(mut io) = self.turn.try_lock() {
            // A failure reaches the caller through the wait that follows.
            let _ = self.sync(&mut io, || self.meter.note_direct());
        } else {
            progress.requested.advance(end);
        }
    }

    /// Has the service attend to appends again, since their owner will not.
    pub fn rouse(&self) {
        if self.streak.load(Ordering::Relaxed) > 0 && self.streak.swap(0, Ordering::Relaxed) >= LONE_STREAK {
            self.roused.bump();
        }
    }

    /// False when the store stops.
    fn wait_until_due(&self) -> bool {
        let (progress, options) = (self.progress(), &self.options);
        loop {
            let (durable, roused) = (progress.durable.get(), self.roused.get());
            if self.streak.load(Ordering::Relaxed) < LONE_STREAK {
                break;
            }
            let calls = [(&self.roused, roused + 1), (&progress.requested, durable + 1), (&progress.stop, 1)];
            if wait_any(calls, deadline_after(LONE_CHECK)) != Waited::TimedOut
                || progress.durable.get() == durable
            {
                self.streak.store(0, Ordering::Relaxed);
            }
        }
        let durable = progress.durable.get();
        if progress.written.wait(durable + 1, None) != Waited::Reached {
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
                    [(&progress.written, durable + crowded), (&progress.requested, durable + 1)],
                    tick,
                );
                if waited != Waited::TimedOut
                    || progress.written.get() - durable >= options.flush_min_bytes
                    || dirty_since.elapsed() >= options.flush_thorough_interval
                {
                    break;
                }
            }
        }
        !progress.is_stopped()
    }

    /// Syncs all that is written, and calls `before_waking` if there was any. The turn must be held.
    fn sync(&self, io: &mut Io, before_waking: impl FnOnce()) -> Result<()> {
        let Log { segments, progress, .. } = &self.log;
        let (from, target, began) = (progress.durable.get(), progress.written.get(), Instant::now());
        let appends = progress.appends();
        progress.check()?;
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
            .map_err(|cause| progress.fail(cause))?;
        progress.check()?;
        progress.note_group(target - from);
        self.meter.note_sync(target - from, appends, began.elapsed());
        before_waking();
        progress.durable.advance(target);
        Ok(())
    }

    fn commit(&self, io: &mut Io, target: u64) -> Result<()> {
        let Log { segments, progress, .. } = &self.log;
        self.staging.as_ref().map_or(Ok(()), |staging| staging.commit(io, segments, progress, target))
    }
}
