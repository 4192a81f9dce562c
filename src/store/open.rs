//! Opening a store. A writer takes the lock, then looks without touching, and only then changes anything.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Inner, Role, Writer, locate};
use crate::consumer::Follower;
use crate::derived::Positions;
use crate::derived::index;
use crate::derived::queue::{self};
use crate::derived::{self, Checkpointer, Derived, Loaded};
use crate::format::catalog::Catalog;
use crate::io::{Disk, Io, Lock};
use crate::log::Progress;
use crate::log::{self, Ledger, Log, Survey};
use crate::maintenance::Keeper;
use crate::{Error, ErrorKind, Options, Result, WritePath};

pub fn for_writing(dir: &Path, options: Options) -> Result<Inner> {
    options.validate()?;
    let disk = Disk::new(options.faults.clone());
    let mut io = Io::new(disk.clone(), options.io)?;
    let root = if options.create { locate::or_create(&mut io, dir)? } else { locate::existing(&disk, dir)? };
    let lock = locate::lock(&disk, &root)?;
    with_lock(io, root, lock, options)
}

/// Opens the store that `io` has located, and that `lock` is for.
pub fn with_lock(mut io: Io, root: PathBuf, mut lock: Lock, mut options: Options) -> Result<Inner> {
    let disk = io.disk().clone();
    let (slots, catalog) = derived::read_catalog(&disk, &root)?;
    let mut ledger = Ledger::read(&disk, &root)?;
    let survey = Survey::take(&disk, &root, &ledger, options.segment_size)?;
    locate::check_tail_is_free(&disk, &root, &survey)?;
    survey.damage.clone().map_or(Ok(()), Err)?;
    if ledger.state.is_none() && survey.listed.is_empty() {
        check_is_new(&mut io, &root)?;
    }
    options.segment_size = survey.segments.size();
    let progress = Progress::new(survey.end, options.write_path == WritePath::Staged);
    let loaded = load(&disk, &root, &survey, progress, options.flush.is_durable(), catalog, &options)?;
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
    locate::claim_all(&mut keeper.io, &root, &mut lock)?;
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
    let root = locate::existing(&disk, dir)?;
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
    let derived = Arc::new(
        load(&disk, &root, &survey, Progress::new(survey.end, false), true, catalog, &options)?.derived,
    );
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
    disk: &Disk,
    root: &Path,
    survey: &Survey,
    progress: Progress,
    durable_reads: bool,
    catalog: Option<Catalog>,
    options: &Options,
) -> Result<Loaded> {
    let log = Log { segments: Arc::clone(&survey.segments), progress: Arc::new(progress), durable_reads };
    Derived::load(log, disk.clone(), root, catalog, options, survey.start, survey.visited)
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
