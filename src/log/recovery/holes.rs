//! Finding the holes in a damaged log, and closing them without moving a record.
//!
//! Offsets are in receipts, ids and a broker's own files, so none may change. A hole is filled with
//! rolled-back records, which no queue or index lists, or with a blank if it reaches its segment's end.

use std::ops::Range;

use super::RecoveryScan;
use super::guard::Guard;
use crate::Result;
use crate::format::encode;
use crate::format::filler::Filler;
use crate::format::record::{Defect, FIXED_LEN, View};
use crate::io::{Disk, File};
use crate::log::Manifest;
use crate::log::record_copy::RecordCopy;
use crate::mapped::MappedFile;

/// The stretches of a log that hold no intact record.
#[derive(Debug, Default)]
pub struct Holes {
    /// The holes that an intact record follows, each with the store time of the record before it.
    pub interior: Vec<(Range<u64>, i64)>,
    /// Where the log ends once they are filled.
    pub end: u64,
    pub last_store_ms: i64,
}

/// Reads the whole log, and passes each intact record to `visit`.
pub fn find_holes(
    disk: &Disk,
    scan: &RecoveryScan,
    manifest: &Manifest,
    mut visit: impl FnMut(View<'_>) -> Result<()>,
) -> Result<Holes> {
    let segments = &scan.segments;
    let size = segments.size();
    // From here on, what is not whole is a torn tail, unless a later record shows that it had been synced.
    let torn_from = if scan.damage.is_none() {
        scan.end
    } else if let Some(mark) = manifest.mark()
        && !manifest.shows_external_change()
    {
        mark.offset
    } else {
        u64::MAX
    };
    let mut at = segments.start();
    let mut holes = Holes { end: at, last_store_ms: 1, ..Holes::default() };
    let mut map: Option<MappedFile> = None;
    let mut copy = RecordCopy::new(scan.guarded_from);
    let mut guard = Guard::All;
    loop {
        let start = segments.floor(at);
        if map.as_ref().is_none_or(|map| map.start() != start) {
            map = segments.map(disk, start)?;
            if let Some(map) = &map {
                map.allow_readahead(scan.end.min(torn_from));
                guard = Guard::of(map, scan.salted_from);
            }
        }
        let parsed = match &map {
            Some(map) => copy.checked(map, at, start + size),
            None => Err(Defect::Empty),
        };
        let parsed = match parsed {
            Ok(Some(view)) if !guard.vouches_for(view) => Err(Defect::Salt),
            parsed => parsed,
        };
        match parsed {
            Ok(Some(view)) => {
                visit(view)?;
                at = view.end();
                holes.last_store_ms = view.store_ms();
                if !view.continues_batch() {
                    holes.end = at;
                }
            }
            Ok(None) => {
                at = start + size;
                holes.end = at;
            }
            Err(defect) => {
                let is_damage = at < torn_from
                    || scan.damage.is_some()
                        && (defect == Defect::Unreadable
                            || scan.was_synced(disk, at, at, holes.last_store_ms)?);
                if !is_damage {
                    return Ok(holes);
                }
                // The lost record was longer than its fixed part, so the next cannot start within that.
                let from = (at + FIXED_LEN as u64 + 1).min(start + size);
                let Some(next) = end_of_hole(disk, scan, from, holes.last_store_ms)? else {
                    return Ok(holes);
                };
                holes.interior.push((at..next, holes.last_store_ms));
                at = next;
                holes.end = at;
            }
        }
    }
}

/// The offset of the first intact record at or after `from`. It skips any that is older than `last_store_ms`,
/// since that is a broker's leftover.
fn end_of_hole(disk: &Disk, scan: &RecoveryScan, mut from: u64, last_store_ms: i64) -> Result<Option<u64>> {
    while let Some((offset, store_ms)) = scan.next_intact(disk, from)? {
        if store_ms >= last_store_ms {
            return Ok(Some(offset));
        }
        from = offset + 1;
    }
    Ok(None)
}

/// Fills a hole that lies within the segment at `segment`.
pub fn fill_hole(file: &File, segment: Range<u64>, hole: Range<u64>, store_ms: i64) -> Result<()> {
    let position = |offset: u64| offset - segment.start;
    // This also replaces the blocks that cannot be read. A filler that ended within one would have to read it.
    file.erase(position(hole.start)..position(hole.end), true)?;
    if hole.end == segment.end {
        return file.write_at(position(hole.start), &encode::blank((hole.end - hole.start) as usize));
    }
    for filler in Filler::lost(hole, store_ms) {
        filler.write_ends(|offset, bytes| file.write_at(position(offset), bytes))?;
    }
    Ok(())
}
