//! A worker on each node, all of one group. They judge that no job is lost, held twice, or given again once it is done.

use std::collections::BTreeMap;
use std::pin::Pin;
use std::task::{Context, Poll, Waker};
use std::time::Duration;

use crate::{Job, Message, Result, Store, WorkOptions};

const LEASE_MS: i64 = 150;
/// With more than this many unfinished, no job is sent.
const MAX_OPEN: usize = 12;

type Task = Pin<Box<dyn Future<Output = Result<Outcome>> + Send>>;

/// A send, a claim, and acknowledgements with their attempts.
type OnNode = (Option<Task>, Option<Task>, Vec<(u32, Task)>);

enum Outcome {
    Sent(u64, u64),
    Claimed(Vec<Job>),
    Done(u64),
}

#[derive(Default)]
struct Seen {
    /// Its log offset, once its append is acknowledged.
    at: Option<u64>,
    /// The end of the lease of each attempt.
    leases: BTreeMap<u32, i64>,
    /// The attempts whose acknowledgements have been tried.
    tried: Vec<u32>,
    /// The attempt whose acknowledgement is confirmed.
    done_by: Option<u32>,
}

#[derive(Default)]
pub struct Workers {
    /// Some faults try a copy of the cluster, whose workers must not meet these jobs.
    topic: String,
    jobs: Vec<Seen>,
    tasks: BTreeMap<u64, OnNode>,
    /// The highest start that a node's log has had.
    expired_before: u64,
    is_finishing: bool,
}

fn poll(task: &mut Task) -> Poll<Result<Outcome>> {
    task.as_mut().poll(&mut Context::from_waker(Waker::noop()))
}

fn number(job: &Job) -> u64 {
    u64::from_be_bytes(*job.body().first_chunk().unwrap())
}

impl Workers {
    pub fn forget(&mut self, node: u64) {
        self.tasks.remove(&node);
    }

    pub fn confirmed(&self) -> usize {
        self.jobs.iter().filter(|job| job.done_by.is_some()).count()
    }

    /// Sends no more, and says whether a worker has finished each job that is acknowledged and has not expired.
    pub fn finish(&mut self) -> bool {
        self.is_finishing = true;
        self.open() == 0
    }

    fn open(&self) -> usize {
        self.jobs.iter().filter(|job| job.at >= Some(self.expired_before) && job.tried.is_empty()).count()
    }

    /// One step on a node. It never waits.
    pub fn step(&mut self, node: u64, store: &Store, sends: bool) {
        if self.topic.is_empty() {
            self.topic = format!("jobs{}", fastrand::u32(..));
        }
        self.expired_before = self.expired_before.max(store.stats().min_offset.0);
        let (mut send, mut claim, mut acks) = self.tasks.remove(&node).unwrap_or_default();
        let leads = store.source().log().offsets.check_epoch().is_ok();
        if send.is_none() && leads && sends && !self.is_finishing && self.open() < MAX_OPEN {
            let (store, topic, number) = (store.clone(), self.topic.clone(), self.jobs.len() as u64);
            self.jobs.push(Seen::default());
            send = Some(Box::pin(async move {
                let (body, key) = (number.to_be_bytes(), (number % 5).to_string());
                let ticket = store.append_async(Message::new(&topic, &body).key(&key)).await?;
                Ok(Outcome::Sent(number, ticket.await?.offset.0))
            }));
        }
        if claim.is_none() && leads {
            let lease = Duration::from_millis(LEASE_MS as u64);
            let options = WorkOptions::default().lease(lease);
            // An acknowledgement that is refused counts as a failure, which ends the lease.
            let options = options.back_off(lease, lease);
            let queue =
                store.work_queue_as_it_is("g", &self.topic, options.max_attempts(u32::MAX).ordered(true));
            claim = Some(Box::pin(async move { Ok(Outcome::Claimed(queue?.claim_many_async(3).await?)) }));
        }
        for slot in [&mut send, &mut claim] {
            let Some(Poll::Ready(outcome)) = slot.as_mut().map(poll) else { continue };
            *slot = None;
            match outcome {
                Ok(Outcome::Sent(number, at)) => self.jobs[number as usize].at = Some(at),
                Ok(Outcome::Claimed(jobs)) => acks.extend(jobs.into_iter().filter_map(|job| self.work(job))),
                _ => {}
            }
        }
        acks.retain_mut(|(attempt, task)| {
            let outcome = poll(task);
            if let Poll::Ready(Ok(Outcome::Done(number))) = outcome {
                let job = &mut self.jobs[number as usize];
                assert_eq!(job.done_by.replace(*attempt), None, "job {number} is done twice");
                assert_eq!(job.leases.keys().last(), Some(&*attempt), "job {number} was given again");
            }
            outcome.is_pending()
        });
        self.tasks.insert(node, (send, claim, acks));
    }

    /// Acknowledges a job, or now and then hangs on to it.
    fn work(&mut self, job: Job) -> Option<(u32, Task)> {
        let (number, attempt, until_ms) = (number(&job), job.attempt(), job.lease_until_ms());
        let seen = &mut self.jobs[number as usize];
        assert!(seen.done_by.is_none_or(|last| last > attempt), "job {number} has come back");
        assert_eq!(seen.leases.insert(attempt, until_ms), None, "job {number} has attempt {attempt} twice");
        let ends = Vec::from_iter(seen.leases.values());
        assert!(
            ends.is_sorted_by(|a, b| **a <= **b - LEASE_MS),
            "two workers have held job {number}: {ends:?}"
        );
        if !self.is_finishing && fastrand::u8(..8) == 0 {
            job.forget();
            return None;
        }
        seen.tried.push(attempt);
        Some((
            attempt,
            Box::pin(async move { job.ack_async(&[]).await?.await.map(|_| Outcome::Done(number)) }),
        ))
    }
}
