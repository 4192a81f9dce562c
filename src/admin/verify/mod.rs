//! Checking every record, and comparing the queue and index files with the log. It changes nothing.

mod index;
mod queues;
mod report;

pub use report::Verification;

use std::path::Path;

use index::IndexCheck;
use queues::QueueCheck;

use crate::format::catalog::Catalog;
use crate::format::properties::Lookup;
use crate::format::state;
use crate::io::Disk;
use crate::log::{Cursor, Manifest, RecoveryScan};
use crate::state::{Checkpoint, State, read_catalog, tables};
use crate::{Error, Options, Result};

/// Progress is reported once for this many records.
const PROGRESS_STEP: u64 = 4096;

/// `progress` is told how many of how many bytes of log have been checked.
pub fn verify(disk: &Disk, options: &Options, mut progress: impl FnMut(u64, u64)) -> Result<Verification> {
    options.validate()?;
    crate::store::check_not_installing(disk)?;
    let (checkpoint, _) = Checkpoint::read(disk)?;
    let catalog = &checkpoint.catalog;
    let earlier = catalog.clone();
    let manifest = Manifest::read(disk)?;
    let scan = RecoveryScan::run(disk, &manifest, options.segment_size)?;
    let trusted = catalog.clone().filter(|catalog| catalog.complete && !scan.externally_modified);
    // If a crash interrupted a rebuild, the files mean nothing: the next open starts the rebuild again.
    let is_half_built = !scan.clean && catalog.as_ref().is_some_and(|catalog| !catalog.complete);
    let loaded = State::load_read_only(disk, &scan, checkpoint, options)?;
    if let Some(error) = loaded.unknown_shape {
        return Err(error);
    }

    // The files must have the entries of all records before this offset.
    let covered = match &trusted {
        Some(catalog) => catalog.offset,
        None if scan.clean => scan.end,
        None => 0,
    };
    let mut report = Verification::default();
    let mut queues = QueueCheck::new(&loaded.state, covered, trusted.is_none() && !is_half_built);
    let index_files = match trusted {
        Some(catalog) => Some(catalog.index),
        None if is_half_built => Some(Vec::new()),
        None => None,
    };
    let mut index = IndexCheck::new(&loaded.state, index_files, covered)?;

    let segments = &scan.segments;
    let start = segments.start();
    let total = scan.end - start;
    let mut cursor = Cursor::with_fillers(start);
    let mut log_is_whole = scan.damage.is_none();
    loop {
        let expected = cursor.offset;
        let view = match cursor.next_checked(segments, scan.end) {
            Ok(Some(view)) => view,
            Ok(None) => break,
            Err(damage) => {
                let from = damage.offset().map_or(scan.end, |offset| offset.0) + 1;
                report.note(Err(damage))?;
                cursor.offset = scan.next_intact(disk, from)?.map_or(scan.end, |(offset, _)| offset);
                index.skip_to(cursor.offset, &mut report)?;
                log_is_whole = false;
                continue;
            }
        };
        // The index keeps the keys of what has been thinned.
        if view.is_thinned() || view.is_stub() {
            index.skip_to(view.end(), &mut report)?;
            continue;
        } else if view.offset() > expected {
            index.skip_to(view.offset(), &mut report)?;
        }
        if state::is_state(view) {
            tables::decode(view.body(), view.offset())?;
            index.check(view, Lookup::of(view.properties()), &mut report)?;
            continue;
        }
        report.records += 1;
        if report.records % PROGRESS_STEP == 0 {
            progress(view.offset() - start, total);
        }
        let lookup = Lookup::of(view.properties());
        queues.check(view, lookup, &mut report)?;
        index.check(view, lookup, &mut report)?;
    }
    let nothing_may_follow = scan.clean && log_is_whole;
    index.finish(nothing_may_follow, &mut report)?;
    if nothing_may_follow {
        queues.check_ends(&mut report)?;
    }
    for damage in scan.damage.into_iter().chain(loaded.damage) {
        report.note(Err(damage))?;
    }
    excuse_retention(&mut report, &loaded.state, scan.end, earlier)?;
    progress(total, total);
    Ok(report)
}

/// The files that a writer's retention has removed during the check are no damage. `earlier` is the catalog from before it.
fn excuse_retention(
    report: &mut Verification,
    state: &State,
    end: u64,
    earlier: Option<Catalog>,
) -> Result<()> {
    let disk = state.disk();
    let segments = &state.log().segments;
    let is_deleted = |offset: u64| disk.len(&segments.path(offset)).map(|len| len.is_none());
    let mut has_removed = segments.check_in_place(disk, end).is_err() || is_deleted(segments.start())?;
    if let Some((earlier, later)) =
        earlier.zip(read_catalog(disk)?.1).filter(|(earlier, later)| earlier != later)
    {
        has_removed |= later.thinning.topics != earlier.thinning.topics;
        for (topic, id, stored) in &earlier.queues {
            // A deleted topic loses its files, and gets new ones if it is used again.
            if stored.last_offset < later.thinning.expired_before(topic) || is_deleted(stored.last_offset)? {
                let file = state.queue_dir(topic, *id).file_of(0);
                report.problems.retain(|problem| problem.path().and_then(Path::parent) != file.parent());
            }
        }
    }
    if has_removed {
        let still_exists = |problem: &Error| problem.path().is_some_and(|path| disk.identity(path).is_some());
        report.problems.retain(|problem| problem.offset().is_some() || still_exists(problem));
    }
    Ok(())
}
