//! From the path that a user gives to a directory that is held, is a store that we can use, and is locked.

use std::path::{self, Path, PathBuf};

use crate::format::names::parse_offset_name;
use crate::io::{Claim, Disk, Io, Lock, Owner};
use crate::log::{self, Survey};
use crate::{Error, ErrorKind, Result, index, queue};

/// While this file is in a directory, that is a backup in the making, and no store.
pub const UNFINISHED_BACKUP: &str = "uringlog.unfinished-backup";
const DATA_DIRS: [&str; 3] = [log::DIR, queue::DIR, index::DIR];
const BROKERS_NAMES: [&str; 4] = ["abort", "checkpoint", "config", "lock"];
/// These are overwritten in place, so a copy made of hard links shares them for good.
const OVERWRITTEN: [&str; 2] = ["uringlog.state.0", "uringlog.catalog.0"];

/// Holds the store in `dir`. Returns its absolute path, which from now on is only its name.
pub fn existing(disk: &Disk, dir: &Path) -> Result<PathBuf> {
    let root = absolute(disk, dir)?;
    hold(disk, &root)?;
    if !disk.is_dir(&root.join(log::DIR)) {
        let text = format!("there is no store in {}: it has no {} directory", root.display(), log::DIR);
        return Err(Error::new(ErrorKind::NotFound, text));
    }
    Ok(root)
}

/// As [`existing`], but the directory may be new or empty.
pub fn or_create(io: &mut Io, dir: &Path) -> Result<PathBuf> {
    let disk = io.disk().clone();
    let root = absolute(&disk, dir)?;
    if !disk.is_dir(&root.join(log::DIR)) {
        check_not_nested(&disk, &root)?;
    }
    io.create_dirs(&root)?;
    hold(&disk, &root)?;
    Ok(root)
}

pub fn absolute(disk: &Disk, dir: &Path) -> Result<PathBuf> {
    let root =
        path::absolute(dir).map_err(|cause| Error::invalid(format!("{dir:?} is no usable path: {cause}")))?;
    if disk.identity(&root).is_some() && !disk.is_dir(&root) {
        return Err(Error::invalid(format!("{} is not a directory", root.display())));
    }
    Ok(root)
}

/// Takes the writer's lock, and claims all that a writer changes, as far as it exists.
pub fn lock(disk: &Disk, root: &Path) -> Result<Lock> {
    let mut lock = Lock::take(disk, root)?;
    claim_existing(root, &mut lock)?;
    Ok(lock)
}

/// Creates the data directories that are missing, and claims whatever opening the store has made.
pub fn claim_all(io: &mut Io, root: &Path, lock: &mut Lock) -> Result<()> {
    for dir in DATA_DIRS {
        match io.create_dirs(&root.join(dir)) {
            // The first checkpoint that needs the directory makes it.
            Err(error) if error.kind() == ErrorKind::NoSpace => {}
            other => other?,
        }
    }
    claim_existing(root, lock)
}

/// Fails if another store is writing to a segment that recovery would change, through a link to that file.
pub fn check_tail_is_free(disk: &Disk, root: &Path, survey: &Survey) -> Result<()> {
    let first = survey.segments.floor(survey.start);
    for &start in survey.listed.iter().filter(|&&start| start >= first) {
        Claim::of_file(disk, root, &survey.segments.path(start))?;
    }
    Ok(())
}

/// The directories that `path` lies in or would lie in, with links followed, the nearest first.
pub fn real_ancestors(path: &Path) -> Vec<PathBuf> {
    let existing = path.ancestors().find_map(|ancestor| ancestor.canonicalize().ok());
    existing.iter().flat_map(|real| real.ancestors()).map(Path::to_owned).collect()
}

fn claim_existing(root: &Path, lock: &mut Lock) -> Result<()> {
    DATA_DIRS.into_iter().chain(OVERWRITTEN).try_for_each(|name| lock.claim(&root.join(name)))
}

fn hold(disk: &Disk, root: &Path) -> Result<()> {
    let Some(root_dir) = disk.hold(root)? else { return Ok(()) };
    if disk.is_file(&root.join(UNFINISHED_BACKUP)) {
        return Err(Error::damaged(
            root,
            "it is a backup that was not finished; delete it, and make another",
        ));
    }
    check_kind(disk, root)?;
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
fn check_not_nested(disk: &Disk, root: &Path) -> Result<()> {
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
fn check_kind(disk: &Disk, root: &Path) -> Result<()> {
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
