//! The store's directory: opening, creating, listing and removing the files in it.

use std::os::fd::AsRawFd;
use std::path::{self, Path, PathBuf};
use std::sync::{Arc, OnceLock};
use std::{fs, io};

use rustix::fs::{
    AtFlags, Dir, FileType, Mode, OFlags, Stat, fstatvfs, linkat, mkdirat, openat, renameat, statat, unlinkat,
};
use rustix::io::{Errno, retry_on_intr};

use super::held_dirs::{HeldDirs, Resolved};
use super::{Access, Faults, File, Identity, Op, Owner, Seam};
use crate::{Error, ErrorKind, Result};

/// One store's access to the filesystem. Clones share the directories that are held.
#[derive(Clone, Debug)]
pub struct Disk {
    root: Arc<Path>,
    seam: Seam,
    held: Arc<HeldDirs>,
    /// Set if what we create in the store must be given to another user.
    owner: Arc<OnceLock<Owner>>,
    skips_syncs: bool,
}

/// The bytes of a filesystem.
#[derive(Clone, Copy, Debug)]
pub struct Space {
    pub total: u64,
    pub free: u64,
}

impl Disk {
    /// For the store in `dir`, which need not exist yet. Nothing is opened before [`hold`](Self::hold).
    pub fn new(dir: &Path, faults: Option<Arc<dyn Faults>>) -> Result<Self> {
        let root = path::absolute(dir)
            .map_err(|cause| Error::invalid(format!("{dir:?} is no usable path: {cause}")))?;
        let seam = Seam::new(faults);
        Ok(Self { root: root.into(), seam, held: Arc::default(), owner: Arc::default(), skips_syncs: false })
    }

    /// For a temporary store, whose syncs are all to succeed without being made.
    pub fn skip_syncs(self, skips_syncs: bool) -> Self {
        Self { skips_syncs, ..self }
    }

    pub(super) fn skips_syncs(&self) -> bool {
        self.skips_syncs
    }

    /// The absolute path that the store had when it was opened.
    pub fn root(&self) -> &Path {
        &self.root
    }

