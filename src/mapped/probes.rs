//! Finding out that a block cannot be read, before a load from its mapping raises SIGBUS.

use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};

use memmap2::{Advice, MmapRaw};

use crate::io::page_size;

/// This much is probed at a time. One page fault would map as much.
const CHUNK: usize = 64 << 10;

/// Has a bit for each chunk of a mapping, which is set once the chunk has been read. The bits guard no other data, so
/// `Relaxed` is enough.
#[derive(Debug)]
pub struct Probes {
    known: Box<[AtomicU64]>,
    /// Whether only the pages that are asked for may be touched. No chunk is then ever known.
    is_exact: bool,
}

impl Probes {
    pub fn new(len: usize) -> Self {
        Self { known: (0..len.div_ceil(64 * CHUNK)).map(|_| AtomicU64::new(0)).collect(), is_exact: false }
    }

    /// For a file whose holes would take space again if they were read.
    pub fn exact(len: usize) -> Self {
        Self { is_exact: true, ..Self::new(len) }
    }

    /// Whether a range within the mapping can be read.
    pub fn can_read(&self, map: &MmapRaw, range: Range<usize>) -> bool {
        range.is_empty() || chunks(&range).all(|chunk| self.is_known(chunk)) || self.probe(map, range)
    }

    /// How many bytes from a position within the mapping on have been read, as far as its own chunk shows.
    #[inline]
    pub fn known_from(&self, position: usize) -> usize {
        if self.is_known(position / CHUNK) { CHUNK - position % CHUNK } else { 0 }
    }

    #[inline]
    fn is_known(&self, chunk: usize) -> bool {
        self.known[chunk / 64].load(Ordering::Relaxed) >> (chunk % 64) & 1 == 1
    }

    #[cold]
    fn probe(&self, map: &MmapRaw, range: Range<usize>) -> bool {
        let chunks = chunks(&range);
        if self.is_exact || !fault_in(map, chunks.start * CHUNK..map.len().min(chunks.end * CHUNK)) {
            return fault_in(map, range.start - range.start % page_size()..range.end);
        }
        for chunk in chunks {
            self.known[chunk / 64].fetch_or(1 << (chunk % 64), Ordering::Relaxed);
        }
        true
    }
}

fn chunks(range: &Range<usize>) -> Range<usize> {
    range.start / CHUNK..range.end.div_ceil(CHUNK)
}

/// The kernel gives `EFAULT` where a load would raise SIGBUS. Before Linux 5.14 it cannot tell.
fn fault_in(map: &MmapRaw, range: Range<usize>) -> bool {
    let outcome = map.advise_range(Advice::PopulateRead, range.start, range.len());
    !outcome.is_err_and(|cause| cause.raw_os_error() == Some(libc::EFAULT))
}
