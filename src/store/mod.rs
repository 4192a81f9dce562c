//! The public handle. This file opens, appends and closes; `reading`, `maintaining` and `stats` have the other calls.

mod appender;
mod locate;
mod maintaining;
mod open;
mod prometheus;
mod reading;
mod stats;
mod undecided;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::{fmt, slice};

pub use stats::{QueueInfo, Stats};
use writer::{CloseOnDrop, Writer};

use crate::consumer::Source;
use crate::derived::Positions;
use crate::{Error, ErrorKind, LogOffset, Message, Options, Record, Recovery, Result, Ticket, Transaction};

/// An open store. It is cheap to clone, and can be shared between threads.
///
/// Dropping the last clone, [`Reader`](crate::Reader) or [`Scan`](crate::Scan) closes it as [`close`](Self::close)
/// does, but can only log an error. If a waker drops it on one of the store's own threads, it is closed in the
/// background.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    source: Arc<Source>,
    /// `None` in a read-only store.
    writer: Option<Arc<Writer>>,
    positions: Positions,
    options: Options,
}

impl Store {
    /// Opens the store in `dir` for writing, creating it if need be, and recovers it after a crash.
    ///
    /// # Errors
    /// [`Locked`](ErrorKind::Locked) if it has a writer already, [`Damaged`](ErrorKind::Damaged) if data that was
    /// durable is not whole, [`Unsupported`](ErrorKind::Unsupported) for a newer format or a blocked ring, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) for bad options. All these leave the store's data as it was.
    pub fn open(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        options.validate()?;
        let io = locate::for_writing(dir.as_ref(), &options)?;
        let lock = locate::lock(io.disk())?;
        let writer = Arc::new(open::for_writing(io, lock, options.clone())?);
        let close_on_drop = Box::new(CloseOnDrop(Arc::clone(&writer)));
        let source = Source::of_writer(Arc::clone(writer.derived()), close_on_drop);
        Ok(Self::new(source, Some(writer), options))
    }

    /// Opens the store in `dir` without changing a byte of it: beside a writer, after a crash, or on a
    /// read-only filesystem. Each read first takes in what a writer has appended since.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is no store. Damage is reported by the reads that reach it.
    pub fn open_read_only(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        options.validate()?;
        let disk = locate::existing(dir.as_ref(), &options)?;
        Ok(Self::new(open::for_reading(&disk, &options)?, None, options))
    }

    /// Appends a message. It blocks only under back-pressure; the ticket waits for the acknowledgement.
    ///
    /// # Errors
    /// After any error, nothing was written and no offset was used up.
    /// [`InvalidInput`](ErrorKind::InvalidInput) names the rule that the message breaks.
    /// [`NoSpace`](ErrorKind::NoSpace) and [`SegmentTimeout`](ErrorKind::SegmentTimeout) are worth a retry.
    /// [`Failed`](ErrorKind::Failed), [`Closed`](ErrorKind::Closed) and [`ReadOnly`](ErrorKind::ReadOnly) are not.
    pub fn append(&self, message: Message<'_>) -> Result<Ticket> {
        self.append_batch(slice::from_ref(&message))
    }

    /// As [`append`](Self::append), but it never waits for a sync, a segment or a background thread.
    ///
    /// # Errors
    /// [`WouldBlock`](ErrorKind::WouldBlock) in place of such a wait. Otherwise as `append`.
    pub fn try_append(&self, message: Message<'_>) -> Result<Ticket> {
        self.try_append_batch(slice::from_ref(&message))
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
        self.writer()?.appender().append(messages)
    }

    /// As [`append_batch`](Self::append_batch), but it never waits.
    ///
    /// # Errors
    /// As [`try_append`](Self::try_append).
    pub fn try_append_batch(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        self.writer()?.appender().try_append(messages)
    }

    /// As [`append_batch`](Self::append_batch), but it awaits room as [`append_async`](Self::append_async) does.
    ///
    /// # Errors
    /// As `append_batch`.
    pub async fn append_batch_async(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        self.writer()?.appender().append_async(messages).await
    }

    /// Appends a message that consumers do not see until it is committed. The receipt's offset names it.
    ///
    /// Retention stops at the oldest prepared message, so decide each one.
    ///
    /// # Errors
    /// As [`append`](Self::append).
    pub fn prepare(&self, message: Message<'_>) -> Result<Ticket> {
        self.append(message.transaction(Transaction::Prepared))
    }

    /// Delivers the prepared message at this offset.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is none, or it has been decided already. Otherwise as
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

    /// Blocks until all that was appended before this call is durable, whatever the flush strategy.
    ///
    /// # Errors
    /// [`Failed`](ErrorKind::Failed) if a sync has failed, now or earlier.
    pub fn flush(&self) -> Result<()> {
        let offsets = &self.0.source.log().offsets;
        offsets.check()?;
        offsets.flush_to(offsets.written().get())
    }

    /// What opening the store found and did. `None` for a read-only store.
    pub fn recovery(&self) -> Option<&Recovery> {
        self.0.writer.as_deref().map(Writer::recovery)
    }

    /// Makes everything durable, joins the store's threads and releases its lock, for all clones.
    /// Records that were read stay valid.
    ///
    /// # Errors
    /// [`Failed`](ErrorKind::Failed) if a sync has failed, now or earlier. After any error the store is closed
    /// all the same, and the next open recovers it as after a crash.
    pub fn close(&self) -> Result<()> {
        self.0.source.stop_watching();
        self.0.writer.as_deref().map_or(Ok(()), Writer::close)
    }

    fn new(source: Source, writer: Option<Arc<Writer>>, options: Options) -> Self {
        let positions = Positions::new(source.derived().disk().clone(), options.io);
        Self(Arc::new(Inner { source: Arc::new(source), writer, positions, options }))
    }

    fn writer(&self) -> Result<&Writer> {
        self.0
            .writer
            .as_deref()
            .ok_or_else(|| Error::new(ErrorKind::ReadOnly, "the store was opened read-only"))
    }
}

/// What the server needs beyond the public API.
#[cfg(feature = "server")]
impl Store {
    /// The store's directory, where the server keeps a file of its own.
    pub(crate) fn disk(&self) -> &crate::io::Disk {
        self.0.source.derived().disk()
    }

    /// The options that the store was opened with.
    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    /// Fails if the store is read-only, has failed or has been closed. It never waits.
    pub(crate) fn check_writable(&self) -> Result<()> {
        self.writer()?;
        let offsets = &self.0.source.log().offsets;
        if offsets.is_stopped() { Err(offsets.stop_error()) } else { Ok(()) }
    }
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

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.source.fmt(f)
    }
}
