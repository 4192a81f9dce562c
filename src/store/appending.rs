//! The store's calls for appending. `write/` does the work.

use std::slice;

use super::Store;
use super::write::Batch;
use crate::{Error, LogOffset, Message, Position, Record, Result, Ticket, Transaction};

impl Store {
    /// Appends a message. It blocks only under back-pressure; the ticket waits for the acknowledgement.
    ///
    /// # Errors
    /// After any error, nothing was written and no offset was used up.
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) names the rule that the message breaks.
    /// [`NoSpace`](crate::ErrorKind::NoSpace) and [`SegmentTimeout`](crate::ErrorKind::SegmentTimeout) are worth a retry.
    /// [`Failed`](crate::ErrorKind::Failed), [`Closed`](crate::ErrorKind::Closed) and [`ReadOnly`](crate::ErrorKind::ReadOnly) are not.
    #[inline]
    pub fn append(&self, message: Message<'_>) -> Result<Ticket> {
        self.append_or(&message, Self::write)
    }

    /// As [`append`](Self::append), but it never waits for a sync, a segment or a background thread.
    ///
    /// # Errors
    /// [`WouldBlock`](crate::ErrorKind::WouldBlock) in place of such a wait. Otherwise as `append`.
    pub fn try_append(&self, message: Message<'_>) -> Result<Ticket> {
        self.append_or(&message, Self::try_write)
    }

    /// As [`append`](Self::append), but under back-pressure it awaits room, on any executor.
    ///
    /// It has no timeout of its own, not even for the next segment. If the future is dropped before it is
    /// ready, nothing was written.
    ///
    /// # Errors
    /// As `append`.
    pub async fn append_async(&self, message: Message<'_>) -> Result<Ticket> {
        self.append_batch_async(slice::from_ref(&message)).await
    }

    /// Appends messages of one topic and queue as adjacent records. A crash keeps all of them or none.
    ///
    /// # Errors
    /// As [`append`](Self::append). The whole batch counts against the limit on one record's size.
    pub fn append_batch(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        self.write(of_one_queue(messages)?)
    }

    /// As [`append_batch`](Self::append_batch), but it never waits.
    ///
    /// # Errors
    /// As [`try_append`](Self::try_append).
    pub fn try_append_batch(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        self.try_write(of_one_queue(messages)?)
    }

    /// As [`append_batch`](Self::append_batch), but it awaits room as [`append_async`](Self::append_async) does.
    ///
    /// # Errors
    /// As `append_batch`.
    pub async fn append_batch_async(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        self.write_async(of_one_queue(messages)?).await
    }

    /// Appends messages of any topics and queues, and saves positions. A crash keeps all of that or none, and
    /// readers see it all at once. So a program that saves how far it has read together with what it has made of
    /// that processes each message exactly once.
    ///
    /// The receipt is that of the first message that does not wait for a time. Either list may be empty.
    ///
    /// # Errors
    /// As [`append_batch`](Self::append_batch), where each position counts with its names and up to 22 bytes.
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange) for a position beyond its queue's end, and
    /// [`Conflict`](crate::ErrorKind::Conflict) for a [subscription's](crate::Subscription::positions) that another
    /// has moved.
    pub fn append_atomic(&self, messages: &[Message<'_>], positions: &[Position<'_>]) -> Result<Ticket> {
        self.write(Batch::Messages(messages, positions))
    }

    /// As [`append_atomic`](Self::append_atomic), but it never waits.
    ///
    /// # Errors
    /// As [`try_append`](Self::try_append) and `append_atomic`.
    pub fn try_append_atomic(&self, messages: &[Message<'_>], positions: &[Position<'_>]) -> Result<Ticket> {
        self.try_write(Batch::Messages(messages, positions))
    }

    /// As [`append_atomic`](Self::append_atomic), but it awaits room as [`append_async`](Self::append_async) does.
    ///
    /// # Errors
    /// As `append_atomic`.
    pub async fn append_atomic_async(
        &self,
        messages: &[Message<'_>],
        positions: &[Position<'_>],
    ) -> Result<Ticket> {
        self.write_async(Batch::Messages(messages, positions)).await
    }

    /// The highest number that a producer's acknowledged [numbered](Message::numbered) appends have.
    ///
    /// # Errors
    /// An I/O error, from reading a read-only store or the index.
    pub fn last_sequence(&self, producer: &str) -> Result<Option<u64>> {
        let source = self.source();
        source.end_with_tables()?;
        let tables = source.state().tables();
        let last = tables.producers.last_sequence(producer);
        if last.is_some() || tables.producers.forgotten_before() == 0 {
            return Ok(last);
        }
        drop(tables);
        source.catch_up()?;
        Ok(source.state().recall(producer, u64::MAX)?.first().map(|last| last.sequence))
    }

    /// Cancels the [timed](Message::deliver_at_ms) message whose receipt has this offset.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if it is not waiting, as when it has been delivered. Otherwise as
    /// [`append`](Self::append).
    pub fn cancel(&self, timed: LogOffset) -> Result<Ticket> {
        self.write(Batch::Cancel(timed))
    }

    /// As [`cancel`](Self::cancel), but it awaits room.
    ///
    /// # Errors
    /// As `cancel`.
    pub async fn cancel_async(&self, timed: LogOffset) -> Result<Ticket> {
        self.write_async(Batch::Cancel(timed)).await
    }

    /// Appends a message that consumers do not see until it is committed. The receipt's offset names it.
    ///
    /// It outlives retention until it is decided.
    ///
    /// # Errors
    /// As [`append`](Self::append).
    pub fn prepare(&self, message: Message<'_>) -> Result<Ticket> {
        self.append(message.transaction(Transaction::Prepared))
    }

    /// Delivers the prepared message at this offset.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if there is none, or it has been decided already. Otherwise as
    /// [`append`](Self::append), which leaves it undecided.
    pub fn commit(&self, prepared: LogOffset) -> Result<Ticket> {
        let record = self.writer()?.appender().prepared(prepared)?;
        self.append(commit_message(&record))
    }

    /// Discards the prepared message at this offset.
    ///
    /// # Errors
    /// As [`commit`](Self::commit).
    pub fn roll_back(&self, prepared: LogOffset) -> Result<Ticket> {
        let record = self.writer()?.appender().prepared(prepared)?;
        self.append(roll_back_message(&record))
    }

    /// As [`commit`](Self::commit), but it awaits room.
    ///
    /// # Errors
    /// As `commit`.
    pub async fn commit_async(&self, prepared: LogOffset) -> Result<Ticket> {
        let record = self.writer()?.appender().prepared_async(prepared).await?;
        self.append_async(commit_message(&record)).await
    }

    /// As [`roll_back`](Self::roll_back), but it awaits room.
    ///
    /// # Errors
    /// As `roll_back`.
    pub async fn roll_back_async(&self, prepared: LogOffset) -> Result<Ticket> {
        let record = self.writer()?.appender().prepared_async(prepared).await?;
        self.append_async(roll_back_message(&record)).await
    }

    /// Appends a message, and leaves it to `write` if it has to wait or be checked.
    #[inline(never)]
    fn append_or(
        &self,
        message: &Message<'_>,
        write: fn(&Self, Batch<'_>) -> Result<Ticket>,
    ) -> Result<Ticket> {
        self.writer()?
            .appender()
            .append_or(message, || write(self, Batch::Messages(slice::from_ref(message), &[])))
    }

    pub(super) fn write(&self, batch: Batch<'_>) -> Result<Ticket> {
        let appender = self.writer()?.appender();
        let epoch = appender.epoch()?;
        Ok(appender.ticket(epoch, appender.write(batch)?))
    }

    fn try_write(&self, batch: Batch<'_>) -> Result<Ticket> {
        let appender = self.writer()?.appender();
        let epoch = appender.epoch()?;
        Ok(appender.ticket(epoch, appender.try_write(batch)?))
    }

    async fn write_async(&self, batch: Batch<'_>) -> Result<Ticket> {
        let appender = self.writer()?.appender();
        let epoch = appender.epoch()?;
        Ok(appender.ticket(epoch, appender.write_async(batch).await?))
    }
}

#[inline]
fn of_one_queue<'a>(messages: &'a [Message<'a>]) -> Result<Batch<'a>> {
    if messages.windows(2).any(|pair| pair[0].topic != pair[1].topic || pair[0].queue != pair[1].queue) {
        messages.iter().try_for_each(Message::validate)?;
        return Err(Error::invalid("all messages of a batch must have the same topic and queue"));
    }
    Ok(Batch::Messages(messages, &[]))
}

/// The message that commits a prepared record. It carries the content again, and this copy is what consumers get.
pub(crate) fn commit_message(prepared: &Record) -> Message<'_> {
    prepared.to_message().transaction(Transaction::Committed(prepared.offset()))
}

/// The message that rolls a prepared record back.
pub(crate) fn roll_back_message(prepared: &Record) -> Message<'_> {
    let message = Message::new(prepared.topic(), b"").queue(prepared.queue());
    message.transaction(Transaction::RolledBack(prepared.offset()))
}
