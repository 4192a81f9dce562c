//! Appending the changes to one group's jobs in one topic. All its handles share one engine.
//!
//! Invariant: the board is what the written log says, apart from notes whose loss would only delay a job. Its lock is held from a change
//! until that is appended or taken back, and no waker runs under it.

use std::sync::{Arc, Mutex, Weak};
use std::time::{Duration, Instant};

use foldhash::HashMap;

use super::alarm::{Alarm, sleep_until};
use super::board::{Board, Fate, Lease};
use super::chains::Cached;
use super::copies;
use super::options::{WorkOptions, later_ms};
use super::picking::{Amount, Claimed, Picked, Picker};
use crate::clock::Clock;
use crate::format::state;
use crate::log::{Attempt, BackPressure, Epoch, Stall};
use crate::state::{TailingReader, Topic};
use crate::store::read::Source;
use crate::store::write::Watcher;
use crate::store::writer::Writer;
use crate::sync::{Watermark, any_of, deadline_after, lock, wait_any};
use crate::{Error, ErrorKind, Message, Result, Ticket};

/// A claim's record takes at most this many bytes, which is enough for some thousands of jobs.
const MAX_RECORD: usize = 256 << 10;
/// Nothing wakes a worker when a cluster's time becomes known, or when another group makes room. So it looks this often.
const POLL_MS: i64 = 200;

/// A store's engines, by group and topic.
#[derive(Default)]
pub struct Engines {
    in_use: Mutex<HashMap<(String, String), Weak<Engine>>>,
    alarm: Arc<Alarm>,
    cached: Cached,
}

impl Engines {
    pub fn get(
        &self,
        source: &Arc<Source>,
        writer: &Arc<Writer>,
        clock: &Clock,
        group: &str,
        topic: &str,
    ) -> Arc<Engine> {
        let mut in_use = lock(&self.in_use);
        let key = (group.to_owned(), topic.to_owned());
        if let Some(engine) = in_use.get(&key).and_then(Weak::upgrade) {
            return engine;
        }
        let names = Watcher::new(group, copies::job_topics(group, topic));
        let engine = Arc::new(Engine {
            topics: names.topics.each_ref().map(|name| source.state().topics().get_or_add(name)),
            names,
            board: Mutex::default(),
            source: Arc::clone(source),
            writer: Arc::clone(writer),
            clock: clock.clone(),
            alarm: Arc::clone(&self.alarm),
            cached: Arc::clone(&self.cached),
            deleted_before: source.state().topics().deleted_before(topic),
        });
        in_use.retain(|_, engine| engine.strong_count() > 0);
        in_use.insert(key, Arc::downgrade(&engine));
        engine
    }
}

pub struct Engine {
    pub names: Arc<Watcher>,
    pub clock: Clock,
    topics: [Arc<Topic>; 3],
    board: Mutex<Option<Board>>,
    source: Arc<Source>,
    writer: Arc<Writer>,
    alarm: Arc<Alarm>,
    cached: Cached,
    /// The topic's last deletion before this engine was made.
    deleted_before: u64,
}

/// The outcome of one look for jobs.
pub enum Found {
    /// They may be handed out once the ticket is ready.
    Jobs(Vec<Claimed>, Ticket),
    Again,
    None(Idle),
}

/// What to wait for before looking again.
#[derive(Debug)]
pub struct Idle {
    /// For the notifications of each topic, and for the watcher's changes.
    targets: [u64; 4],
    epoch: Epoch,
    due_ms: Option<i64>,
    /// Set if there are jobs, and a limit keeps them back.
    pub refusal: Option<Error>,
}

impl Engine {
    pub fn back_pressure(&self) -> &BackPressure {
        self.writer.sequencer().back_pressure()
    }

