//! Opening a store. A writer takes the lock, then looks without touching, and only then changes anything.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::{Inner, Role, Writer, locate};
use crate::consumer::ReadOnlyTail;
use crate::derived::Positions;
use crate::derived::index;
use crate::derived::queue::{self};
use crate::derived::{self, Checkpointer, Derived, Loaded};
use crate::format::catalog::Catalog;
use crate::io::{Disk, Io, Lock};
use crate::log::Offsets;
use crate::log::{self, Log, Manifest, RecoveryScan};
use crate::maintenance::Maintenance;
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
    let (catalog_files, catalog) = derived::read_catalog(&disk, &root)?;
    let mut manifest = Manifest::read(&disk, &root)?;
    let scan = RecoveryScan::run(&disk, &root, &manifest, options.segment_size)?;
    locate::check_tail_is_free(&disk, &root, &scan)?;
    scan.damage.clone().map_or(Ok(()), Err)?;
    if manifest.state.is_none() && scan.listed.is_empty() {
        check_is_new(&mut io, &root)?;
    }
    options.segment_size = scan.segments.size();
    let offsets = Offsets::new(scan.end, options.write_path == WritePath::Staged);
    let loaded = load(&disk, &root, &scan, offsets, options.flush.is_durable(), catalog, &options)?;
    loaded.unknown_shape.map_or(Ok(()), Err)?;
    let derived = Arc::new(loaded.derived);

    lock.label();
    catalog_files.sync_loaded(&mut io)?;
    let mut checkpointer = Checkpointer::new(Arc::clone(&derived), catalog_files, loaded.rebuilding);
    let rebuilds = loaded.rebuilding && !scan.listed.is_empty();
    if rebuilds {
        loaded
            .damage
            .inspect(|damage| tracing::warn!("{damage}; rebuilding the queues and the index from the log"));
        // First of all, since recovery removes the signs that a rebuild is needed.
        checkpointer.save_next_offsets(&mut io, 0)?;
    }
    let mut recovery = log::recover(&mut io, &mut manifest, &scan)?;
    (recovery.rebuilt, recovery.dispatched_bytes) = (rebuilds, scan.end - derived.dispatched.get());

    let mut maintenance = Maintenance::new(io, manifest, checkpointer, Arc::clone(&derived), &options);
    maintenance.replay()?;
    locate::claim_all(&mut maintenance.io, &root, &mut lock)?;
    let positions = Positions::new(disk, &root, options.io);
    if rebuilds || !recovery.clean {
        pull_back_positions(&positions, &derived)?;
    }
    let role = Role::Writer(Arc::new(Writer::start(maintenance, lock, &derived, &options, recovery)?));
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
    let look = || -> Result<(Option<Catalog>, RecoveryScan)> {
        let (_, catalog) = derived::read_catalog(&disk, &root)?;
        Ok((catalog, RecoveryScan::run(&disk, &root, &Manifest::read(&disk, &root)?, options.segment_size)?))
    };
    let (mut catalog, mut scan) = look()?;
    if scan.damage.is_some() {
        // A writer that started, or deleted a segment, in mid-survey can look like damage.
        (catalog, scan) = look()?;
    }
    let derived =
        Arc::new(load(&disk, &root, &scan, Offsets::new(scan.end, false), true, catalog, &options)?.derived);
    let role = Role::ReadOnlyTail(Arc::new(ReadOnlyTail::new(Arc::clone(&derived), &scan)?));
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
    scan: &RecoveryScan,
    offsets: Offsets,
    durable_reads: bool,
    catalog: Option<Catalog>,
    options: &Options,
) -> Result<Loaded> {
    let log = Log { segments: Arc::clone(&scan.segments), offsets: Arc::new(offsets), durable_reads };
    Derived::load(log, disk.clone(), root, catalog, options, scan.start, scan.externally_modified)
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
