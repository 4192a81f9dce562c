//! How far the log has got, and whether it has failed.
//!
//! Invariant: durable ≤ committed ≤ written, each at the end of a whole append.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};

use crate::sync::Watermark;
use crate::{Error, Result};

#[derive(Debug)]
pub struct Offsets {
    /// The end of the last append. Raised by appenders.
    pub written: Watermark,
    /// The end of what is in the files. Only the staged path has one apart from `written`.
    staged: Option<Watermark>,
    /// The end of what completed syncs cover. Raised by whoever holds the flusher's turn.
    pub durable: Watermark,
    /// Somebody waits for `durable` to get here, whatever the flush strategy.
    pub requested: Watermark,
    /// Appends wait while the end of what readers may see is at or above this. Raised by dispatch.
    pub lag_limit: Watermark,
    /// Reaches 1 when background threads must end.
    pub stop: Watermark,
    /// A moving average of the bytes that one sync covers. A hint for warming, so `Relaxed`.
    group_bytes: AtomicU64,
    /// How many appends there have been. Stored under the append lock; a hint for gathering, so `Relaxed`.
    pub appends: AtomicU64,
    failure: OnceLock<Error>,
}

impl Offsets {
    pub fn new(end: u64, staged: bool) -> Self {
        Self {
            written: Watermark::new(end),
            staged: staged.then(|| Watermark::new(end)),
            durable: Watermark::new(end),
            requested: Watermark::new(end),
            lag_limit: Watermark::new(0),
            stop: Watermark::new(0),
            group_bytes: AtomicU64::new(0),
            appends: AtomicU64::new(0),
            failure: OnceLock::new(),
        }
    }

    pub fn in_file(&self) -> &Watermark {
        self.staged.as_ref().unwrap_or(&self.written)
    }

    pub fn appends(&self) -> u64 {
        self.appends.load(Ordering::Relaxed)
    }

    pub fn group_bytes(&self) -> u64 {
        self.group_bytes.load(Ordering::Relaxed)
    }

    pub fn note_group(&self, bytes: u64) {
        self.group_bytes.store((self.group_bytes() * 7 + bytes) / 8, Ordering::Relaxed);
    }

    /// Stops all writing, for good. The first cause is the one reported, and is returned.
    pub fn fail(&self, cause: Error) -> Error {
        let failure = self.failure.get_or_init(|| {
            let failure = cause.fatal();
            tracing::error!("{failure}");
            failure
        });
        self.shut();
        failure.clone()
    }

    /// Ends the background threads, and every wait.
    pub fn shut(&self) {
        self.stop.advance(1);
        for mark in [&self.written, self.in_file(), &self.durable, &self.lag_limit] {
            mark.close();
        }
    }

    pub fn is_stopped(&self) -> bool {
        self.stop.get() > 0
    }

    pub fn check(&self) -> Result<()> {
        self.failure.get().map_or(Ok(()), |failure| Err(failure.clone()))
    }

    /// Why a watermark was closed short of a target.
    pub fn stop_error(&self) -> Error {
        self.check().err().unwrap_or_else(Error::closed)
    }

    /// Blocks until the log is durable up to `offset`, asking for a sync if none is due.
    pub fn make_durable(&self, offset: u64) -> Result<()> {
        self.requested.advance(offset);
        match self.durable.wait(offset, None) {
            crate::sync::Waited::Reached => Ok(()),
            _ => Err(self.stop_error()),
        }
    }
}
