//! The maintenance thread: it takes checkpoints, applies retention and watches the free space.
//!
//! Most failures here can pass, as a full disk does. Appends are then refused, and resume when a retry succeeds.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::aging::Aging;
use super::backlog::{Backlog, Hold};
use super::retention::Retention;
use crate::io::Io;
use crate::log::{self, Manifest, PendingCut};
use crate::mapped::{FreeSpace, Recycler, release_ballast_for_overwrites, take_ballast};
use crate::state::{Checkpointer, Purpose, State};
use crate::store::write::Appender;
use crate::sync::{Stoppable, lock, wait_any};
use crate::{Error, ErrorKind, LogOffset, Options, Result};

/// After a failure, the pause before the next attempt doubles from the first of these to the second.
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(1);
/// Beside a log of this length, the ballast hardly counts.
const LARGE_LOG: u64 = 64 << 20;
/// The ballast is taken only while there is this much room to spare.
const BALLAST_ROOM: u64 = 2 << 20;
/// With less room than this, the disk may be full before the next round.
const NEARLY_FULL: u64 = 1 << 30;

/// The state of the maintenance thread. A round is one pass over its jobs.
#[derive(Debug)]
pub struct Maintenance {
    pub(super) io: Io,
    pub(super) manifest: Manifest,
    pub(super) checkpointer: Checkpointer,
    pub(super) retention: Retention,
    pub(super) hold: Option<Arc<Hold>>,
    pub(super) recycler: Option<Arc<Recycler>>,
    cut: PendingCut,
    pub(super) state: Arc<State>,
    pub(super) appender: Arc<Appender>,
    pub(super) aging: Option<Aging>,
    free_space: FreeSpace,
    checkpoint_bytes: u64,
    checkpoint_interval: Duration,
    /// When the next checkpoint is due, if the log has grown since the last.
    checkpoint_at: Option<Instant>,
    /// The record that retention was last reported to wait for.
    pub(super) held_by: Option<LogOffset>,
    pub(super) backlog: Arc<Backlog>,
    /// Whether there may be queue and index files that list only what has expired.
    pub(super) expiry_due: bool,
    /// Whether the tables may have rows that the log lacks.
    pub(super) rewrite_due: bool,
    /// The pause before the next attempt, while appends are refused.
    backoff: Option<Duration>,
}

/// The maintenance thread's state, which others take between its rounds. It is emptied when the store closes.
#[derive(Clone, Debug)]
pub struct SharedMaintenance {
    inner: Arc<Mutex<Option<Maintenance>>>,
    state: Arc<State>,
}

/// When the thread must run its next round.
enum NextRound {
    /// When the acknowledged offset gets here, at the deadline, or when dispatch asks for a checkpoint.
    When { acknowledged: u64, deadline: Option<Instant> },
    /// The last round failed, so nothing may hurry the next.
    RetryAt(Instant),
}

impl SharedMaintenance {
    pub fn new(maintenance: Maintenance) -> Self {
        Self { state: Arc::clone(&maintenance.state), inner: Arc::new(Mutex::new(Some(maintenance))) }
    }

    /// Runs `work` on the caller's thread.
    pub fn with<T>(&self, work: impl FnOnce(&mut Maintenance) -> Result<T>) -> Result<T> {
        let offsets = &self.state.log().offsets;
        let mut maintenance = lock(&self.inner);
        offsets.check()?;
        let maintenance = maintenance.as_mut().ok_or_else(Error::closed)?;
        match work(maintenance) {
            // A failed sync stops the store, whichever thread made it.
            Err(error) if error.kind() == ErrorKind::Failed => Err(offsets.fail(error)),
            result => result,
        }
    }

    pub fn take(&self) -> Option<Maintenance> {
        lock(&self.inner).take()
    }

