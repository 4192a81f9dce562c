//! The public handle. This file opens, flushes and closes, and the files beside it have the other calls. `write/` is the
//! way to the log, `read/` has the readers, `jobs/` the work queues, and `background/` and `thinning/` the work that a store does by itself.

mod appending;
mod background;
mod groups;
mod install;
pub mod jobs;
pub mod locate;
mod maintaining;
pub mod open;
mod prometheus;
pub mod read;
mod reading;
mod replica;
mod seed;
#[cfg(feature = "server")]
mod serving;
mod stats;
pub mod thinning;
mod timed;
mod topics;
mod write;
mod writer;

use std::fmt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

#[cfg(feature = "server")]
pub(crate) use appending::{commit_message, roll_back_message};
#[cfg(feature = "replication")]
pub(crate) use background::Hold;
pub use background::Trimmed;
pub use install::check_not_installing;
use read::Source;
pub use replica::Replica;
#[cfg(feature = "replication")]
pub(crate) use replica::{Checked, Closed, Extent, Incoming, Outgoing, Pulse, StateFile};
pub use seed::{Pinned, Seed, pin_log};
pub use stats::{QueueInfo, Stats};
#[cfg(feature = "server")]
pub(crate) use topics::check_settings;
use writer::{CloseOnDrop, Writer};

use crate::io::Disk;
use crate::{Error, ErrorKind, Options, Recovery, Result, WritePath};

/// An open store. It is cheap to clone, and can be shared between threads.
///
/// Dropping the last clone, [`Reader`](crate::Reader) or [`Scan`](crate::Scan) closes it as [`close`](Self::close)
/// does, but can only log an error. If a waker drops it on one of the store's own threads, it is closed in the
/// background.
///
/// A store belongs to the process that opened it. In a child that `fork` makes, every call that reads or writes gives
/// [`Failed`](ErrorKind::Failed), and dropping a handle changes nothing.
pub struct Store {
    inner: Arc<Inner>,
    /// How many of the writer's losses `flush` has reported through this handle, or through any before it was made.
    reported_losses: AtomicU64,
}

struct Inner {
    source: Arc<Source>,
    /// `None` in a read-only store.
    writer: Option<Arc<Writer>>,
    options: Options,
    engines: jobs::Engines,
    /// The most that any handle has reported.
    reported_losses: AtomicU64,
}

impl Clone for Store {
    fn clone(&self) -> Self {
        let reported = self.inner.reported_losses.load(Ordering::Relaxed);
        Self { inner: Arc::clone(&self.inner), reported_losses: AtomicU64::new(reported) }
    }
}

