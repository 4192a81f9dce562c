//! Appending to a mapped file. The invariant that makes this safe is at the top of `mod.rs`.

use std::ops::Range;
use std::slice;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{Backing, LANES, MappedFile, map};
use crate::Result;
use crate::io::File;
use crate::mapped::folios::Folios;
use crate::mapped::mappings::Mappings;
use crate::mapped::unshare::Unsharer;
use crate::sync::lock;

/// The tail claims this much at a time, so that most appends skip the claims' lock.
const CLAIM_STEP: usize = 16 << 10;

/// A segment's file, ready to be appended to.
#[derive(Debug)]
pub struct Prepared {
    /// Opened for ordinary reads and writes.
    pub file: File,
    /// Opened for the write path, one for each lane.
    pub lanes: [File; LANES],
    /// The log offset of its first byte.
    pub start: u64,
    /// Where appends start. The bytes before it are settled.
    pub position: usize,
    /// The end of the reserved blocks.
    pub reserved: usize,
    pub is_recycled: bool,
    pub is_guarded: bool,
    pub folios: Option<Folios>,
    /// Whether a copy of the file may come to share the blocks that the mapping stores into.
    pub may_share: bool,
}

/// The sole right to append to a mapped file.
#[derive(Debug)]
pub struct Tail {
    file: Arc<MappedFile>,
    /// The written position.
    position: usize,
    claimed: usize,
    /// The file's own start and length, and whether its mapping takes stores. They are quicker to get at here.
    start: u64,
    len: usize,
    is_writable: bool,
    /// How many [`Gap`]s lie before the position.
    gaps: usize,
    unsharer: Option<Unsharer>,
}

impl Tail {
    /// Memory starts with a copy of the block that holds the position, since the next write covers all of it.
    pub fn open(prepared: Prepared, backing: Backing, block: usize, mappings: &Mappings) -> Result<Self> {
        let Prepared { file, lanes, start, position, reserved, is_recycled, is_guarded, folios, may_share } =
            prepared;
        let map = map(&lanes[0], backing, file.len()? as usize)?;
        let mut mapped = MappedFile::new(&file, Arc::new(map), backing, start, mappings)?;
        let position = position.min(mapped.len());
        if backing == Backing::Memory {
            let from = position - position % block;
            // SAFETY: the range lies within the new mapping, which is writable and which nobody else knows of.
            let copy =
                unsafe { slice::from_raw_parts_mut(mapped.map.as_mut_ptr().add(from), position - from) };
            file.no_readahead();
            file.read_at(from as u64, copy)?;
            if from > 0 {
                mapped.replace_by_file(&lanes[0], 0..from)?;
            }
        }
        mapped.is_recycled = is_recycled;
        *mapped.stale_end.get_mut() = if is_recycled { mapped.len() } else { 0 };
        mapped.is_guarded = is_guarded;
        mapped.folios = folios;
        mapped.set_reserved(reserved);
        *mapped.readable.get_mut() = position;
        *mapped.probes_end.get_mut() = position;
        lock(&mapped.claims).tail_end = position;
        let unsharer = may_share.then(|| Unsharer::new(lanes[0].clone(), mapped.len() as u64));
        *lock(&mapped.files) = Some(lanes);
        Ok(Self {
            start,
            len: mapped.len(),
            is_writable: backing != Backing::ReadOnly,
            file: Arc::new(mapped),
            position,
            claimed: position,
            gaps: 0,
            unsharer,
        })
    }

    pub fn file(&self) -> &Arc<MappedFile> {
        &self.file
    }

    /// The log offset of the next byte to write.
    pub fn offset(&self) -> u64 {
        self.start + self.position as u64
    }

    pub fn position(&self) -> usize {
        self.position
    }

    pub fn room(&self) -> usize {
        self.len - self.position
    }

    /// How many of the next bytes may be stale.
    pub fn stale_len(&self) -> usize {
        self.file.stale_end.load(Ordering::Acquire).saturating_sub(self.position)
    }

    /// Lets the allocator at the bytes that have been claimed and not used.
    pub fn give_up_claim(&mut self) {
        self.claimed = self.position;
        lock(&self.file.claims).tail_end = self.position;
    }

    /// Makes sure that storing the next `len` bytes takes no new block.
    #[inline]
    pub fn unshare(&mut self, len: usize) -> Result<()> {
        let range = self.position as u64..(self.position + len) as u64;
        self.unsharer.as_mut().map_or(Ok(()), |unsharer| unsharer.unshare(range))
    }

    /// Claims the next `len` bytes, which must fit and be reserved. False means that the warmer is filling them just now.
    #[inline]
    pub fn claim(&mut self, len: usize) -> bool {
        self.position + len <= self.claimed || self.claim_up_to(self.position + len)
    }

    #[cold]
    fn claim_up_to(&mut self, end: usize) -> bool {
        let mut claims = lock(&self.file.claims);
        let limit = claims.filling_from.unwrap_or(usize::MAX).min(self.file.len());
        if end > limit {
            return false;
        }
        self.claimed = end.next_multiple_of(CLAIM_STEP).min(limit);
        claims.tail_end = self.claimed;
        true
    }

    /// The next `len` bytes, which must be claimed.
    #[inline(always)]
    pub fn next_bytes(&mut self, len: usize) -> &mut [u8] {
        assert!(
            self.is_writable && len <= self.claimed - self.position,
            "append to bytes that are not claimed"
        );
        // SAFETY: claimed bytes lie within the writable mapping. They are above `readable`, so no shared
        // slice covers them, and `&mut self` on the only tail rules out another writer.
        unsafe { slice::from_raw_parts_mut(self.file.map.as_mut_ptr().add(self.position), len) }
    }

    /// Moves past `len` claimed bytes that have been filled or staged. Those that have been filled are then settled.
    #[inline]
    pub fn advance(&mut self, len: usize) {
        self.position = (self.position + len).min(self.claimed);
        if self.gaps == 0 && self.is_writable {
            self.file.readable.store(self.position, Ordering::Release);
        }
    }

    /// Moves past the next `len` bytes, which must be claimed, and leaves them to be filled later.
    pub fn leave_gap(&mut self, len: usize) -> Gap {
        let range = self.position..self.position + self.next_bytes(len).len();
        self.gaps += 1;
        self.position = range.end;
        Gap { file: Arc::clone(&self.file), range }
    }

    /// Settles the bytes of this tail's first gap, and returns their positions.
    pub fn close_gap(&mut self, gap: Gap) -> Range<usize> {
        let is_first = gap.range.start == self.file.readable.load(Ordering::Relaxed);
        assert!(is_first && Arc::ptr_eq(&gap.file, &self.file), "gaps are closed in order");
        self.gaps -= 1;
        self.file.readable.store(gap.range.end, Ordering::Release);
        gap.range
    }

    pub fn has_gaps(&self) -> bool {
        self.gaps > 0
    }
}

/// Bytes that the tail has passed, and that are not settled yet.
#[derive(Debug)]
pub struct Gap {
    file: Arc<MappedFile>,
    range: Range<usize>,
}

impl Gap {
    pub fn bytes(&mut self) -> &mut [u8] {
        // SAFETY: `next_bytes` has checked that these bytes lie within the writable mapping. The tail has passed them, and
        // does not raise `readable` over them until it is given the gap back. So no other slice covers them.
        unsafe {
            slice::from_raw_parts_mut(self.file.map.as_mut_ptr().add(self.range.start), self.range.len())
        }
    }
}
