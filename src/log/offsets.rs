//! How far the log has got, and whether it has failed.
//!
//! | Offset | Means | Raised by |
//! |---|---|---|
//! | written | The record has its place in the log. | The sequencer |
//! | in file | It has left the write path's buffers, so it can be read through the mapping. | The write path |
//! | durable | A completed sync covers it. | The flusher |
//! | acknowledged | It will never be taken back. Tickets, readers, checkpoints and retention follow this one. | The flusher, or a replica's owner |
//!
//! Invariant: acknowledged ≤ durable ≤ in file ≤ written. Each only grows, and lies at the end of a whole append.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use super::replicated::{Replicated, unacknowledged};
use crate::io::Process;
use crate::mapped::LogProgress;
use crate::sync::{Stoppable, Waited, Watermark, any_of, deadline_after, wait_any};
use crate::{Error, Result};

/// How long a replica that does not lead waits to hear that a part of its log is acknowledged.
const FOLLOWERS_PATIENCE: Duration = Duration::from_secs(2);

/// The watermarks through which the threads of one log hand work to each other.
#[derive(Debug)]
pub struct Offsets {
    written: Watermark,
    /// `None` if the write path has no buffers, so that a record is in the file as soon as it is written.
    in_file: Option<Watermark>,
    durable: Watermark,
    requested: Watermark,
    lag_limit: Watermark,
    size_limit: Watermark,
    stopped: Watermark,
    /// A moving average of the bytes that one sync covers. It only steers warming, so `Relaxed` is enough.
    group_bytes: AtomicU64,
    /// How many appends there have been. It only steers the commit delay, so `Relaxed` is enough.
    appends: AtomicU64,
    failure: OnceLock<Error>,
    replicated: Option<Replicated>,
    process: Process,
}

impl Offsets {
    /// For a log that is durable up to `end`.
    pub fn new(end: u64, has_buffers: bool) -> Self {
        Self {
            written: Watermark::new(end),
            in_file: has_buffers.then(|| Watermark::new(end)),
            durable: Watermark::new(end),
            requested: Watermark::new(end),
            lag_limit: Watermark::new(0),
            size_limit: Watermark::new(0),
            stopped: Watermark::new(0),
            group_bytes: AtomicU64::new(0),
            appends: AtomicU64::new(0),
            failure: OnceLock::new(),
            replicated: None,
            process: Process::current(),
        }
    }

    /// For a replica's log, of which a part is acknowledged.
    pub fn of_replica(self, acknowledged: u64) -> Self {
        Self { replicated: Some(Replicated::new(acknowledged)), ..self }
    }

    pub fn replicated(&self) -> Option<&Replicated> {
        self.replicated.as_ref()
    }

    pub fn written(&self) -> &Watermark {
        &self.written
    }

    pub fn in_file(&self) -> &Watermark {
        self.in_file.as_ref().unwrap_or(&self.written)
    }

    pub fn durable(&self) -> &Watermark {
        &self.durable
    }

    /// In a log that has one copy, what is durable is acknowledged, and the two share a watermark.
    pub fn acknowledged(&self) -> &Watermark {
        self.replicated().map_or(&self.durable, Replicated::acknowledged)
    }

    /// Somebody waits for the log to be durable up to here, whatever the flush strategy.
    pub fn requested(&self) -> &Watermark {
        &self.requested
    }

    /// Appends wait while the end of what readers may see is at or above this. Dispatch raises it.
    pub fn lag_limit(&self) -> &Watermark {
        &self.lag_limit
    }

    /// Appends wait rather than take the log beyond this. Retention raises it.
    pub fn size_limit(&self) -> &Watermark {
        &self.size_limit
    }

    /// The process that has opened the store.
    pub fn process(&self) -> Process {
        self.process
    }

    /// Reaches 1 when the background threads must end.
    pub fn stopped(&self) -> &Watermark {
        &self.stopped
    }

    /// Reaches 1 when readers must stop waiting. That is later than the stop if a replica is being reopened.
    pub fn ended(&self) -> &Watermark {
        self.replicated().map_or(&self.stopped, Replicated::ended)
    }

