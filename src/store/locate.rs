//! From the path that a user gives, to a directory that is held open, is a store that we can use, and is locked.

use std::fs;
use std::os::unix::fs::{MetadataExt, PermissionsExt};
use std::path::{Component, Path, PathBuf};
use std::thread;
use std::time::{Duration, Instant};

use crate::format::names::parse_offset_name;
use crate::io::{Access, Claim, Disk, Io, Lock, Owner, WriteLock};
use crate::log::{self, RecoveryScan};
use crate::options::MAX_UNSYNCED_SEGMENTS;
use crate::state::{self, index, queue};
use crate::{Error, ErrorKind, Options, Result};

/// This file is in a backup until all else is there, and keeps it from passing for a store.
pub const UNFINISHED_BACKUP: &str = "uringlog.unfinished-backup";
const DATA_DIRS: [&str; 3] = [log::DIR, queue::DIR, index::DIR];
const BROKERS_NAMES: [&str; 4] = ["abort", "checkpoint", "config", "lock"];
/// Only this many of the newest segments can have writes under way: those that may be unsynced, and the spares.
const WRITTEN_SEGMENTS: usize = MAX_UNSYNCED_SEGMENTS as usize + 4;
const ORPHAN_TIMEOUT: Duration = Duration::from_secs(30);

/// Holds the store in `dir`, which must exist.
pub fn existing(dir: &Path, options: &Options) -> Result<Disk> {
    let disk = name(dir, options)?;
    hold(&disk)?;
    if !disk.is_dir(&disk.path(log::DIR)) {
        let text =
            format!("there is no store in {}: it has no {} directory", disk.root().display(), log::DIR);
        return Err(Error::new(ErrorKind::NotFound, text));
    }
    Ok(disk)
}

/// Holds the store in `dir` for writing. If the options allow it, the directory may be new or empty.
pub fn for_writing(dir: &Path, options: &Options) -> Result<Io> {
    if !options.create {
        return Io::new(existing(dir, options)?, options.io);
    }
    let mut io = Io::new(name(dir, options)?, options.io)?;
    create(&mut io)?;
    Ok(io)
}

/// Holds the directory for a backup of `source`, which must be new or empty.
pub fn for_backup(source: &Disk, dir: &Path, options: &Options) -> Result<Io> {
    let disk = name(dir, options)?;
    let root = disk.root();
    let sources = [source.identity(source.root()), source.identity(&source.path(log::DIR))];
    let is_source = |dir: &PathBuf| disk.identity(dir).is_some_and(|found| sources.contains(&Some(found)));
    if real_ancestors(root).iter().any(is_source) {
        return Err(Error::invalid(format!("{} lies within the store", root.display())));
    }
    // A path with `..` in it can lead through a missing directory back to one that exists.
    let is_plain = !root.components().any(|part| part == Component::ParentDir);
    let missing = root.ancestors().take_while(|dir| !disk.is_dir(dir));
    let new_dirs: Vec<&Path> = missing.filter(|dir| is_plain || *dir == root).collect();
    let mut io = Io::new(disk.clone(), options.io)?;
    create(&mut io)?;
    if !disk.list(root)?.is_empty() {
        return Err(Error::invalid(format!("{} is not empty", root.display())));
    }
    if new_dirs.contains(&root) {
        let narrow = |of_source: fs::Metadata| {
            let mode = fs::metadata(root)?.mode() & (of_source.mode() | !0o077);
            fs::set_permissions(root, fs::Permissions::from_mode(mode))
        };
        if let Err(cause) = fs::metadata(source.root()).and_then(narrow) {
            tracing::warn!("{} may be open to more users than the store is: {cause}", root.display());
        }
    }
    // A backup that root makes must be of use to the store's owner when it is moved into place.
    disk.create_for(source.owner());
    if let Some(owner) = source.owner() {
        for dir in new_dirs {
            disk.give_dir(dir, owner).map_err(|cause| Error::io("open", dir, &cause))?;
        }
    }
    Ok(io)
}

/// Takes the writer's lock, and claims all that a writer changes, as far as it exists.
pub fn lock(disk: &Disk) -> Result<Lock> {
    let mut lock = Lock::take(disk)?;
    claim_existing(disk, &mut lock)?;
    await_orphaned_writes(disk)?;
    Ok(lock)
}

/// Waits for the direct writes of a writer that was killed. They could land on top of what we append.
fn await_orphaned_writes(disk: &Disk) -> Result<()> {
    let dir = disk.path(log::DIR);
    let deadline = Instant::now() + ORPHAN_TIMEOUT;
    let names = disk.list(&dir)?;
    let newest_first = names.iter().rev().filter(|name| parse_offset_name(name).is_some());
    for name in newest_first.take(WRITTEN_SEGMENTS) {
        let Some(file) = disk.open_if_exists(&dir.join(name), Access::Read)? else { continue };
        while WriteLock::is_held(&file)? {
            // This fails if the writer is alive, and shares the file through a link.
            Claim::of_file(disk, file.path())?;
            if Instant::now() >= deadline {
                let path = file.path().display();
                let text = format!("the disk has not finished a write to {path} by a process that has ended");
                return Err(Error::new(ErrorKind::Locked, text));
            }
            thread::sleep(Duration::from_millis(1));
        }
    }
    Ok(())
}

