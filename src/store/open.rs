//! Opening a store. A writer takes the lock, then looks without touching, and only then changes anything.

use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use super::follow::Follower;
use super::keeper::Keeper;
use super::{Inner, Role, Writer};
use crate::derived::{self, Checkpointer, Derived, Loaded};
use crate::format::catalog::Catalog;
use crate::io::{Disk, Io, Lock};
use crate::log::{self, Ledger, Log, Survey};
use crate::queue::{self, Positions};
use crate::sync::Progress;
use crate::{Error, ErrorKind, Options, Result, WritePath, index};

pub fn for_writing(dir: &Path, mut options: Options) -> Result<Inner> {
    options.validate()?;
    let disk = Disk::new(options.faults.clone());
    let mut io = Io::new(disk.clone(), options.io)?;
    let root = locate(&disk, dir, !options.create)?;
    io.create_dirs(&root)?;
    let lock = Lock::take(&disk, &root)?;

    let (slots, catalog) = derived::read_catalog(&disk, &root)?;
    let mut ledger = Ledger::read(&disk, &root)?;
    let survey = Survey::take(&disk, &root, &ledger, options.segment_size)?;
    survey.damage.clone().map_or(Ok(()), Err)?;
    if ledger.state.is_none() && survey.listed.is_empty() {
        check_is_new(&mut io, &root)?;
    }
    options.segment_size = survey.segments.size();
    let progress = Progress::new(survey.end, options.write_path == WritePath::Staged);
    let loaded = load(&root, &survey, progress, options.flush.is_durable(), catalog, &options)?;
    loaded.unknown_shape.map_or(Ok(()), Err)?;
    let derived = Arc::new(loaded.derived);

    lock.label();
    slots.sync_loaded(&mut io)?;
    let mut checkpointer = Checkpointer::new(Arc::clone(&derived), slots, loaded.rebuilding);
    let rebuilds = loaded.rebuilding && !survey.listed.is_empty();
    if rebuilds {
        loaded
            .damage
            .inspect(|damage| tracing::warn!("{damage}; rebuilding the queues and the index from the log"));
        // First of all, since recovery removes the signs that a rebuild is needed.
        checkpointer.save_positions(&mut io, 0)?;
    }
    let mut recovery = log::recover(&mut io, &mut ledger, &survey)?;
    (recovery.rebuilt, recovery.dispatched_bytes) = (rebuilds, survey.end - derived.dispatched.get());

    let mut keeper = Keeper::new(io, ledger, checkpointer, Arc::clone(&derived), &options);
    keeper.replay()?;
    let positions = Positions::new(disk, &root, options.io);
    if rebuilds || !recovery.clean {
        pull_back_positions(&positions, &derived)?;
    }
    let role = Role::Writer(Arc::new(Writer::start(keeper, lock, &derived, &options, recovery)?));
    Ok(Inner { log: derived.log.clone(), derived, positions, options, role })
}

/// A repair or a broker can shorten a queue. A group left beyond its end would skip the next messages.
fn pull_back_positions(positions: &Positions, derived: &Derived) -> Result<()> {
    for saved in positions.list()? {
        let end = derived.queue(&saved.topic, saved.queue).map_or(0, |queue| queue.state().end());
        if saved.position.0 > end {
            positions.save(&saved.group, &saved.topic, saved.queue, end)?;
        }
    }
    Ok(())
}

pub fn for_reading(dir: &Path, options: Options) -> Result<Inner> {
    options.validate()?;
    let disk = Disk::new(options.faults.clone());
    let root = locate(&disk, dir, true)?;
    // The catalog is read before the log, so that beside a writer it is never ahead of it.
    let look = || -> Result<(Option<Catalog>, Survey)> {
        let (_, catalog) = derived::read_catalog(&disk, &root)?;
        Ok((catalog, Survey::take(&disk, &root, &Ledger::read(&disk, &root)?, options.segment_size)?))
    };
    let (mut catalog, mut survey) = look()?;
    if survey.damage.is_some() {
        // A writer that started, or deleted a segment, in mid-survey can look like damage.
        (catalog, survey) = look()?;
    }
    let derived =
        Arc::new(load(&root, &survey, Progress::new(survey.end, false), true, catalog, &options)?.derived);
    let role = Role::Follower(Arc::new(Follower::new(Arc::clone(&derived), &survey)?));
    Ok(Inner {
        log: derived.log.clone(),
        derived,
        positions: Positions::new(disk, &root, options.io),
        options,
        role,
    })
}

pub fn load(
    root: &Path,
    survey: &Survey,
    progress: Progress,
    durable_reads: bool,
    catalog: Option<Catalog>,
    options: &Options,
) -> Result<Loaded> {
    let log = Log { segments: Arc::clone(&survey.segments), progress: Arc::new(progress), durable_reads };
    Derived::load(log, root, catalog, options, survey.start, survey.visited)
}

/// The store's absolute path, which stays right if the process changes directory.
pub fn locate(disk: &Disk, dir: &Path, must_exist: bool) -> Result<PathBuf> {
    let root =
        path::absolute(dir).map_err(|cause| Error::invalid(format!("{dir:?} is no usable path: {cause}")))?;
    if root.exists() && !root.is_dir() {
        return Err(Error::invalid(format!("{} is not a directory", root.display())));
    }
    if root.join(super::backup::UNFINISHED).exists() {
        return Err(Error::damaged(
            &root,
            "it is a backup that was not finished; delete it, and make another",
        ));
    }
    check_kind(disk, &root)?;
    if must_exist && !root.join(log::DIR).is_dir() {
        let text = format!("there is no store in {}: it has no {} directory", root.display(), log::DIR);
        return Err(Error::new(ErrorKind::NotFound, text));
    }
    Ok(root)
}

/// Refuses the kinds of RocketMQ store that we would misread, or leave inconsistent by writing.
fn check_kind(disk: &Disk, root: &Path) -> Result<()> {
    let has_rocksdb = |dir: &str| root.join(dir).join("CURRENT").is_file();
    let kind = if disk.list(root)?.iter().any(|name| name.starts_with("dledger-")) {
        "is a DLedger store"
    } else if has_rocksdb(queue::DIR) || has_rocksdb("consumequeue_rocksdb") {
        "keeps its queues in RocksDB"
    } else if !disk.list(&root.join("batchconsumequeue"))?.is_empty() {
        "has batch consume queues (batchconsumequeue), for inner batches"
    } else {
        return Ok(());
    };
    Err(Error::new(
        ErrorKind::Unsupported,
        format!("{} {kind}, which uringlog does not support", root.display()),
    ))
}

fn check_is_new(io: &mut Io, root: &Path) -> Result<()> {
    for dir in [queue::DIR, index::DIR] {
        if !io.disk().list(&root.join(dir))?.is_empty() {
            let text = format!(
                "{} has files in {dir} but no segments; if storePathCommitLog puts the log elsewhere, make {} a link to it",
                root.display(),
                log::DIR
            );
            return Err(Error::new(ErrorKind::Unsupported, text));
        }
    }
    // Whoever made the directory may not have synced its name. We may not be allowed to.
    match root.parent().map(|parent| io.sync_dir(parent)) {
        Some(Err(error)) if error.raw_os_error() == Some(libc::EIO) => Err(error),
        _ => Ok(()),
    }
}
