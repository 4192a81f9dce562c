//! Tells others that a store is being served, since a server has its topics and positions in memory.

use crate::io::Claim;
use crate::{Error, ErrorKind, Result, Store};

/// Whether a server is running on this store's directory, in any process. A position that is saved beside it may be
/// overwritten by one from a client.
///
/// # Errors
/// [`Io`](ErrorKind::Io) if the store's lock file cannot be examined.
pub fn is_served(store: &Store) -> Result<bool> {
    Claim::is_held(store.disk(), &store.disk().path("lock"))
}

/// The sole right to serve a store. It is on the writer's lock file, and is `None` if that has been deleted.
pub fn take(store: &Store) -> Result<Option<Claim>> {
    let disk = store.disk();
    let path = disk.path("lock");
    let claim = disk.identity(&path).map(|_| Claim::of_file(disk, &path)).transpose();
    claim.map_err(|error| match error.kind() {
        ErrorKind::Locked => {
            Error::new(ErrorKind::Locked, format!("the store {} has a server already", disk.root().display()))
        }
        _ => error,
    })
}
