//! What a log has only if it is one of several copies: an acknowledged offset that its owner raises, and a role.
//!
//! Invariant: no byte changes while these watermarks live. Truncating a replica reopens it with new ones, so a ticket
//! is never acknowledged by other bytes than its own.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Mutex};

use crate::sync::{Watermark, lock};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub struct Replicated {
    acknowledged: Watermark,
    role: Mutex<Role>,
    /// Set before the log is stopped in order to be reopened. Stopping publishes it.
    is_reopening: AtomicBool,
    ended: Watermark,
    expired: Watermark,
    released: Watermark,
}

#[derive(Debug)]
struct Role {
    /// The error that appends get, unless they are taken.
    refusal: Option<Error>,
    /// It follows the acknowledged offset, and is closed when the lead is lost. Tickets wait on it.
    lead: Arc<Watermark>,
    is_leading: bool,
}

impl Replicated {
    pub fn new(acknowledged: u64) -> Self {
        let lead = Arc::new(Watermark::new(acknowledged));
        lead.close();
        Self {
            acknowledged: Watermark::new(acknowledged),
            role: Mutex::new(Role { refusal: Some(takes_no_appends()), lead, is_leading: false }),
            is_reopening: AtomicBool::new(false),
            ended: Watermark::new(0),
            expired: Watermark::new(0),
            released: Watermark::new(0),
        }
    }

    pub fn acknowledged(&self) -> &Watermark {
        &self.acknowledged
    }

    /// Reaches 1 when the log has stopped for good, or has been reopened.
    pub fn ended(&self) -> &Watermark {
        &self.ended
    }

    /// Retention would delete the log before this offset.
    pub fn expired(&self) -> &Watermark {
        &self.expired
    }

    /// The owner no longer needs the log before this offset.
    pub fn released(&self) -> &Watermark {
        &self.released
    }

    /// What the ticket of an append that has just been made waits on.
    pub fn lead(&self) -> Arc<Watermark> {
        Arc::clone(&lock(&self.role).lead)
    }

    pub fn is_leading(&self) -> bool {
        lock(&self.role).is_leading
    }

    pub fn refusal(&self) -> Result<()> {
        lock(&self.role).refusal.clone().map_or(Ok(()), Err)
    }

    pub fn acknowledge(&self, end: u64) {
        self.acknowledged.advance(end);
        self.lead().advance(end);
    }

    /// Takes appends from now on, unless the log has ended.
    pub fn take_lead(&self) {
        let mut role = lock(&self.role);
        if self.ended.get() > 0 || self.is_reopening.load(Ordering::Relaxed) {
            return;
        }
        if !role.is_leading {
            role.lead = Arc::new(Watermark::new(self.acknowledged.get()));
        }
        role.is_leading = true;
        role.refusal = None;
    }

    /// Refuses further appends. The tickets of earlier ones go on waiting.
    #[cfg(feature = "replication")]
    pub fn refuse(&self, refusal: Error) {
        lock(&self.role).refusal = Some(refusal);
    }

    /// Refuses further appends, and fails the tickets that wait. An earlier refusal stays unless one is given.
    pub fn give_up_lead(&self, refusal: Option<Error>) {
        let mut role = lock(&self.role);
        role.refusal = refusal.or(role.refusal.take()).or_else(|| Some(takes_no_appends()));
        role.is_leading = false;
        let lead = Arc::clone(&role.lead);
        drop(role);
        lead.close();
    }

    /// Makes readers go on waiting when the log is stopped, until [`end`](Self::end) is called.
    pub fn begin_reopening(&self) {
        self.is_reopening.store(true, Ordering::Relaxed);
        self.give_up_lead(None);
    }

    pub fn is_reopening(&self) -> bool {
        self.is_reopening.load(Ordering::Relaxed)
    }

    pub fn end(&self) {
        self.ended.advance(1);
        self.give_up_lead(None);
        self.acknowledged.close();
    }
}

pub fn takes_no_appends() -> Error {
    Error::not_leader(None, "the store is a replica that does not lead, so it takes no appends")
}

/// The error for a wait that has ended before its record was acknowledged, and not because of a failure.
pub fn unacknowledged() -> Error {
    let text = "this replica does not lead, and has not learned whether a majority has the record; it may yet be kept";
    Error::new(ErrorKind::OutcomeUnknown, text)
}
