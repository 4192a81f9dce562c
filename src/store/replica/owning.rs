//! What replication needs of a replica beyond the public API.

use super::Replica;
use crate::io::Io;
use crate::log::{self, FilePair};
use crate::store::write::Batch;
use crate::{Error, IoBackend, Result};

/// The state can grow by this much on a full disk.
const SLACK: u64 = 4096;

/// The pair of files that marks a directory as a replica's. Its content is the owner's.
#[derive(Debug)]
pub struct StateFile {
    files: FilePair,
    io: Io,
}

impl StateFile {
    /// `None` if both files are damaged. The state of a new replica is empty.
    pub fn load(replica: &Replica) -> Result<(Self, Option<Vec<u8>>)> {
        let disk = replica.store.disk();
        let (mut files, state) = FilePair::load(disk, &disk.path(log::REPLICA))?;
        files.set_slack(SLACK);
        let mut io = Io::new(disk.clone(), IoBackend::Syscall)?;
        // A vote that a killed node has left in the page cache is about to be acted on.
        files.sync_loaded(&mut io)?;
        Ok((Self { files, io }, state))
    }

    pub fn save(&mut self, state: &[u8]) -> Result<()> {
        self.files.save(&mut self.io, state)
    }
}

impl Replica {
    /// As [`lead`](Self::lead) with `false`, and appends then get this error.
    pub(crate) fn give_up_lead(&self, reason: Error) {
        self.with_epochs(|epochs| {
            epochs.refuse(reason);
            epochs.end();
        });
    }

    /// As [`append_raw`](Self::append_raw), but it awaits room.
    pub(crate) async fn append_raw_async(&self, at: u64, bytes: &[u8]) -> Result<u64> {
        let writer = self.store.writer()?;
        let mut end = at;
        for run in self.check_raw(writer, at, bytes)? {
            end = writer.appender().write_async(Batch::Copy(&run)).await?.end.0;
        }
        Ok(end)
    }

    /// Appends a state record that only holds these bytes, whether or not the store leads. Returns where it lies.
    pub(crate) async fn append_note(&self, note: &[u8]) -> Result<std::ops::Range<u64>> {
        let receipt = self.store.writer()?.appender().write_async(Batch::Note(note)).await?;
        Ok(receipt.offset.0..receipt.end.0)
    }
}
