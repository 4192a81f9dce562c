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

/// How much of a filesystem must stay free.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reserve {
    /// `None` is 64 MiB, or a twentieth of the filesystem if that is less.
    pub bytes: Option<u64>,
    pub percent: u8,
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
            Op::Write(path, _) => Error::io("write", path, &cause),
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

    /// How many bytes must be freed before `needed` more leave the reserve on the filesystem of `path`.
    pub fn shortfall(&self, path: &Path, needed: u64, reserve: Reserve) -> Result<u64> {
        let (total, free) = fs::File::open(path)
            .and_then(|file| sys::space(&file))
            .map_err(|cause| Error::io("measure the free space of", path, &cause))?;
        let reserve =
            reserve.bytes.unwrap_or((total / 20).min(64 << 20)).max(total / 100 * u64::from(reserve.percent));
        // Some filesystems report no size at all.
        Ok(if total == 0 { 0 } else { needed.saturating_add(reserve).saturating_sub(free) })
    }

    pub fn check_room(&self, path: &Path, needed: u64, reserve: Reserve) -> Result<()> {
        match self.shortfall(path, needed, reserve)? {
            0 => Ok(()),
            short => Err(Error::new(
                ErrorKind::NoSpace,
                format!("no space left for {}: the disk needs {short} more free bytes", path.display()),
            )),
        }
    }
}

fn missing_is_none<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
