//! Group commit around a peer that has one writer at a time. The first producer to join a group leads it: it waits
//! for the commit before it, commits the messages of all who have joined by then, and wakes them. So a producer
//! returns only after a commit that began after it joined.

use std::mem;
use std::sync::{Arc, Condvar, Mutex, OnceLock};
use std::time::Instant;

use crate::{Failure, Load, Peer, repeat};

pub trait Writer: Send {
    /// Appends `count` messages with this body, applies retention, and returns once the messages are durable.
    fn commit(&mut self, body: &[u8], count: u64) -> Result<(), Failure>;

    /// Commits again and again until `end`, and returns how many messages that made.
    fn commit_until(&mut self, body: &[u8], count: u64, end: Instant) -> Result<u64, Failure> {
        repeat(true, end, || self.commit(body, count).map(|()| count))
    }
}

pub struct GroupCommit<W> {
    load: Load,
    writer: Mutex<W>,
    next: Mutex<Group>,
    complete: Condvar,
}

#[derive(Default)]
struct Group {
    joined: u64,
    /// How many producers were waiting when the last commit ended. The leader gives them `batch_wait` to join.
    expected: u64,
    outcome: Arc<OnceLock<Result<(), String>>>,
}

impl<W: Writer> GroupCommit<W> {
    pub fn new(load: &Load, writer: W) -> Self {
        Self {
            load: load.clone(),
            writer: Mutex::new(writer),
            next: Mutex::default(),
            complete: Condvar::new(),
        }
    }

    fn append(&self, body: &[u8]) -> Result<(), Failure> {
        let mut next = self.next.lock().map_err(|_| "poisoned")?;
        next.joined += 1;
        let (leads, completes) = (next.joined == 1, next.joined == next.expected);
        let outcome = Arc::clone(&next.outcome);
        drop(next);
        if leads {
            outcome.get_or_init(|| self.lead(body).map_err(|error| error.to_string()));
        } else if completes {
            self.complete.notify_one();
        }
        Ok(outcome.wait().clone()?)
    }

    /// Every producer has the same body, so the leader's stands for all of them.
    fn lead(&self, body: &[u8]) -> Result<(), Failure> {
        let mut writer = self.writer.lock().map_err(|_| "poisoned")?;
        let next = self.next.lock().map_err(|_| "poisoned")?;
        let (mut next, _) = self
            .complete
            .wait_timeout_while(next, self.load.batch_wait, |next| next.joined < next.expected)
            .map_err(|_| "poisoned")?;
        let joined = mem::take(&mut *next).joined;
        drop(next);
        writer.commit(body, joined * self.load.in_flight)?;
        let mut next = self.next.lock().map_err(|_| "poisoned")?;
        next.expected = next.joined + joined;
        Ok(())
    }
}

impl<W: Writer> Peer for GroupCommit<W> {
    fn produce(&self, _: usize, body: &[u8], end: Instant) -> Result<u64, Failure> {
        if self.load.threads == 1 {
            return self.writer.lock().map_err(|_| "poisoned")?.commit_until(body, self.load.in_flight, end);
        }
        repeat(true, end, || self.append(body).map(|()| self.load.in_flight))
    }

    /// The writer does this as it commits.
    fn trim(&self) -> Result<(), Failure> {
        Ok(())
    }
}
