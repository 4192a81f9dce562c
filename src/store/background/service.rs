//! The maintenance thread: it takes checkpoints, applies retention and watches the free space.
//!
//! Most failures here can pass, as a full disk does. Appends are then refused, and resume when a retry succeeds.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::aging::Aging;
use super::carry::carry_forward;
use super::{Hold, Retention, Trimmed};
use crate::io::Io;
use crate::log::{self, Manifest, PendingCut};
use crate::mapped::{FreeSpace, Recycler, release_ballast, take_ballast};
use crate::state::{Checkpointer, Purpose, State};
use crate::store::write::Appender;
use crate::sync::{lock, wait_any};
use crate::{Error, ErrorKind, LogOffset, Options, Result};

/// After a failure, the pause before the next attempt doubles from the first of these to the second.
const FIRST_BACKOFF: Duration = Duration::from_millis(20);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// The state of the maintenance thread. A round is one pass over its jobs.
#[derive(Debug)]
pub struct Maintenance {
    io: Io,
    manifest: Manifest,
    checkpointer: Checkpointer,
    retention: Retention,
    hold: Option<Arc<Hold>>,
    recycler: Option<Arc<Recycler>>,
    cut: PendingCut,
    state: Arc<State>,
    appender: Arc<Appender>,
    aging: Option<Aging>,
    free_space: FreeSpace,
    checkpoint_bytes: u64,
    checkpoint_interval: Duration,
    /// When the next checkpoint is due, if the log has grown since the last.
    checkpoint_at: Option<Instant>,
    /// The record that retention was last reported to wait for.
    held_by: Option<LogOffset>,
    /// The last timed message that retention has warned of.
    stuck_timer: Option<u64>,
    /// Whether queue and index files may lie behind the log's start.
    expiry_due: bool,
    /// Whether the tables may have rows that the log lacks.
    rewrite_due: bool,
    /// The pause before the next attempt, while appends are refused.
    backoff: Option<Duration>,
}

