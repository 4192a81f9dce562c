//! From a caller's messages to a ticket: trying the sequencer, and waiting out back-pressure between tries.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use rustix::time::{ClockId, clock_gettime};

use super::undecided::Undecided;
use crate::derived::Derived;
use crate::io::Disk;
use crate::log::{Attempt, Cursor, Flusher, Log, Sequencer};
use crate::{Error, LogOffset, Message, Receipt, Record, Result, Ticket, Transaction};

/// Where a ticket waits for no sync, an append checks this often that the log has not been deleted.
const CHECK_IN_PLACE_MS: i64 = 40;

/// Takes all appends of one store to the sequencer, and makes their tickets.
#[derive(Debug)]
pub struct Appender {
    log: Log,
    disk: Disk,
    sequencer: Arc<Sequencer>,
    flusher: Arc<Flusher>,
    undecided: Undecided,
    /// When the next such check is due, on the monotonic clock. It guards no other data, so `Relaxed` is enough.
    check_due_ms: AtomicI64,
}

impl Appender {
    pub fn new(derived: &Derived, sequencer: Arc<Sequencer>, flusher: Arc<Flusher>) -> Self {
        Self {
            log: derived.log().clone(),
            disk: derived.disk().clone(),
            sequencer,
            flusher,
            undecided: Undecided::new(derived.undecided_before(u64::MAX)),
            check_due_ms: AtomicI64::new(0),
        }
    }

    /// Appends, and blocks under back-pressure.
    pub fn append(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        let mut held = None;
        loop {
            match self.attempt(messages)? {
                Attempt::Appended(receipt) => return Ok(self.ticket(receipt)),
                Attempt::Stalled(stall) => {
                    let held = held.get_or_insert_with(|| self.sequencer.back_pressure().hold_back());
                    held.wait(stall)?;
                }
            }
        }
    }

    /// Appends, and awaits room under back-pressure.
    pub async fn append_async(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        let mut held = None;
        loop {
            match self.attempt(messages)? {
                Attempt::Appended(receipt) => return Ok(self.ticket(receipt)),
                Attempt::Stalled(stall) => {
                    let held = held.get_or_insert_with(|| self.sequencer.back_pressure().hold_back());
                    held.wait_async(stall).await?;
                }
            }
        }
    }

    /// Appends, and fails under back-pressure.
    pub fn try_append(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        match self.attempt(messages)? {
            Attempt::Appended(receipt) => Ok(self.ticket(receipt)),
            Attempt::Stalled(stall) => Err(self.sequencer.back_pressure().hold_back().would_block(stall)),
        }
    }

    /// The record of an undecided transaction, which need not be acknowledged yet.
    pub fn prepared(&self, offset: LogOffset) -> Result<Record> {
        self.undecided.check(offset)?;
        self.log.offsets.in_file().wait(offset.0 + 1, None);
        self.log.offsets.check()?;
        Cursor::default().at(&self.log.segments, offset.0)?.record()
    }

    /// Tries the sequencer once. A message of a transaction goes through `undecided`, which keeps track of those.
    fn attempt(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        if messages.iter().all(|message| message.transaction == Transaction::None) {
            return self.sequencer.try_append(messages);
        }
        match messages {
            [message] => self.undecided.try_append(&self.sequencer, message),
            _ => Err(Error::invalid("a batch cannot hold a message of a transaction")),
        }
    }

    fn ticket(&self, receipt: Receipt) -> Ticket {
        // If the log has gone, the store has now failed, so waiting for the sync gives that error.
        let waits_for_sync = self.log.waits_for_sync || !self.is_in_place(&receipt);
        Ticket::new(receipt, waits_for_sync.then(|| Arc::clone(&self.flusher)))
    }

    /// Whether the record's segment file has been neither deleted nor replaced. Between checks, it says yes.
    fn is_in_place(&self, receipt: &Receipt) -> bool {
        // The coarse clock is a tick behind at most, and takes a few nanoseconds to read.
        let now = clock_gettime(ClockId::MonotonicCoarse);
        let now_ms = now.tv_sec * 1000 + now.tv_nsec / 1_000_000;
        if now_ms < self.check_due_ms.load(Ordering::Relaxed) {
            return true;
        }
        let is_in_place = self.log.check_in_place(&self.disk, receipt.offset.0).is_ok();
        if is_in_place {
            self.check_due_ms.store(now_ms + CHECK_IN_PLACE_MS, Ordering::Relaxed);
        }
        is_in_place
    }
}
