//! A store that is one of several copies of a log, with the calls that whoever keeps the copies alike needs.

#[cfg(feature = "replication")]
mod closed;
#[cfg(feature = "replication")]
mod mend;
#[cfg(feature = "replication")]
mod owning;
#[cfg(feature = "replication")]
mod scrub;
#[cfg(feature = "replication")]
mod transfer;

use std::fmt;
use std::path::Path;
use std::sync::{Arc, PoisonError, RwLock};

#[cfg(feature = "replication")]
pub(crate) use closed::Closed;
#[cfg(feature = "replication")]
pub(crate) use owning::{Pulse, StateFile};
#[cfg(feature = "replication")]
pub(crate) use scrub::Checked;
#[cfg(feature = "replication")]
pub(crate) use transfer::{Extent, Incoming, Outgoing};

use super::background::Hold;
use super::write::Batch;
use super::writer::Writer;
use super::{Store, install, locate, open};
use crate::format::names::INCOMING_PREFIX;
use crate::io::{Access, Io, Lock};
use crate::log::{self, Cursor, Epochs, FilePair, Log, Manifest, Run};
use crate::{Error, ErrorKind, Flush, LogOffset, Options, Raw, Result, WritePath};

/// A store whose log is a copy of another, for a warm standby or a consensus log of your own.
///
/// Its owner appends raw bytes, makes them durable, and then either acknowledges them or truncates them. Readers see
/// only what is acknowledged. [`Store::open`] refuses its directory until it is [detached](Self::detach).
pub struct Replica {
    store: Store,
    /// Held for writing while the log's end is moved, and for reading while bytes that this may erase are in use.
    truncating: RwLock<()>,
}

impl Replica {
    /// Opens the replica in `dir`. A new directory becomes one. So does a lone store, such as a
    /// [backup](Store::backup), and all of its log then counts as acknowledged.
    ///
    /// After a crash, the acknowledged offset may be a few milliseconds older than it was.
    ///
    /// # Errors
    /// As [`Store::open`]. [`InvalidInput`](ErrorKind::InvalidInput) unless the flush strategy is group commit.
    pub fn open(dir: impl AsRef<Path>, options: Options) -> Result<Self> {
        Self::open_with(dir.as_ref(), options, None)
    }

    /// As [`open`](Self::open), but with a hold, retention deletes only what the owner has released.
    pub(crate) fn open_with(dir: &Path, options: Options, hold: Option<Arc<Hold>>) -> Result<Self> {
        Self::check_options(&options)?;
        let mut io = locate::for_writing(dir, &options)?;
        let mut lock = locate::lock(io.disk())?;
        if !Manifest::marks_replica(io.disk()) {
            lock = convert(&mut io, lock, &options)?;
        }
        install::finish_install(&mut io)?;
        // Recovery syncs the directory. On a full disk, a later open makes the file.
        match io.disk().open(&io.disk().path(log::REPLICA_SIGN), Access::Create) {
            Err(error) if error.kind() != ErrorKind::NoSpace => return Err(error),
            _ => {}
        }
        let writer = open::recover(io, lock, options.clone(), hold)?;
        Ok(Self { store: Store::of_writer(writer, options), truncating: RwLock::new(()) })
    }

    fn check_options(options: &Options) -> Result<()> {
        options.validate()?;
        if options.flush != Flush::GroupCommit {
            return Err(Error::invalid("a replica needs the flush strategy group-commit"));
        }
        Ok(())
    }

