//! From a caller's messages to a ticket. Each kind of append is an attempt, which is made once or until it goes in.

use std::sync::Arc;
use std::sync::atomic::{AtomicI64, Ordering};

use super::undecided::Undecided;
use crate::clock::coarse_ms;
use crate::derived::TableWriter;
use crate::format::state;
use crate::io::Disk;
use crate::log::{Attempt, Cursor, Flusher, Log, Run};
use crate::sync::any_of;
use crate::{Error, LogOffset, Message, Position, Receipt, Record, Result, Ticket, Transaction};

/// Where a ticket waits for no sync, an append checks this often that the log has not been deleted.
const CHECK_IN_PLACE_MS: i64 = 40;

/// Takes all appends of one store to the sequencer, and makes their tickets.
#[derive(Debug)]
pub struct Appender {
    log: Log,
    disk: Disk,
    writer: Arc<TableWriter>,
    flusher: Arc<Flusher>,
    undecided: Undecided,
    /// When the next such check is due, on the monotonic clock. It guards no other data, so `Relaxed` is enough.
    check_due_ms: AtomicI64,
}

impl Appender {
    pub fn new(writer: Arc<TableWriter>, flusher: Arc<Flusher>) -> Self {
        let derived = Arc::clone(writer.derived());
        Self {
            log: derived.log().clone(),
            disk: derived.disk().clone(),
            writer,
            flusher,
            undecided: Undecided::new(derived.undecided_before(u64::MAX)),
            check_due_ms: AtomicI64::new(0),
        }
    }

    pub fn table_writer(&self) -> &TableWriter {
        &self.writer
    }

    /// Makes attempts until one has gone in, and blocks under back-pressure.
    #[inline]
    pub fn blocking(&self, attempt: impl Fn(&Self) -> Result<Attempt>) -> Result<Ticket> {
        let receipt = self.writer.sequencer().back_pressure().retry(|| attempt(self))?;
        Ok(self.ticket(receipt))
    }

    /// Makes attempts until one has gone in, and awaits room under back-pressure.
    pub async fn awaiting(&self, attempt: impl Fn(&Self) -> Result<Attempt>) -> Result<Ticket> {
        let receipt = self.writer.sequencer().back_pressure().retry_async(|| attempt(self)).await?;
        Ok(self.ticket(receipt))
    }

    /// Makes one attempt, and fails under back-pressure.
    pub fn once(&self, attempt: impl Fn(&Self) -> Result<Attempt>) -> Result<Ticket> {
        let receipt = self.writer.sequencer().back_pressure().without_retry(attempt(self)?)?;
        Ok(self.ticket(receipt))
    }

    /// The record of an undecided transaction, which need not be acknowledged yet.
    pub fn prepared(&self, offset: LogOffset) -> Result<Record> {
        self.log.offsets.check_leads()?;
        self.undecided.check(offset)?;
        self.log.await_readable(offset.0)?;
        Cursor::default().at(&self.log.segments, offset.0)?.record()
    }

    /// As [`prepared`](Self::prepared), for a task.
    pub async fn prepared_async(&self, offset: LogOffset) -> Result<Record> {
        let offsets = &self.log.offsets;
        offsets.check_leads()?;
        self.undecided.check(offset)?;
        match offsets.replicated() {
            Some(_) => offsets.flush_to_async(offset.0 + 1).await?,
            None => _ = any_of([(offsets.in_file(), offset.0 + 1)]).await,
        }
        self.prepared(offset)
    }

    /// As [`attempt`](Self::attempt), for messages that must be of one queue.
    #[inline]
    pub fn attempt_batch(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        if messages.windows(2).any(|pair| pair[0].topic != pair[1].topic || pair[0].queue != pair[1].queue) {
            messages.iter().try_for_each(Message::validate)?;
            return Err(Error::invalid("all messages of a batch must have the same topic and queue"));
        }
        self.attempt(messages, &[])
    }

    /// Tries to append once. What changes the tables goes through their writer, and a message of a transaction
    /// through `undecided`, which keeps track of those.
    #[inline]
    pub fn attempt(&self, messages: &[Message<'_>], positions: &[Position<'_>]) -> Result<Attempt> {
        let sequencer = self.writer.sequencer();
        let has_state = |message: &Message<'_>| message.number.is_some() || message.deliver_at_ms.is_some();
        if !positions.is_empty() || messages.iter().any(has_state) {
            return self.writer.try_append(messages, positions);
        }
        if messages.iter().all(|message| message.transaction == Transaction::None) {
            return sequencer.try_append(messages);
        }
        match messages {
            [message] => self.undecided.try_append(sequencer, message),
            _ => Err(Error::invalid("a batch cannot hold a message of a transaction")),
        }
    }

    /// Tries to append another log's records as they are.
    pub fn attempt_copy(&self, run: &Run<'_>) -> Result<Attempt> {
        let attempt = self.undecided.try_copy(&run.records, || self.writer.try_copy(run))?;
        if let Attempt::Appended(receipt) = attempt {
            self.log.offsets.written().advance(receipt.end.0);
        }
        Ok(attempt)
    }

    /// Takes account of the part of a replica's log that is not acknowledged, which dispatch has not seen.
    pub fn take_in_tail(&self) -> Result<()> {
        let Log { segments, offsets, .. } = &self.log;
        let mut cursor = Cursor::new(offsets.acknowledged().get());
        while let Some(found) = cursor.next(segments, offsets.written().get())? {
            self.writer.sequencer().take_in(found.view);
            self.undecided.take_in(found.view);
            if state::is_state(found.view) {
                self.writer.derived().tables().replay(segments, found.view)?;
            }
        }
        Ok(())
    }

    fn ticket(&self, receipt: Receipt) -> Ticket {
        // If the log has gone, the store has now failed, so waiting for the sync gives that error.
        let waits_for_sync = self.log.waits_for_sync || !self.is_in_place(&receipt);
        Ticket::new(receipt, waits_for_sync.then(|| Arc::clone(&self.flusher)))
    }

    /// Whether the record's segment file has been neither deleted nor replaced. Between checks, it says yes.
    fn is_in_place(&self, receipt: &Receipt) -> bool {
        let now_ms = coarse_ms();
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
