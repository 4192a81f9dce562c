//! The public handle, and the wiring between the parts.

mod open;
mod scan;
mod stats;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::{fmt, slice};

pub use scan::Scan;
pub use stats::Stats;
use writer::Writer;

use crate::log::{Blocking, Cursor, Log};
use crate::{Error, ErrorKind, LogOffset, Message, Options, Record, Recovery, Result, Ticket};

/// An open store. It is cheap to clone, and can be shared between threads.
///
/// Dropping the last clone closes it as [`close`](Self::close) does, but can only log an error.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    log: Log,
    /// `None` in a read-only store.
    writer: Option<Writer>,
    /// Damage at the end of what a read-only store can read.
    damage: Option<Error>,
}

impl Store {
    /// Opens the store in `dir` for writing, creating it if need be, and recovers it after a crash.
    ///
    /// # Errors
    /// [`Locked`](ErrorKind::Locked) if it has a writer already, [`Damaged`](ErrorKind::Damaged) if data that was
    /// durable is not whole, [`Unsupported`](ErrorKind::Unsupported) for a newer format or a blocked ring, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) for bad options. All these leave the store's data as it was.
    pub fn open(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        open::for_writing(dir.as_ref(), options).map(|inner| Self(Arc::new(inner)))
    }

    /// Opens the store in `dir` without changing a byte of it: beside a writer, after a crash, or on a
    /// read-only filesystem. Of the options, only file sizes matter.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is no store. Damage is reported by the reads that reach it.
    pub fn open_read_only(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        open::for_reading(dir.as_ref(), &options).map(|inner| Self(Arc::new(inner)))
    }

    /// Appends a message. It blocks only under back-pressure; the ticket waits for the acknowledgement.
    ///
    /// # Errors
    /// After any error, nothing was written and no offset was used up.
    /// [`InvalidInput`](ErrorKind::InvalidInput) names the rule that the message breaks.
    /// [`NoSpace`](ErrorKind::NoSpace) and [`SegmentTimeout`](ErrorKind::SegmentTimeout) may pass.
    /// [`Failed`](ErrorKind::Failed), [`Closed`](ErrorKind::Closed) and [`ReadOnly`](ErrorKind::ReadOnly) last.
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

    /// Appends messages of one topic and queue as adjacent records. A crash keeps all of them or none.
    ///
    /// # Errors
    /// As [`append`](Self::append). The whole batch counts against the limit on one record's size.
    pub fn append_batch(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        self.writer()?.append(messages, Blocking::Wait)
    }

    /// As [`append_batch`](Self::append_batch), but it never waits.
    ///
    /// # Errors
    /// As [`try_append`](Self::try_append).
    pub fn try_append_batch(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        self.writer()?.append(messages, Blocking::Never)
    }

    /// Blocks until all that was appended before this call is durable, whatever the flush strategy.
    ///
    /// # Errors
    /// [`Failed`](ErrorKind::Failed) if a sync has failed, now or earlier.
    pub fn flush(&self) -> Result<()> {
        let progress = &self.0.log.progress;
        progress.check()?;
        progress.make_durable(progress.written.get())
    }

    /// The record that starts at `offset`.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if no record starts there, and [`Damaged`](ErrorKind::Damaged) if its
    /// checksum does not match.
    pub fn read(&self, offset: LogOffset) -> Result<Record> {
        let (start, end) = (self.0.log.segments.start(), self.0.visible_end()?);
        let mut cursor = Cursor::default();
        match (start..end).contains(&offset.0).then(|| cursor.at(&self.0.log.segments, offset.0)) {
            Some(Ok(found)) => found.record(),
            _ => {
                let text = format!("no record starts at log offset {offset}; the log holds {start} to {end}");
                Err(Error::new(ErrorKind::NotFound, text).at(offset.0))
            }
        }
    }

    /// The records from `from`, where one starts, to the log's present end. An offset that has expired,
    /// such as 0, stands for the first record left.
    pub fn scan(&self, from: LogOffset) -> Scan {
        Scan::new(self.clone(), from.0)
    }

    /// What opening the store found and did. `None` for a read-only store.
    pub fn recovery(&self) -> Option<&Recovery> {
        self.0.writer.as_ref().map(|writer| &writer.recovery)
    }

    /// Makes everything durable, joins the store's threads and releases its lock, for all clones.
    /// Records that were read stay valid.
    ///
    /// # Errors
    /// [`Failed`](ErrorKind::Failed) if a sync has failed, now or earlier. After any error the store is closed
    /// all the same, and the next open recovers it as after a crash.
    pub fn close(&self) -> Result<()> {
        self.0.close()
    }

    fn writer(&self) -> Result<&Writer> {
        self.0
            .writer
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::ReadOnly, "the store was opened read-only"))
    }
}

impl Inner {
    /// The end of what readers may see, which covers every append acknowledged before this call.
    fn visible_end(&self) -> Result<u64> {
        let Log { progress, durable_reads, .. } = &self.log;
        if !durable_reads {
            progress.committed().wait(progress.written.get(), None);
        }
        Ok(self.log.visible().get())
    }

    fn close(&self) -> Result<()> {
        self.writer.as_ref().map_or(Ok(()), Writer::close)
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        if self.writer.as_ref().is_some_and(Writer::is_open)
            && let Err(error) = self.close()
        {
            tracing::error!("the store was not closed cleanly: {error}");
        }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("log", &self.0.log.segments.dir()).finish_non_exhaustive()
    }
}
