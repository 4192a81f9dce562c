//! Opening a store. A writer takes the locks, then looks without touching, and only then changes anything.

use std::sync::Arc;

use super::locate;
use super::writer::{Recovered, Writer};
use crate::consumer::{ReadOnlyTail, Source};
use crate::derived::{self, Checkpointer, Derived, Positions, index, queue};
use crate::format::catalog::Catalog;
use crate::io::{Disk, Io, Lock};
use crate::log::{self, Log, Manifest, Offsets, RecoveryScan};
use crate::mapped::Layout;
use crate::{Error, ErrorKind, Options, Result};

/// Recovers the store that `io` holds and `lock` is for, and starts its threads.
pub fn for_writing(mut io: Io, mut lock: Lock, mut options: Options) -> Result<Writer> {
    let disk = io.disk().clone();
    let (catalog_files, catalog) = derived::read_catalog(&disk)?;
    let mut manifest = Manifest::read(&disk)?;
    let scan = RecoveryScan::run(&disk, &manifest, options.segment_size)?;
    locate::check_tail_is_free(&disk, &scan)?;
    scan.damage.clone().map_or(Ok(()), Err)?;
    if manifest.state().is_none() && scan.listed.is_empty() {
        check_is_new(&mut io)?;
    }
    options.segment_size = scan.segments.size();
    let last_segment = scan.listed.last().map(|&start| scan.segments.path(start));
    let layout = Layout::new(&disk, &last_segment.unwrap_or_else(|| lock.path().to_owned()), &options)?;
    let log = Log {
        segments: Arc::clone(&scan.segments),
        offsets: Arc::new(Offsets::new(scan.end, layout.has_buffers())),
        waits_for_sync: options.flush.is_durable(),
    };
    let loaded = Derived::load(log, disk.clone(), &scan, catalog, &options)?;
    loaded.unknown_shape.map_or(Ok(()), Err)?;
    let derived = Arc::new(loaded.derived);

    // The store is usable, and from here on it is changed.
    lock.label();
    catalog_files.sync_loaded(&mut io)?;
    let clock = options.clock.clone();
    let mut checkpointer = Checkpointer::new(Arc::clone(&derived), catalog_files, clock, loaded.rebuilding);
    let rebuilds = loaded.rebuilding && !scan.listed.is_empty();
    if rebuilds {
        if let Some(damage) = loaded.damage {
            tracing::warn!("{damage}; rebuilding the queues and the index from the log");
        }
        // This comes before recovery, which removes the signs that a rebuild is needed.
        checkpointer.save_next_offsets(&mut io, 0)?;
    }
    let mut recovery = log::recover(&mut io, &mut manifest, &scan)?;
    recovery.rebuilt = rebuilds;
    recovery.dispatched_bytes = scan.end - derived.dispatched().get();
    checkpointer.replay(&mut io)?;
    locate::claim_all(&mut io, &mut lock)?;
    if rebuilds || !recovery.clean {
        pull_back_positions(&Positions::new(disk, options.io), &derived)?;
    }
    Writer::start(Recovered { io, lock, manifest, checkpointer, derived, recovery, layout }, &options)
}

pub fn for_reading(disk: &Disk, options: &Options) -> Result<Source> {
    let (mut catalog, mut scan) = look(disk, options)?;
    if scan.damage.is_some() {
        // A writer that starts, or deletes a segment, during the scan can look like damage.
        (catalog, scan) = look(disk, options)?;
    }
    let derived = Arc::new(Derived::load_read_only(disk, &scan, catalog, options)?.derived);
    let tail = ReadOnlyTail::new(Arc::clone(&derived), &scan)?;
    Ok(Source::read_only(derived, tail))
}

fn look(disk: &Disk, options: &Options) -> Result<(Option<Catalog>, RecoveryScan)> {
    // The catalog is read before the log, so that beside a writer it is never ahead of it.
    let (_, catalog) = derived::read_catalog(disk)?;
    let manifest = Manifest::read(disk)?;
    Ok((catalog, RecoveryScan::run(disk, &manifest, options.segment_size)?))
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

/// Checks that a directory without segments holds no other part of a store either.
fn check_is_new(io: &mut Io) -> Result<()> {
    let root = io.disk().root().to_owned();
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
