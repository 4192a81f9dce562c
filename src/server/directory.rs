//! The store's directory, for the server's own file in it.
//!
//! It is held by a descriptor, so a write never lands in another directory that has taken over its path.

use std::fs::File;
use std::io::{self, Read, Write};
use std::os::unix::fs::fchown;
use std::path::Path;

use rustix::fs::{AtFlags, Mode, OFlags, fstat, openat, renameat, statat, unlinkat};
use rustix::io::Errno;
use rustix::process::geteuid;

#[derive(Debug)]
pub struct Directory(File);

impl Directory {
    pub fn open(path: &Path) -> io::Result<Self> {
        File::open(path).map(Self)
    }

    /// `None` if there is no such file.
    pub fn read(&self, name: &str) -> io::Result<Option<Vec<u8>>> {
        let mut file = match openat(&self.0, name, OFlags::RDONLY | OFlags::CLOEXEC, Mode::empty()) {
            Err(Errno::NOENT) => return Ok(None),
            opened => File::from(opened?),
        };
        let mut bytes = Vec::new();
        file.read_to_end(&mut bytes)?;
        Ok(Some(bytes))
    }

    /// Replaces a file atomically and durably.
    pub fn replace(&self, name: &str, bytes: &[u8]) -> io::Result<()> {
        let temporary = Path::new(name).with_extension("new");
        // A crash may have left one. If it cannot be removed, creating it fails below.
        let _ = unlinkat(&self.0, &temporary, AtFlags::empty());
        let written = self.create(&temporary, bytes);
        let renamed = written.and_then(|()| Ok(renameat(&self.0, &temporary, &self.0, name)?));
        if renamed.is_err() {
            let _ = unlinkat(&self.0, &temporary, AtFlags::empty());
        }
        renamed?;
        self.0.sync_all()
    }

    fn create(&self, name: &Path, bytes: &[u8]) -> io::Result<()> {
        // Exclusive creation follows no link, so the file that changes owner is always a new one.
        let flags = OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL | OFlags::CLOEXEC;
        let mut file = File::from(openat(&self.0, name, flags, Mode::from_raw_mode(0o666))?);
        if geteuid().is_root() {
            self.give_to_owner(&file)?;
        }
        file.write_all(bytes)?;
        file.sync_all()
    }

    /// The store's owner is the owner of its log, or else of the directory.
    fn give_to_owner(&self, file: &File) -> io::Result<()> {
        let owner = statat(&self.0, "commitlog", AtFlags::empty()).or_else(|_| fstat(&self.0))?;
        if owner.st_uid == fstat(file)?.st_uid {
            return Ok(());
        }
        fchown(file, Some(owner.st_uid), Some(owner.st_gid))
    }
}
