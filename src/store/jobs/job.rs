//! A job in a worker's hands.

use std::fmt::{self, Display};
use std::sync::Arc;
use std::time::Duration;

use super::board::{Fate, Lease};
use super::engine::Engine;
use super::options::{WorkOptions, check_lease, later_ms};
use super::picking::Claimed;
use crate::log::Attempt;
use crate::{ErrorKind, Message, Record, Result, Ticket};

/// A message that one worker has claimed, for the length of its lease. From a [`WorkQueue`](crate::WorkQueue).
///
/// Dropping it counts as a failure, so the job comes again after its back-off. It keeps the store open.
///
/// Each call gives [`Conflict`](crate::ErrorKind::Conflict) and writes nothing if the job is no longer this worker's: its
/// lease has ended and another worker has claimed it or made it a dead letter, or its group has been moved or deleted. Otherwise they fail as
/// [`Store::append`](crate::Store::append) does, and the job has then failed with that error.
#[must_use = "a job that is dropped has failed, and comes again"]
pub struct Job {
    pub(super) engine: Arc<Engine>,
    options: Arc<WorkOptions>,
    claimed: Claimed,
    pub(super) holder: Holder,
}

/// It says what dropping the job means.
#[derive(Clone, Copy, PartialEq, Eq)]
pub(super) enum Holder {
    /// No worker has seen it, so the attempt does not count.
    Store,
    Worker,
    /// It has been decided on, or is held elsewhere.
    Nobody,
}

#[allow(clippy::missing_errors_doc, reason = "the type's own documentation has them")]
impl Job {
    pub(super) fn new(engine: &Arc<Engine>, options: &Arc<WorkOptions>, claimed: Claimed) -> Self {
        Self { engine: Arc::clone(engine), options: Arc::clone(options), claimed, holder: Holder::Store }
    }

    /// The job's message. One that was [put back](crate::WorkQueue::put_back) is a copy, in the group's retry topic.
    pub fn record(&self) -> &Record {
        &self.claimed.record
    }

    /// The body of that message.
    pub fn body(&self) -> &[u8] {
        self.claimed.record.body()
    }

    /// How often the job has been claimed, with this time. It starts at 1.
    pub fn attempt(&self) -> u32 {
        self.claimed.attempts
    }

    /// When the lease ends, in Unix milliseconds.
    pub fn lease_until_ms(&self) -> i64 {
        self.claimed.lease.until_ms
    }

    /// Says that the job is done. Once the ticket is ready, it never comes again. A worker need not wait for that, if it
    /// can bear to do the job once more after a crash.
    pub fn ack(self) -> Result<Ticket> {
        self.ack_with(&[])
    }

