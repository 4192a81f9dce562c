//! Checking the acknowledged log as the disk has it. Each record is judged by its own checksum.

use std::ops::Range;
use std::path::Path;

use super::Replica;
use crate::format::record::{self, BLANK_LEN, Defect, HEAD_LEN};
use crate::io::{Disk, MAX_FOLIO};
use crate::log::{self, Cursor};
use crate::{Result, WritePath};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checked {
    SoundUntil(u64),
    DamagedAt(u64),
}

/// The length of the intact record or blank at the start of `bytes`, and the offset of the next.
pub(super) fn step(bytes: &[u8], offset: u64, segment_size: u64) -> Result<(usize, u64), Defect> {
    let room = segment_size - offset % segment_size;
    match record::parse(bytes, offset, room as usize)? {
        Some(view) => view.check().map(|view| (view.bytes().len(), view.end())),
        None => Ok((BLANK_LEN, offset + room)),
    }
}

/// Checks the first record of a range of the log in the file at `path`, and those others that lie within `max_len` bytes.
pub(super) fn check_file(
    disk: &Disk,
    path: &Path,
    segment_size: u64,
    log: Range<u64>,
    max_len: u64,
) -> Result<Checked> {
    let position = log.start % segment_size;
    let available = (log.end - log.start).min(segment_size - position);
    let read = |len: u64| disk.read_uncached(path, position..position + len.min(available));
    let mut bytes = read(max_len.max(HEAD_LEN as u64))?;
    let first_len = record::needed_len(&bytes[..bytes.len().min(HEAD_LEN)], log.start).unwrap_or(0);
    if first_len > bytes.len() {
        bytes = read(first_len as u64)?;
    }
    let mut offset = log.start;
    while let Some(rest) = bytes.get((offset - log.start) as usize..)
        && let Ok((_, next)) = step(rest, offset, segment_size)
    {
        offset = next;
    }
    // A later record may only have been cut off by the read. The next call starts with it.
    Ok(if offset == log.start { Checked::DamagedAt(offset) } else { Checked::SoundUntil(offset) })
}

impl Replica {
    /// The log can be mended before this offset.
    pub(crate) fn mendable_end(&self) -> u64 {
        let log = self.log();
        let acknowledged = log.offsets.acknowledged().get();
        if self.store.write_path() != Some(WritePath::Direct) {
            return acknowledged;
        }
        // A folio that mending has made dirty would be written over the direct writes within it.
        acknowledged.saturating_sub(2 * MAX_FOLIO).max(log.segments.floor(acknowledged))
    }

    /// Checks about `max_len` bytes of the acknowledged log, from the start of a record or a blank on.
    pub(crate) fn check(&self, from: u64, max_len: u64) -> Result<Checked> {
        let log = self.log();
        let end = log.offsets.acknowledged().get();
        if from >= end {
            return Ok(Checked::SoundUntil(from));
        }
        let checked =
            check_file(self.store.disk(), &log.segments.path(from), log.segments.size(), from..end, max_len)?;
        // A record may have started there before the segment was thinned.
        let is_inside = || Cursor::default().probe(&log.segments, from).is_none();
        let emptied = (checked == Checked::DamagedAt(from) && is_inside())
            .then(|| log::emptied_until(&log.segments, from));
        Ok(emptied.flatten().map_or(checked, Checked::SoundUntil))
    }
}