    /// The thread.
    pub fn run(&self) -> Result<()> {
        let Self { inner, state } = self;
        let offsets = &state.log().offsets;
        let hold = lock(inner).as_ref().and_then(|it| it.hold.clone());
        while !offsets.is_stopped() {
            let released = hold.as_ref().map(|hold| &hold.released);
            let more_released = released.map_or((offsets.stopped(), 1), |it| (it, it.get() + 1));
            // The count is read first, so that a request which comes during the round is not missed.
            let next_request = (state.checkpoint_requests(), state.checkpoint_requests().get() + 1);
            let next = lock(inner).as_mut().map(Maintenance::round).transpose()?;
            match next {
                None => break,
                Some(NextRound::RetryAt(at)) => {
                    offsets.stopped().wait(1, Some(at));
                }
                Some(NextRound::When { acknowledged, deadline }) if !state.needs_checkpoint() => {
                    let has_grown = (offsets.acknowledged(), acknowledged);
                    let stopped = (offsets.stopped(), 1);
                    wait_any([has_grown, next_request, more_released, stopped], deadline);
                }
                Some(NextRound::When { .. }) => {}
            }
        }
        Ok(())
    }
}

impl Maintenance {
    /// On a full disk, it has the sequencer refuse appends from the start.
    pub fn new(
        mut io: Io,
        mut manifest: Manifest,
        checkpointer: Checkpointer,
        appender: Arc<Appender>,
        recycler: Option<Arc<Recycler>>,
        cut: PendingCut,
        options: &Options,
    ) -> Result<Self> {
        let state = Arc::clone(appender.state());
        match manifest.create_abort(&mut io) {
            Err(error) if error.kind() == ErrorKind::NoSpace => {
                appender.sequencer().back_pressure().refuse(Some(error))
            }
            other => other?,
        }
        let retention = Retention::new(Arc::clone(&state), options);
        let offsets = &state.log().offsets;
        offsets.size_limit().advance(retention.bounds.size_limit(&state, offsets.written().get()));
        let expiry_due = state.log().segments.start() > 0 || !state.thinning().topics.is_empty();
        Ok(Self {
            io,
            manifest,
            checkpointer,
            retention,
            hold: None,
            recycler,
            cut,
            expiry_due,
            state,
            appender,
            aging: options.segment_age.map(|age| Aging::new(options.clock.clone(), age)),
            rewrite_due: true,
            free_space: FreeSpace::new(options),
            checkpoint_bytes: options.checkpoint_bytes,
            checkpoint_interval: options.checkpoint_interval,
            checkpoint_at: None,
            held_by: None,
            backlog: Arc::new(Backlog::new()),
            backoff: None,
        })
    }

    pub fn with_hold(self, hold: Option<Arc<Hold>>) -> Self {
        Self { hold, ..self }
    }

    /// Goes on with a log that has taken the place of the old one, and has the state take over what was built from it.
    #[cfg(feature = "replication")]
    pub fn adopt(&mut self, manifest: Manifest, checkpointer: Checkpointer) -> Result<()> {
        self.checkpointer = checkpointer.hand_state_to(&self.state)?;
        self.manifest = manifest;
        self.expiry_due = true;
        self.rewrite_due = true;
        Ok(())
    }

    pub fn backlog(&self) -> &Arc<Backlog> {
        &self.backlog
    }

    /// Brings the queue and index files up to the acknowledged offset.
    pub fn checkpoint(&mut self, purpose: Purpose) -> Result<()> {
        self.check_files_are_ours()?;
        let mark = self.state.log().acknowledged_mark();
        self.state.catch_up(mark.offset)?;
        self.manifest.advance(&mut self.io, mark, self.appender.sequencer().last_store_ms())?;
        if self.checkpointer.is_behind(mark.offset, purpose) {
            let before_tables = |io: &mut Io| save_acknowledged(&mut self.manifest, &self.appender, io);
            self.checkpointer.checkpoint(&mut self.io, mark.offset, purpose, before_tables)?;
        }
        self.checkpoint_at = None;
        Ok(())
    }

