//! Finding where records start, from an offset that may lie anywhere in the settled log.

use super::Cursor;
use super::parse::{damage, empty_until, landmark_before, missing, parse_at};
use crate::format::record::{BLANK_LEN, MAGIC_AT, MAGIC_LEAD};
use crate::format::state::{self, Change};
use crate::mapped::{MappedFile, Segments};
use crate::{Error, ErrorKind, Result};

/// The search for a segment's last record starts this far from its end, which is before the closing blank: a
/// blank is shorter than the append that did not fit. The bytes after a blank's header are undefined, and may be
/// a broker's leftovers.
const BEFORE_BLANK: u64 = 8 << 20;

/// Checks that a record or a blank starts at `offset`, or did before thinning.
///
/// If the bytes there do not parse, it reads the records before them. If the last of those ends at `offset`, the
/// log is damaged. If it spans `offset`, the log is healthy and the caller is wrong, which is `NotFound`.
pub fn check_start(segments: &Segments, offset: u64) -> Result<()> {
    let file = segments.get(offset).ok_or_else(|| missing(segments, offset))?;
    let Err(defect) = parse_at(&file, offset) else { return Ok(()) };
    if empty_until(&file, offset).is_some() {
        return Ok(());
    }
    let mut cursor = Cursor::new(start_before(&file, offset));
    while cursor.next_checked(segments, offset)?.is_some() {}
    Err(if cursor.offset == offset { damage(&file, offset, defect) } else { no_record_at(offset) })
}

/// Fails if `offset` lies after the blank of a segment that was closed early. Those bytes have no blocks, so on a
/// full tmpfs even reading them raises SIGBUS.
pub fn check_in_use(segments: &Segments, offset: u64, end: u64) -> Result<()> {
    match early_blank(segments, segments.floor(offset), end) {
        Some(blank) if offset > blank => Err(no_record_at(offset)),
        _ => Ok(()),
    }
}

/// If thinning has emptied the log at `offset`, where that stretch ends.
pub fn emptied_until(segments: &Segments, offset: u64) -> Option<u64> {
    empty_until(&*segments.get(offset)?, offset)
}

/// The error for an offset at which no record starts.
pub fn no_record_at(offset: u64) -> Error {
    Error::new(ErrorKind::NotFound, format!("no record starts at log offset {offset}")).at(offset)
}

/// The store time of the last record in a segment that is full.
pub fn last_store_ms(segments: &Segments, start: u64) -> Result<i64> {
    let file = segments.get(start).ok_or_else(|| missing(segments, start))?;
    if let Some(&known) = file.last_store_ms.get() {
        return Ok(known);
    }
    let mut cursor = cursor_near_end(segments, &file, BEFORE_BLANK);
    // A repair can leave a segment with no record. That counts as older than any other.
    let mut last = i64::MIN;
    while let Some(view) = cursor.next_checked(segments, file.end())? {
        last = last.max(view.store_ms());
    }
    Ok(*file.last_store_ms.get_or_init(|| last))
}

/// Where the blank starts in a segment that is full. If it `is_ours`, no leftovers can follow that.
pub fn blank_offset(segments: &Segments, start: u64, is_ours: bool) -> Result<u64> {
    let file = segments.get(start).ok_or_else(|| missing(segments, start))?;
    let mut cursor = cursor_near_end(segments, &file, if is_ours { 0 } else { BEFORE_BLANK });
    let mut blank = cursor.offset;
    while let Some(view) = cursor.next_checked(segments, file.end())? {
        blank = view.end();
    }
    Ok(blank)
}

/// How many bytes of the segment at `start` take disk space, once it is closed.
pub fn used_len(segments: &Segments, start: u64, end: u64) -> u64 {
    let allocated = segments.get(start).filter(|file| file.end() < end).map(|file| file.allocated);
    match allocated.filter(|&allocated| allocated < segments.size()) {
        Some(allocated) => allocated,
        None => early_blank(segments, start, end)
            .map_or(segments.size(), |blank| blank + BLANK_LEN as u64 - start),
    }
}

/// Where the blank starts, if the segment at `start` was closed before it was full. Nothing beyond `end` is read.
pub fn early_blank(segments: &Segments, start: u64, end: u64) -> Option<u64> {
    // The next segment's first record tells, so until that is there, nothing is known.
    let file = segments.get(start).filter(|file| file.end() < end)?;
    if let Some(&known) = file.early_blank.get() {
        return known;
    }
    let blank = early_end(segments, start).and_then(|_| blank_offset(segments, start, true).ok());
    *file.early_blank.get_or_init(|| blank)
}

/// If the segment at `start` was closed before it was full, an offset near the end of its records. It spares a
/// search through all the zeros after them.
fn early_end(segments: &Segments, start: u64) -> Option<u64> {
    let end = start + segments.size();
    let mut cursor = Cursor::default();
    let first = cursor.at(segments, end).ok()?.checked().ok().filter(|&view| state::is_state(view))?;
    match state::decode(first.body())?[..] {
        [Change::Rolled { last }] if (start..end).contains(&last) => Some(last),
        _ => None,
    }
}

/// A cursor at the last intact record that starts more than `margin` bytes before the end of a segment's records.
fn cursor_near_end(segments: &Segments, file: &MappedFile, margin: u64) -> Cursor {
    let near_end = early_end(segments, file.start()).unwrap_or(file.end().saturating_sub(margin));
    Cursor::with_fillers(start_before(file, near_end.max(file.start())))
}

/// The start of the last intact record that starts before `offset`. If none is near, it may be an earlier one, or a blank.
fn start_before(file: &MappedFile, offset: u64) -> u64 {
    const STEP: usize = 4096;
    let bytes = file.bytes_from(file.start());
    let end = bytes.len().min((offset - file.start()) as usize + MAGIC_AT);
    let is_intact = |start: &u64| matches!(parse_at(file, *start), Ok(Some(view)) if view.is_thinned() || view.check().is_ok());
    // A thinned segment has few records, and long holes between them.
    let reach = if file.allocated < file.len() as u64 { 2 } else { 2 * BEFORE_BLANK as usize / STEP };
    let pieces = (0..end).step_by(STEP).rev().take(reach).map(|at| at..end.min(at + STEP));
    let readable = pieces
        .filter(|piece| file.can_read(file.start() + piece.start as u64..file.start() + piece.end as u64));
    let hits = readable.flat_map(|piece| {
        memchr::memrchr_iter(MAGIC_LEAD, &bytes[piece.clone()]).map(move |at| piece.start + at)
    });
    let mut candidates = hits.filter_map(|hit| Some(file.start() + hit.checked_sub(MAGIC_AT)? as u64));
    candidates.find(is_intact).unwrap_or_else(|| landmark_before(file, offset.saturating_sub(1)))
}
