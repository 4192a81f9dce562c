//! Epochs. Each is one stretch of being allowed to append.
//!
//! A log that acknowledges what is durable has one epoch, which lasts as long as the log is open. A log whose owner
//! acknowledges it can be truncated, so the same offset may come to hold other bytes. Whoever waits for an append
//! therefore waits on the epoch in which it was made.
//!
//! Invariant: an epoch follows the acknowledged offset until it ends, and the log is truncated only between epochs.

use std::sync::{Arc, Mutex};

use crate::sync::{Watermark, lock};
use crate::{Error, ErrorKind, Result};

/// How much of the log has been acknowledged in one epoch. It is `None` for a log's only epoch.
#[derive(Debug)]
pub struct Epoch(pub(super) Option<Arc<Watermark>>);

impl Epoch {
    /// The only epoch of a log never ends, although the log may stop.
    pub fn has_ended(&self) -> bool {
        self.0.as_deref().is_some_and(Watermark::is_closed)
    }
}

/// The epochs of a log that has an owner, and the offset up to which that has acknowledged it.
#[derive(Debug)]
pub struct Epochs {
    acknowledged: Watermark,
    /// What appends get between two epochs, unless the owner gives another reason.
    refusal: Error,
    latest: Mutex<Latest>,
}

#[derive(Debug)]
struct Latest {
    epoch: Arc<Watermark>,
    has_ended: bool,
    /// Whether appends get `reason` as their error. That can begin before the epoch ends.
    refuses: bool,
    reason: Error,
    /// No epoch begins while this is above 0.
    suspensions: u32,
}

impl Epochs {
    /// No epoch has begun yet.
    pub fn new(acknowledged: u64, refusal: Error) -> Self {
        let epoch = Arc::new(Watermark::new(acknowledged));
        epoch.close();
        let latest =
            Latest { epoch, has_ended: true, refuses: true, reason: refusal.clone(), suspensions: 0 };
        Self { acknowledged: Watermark::new(acknowledged), refusal, latest: Mutex::new(latest) }
    }

    pub fn acknowledged(&self) -> &Watermark {
        &self.acknowledged
    }

    pub fn acknowledge(&self, end: u64) {
        self.acknowledged.advance(end);
        let latest = lock(&self.latest);
        let running = (!latest.has_ended).then(|| Arc::clone(&latest.epoch));
        drop(latest);
        if let Some(epoch) = running {
            epoch.advance(end);
        }
    }

    /// Takes appends from now on, in a new epoch unless one is running. It does nothing while suspended.
    pub fn begin(&self) {
        let mut latest = lock(&self.latest);
        if latest.suspensions > 0 {
            return;
        }
        if latest.has_ended {
            latest.epoch = Arc::new(Watermark::new(self.acknowledged.get()));
        }
        latest.has_ended = false;
        latest.refuses = false;
        latest.reason = self.refusal.clone();
    }

    /// Gives further appends this error. The tickets of earlier ones go on waiting.
    #[cfg(feature = "replication")]
    pub fn refuse(&self, reason: Error) {
        let mut latest = lock(&self.latest);
        latest.refuses = true;
        latest.reason = reason;
    }

    /// Refuses further appends, and fails the tickets that wait.
    pub fn end(&self) {
        let mut latest = lock(&self.latest);
        latest.has_ended = true;
        latest.refuses = true;
        let epoch = Arc::clone(&latest.epoch);
        drop(latest);
        epoch.close();
    }

    /// Ends the epoch, and lets none begin until [`resume`](Self::resume) is called.
    pub fn suspend(&self) {
        lock(&self.latest).suspensions += 1;
        self.end();
    }

    pub fn resume(&self) {
        lock(&self.latest).suspensions -= 1;
    }

    pub(super) fn latest(&self) -> Epoch {
        Epoch(Some(Arc::clone(&lock(&self.latest).epoch)))
    }

    /// Fails unless appends are taken.
    pub fn check(&self) -> Result<()> {
        let latest = lock(&self.latest);
        if latest.refuses { Err(latest.reason.clone()) } else { Ok(()) }
    }

    /// The error for an append whose epoch has ended before it was acknowledged.
    pub(super) fn in_doubt(&self) -> Error {
        let text =
            format!("the record is not acknowledged, and may yet be kept: {}", lock(&self.latest).reason);
        Error::new(ErrorKind::OutcomeUnknown, text)
    }
}
