//! The sizes of the folios that the warmer has made in one file, so that its next use can keep those that suit it.
//!
//! The kernel does not tell a folio's size. One that it has evicted and read again may be far larger, and each small sync
//! would write all of that. So this is believed only for a short while, and not after a cold read in huge pages.

use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering};
use std::time::{Duration, Instant};

/// One size is kept for each piece of this length. The warmer makes no larger folios: those save no more faults to speak
/// of, and are harder for the kernel to come by.
pub const PIECE: u64 = 256 << 10;
const BELIEVED_FOR: Duration = Duration::from_secs(60);

/// It only steers the warmer, so every access is `Relaxed`.
#[derive(Debug)]
pub struct Folios {
    /// Each size as a power of two, or 0 if it is unknown.
    powers: Box<[AtomicU8]>,
    since: Instant,
    is_spoilt: AtomicBool,
}

impl Folios {
    pub fn unknown(len: u64) -> Self {
        Self::new((0..len.div_ceil(PIECE)).map(|_| 0))
    }

    fn new(powers: impl Iterator<Item = u8>) -> Self {
        Self {
            powers: powers.map(AtomicU8::new).collect(),
            since: Instant::now(),
            is_spoilt: AtomicBool::new(false),
        }
    }

    /// A copy for the file's next use, if it can still be believed.
    pub fn handed_on(&self) -> Option<Self> {
        let is_believed = self.since.elapsed() < BELIEVED_FOR && !self.is_spoilt.load(Ordering::Relaxed);
        is_believed.then(|| Self::new(self.powers.iter().map(|power| power.load(Ordering::Relaxed))))
    }

    pub(super) fn spoil(&self) {
        self.is_spoilt.store(true, Ordering::Relaxed);
    }

    /// Notes that a piece has been filled anew. A part of one may still lie in an older folio.
    pub(super) fn set(&self, position: u64, size: u64) {
        if position.is_multiple_of(PIECE) {
            self.powers[(position / PIECE) as usize].store(size.ilog2() as u8, Ordering::Relaxed);
        }
    }

    /// Widens a range of positions, which is not empty, to the whole of each folio that is known to hold a part of it.
    pub(super) fn widen(&self, Range { start, end }: Range<usize>) -> Range<usize> {
        let size = |position: usize| 1 << self.powers[position / PIECE as usize].load(Ordering::Relaxed);
        start - start % size(start)..end.next_multiple_of(size(end - 1))
    }

    /// Whether the folios at a position have about this size.
    pub(super) fn suit(&self, position: u64, size: u64) -> bool {
        u32::from(self.powers[(position / PIECE) as usize].load(Ordering::Relaxed)).abs_diff(size.ilog2())
            <= 1
    }
}

#[test]
fn a_range_widens_to_the_folios_that_are_known() {
    let folios = Folios::unknown(3 * PIECE);
    folios.set(0, 16 << 10);
    folios.set(PIECE, 64 << 10);
    assert_eq!(folios.widen(20_000..300_000), 16 << 10..320 << 10);
    assert_eq!(folios.widen(0..256 << 10), 0..256 << 10);
    assert_eq!(folios.widen(300_000..600_000), 256 << 10..600_000);
}