impl Store {
    /// Opens the store in `dir` for writing, creating it if need be, and recovers it after a crash.
    ///
    /// # Errors
    /// [`Locked`](ErrorKind::Locked) if it has a writer already, [`Damaged`](ErrorKind::Damaged) if data that was
    /// durable is not whole, [`Unsupported`](ErrorKind::Unsupported) for a newer format, a [`Replica`] or a blocked ring, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) for bad options. All these leave the store's data as it was.
    pub fn open(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        options.validate()?;
        let io = locate::for_writing(dir.as_ref(), &options)?;
        let lock = locate::lock(io.disk())?;
        let writer = open::for_writing(io, lock, options.clone())?;
        Ok(Self::of_writer(writer, options))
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
    /// [`Failed`](ErrorKind::Failed) if a sync has failed, now or earlier. On a replica, as
    /// [`append`](Self::append) and [`Ticket::wait`](crate::Ticket::wait). If a truncation has erased appends there,
    /// the next flush through each handle gives [`OutcomeUnknown`](ErrorKind::OutcomeUnknown).
    pub fn flush(&self) -> Result<()> {
        let offsets = &self.source().log().offsets;
        offsets.check()?;
        offsets.check_epoch()?;
        offsets.flush_to(u64::MAX)?;
        self.report_losses()
    }

    /// As [`flush`](Self::flush), awaited on any executor. It covers what was appended before its first poll.
    ///
    /// # Errors
    /// As `flush`.
    pub async fn flush_async(&self) -> Result<()> {
        let offsets = &self.source().log().offsets;
        offsets.check()?;
        offsets.check_epoch()?;
        offsets.flush_to_async(u64::MAX).await?;
        self.report_losses()
    }

    /// As `fsync` does with a failed write, it reports a loss once through each handle.
    fn report_losses(&self) -> Result<()> {
        let losses = self.inner.writer.as_ref().map_or(0, |writer| writer.losses());
        if self.reported_losses.fetch_max(losses, Ordering::Relaxed) >= losses {
            return Ok(());
        }
        self.inner.reported_losses.fetch_max(losses, Ordering::Relaxed);
        let text = "a truncation has erased appends since the last flush; only their tickets tell which";
        Err(Error::new(ErrorKind::OutcomeUnknown, text))
    }

    /// What opening the store found and did. `None` for a read-only store.
    pub fn recovery(&self) -> Option<&Recovery> {
        self.inner.writer.as_deref().map(Writer::recovery)
    }

    /// The write path in use. On a copy-on-write filesystem, the staged one stands in for the mapping. `None` for a
    /// read-only store.
    pub fn write_path(&self) -> Option<WritePath> {
        self.writer().ok().map(|writer| writer.write_path())
    }

    /// Makes everything durable, joins the store's threads and releases its lock, for all clones.
    /// Records that were read stay valid.
    ///
    /// # Errors
    /// [`Failed`](ErrorKind::Failed) if a sync has failed, now or earlier. After any error the store is closed
    /// all the same, and the next open recovers it as after a crash.
    pub fn close(&self) -> Result<()> {
        self.check_process()?;
        self.source().stop_watching();
        self.writer().map_or(Ok(()), |writer| writer.close())
    }

    /// As [`close`](Self::close), awaited on any executor. Once it has been polled, the store closes even if the
    /// future is dropped.
    ///
    /// # Errors
    /// As `close`.
    pub async fn close_async(&self) -> Result<()> {
        match self.writer() {
            Ok(writer) => writer.close_async().await,
            Err(_) => self.close(),
        }
    }

    fn of_writer(writer: Writer, options: Options) -> Self {
        let writer = Arc::new(writer);
        let close_on_drop = Box::new(CloseOnDrop(Arc::clone(&writer)));
        Self::new(Source::of_writer(Arc::clone(writer.state()), close_on_drop), Some(writer), options)
    }

    fn new(source: Source, writer: Option<Arc<Writer>>, options: Options) -> Self {
        let inner = Inner {
            source: Arc::new(source),
            writer,
            options,
            engines: jobs::Engines::default(),
            reported_losses: AtomicU64::new(0),
        };
        Self { inner: Arc::new(inner), reported_losses: AtomicU64::new(0) }
    }

    /// Fails if the store is read-only, has failed or has been closed. It never waits.
    pub(crate) fn check_writable(&self) -> Result<()> {
        self.writer()?;
        let source = self.source();
        if source.has_ended() { Err(source.end_error()) } else { Ok(()) }
    }

    /// The options that the store was opened with.
    pub(crate) fn options(&self) -> &Options {
        &self.inner.options
    }

    /// Fails in a forked child.
    pub(crate) fn check_process(&self) -> Result<()> {
        self.source().log().offsets.process().check()
    }

    /// The store's directory.
    pub(crate) fn disk(&self) -> &Disk {
        self.source().state().disk()
    }

    pub(crate) fn is_replica(&self) -> bool {
        self.source().log().offsets.has_owner()
    }

    #[inline]
    pub(crate) fn source(&self) -> &Arc<Source> {
        &self.inner.source
    }

    #[inline]
    fn writer(&self) -> Result<&Arc<Writer>> {
        self.check_process()?;
        self.inner
            .writer
            .as_ref()
            .ok_or_else(|| Error::new(ErrorKind::ReadOnly, "the store was opened read-only"))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source().fmt(f)
    }
}
