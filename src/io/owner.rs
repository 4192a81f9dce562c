//! Giving what root creates to the store's owner.
//!
//! An operator runs one command with `sudo`, and the service must still be able to write every file afterwards.

use std::fs::{File, Metadata};
use std::os::unix::fs::{MetadataExt, fchown};
use std::path::Path;
use std::sync::Once;

use rustix::process::geteuid;

/// The user of a store that root is working on, with the group.
#[derive(Clone, Copy, Debug)]
pub struct Owner {
    user: u32,
    group: u32,
}

impl Owner {
    /// The owner of a directory, if this process is root and the owner is not.
    pub fn of(dir: &Metadata) -> Option<Self> {
        (geteuid().is_root() && dir.uid() != 0).then(|| Self { user: dir.uid(), group: dir.gid() })
    }

    /// Hands over a file or directory that this process has just created.
    pub fn give(self, created: &File, path: &Path) {
        static WARNING: Once = Once::new();
        // Root in a container may lack the right. Its own use of the store is not harmed.
        if let Err(cause) = fchown(created, Some(self.user), Some(self.group)) {
            let (path, user) = (path.display(), self.user);
            WARNING.call_once(|| {
                tracing::warn!("cannot give {path} to the store's owner, user {user}: {cause}")
            });
        }
    }
}