    /// Leaves the store as RocketMQ expects it after a clean stop. The log must be durable, and the threads gone.
    pub fn close(mut self) -> Result<()> {
        let segments = Arc::clone(&self.state.log().segments);
        let end = self.acknowledged();
        self.check_files_are_ours()?;
        if end < self.state.log().offsets.written().get() {
            // The rest of the log is in doubt, so the next open treats it as after a crash.
            return save_acknowledged(&mut self.manifest, &self.appender, &mut self.io);
        }
        if self.cut.is_pending() {
            // The next open treats the log as after a crash too, and makes the cut.
            return Ok(());
        }
        for start in log::spares(self.io.disk(), &segments, end)? {
            segments.check_unused(self.io.disk(), start)?;
        }
        log::release_spares(&mut self.io, &segments, end)?;
        log::erase_stale(&mut self.io, &segments, end)?;
        log::release_unused_blocks(self.io.disk(), &segments, end)?;
        self.checkpoint(Purpose::Closing)?;
        // RocketMQ looks for a queue's first message only in its first file, so that must not have expired.
        self.state.remove_expired_files(&mut self.io)?;
        self.state.void_expired_entries(&mut self.io)?;
        let broker = self.checkpointer.broker_checkpoint(self.appender.sequencer().last_store_ms());
        self.manifest.close(&mut self.io, broker)?;
        self.adjust_ballast();
        Ok(())
    }

    /// Does what is due, and refuses or accepts appends by how that went.
    fn round(&mut self) -> Result<NextRound> {
        let now = Instant::now();
        let acknowledged = self.acknowledged();
        let failure = match self.work(now, acknowledged) {
            Err(error) if is_permanent(&error) => return Err(error),
            Err(error) if error.awaits_owner() => {
                return Ok(NextRound::RetryAt(Instant::now() + FIRST_BACKOFF));
            }
            result => result.err(),
        };
        match (&failure, self.backoff) {
            (Some(error), None) => tracing::warn!("appends are refused for now: {error}"),
            (None, Some(_)) => tracing::info!("appends are accepted again"),
            _ => {}
        }
        let pause = self.backoff.map_or(FIRST_BACKOFF, |pause| MAX_BACKOFF.min(pause * 2));
        self.backoff = failure.is_some().then_some(pause);
        self.appender.sequencer().back_pressure().refuse(failure);
        match self.backoff {
            Some(pause) => Ok(NextRound::RetryAt(Instant::now() + pause)),
            None => Ok(self.schedule(now, acknowledged)),
        }
    }

    fn work(&mut self, now: Instant, acknowledged: u64) -> Result<()> {
        self.adjust_ballast();
        // Retention comes first, since it may make the room that a checkpoint needs.
        let trimmed = match self.trim() {
            Err(error) if error.kind() == ErrorKind::Failed => return Err(error),
            trimmed => trimmed,
        };
        self.backlog.requests.bump();
        // What neither retention nor thinning can remove must stay, and waiting would not change that.
        if !self.awaits_thinning(acknowledged) {
            let size_limit = self.retention.bounds.size_limit(&self.state, acknowledged);
            self.state.log().offsets.size_limit().advance(size_limit);
        }
        let is_due = self.checkpoint_at.is_some_and(|at| at <= now);
        let has_grown = acknowledged >= self.checkpointer.offset() + self.checkpoint_bytes;
        if self.state.needs_checkpoint() {
            // Only entries of acknowledged records can leave memory.
            self.state.log().offsets.flush_to(self.state.dispatched().get())?;
            self.checkpoint(Purpose::Routine)?;
        } else if is_due || has_grown {
            self.checkpoint(Purpose::Routine)?;
        }
        trimmed?;
        self.manifest.create_abort(&mut self.io)?;
        self.free_space.check(self.io.disk(), self.io.disk().root(), 0)
    }

