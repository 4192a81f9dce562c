//! The handle through which workers claim jobs.

use std::fmt;
use std::sync::{Arc, OnceLock};
use std::task::Poll;
use std::time::{Duration, Instant};

use super::board::{Fate, Lease};
use super::copies;
use super::engine::{Engine, Found, Idle};
use super::job::{Holder, Job};
use super::options::WorkOptions;
use super::picking::Amount;
use crate::format::broker_topics::DEAD_LETTER_PREFIX;
use crate::format::{names, validate};
use crate::log::Attempt;
use crate::sync::{deadline_after, lock};
use crate::{Error, ErrorKind, Message, Result, Store, Ticket};

/// The messages of one topic, as jobs that the workers of one group share. From [`Store::work_queue`].
///
/// It is cheap to clone, can be shared between threads, and keeps the store open. A job is handed out only once its claim is
/// acknowledged, so each claim waits for a sync, even one that does not wait for a job. Claim many at once to share that.
///
/// A claim fails as [`Store::append`] does, or with [`Damaged`](ErrorKind::Damaged) if a job cannot be read. One that
/// waits ends with [`Closed`](ErrorKind::Closed) when the store is closed, and with [`NotLeader`](ErrorKind::NotLeader) when
/// its node loses the lead. One that gives up while [`max_open`](WorkOptions::max_open) keeps jobs back gives
/// [`WouldBlock`](ErrorKind::WouldBlock).
#[derive(Clone)]
pub struct WorkQueue {
    pub(super) store: Store,
    pub(super) engine: Arc<Engine>,
    /// That of the group's dead letters, which is kept from its first use on.
    pub(super) of_dead_letters: OnceLock<Arc<Engine>>,
    options: Arc<WorkOptions>,
}

/// The outcome of one look for jobs.
#[derive(Debug)]
pub(crate) enum Look {
    /// They may be handed out once the ticket is ready. Until then, dropping them gives them back.
    Jobs(Vec<Job>, Ticket),
    Again,
    None(Idle),
}

impl Store {
    /// The work queue in which a group shares a topic's messages. The group goes on from its positions, if it has any, and
    /// from now on [retention by consumption](crate::Options::retention_consumed) keeps its unfinished jobs.
    ///
    /// Saving a position for the group, as [`move_group`](Self::move_group) does, ends its leases in that queue. One that a
    /// read-only store saves counts only if no handle of this work queue is open.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for an illegal name or option. A group's name follows the rules for a topic's,
    /// and may have 122 bytes, or 247 together with the topic's. Otherwise as [`append`](Self::append), but a node that does not lead gives the handle too.
    pub fn work_queue(&self, group: &str, topic: &str, options: WorkOptions) -> Result<WorkQueue> {
        // The names of the topics for dead letters and for retries must be legal too.
        names::check_name("group", group, names::MAX_TOPIC - DEAD_LETTER_PREFIX.len())?;
        if self.source().state().topics().get(topic).is_none_or(|topic| lock(&topic.queues).is_empty()) {
            validate::check_topic(topic)?;
        }
        let [_, retries, _] = copies::job_topics(group, topic);
        if let Some(excess @ 1..) = retries.len().checked_sub(names::MAX_RETRY_TOPIC) {
            return Err(Error::invalid(format!(
                "the names of the group and the topic have {excess} bytes too many together"
            )));
        }
        let queue = self.work_queue_as_it_is(group, topic, options)?;
        loop {
            match queue.look(0, 0) {
                Ok(Look::Again) => {}
                Err(error) if error.kind() != ErrorKind::NotLeader => return Err(error),
                _ => return Ok(queue),
            }
        }
    }

    /// As [`work_queue`](Self::work_queue), but it neither reads nor writes. A new group begins with its first claim.
    pub(crate) fn work_queue_as_it_is(
        &self,
        group: &str,
        topic: &str,
        options: WorkOptions,
    ) -> Result<WorkQueue> {
        names::check_position(group, topic, 0)?;
        options.validate()?;
        let engine = self.engine(group, topic)?;
        Ok(WorkQueue {
            store: self.clone(),
            engine,
            of_dead_letters: OnceLock::new(),
            options: Arc::new(options),
        })
    }

    pub(super) fn engine(&self, group: &str, topic: &str) -> Result<Arc<Engine>> {
        Ok(self.inner.engines.get(self.source(), self.writer()?, &self.options().clock, group, topic))
    }
}

#[allow(clippy::missing_errors_doc, reason = "the type's own documentation has them")]
impl WorkQueue {
    /// The next job, waiting as long as it takes.
    pub fn claim(&self) -> Result<Job> {
        self.claim_many(1, Duration::MAX)?.pop().ok_or_else(Error::closed)
    }

    /// The next job, or `None` if none is ready now.
    pub fn try_claim(&self) -> Result<Option<Job>> {
        Ok(self.claim_many(1, Duration::ZERO)?.pop())
    }