    /// As [`ack`](Self::ack), and appends the job's output, which may be for any topics and may be timed. A crash keeps both
    /// or neither, so the output is stored exactly once.
    pub fn ack_with(self, output: &[Message<'_>]) -> Result<Ticket> {
        let ticket = self.engine.back_pressure().retry(|| self.try_settle(Fate::Done, output));
        self.settled(ticket)
    }

    /// As [`ack_with`](Self::ack_with), but under back-pressure it awaits room. The output may be empty.
    pub async fn ack_async(self, output: &[Message<'_>]) -> Result<Ticket> {
        let ticket = self.engine.back_pressure().retry_async(|| self.try_settle(Fate::Done, output)).await;
        self.settled(ticket)
    }

    /// Has the job come again after its back-off. After its last attempt it becomes a dead letter instead, with the
    /// first 1,000 characters of the error, or 20 if no more fit.
    pub fn fail(self, error: impl Display) -> Result<Ticket> {
        self.fail_blocking(&error.to_string(), None)
    }

    /// As [`fail`](Self::fail), with this delay in place of the back-off.
    pub fn fail_after(self, error: impl Display, delay: Duration) -> Result<Ticket> {
        self.fail_blocking(&error.to_string(), Some(delay))
    }

    /// As [`fail`](Self::fail) or [`fail_after`](Self::fail_after), but under back-pressure it awaits room.
    pub async fn fail_async(self, error: &str, delay: Option<Duration>) -> Result<Ticket> {
        let ticket = self.engine.back_pressure().retry_async(|| self.try_fail(error, delay)).await;
        self.settled(ticket)
    }

    /// Gives the job back untried, as a worker does that is stopping. It can be claimed at once, and this attempt does not count.
    pub fn release(self) -> Result<Ticket> {
        let ticket = self.engine.back_pressure().retry(|| self.try_settle(Fate::Released, &[]));
        self.settled(ticket)
    }

    /// Has the lease end this long from now, and blocks until that is acknowledged. After an error the job is still in hand.
    pub fn extend(&mut self, lease: Duration) -> Result<()> {
        let until_ms = self.end_of(lease)?;
        let ticket = self.engine.back_pressure().retry(|| self.try_settle(Fate::HeldUntil(until_ms), &[]))?;
        self.claimed.lease.until_ms = until_ms;
        ticket.wait().map(drop)
    }

    /// As [`extend`](Self::extend), awaited on any executor.
    pub async fn extend_async(&mut self, lease: Duration) -> Result<()> {
        let until_ms = self.end_of(lease)?;
        let attempt = || self.try_settle(Fate::HeldUntil(until_ms), &[]);
        let ticket = self.engine.back_pressure().retry_async(attempt).await?;
        self.claimed.lease.until_ms = until_ms;
        ticket.await.map(drop)
    }

    pub(crate) fn lease(&self) -> Lease {
        self.claimed.lease
    }

    /// Leaves the job to whoever has its lease.
    #[cfg(any(test, feature = "server"))]
    pub(crate) fn forget(mut self) {
        self.holder = Holder::Nobody;
    }

    fn end_of(&self, lease: Duration) -> Result<i64> {
        check_lease(lease).map(|()| later_ms(self.engine.clock.now_ms(), lease))
    }

    fn fail_blocking(self, error: &str, delay: Option<Duration>) -> Result<Ticket> {
        let ticket = self.engine.back_pressure().retry(|| self.try_fail(error, delay));
        self.settled(ticket)
    }

    fn try_settle(&self, fate: Fate, output: &[Message<'_>]) -> Result<Attempt<Ticket>> {
        self.engine.try_settle(&[self.lease()], fate, output)
    }

    fn try_fail(&self, error: &str, delay: Option<Duration>) -> Result<Attempt<Ticket>> {
        self.engine.try_fail(&self.claimed, &self.options, error, delay)
    }

    fn settled(self, ticket: Result<Ticket>) -> Result<Ticket> {
        self.end(&ticket);
        ticket
    }

    /// Ends the job as the outcome of an attempt to decide on it calls for.
    pub(super) fn end(mut self, outcome: &Result<Ticket>) {
        match outcome {
            Ok(_) => self.holder = Holder::Nobody,
            // This job may still be held, if it was acknowledged together with one that is not. An error with bounds is the output's.
            Err(error) if error.kind() == ErrorKind::Conflict && error.bounds().is_none() => {
                self.give_up(None)
            }
            Err(error) => self.give_up(Some(&error.to_string())),
        }
    }

    /// Fails the job, or without an error releases it. It does not wait, and at worst the job comes again when its lease ends.
    fn give_up(&mut self, error: Option<&str>) {
        self.holder = Holder::Nobody;
        let attempt = match error {
            Some(error) => self.try_fail(error, None),
            None => self.try_settle(Fate::Released, &[]),
        };
        if !matches!(attempt, Ok(Attempt::Stalled(_))) {
            return;
        }
        if error.is_none() {
            self.engine.note(self.lease(), Fate::Released);
        } else if self.attempt() < self.options.max_attempts {
            let until_ms = later_ms(self.engine.clock.now_ms(), self.options.delay_after(self.attempt()));
            self.engine.note(self.lease(), Fate::WaitsUntil(until_ms));
        }
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        match self.holder {
            Holder::Nobody => {}
            Holder::Store => self.give_up(None),
            Holder::Worker if std::thread::panicking() => self.give_up(Some("its worker panicked")),
            Holder::Worker => self.give_up(Some("its worker dropped it")),
        }
    }
}

impl fmt::Debug for Job {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Job")
            .field("record", self.record())
            .field("attempt", &self.attempt())
            .finish_non_exhaustive()
    }
}
