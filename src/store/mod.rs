//! The public handle. This file opens, flushes and closes, and the files beside it have the other calls. `write/` is the
//! way to the log, `read/` has the readers, and `background/` the work that a store does by itself.

mod appending;
mod background;
mod groups;
mod install;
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
mod timed;
mod write;
mod writer;

use std::borrow::Cow;
use std::fmt;
use std::path::Path;
use std::sync::{Arc, Mutex};

#[cfg(feature = "server")]
pub(crate) use appending::{commit_message, roll_back_message};
pub use background::Trimmed;
pub use install::check_not_installing;
use read::Source;
pub use replica::Replica;
#[cfg(feature = "replication")]
pub(crate) use replica::{Incoming, Outgoing, StateFile};
pub use seed::{Pinned, Seed, pin_log};
pub use stats::{QueueInfo, Stats};
use writer::{CloseOnDrop, Writer};

use crate::io::{Disk, Process};
use crate::sync::lock;
use crate::{Error, ErrorKind, Options, Recovery, Result, WritePath};

/// An open store. It is cheap to clone, and can be shared between threads.
///
/// Dropping the last clone, [`Reader`](crate::Reader) or [`Scan`](crate::Scan) closes it as [`close`](Self::close)
/// does, but can only log an error. If a waker drops it on one of the store's own threads, it is closed in the
/// background.
///
/// A store belongs to the process that opened it. In a child that `fork` makes, every call that reads or writes gives
/// [`Failed`](ErrorKind::Failed), and dropping a handle changes nothing.
#[derive(Clone)]
pub struct Store(Arc<Inner>);

struct Inner {
    parts: Current,
    options: Options,
    disk: Disk,
    /// `None` in a read-only store.
    recovery: Option<Recovery>,
    process: Process,
}

enum Current {
    Fixed(Parts),
    /// A replica is reopened when it is truncated, and its handles go on with the new parts.
    Replica(Mutex<Parts>),
}

#[derive(Clone)]
struct Parts {
    source: Arc<Source>,
    /// `None` in a read-only store.
    writer: Option<Arc<Writer>>,
}

impl Parts {
    fn of_writer(writer: Writer) -> Self {
        let writer = Arc::new(writer);
        let close_on_drop = Box::new(CloseOnDrop(Arc::clone(&writer)));
        let source = Source::of_writer(Arc::clone(writer.state()), close_on_drop);
        Self { source: Arc::new(source), writer: Some(writer) }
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
        Ok(Self::new(Current::Fixed(Parts::of_writer(writer)), options))
    }

    /// Opens the store in `dir` without changing a byte of it: beside a writer, after a crash, or on a
    /// read-only filesystem. Each read first takes in what a writer has appended since.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is no store. Damage is reported by the reads that reach it.
    pub fn open_read_only(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        options.validate()?;
        let disk = locate::existing(dir.as_ref(), &options)?;
        let source = Arc::new(open::for_reading(&disk, &options)?);
        Ok(Self::new(Current::Fixed(Parts { source, writer: None }), options))
    }

    /// Blocks until all that was appended before this call is durable, whatever the flush strategy.
    ///
    /// # Errors
    /// [`Failed`](ErrorKind::Failed) if a sync has failed, now or earlier. On a replica, as
    /// [`append`](Self::append) and [`Ticket::wait`](crate::Ticket::wait).
    pub fn flush(&self) -> Result<()> {
        let source = self.source();
        let offsets = &source.log().offsets;
        offsets.check()?;
        offsets.check_leads()?;
        offsets.flush_to(offsets.written().get())
    }

    /// As [`flush`](Self::flush), awaited on any executor. It covers what was appended before its first poll.
    ///
    /// # Errors
    /// As `flush`.
    pub async fn flush_async(&self) -> Result<()> {
        let source = self.source();
        let offsets = &source.log().offsets;
        offsets.check()?;
        offsets.check_leads()?;
        offsets.flush_to_async(offsets.written().get()).await
    }

    /// What opening the store found and did. `None` for a read-only store.
    pub fn recovery(&self) -> Option<&Recovery> {
        self.0.recovery.as_ref()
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

    fn new(parts: Current, options: Options) -> Self {
        let first = match &parts {
            Current::Fixed(parts) => parts.clone(),
            Current::Replica(parts) => lock(parts).clone(),
        };
        let disk = first.source.state().disk().clone();
        let recovery = first.writer.map(|writer| writer.recovery().clone());
        Self(Arc::new(Inner { parts, options, disk, recovery, process: Process::current() }))
    }

    /// Fails if the store is read-only, has failed or has been closed. It never waits.
    #[cfg(any(feature = "replication", feature = "server"))]
    pub(crate) fn check_writable(&self) -> Result<()> {
        self.writer()?;
        let source = self.source();
        if source.has_ended() { Err(source.end_error()) } else { Ok(()) }
    }

    /// The options that the store was opened with.
    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    /// Fails in a forked child.
    pub(crate) fn check_process(&self) -> Result<()> {
        self.0.process.check()
    }

    pub(crate) fn is_replica(&self) -> bool {
        matches!(self.0.parts, Current::Replica(_))
    }

    #[inline]
    pub(crate) fn source(&self) -> Cow<'_, Arc<Source>> {
        match &self.0.parts {
            Current::Fixed(parts) => Cow::Borrowed(&parts.source),
            Current::Replica(parts) => Cow::Owned(Arc::clone(&lock(parts).source)),
        }
    }

    #[inline]
    fn writer(&self) -> Result<Cow<'_, Arc<Writer>>> {
        self.check_process()?;
        let writer = match &self.0.parts {
            Current::Fixed(parts) => parts.writer.as_ref().map(Cow::Borrowed),
            Current::Replica(parts) => lock(parts).writer.clone().map(Cow::Owned),
        };
        writer.ok_or_else(|| Error::new(ErrorKind::ReadOnly, "the store was opened read-only"))
    }
}

impl fmt::Debug for Store {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.source().fmt(f)
    }
}
