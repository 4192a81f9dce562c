//! Parsing a segment's settled bytes, and the errors for those that hold no record.

use crate::format::record::{self, BLANK_LEN, Defect, HEAD_LEN, View};
use crate::format::sync_stamp;
use crate::mapped::{MappedFile, Segments};
use crate::{Error, ErrorKind, Result};

/// A segment's landmarks are at least this far apart.
const LANDMARK_STEP: u64 = 64 << 10;
/// Two fillers take fewer bytes than this where they meet.
const SEAM_LEN: u64 = 256;

/// Parses the settled bytes at `offset`. `None` is a blank.
#[inline(always)]
pub(super) fn parse_at(file: &MappedFile, offset: u64) -> Result<Option<View<'_>>, Defect> {
    let rest = file.bytes_from(offset);
    let known = file.known_readable(offset);
    if known < BLANK_LEN || known < u32::from_be_bytes(record::field(rest, 0)) as usize {
        probe(file, offset, rest)?;
    }
    record::parse(rest, offset, (file.end() - offset) as usize)
}

/// Fails unless the disk can give the record at `offset`, which `rest` starts with.
#[cold]
fn probe(file: &MappedFile, offset: u64, rest: &[u8]) -> Result<(), Defect> {
    let can_read = |len: usize| file.can_read(offset..offset + len.min(rest.len()) as u64);
    if !can_read(BLANK_LEN) {
        return Err(Defect::Unreadable);
    }
    let size = u32::from_be_bytes(record::field(rest, 0)) as usize;
    if !record::has_magic(rest) || size > rest.len() {
        return Ok(());
    }
    // Nobody reads a filler's body, which has no blocks.
    let end = offset + size as u64;
    let is_readable = if size > 2 * HEAD_LEN && can_read(HEAD_LEN) && record::may_be_thinned(rest) {
        file.can_read(end - sync_stamp::REACH as u64..end)
    } else {
        can_read(size)
    };
    if is_readable { Ok(()) } else { Err(Defect::Unreadable) }
}

/// The error for a defect in the record at `offset`.
#[cold]
pub(super) fn damage(file: &MappedFile, offset: u64, defect: Defect) -> Error {
    file.suspect(offset);
    let position = offset - file.start();
    Error::damaged(
        file.path(),
        format_args!("at log offset {offset} (byte {position} of the file): {defect}"),
    )
    .at(offset)
}

/// The error for an offset whose segment is not there: it has either expired or been lost.
pub(super) fn missing(segments: &Segments, offset: u64) -> Error {
    let start = segments.start();
    if offset < start {
        let text = format!("log offset {offset} has expired; the log starts at {start}");
        return Error::new(ErrorKind::NotFound, text).at(offset);
    }
    let size = segments.size();
    let what = format!("it should hold log offset {offset}, but is missing or does not have {size} bytes");
    Error::damaged(&segments.path(offset), what).at(offset)
}

/// If `offset` lies in a filler that thinning has left, or at or after the segment's blank, where that stretch ends.
#[cold]
pub(super) fn empty_until(file: &MappedFile, offset: u64) -> Option<u64> {
    // Most other places are told from a filler's zeros at once.
    let looks_empty = |at: u64| {
        let is_zeros = || file.bytes_from(at).starts_with(&[0; BLANK_LEN]);
        !file.can_read(at..at + BLANK_LEN as u64) || is_zeros()
    };
    let mut at = match parse_at(file, offset) {
        Ok(_) => offset,
        Err(_) if looks_empty(offset) || looks_empty(offset + SEAM_LEN) => landmark_before(file, offset),
        Err(_) => return None,
    };
    loop {
        match parse_at(file, at).ok()? {
            None => return Some(file.end()),
            Some(view) if view.end() > offset => return view.is_thinned().then(|| view.end()),
            Some(view) => at = view.end(),
        }
    }
}

/// The start of a record or a blank, at `offset` or a few records before it. The first call steps through the whole segment.
pub(super) fn landmark_before(file: &MappedFile, offset: u64) -> u64 {
    let landmarks = file.landmarks.get_or_init(|| {
        let mut landmarks = vec![0];
        let mut last = file.start();
        let mut at = last;
        while let Ok(Some(view)) = parse_at(file, at) {
            at = view.end();
            if at - last >= LANDMARK_STEP {
                landmarks.push((at - file.start()) as u32);
                last = at;
            }
        }
        landmarks.into()
    });
    let count = landmarks.partition_point(|&position| file.start() + u64::from(position) <= offset);
    file.start() + u64::from(landmarks[count.saturating_sub(1)])
}