    /// Makes the replica in `dir` a lone store, which keeps its whole log, acknowledged or not.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if it is no replica, [`Locked`](ErrorKind::Locked) if it is open, or an
    /// I/O error.
    pub fn detach(dir: impl AsRef<Path>, options: Options) -> Result<()> {
        let options = Options { create: false, deliver_timed: false, ..options.without_retention() };
        let mut io = locate::for_writing(dir.as_ref(), &options)?;
        let disk = io.disk().clone();
        let lock = locate::lock(&disk)?;
        if !Manifest::marks_replica(&disk) {
            return Err(Error::new(ErrorKind::NotFound, format!("{} is no replica", disk.root().display())));
        }
        install::finish_install(&mut io)?;
        install::discard_beside(&disk, INCOMING_PREFIX)?;
        install::bring_back_damaged(&mut io)?;
        // A torn tail is cut now. A lone store would believe the stamps in it, which speak of another node's disk.
        let options = options.flush(Flush::GroupCommit);
        let _lock = match open::recover(io.another(options.io)?, lock, options, None) {
            Ok(writer) => writer.close_keeping_lock()?,
            // Only a lone store can be repaired.
            Err(error) if error.kind() == ErrorKind::Damaged => locate::lock(&disk)?,
            Err(error) => return Err(error),
        };
        disk.remove(&disk.path(log::REPLICA_SIGN))?;
        FilePair::load(&disk, &disk.path(log::REPLICA))?.0.remove(&disk)?;
        io.sync_dir(disk.root())
    }

    /// The store, for reading, and for appending while it [leads](Self::lead). It stays valid through truncation, and
    /// so do its readers. Closing it closes the replica.
    pub fn store(&self) -> &Store {
        &self.store
    }

    /// Where the log ends, acknowledged or not.
    pub fn end(&self) -> LogOffset {
        LogOffset(self.log().offsets.written().get())
    }

    /// As [`Store::read_raw`], up to the log's [end](Self::end).
    ///
    /// # Errors
    /// As `Store::read_raw`.
    pub fn read_raw(&self, from: LogOffset, max_len: usize) -> Result<Raw> {
        self.with_log(|log| {
            let in_file = log.offsets.in_file();
            in_file.wait(log.offsets.written().get(), None);
            self.store.source().state().read_raw(from.0, in_file.get(), max_len)
        })
    }

    /// Checks the bytes that another log has from `at` on, and appends them. Returns the new end. The two logs must
    /// have the same segment size. It blocks only under back-pressure.
    ///
    /// # Errors
    /// [`Conflict`](ErrorKind::Conflict) if the log does not end at `at`, and [`InvalidInput`](ErrorKind::InvalidInput)
    /// if the bytes are not whole appends for that offset. Nothing is written then. After one of the errors of
    /// [`Store::append`], the first appends may have been, so go on from [`end`](Self::end).
    pub fn append_raw(&self, at: LogOffset, bytes: &[u8]) -> Result<LogOffset> {
        let writer = self.store.writer()?;
        let mut end = at;
        for run in self.check_raw(writer, at.0, bytes)? {
            end = writer.appender().write(Batch::Copy(&run))?.end;
        }
        Ok(end)
    }

    /// Blocks until the whole log is durable, and returns its end. A replica syncs only when it is told to.
    ///
    /// # Errors
    /// As [`Store::flush`].
    pub fn sync(&self) -> Result<LogOffset> {
        let offsets = &self.log().offsets;
        let end = self.end();
        offsets.sync().map(|()| end)
    }

    /// Says that the log before `end`, where an append ends, will never be truncated. Readers then see it.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if that is not durable yet, or no append ends there.
    pub fn acknowledge(&self, end: LogOffset) -> Result<()> {
        self.with_log(|log| {
            let durable = log.offsets.durable().get();
            if end.0 > durable {
                return Err(Error::invalid(format!(
                    "cannot acknowledge up to {end}: the log is durable up to {durable}"
                )));
            }
            if end.0 < durable && end.0 > log.offsets.acknowledged().get() {
                check_append_ends(log, end.0)?;
            }
            log.offsets.epochs().inspect(|epochs| epochs.acknowledge(end.0));
            Ok(())
        })
    }