/// Creates the data directories that are missing, and claims whatever opening the store has made.
pub fn claim_all(io: &mut Io, lock: &mut Lock) -> Result<()> {
    for dir in DATA_DIRS {
        match io.create_dirs(&io.disk().path(dir)) {
            // The first checkpoint that needs the directory makes it.
            Err(error) if error.kind() == ErrorKind::NoSpace => {}
            other => other?,
        }
    }
    claim_existing(io.disk(), lock)
}

/// Fails if another store is writing to a segment that recovery would change, through a link to that file.
pub fn check_tail_is_free(disk: &Disk, scan: &RecoveryScan) -> Result<()> {
    let first = scan.segments.floor(scan.start);
    for &start in scan.listed.iter().filter(|&&start| start >= first) {
        Claim::of_file(disk, &scan.segments.path(start))?;
    }
    Ok(())
}

fn name(dir: &Path, options: &Options) -> Result<Disk> {
    let disk = Disk::new(dir, options.faults.clone())?.skip_syncs(options.skips_syncs);
    if disk.identity(disk.root()).is_some() && !disk.is_dir(disk.root()) {
        return Err(Error::invalid(format!("{} is not a directory", disk.root().display())));
    }
    Ok(disk)
}

fn create(io: &mut Io) -> Result<()> {
    let disk = io.disk().clone();
    if !disk.is_dir(&disk.path(log::DIR)) {
        check_not_nested(&disk)?;
    }
    io.create_dirs(disk.root())?;
    hold(&disk)
}

fn claim_existing(disk: &Disk, lock: &mut Lock) -> Result<()> {
    for dir in DATA_DIRS {
        lock.claim(&disk.path(dir))?;
    }
    // These are overwritten in place, so a copy made of hard links shares them for good.
    for pair in [log::STATE, state::CATALOG, state::TABLES] {
        lock.claim(&disk.path(format!("{pair}.0")))?;
    }
    Ok(())
}

/// The directories that `path` lies in or would lie in, with links followed, the nearest first.
fn real_ancestors(path: &Path) -> Vec<PathBuf> {
    let existing = path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
    existing.iter().flat_map(|real| real.ancestors()).map(Path::to_owned).collect()
}

fn hold(disk: &Disk) -> Result<()> {
    let root = disk.root();
    let Some(root_dir) = disk.hold(root)? else { return Ok(()) };
    if disk.is_file(&root.join(UNFINISHED_BACKUP)) {
        return Err(Error::damaged(
            root,
            "it is a backup that was not finished; delete it, and make another",
        ));
    }
    check_kind(disk)?;
    let log_dir = root.join(log::DIR);
    let log_dir = if disk.is_dir(&log_dir) { disk.hold(&log_dir)? } else { None };
    // The root may be a mount point that belongs to root, so the log's directory says first who the owner is.
    for dir in log_dir.into_iter().chain([root_dir]) {
        let metadata = dir.metadata().map_err(|cause| Error::io("examine", root, &cause))?;
        disk.create_for(Owner::of(&metadata));
    }
    Ok(())
}

/// Refuses to make a new store among another store's files.
fn check_not_nested(disk: &Disk) -> Result<()> {
    let root = disk.root();
    let refuse =
        |why: String| Err(Error::invalid(format!("cannot make a store in {}: {why}", root.display())));
    // The path as it was given still names `commitlog` where that is a link, unless it leaves it again.
    let given = root.ancestors().take_while(|ancestor| !ancestor.ends_with(".."));
    for dir in given.map(Path::to_owned).chain(real_ancestors(root)) {
        let Some((store, name)) = dir.parent().zip(dir.file_name().and_then(|name| name.to_str())) else {
            continue;
        };
        let is_stores =
            DATA_DIRS.contains(&name) || BROKERS_NAMES.contains(&name) || name.starts_with("uringlog.");
        if is_stores && is_store(disk, store)? {
            return refuse(format!("{name} is a part of the store {}", store.display()));
        }
    }
    // A directory that we may enter but not list is taken to hold none.
    if let Some(nearest) = real_ancestors(root).first()
        && has_offset_names(disk, nearest).unwrap_or(false)
    {
        let nearest = nearest.display();
        return refuse(format!(
            "{nearest} holds segments or queue files; give the directory above commitlog"
        ));
    }
    Ok(())
}

/// A directory that merely has a store named `commitlog` in it is none.
fn is_store(disk: &Disk, dir: &Path) -> Result<bool> {
    let log_dir = dir.join(log::DIR);
    if !disk.is_dir(&log_dir) {
        return Ok(false);
    }
    Ok(disk.is_file(&dir.join("lock")) || has_offset_names(disk, &log_dir)?)
}

fn has_offset_names(disk: &Disk, dir: &Path) -> Result<bool> {
    Ok(disk.list(dir)?.iter().any(|name| parse_offset_name(name).is_some()))
}

/// Refuses the kinds of RocketMQ store that we would misread, or leave inconsistent by writing.
fn check_kind(disk: &Disk) -> Result<()> {
    let root = disk.root();
    let has_rocksdb = |dir: &str| disk.is_file(&root.join(dir).join("CURRENT"));
    let kind = if disk.list(root)?.iter().any(|name| name.starts_with("dledger-")) {
        "is a DLedger store"
    } else if has_rocksdb(queue::DIR) || has_rocksdb("consumequeue_rocksdb") {
        "keeps its queues in RocksDB"
    } else if !disk.list(&root.join("batchconsumequeue"))?.is_empty() {
        "has batch consume queues (batchconsumequeue), for inner batches"
    } else {
        return Ok(());
    };
    let text = format!("{} {kind}, which uringlog does not support", root.display());
    Err(Error::new(ErrorKind::Unsupported, text))
}
