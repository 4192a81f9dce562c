//! The service that takes checkpoints, applies retention and watches the free space.
//!
//! A failure here that is not a failed sync passes: appends are refused, and resume when a retry succeeds.

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::derived::{Checkpointer, Derived};
use crate::io::Io;
use crate::log::{self, Appender, Ledger, Log};
use crate::sync::{lock, wait_any};
use crate::{Error, ErrorKind, Options, Result};

const RETRY_FIRST: Duration = Duration::from_millis(20);
const RETRY_LAST: Duration = Duration::from_secs(1);
/// How much log is dispatched between two looks at the memory that a replay has taken.
const REPLAY_STEP: u64 = 4 << 20;

#[derive(Debug)]
pub struct Keeper {
    pub io: Io,
    pub ledger: Ledger,
    pub checkpointer: Checkpointer,
    pub derived: Arc<Derived>,
    pub options: Options,
    /// Set once appends have begun.
    pub appender: Option<Arc<Appender>>,
    /// The undecided transaction that retention was last reported to wait for.
    pub held_by: Option<u64>,
    /// Whether queue and index files may lie behind the log's start.
    pub expiry_due: bool,
    checkpoint_at: Option<Instant>,
    /// The pause before the next attempt, while appends are refused.
    backoff: Option<Duration>,
}

impl Keeper {
    pub fn new(
        io: Io,
        ledger: Ledger,
        checkpointer: Checkpointer,
        derived: Arc<Derived>,
        options: &Options,
    ) -> Self {
        let (options, expiry_due) = (options.clone(), derived.log.segments.start() > 0);
        Self {
            io,
            ledger,
            checkpointer,
            derived,
            options,
            expiry_due,
            appender: None,
            held_by: None,
            checkpoint_at: None,
            backoff: None,
        }
    }

    /// Dispatches the recovered log. Without room for the files, it does so in memory.
    pub fn replay(&mut self) -> Result<()> {
        let (derived, mut has_room) = (Arc::clone(&self.derived), true);
        let end = derived.log.progress.durable.get();
        loop {
            derived.catch_up(end.min(derived.dispatched.get() + REPLAY_STEP))?;
            let reached = derived.dispatched.get();
            if has_room && (derived.is_crowded() || reached >= end && self.checkpointer.is_rebuilding()) {
                match self.checkpointer.checkpoint(&mut self.io, reached) {
                    Err(error) if error.kind() == ErrorKind::NoSpace => has_room = false,
                    other => other?,
                }
            }
            if reached >= end {
                derived.allow_appends();
                return Ok(());
            }
        }
    }

    /// `shared` is emptied when the store closes.
    pub fn run(shared: &Mutex<Option<Self>>, derived: &Derived) -> Result<()> {
        let progress = &derived.log.progress;
        while !progress.is_stopped() {
            let Some((durable_target, deadline)) = lock(shared).as_mut().map(Self::round).transpose()? else {
                break;
            };
            // While checkpoints fail, pressure must not hurry the retries.
            let pressure = if durable_target == u64::MAX { u64::MAX } else { derived.pressure.get() + 1 };
            if pressure == u64::MAX || !derived.is_crowded() {
                wait_any(
                    [(&progress.durable, durable_target), (&derived.pressure, pressure), (&progress.stop, 1)],
                    deadline,
                );
            }
        }
        Ok(())
    }

    /// Does what is due. Returns the durable offset and the time at which to come back.
    fn round(&mut self) -> Result<(u64, Option<Instant>)> {
        let Log { segments, progress, .. } = self.derived.log.clone();
        let (now, durable) = (Instant::now(), progress.durable.get());
        let trouble = match self.work(now, durable) {
            Err(error) if matches!(error.kind(), ErrorKind::Failed | ErrorKind::Closed) => return Err(error),
            // Someone has deleted or changed files. No retry helps, but the next open rebuilds them.
            Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::Damaged) => {
                return Err(error);
            }
            result => result.err(),
        };
        match (&trouble, self.backoff) {
            (Some(error), None) => tracing::warn!("appends are refused for now: {error}"),
            (None, Some(_)) => tracing::info!("appends are accepted again"),
            _ => {}
        }
        self.backoff =
            trouble.as_ref().map(|_| self.backoff.map_or(RETRY_FIRST, |pause| RETRY_LAST.min(pause * 2)));
        self.appender.as_ref().inspect(|appender| appender.back_pressure.refuse(trouble));
        if let Some(pause) = self.backoff {
            return Ok((u64::MAX, Some(Instant::now() + pause)));
        }

