//! The writer's lock on a store.
//!
//! It is an open-file-description lock on the byte that a RocketMQ broker locks. So it keeps out a broker,
//! another process and a second open in this one, and it ends with the process.

use std::path::Path;

use super::{Access, Disk, File, sys};
use crate::{Error, ErrorKind, Result};

#[derive(Debug)]
pub struct Lock(File);

impl Lock {
    pub fn take(disk: &Disk, root: &Path) -> Result<Self> {
        let file = disk.open(&root.join("lock"), Access::Create)?;
        match sys::lock_first_byte(file.raw(), libc::F_WRLCK) {
            Ok(()) => Ok(Self(file)),
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EAGAIN | libc::EACCES)) => {
                Err(Error::new(
                    ErrorKind::Locked,
                    format!("the store {} is locked: it is already open for writing", root.display()),
                ))
            }
            Err(cause) => Err(Error::io("lock", file.path(), &cause)),
        }
    }

    /// Gives the file the content that RocketMQ gives it. Nothing reads it, so a failure is no matter.
    pub fn label(&self) {
        if self.0.len().is_ok_and(|len| len == 0) {
            let _ = self.0.write_at(0, b"lock");
        }
    }
}

impl Drop for Lock {
    fn drop(&mut self) {
        // Closing is not enough: a forked child shares the lock until it execs.
        let _ = sys::lock_first_byte(self.0.raw(), libc::F_UNLCK);
    }
}
