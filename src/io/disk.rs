//! Names in the filesystem: opening, creating, listing and removing.

use std::fs::{self, OpenOptions};
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use super::{Access, Faults, File, Op, sys};
use crate::{Error, ErrorKind, Result};

#[derive(Clone, Debug, Default)]
pub struct Disk {
    faults: Option<Arc<dyn Faults>>,
}

/// The bytes of a filesystem.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total: u64,
    /// What a user who is not root may still use.
    pub free: u64,
}

impl Disk {
    pub fn new(faults: Option<Arc<dyn Faults>>) -> Self {
        Self { faults }
    }

    pub(super) fn has_faults(&self) -> bool {
        self.faults.is_some()
    }

    /// Runs one operation through the fault seam, and words its failure.
    pub fn run<T>(&self, op: Op<'_>, mut run: impl FnMut() -> io::Result<T>) -> Result<T> {
        let result = match &self.faults {
            None => run(),
            Some(faults) => {
                let mut value = None;
                faults
                    .around(op.clone(), &mut || run().map(|result| value = Some(result)))
                    .and_then(|()| value.ok_or_else(|| io::Error::other("the operation was not run")))
            }
        };
        result.map_err(|cause| match op {
            Op::Open(path) => Error::io("open", path, &cause),
            Op::Create(path) | Op::CreateDir(path) => Error::io("create", path, &cause),
            Op::Remove(path) => Error::io("remove", path, &cause),
            Op::SetLen(path) | Op::Allocate(path) => Error::io("allocate", path, &cause),
            Op::Map(path) => Error::io("map", path, &cause),
            Op::Warm(path) => Error::io("warm", path, &cause),
            Op::Write(path) => Error::io("write", path, &cause),
            // The kernel may have dropped the pages, so that a retry would succeed without writing them.
            Op::Sync(path, _) | Op::SyncDir(path) => Error::io("sync", path, &cause).fatal(),
        })
    }

    pub fn now_ms(&self) -> i64 {
        let real = SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64);
        self.faults.as_ref().map_or(real, |faults| faults.now_ms(real))
    }

    pub fn open(&self, path: &Path, access: Access) -> Result<File> {
        let mut options = OpenOptions::new();
        options.read(true).write(access != Access::Read).create(access == Access::Create);
        let op = if access == Access::Create { Op::Create(path) } else { Op::Open(path) };
        Ok(File::new(self.run(op, || options.open(path))?, path, self.clone()))
    }

    pub fn open_if_exists(&self, path: &Path, access: Access) -> Result<Option<File>> {
        missing_is_none(self.open(path, access))
    }

    /// Creates one directory, unless it exists. Its name is not durable until its parent is synced.
    pub fn create_dir(&self, path: &Path) -> Result<()> {
        if path.is_dir() {
            return Ok(());
        }
        self.run(Op::CreateDir(path), || {
            fs::create_dir(path).or_else(|cause| path.is_dir().then_some(()).ok_or(cause))
        })
    }

    /// Removes a file, unless it is missing.
    pub fn remove(&self, path: &Path) -> Result<()> {
        missing_is_none(self.run(Op::Remove(path), || fs::remove_file(path))).map(drop)
    }

    /// The names in a directory, sorted. A missing directory has none.
    pub fn list(&self, dir: &Path) -> Result<Vec<String>> {
        let name = |entry: fs::DirEntry| entry.file_name().to_string_lossy().into_owned();
        let names = fs::read_dir(dir).and_then(|entries| entries.map(|entry| entry.map(name)).collect());
        let mut names: Vec<String> =
            missing_is_none(names.map_err(|cause| Error::io("list", dir, &cause)))?.unwrap_or_default();
        names.sort_unstable();
        Ok(names)
    }

    /// A file's length, or `None` if it is missing.
    pub fn len(&self, path: &Path) -> Result<Option<u64>> {
        missing_is_none(
            fs::metadata(path).map(|meta| meta.len()).map_err(|cause| Error::io("examine", path, &cause)),
        )
    }

    pub fn space(&self, path: &Path) -> Result<Space> {
        let (total, free) = fs::File::open(path)
            .and_then(|file| sys::space(&file))
            .map_err(|cause| Error::io("measure the free space of", path, &cause))?;
        Ok(Space { total, free })
    }

    /// Fails unless `needed` more bytes leave `min_free` on the filesystem of `path`.
    pub fn check_room(&self, path: &Path, needed: u64, min_free: Option<u64>) -> Result<()> {
        let Space { total, free } = self.space(path)?;
        let min_free = min_free.unwrap_or((total / 20).min(64 << 20));
        // Some filesystems report no size at all.
        if total == 0 || free >= needed.saturating_add(min_free) {
            return Ok(());
        }
        let path = path.display();
        let text = format!(
            "no space for {path}: {free} bytes are free, {needed} are needed and {min_free} must stay free"
        );
        Err(Error::new(ErrorKind::NoSpace, text))
    }
}

fn missing_is_none<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