    /// One attempt to claim jobs.
    pub fn try_claim(&self, options: &WorkOptions, amount: Amount) -> Result<Attempt<Found>> {
        let epoch = self.epoch()?;
        // These are read first, so that a job which comes after the look is not missed.
        let targets = self.signals().map(|signal| signal.get() + 1);
        let poll_ms = || Some(self.clock.now_ms() + POLL_MS);
        if !self.clock.is_trusted() && amount.count > 0 {
            return Ok(Attempt::Appended(Found::None(Idle {
                targets,
                epoch,
                due_ms: poll_ms(),
                refusal: None,
            })));
        }
        self.source.catch_up()?;
        let state = self.source.state();
        let pick = |board: &mut Board| {
            // What a topic gets after its deletion is no backlog to the workers that were already there.
            let skips_backlog =
                options.skip_backlog && self.topics[0].deleted_before() == self.deleted_before;
            Picker::new(board, state, options, amount, self.clock.now_ms()).pick(skips_backlog)
        };
        let found = match self.try_change(&[], pick)? {
            Attempt::Stalled(stall) => return Ok(Attempt::Stalled(stall)),
            Attempt::Appended((Picked::Jobs(jobs), Some(ticket))) => Found::Jobs(jobs, ticket),
            Attempt::Appended((Picked::None { due_ms, refusal }, _)) => {
                let due_ms = due_ms.into_iter().chain(refusal.as_ref().and_then(|_| poll_ms())).min();
                Found::None(Idle { targets, epoch, due_ms, refusal })
            }
            Attempt::Appended((Picked::Exhausted(job), _)) => {
                match self.try_fail(&job, options, "its lease ended", Some(Duration::ZERO)) {
                    Ok(Attempt::Stalled(stall)) => return Ok(Attempt::Stalled(stall)),
                    Err(error) if error.kind() != ErrorKind::Conflict => return Err(error),
                    _ => Found::Again,
                }
            }
            Attempt::Appended(_) => Found::Again,
        };
        Ok(Attempt::Appended(found))
    }

    /// One attempt to decide on claimed jobs and to append their output, all or nothing.
    pub fn try_settle(
        &self,
        leases: &[Lease],
        fate: Fate,
        output: &[Message<'_>],
    ) -> Result<Attempt<Ticket>> {
        let settle = |board: &mut Board| {
            leases.iter().try_fold(false, |any, &lease| Ok(board.settle(lease, fate)? | any))
        };
        match self.try_change(output, settle)? {
            Attempt::Stalled(stall) => Ok(Attempt::Stalled(stall)),
            Attempt::Appended((wakes, ticket)) => {
                if wakes {
                    self.names.changes.bump();
                }
                ticket.map(Attempt::Appended).ok_or_else(|| Error::invalid("no job was given"))
            }
        }
    }

    /// One attempt to fail a job. It waits for `delay` or its back-off, or else becomes a dead letter.
    pub fn try_fail(
        &self,
        job: &Claimed,
        options: &WorkOptions,
        error: &str,
        delay: Option<Duration>,
    ) -> Result<Attempt<Ticket>> {
        if job.attempts >= options.max_attempts {
            let (to, id) = (copies::dead_letter_topic(&self.names.group), job.record.id().to_string());
            let bury = |error: &str| {
                let letter = copies::dead_letter(&job.record, &to, &self.names.topics[0], &id, error);
                self.try_settle(
                    &[job.lease],
                    Fate::Done,
                    &[letter.redeliveries(job.attempts.try_into().unwrap_or(i32::MAX))],
                )
            };
            let attempt = match bury(&copies::error_text(error, 1000)) {
                Err(refusal) if refusal.kind() == ErrorKind::InvalidInput => {
                    bury(&copies::error_text(error, 20))
                }
                attempt => attempt,
            };
            match attempt {
                Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::NoSpace) => {
                    tracing::warn!(
                        "the job {id} will be tried again, since its dead letter cannot be written: {error}"
                    );
                }
                attempt => return attempt,
            }
        }
        let until_ms = later_ms(self.clock.now_ms(), delay.unwrap_or(options.delay_after(job.attempts)));
        self.try_settle(&[job.lease], Fate::WaitsUntil(until_ms), &[])
    }

    /// Decides on a job without appending that, for a caller who cannot wait for room. The next change takes it along.
    pub fn note(&self, lease: Lease, fate: Fate) {
        let is_noted = lock(&self.board).as_mut().is_some_and(|board| board.settle_unsaved(lease, fate));
        if is_noted {
            self.names.changes.bump();
        }
    }

