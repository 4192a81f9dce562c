//! A value that survives any crash, kept in two files that are overwritten in turn.
//!
//! A torn write spoils only the older copy. Overwriting needs no free space, which a rename would.
//!
//! Damage to the newer copy looks like a torn write, and brings the older value back. That is harmless for what the log
//! can tell again. A promise to another process is saved with `save_twice`, which leaves no older value.

use std::path::{Path, PathBuf};

use crate::format::meta::{Envelope, VERSION};
use crate::io::{Access, Disk, Io};
use crate::{Error, ErrorKind, Result};

/// A longer file is not read into memory whole. It takes a hundred million timers to come near this.
const MAX_LEN: u64 = 1 << 30;

#[derive(Debug)]
pub struct FilePair {
    /// The files' path without the ending `.0` or `.1`.
    stem: PathBuf,
    /// The sequence number of the newest copy, or 0 if there is none.
    sequence: u64,
    /// Whether both copies and their names are known to be durable.
    both_durable: bool,
    /// The length of the copy that was loaded, until that is known to be durable.
    unsynced_len: Option<u64>,
    /// How many copies were whole at the last load.
    whole_copies: u8,
    /// The digest of what we last wrote to each file, if that write is known to have succeeded.
    written: [Option<u32>; 2],
    /// How many bytes the files keep beyond the value, so that it can grow on a full disk.
    slack: u64,
    /// The format version that is written.
    version: u32,
}

impl FilePair {
    pub fn new(stem: &Path) -> Self {
        Self {
            stem: stem.to_owned(),
            sequence: 0,
            both_durable: false,
            unsynced_len: None,
            whole_copies: 0,
            written: [None; 2],
            slack: 0,
            version: VERSION,
        }
    }

    /// For files that may be written into a store of an earlier format version, and that it can read.
    pub fn with_version(self, version: u32) -> Self {
        Self { version, ..self }
    }

    /// Has the files keep this many bytes beyond the value.
    pub fn set_slack(&mut self, slack: u64) {
        self.slack = slack;
    }

    /// The pair at `stem`, and its newest payload that is whole.
    pub fn load(disk: &Disk, stem: &Path) -> Result<(Self, Option<Vec<u8>>)> {
        let mut files = Self::new(stem);
        let payload = files.reload(disk)?;
        Ok((files, payload))
    }

    /// Reads `STEM.0` and `STEM.1`, and returns the newest payload that is whole.
    pub fn reload(&mut self, disk: &Disk) -> Result<Option<Vec<u8>>> {
        let mut sequence = 0;
        let mut newest = None;
        self.whole_copies = 0;
        for path in [self.path(0), self.path(1)] {
            let Some(file) = disk.open_if_exists(&path, Access::Read)? else {
                self.both_durable = false;
                continue;
            };
            let mut bytes = file.read_vec(0..file.len()?.min(MAX_LEN))?;
            let Some(envelope) = Envelope::decode(&bytes) else { continue };
            if envelope.version > VERSION {
                let text = format!(
                    "{} has format version {}, and this uringlog reads up to {VERSION}",
                    path.display(),
                    envelope.version
                );
                return Err(Error::new(ErrorKind::Unsupported, text));
            }
            self.whole_copies += 1;
            if (sequence + 1..u64::MAX / 2).contains(&envelope.sequence) {
                sequence = envelope.sequence;
                let range = Envelope::HEAD_LEN..Envelope::HEAD_LEN + envelope.payload.len();
                bytes.truncate(range.end);
                bytes.drain(..range.start);
                newest = Some(bytes);
            }
        }
        self.both_durable &= sequence == self.sequence;
        self.sequence = sequence;
        self.unsynced_len = newest.as_ref().map(|payload| (Envelope::FRAME_LEN + payload.len()) as u64);
        Ok(newest)
    }

    pub fn has_value(&self) -> bool {
        self.sequence > 0
    }

    /// Whether one copy could not be read at the last load, so that the value may be an older one.
    #[cfg(feature = "replication")]
    pub fn may_be_older(&self) -> bool {
        self.whole_copies < 2
    }