    /// The path of a file or directory in the store's root.
    pub fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.root.join(name)
    }
    pub fn release_if_deleted(&self, path: &Path) {
        self.held.release_if_deleted(path);
    }

    /// Where tests fail, delay and observe this store's I/O.
    pub(super) fn seam(&self) -> &Seam {
        &self.seam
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

    /// A path that leads to the store's root wherever it is now, for calls that take no descriptor.
    pub fn current_root(&self) -> PathBuf {
        match self.held.get(&self.root) {
            Some(dir) => format!("/proc/self/fd/{}", dir.as_raw_fd()).into(),
            None => self.root.to_path_buf(),
        }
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

    /// Fails if a directory that is held has been deleted, or if its name in the store now means another.
    pub fn check_held(&self, path: &Path) -> Result<()> {
        let Some(dir) = self.held.get(path) else { return Ok(()) };
        let metadata = dir.metadata().map_err(|cause| Error::io("examine", path, &cause))?;
        self.check_in_place(path, Identity::of(&metadata))
    }

    pub fn open(&self, path: &Path, access: Access) -> Result<File> {
        let place = self.held.resolve(path);
        let file = match access {
            Access::Read => self.seam.run(Op::Open(path), || Ok(open_at(&place, OFlags::RDONLY)?)),
            Access::Write => self.seam.run(Op::Open(path), || Ok(open_at(&place, OFlags::RDWR)?)),
            Access::Direct | Access::Durable => {
                // rustix's `DSYNC` has the value of `O_SYNC` on some targets, which would sync the file's times too.
                let sync = if access == Access::Durable && !self.skips_syncs { libc::O_DSYNC } else { 0 };
                let flags = OFlags::RDWR | OFlags::DIRECT | OFlags::from_bits_retain(sync as u32);
                self.seam.run(Op::Open(path), || Ok(open_at(&place, flags)?))
            }
            #[cfg(feature = "replication")]
            Access::Uncached => self.seam.run(Op::Open(path), || Ok(open_at(&place, OFlags::DIRECT)?)),
            #[cfg(feature = "replication")]
            Access::Unnamed => {
                self.seam.run(Op::Open(path), || Ok(open_at(&place, OFlags::RDWR | OFlags::TMPFILE)?))
            }
            Access::Create => self.seam.run(Op::Create(path), || Ok(self.create_at(&place, path)?)),
        }?;
        Ok(File::new(file, path, self.seam.clone(), access))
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

    /// Reads a range from the device itself if that can be done, and otherwise as [`File::salvage`] does.
    #[cfg(feature = "replication")]
    pub fn read_uncached(&self, path: &Path, range: std::ops::Range<u64>) -> Result<Vec<u8>> {
        let page = rustix::param::page_size();
        let skipped = range.start as usize % page;
        let wanted = skipped..skipped + (range.end - range.start) as usize;
        let read = |file: File| {
            let pages = memmap2::MmapMut::map_anon(wanted.end.next_multiple_of(page));
            let mut pages = pages.map_err(|cause| Error::io("read", path, &cause))?;
            file.read_at(range.start - skipped as u64, &mut pages)?;
            Ok(pages[wanted].to_vec())
        };
        let uncached = self.open(path, Access::Uncached).and_then(read);
        uncached.or_else(|_| Ok(self.open(path, Access::Read)?.salvage(range)?.0))
    }

    /// Creates one directory, unless it exists. Its name is not durable until its parent is synced.
    pub fn create_dir(&self, path: &Path) -> Result<()> {
        if self.is_dir(path) {
            return Ok(());
        }
        let place = self.held.resolve(path);
        self.seam.run(Op::CreateDir(path), || {
            match mkdirat(place.dir(), place.name, Mode::from_raw_mode(0o777)) {
                Err(_) if self.is_dir(path) => return Ok(()),
                Err(Errno::EXIST) => return Err(Errno::NOTDIR.into()),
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
        let removed =
            self.seam.run(Op::Remove(path), || Ok(unlinkat(place.dir(), place.name, AtFlags::empty())?));
        missing_is_none(removed).map(drop)
    }

    /// Removes a directory if it is empty. Nothing depends on that, so it cannot fail.
    pub fn remove_empty_dir(&self, path: &Path) {
        let place = self.held.resolve(path);
        let _ =
            self.seam.run(Op::Remove(path), || Ok(unlinkat(place.dir(), place.name, AtFlags::REMOVEDIR)?));
    }

    /// Renames a file within its directory. It fails if the new name is taken.
    pub fn rename(&self, from: &Path, to: &Path) -> Result<()> {
        let old = self.held.resolve(from);
        let new = self.held.resolve(to);
        self.seam.run(Op::Rename(from, to), || {
            // NFS and older ZFS lack `RENAME_NOREPLACE`. Only the writer renames, so nobody takes the name meanwhile.
            match statat(new.dir(), new.name, AtFlags::SYMLINK_NOFOLLOW) {
                Ok(_) => Err(Errno::EXIST.into()),
                Err(Errno::NOENT) => Ok(renameat(old.dir(), old.name, new.dir(), new.name)?),
                Err(cause) => Err(cause.into()),
            }
        })
    }

    /// Atomically puts a file in the place of another in its directory.
    pub fn supplant(&self, from: &Path, to: &Path) -> Result<()> {
        let old = self.held.resolve(from);
        let new = self.held.resolve(to);
        self.seam.run(Op::Supplant(from, to), || Ok(renameat(old.dir(), old.name, new.dir(), new.name)?))
    }

    /// Gives a file a second name in its directory.
    pub fn link(&self, from: &Path, to: &Path) -> Result<()> {
        let old = self.held.resolve(from);
        let new = self.held.resolve(to);
        let link = || Ok(linkat(old.dir(), old.name, new.dir(), new.name, AtFlags::empty())?);
        self.seam.run(Op::Link(from, to), link)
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

    /// The bytes that a file occupies on the disk.
    pub fn allocated(&self, path: &Path) -> Result<u64> {
        Ok(self.stat(path)?.st_blocks as u64 * 512)
    }

    /// When a file was last written, in Unix milliseconds.
    pub fn modified_ms(&self, path: &Path) -> Result<i64> {
        let stat = self.stat(path)?;
        Ok(stat.st_mtime.saturating_mul(1000).saturating_add(stat.st_mtime_nsec as i64 / 1_000_000))
    }

    pub fn is_dir(&self, path: &Path) -> bool {
        self.stat(path).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_dir())
    }

    pub fn is_file(&self, path: &Path) -> bool {
        self.stat(path).is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_file())
    }

    pub fn is_link(&self, path: &Path) -> bool {
        let place = self.held.resolve(path);
        let stat = statat(place.dir(), place.name, AtFlags::SYMLINK_NOFOLLOW);
        stat.is_ok_and(|stat| FileType::from_raw_mode(stat.st_mode).is_symlink())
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

    /// The size and the free space of the filesystem that holds `path`.
    pub fn space(&self, path: &Path) -> Result<Space> {
        let stat = open_at(&self.held.resolve(path), OFlags::RDONLY)
            .and_then(fstatvfs)
            .map_err(|cause| Error::io("measure the free space of", path, &cause.into()))?;
        let total = stat.f_blocks.saturating_mul(stat.f_frsize);
        let free = stat.f_bavail.saturating_mul(stat.f_frsize);
        Ok(Space { total, free })
    }
}

#[cfg(feature = "server")]
impl Disk {
    /// A small file's content, or `None` if it is missing.
    pub fn read_if_exists(&self, path: &Path) -> Result<Option<Vec<u8>>> {
        let file = self.open_if_exists(path, Access::Read)?;
        file.map(|file| file.read_vec(0..file.len()?)).transpose()
    }

    /// Replaces a file atomically and durably, by way of one with the extension `new`.
    ///
    /// After an error the file has either its old content or the new.
    pub fn replace(&self, path: &Path, bytes: &[u8]) -> Result<()> {
        let dir = path.parent().unwrap_or(self.root());
        let temporary_path = path.with_extension("new");
        let temporary = self.held.resolve(&temporary_path);
        let target = self.held.resolve(path);
        let remove_temporary = || unlinkat(temporary.dir(), temporary.name, AtFlags::empty());
        let sync = |file: &fs::File| if self.skips_syncs { Ok(()) } else { file.sync_all() };
        let write_and_rename = || -> io::Result<()> {
            // Exclusive creation follows no link, so the file that changes owner is always a new one.
            let mut file = open_at(&temporary, OFlags::WRONLY | OFlags::CREATE | OFlags::EXCL)?;
            if let Some(owner) = self.owner() {
                owner.give(&file, path);
            }
            io::Write::write_all(&mut file, bytes)?;
            sync(&file)?;
            Ok(renameat(temporary.dir(), temporary.name, target.dir(), target.name)?)
        };
        self.seam.run(Op::Replace(path), || {
            // A crash may have left one. If it cannot be removed, creating it fails.
            let _ = remove_temporary();
            if let Err(cause) = write_and_rename() {
                let _ = remove_temporary();
                return Err(cause);
            }
            sync(&open_at(&self.held.resolve(dir), OFlags::RDONLY | OFlags::DIRECTORY)?)
        })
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
