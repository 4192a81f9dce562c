//! What replication needs of a replica beyond the public API.

use super::Replica;
use crate::io::{Access, Disk, File, Io};
use crate::log::{self, FilePair};
use crate::store::write::Batch;
use crate::{Error, IoBackend, Result};

/// The state can grow by this much on a full disk.
const SLACK: u64 = 4096;

/// The pair of files that marks a directory as a replica's. Its content is the owner's, and both files have it.
#[derive(Debug)]
pub struct StateFile {
    files: FilePair,
    io: Io,
}

impl StateFile {
    /// `None` if both files are damaged. The state of a new replica is empty.
    pub fn load(disk: &Disk) -> Result<(Self, Option<Vec<u8>>)> {
        let (mut files, state) = FilePair::load(disk, &disk.path(log::REPLICA))?;
        files.set_slack(SLACK);
        Ok((Self { files, io: Io::new(disk.clone(), IoBackend::Syscall)? }, state))
    }

    /// Whether only one of the files could be read.
    pub fn lacks_copy(&self) -> bool {
        self.files.may_be_older()
    }

    pub fn save(&mut self, state: &[u8]) -> Result<()> {
        self.files.save_twice(&mut self.io, state)
    }
}

/// A file without a name on each of the store's filesystems, for finding out whether those still take writes.
#[derive(Debug)]
pub struct Pulse {
    files: Vec<File>,
    io: Io,
}

impl Pulse {
    pub fn new(disk: &Disk) -> Result<Self> {
        let mut dirs = vec![disk.path(log::DIR), disk.root().to_owned()];
        dirs.dedup_by_key(|dir| disk.identity(dir).map(|identity| identity.device()));
        let files = dirs.iter().map(|dir| disk.open(dir, Access::Unnamed)).collect::<Result<_>>()?;
        Ok(Self { files, io: Io::new(disk.clone(), IoBackend::Syscall)? })
    }

    /// It blocks for as long as a disk hangs.
    pub fn take(mut self) -> Result<Self> {
        self.files.iter().try_for_each(|file| file.write_at(0, &[1]))?;
        self.io.sync_files(&self.files)?;
        Ok(self)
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
