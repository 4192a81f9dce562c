//! How a read-only store keeps up with a writer in another process.
//!
//! It reads the page cache, where records appear before they are durable. So it syncs the records that it finds
//! before readers see them, unless the writer's hint in `uringlog.durable` already covers them.

use std::io::PipeWriter;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::io::{Access, FileWatcher, Io};
use crate::log::{self, Log, RecoveryScan};
use crate::state::State;
use crate::sync::{Stoppable, Workers, lock};
use crate::{Error, ErrorKind, IoBackend, Result};

/// A RocketMQ broker does not update `uringlog.durable`, so poll this often while one may be the writer, or if
/// the file cannot be watched.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// Otherwise polling is only for a writer that died after an append, before it updated the file.
const POLL_INTERVAL_WITH_EVENTS: Duration = Duration::from_secs(1);
/// The writer's catalog is read again at most this often.
const CATALOG_INTERVAL: Duration = Duration::from_secs(1);

/// Extends a read-only store's log as the writer appends to it.
pub struct ReadOnlyTail {
    state: Arc<State>,
    /// Whether a broker may be the writer.
    broker_may_write: bool,
    /// A replica's records can be taken back until its hint covers them.
    is_replica: bool,
    progress: Mutex<Progress>,
    /// The thread that watches for the writer, once a reader waits. The pipe is dropped first, to end its wait.
    watcher: Mutex<Option<(PipeWriter, Workers)>>,
}

struct Progress {
    /// Made when the first sync is needed.
    io: Option<Io>,
    /// What is wrong at the end of what can be read.
    damage: Option<Error>,
    /// The log offset that the catalog in use covers.
    catalog_offset: u64,
    /// When the catalog was last read.
    catalog_read_at: Instant,
    /// When the log's directory had last changed at that time.
    dir_changed_ms: Option<i64>,
}

impl ReadOnlyTail {
    pub fn new(state: Arc<State>, scan: &RecoveryScan) -> Result<Self> {
        let mut progress = Progress {
            io: None,
            damage: scan.damage.clone(),
            catalog_offset: state.dispatched().get(),
            catalog_read_at: Instant::now(),
            dir_changed_ms: None,
        };
        if !scan.clean {
            progress.sync(&state, scan.start, scan.end)?;
        }
        Ok(Self {
            state,
            broker_may_write: scan.externally_modified,
            is_replica: scan.is_replica,
            progress: Mutex::new(progress),
            watcher: Mutex::new(None),
        })
    }

    pub fn damage(&self) -> Option<Error> {
        lock(&self.progress).damage.clone()
    }

    /// Takes in what the writer has appended and deleted.
    pub fn refresh(&self) -> Result<()> {
        let mut progress = lock(&self.progress);
        let end = self.state.log().visible();
        let before = end.get();
        self.take_in(&mut progress)?;
        if end.get() > before || progress.damage.is_some() {
            return Ok(());
        }
        let Err(cause) = self.check_in_place(before) else { return Ok(()) };
        // A writer that has gone on meanwhile may have deleted the segment itself.
        self.take_in(&mut progress)?;
        if end.get() == before && progress.damage.is_none() {
            if cause.kind() != ErrorKind::Failed {
                return Err(cause);
            }
            let root = self.state.disk().root().display();
            let text =
                format!("the log of {root} was deleted or replaced while it was being read; reopen it");
            progress.damage = Some(Error::new(ErrorKind::NotFound, text));
        }
        Ok(())
    }

    /// Fails if the log that has been read up to `end` is no longer the store's, so that nothing can be added to it.
    fn check_in_place(&self, end: u64) -> Result<()> {
        let disk = self.state.disk();
        let segments = &self.state.log().segments;
        match end.checked_sub(1).and_then(|last| segments.get(last)) {
            Some(file) => file.check_in_place(disk),
            None => disk.check_held(segments.dir()),
        }
    }

