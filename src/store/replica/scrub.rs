//! Checking the acknowledged log as the disk has it, and mending it with another replica's bytes.
//!
//! Each record is judged by its own checksum. Invariant: a record that is intact is never overwritten.

use std::ops::Range;
use std::path::Path;

use bytes::Buf;

use super::Replica;
use crate::format::encode;
use crate::format::record::{self, BLANK_LEN, Defect, HEAD_LEN};
use crate::io::{Access, Disk, Io, MAX_FOLIO};
use crate::log::{self, Cursor};
use crate::{Error, IoBackend, Result, WritePath};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Checked {
    SoundUntil(u64),
    DamagedAt(u64),
}

/// The length of the intact record or blank at the start of `bytes`, and the offset of the next.
fn step(bytes: &[u8], offset: u64, segment_size: u64) -> Result<(usize, u64), Defect> {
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

    /// The intact bytes from `from` on, for another replica to mend its log with. They end with their segment, and with
    /// the record that brings them to `max_len`.
    pub(crate) fn read_for_mending(&self, from: u64, max_len: usize) -> Result<Vec<u8>> {
        let log = self.log();
        let acknowledged = log.offsets.acknowledged().get();
        let segment_end = log.segments.floor(from).saturating_add(log.segments.size());
        let mut cursor = Cursor::with_fillers(from);
        let mut bytes = Vec::new();
        while bytes.len() < max_len && cursor.offset < acknowledged {
            let offset = cursor.offset;
            match cursor.next_checked(&log.segments, acknowledged.min(segment_end)) {
                Ok(Some(view)) if view.offset() == offset => bytes.extend_from_slice(view.bytes()),
                Ok(None) if offset < segment_end && segment_end <= acknowledged => {
                    bytes.extend(encode::blank((segment_end - offset) as usize));
                }
                Err(error) if bytes.is_empty() => return Err(error),
                Ok(_) | Err(_) => break,
            }
        }
        Ok(bytes)
    }

    /// Durably puts another replica's bytes in the place of the damaged records from `from` on. Returns how far that
    /// has got.
    pub(crate) fn mend(&self, from: u64, theirs: &[u8]) -> Result<u64> {
        // No thinned copy can take the segment's place meanwhile.
        let end = self.store.writer()?.with_maintenance(|_| self.overwrite_damage(from, theirs))?;
        // The other replica may not have erased those bytes yet.
        let mut thinning = self.store.source().state().thinning();
        if from < thinning.erased_before {
            thinning.erased_before = 0;
        }
        Ok(end)
    }

    fn overwrite_damage(&self, from: u64, theirs: &[u8]) -> Result<u64> {
        let segments = &self.log().segments;
        let disk = self.store.disk();
        let file = disk.open(&segments.path(from), Access::Write)?;
        let position = from - segments.floor(from);
        let mut len = 0;
        let mut offset = from;
        while let Ok((record_len, next)) = step(&theirs[len..], offset, segments.size())
            && next <= self.mendable_end()
            && self.check(offset, 0)? == Checked::DamagedAt(offset)
        {
            // A filler or a blank may stand for several records that this replica still has.
            let at = position + len as u64;
            let own = file.salvage(at..at + HEAD_LEN as u64)?.0;
            let hides_records = match record::parse(&theirs[len..], offset, usize::MAX) {
                Ok(Some(view)) => view.is_filler() && own.as_slice().get_u32() as usize != record_len,
                _ => offset > 0 && u64::from_be_bytes(record::field(&own, 28)) == offset,
            };
            if hides_records {
                break;
            }
            len += record_len;
            offset = next;
        }
        if len == 0 {
            return Err(Error::invalid("those bytes do not mend it"));
        }
        // This is one write, since a block that cannot be read can only be overwritten whole.
        file.write_at(position, &theirs[..len])?;
        Io::new(disk.clone(), IoBackend::Syscall)?.sync_file(&file)?;
        Ok(offset)
    }
}
