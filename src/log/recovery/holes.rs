//! Finding the holes in a damaged log, and closing them without moving a record.
//!
//! Offsets are in receipts, ids and a broker's own files, so none may change. A hole is filled with
//! rolled-back records, which no queue or index lists, or with a blank if it reaches its segment's end.

use std::ops::Range;

use crate::Result;
use crate::format::encode;
use crate::format::record::{Defect, FIXED_LEN, View};
use crate::io::{Disk, File};
use crate::log::record_copy::RecordCopy;
use crate::log::{Manifest, RecoveryScan};
use crate::mapped::MappedFile;

/// The largest filler but the last of a hole, which takes the remainder too.
const FILLER_LEN: u64 = 1 << 20;

#[derive(Debug, Default)]
pub struct Holes {
    /// Stretches with no intact record, each followed by one. The store time is that of the record before.
    pub inner: Vec<(Range<u64>, i64)>,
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
    let (segments, size) = (&scan.segments, scan.segments.size());
    // From here on, what is not whole is a torn tail, and what follows it was never acknowledged.
    let torn_from = match manifest.mark() {
        _ if scan.damage.is_none() => scan.end,
        Some(mark) if !manifest.shows_external_change() => mark.offset,
        _ => u64::MAX,
    };
    let mut at = segments.start();
    let mut holes = Holes { end: at, last_store_ms: 1, ..Holes::default() };
    let mut map: Option<MappedFile> = None;
    let mut copy = RecordCopy::default();
    loop {
        let start = segments.floor(at);
        if map.as_ref().is_none_or(|map| map.start() != start) {
            map = segments.map(disk, start)?;
            map.as_ref().inspect(|map| map.allow_readahead(scan.end.min(torn_from)));
        }
        match map.as_ref().map_or(Err(Defect::Empty), |map| copy.checked(map, at, start + size)) {
            Ok(Some(view)) => {
                visit(view)?;
                (at, holes.last_store_ms) = (view.end(), view.store_ms());
                if !view.continues_batch() {
                    holes.end = at;
                }
            }
            Ok(None) => (at, holes.end) = (start + size, start + size),
            Err(_) if at >= torn_from => return Ok(holes),
            Err(_) => {
                // A record is longer than its fixed part. One that is older than the last is a broker's leftover.
                let mut from = (at + FIXED_LEN as u64 + 1).min(start + size);
                let next = loop {
                    match scan.next_intact(disk, from)? {
                        Some((offset, store_ms)) if store_ms < holes.last_store_ms => from = offset + 1,
                        Some((offset, _)) => break offset,
                        None => return Ok(holes),
                    }
                };
                holes.inner.push((at..next, holes.last_store_ms));
                (at, holes.end) = (next, next);
            }
        }
    }
}

/// Fills a hole that lies within the segment at `segment`.
pub fn fill_hole(file: &File, segment: Range<u64>, hole: Range<u64>, store_ms: i64) -> Result<()> {
    let position = |offset: u64| offset - segment.start;
    if hole.end == segment.end {
        file.erase(position(hole.start)..position(hole.end), true)?;
        return file.write_at(position(hole.start), &encode::blank((hole.end - hole.start) as usize));
    }
    let mut at = hole.start;
    while at < hole.end {
        let len = if hole.end - at < 2 * FILLER_LEN { hole.end - at } else { FILLER_LEN };
        file.write_at(position(at), &encode::filler(at, len as usize, store_ms))?;
        at += len;
    }
    Ok(())
}
