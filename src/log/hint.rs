//! The durable hint: a small file that tells other processes, and the next open, how far the log is durable.
//!
//! It is never synced, since any copy that survives a crash is true. Writing it also wakes read-only stores,
//! which watch the directory: a store through a mapping raises no event that they could wait for.

use std::time::Duration;

use super::Log;
use crate::Result;
use crate::format::meta::{Envelope, Mark, VERSION};
use crate::io::{Access, Disk, File, Io};
use crate::sync::{deadline_after, wait_any};

const HINT: &str = "uringlog.durable";
/// The file is no longer than this.
const MAX_LEN: u64 = 64;
/// The least time between two writes.
const PAUSE: Duration = Duration::from_millis(5);

pub fn read_hint(disk: &Disk) -> Result<Option<Mark>> {
    let Some(file) = disk.open_if_exists(&disk.path(HINT), Access::Read)? else { return Ok(None) };
    let (bytes, _) = file.salvage(0..MAX_LEN)?;
    Ok(Envelope::decode(&bytes).and_then(|mut envelope| Mark::decode(&mut envelope.payload)))
}

pub fn remove_hint(io: &mut Io) -> Result<()> {
    let disk = io.disk().clone();
    disk.remove(&disk.path(HINT))?;
    io.sync_dir(disk.root())
}

/// The thread that keeps the hint fresh.
#[derive(Debug)]
pub struct HintPublisher {
    file: File,
    log: Log,
}

impl HintPublisher {
    pub fn new(disk: &Disk, log: Log) -> Result<Self> {
        Ok(Self { file: disk.open(&disk.path(HINT), Access::Create)?, log })
    }

    pub fn run(self) -> Result<()> {
        let offsets = &self.log.offsets;
        loop {
            // This is read first, so that the last write has the final offset.
            let has_stopped = offsets.is_stopped();
            let visible = self.log.visible().get();
            let mark = self.log.acknowledged_mark();
            self.write(mark);
            if has_stopped {
                return Ok(());
            }
            offsets.stopped().wait(1, deadline_after(PAUSE));
            let more_to_read = (self.log.visible(), visible + 1);
            let more_acknowledged = (offsets.acknowledged(), mark.offset + 1);
            wait_any([more_to_read, more_acknowledged, (offsets.stopped(), 1)], None);
        }
    }

    fn write(&self, mark: Mark) {
        let bytes = Envelope { version: VERSION, sequence: 0, payload: &mark.encode() }.encode();
        if let Err(error) = self.file.write_at(0, &bytes) {
            tracing::debug!("the durable hint is stale: {error}");
        }
    }
}
