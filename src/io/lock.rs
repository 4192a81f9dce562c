//! The writer's locks.
//!
//! All are open-file-description locks. They keep out another process and a second open in this one, and they
//! end with the process. Only a [`WriteLock`] is on a descriptor that is given to a ring, since those outlive it.
//!
//! The first is on the byte of the file `lock` that a RocketMQ broker locks. But that file can be deleted, and
//! a copy of the store has its own, although links may make it share the log. So the writer also claims the
//! directories and files that it really writes to.

use std::fs;
use std::path::Path;
use std::sync::Arc;

use super::{Access, Disk, File, Identity, sys};
use crate::{Error, ErrorKind, Result};

const BROKERS_BYTE: i64 = 0;
/// Claims are on a byte of their own, so that they meet no other program's lock on a file's start.
const CLAIM_BYTE: i64 = 0x756C_6F67;
const WRITE_LOCK_BYTE: i64 = CLAIM_BYTE + 1;

#[derive(Debug)]
pub struct Lock {
    disk: Disk,
    file: File,
    claims: Vec<Claim>,
}

impl Lock {
    /// Locks the file `lock` and the store's root, which must be held.
    pub fn take(disk: &Disk) -> Result<Self> {
        let root = disk.root();
        let file = disk.open(&root.join("lock"), Access::Create)?;
        match sys::set_lock(file.raw(), BROKERS_BYTE, libc::F_WRLCK) {
            Ok(()) => {}
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                return Err(locked(root, root));
            }
            Err(cause) => return Err(Error::io("lock", file.path(), &cause)),
        }
        let mut lock = Self { disk: disk.clone(), file, claims: Vec::new() };
        lock.claim(root)?;
        Ok(lock)
    }

    /// The path of the file `lock`.
    pub fn path(&self) -> &Path {
        self.file.path()
    }

    /// Claims a file or a directory too, unless it is missing or is claimed already. A directory is then held.
    pub fn claim(&mut self, path: &Path) -> Result<()> {
        let disk = &self.disk;
        let dir = if disk.is_dir(path) { disk.hold(path)? } else { None };
        let identity = disk.identity(path);
        if identity.is_none() || self.claims.iter().any(|claim| Some(claim.identity) == identity) {
            return Ok(());
        }
        self.claims.push(match dir {
            Some(dir) => Claim::new(dir, disk.root(), path)?,
            None => Claim::of_file(disk, path)?,
        });
        Ok(())
    }

    /// Gives the file the content that RocketMQ gives it. Nothing reads it, so a failure is no matter.
    pub fn label(&self) {
        if self.file.len().is_ok_and(|len| len == 0) {
            let _ = self.file.write_at(0, b"lock");
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // The claims go first, so that whoever gets the lock next finds them free.
        self.claims.clear();
        // Closing is not enough: a forked child shares the lock until it execs.
        let _ = sys::set_lock(self.file.raw(), BROKERS_BYTE, libc::F_UNLCK);
    }
}

/// The sole right to write to a file, or in a directory.
///
/// A directory cannot be opened for writing, so it takes only shared locks. A claim therefore takes one, and
/// then looks whether anyone else has. If two claims are made at the same instant, both may be refused.
#[derive(Debug)]
pub struct Claim {
    file: Arc<fs::File>,
    identity: Identity,
}

impl Claim {
    pub fn of_file(disk: &Disk, path: &Path) -> Result<Self> {
        Self::new(disk.open(path, Access::Read)?.into_raw(), disk.root(), path)
    }

    /// Whether a writer has claimed this file.
    pub fn is_held(disk: &Disk, path: &Path) -> Result<bool> {
        let Some(file) = disk.open_if_exists(path, Access::Read)? else { return Ok(false) };
        sys::is_locked_by_another(file.raw(), CLAIM_BYTE).map_err(|cause| Error::io("examine", path, &cause))
    }

    fn new(file: Arc<fs::File>, root: &Path, path: &Path) -> Result<Self> {
        let failed = |cause| Error::io("lock", path, &cause);
        let identity = Identity::of(&file.metadata().map_err(failed)?);
        let claim = Self { file, identity };
        sys::set_lock(&claim.file, CLAIM_BYTE, libc::F_RDLCK).map_err(failed)?;
        if sys::is_locked_by_another(&claim.file, CLAIM_BYTE).map_err(failed)? {
            return Err(locked(root, path));
        }
        Ok(claim)
    }
}

impl Drop for Claim {
    fn drop(&mut self) {
        let _ = sys::set_lock(&self.file, CLAIM_BYTE, libc::F_UNLCK);
    }
}

/// Marks a descriptor through which direct writes are made.
///
/// The kernel does not wait for a direct write on a ring when its process is killed. But the write keeps its
/// descriptor open, and with it this lock. So the next writer can wait until no such write can land any more.
#[derive(Debug)]
pub struct WriteLock(Arc<fs::File>);

impl WriteLock {
    pub fn new(file: &File) -> Result<Self> {
        sys::set_lock(file.raw(), WRITE_LOCK_BYTE, libc::F_RDLCK)
            .map_err(|cause| Error::io("lock", file.path(), &cause))?;
        Ok(Self(file.clone().into_raw()))
    }

    /// Whether another descriptor of this file has such a lock.
    pub fn is_held(file: &File) -> Result<bool> {
        sys::is_locked_by_another(file.raw(), WRITE_LOCK_BYTE)
            .map_err(|cause| Error::io("lock", file.path(), &cause))
    }
}

impl Drop for WriteLock {
    fn drop(&mut self) {
        let _ = sys::set_lock(&self.0, WRITE_LOCK_BYTE, libc::F_UNLCK);
    }
}

fn locked(root: &Path, shared: &Path) -> Error {
    let why = match shared == root {
        true => "it is already open for writing".to_owned(),
        false => format!("it shares {} with a store that is open for writing", shared.display()),
    };
    Error::new(ErrorKind::Locked, format!("the store {} is locked: {why}", root.display()))
}
