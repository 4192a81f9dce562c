//! Checking the acknowledged log as the disk has it, and mending it with another replica's bytes.
//!
//! Each record is judged by its own checksum. Invariant: a record that is intact is never overwritten.
//!
//! Each replica thins for itself. Where the other has nothing left, fillers take the place of just the damaged stretch.

use std::ops::Range;
use std::path::Path;

use super::Replica;
use crate::format::encode;
use crate::format::filler::Filler;
use crate::format::record::{self, BLANK_LEN, Defect, FIXED_LEN, HEAD_LEN};
use crate::format::sync_stamp::Salt;
use crate::io::{Access, Disk, Io, MAX_FOLIO};
use crate::log::{self, Cursor};
use crate::{Error, ErrorKind, IoBackend, Result, WritePath};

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
    /// the record that brings them to `max_len`. Fillers are made anew, since `from` may lie within one.
    pub(crate) fn read_for_mending(&self, from: u64, max_len: usize) -> Result<Vec<u8>> {
        let log = self.log();
        let acknowledged = log.offsets.acknowledged().get();
        let segment_end = log.segments.floor(from).saturating_add(log.segments.size());
        let mut cursor = Cursor::new(from);
        let mut bytes = Vec::new();
        while bytes.len() < max_len && cursor.offset < acknowledged {
            let offset = cursor.offset;
            match cursor.next_checked(&log.segments, acknowledged.min(segment_end)) {
                Ok(Some(view)) if view.offset() == offset => bytes.extend_from_slice(view.bytes()),
                Ok(Some(view)) if view.offset() > offset + FIXED_LEN as u64 => {
                    let salt = Salt::of(view.properties());
                    let first = Filler::thinned(offset..view.offset(), view.store_ms(), salt).next();
                    let Some(filler) = first else { break };
                    filler.encode(&mut bytes);
                    cursor.offset = filler.place.end;
                }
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
    /// has got. Records are given up only before `released`; if more must be, the error is `WouldBlock`.
    pub(crate) fn mend(&self, from: u64, theirs: &[u8], released: u64) -> Result<u64> {
        // No thinned copy can take the segment's place meanwhile.
        let end = self.store.writer()?.with_maintenance(|_| self.overwrite_damage(from, theirs, released))?;
        // The other replica may not have erased those bytes yet.
        let mut thinning = self.store.source().state().thinning();
        if from < thinning.erased_before {
            thinning.erased_before = 0;
        }
        Ok(end)
    }

    fn overwrite_damage(&self, from: u64, mut theirs: &[u8], released: u64) -> Result<u64> {
        let segments = &self.log().segments;
        let disk = self.store.disk();
        let mut bytes = Vec::new();
        let mut offset = from;
        while let Ok((len, next)) = step(theirs, offset, segments.size())
            && self.check(offset, 0)? == Checked::DamagedAt(offset)
        {
            let stand_in = self.stand_in(offset..next, &theirs[..len])?;
            let (own, end) = stand_in.as_ref().map_or((&theirs[..len], next), |(own, end)| (own, *end));
            if end > self.mendable_end() {
                break;
            }
            if stand_in.is_some() {
                if end > released {
                    return Err(Error::new(
                        ErrorKind::WouldBlock,
                        "the log's owner still needs those records",
                    ));
                }
                // State records may have been among them.
                let mut thinning = self.store.source().state().thinning();
                thinning.state_before = thinning.state_before.max(end);
            }
            bytes.extend_from_slice(own);
            theirs = if end == next { &theirs[len..] } else { &[] };
            offset = end;
        }
        if bytes.is_empty() {
            return Err(Error::invalid("those bytes do not mend it"));
        }
        // This is one write, since a block that cannot be read can only be overwritten whole.
        let file = disk.open(&segments.path(from), Access::Write)?;
        file.write_at(from - segments.floor(from), &bytes)?;
        Io::new(disk.clone(), IoBackend::Syscall)?.sync_file(&file)?;
        Ok(offset)
    }

    /// The other replica's filler or blank for `place` may stand for several records, of which this one still has some. Returns
    /// what stands for the damaged ones alone, and where that ends. `None` if `theirs` stands for no record that is gone.
    fn stand_in(&self, place: Range<u64>, theirs: &[u8]) -> Result<Option<(Vec<u8>, u64)>> {
        let disk = self.store.disk();
        let segments = &self.log().segments;
        let is_blank = theirs.len() == BLANK_LEN;
        let view = record::parse(theirs, place.start, usize::MAX).ok().flatten();
        if !is_blank && !view.is_some_and(|view| view.is_thinned() || view.is_lost()) {
            return Ok(None);
        }
        let next = log::next_intact_in_segment(disk, segments, place.start + FIXED_LEN as u64)?;
        // A rest that is too short for a record has none there either.
        let next = next.filter(|&(offset, ..)| offset <= place.end + FIXED_LEN as u64 && offset != place.end);
        let Some((end, store_ms, salt)) = next else {
            let position = place.start - segments.floor(place.start);
            let (own, _) = disk
                .open(&segments.path(place.start), Access::Read)?
                .salvage(position..position + HEAD_LEN as u64)?;
            let was_blank = is_blank && (place.start == 0 || record::claimed_offset(&own) != place.start);
            return Ok((!was_blank).then(|| (theirs.to_vec(), place.end)));
        };
        let mut bytes = Vec::new();
        Filler::thinned(place.start..end, store_ms, salt).for_each(|filler| filler.encode(&mut bytes));
        Ok(Some((bytes, end)))
    }
}