    /// Up to `max` of the jobs that are ready, or none if none comes in time. `Duration::ZERO` only tries, and `Duration::MAX`
    /// waits as long as it takes. One claim gives some thousands at most.
    pub fn claim_many(&self, max: usize, timeout: Duration) -> Result<Vec<Job>> {
        let deadline = deadline_after(timeout);
        let is_over = || deadline.is_some_and(|deadline| deadline <= Instant::now());
        loop {
            match self.look(check_count(max)?, usize::MAX)? {
                Look::Jobs(jobs, ticket) => return ticket.wait().map(|_| hand_out(jobs)),
                Look::Again if is_over() && !timeout.is_zero() => return Ok(Vec::new()),
                Look::Again => {}
                Look::None(idle) if is_over() => {
                    return idle.refusal.map_or(Ok(Vec::new()), Err);
                }
                Look::None(idle) => self.engine.wait(&idle, deadline),
            }
        }
    }

    /// As [`claim`](Self::claim), awaited on any executor. Dropping the future loses no job, and uses up no attempt.
    pub async fn claim_async(&self) -> Result<Job> {
        self.claim_many_async(1).await?.pop().ok_or_else(Error::closed)
    }

    /// As [`claim_async`](Self::claim_async), for 1 to `max` jobs.
    pub async fn claim_many_async(&self, max: usize) -> Result<Vec<Job>> {
        let amount = Amount { count: check_count(max)?, bytes: usize::MAX };
        loop {
            match self.engine.back_pressure().retry_async(|| self.try_look(amount)).await? {
                Look::Jobs(jobs, ticket) => return ticket.await.map(|_| hand_out(jobs)),
                Look::Again => let_others_run().await,
                Look::None(idle) => self.wait_async(&idle).await?,
            }
        }
    }

    /// As [`Job::ack_with`], for several jobs in one record. If one is no longer held, none is acknowledged, and the others
    /// are [released](Job::release). There must be at least one job, and no more than one claim can give.
    pub fn ack_all(&self, jobs: Vec<Job>, output: &[Message<'_>]) -> Result<Ticket> {
        let leases = self.leases_of(&jobs)?;
        let ticket =
            self.engine.back_pressure().retry(|| self.engine.try_settle(&leases, Fate::Done, output));
        jobs.into_iter().for_each(|job| job.end(&ticket));
        ticket
    }

    /// As [`ack_all`](Self::ack_all), but under back-pressure it awaits room.
    pub async fn ack_all_async(&self, jobs: Vec<Job>, output: &[Message<'_>]) -> Result<Ticket> {
        let leases = self.leases_of(&jobs)?;
        let attempt = || self.engine.try_settle(&leases, Fate::Done, output);
        let ticket = self.engine.back_pressure().retry_async(attempt).await;
        jobs.into_iter().for_each(|job| job.end(&ticket));
        ticket
    }

    /// Looks once for up to `count` jobs, and stops when they have `bytes`. It blocks only under back-pressure.
    pub(crate) fn look(&self, count: usize, bytes: usize) -> Result<Look> {
        self.engine.back_pressure().retry(|| self.try_look(Amount { count, bytes }))
    }

    pub(crate) async fn wait_async(&self, idle: &Idle) -> Result<()> {
        self.engine.wait_async(idle).await
    }

    fn try_look(&self, amount: Amount) -> Result<Attempt<Look>> {
        let to_job = |claimed| Job::new(&self.engine, &self.options, claimed);
        Ok(Attempt::Appended(match self.engine.try_claim(&self.options, amount)? {
            Attempt::Stalled(stall) => return Ok(Attempt::Stalled(stall)),
            Attempt::Appended(Found::Jobs(jobs, ticket)) => {
                Look::Jobs(jobs.into_iter().map(to_job).collect(), ticket)
            }
            Attempt::Appended(Found::Again) => Look::Again,
            Attempt::Appended(Found::None(idle)) => Look::None(idle),
        }))
    }

    fn leases_of(&self, jobs: &[Job]) -> Result<Vec<Lease>> {
        if !jobs.iter().all(|job| Arc::ptr_eq(&job.engine, &self.engine)) {
            return Err(Error::invalid("a job is of another group, topic or store than this work queue"));
        }
        Ok(jobs.iter().map(Job::lease).collect())
    }
}

impl fmt::Debug for WorkQueue {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let names = &self.engine.names;
        f.debug_struct("WorkQueue")
            .field("group", &names.group)
            .field("topic", &names.topics[0])
            .finish_non_exhaustive()
    }
}

fn check_count(max: usize) -> Result<usize> {
    if max == 0 { Err(Error::invalid("a claim must ask for at least one job")) } else { Ok(max) }
}

fn hand_out(mut jobs: Vec<Job>) -> Vec<Job> {
    jobs.iter_mut().for_each(|job| job.holder = Holder::Worker);
    jobs
}

async fn let_others_run() {
    let mut has_yielded = false;
    std::future::poll_fn(|context| {
        if std::mem::replace(&mut has_yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await
}
