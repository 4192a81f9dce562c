//! How far the log has got, and whether it has failed.
//!
//! | Offset | Means | Raised by |
//! |---|---|---|
//! | written | The record has its place in the log. | The sequencer |
//! | in file | It has left the write path's buffers, so it can be read through the mapping. | The write path |
//! | durable | A completed sync covers it. | The flusher |
//! | acknowledged | It will never be taken back. Tickets, readers, checkpoints and retention follow this one. | The flusher, or the log's owner |
//!
//! Invariant: acknowledged ≤ durable ≤ in file ≤ written. Each lies at the end of a whole append. They only
//! grow, except that a truncation takes back what is not acknowledged.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use super::epoch::{Epoch, Epochs};
use crate::io::Process;
use crate::mapped::LogProgress;
use crate::sync::{Stoppable, Waited, Watermark, any_of, wait_any};
use crate::{Error, Result};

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
    restarts: Watermark,
    /// A moving average of the bytes that one sync covers. It only steers warming, so `Relaxed` is enough.
    span_bytes: AtomicU64,
    /// How many appends there have been. It only steers the commit delay, so `Relaxed` is enough.
    appends: AtomicU64,
    /// It is stored before the written offset is, which publishes it. See `mapped/recycle.rs`.
    unsalted_end: AtomicU64,
    /// Stored with `Release`, after the bytes of the append that starts there.
    overlap_end: AtomicU64,
    failure: OnceLock<Error>,
    /// `None` if what is durable is acknowledged.
    epochs: Option<Epochs>,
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
            restarts: Watermark::new(0),
            span_bytes: AtomicU64::new(0),
            appends: AtomicU64::new(0),
            unsalted_end: AtomicU64::new(0),
            overlap_end: AtomicU64::new(0),
            failure: OnceLock::new(),
            epochs: None,
            process: Process::current(),
        }
    }

    /// For a log that is acknowledged by an owner, and not by its syncs.
    pub fn with_epochs(self, epochs: Epochs) -> Self {
        Self { epochs: Some(epochs), ..self }
    }

    pub fn epochs(&self) -> Option<&Epochs> {
        self.epochs.as_ref()
    }

    pub fn has_owner(&self) -> bool {
        self.epochs.is_some()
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

    pub fn acknowledged(&self) -> &Watermark {
        self.epochs().map_or(&self.durable, Epochs::acknowledged)
    }

    /// The acknowledged offset as far as it vouches for the appends of one epoch. It is closed when that ends.
    pub fn acknowledged_in<'a>(&'a self, epoch: &'a Epoch) -> &'a Watermark {
        epoch.0.as_deref().unwrap_or(&self.durable)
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

    /// Counts the times that the log's end has been moved. A wait for an offset that is not acknowledged must watch this.
    pub fn restarts(&self) -> &Watermark {
        &self.restarts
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

    /// The end of the last append that recovery accepts only once the recycling marker vouches for it.
    pub fn unsalted_end(&self) -> u64 {
        self.unsalted_end.load(Ordering::Relaxed)
    }

    /// Call it under the append lock.
    pub fn note_unsalted(&self, end: u64) {
        self.unsalted_end.store(end, Ordering::Relaxed);
    }

    /// The last end of an append whose block or folio has been filled by the next append. A span that ends there leaves
    /// the tail's own alone. See `SegmentWriter::overlap_unit`.
    pub fn overlap_end(&self) -> u64 {
        self.overlap_end.load(Ordering::Acquire)
    }

    /// Call it under the append lock.
    pub fn note_overlap_end(&self, end: u64) {
        self.overlap_end.store(end, Ordering::Release);
    }

    /// Records that a sync has made the log durable up to `end`, and wakes those who wait for that.
    pub fn set_durable(&self, end: u64) {
        let before = self.durable.get();
        debug_assert!(
            before <= end && end <= self.in_file().get(),
            "only what is in the file can be durable"
        );
        let average = (self.span_bytes() * 7 + (end - before)) / 8;
        self.span_bytes.store(average, Ordering::Relaxed);
        self.durable.advance(end);
    }

    /// Makes `end` the log's end. All must be durable, and no append may go in meanwhile.
    pub fn restart_at(&self, end: u64) {
        for watermark in [&self.requested, &self.durable, self.in_file(), &self.written] {
            watermark.set(end);
        }
        self.unsalted_end.fetch_min(end, Ordering::Relaxed);
        self.overlap_end.store(0, Ordering::Release);
        self.restarts.bump();
    }

    /// Blocks until all that has been written is durable, and asks for a sync if none is due.
    pub fn sync(&self) -> Result<()> {
        self.process.check()?;
        // A truncation syncs the log first.
        let next_restart = (&self.restarts, self.restarts.get() + 1);
        let end = self.written.get();
        self.requested.advance(end);
        match wait_any([(&self.durable, end), next_restart], None) {
            Waited::Reached => Ok(()),
            Waited::Closed | Waited::TimedOut => Err(self.stop_error()),
        }
    }

    /// Blocks until the log is acknowledged up to `offset`, or to its end if that comes first.
    pub fn flush_to(&self, offset: u64) -> Result<()> {
        self.process.check()?;
        let Some((epoch, end)) = self.request(offset) else { return Ok(()) };
        self.acknowledged_in(&epoch).wait(end, None);
        self.outcome(&epoch, end)
    }

    /// As [`flush_to`](Self::flush_to), for a task.
    pub async fn flush_to_async(&self, offset: u64) -> Result<()> {
        let Some((epoch, end)) = self.request(offset) else { return Ok(()) };
        any_of([(self.acknowledged_in(&epoch), end)]).await;
        self.outcome(&epoch, end)
    }

    /// Asks for a sync, and says what to wait for. `None` if that is acknowledged already.
    fn request(&self, offset: u64) -> Option<(Epoch, u64)> {
        let epoch = self.epoch();
        let end = offset.min(self.written.get());
        if self.acknowledged().get() >= end {
            return None;
        }
        self.requested.advance(end);
        Some((epoch, end))
    }

    /// The latest epoch. Take it before the append that is to be waited for.
    #[inline]
    pub fn epoch(&self) -> Epoch {
        match self.epochs() {
            Some(epochs) => epochs.latest(),
            None => Epoch(None),
        }
    }

    /// Fails if no epoch is taking appends, in a log that has not stopped.
    #[inline]
    pub fn check_epoch(&self) -> Result<()> {
        match self.epochs() {
            Some(epochs) if !self.is_stopped() => epochs.check(),
            _ => Ok(()),
        }
    }

    /// How a wait for an append that ends at `end` has ended.
    pub fn outcome(&self, epoch: &Epoch, end: u64) -> Result<()> {
        if self.acknowledged_in(epoch).get() >= end {
            return Ok(());
        }
        self.check()?;
        Err(self.epochs().filter(|_| !self.is_stopped()).map_or_else(Error::closed, Epochs::in_doubt))
    }

    /// Gives the error that stopped the log, if one has.
    #[inline(always)]
    pub fn check(&self) -> Result<()> {
        self.process.check()?;
        match self.failure.get() {
            Some(failure) => failure.again(),
            None => Ok(()),
        }
    }

    /// As [`check`](Self::check), and it also fails once the log is being closed.
    pub fn check_running(&self) -> Result<()> {
        self.check()?;
        if self.is_stopped() { Err(Error::closed()) } else { Ok(()) }
    }

    /// The error for a wait that ended because the log has stopped.
    pub fn stop_error(&self) -> Error {
        self.check().err().unwrap_or_else(Error::closed)
    }
}

impl Stoppable for Offsets {
    fn stop(&self) {
        self.stopped.advance(1);
        for watermark in [&self.written, self.in_file(), &self.durable, &self.lag_limit, &self.size_limit] {
            watermark.close();
        }
        if let Some(epochs) = self.epochs() {
            epochs.suspend();
            epochs.acknowledged().close();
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

    fn restarts(&self) -> &Watermark {
        &self.restarts
    }

    fn span_bytes(&self) -> u64 {
        self.span_bytes.load(Ordering::Relaxed)
    }
}