    pub fn is_stopped(&self) -> bool {
        self.stopped.get() > 0
    }

    pub fn appends(&self) -> u64 {
        self.appends.load(Ordering::Relaxed)
    }

    /// Call it under the append lock.
    pub fn count_append(&self) {
        self.appends.store(self.appends() + 1, Ordering::Relaxed);
    }

    /// Records that a sync has made the log durable up to `end`, and wakes those who wait for that.
    pub fn set_durable(&self, end: u64) {
        let before = self.durable.get();
        debug_assert!(
            before <= end && end <= self.in_file().get(),
            "only what is in the file can be durable"
        );
        let average = (self.group_bytes() * 7 + (end - before)) / 8;
        self.group_bytes.store(average, Ordering::Relaxed);
        self.durable.advance(end);
    }

    /// Blocks until the log is durable up to `offset`, and asks for a sync if none is due.
    pub fn sync_to(&self, offset: u64) -> Result<()> {
        self.process.check()?;
        self.requested.advance(offset);
        match self.durable.wait(offset, None) {
            Waited::Reached => Ok(()),
            Waited::Closed | Waited::TimedOut => Err(self.stop_error()),
        }
    }

    /// Blocks until the log is acknowledged up to `offset`.
    pub fn flush_to(&self, offset: u64) -> Result<()> {
        let Some(replicated) = &self.replicated else { return self.sync_to(offset) };
        if replicated.is_leading() {
            replicated.lead().wait(offset, None);
        } else {
            wait_any(
                [(replicated.acknowledged(), offset), (&self.stopped, 1)],
                deadline_after(FOLLOWERS_PATIENCE),
            );
        }
        self.outcome(offset)
    }

    /// As [`flush_to`](Self::flush_to), for a task. On a replica that does not lead, it does not wait.
    pub async fn flush_to_async(&self, offset: u64) -> Result<()> {
        match &self.replicated {
            Some(replicated) => any_of([(&*replicated.lead(), offset)]).await,
            None => {
                self.requested.advance(offset);
                any_of([(&self.durable, offset)]).await
            }
        };
        self.outcome(offset)
    }

    /// How a wait for the acknowledged offset has ended.
    pub fn outcome(&self, offset: u64) -> Result<()> {
        if self.acknowledged().get() >= offset {
            return Ok(());
        }
        self.check()?;
        match &self.replicated {
            Some(replicated) if !self.is_stopped() || replicated.is_reopening() => Err(unacknowledged()),
            _ => Err(Error::closed()),
        }
    }

    /// Fails if the log is a replica's, and takes no appends now.
    #[inline]
    pub fn check_leads(&self) -> Result<()> {
        match &self.replicated {
            Some(replicated) if !self.is_stopped() || replicated.is_reopening() => replicated.refusal(),
            _ => Ok(()),
        }
    }

    /// Gives the error that stopped the log, if one has.
    pub fn check(&self) -> Result<()> {
        self.process.check()?;
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// The error for a wait that ended because the log has stopped.
    pub fn stop_error(&self) -> Error {
        self.check().and(self.check_leads()).err().unwrap_or_else(Error::closed)
    }
}

impl Stoppable for Offsets {
    fn stop(&self) {
        self.stopped.advance(1);
        for watermark in [&self.written, self.in_file(), &self.durable, &self.lag_limit, &self.size_limit] {
            watermark.close();
        }
        if let Some(replicated) = self.replicated().filter(|replicated| !replicated.is_reopening()) {
            replicated.end();
        }
    }

    /// Stops all writing for good. The first cause is the one that is reported.
    fn fail(&self, cause: Error) -> Error {
        let failure = self.failure.get_or_init(|| {
            let failure = cause.fatal();
            tracing::error!("{failure}");
            failure
        });
        self.stop();
        failure.clone()
    }
}

impl LogProgress for Offsets {
    fn written(&self) -> &Watermark {
        &self.written
    }

    fn durable(&self) -> &Watermark {
        &self.durable
    }

    fn stopped(&self) -> &Watermark {
        &self.stopped
    }

    fn group_bytes(&self) -> u64 {
        self.group_bytes.load(Ordering::Relaxed)
    }
}