/// When the thread must run its next round.
enum NextRound {
    /// When the acknowledged offset gets here, at the deadline, or when dispatch asks for a checkpoint.
    When { acknowledged: u64, deadline: Option<Instant> },
    /// The last round failed, so nothing may hurry the next.
    RetryAt(Instant),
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
        offsets.size_limit().advance(retention.size_limit(offsets.written().get()));
        Ok(Self {
            io,
            manifest,
            checkpointer,
            retention,
            hold: None,
            recycler,
            cut,
            expiry_due: state.log().segments.start() > 0,
            state,
            appender,
            aging: options.segment_age.map(|age| Aging::new(options.clock.clone(), age)),
            rewrite_due: true,
            free_space: FreeSpace::new(options),
            checkpoint_bytes: options.checkpoint_bytes,
            checkpoint_interval: options.checkpoint_interval,
            checkpoint_at: None,
            held_by: None,
            stuck_timer: None,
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

    /// The thread. Callers take `shared` between its rounds, and it is emptied when the store closes.
    pub fn run(shared: &Mutex<Option<Self>>, state: &State) -> Result<()> {
        let offsets = &state.log().offsets;
        let hold = lock(shared).as_ref().and_then(|it| it.hold.clone());
        while !offsets.is_stopped() {
            let released = hold.as_ref().map(|hold| &hold.released);
            let more_released = released.map_or((offsets.stopped(), 1), |it| (it, it.get() + 1));
            let next = lock(shared).as_mut().map(Self::round).transpose()?;
            match next {
                None => break,
                Some(NextRound::RetryAt(at)) => {
                    offsets.stopped().wait(1, Some(at));
                }
                Some(NextRound::When { acknowledged, deadline }) => {
                    // The count is read first, so that a request which comes after the check is not missed.
                    let next_request = (state.checkpoint_requests(), state.checkpoint_requests().get() + 1);
                    if !state.needs_checkpoint() {
                        let has_grown = (offsets.acknowledged(), acknowledged);
                        let stopped = (offsets.stopped(), 1);
                        wait_any([has_grown, next_request, more_released, stopped], deadline);
                    }
                }
            }
        }
        Ok(())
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

    /// Deletes what the retention options let go.
    pub fn trim(&mut self) -> Result<Trimmed> {
        if let Some(recycler) = self.recycler.as_ref().filter(|_| !self.can_spare_space()) {
            recycler.discard(self.io.disk())?;
        }
        if let Some(aging) = &mut self.aging {
            let rolled = aging.roll_if_old(&self.appender);
            survive(rolled, "an old segment is not rolled")?;
        }
        let wanted = self.retention.expired_before(self.acknowledged())?;
        self.trim_before(wanted)
    }

    /// Deletes the segments before `wanted` that may go, and the queue and index files behind them.
    pub fn trim_before(&mut self, wanted: u64) -> Result<Trimmed> {
        let end = self.acknowledged();
        self.state.catch_up(end)?;
        let mut plan = self.retention.plan(wanted, end)?;
        if let Some(hold) = &self.hold {
            // The owner lets go in its own time. What was asked for now is deleted in a later round.
            hold.expired.advance(plan.min_offset.0);
            let allowed = hold.expired.get().min(hold.released.get());
            plan = Trimmed { held_by: plan.held_by, ..self.retention.plan(allowed, end)? };
        }
        let mut obstacle = None;
        if plan.segments > 0 || self.rewrite_due {
            let rewritten = carry_forward(&self.appender, plan.min_offset.0);
            // Between epochs, the records that the log's owner copies in will move the timer.
            obstacle = rewritten.as_ref().err().filter(|error| !awaits_owner(error)).map(ToString::to_string);
            self.rewrite_due = !survive(rewritten, "state records are not written again")?;
        }
        self.state.catch_up(self.state.log().visible().get())?;
        if let Some(timer) = self.state.next_timer(0).filter(|timer| timer.at < plan.min_offset.0) {
            // The snapshot keeps the other rows until there is room. It does not have a timer's message.
            plan = self.retention.plan(timer.at, end)?;
            if let Some(why) = obstacle.filter(|_| self.stuck_timer.replace(timer.id) != Some(timer.id)) {
                let id = timer.id;
                tracing::warn!(
                    "retention waits for the timed message from log offset {id}, which it cannot move: {why}"
                );
            }
        }
        if let Some(offset) = plan.held_by.filter(|_| plan.held_by != self.held_by) {
            tracing::warn!(
                "retention waits for the record at log offset {offset}: an undecided transaction, or a broker's \
                 waiting message that has not been taken over"
            );
        }
        self.held_by = plan.held_by;
        if plan.segments > 0 {
            // What has been written again, or delivered, must be durable before its first record goes.
            let tables_end = self.state.tables().end();
            self.state.log().offsets.flush_to(tables_end)?;
            self.check_files_are_ours()?;
            if plan.min_offset.0 > self.checkpointer.needed_from() {
                self.checkpoint_before_deleting(plan.min_offset.0, end)?;
            }
            self.expiry_due = true;
            let recycler = self.recycler.as_deref().filter(|_| self.can_spare_space());
            self.retention.delete(&mut self.io, &plan, recycler)?;
        }
        if self.expiry_due {
            self.checkpointer.expire(&mut self.io)?;
            self.expiry_due = false;
        }
        Ok(plan)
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
        self.checkpointer.expire(&mut self.io)?;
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
            Err(error) if awaits_owner(&error) => {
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
        // What retention could not delete must stay, and waiting would not change that.
        self.state.log().offsets.size_limit().advance(self.retention.size_limit(acknowledged));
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
    fn checkpoint_before_deleting(&mut self, before: u64, end: u64) -> Result<()> {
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
    fn check_files_are_ours(&self) -> Result<()> {
        self.state.log().segments.check_in_place(self.io.disk(), self.acknowledged())?;
        self.manifest.check_unchanged()
    }

    /// Holds the ballast for as long as the disk has room.
    fn adjust_ballast(&self) {
        let disk = self.io.disk();
        let has_room = self.free_space.check(disk, disk.root(), 0).is_ok();
        if let Err(error) = if has_room { take_ballast(disk) } else { release_ballast(disk) } {
            tracing::debug!("the ballast stays as it is: {error}");
        }
    }

    /// Whether freed segments may stay on the disk for reuse. A round that has failed may have lacked space.
    fn can_spare_space(&self) -> bool {
        let segments = &self.state.log().segments;
        self.backoff.is_none()
            && self.free_space.check(self.io.disk(), segments.dir(), 2 * segments.size()).is_ok()
    }

    fn acknowledged(&self) -> u64 {
        self.state.log().offsets.acknowledged().get()
    }
}

/// `NotFound` and `Damaged` mean that someone has deleted or changed files. The next open rebuilds them.
fn is_permanent(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::Failed | ErrorKind::Closed | ErrorKind::NotFound | ErrorKind::Damaged)
}

/// Whether no epoch took an append, or the epoch ended before that was acknowledged.
fn awaits_owner(error: &Error) -> bool {
    matches!(error.kind(), ErrorKind::NotLeader | ErrorKind::OutcomeUnknown)
}

/// Saves how far an owner has acknowledged the log. After a crash the log cannot tell that, and no file may be ahead of it.
fn save_acknowledged(manifest: &mut Manifest, appender: &Appender, io: &mut Io) -> Result<()> {
    let log = appender.state().log();
    if !log.offsets.has_owner() {
        return Ok(());
    }
    manifest.advance(io, log.acknowledged_mark(), appender.sequencer().last_store_ms())
}

/// Says whether an append of state records has succeeded. It fails only if the store has stopped.
fn survive(appended: Result<()>, consequence: &str) -> Result<bool> {
    match appended {
        Err(error) if !matches!(error.kind(), ErrorKind::Failed | ErrorKind::Closed) => {
            tracing::debug!("{consequence}: {error}");
            Ok(false)
        }
        other => other.map(|()| true),
    }
}
