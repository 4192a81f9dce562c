//! Names in the filesystem: opening, creating, listing and removing.

use std::os::fd::AsRawFd;
use std::path::{Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::time::{SystemTime, UNIX_EPOCH};
use std::{fs, io};

use rustix::fs::{AtFlags, Dir, FileType, Mode, OFlags, Stat, fstatvfs, mkdirat, openat, statat, unlinkat};
use rustix::io::{Errno, retry_on_intr};

use super::held::{HeldDirs, Resolved};
use super::{Access, Faults, File, Identity, Op, Owner};
use crate::{Error, ErrorKind, Result};

/// One store's way to the filesystem. Clones share the directories that are held.
#[derive(Clone, Debug, Default)]
pub struct Disk {
    faults: Option<Arc<dyn Faults>>,
    held: Arc<HeldDirs>,
    /// Set if what we create in the store must be given to another user.
    owner: Arc<OnceLock<Owner>>,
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
        Self { faults, ..Self::default() }
    }

    /// Holds a directory open, unless it is missing. From now on its path means this directory, wherever it
    /// is moved. The store's root must be the first.
    pub fn hold(&self, path: &Path) -> Result<Option<Arc<fs::File>>> {
        if let Some(dir) = self.held.get(path) {
            return Ok(Some(dir));
        }
        let opened = open_at(&self.held.resolve(path), OFlags::RDONLY | OFlags::DIRECTORY);
        let dir = missing_is_none(opened.map_err(|cause| Error::io("open", path, &cause.into())))?;
        Ok(dir.map(Arc::new).inspect(|dir| self.held.add(path, Arc::clone(dir))))
    }

    pub fn release_if_deleted(&self, path: &Path) {
        self.held.release_if_deleted(path);
    }

    /// A path that leads to a held directory wherever it is now, for calls that take no descriptor.
    pub fn path_of_held(&self, path: &Path) -> Option<PathBuf> {
        self.held.get(path).map(|dir| format!("/proc/self/fd/{}", dir.as_raw_fd()).into())
    }

    pub fn owner(&self) -> Option<Owner> {
        self.owner.get().copied()
    }

    /// Gives whatever is created in the store from now on to `owner`. The first owner that is set stays.
    pub fn create_for(&self, owner: Option<Owner>) {
        if let Some(owner) = owner {
            self.owner.get_or_init(|| owner);
        }
    }

    /// Fails unless `path`, followed from the store's root, still leads to this file or directory.
    pub fn check_in_place(&self, path: &Path, expected: Identity) -> Result<()> {
        let place = self.held.resolve_from_root(path);
        let what = match Identity::at(place.dir(), place.name) {
            Ok(found) if found == expected => return Ok(()),
            Ok(_) => "replaced",
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::ENOENT | libc::ENOTDIR)) => {
                "deleted or moved"
            }
            Err(cause) => return Err(Error::io("examine", path, &cause)),
        };
        Err(Error::changed_while_open(path, what))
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
        let place = self.held.resolve(path);
        let file = match access {
            Access::Read => self.run(Op::Open(path), || Ok(open_at(&place, OFlags::RDONLY)?)),
            Access::Write => self.run(Op::Open(path), || Ok(open_at(&place, OFlags::RDWR)?)),
            Access::Create => self.run(Op::Create(path), || Ok(self.create_at(&place, path)?)),
        }?;
        Ok(File::new(file, path, self.clone()))
    }

    fn create_at(&self, place: &Resolved<'_>, path: &Path) -> Result<fs::File, Errno> {
        let Some(owner) = self.owner().filter(|_| place.is_in_store()) else {
            return open_at(place, OFlags::RDWR | OFlags::CREATE);
        };
        // Only a file that we have made may change hands: an existing name could be a link to any file.
        match open_at(place, OFlags::RDWR | OFlags::CREATE | OFlags::EXCL) {
            Err(Errno::EXIST) => open_at(place, OFlags::RDWR),
            created => created.inspect(|file| owner.give(file, path)),
        }
    }

    pub fn open_if_exists(&self, path: &Path, access: Access) -> Result<Option<File>> {
        missing_is_none(self.open(path, access))
    }

    /// Creates one directory, unless it exists. Its name is not durable until its parent is synced.
    pub fn create_dir(&self, path: &Path) -> Result<()> {
        if self.is_dir(path) {
            return Ok(());
        }
        let place = self.held.resolve(path);
        self.run(Op::CreateDir(path), || {
            match mkdirat(place.dir(), place.name, Mode::from_raw_mode(0o777)) {
                Err(_) if self.is_dir(path) => return Ok(()),
                made => made?,
            }
            self.owner().filter(|_| place.is_in_store()).map_or(Ok(()), |owner| self.give_dir(path, owner))
        })
    }

    /// Hands over a directory that this process has just created.
    pub fn give_dir(&self, path: &Path, owner: Owner) -> io::Result<()> {
        let dir = open_at(&self.held.resolve(path), OFlags::RDONLY | OFlags::DIRECTORY | OFlags::NOFOLLOW)?;
        owner.give(&dir, path);
        Ok(())
    }

    /// Removes a file, unless it is missing.
    pub fn remove(&self, path: &Path) -> Result<()> {
        let place = self.held.resolve(path);
        let removed = self.run(Op::Remove(path), || Ok(unlinkat(place.dir(), place.name, AtFlags::empty())?));
        missing_is_none(removed).map(drop)
    }

    /// The names in a directory, sorted. A missing directory has none.
    pub fn list(&self, dir: &Path) -> Result<Vec<String>> {
        let read = || -> Result<Vec<String>, Errno> {
            let entries = Dir::new(open_at(&self.held.resolve(dir), OFlags::RDONLY | OFlags::DIRECTORY)?)?;
            entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into_owned())).collect()
        };
        let names = read().map_err(|cause| Error::io("list", dir, &cause.into()));
        let mut names = missing_is_none(names)?.unwrap_or_default();
        names.retain(|name| name != "." && name != "..");
        names.sort_unstable();
        Ok(names)
    }

    /// A file's length, or `None` if it is missing.
    pub fn len(&self, path: &Path) -> Result<Option<u64>> {
        Ok(missing_is_none(self.stat(path))?.map(|stat| stat.st_size as u64))
    }

    pub fn is_dir(&self, path: &Path) -> bool {
        self.stat(path).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir())
    }

    pub fn is_file(&self, path: &Path) -> bool {
        self.stat(path).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file())
    }

    /// `None` if there is nothing at `path`, or it cannot be examined.
    pub fn identity(&self, path: &Path) -> Option<Identity> {
        let place = self.held.resolve(path);
        Identity::at(place.dir(), place.name).ok()
    }

    fn stat(&self, path: &Path) -> Result<Stat> {
        let place = self.held.resolve(path);
        statat(place.dir(), place.name, AtFlags::empty())
            .map_err(|cause| Error::io("examine", path, &cause.into()))
    }

    /// How many bytes must be freed before `needed` more leave the reserve on the filesystem of `path`.
    pub fn shortfall(&self, path: &Path, needed: u64, reserve: Reserve) -> Result<u64> {
        let space = open_at(&self.held.resolve(path), OFlags::RDONLY)
            .and_then(fstatvfs)
            .map_err(|cause| Error::io("measure the free space of", path, &cause.into()))?;
        let total = space.f_blocks.saturating_mul(space.f_frsize);
        let free = space.f_bavail.saturating_mul(space.f_frsize);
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

fn open_at(place: &Resolved<'_>, flags: OFlags) -> Result<fs::File, Errno> {
    let mode = Mode::from_raw_mode(0o666);
    retry_on_intr(|| openat(place.dir(), place.name, flags | OFlags::CLOEXEC, mode)).map(fs::File::from)
}

fn missing_is_none<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
