//! The manifest: the files in a store's root that say how far the log is durable, and how the last writer ended.
//!
//! | File | Says |
//! |---|---|
//! | `uringlog.state.0` and `.1` | The format version, the segment size, a durable mark, and whether the store was closed |
//! | `uringlog.replica.0` and `.1` | That the store is a replica. Its log is then acknowledged only up to the mark. |
//! | `abort`, `checkpoint` | The same for RocketMQ: `abort` is there while a writer is at work |

use super::FilePair;
use super::hint::{read_hint, remove_hint};
use crate::format::meta::{BrokerCheckpoint, ManifestData, Mark};
use crate::io::{Access, Disk, Io};
use crate::{ErrorKind, Result};

pub const STATE: &str = "uringlog.state";
pub const REPLICA: &str = "uringlog.replica";
/// An empty file that says the same, so that a replica which has lost those two does not pass for a lone store.
pub const REPLICA_SIGN: &str = "uringlog.is-replica";
const ABORT: &str = "abort";
const CHECKPOINT: &str = "checkpoint";

#[derive(Debug)]
pub struct Manifest {
    disk: Disk,
    files: FilePair,
    state: Option<ManifestData>,
    /// The durable hint, as it was when the manifest was read.
    hint: Option<Mark>,
    has_abort: bool,
    is_replica: bool,
    broker: BrokerCheckpoint,
}

impl Manifest {
    pub fn read(disk: &Disk) -> Result<Self> {
        let (files, state) = FilePair::load(disk, &disk.path(STATE))?;
        let checkpoint = match disk.open_if_exists(&disk.path(CHECKPOINT), Access::Read)? {
            Some(file) => file.salvage(0..BrokerCheckpoint::FILE_LEN)?.0,
            None => Vec::new(),
        };
        Ok(Self {
            disk: disk.clone(),
            files,
            state: state.as_deref().and_then(ManifestData::decode),
            hint: read_hint(disk)?,
            has_abort: disk.len(&disk.path(ABORT))?.is_some(),
            is_replica: Self::marks_replica(disk),
            broker: BrokerCheckpoint::decode(&mut checkpoint.as_slice()).unwrap_or_default(),
        })
    }

    /// Whether the directory is a replica's. Damaged files say so too, but a first save that was cut short does not.
    pub fn marks_replica(disk: &Disk) -> bool {
        let exists = |name: &str| disk.is_file(&disk.path(name));
        let has_no_value = || matches!(FilePair::load(disk, &disk.path(REPLICA)), Ok((_, None)));
        exists(REPLICA_SIGN)
            || exists(&format!("{REPLICA}.0"))
            || (exists(&format!("{REPLICA}.1")) && !has_no_value())
    }

    pub fn is_replica(&self) -> bool {
        self.is_replica
    }

    /// `None` in a store that uringlog has not written to.
    pub fn state(&self) -> Option<ManifestData> {
        self.state
    }

    /// What RocketMQ's `checkpoint` says.
    pub fn broker_checkpoint(&self) -> BrokerCheckpoint {
        self.broker
    }

    /// No later record may have an earlier store time than this.
    pub fn last_store_ms(&self) -> i64 {
        self.state.map_or(1, |state| state.last_store_ms)
    }

    /// The furthest point that is known to be durable.
    pub fn mark(&self) -> Option<Mark> {
        let saved = self.state.map(|state| state.durable);
        saved.into_iter().chain(self.hint).max_by_key(|mark| mark.offset)
    }

    /// Whether these files alone show that another program has written to the store since we did.
    pub fn shows_external_change(&self) -> bool {
        let Some(state) = self.state else { return true };
        let has_foreign_abort = state.closed && self.has_abort;
        let has_our_checkpoint = self.broker == state.broker || self.broker == BrokerCheckpoint::default();
        has_foreign_abort || !has_our_checkpoint
    }

    /// Whether the last writer, whichever program it was, closed the store.
    pub fn is_clean(&self) -> bool {
        let we_closed = self.state.is_some_and(|state| state.closed);
        !self.has_abort && (we_closed || self.shows_external_change())
    }

    /// Records that a writer is at work. It comes before any other change to the store.
    pub fn begin(&mut self, io: &mut Io, externally_modified: bool) -> Result<()> {
        // The state is saved first. So `abort` beside a state that says "closed" can only be a broker's.
        if let Some(state) = self.state.filter(|state| state.closed && !externally_modified) {
            self.save(io, ManifestData { closed: false, ..state })?;
        }
        self.has_abort = false;
        match self.create_abort(io) {
            // On a full disk, a store can still be read and trimmed. Only appends need the file.
            Err(error) if error.kind() == ErrorKind::NoSpace && !externally_modified => Ok(()),
            other => other,
        }
    }

    /// Durably creates `abort`, unless that has been done.
    pub fn create_abort(&mut self, io: &mut Io) -> Result<()> {
        if !self.has_abort {
            self.disk.open(&self.disk.path(ABORT), Access::Create)?;
            io.sync_dir(self.disk.root())?;
            self.has_abort = true;
        }
        Ok(())
    }

    /// Fails if another store's state has been put in the place of ours.
    pub fn check_unchanged(&self) -> Result<()> {
        self.files.check_unchanged(&self.disk)
    }

    /// Records a log that has been recovered.
    pub fn opened(
        &mut self,
        io: &mut Io,
        segment_size: u64,
        durable: Mark,
        last_store_ms: i64,
    ) -> Result<()> {
        self.save(
            io,
            ManifestData { segment_size, durable, last_store_ms, closed: false, broker: self.broker },
        )?;
        // With zeros there, a broker that starts after our crash checks every queue and key against the log.
        self.write_checkpoint(io, BrokerCheckpoint::default())
    }

    /// Records a later durable mark.
    pub fn advance(&mut self, io: &mut Io, durable: Mark, last_store_ms: i64) -> Result<()> {
        match self.state {
            Some(state) if state.durable != durable => {
                debug_assert!(durable.offset >= state.durable.offset, "the durable mark only grows");
                self.save(io, ManifestData { durable, last_store_ms, ..state })
            }
            _ => Ok(()),
        }
    }

    /// For a log that is about to end before the hint.
    pub fn forget_hint(&mut self, io: &mut Io) -> Result<()> {
        self.hint = None;
        remove_hint(io)
    }

    /// Records a clean close. Everything else must be durable.
    pub fn close(&mut self, io: &mut Io, broker: BrokerCheckpoint) -> Result<()> {
        let Some(state) = self.state else { return Ok(()) };
        let state = ManifestData { broker, ..state };
        self.save(io, state)?;
        self.write_checkpoint(io, broker)?;
        self.disk.remove(&self.disk.path(ABORT))?;
        io.sync_dir(self.disk.root())?;
        self.save(io, ManifestData { closed: true, ..state })
    }

    fn save(&mut self, io: &mut Io, state: ManifestData) -> Result<()> {
        self.files.save(io, &state.encode())?;
        self.state = Some(state);
        Ok(())
    }

    fn write_checkpoint(&mut self, io: &mut Io, checkpoint: BrokerCheckpoint) -> Result<()> {
        let file = self.disk.open(&self.disk.path(CHECKPOINT), Access::Create)?;
        file.set_len(file.len()?.max(BrokerCheckpoint::FILE_LEN))?;
        file.write_at(0, &checkpoint.encode())?;
        self.broker = checkpoint;
        io.sync_file(&file)
    }
}