        let covered = self.checkpointer.offset;
        if durable > covered || self.checkpointer.is_rebuilding() {
            self.checkpoint_at.get_or_insert(now + self.options.checkpoint_interval);
        }
        let grown =
            if self.checkpoint_at.is_some() { covered + self.options.checkpoint_bytes } else { covered + 1 };
        let rolled = segments.floor(durable.saturating_sub(1)) + segments.size() + 1;
        let deadline =
            self.checkpoint_at.into_iter().chain(self.retention_period().map(|period| now + period)).min();
        Ok((grown.min(rolled), deadline))
    }

    fn work(&mut self, now: Instant, durable: u64) -> Result<()> {
        // Retention comes first, since it may make the room that a checkpoint needs.
        let trimmed = self.trim();
        trimmed
            .as_ref()
            .err()
            .filter(|error| error.kind() == ErrorKind::Failed)
            .map_or(Ok(()), |error| Err(error.clone()))?;
        if self.derived.is_crowded() {
            let progress = &self.derived.log.progress;
            progress.make_durable(self.derived.dispatched.get())?;
            self.checkpoint()?;
        } else if self.checkpoint_at.is_some_and(|at| at <= now)
            || durable >= self.checkpointer.offset + self.options.checkpoint_bytes
        {
            self.checkpoint()?;
        }
        trimmed?;
        self.ledger.mark_open(&mut self.io)?;
        self.io.disk().check_room(&self.derived.root, 0, self.options.reserve())
    }

    /// Brings the queue and index files up to the log's durable offset.
    pub fn checkpoint(&mut self) -> Result<()> {
        self.check_files_are_ours()?;
        let mark = self.derived.log.durable_mark();
        self.derived.catch_up(mark.offset)?;
        let last_store_ms = self.last_store_ms();
        self.ledger.advance(&mut self.io, mark, last_store_ms)?;
        if self.checkpointer.is_behind(mark.offset) {
            self.checkpointer.checkpoint(&mut self.io, mark.offset)?;
        }
        self.checkpoint_at = None;
        Ok(())
    }

    /// Leaves the store as RocketMQ expects it after a clean stop. The log must be durable, and the threads gone.
    pub fn close(mut self) -> Result<()> {
        let log = self.derived.log.clone();
        let end = log.progress.durable.get();
        self.check_files_are_ours()?;
        for start in log::spares(self.io.disk(), &log.segments, end)? {
            log.segments.check_unused(self.io.disk(), start)?;
        }
        log::release_spares(&mut self.io, &log.segments, end)?;
        self.checkpoint()?;
        let broker = self.checkpointer.broker_checkpoint(self.last_store_ms());
        self.ledger.close(&mut self.io, broker)
    }

    /// Files are deleted and overwritten by name. So this comes first, in case an operator has restored another
    /// store into the directory.
    pub fn check_files_are_ours(&self) -> Result<()> {
        let log = &self.derived.log;
        log.segments.check_in_place(self.io.disk(), log.progress.durable.get())?;
        self.ledger.check_unchanged(self.io.disk())
    }

    pub fn last_store_ms(&self) -> i64 {
        let recovered = self.ledger.state.map_or(1, |state| state.last_store_ms);
        self.appender.as_ref().map_or(recovered, |appender| appender.last_store_ms())
    }

    /// Has a failed sync on a caller's thread stop the store, as one on a service's does.
    pub fn fail_if_fatal(&self, error: Error) -> Error {
        if error.kind() == ErrorKind::Failed { self.derived.log.progress.fail(error) } else { error }
    }
}
