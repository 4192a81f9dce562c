//! Why an append cannot go ahead yet, and waiting until it is worth trying again.
//!
//! An attempt to append never waits. It returns a [`Stall`], and the caller waits outside every lock.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::attempt::{Attempt, Stall};
use crate::log::Offsets;
use crate::mapped::SegmentPool;
use crate::sync::{Waited, Watermark, any_of, deadline_after, lock, wait_any};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub struct BackPressure {
    offsets: Arc<Offsets>,
    pool: Arc<SegmentPool>,
    segment_timeout: Duration,
    /// The error that appends get for now, such as a full disk.
    refusal: Mutex<Option<Error>>,
    /// Mirrors `refusal`, so that appends can skip its lock.
    refusing: AtomicBool,
    /// Counts the times that a refusal was set. It wakes the appends that are held back.
    refusals: Watermark,
    /// Statistics only.
    stalls: AtomicU64,
    /// Whether the last wait was for a segment. It only chooses an error, so `Relaxed` is enough.
    lacks_segment: AtomicBool,
}

impl BackPressure {
    pub fn new(offsets: Arc<Offsets>, pool: Arc<SegmentPool>, segment_timeout: Duration) -> Self {
        Self {
            offsets,
            pool,
            segment_timeout,
            refusal: Mutex::new(None),
            refusing: AtomicBool::new(false),
            refusals: Watermark::new(0),
            stalls: AtomicU64::new(0),
            lacks_segment: AtomicBool::new(false),
        }
    }

    /// Makes appends fail with this error for now. `None` accepts them again.
    pub fn refuse(&self, refusal: Option<Error>) {
        let refusing = refusal.is_some();
        let mut current = lock(&self.refusal);
        self.refusing.store(refusing, Ordering::Relaxed);
        *current = refusal;
        drop(current);
        if refusing {
            self.wake();
        }
    }

    /// Has the appends that are held back try again, so that they learn of a refusal.
    pub fn wake(&self) {
        self.refusals.bump();
    }

    #[inline(always)]
    pub fn check_refusal(&self) -> Result<()> {
        if self.refusing.load(Ordering::Relaxed) { self.refusal() } else { Ok(()) }
    }

    #[cold]
    fn refusal(&self) -> Result<()> {
        lock(&self.refusal).clone().map_or(Ok(()), Err)
    }

    /// How many appends have had to wait, or would have had to.
    pub fn stalls(&self) -> u64 {
        self.stalls.load(Ordering::Relaxed)
    }

    #[cfg(feature = "server")]
    pub fn lacks_segment(&self) -> bool {
        self.lacks_segment.load(Ordering::Relaxed)
    }

    /// Repeats an attempt to append until it has gone in, and blocks in between.
    pub fn retry<T>(&self, attempt: impl Fn() -> Result<Attempt<T>>) -> Result<T> {
        let mut held = None;
        loop {
            let next_refusal = self.refusals.get() + 1;
            match attempt()? {
                Attempt::Appended(receipt) => return Ok(receipt),
                Attempt::Stalled(stall) => {
                    held.get_or_insert_with(|| self.hold_back()).wait(stall, next_refusal)?
                }
            }
        }
    }

    /// As [`retry`](Self::retry), but it awaits room. The library has no timer, so this has no timeout.
    pub async fn retry_async<T>(&self, attempt: impl Fn() -> Result<Attempt<T>>) -> Result<T> {
        let mut held = None;
        loop {
            let next_refusal = self.refusals.get() + 1;
            match attempt()? {
                Attempt::Appended(receipt) => return Ok(receipt),
                Attempt::Stalled(stall) => {
                    held.get_or_insert_with(|| self.hold_back()).wait_async(stall, next_refusal).await?;
                }
            }
        }
    }

    /// The outcome of an attempt for a caller that does not wait.
    pub fn without_retry<T>(&self, attempt: Attempt<T>) -> Result<T> {
        match attempt {
            Attempt::Appended(receipt) => Ok(receipt),
            Attempt::Stalled(stall) => Err(self.hold_back().would_block(stall)),
        }
    }

    /// Counts an append that has stalled, and returns the state for its waits.
    fn hold_back(&self) -> HeldBack<'_> {
        self.stalls.fetch_add(1, Ordering::Relaxed);
        HeldBack { pressure: self, segment_deadline: None }
    }
}

/// One append that has stalled, perhaps several times.
struct HeldBack<'a> {
    pressure: &'a BackPressure,
    /// Set by the first wait for a segment. The inner `None` is a timeout too long for the clock.
    segment_deadline: Option<Option<Instant>>,
}

impl HeldBack<'_> {
    /// The error for a caller that does not wait.
    fn would_block(&self, stall: Stall) -> Error {
        let cause = match stall {
            Stall::Unsynced(_) => "too much of the log is unsynced",
            Stall::Unacknowledged(_) => "too much of the log is not on a majority yet",
            Stall::Lagging(_) => "dispatch, or the checkpoint that it waits for, is too far behind",
            Stall::Oversize(_) => "retention has yet to make room",
            Stall::Staging(_) => "the staging buffers are full",
            Stall::Segment(_) => "the next segment is not ready",
            Stall::Warming(_) => "the pages at the tail are being prepared",
        };
        Error::new(ErrorKind::WouldBlock, format!("the append would block: {cause}"))
    }

    /// Blocks until the append is worth trying again. `next_refusal` must have been read before the attempt, so that
    /// a refusal which comes after that ends the wait.
    fn wait(&mut self, stall: Stall, next_refusal: u64) -> Result<()> {
        let BackPressure { offsets, segment_timeout, .. } = self.pressure;
        let deadline = match stall {
            Stall::Segment(_) => {
                *self.segment_deadline.get_or_insert_with(|| deadline_after(*segment_timeout))
            }
            _ => None,
        };
        match wait_any(self.targets(stall, next_refusal), deadline) {
            Waited::Reached => Ok(()),
            Waited::TimedOut => {
                let text = format!("the next segment was not ready within {segment_timeout:?}");
                Err(Error::new(ErrorKind::SegmentTimeout, text))
            }
            Waited::Closed => {
                // The allocator closes its watermark as it ends, just before its failure is recorded.
                offsets.stopped().wait(1, None);
                Err(offsets.stop_error())
            }
        }
    }

    /// As [`wait`](Self::wait), for a task.
    async fn wait_async(&self, stall: Stall, next_refusal: u64) -> Result<()> {
        let offsets = &self.pressure.offsets;
        if any_of(self.targets(stall, next_refusal)).await == Waited::Reached {
            return Ok(());
        }
        any_of([(offsets.stopped(), 1)]).await;
        Err(offsets.stop_error())
    }

    fn targets(&self, stall: Stall, next_refusal: u64) -> [(&Watermark, u64); 2] {
        let BackPressure { offsets, pool, refusals, lacks_segment, .. } = self.pressure;
        lacks_segment.store(matches!(stall, Stall::Segment(_)), Ordering::Relaxed);
        let room = match stall {
            Stall::Unsynced(target) => (offsets.durable(), target),
            Stall::Unacknowledged(target) => (offsets.acknowledged(), target),
            Stall::Lagging(target) => (offsets.lag_limit(), target),
            Stall::Oversize(target) => (offsets.size_limit(), target),
            Stall::Staging(target) => (offsets.in_file(), target),
            Stall::Segment(target) | Stall::Warming(target) => (pool.notifications(), target),
        };
        [room, (refusals, next_refusal)]
    }
}
