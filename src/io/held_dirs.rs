//! The directories that a store holds open.
//!
//! A path can come to mean another directory at any moment: `mv data data.old; mv backup data`. So paths are
//! only names for messages. Each is resolved from the descriptor of the nearest directory that is held.

use std::fs::{File, Metadata};
use std::io;
use std::os::fd::{AsFd, BorrowedFd};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, PoisonError, RwLock};

use rustix::fs::{AtFlags, CWD, StatxFlags, makedev, statat, statx};
use rustix::io::Errno;

/// Tells a file or directory from every other that exists at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Identity {
    device: u64,
    inode: u64,
}

impl Identity {
    pub fn of(metadata: &Metadata) -> Self {
        Self { device: metadata.dev(), inode: metadata.ino() }
    }

    #[cfg(feature = "replication")]
    pub fn device(self) -> u64 {
        self.device
    }

    /// Of what `name` leads to, through any links.
    pub(super) fn at(dir: BorrowedFd<'_>, name: &Path) -> io::Result<Self> {
        // Asking for the times too, as `stat` does, makes the kernel update them on the next write.
        match statx(dir, name, AtFlags::empty(), StatxFlags::INO) {
            Ok(found) => {
                Ok(Self { device: makedev(found.stx_dev_major, found.stx_dev_minor), inode: found.stx_ino })
            }
            Err(Errno::NOSYS) => {
                let found = statat(dir, name, AtFlags::empty())?;
                Ok(Self { device: found.st_dev, inode: found.st_ino })
            }
            Err(cause) => Err(cause.into()),
        }
    }
}

/// The store's root comes first, and directories within it follow.
#[derive(Debug, Default)]
pub struct HeldDirs(RwLock<Vec<(PathBuf, Arc<File>)>>);

/// A path, as a directory and a name relative to it.
pub struct Resolved<'a> {
    /// `None` for a path outside the store.
    dir: Option<Arc<File>>,
    pub name: &'a Path,
}

impl Resolved<'_> {
    pub fn dir(&self) -> BorrowedFd<'_> {
        self.dir.as_ref().map_or(CWD, |dir| dir.as_fd())
    }

    pub fn is_in_store(&self) -> bool {
        self.dir.is_some()
    }
}

impl HeldDirs {
    pub fn get(&self, path: &Path) -> Option<Arc<File>> {
        let held = self.0.read().unwrap_or_else(PoisonError::into_inner);
        held.iter().find(|(name, _)| name == path).map(|(_, dir)| Arc::clone(dir))
    }

    pub fn add(&self, path: &Path, dir: Arc<File>) {
        self.0.write().unwrap_or_else(PoisonError::into_inner).push((path.to_owned(), dir));
    }

    /// Lets go of a directory if it has been deleted, so that its path can mean a new one.
    pub fn release_if_deleted(&self, path: &Path) {
        let is_deleted = |dir: &File| dir.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
        let mut held = self.0.write().unwrap_or_else(PoisonError::into_inner);
        held.retain(|(name, dir)| name != path || !is_deleted(dir));
    }

    pub fn resolve<'a>(&self, path: &'a Path) -> Resolved<'a> {
        let held = self.0.read().unwrap_or_else(PoisonError::into_inner);
        resolve_in(&held, path)
    }

    /// Resolves a path from the root alone, as whoever opens the store next will.
    pub fn resolve_from_root<'a>(&self, path: &'a Path) -> Resolved<'a> {
        let held = self.0.read().unwrap_or_else(PoisonError::into_inner);
        resolve_in(&held[..held.len().min(1)], path)
    }
}

fn resolve_in<'a>(held: &[(PathBuf, Arc<File>)], path: &'a Path) -> Resolved<'a> {
    for (prefix, dir) in held.iter().rev() {
        if let Ok(rest) = path.strip_prefix(prefix) {
            let name = if rest.as_os_str().is_empty() { Path::new(".") } else { rest };
            return Resolved { dir: Some(Arc::clone(dir)), name };
        }
    }
    Resolved { dir: None, name: path }
}