    fn take_in(&self, progress: &mut Progress) -> Result<()> {
        let state = &*self.state;
        let Log { segments, offsets, .. } = state.log();
        if progress.damage.is_some() {
            return Ok(());
        }
        if offsets.is_stopped() {
            return offsets.check();
        }
        let hint = log::read_hint(state.disk())?.map_or(0, |mark| mark.offset);
        let from = offsets.durable().get();
        let until = if self.is_replica { hint } else { u64::MAX };
        let mut walk = log::walk(state.disk(), segments, from, until)?;
        while walk.end == segments.end() && segments.extend(state.disk())? {
            walk = log::walk(state.disk(), segments, walk.end, until)?;
        }
        // A segment that was closed before it was mapped may be thinned already.
        let has_skipped = segments.floor(walk.end) > segments.floor(from) + segments.size();
        segments.settle(from..walk.end);
        if walk.end.is_multiple_of(segments.size()) {
            // A segment with no record in it may yet be removed and made anew.
            segments.forget_from(walk.end);
        }
        progress.sync(state, from.max(hint), walk.end)?;
        offsets.written().advance(walk.end);
        offsets.durable().advance(walk.end);

        let is_gone = |offset: u64| state.disk().len(&segments.path(offset)).map(|len| len.is_none());
        if walk.end < hint || walk.is_unreadable {
            let overtaken = walk.end == segments.end() && is_gone(walk.end.saturating_sub(1))?;
            let text = format!(
                "the writer has deleted log offset {}, which this reader had not reached; reopen it",
                walk.end
            );
            progress.damage =
                Some(if overtaken { Error::new(ErrorKind::NotFound, text).at(walk.end) } else { walk.fault });
        }
        while segments.start() + segments.size() < walk.end && is_gone(segments.start())? {
            state.catch_up(segments.start() + segments.size())?;
            segments.forget_first();
        }
        if has_skipped || progress.catalog_read_at.elapsed() >= CATALOG_INTERVAL {
            self.take_in_files(progress)?;
            progress.catalog_read_at = Instant::now();
        }
        Ok(())
    }

    /// Takes in what the writer's checkpoints and its thinning have done.
    fn take_in_files(&self, progress: &mut Progress) -> Result<()> {
        let state = &*self.state;
        let Log { segments, offsets, .. } = state.log();
        let changed_ms = state.disk().modified_ms(segments.dir()).ok();
        let has_changed = std::mem::replace(&mut progress.dir_changed_ms, changed_ms) != changed_ms;
        let mut thinned = Vec::new();
        let closed = segments.start()..segments.floor(offsets.durable().get());
        for start in closed.step_by(segments.size() as usize).filter(|_| has_changed) {
            if segments.get(start).is_some_and(|file| file.check_in_place(state.disk()).is_err()) {
                thinned.extend(
                    segments.map(state.disk(), start)?.filter(|file| file.len() as u64 == segments.size()),
                );
            }
        }
        // The writer saves what has expired before it removes that, so the catalog is read second.
        if has_changed || state.dispatched().get() > progress.catalog_offset {
            progress.catalog_offset = state.reload_catalog(progress.catalog_offset)?;
        }
        for file in thinned {
            // The copy may lack state records that this store has yet to apply.
            state.catch_up(file.end())?;
            segments.replace(file);
        }
        Ok(())
    }

    /// Starts the thread that refreshes whenever the writer writes, unless it is running.
    pub fn watch(self: &Arc<Self>) -> Result<()> {
        let state = &self.state;
        let mut watcher = lock(&self.watcher);
        if watcher.is_some() || state.log().offsets.is_stopped() {
            return Ok(());
        }
        let disk = state.disk();
        let (mut file_watcher, stop) = FileWatcher::new(&disk.current_root())
            .map_err(|cause| Error::io("watch", disk.root(), &cause))?;
        let timeout = if file_watcher.has_events() && !self.broker_may_write {
            POLL_INTERVAL_WITH_EVENTS
        } else {
            POLL_INTERVAL
        };
        let tail = Arc::clone(self);
        let mut workers = Workers::new(state.log().offsets.clone());
        workers.spawn("follow", move || {
            loop {
                tail.refresh()?;
                tail.state.catch_up(tail.state.log().visible().get())?;
                if let Some(damage) = tail.damage() {
                    return Err(damage);
                }
                if !file_watcher.wait(timeout) {
                    return Ok(());
                }
            }
        })?;
        *watcher = Some((stop, workers));
        Ok(())
    }

    /// Ends the readers' waits, and joins the watching thread.
    pub fn close(&self) {
        self.state.log().offsets.stop();
        let watcher = lock(&self.watcher).take();
        drop(watcher);
    }
}

impl Progress {
    /// Makes the log between two offsets durable.
    fn sync(&mut self, state: &State, from: u64, to: u64) -> Result<()> {
        if from >= to {
            return Ok(());
        }
        let segments = &state.log().segments;
        for start in (segments.floor(from)..to).step_by(segments.size() as usize) {
            let Some(file) = state.disk().open_if_exists(&segments.path(start), Access::Read)? else {
                continue;
            };
            let Some(map) = segments.get(start) else { continue };
            let io = match &mut self.io {
                Some(io) => io,
                None => self.io.insert(Io::new(state.disk().clone(), IoBackend::Auto)?),
            };
            match map.sync_through(io, &file, from..to) {
                // A filesystem that cannot be written has nothing to sync.
                Err(error) if matches!(error.raw_os_error(), Some(libc::EINVAL | libc::EROFS)) => {}
                other => other?,
            }
        }
        Ok(())
    }
}