    /// Removes both files. That is not durable until their directory is synced.
    pub fn remove(&self, disk: &Disk) -> Result<()> {
        // The older copy goes first, so that a kill cannot bring its value back.
        disk.remove(&self.path(self.sequence + 1))?;
        disk.remove(&self.path(self.sequence))
    }

    /// Whether both copies and their names are known to be durable.
    pub fn both_durable(&self) -> bool {
        self.both_durable
    }

    /// Fails if a file holds a whole value that is not the one we wrote there. A missing file is no error.
    pub fn check_unchanged(&self, disk: &Disk) -> Result<()> {
        for (path, written) in [self.path(0), self.path(1)].iter().zip(self.written) {
            let Some(file) = disk.open_if_exists(path, Access::Read)? else { continue };
            let Some(written) = written else { continue };
            let bytes = file.read_vec(0..file.len()?.min(MAX_LEN))?;
            if Envelope::decode(&bytes).is_some_and(|found| found.digest() != written) {
                return Err(Error::changed_while_open(path, "replaced"));
            }
        }
        Ok(())
    }

    /// Makes the copy that was loaded durable. An earlier writer may have left it in the page cache alone.
    pub fn sync_loaded(&mut self, io: &mut Io) -> Result<()> {
        let Some(len) = self.unsynced_len else { return Ok(()) };
        if let Some(file) = io.disk().open_if_exists(&self.path(self.sequence), Access::Write)? {
            // After a sync has failed, the kernel calls its pages clean. They reach the disk only if they are written again.
            // That must not take the last free blocks, which opening a store on a full disk needs.
            if !file.copies_on_write(0..len)? {
                unless_full(file.write_at(0, &file.read_vec(0..len)?))?;
            }
            io.sync_file(&file)?;
        }
        self.unsynced_len = None;
        Ok(())
    }

    /// Makes `payload` the durable value.
    pub fn save(&mut self, io: &mut Io, payload: &[u8]) -> Result<()> {
        if self.both_durable {
            return self.write_next(io, payload);
        }
        let had_value = self.has_value();
        if had_value {
            self.sync_loaded(io)?;
        } else {
            self.write_next(io, payload)?;
        }
        // One copy is on the disk, with its name, before the other is touched. So `STEM.0` shows that there was a value.
        self.sync_names(io)?;
        // Writing both copies reserves their blocks for a day when the disk is full.
        self.write_next(io, payload)?;
        self.sync_names(io)?;
        if had_value {
            self.write_next(io, payload)?;
        }
        self.both_durable = true;
        Ok(())
    }

    fn sync_names(&self, io: &mut Io) -> Result<()> {
        io.sync_dir(self.stem.parent().unwrap_or(&self.stem))
    }

    /// As [`save`](Self::save), in both copies.
    #[cfg(feature = "replication")]
    pub fn save_twice(&mut self, io: &mut Io, payload: &[u8]) -> Result<()> {
        if self.both_durable {
            self.write_next(io, payload)?;
        }
        self.save(io, payload)
    }

    /// Overwrites the older copy, and syncs it.
    fn write_next(&mut self, io: &mut Io, payload: &[u8]) -> Result<()> {
        let sequence = self.sequence + 1;
        let file = io.disk().open(&self.path(sequence), Access::Create)?;
        let envelope = Envelope { version: self.version, sequence, payload };
        let (head, crc) = envelope.frame();
        let written = &mut self.written[(sequence % 2) as usize];
        *written = None;
        // The payload can be large, so it is not copied into its frame.
        let used = file.write_parts(&[&head, payload, &crc])?;
        *written = Some(envelope.digest());
        let len = file.len()?;
        let needed = used + self.slack;
        if len < needed {
            unless_full(file.write_zeros(len..needed + self.slack / 2))?;
        }
        io.sync_file(&file)?;
        self.sequence = sequence;
        Ok(())
    }

    fn path(&self, sequence: u64) -> PathBuf {
        let mut path = self.stem.clone().into_os_string();
        path.push(if sequence.is_multiple_of(2) { ".0" } else { ".1" });
        path.into()
    }
}

/// For a write that the value can do without.
fn unless_full(written: Result<()>) -> Result<()> {
    match written {
        Err(error) if error.kind() == ErrorKind::NoSpace => Ok(()),
        other => other,
    }
}
