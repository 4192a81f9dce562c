//! The public handle, and the wiring between the parts.

pub mod locate;
pub mod open;
mod prometheus;
mod stats;
mod transactions;
mod writer;

use std::path::Path;
use std::sync::Arc;
use std::{fmt, slice, thread};

pub use stats::{QueueInfo, Stats};
use writer::Writer;

use crate::consumer::ReadOnlyTail;
pub use crate::consumer::{Filter, Reader, Scan, Start};
use crate::derived::Derived;
use crate::derived::Positions;
use crate::log::{self, Cursor, Log};
pub use crate::maintenance::{Repair, Trimmed, Verification};
use crate::sync::Workers;
use crate::{Error, ErrorKind, LogOffset, Message, Options, Record, Recovery, Result, Ticket};

/// An open store. It is cheap to clone, and can be shared between threads.
///
/// Dropping the last clone, [`Reader`] or [`Scan`] closes it as [`close`](Self::close) does, but can only log an error.
#[derive(Clone)]
pub struct Store(pub(crate) Arc<Inner>);

pub struct Inner {
    pub log: Log,
    pub derived: Arc<Derived>,
    pub positions: Positions,
    pub options: Options,
    pub role: Role,
}

pub enum Role {
    Writer(Arc<Writer>),
    ReadOnlyTail(Arc<ReadOnlyTail>),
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
    /// read-only filesystem. Each read first takes in what a writer has appended since.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is no store. Damage is reported by the reads that reach it.
    pub fn open_read_only(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        open::for_reading(dir.as_ref(), options).map(|inner| Self(Arc::new(inner)))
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
        self.writer()?.append(messages)
    }

    /// As [`append_batch`](Self::append_batch), but it never waits.
    ///
    /// # Errors
    /// As [`try_append`](Self::try_append).
    pub fn try_append_batch(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        self.writer()?.try_append(messages)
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

    /// As [`append_batch`](Self::append_batch), but it awaits room as [`append_async`](Self::append_async) does.
    ///
    /// # Errors
    /// As `append_batch`.
    pub async fn append_batch_async(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        self.writer()?.append_async(messages).await
    }

    /// Blocks until all that was appended before this call is durable, whatever the flush strategy.
    ///
    /// # Errors
    /// [`Failed`](ErrorKind::Failed) if a sync has failed, now or earlier.
    pub fn flush(&self) -> Result<()> {
        let offsets = &self.0.log.offsets;
        offsets.check()?;
        offsets.make_durable(offsets.written.get())
    }

    /// The record that starts at `offset`.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if no record starts there, and [`Damaged`](ErrorKind::Damaged) if one
    /// should, but cannot be read.
    pub fn read(&self, offset: LogOffset) -> Result<Record> {
        let segments = &self.0.log.segments;
        let end = self.0.visible_end()?;
        let start = segments.start();
        if offset.0 >= end
            && let Some(damage) = self.0.damage()
        {
            return Err(damage);
        }
        if !(start..end).contains(&offset.0) {
            let text = format!("no record starts at log offset {offset}; the log holds {start} to {end}");
            return Err(Error::new(ErrorKind::NotFound, text).at(offset.0));
        }
        match Cursor::default().at(segments, offset.0) {
            Ok(found) if !found.view.is_filler() => return found.record(),
            Ok(_) => {}
            Err(_) => log::check_start(segments, offset.0)?,
        }
        Err(log::no_record_at(offset.0))
    }

    /// The records from `from`, where one starts, to the log's present end. It never skips a message.
    ///
    /// # Errors
    /// [`OutOfRange`](ErrorKind::OutOfRange), with [`Error::log_bounds`], if `from` has expired or lies beyond
    /// the end. The scan itself gives that if retention overtakes it. [`NotFound`](ErrorKind::NotFound) if
    /// `from` lies inside a record.
    pub fn scan_strict(&self, from: LogOffset) -> Result<Scan> {
        Scan::strict(self.clone(), from.0)
    }

    /// As [`scan_strict`](Self::scan_strict), but an offset that has expired, such as 0, stands for the first
    /// record left, and one beyond the end gives no records.
    pub fn scan(&self, from: LogOffset) -> Scan {
        Scan::new(self.clone(), from.0)
    }

    /// What opening the store found and did. `None` for a read-only store.
    pub fn recovery(&self) -> Option<&Recovery> {
        self.writer().ok().map(|writer| &writer.recovery)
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

    #[cfg(test)]
    pub(crate) fn checkpoint(&self) -> Result<()> {
        self.writer()?.with_maintenance(crate::maintenance::Maintenance::checkpoint)
    }

    pub(crate) fn writer(&self) -> Result<&Writer> {
        match &self.0.role {
            Role::Writer(writer) => Ok(writer),
            Role::ReadOnlyTail(_) => Err(Error::new(ErrorKind::ReadOnly, "the store was opened read-only")),
        }
    }
}

impl Inner {
    /// The end of what readers may see, which covers every append acknowledged before this call.
    pub(crate) fn visible_end(&self) -> Result<u64> {
        let offsets = &self.log.offsets;
        match &self.role {
            Role::ReadOnlyTail(tail) => tail.refresh()?,
            Role::Writer(_) if self.log.durable_reads => {}
            Role::Writer(_) => _ = offsets.in_file().wait(offsets.written.get(), None),
        }
        Ok(self.log.visible().get())
    }

    /// Has the queues and the index reach the visible end, and returns that.
    pub(crate) fn catch_up(&self) -> Result<u64> {
        let end = self.visible_end()?;
        self.derived.catch_up(end).map(|()| end)
    }

    /// What is wrong at the end of what a read-only store can read.
    pub(crate) fn damage(&self) -> Option<Error> {
        match &self.role {
            Role::Writer(_) => None,
            Role::ReadOnlyTail(tail) => tail.damage(),
        }
    }

    pub(crate) fn close(&self) -> Result<()> {
        match &self.role {
            Role::Writer(writer) => return writer.close(),
            Role::ReadOnlyTail(tail) => tail.close(),
        }
        Ok(())
    }
}

impl Drop for Inner {
    fn drop(&mut self) {
        let writer = match &self.role {
            Role::Writer(writer) if writer.is_open() => Arc::clone(writer),
            Role::Writer(_) => return,
            Role::ReadOnlyTail(tail) => return tail.close(),
        };
        let close = move || {
            if let Err(error) = writer.close() {
                tracing::error!("the store was not closed cleanly: {error}");
            }
        };
        // A waker that one of our threads runs may drop the last handle, and closing waits for that thread.
        if Workers::is_current_thread() { drop(thread::Builder::new().spawn(close)) } else { close() }
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("log", &self.0.log.segments.dir()).finish_non_exhaustive()
    }
}