    /// One attempt to change the board, and to append that with `output`. There is no ticket if nothing has changed.
    pub fn try_change<T>(
        &self,
        output: &[Message<'_>],
        change: impl Fn(&mut Board) -> Result<T>,
    ) -> Result<Attempt<(T, Option<Ticket>)>> {
        let appender = self.writer.appender();
        loop {
            let epoch = self.epoch()?;
            if self.names.is_stale() {
                self.source.catch_up()?;
            }
            let mut guard = lock(&self.board);
            let board = match guard.take().filter(|_| !self.names.is_stale()) {
                Some(board) => guard.insert(board),
                None => match appender.watch(&self.names) {
                    Some(at) if at < self.source.log().visible().get() => continue,
                    Some(at) => return Ok(Attempt::Stalled(self.until_visible(at))),
                    None => guard.insert(self.load()?),
                },
            };
            // Notes that are left from a refused append go first, in a record of their own.
            let value =
                board.is_saved().then(|| change(board)).transpose().inspect_err(|_| board.roll_back())?;
            if board.is_saved() {
                let Some(value) = value else { continue };
                return Ok(Attempt::Appended((value, None)));
            }
            let output = if value.is_some() { output } else { &[] };
            let attempt = board.save(
                |changes| appender.try_jobs(&self.names, output, changes),
                |attempt| matches!(attempt, Ok(Some(Attempt::Appended(_)))),
            );
            drop(guard);
            match attempt? {
                Some(Attempt::Stalled(stall)) => return Ok(Attempt::Stalled(stall)),
                Some(attempt @ Attempt::Appended(receipt)) => {
                    appender.sequencer().announce(&attempt);
                    let ticket = appender.ticket(epoch, receipt);
                    if let Some(value) = value {
                        return Ok(Attempt::Appended((value, Some(ticket))));
                    }
                }
                None => {}
            }
        }
    }

    /// Blocks until another look is worthwhile, or until the deadline.
    pub fn wait(&self, idle: &Idle, deadline: Option<Instant>) {
        let _tailing = TailingReader::new(self.source.state());
        let due = self.time_until_due(idle).and_then(deadline_after);
        wait_any(self.targets(idle, u64::MAX), due.into_iter().chain(deadline).min());
    }

    /// As [`wait`](Self::wait), for a task.
    pub async fn wait_async(&self, idle: &Idle) -> Result<()> {
        let _tailing = TailingReader::new(self.source.state());
        let next_ring = self.alarm.rings.get() + 1;
        if let Some(due_ms) = idle.due_ms {
            self.alarm.set(due_ms, &self.clock, &self.source.log().offsets)?;
        }
        any_of(self.targets(idle, idle.due_ms.map_or(u64::MAX, |_| next_ring))).await;
        Ok(())
    }

    fn time_until_due(&self, idle: &Idle) -> Option<Duration> {
        idle.due_ms.map(|due_ms| sleep_until(due_ms, &self.clock))
    }

    fn signals(&self) -> [&Watermark; 4] {
        let [first, second, third] = self.topics.each_ref().map(|topic| &topic.notifications);
        [first, second, third, &self.names.changes]
    }

    fn targets<'a>(&'a self, idle: &'a Idle, ring: u64) -> [(&'a Watermark, u64); 7] {
        let signals = self.signals();
        let [first, second, third, changes] = std::array::from_fn(|at| (signals[at], idle.targets[at]));
        let offsets = &self.source.log().offsets;
        // This is closed when the epoch ends.
        let epoch = (offsets.acknowledged_in(&idle.epoch), u64::MAX);
        [first, second, third, changes, epoch, (offsets.stopped(), 1), (&self.alarm.rings, ring)]
    }

    fn epoch(&self) -> Result<Epoch> {
        if self.source.has_ended() { Err(self.source.end_error()) } else { self.writer.appender().epoch() }
    }

    fn load(&self) -> Result<Board> {
        let max_len = self.writer.sequencer().max_append().saturating_sub(state::OVERHEAD).min(MAX_RECORD);
        Board::load(self.source.state(), Arc::clone(&self.names), Arc::clone(&self.cached), max_len)
    }

    fn until_visible(&self, at: u64) -> Stall {
        let log = self.source.log();
        log.offsets.requested().advance(at + 1);
        if log.waits_for_sync { Stall::Unacknowledged(at + 1) } else { Stall::Staging(at + 1) }
    }
}
