//! Telling a write that was cut short from damage, by what the bytes look like. It changes nothing.
//!
//! A copy of another log has no stamps of its own. But its segments start as zeros, so a write that a crash has
//! interrupted leaves zeros: at the record's head, up to the end of a sector, or in place of its end. A flipped bit and
//! an overwritten block do not.
//!
//! A recycled segment has stale bytes in place of those zeros, and they look like an overwritten block. So there, only a
//! record that is whole but for one bit counts as damage.

use std::ops::{ControlFlow, Range};

use bytes::Buf;

use super::RecoveryScan;
use crate::Result;
use crate::format::encode;
use crate::format::record::{self, BLANK_LEN, HEAD_LEN, View, field};
use crate::format::record_crc::{self, Presence};
use crate::io::{Access, Disk};
use crate::mapped::read_marker;

const SECTOR: usize = 512;
/// No record's own fields have this many zeros in a row.
const ZERO_RUN: usize = 32;
/// A longer record is judged by this much of it.
const MAX_LEN: u64 = 512 << 20;

pub enum Found<'a> {
    Record(View<'a>),
    /// Bytes that may once have been whole records.
    Damage,
}

impl RecoveryScan {
    /// Passes the intact records from `from` on to `visit`, and the damage among them that lies beyond `known_end`.
    /// A record must end at `known_end`.
    pub fn survey(
        &self,
        disk: &Disk,
        from: u64,
        known_end: u64,
        mut visit: impl FnMut(Found<'_>),
    ) -> Result<()> {
        let mut end = known_end;
        let failure = self.visit_intact(disk, from, |view| {
            match self.has_damage(disk, end..view.offset()) {
                Ok(true) => visit(Found::Damage),
                Ok(false) => {}
                Err(error) => return ControlFlow::Break(error),
            }
            end = end.max(view.end());
            visit(Found::Record(view));
            ControlFlow::Continue(())
        })?;
        failure.map_or(Ok(()), Err)?;
        if self.has_damage(disk, end..u64::MAX)? {
            visit(Found::Damage);
        }
        Ok(())
    }

    /// Judges the first record of a stretch that has no intact one.
    fn has_damage(&self, disk: &Disk, gap: Range<u64>) -> Result<bool> {
        if gap.is_empty() {
            return Ok(false);
        }
        let size = self.segments.size();
        let position = gap.start % size;
        let path = self.segments.path(gap.start);
        if disk.len(&path)? != Some(size) {
            // A segment is whole before the first append goes into it, and before the blank that leads to it.
            return Ok(gap.start > 0);
        }
        let file = disk.open(&path, Access::Read)?;
        file.no_readahead();
        let (head, _) = file.salvage(position..position + BLANK_LEN as u64)?;
        if head == encode::blank((size - position) as usize) {
            return self.has_damage(disk, gap.start + size - position..gap.end);
        }
        if read_marker(disk, self.segments.dir())?.is_some_and(|marker| gap.start >= marker.from) {
            let read = |len: u64| file.salvage(position..position + len.min(size - position).min(MAX_LEN));
            return is_flipped(read, gap.start, (size - position) as usize);
        }
        let claimed = if record::has_magic(&head) { u64::from(head.as_slice().get_u32()) } else { 0 };
        let len = claimed.clamp(SECTOR as u64, MAX_LEN).min(size - position).min(gap.end - gap.start);
        let (bytes, is_unreadable) = file.salvage(position..position + len)?;
        Ok(is_unreadable || !is_cut_short(&bytes, position as usize, claimed as usize))
    }
}

/// Whether the bytes at `offset` cannot be read, or are a record or a blank with one bit flipped. `read` gives so many of
/// them, as `File::salvage` does, and the segment has `room`.
fn is_flipped(read: impl Fn(u64) -> Result<(Vec<u8>, bool)>, offset: u64, room: usize) -> Result<bool> {
    let (head, is_unreadable) = read(HEAD_LEN as u64)?;
    let distance = |at: usize, right: u64| (u64::from_be_bytes(field(&head, at)) ^ right).count_ones();
    if is_unreadable || distance(0, u64::from_be_bytes(encode::blank(room))) == 1 {
        return Ok(true);
    }
    if distance(28, offset) > 1 {
        return Ok(false);
    }
    for size in record::possible_sizes(&head, offset) {
        let (bytes, is_unreadable) = read(size.into())?;
        if is_unreadable || record_crc::flipped_bit(&bytes).is_some() {
            return Ok(true);
        }
    }
    Ok(false)
}

/// `bytes` lie at `position` in their file, and their head claims this length for the record, or 0 if it is no head.
fn is_cut_short(bytes: &[u8], position: usize, claimed: usize) -> bool {
    let written = bytes.iter().rposition(|&byte| byte != 0).map_or(0, |last| last + 1);
    let is_zeros = |range: Range<usize>| bytes[range].iter().all(|&byte| byte == 0);
    if written < BLANK_LEN || is_zeros(0..BLANK_LEN) {
        return true;
    }
    let mut sector_ends = (SECTOR - position % SECTOR..written).step_by(SECTOR);
    // A record's length begins with up to three zeros.
    if sector_ends.any(|end| end > 3 && is_zeros(end.saturating_sub(ZERO_RUN)..end)) {
        return true;
    }
    // One flipped bit can clear the last byte, or make the length of a whole record greater.
    let lacks_end =
        written + 1 < claimed || (written < claimed && (position + written).is_multiple_of(SECTOR));
    lacks_end && !bytes.windows(record_crc::LEN).any(|it| record_crc::presence(it) == Presence::Whole)
}

#[test]
fn no_flipped_bit_looks_like_a_write_that_was_cut_short_and_each_lost_sector_does() {
    use crate::format::encode::{BodyCrc, Placement, RecordEncoder};

    let message = crate::Message::new("t", &[7; 1200]);
    let host = ([127, 0, 0, 1], 1).into();
    let encoder = RecordEncoder::new(&message, &host, false);
    let judge_recycled = |bytes: &[u8], position: usize| {
        let read = |len: u64| Ok((bytes[..bytes.len().min(len as usize)].to_vec(), false));
        !is_flipped(read, position as u64, bytes.len()).unwrap()
    };
    let mut stale = vec![0; 4096];
    encoder.write(&mut stale, Placement::apart(1 << 20, 1 << 39), BodyCrc::of(b"other"));
    stale[100..1200].fill(8);
    let judge = |bytes: &[u8], position: usize| {
        let claimed = if record::has_magic(bytes) { (&mut &*bytes).get_u32() as usize } else { 0 };
        is_cut_short(&bytes[..claimed.clamp(SECTOR, bytes.len())], position, claimed)
    };
    for position in [0, 4, 300, 470, 500, 507] {
        let mut whole = vec![0; 4096];
        let offset = position as u64;
        encoder.write(&mut whole, Placement::apart(offset, 1 << 40), BodyCrc::of(message.body));
        for bit in 0..encoder.size * 8 {
            let mut flipped = whole.clone();
            flipped[bit / 8] ^= 1 << (bit % 8);
            assert!(
                !judge(&flipped, position) && !judge_recycled(&flipped, position),
                "bit {bit} at {position}"
            );
        }
        for sector in (0..position + encoder.size).step_by(SECTOR) {
            let mut torn = whole.clone();
            let lost = sector.saturating_sub(position)..sector + SECTOR - position;
            torn[lost.clone()].fill(0);
            assert!(judge(&torn, position), "sector {sector} at {position}");
            torn[lost.clone()].copy_from_slice(&stale[lost]);
            assert!(judge_recycled(&torn, position), "stale sector {sector} at {position}");
        }
        for written in 0..encoder.size - 1 {
            let mut torn = whole.clone();
            torn[written..].fill(0);
            assert!(judge(&torn, position), "{written} bytes at {position}");
        }
    }
}
