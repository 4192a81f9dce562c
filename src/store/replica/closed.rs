//! Looking at a replica's directory before it is opened, and setting its log aside if that is damaged.

use std::path::Path;

use crate::format::names::DAMAGED_PREFIX;
use crate::io::{Access, Disk, Io, Lock};
use crate::log::{self, Manifest, RecoveryScan};
use crate::store::install::{self, Plan, list_beside, path_beside};
use crate::store::{Replica, Seed, locate};
use crate::{IoBackend, Options, Result};

/// A replica's directory, which is locked.
pub struct Closed {
    io: Io,
    manifest: Manifest,
    segment_size: u64,
    _lock: Lock,
}

impl Closed {
    /// `None` if the directory is no replica's.
    pub fn lock(dir: &Path, options: &Options) -> Result<Option<Self>> {
        Replica::check_options(options)?;
        let mut io = locate::for_writing(dir, options)?;
        if !Manifest::marks_replica(io.disk()) {
            return Ok(None);
        }
        let lock = locate::lock(io.disk())?;
        install::finish_install(&mut io)?;
        let manifest = Manifest::read(io.disk())?;
        let segment_size = manifest.state().map_or(options.segment_size, |state| state.segment_size);
        Ok(Some(Self { io, manifest, segment_size, _lock: lock }))
    }

    pub fn disk(&self) -> &Disk {
        self.io.disk()
    }

    /// The offset up to which the log is known to have been acknowledged.
    pub fn acknowledged(&self) -> u64 {
        self.manifest.mark().map_or(0, |mark| mark.offset)
    }

    pub fn scan(&self) -> Result<RecoveryScan> {
        RecoveryScan::run_to_end(self.disk(), &self.manifest, self.segment_size)
    }

    /// Makes the log an empty one, and gives the owner this state. The old files stay, under other names.
    pub fn set_log_aside(mut self, state: Vec<u8>) -> Result<()> {
        let disk = self.disk().clone();
        // What was set aside earlier reaches further than the copy that has been made since.
        let earlier = list_beside(&disk, DAMAGED_PREFIX)?;
        for start in list_beside(&disk, "")?.into_iter().filter(|start| !earlier.contains(start)) {
            disk.rename(&path_beside(&disk, "", start), &path_beside(&disk, DAMAGED_PREFIX, start))?;
        }
        self.io.create_dirs(&disk.path(log::DIR))?;
        for (path, aside) in install::state_files(&disk).filter(|(_, aside)| !disk.is_file(aside)) {
            // An empty file stands for one that is missing, so that it also takes the place of the new log's.
            disk.open(&path, Access::Create)?;
            disk.rename(&path, &aside)?;
        }
        self.io.sync_dirs(&[disk.path(log::DIR), disk.root().to_owned()])?;
        Plan { segment_size: self.segment_size, start: 0, seed: Seed::default(), state }
            .save(&mut self.io)?;
        install::finish_install(&mut self.io)
    }
}

impl Replica {
    /// Deletes the files that were set aside. With `only_for_room`, they stay if the disk has room for a second log.
    pub(crate) fn discard_damaged(&self, only_for_room: bool) -> Result<()> {
        let disk = self.store.disk();
        let segments = &self.log().segments;
        let set_aside = list_beside(disk, DAMAGED_PREFIX)?.len() as u64 * segments.size();
        if only_for_room && disk.space(segments.dir())?.free / 2 > set_aside {
            return Ok(());
        }
        install::discard_beside(disk, DAMAGED_PREFIX)?;
        install::state_files(disk).try_for_each(|(_, aside)| disk.remove(&aside))?;
        Io::new(disk.clone(), IoBackend::Syscall)?
            .sync_dirs(&[segments.dir().to_owned(), disk.root().to_owned()])
    }
}
