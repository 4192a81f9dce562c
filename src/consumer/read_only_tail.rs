//! The read-only half: keeping up with a writer in another process.
//!
//! A follower sees the page cache, where records are before they are durable. So it syncs what it finds
//! before it shows it, unless the writer has said that it did.

use std::io::PipeWriter;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::derived::Derived;
use crate::io::{Access, FileWatcher, Io};
use crate::log::{self, Log, RecoveryScan};
use crate::sync::{Stoppable, Workers, lock};
use crate::{Error, ErrorKind, IoBackend, Result};

/// A RocketMQ broker rings no bell, so the log is also looked at this often.
const POLL_INTERVAL: Duration = Duration::from_millis(100);
/// With a bell, this is only for a writer that died between an append and the ring.
const POLL_INTERVAL_WITH_EVENTS: Duration = Duration::from_secs(1);
const CATALOG_INTERVAL: Duration = Duration::from_secs(1);

pub struct ReadOnlyTail {
    derived: Arc<Derived>,
    /// Whether a broker may be the writer.
    foreign: bool,
    state: Mutex<State>,
    /// The thread that watches for the writer, once a reader waits. The pipe goes first, and ends its wait.
    watcher: Mutex<Option<(PipeWriter, Workers)>>,
}

struct State {
    /// Made when the first sync is needed.
    io: Option<Io>,
    /// What is wrong at the end of what can be read.
    damage: Option<Error>,
    /// The offset that the adopted catalog covers, and when it was last looked at.
    adopted: (u64, Instant),
}

impl ReadOnlyTail {
    pub fn new(derived: Arc<Derived>, scan: &RecoveryScan) -> Result<Self> {
        let mut state = State {
            io: None,
            damage: scan.damage.clone(),
            adopted: (derived.dispatched().get(), Instant::now()),
        };
        if !scan.clean {
            state.sync(&derived, scan.start, scan.end)?;
        }
        Ok(Self {
            derived,
            foreign: scan.externally_modified,
            state: Mutex::new(state),
            watcher: Mutex::new(None),
        })
    }

    pub fn damage(&self) -> Option<Error> {
        lock(&self.state).damage.clone()
    }

    /// Takes in what the writer has appended and deleted.
    pub fn refresh(&self) -> Result<()> {
        let (derived, mut state) = (&*self.derived, lock(&self.state));
        let Log { segments, offsets, .. } = derived.log();
        if state.damage.is_some() {
            return Ok(());
        }
        if offsets.is_stopped() {
            return offsets.check();
        }
        let known = log::read_hint(derived.disk())?.map_or(0, |mark| mark.offset);
        let from = offsets.durable().get();
        let mut walk = log::walk(segments, from)?;
        while walk.end == segments.end() && segments.extend(derived.disk())? {
            walk = log::walk(segments, walk.end)?;
        }
        segments.settle(from..walk.end);
        if walk.end.is_multiple_of(segments.size()) {
            // A segment with no record in it may yet be removed and made anew.
            segments.forget_from(walk.end);
        }
        state.sync(derived, from.max(known), walk.end)?;
        offsets.written().advance(walk.end);
        offsets.durable().advance(walk.end);

        let is_gone = |offset: u64| derived.disk().len(&segments.path(offset)).map(|len| len.is_none());
        if walk.end < known {
            let overtaken = walk.end == segments.end() && is_gone(walk.end.saturating_sub(1))?;
            let text = format!(
                "the writer has deleted log offset {}, which this reader had not reached; reopen it",
                walk.end
            );
            state.damage =
                Some(if overtaken { Error::new(ErrorKind::NotFound, text).at(walk.end) } else { walk.fault });
        }
        while segments.start() + segments.size() < walk.end && is_gone(segments.start())? {
            derived.catch_up(segments.start() + segments.size())?;
            segments.forget_first();
        }
        if state.adopted.1.elapsed() >= CATALOG_INTERVAL && derived.dispatched().get() > state.adopted.0 {
            state.adopted = (derived.adopt_catalog(state.adopted.0)?, Instant::now());
        }
        Ok(())
    }

    /// Starts the thread that refreshes whenever the writer writes, unless it is running.
    pub fn watch(self: &Arc<Self>) -> Result<()> {
        let (derived, mut watcher) = (&self.derived, lock(&self.watcher));
        if watcher.is_some() || derived.log().offsets.is_stopped() {
            return Ok(());
        }
        let disk = derived.disk();
        let (mut file_watcher, stop) = FileWatcher::new(&disk.current_root())
            .map_err(|cause| Error::io("watch", disk.root(), &cause))?;
        let timeout = if file_watcher.has_events() && !self.foreign {
            POLL_INTERVAL_WITH_EVENTS
        } else {
            POLL_INTERVAL
        };
        let (tail, mut workers) = (Arc::clone(self), Workers::new(derived.log().offsets.clone()));
        workers.spawn("follow", move || {
            loop {
                tail.refresh()?;
                tail.derived.catch_up(tail.derived.log().visible().get())?;
                tail.damage().map_or(Ok(()), Err)?;
                if !file_watcher.wait(timeout) {
                    return Ok(());
                }
            }
        })?;
        *watcher = Some((stop, workers));
        Ok(())
    }

    pub fn close(&self) {
        self.derived.log().offsets.stop();
        let watcher = lock(&self.watcher).take();
        drop(watcher);
    }
}

impl State {
    fn sync(&mut self, derived: &Derived, from: u64, to: u64) -> Result<()> {
        let segments = &derived.log().segments;
        for start in (segments.floor(from)..to).step_by(segments.size() as usize).filter(|_| from < to) {
            let file = derived.disk().open_if_exists(&segments.path(start), Access::Read)?;
            let Some((file, map)) = file.zip(segments.get(start)) else { continue };
            let io = match &mut self.io {
                Some(io) => io,
                None => self.io.insert(Io::new(derived.disk().clone(), IoBackend::Auto)?),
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
