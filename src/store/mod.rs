//! The public handle. This file opens, flushes and closes. The other calls are in `appending`, `reading`, `groups`,
//! `maintaining` and `stats`.

mod appender;
mod appending;
mod groups;
mod locate;
mod maintaining;
mod open;
mod prometheus;
mod reading;
#[cfg(feature = "server")]
mod serving;
mod stats;
mod undecided;
mod writer;

use std::fmt;
use std::path::Path;
use std::sync::Arc;

#[cfg(feature = "server")]
pub(crate) use appending::{commit_message, roll_back_message};
pub use stats::{QueueInfo, Stats};
use writer::{CloseOnDrop, Writer};

use crate::consumer::Source;
use crate::sync::{Waited, any_of};
use crate::{Error, ErrorKind, Options, Recovery, Result};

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

    /// Blocks until all that was appended before this call is durable, whatever the flush strategy.
    ///
    /// # Errors
    /// [`Failed`](ErrorKind::Failed) if a sync has failed, now or earlier.
    pub fn flush(&self) -> Result<()> {
        let offsets = &self.0.source.log().offsets;
        offsets.check()?;
        offsets.flush_to(offsets.written().get())
    }

    /// As [`flush`](Self::flush), awaited on any executor. It covers what was appended before its first poll.
    ///
    /// # Errors
    /// As `flush`.
    pub async fn flush_async(&self) -> Result<()> {
        let offsets = &self.0.source.log().offsets;
        offsets.check()?;
        let end = offsets.written().get();
        offsets.requested().advance(end);
        match any_of([(offsets.acknowledged(), end)]).await {
            Waited::Reached => Ok(()),
            Waited::Closed | Waited::TimedOut => Err(offsets.stop_error()),
        }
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

    /// As [`close`](Self::close), awaited on any executor. Once it has been polled, the store closes even if the
    /// future is dropped.
    ///
    /// # Errors
    /// As `close`.
    pub async fn close_async(&self) -> Result<()> {
        match &self.0.writer {
            Some(writer) => writer.close_async().await,
            None => self.close(),
        }
    }

    fn new(source: Source, writer: Option<Arc<Writer>>, options: Options) -> Self {
        Self(Arc::new(Inner { source: Arc::new(source), writer, options }))
    }

    fn writer(&self) -> Result<&Writer> {
        self.0
            .writer
            .as_deref()
            .ok_or_else(|| Error::new(ErrorKind::ReadOnly, "the store was opened read-only"))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.0.source.fmt(f)
    }
}
