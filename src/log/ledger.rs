//! The files in a store's root that say how far the log is durable and how the last writer ended.
//!
//! | File | Says |
//! |---|---|
//! | `uringlog.state.{0,1}` | Format version, segment size, a durable mark, and whether the store was closed |
//! | `uringlog.durable` | A later durable mark. It is never synced, since any copy that survives is true. |
//! | `abort`, `checkpoint` | The same, for RocketMQ |

use std::path::{Path, PathBuf};
use std::time::Duration;

use super::Log;
use crate::format::cursor::Reader;
use crate::format::meta::{BrokerCheckpoint, Envelope, LogState, Mark, VERSION};
use crate::io::{Access, Disk, File, Io, Slots};
use crate::sync::{deadline_after, wait_any};
use crate::{ErrorKind, Result};

pub const STATE: &str = "uringlog.state";
pub const HINT: &str = "uringlog.durable";
pub const ABORT: &str = "abort";
pub const CHECKPOINT: &str = "checkpoint";
/// The least time between two writes of the hint.
const HINT_PAUSE: Duration = Duration::from_millis(5);

#[derive(Debug)]
pub struct Ledger {
    root: PathBuf,
    slots: Slots,
    /// `None` in a store that uringlog has not written to.
    pub state: Option<LogState>,
    hint: Option<Mark>,
    pub abort: bool,
    pub broker: BrokerCheckpoint,
}

impl Ledger {
    pub fn read(disk: &Disk, root: &Path) -> Result<Self> {
        let (slots, state) = Slots::load(disk, &root.join(STATE))?;
        let checkpoint = read_head(disk, &root.join(CHECKPOINT))?;
        Ok(Self {
            root: root.to_owned(),
            slots,
            state: state.as_deref().and_then(LogState::decode),
            hint: Self::read_hint(disk, root)?,
            abort: disk.len(&root.join(ABORT))?.is_some(),
            broker: BrokerCheckpoint::decode(&mut Reader(&checkpoint)).unwrap_or_default(),
        })
    }

    pub fn read_hint(disk: &Disk, root: &Path) -> Result<Option<Mark>> {
        let bytes = read_head(disk, &root.join(HINT))?;
        Ok(Envelope::decode(&bytes).and_then(|envelope| Mark::decode(&mut Reader(envelope.payload))))
    }

    /// The furthest point known to be durable.
    pub fn mark(&self) -> Option<Mark> {
        self.state.map(|state| state.durable).into_iter().chain(self.hint).max_by_key(|mark| mark.offset)
    }

    /// Whether these files alone show that something else has written to the store since we did.
    pub fn shows_visit(&self) -> bool {
        self.state.is_none_or(|state| {
            state.closed && self.abort || ![state.broker, BrokerCheckpoint::default()].contains(&self.broker)
        })
    }

    /// Whether the last writer, whichever it was, closed the store.
    pub fn is_clean(&self) -> bool {
        !self.abort && (self.shows_visit() || self.state.is_some_and(|state| state.closed))
    }

    /// Records that a writer is at work. It comes before any other change to the store.
    pub fn begin(&mut self, io: &mut Io, visited: bool) -> Result<()> {
        // In this order, `abort` beside a closed state can only be a broker's.
        if let Some(state) = self.state.filter(|state| state.closed && !visited) {
            self.save(io, LogState { closed: false, ..state })?;
        }
        self.abort = false;
        match self.mark_open(io) {
            // On a full disk, a store can still be read and trimmed. It is appends that need the marker.
            Err(error) if error.kind() == ErrorKind::NoSpace && !visited => Ok(()),
            other => other,
        }
    }

    /// Durably creates `abort`, unless that has been done.
    pub fn mark_open(&mut self, io: &mut Io) -> Result<()> {
        if !self.abort {
            io.disk().open(&self.root.join(ABORT), Access::Create)?;
            io.sync_dir(&self.root)?;
            self.abort = true;
        }
        Ok(())
    }

    /// Fails if another store's state has been put in the place of ours.
    pub fn check_unchanged(&self, disk: &Disk) -> Result<()> {
        self.slots.check_unchanged(disk)
    }

    /// Records a recovered log.
    pub fn opened(
        &mut self,
        io: &mut Io,
        segment_size: u64,
        durable: Mark,
        last_store_ms: i64,
    ) -> Result<()> {
        self.save(io, LogState { segment_size, durable, last_store_ms, closed: false, broker: self.broker })?;
        // With zeros there, a broker that starts after our crash checks every queue and key against the log.
        self.write_checkpoint(io, BrokerCheckpoint::default())
    }

    pub fn advance(&mut self, io: &mut Io, durable: Mark, last_store_ms: i64) -> Result<()> {
        match self.state {
            Some(state) if state.durable != durable => {
                self.save(io, LogState { durable, last_store_ms, ..state })
            }
            _ => Ok(()),
        }
    }

    /// For a repair, which may end the log before the hint.
    pub fn forget_hint(&mut self, io: &mut Io) -> Result<()> {
        self.hint = None;
        io.disk().remove(&self.root.join(HINT))?;
        io.sync_dir(&self.root)
    }

    /// Records a clean close. Everything else must be durable.
    pub fn close(&mut self, io: &mut Io, broker: BrokerCheckpoint) -> Result<()> {
        let Some(state) = self.state.map(|state| LogState { broker, ..state }) else { return Ok(()) };
        self.save(io, state)?;
        self.write_checkpoint(io, broker)?;
        io.disk().remove(&self.root.join(ABORT))?;
        io.sync_dir(&self.root)?;
        self.save(io, LogState { closed: true, ..state })
    }

    fn save(&mut self, io: &mut Io, state: LogState) -> Result<()> {
        self.slots.save(io, &state.encode())?;
        self.state = Some(state);
        Ok(())
    }

    fn write_checkpoint(&mut self, io: &mut Io, checkpoint: BrokerCheckpoint) -> Result<()> {
        let file = io.disk().open(&self.root.join(CHECKPOINT), Access::Create)?;
        file.set_len(file.len()?.max(BrokerCheckpoint::FILE_LEN))?;
        file.write_at(0, &checkpoint.encode())?;
        self.broker = checkpoint;
        io.sync_file(&file)
    }

    /// The service that keeps the hint fresh. Its writes also wake followers in other processes.
    pub fn herald(&self, disk: &Disk, log: Log) -> Result<impl FnOnce() -> Result<()> + use<>> {
        let file = disk.open(&self.root.join(HINT), Access::Create)?;
        Ok(move || {
            let progress = &log.progress;
            loop {
                let stopped = progress.is_stopped();
                let (visible, mark) = (log.visible().get(), log.durable_mark());
                write_hint(&file, mark);
                if stopped {
                    return Ok(());
                }
                progress.stop.wait(1, deadline_after(HINT_PAUSE));
                wait_any(
                    [(log.visible(), visible + 1), (&progress.durable, mark.offset + 1), (&progress.stop, 1)],
                    None,
                );
            }
        })
    }
}

fn write_hint(file: &File, mark: Mark) {
    if let Err(error) =
        file.write_at(0, &Envelope { version: VERSION, sequence: 0, payload: &mark.encode() }.encode())
    {
        tracing::debug!("the durable hint is stale: {error}");
    }
}

/// The first bytes of a small file, or none if it is missing.
fn read_head(disk: &Disk, path: &Path) -> Result<Vec<u8>> {
    disk.open_if_exists(path, Access::Read)?.map_or(Ok(Vec::new()), |file| file.read_vec(0..64))
}