    /// Durably erases the log from `end` on, where an append ends. The replica then no longer leads, and the tickets
    /// that were waiting fail.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if that is acknowledged or beyond the log, or no append ends there.
    /// [`Failed`](ErrorKind::Failed) if the disk fails.
    pub fn truncate(&self, end: LogOffset) -> Result<()> {
        let writer = self.store.writer()?;
        let _held = self.truncating.write().unwrap_or_else(PoisonError::into_inner);
        self.store.check_writable()?;
        let log = self.log();
        let written = log.offsets.written().get();
        let acknowledged = log.offsets.acknowledged().get();
        if !(acknowledged..=written).contains(&end.0) {
            return Err(Error::invalid(format!(
                "cannot truncate to {end}: the log is acknowledged up to {acknowledged}, and ends at {written}"
            )));
        }
        log.offsets.in_file().wait(written, None);
        check_append_ends(log, end.0)?;
        writer.truncate(end.0)
    }

    /// Says whether the [store](Self::store) takes appends, which it does not at first. Their tickets wait for
    /// [`acknowledge`](Self::acknowledge), and fail if the lead is given up before that. While a truncation is under way,
    /// the lead cannot be taken.
    pub fn lead(&self, leads: bool) {
        self.with_epochs(if leads { Epochs::begin } else { Epochs::end });
    }

    /// Calls `change`, and then has the appends that are held back try again.
    pub(crate) fn with_epochs(&self, change: impl FnOnce(&Epochs)) {
        let Ok(writer) = self.store.writer() else { return };
        self.log().offsets.epochs().map(change);
        writer.sequencer().back_pressure().wake();
    }

    /// The log, for its offsets and for what is acknowledged.
    pub(crate) fn log(&self) -> &Log {
        self.store.source().log()
    }

    /// Calls `read`, which may look at the part of the log that is not acknowledged.
    pub(crate) fn with_log<T>(&self, read: impl FnOnce(&Log) -> Result<T>) -> Result<T> {
        self.store.check_process()?;
        let _held = self.truncating.read().unwrap_or_else(PoisonError::into_inner);
        // If a truncation has failed, the bytes may have been erased.
        self.store.check_writable()?;
        read(self.log())
    }

    fn check_raw<'a>(&self, writer: &Writer, at: u64, bytes: &'a [u8]) -> Result<Vec<Run<'a>>> {
        let Log { segments, offsets, .. } = writer.state().log();
        if at != offsets.written().get() {
            return Err(Error::not_at_end(at, offsets.written().get()));
        }
        let max_append = writer.sequencer().max_append();
        let runs = log::check_raw(at, bytes, segments.size(), max_append)?;
        for Run { after, offset, bytes, .. } in &runs {
            let why = if offset - after >= segments.size() && offset != after {
                "it follows a segment that a repair has emptied"
            } else if bytes.len() > max_append && writer.write_path() == WritePath::Staged {
                "it exceeds the maximum message size"
            } else {
                continue;
            };
            return Err(Error::invalid(format!("cannot copy the append at log offset {offset}: {why}")));
        }
        Ok(runs)
    }
}

/// Makes a lone store, or an empty directory, a replica. Returns the lock.
fn convert(io: &mut Io, lock: Lock, options: &Options) -> Result<Lock> {
    let disk = io.disk().clone();
    let options = Options { deliver_timed: false, ..options.without_retention() };
    let writer = open::for_writing(io.another(options.io)?, lock, options.clone())?;
    let store = Store::of_writer(writer, options);
    // A position in a file would stay on this node.
    store.move_positions_to_log(|_, _| true)?;
    let lock = store.writer()?.close_keeping_lock()?;
    FilePair::new(&disk.path(log::REPLICA)).save(io, &[])?;
    Ok(lock)
}

/// Fails unless `end` is the acknowledged offset, or an append after that ends there.
fn check_append_ends(log: &Log, end: u64) -> Result<()> {
    let mut cursor = Cursor::new(log.offsets.acknowledged().get());
    let mut is_in_batch = false;
    while let Some(found) = cursor.next(&log.segments, end)? {
        is_in_batch = found.view.continues_batch();
    }
    if is_in_batch || cursor.offset != end {
        return Err(Error::invalid(format!("no append ends at log offset {end}")));
    }
    Ok(())
}

impl fmt::Debug for Replica {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Replica").field(&self.store).finish()
    }
}