    fn schedule(&mut self, now: Instant, acknowledged: u64) -> NextRound {
        let covered = self.checkpointer.offset();
        if acknowledged > covered || self.checkpointer.is_rebuilding() {
            self.checkpoint_at.get_or_insert(now + self.checkpoint_interval);
        }
        // While no checkpoint is scheduled, the first new record schedules one.
        let grown = covered + if self.checkpoint_at.is_some() { self.checkpoint_bytes } else { 1 };
        let segments = &self.state.log().segments;
        let rolled = segments.floor(acknowledged.saturating_sub(1)) + segments.size() + 1;
        let retention_at = self.retention.period().map(|period| now + period);
        let deadline = self.checkpoint_at.into_iter().chain(retention_at).min();
        NextRound::When { acknowledged: grown.min(rolled), deadline }
    }

    /// Recovery dispatches from the catalog's offset, so that must lie in a segment that stays.
    pub(super) fn checkpoint_before_deleting(&mut self, before: u64, end: u64) -> Result<()> {
        match self.checkpoint(Purpose::Deleting(before)) {
            // Only deleting makes room, so it must go ahead. A rebuild can find all else in the log that is left,
            // but not the next offset of a queue whose records are all deleted.
            Err(error) if error.kind() == ErrorKind::NoSpace => {
                let before = |io: &mut Io| save_acknowledged(&mut self.manifest, &self.appender, io);
                match self.checkpointer.save_tables(&mut self.io, before) {
                    // The log has every row.
                    Err(error) if error.kind() == ErrorKind::NoSpace && !self.rewrite_due => {}
                    saved => saved?,
                }
                self.checkpointer.save_next_offsets(&mut self.io, end)
            }
            other => other,
        }
    }

    /// Files are deleted and overwritten by name. So this comes first, in case an operator has restored another
    /// store into the directory.
    pub(super) fn check_files_are_ours(&self) -> Result<()> {
        self.state.log().segments.check_in_place(self.io.disk(), self.acknowledged())?;
        self.manifest.check_unchanged()
    }

    /// Holds the ballast for as long as the disk has room.
    fn adjust_ballast(&self) {
        let disk = self.io.disk();
        let has_room = |needed: u64| self.free_space.check(disk, disk.root(), needed).is_ok();
        let adjusted = if !has_room(0) {
            release_ballast_for_overwrites(disk)
        } else if has_room(BALLAST_ROOM) {
            let segments = &self.state.log().segments;
            let len = self.acknowledged() - segments.start();
            take_ballast(disk, len > segments.size() && (len >= LARGE_LOG || !has_room(NEARLY_FULL)))
        } else {
            Ok(())
        };
        if let Err(error) = adjusted {
            tracing::debug!("the ballast stays as it is: {error}");
        }
    }

    /// Whether freed segments may stay on the disk for reuse. A round that has failed may have lacked space.
    pub(super) fn can_spare_space(&self) -> bool {
        let segments = &self.state.log().segments;
        self.backoff.is_none()
            && self.free_space.check(self.io.disk(), segments.dir(), 2 * segments.size()).is_ok()
    }

    pub(super) fn acknowledged(&self) -> u64 {
        self.state.log().offsets.acknowledged().get()
    }
}

/// `NotFound` and `Damaged` mean that someone has deleted or changed files. The next open rebuilds them.
fn is_permanent(error: &Error) -> bool {
    error.is_final() || matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Damaged)
}

/// Saves how far an owner has acknowledged the log. After a crash the log cannot tell that, and no file may be ahead of it.
fn save_acknowledged(manifest: &mut Manifest, appender: &Appender, io: &mut Io) -> Result<()> {
    let log = appender.state().log();
    if !log.offsets.has_owner() {
        return Ok(());
    }
    manifest.advance(io, log.acknowledged_mark(), appender.sequencer().last_store_ms())
}
