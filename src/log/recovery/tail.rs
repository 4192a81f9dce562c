//! Making the log safe to append to, once the recovery scan has found its end.
//!
//! Afterwards the log is durable up to its end, and durably holds nothing beyond it. So a record that was
//! discarded cannot come back behind a new one of the same size. Every step can be repeated after a crash.

use std::ops::Range;
use std::path::PathBuf;
use std::sync::Arc;

use super::{Cut, PendingCut, RecoveryScan};
use crate::clock::Clock;
use crate::io::{Access, Disk, File, Io, MAX_FOLIO};
use crate::log::{Manifest, mark_at};
use crate::mapped::{Segments, end_recycling, remove_freed};
use crate::{ErrorKind, LogOffset, Result};

/// What opening a store for writing found and did.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Recovery {
    /// Whether the last writer had closed the store. True for a new store.
    pub clean: bool,
    /// The end of the last whole append, where the next one goes.
    pub end: LogOffset,
    /// Bytes of log that were read and checked to find the end.
    pub checked_bytes: u64,
    /// How far the remains of unfinished appends reached past the end, in its segment. They were erased.
    pub erased_bytes: u64,
    /// The directory that keeps what was cut off, if there was anything. Most likely it was never acknowledged, but
    /// damage to the last syncs before a crash looks the same.
    pub quarantine: Option<PathBuf>,
    /// Segment files past the end, which were removed.
    pub removed_segments: u64,
    /// Bytes of log whose queue entries and keys were made again.
    pub dispatched_bytes: u64,
    /// Whether that was the whole log, because the files were damaged or a broker had written to the store.
    pub rebuilt: bool,
}

/// Cuts off what lies past the scan's end, syncs the tail, and records that in the manifest.
pub fn recover(
    io: &mut Io,
    manifest: &mut Manifest,
    scan: &RecoveryScan,
    clock: &Clock,
) -> Result<(Recovery, PendingCut)> {
    let &RecoveryScan { ref segments, end, clean, .. } = scan;
    debug_assert!(scan.damage.is_none(), "only a repair discards damaged data");
    manifest.begin(io, scan.externally_modified)?;
    io.create_dirs(segments.dir())?;
    // The quarantine may need their space.
    remove_freed(io.disk(), segments.dir())?;
    let mut cut = Cut::new(io.disk(), scan, clock)?;
    let is_cut = match cut.carry_out(io) {
        Err(error) if error.kind() == ErrorKind::NoSpace => {
            tracing::warn!(
                "the log is not whole after offset {end}, and the disk has no room to set the rest aside; \
                 the store can be read and trimmed, and takes appends once there is room"
            );
            false
        }
        outcome => outcome.map(|()| true)?,
    };

    for start in (segments.floor(scan.start)..=end).step_by(segments.size() as usize) {
        let Some(file) = io.disk().open_if_exists(&segments.path(start), Access::Write)? else { continue };
        file.no_readahead();
        let position = |offset: u64| offset.saturating_sub(start).min(segments.size());
        // After a failed sync, the page cache can show bytes that are not on the disk and are not dirty.
        if !clean && !scan.externally_modified {
            rewrite(&file, position(scan.start)..position(end))?;
        }
        io.sync_file(&file)?;
        if start == segments.floor(end) {
            // Those writes made large folios, which small appends would dirty whole.
            segments.forget_from(start);
            file.drop_cache_from(position(end) & !(MAX_FOLIO - 1));
            if let Some(map) = segments.map(io.disk(), start)?
                && map.len() as u64 == segments.size()
            {
                map.settle(end);
                segments.put(Arc::new(map));
            }
        }
    }
    if is_cut {
        end_recycling(io, segments.dir())?;
    }
    manifest.opened(io, segments.size(), mark_at(segments, scan.acknowledged), scan.last_store_ms)?;
    let recovery = Recovery {
        clean,
        end: LogOffset(end),
        checked_bytes: end - scan.start,
        erased_bytes: cut.erased_bytes,
        quarantine: cut.quarantine.clone(),
        removed_segments: cut.removed_segments,
        ..Recovery::default()
    };
    Ok((recovery, PendingCut::new((!is_cut).then_some(cut))))
}

/// Leaves nothing stale in a log that is durable up to `end`, and whose spare segments are gone.
pub fn erase_stale(io: &mut Io, segments: &Segments, end: u64) -> Result<()> {
    if let Some(tail) = segments.get(end).filter(|tail| tail.is_recycled()) {
        let file = io.disk().open(tail.path(), Access::Write)?;
        file.no_readahead();
        let stale = end - tail.start()..segments.size();
        file.write_zeros(stale.start..file.punch_after(stale)?)?;
        io.sync_file(&file)?;
    }
    end_recycling(io, segments.dir())
}

/// Gives back the blocks beyond the end of a log that is being closed, and has nothing stale.
pub fn release_unused_blocks(disk: &Disk, segments: &Segments, end: u64) -> Result<()> {
    if let Some(file) = disk.open_if_exists(&segments.path(end), Access::Write)? {
        file.release_blocks(end - segments.floor(end), segments.size());
    }
    Ok(())
}

/// Writes the same bytes again, which makes their pages dirty, so that the next sync writes them.
fn rewrite(file: &File, range: Range<u64>) -> Result<()> {
    for piece in file.data_within(range)? {
        file.write_at(piece.start, &file.read_vec(piece)?)?;
    }
    Ok(())
}
