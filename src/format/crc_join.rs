//! Joining the CRC of some bytes to that of the bytes before them, so that a body is read only once.
//!
//! A CRC is a polynomial modulo the generator, and `len` more bytes multiply it by x to the power of `8 * len`.
//! `crc32fast` can do this too, but bit by bit, which takes as long as reading 8 KiB again.

use std::sync::LazyLock;

use crc32fast::Hasher;

/// A CRC has the lowest power of x in its highest bit.
const ONE: u32 = 1 << 31;
const DIGIT_BITS: usize = 11;
const DIGITS: usize = 1 << DIGIT_BITS;

/// For each digit of a length, and each value of that, the factor for so many bytes.
static FACTORS: LazyLock<[[u32; DIGITS]; 3]> = LazyLock::new(|| {
    let mut factors = [[ONE; DIGITS]; 3];
    let mut unit = ONE >> 8;
    for row in &mut factors {
        for value in 1..DIGITS {
            row[value] = multiply(row[value - 1], unit);
        }
        unit = multiply(row[DIGITS - 1], unit);
    }
    factors
});

/// What joining needs to know of the later bytes' length.
#[derive(Clone, Copy, Debug)]
pub struct Factor(u32);

impl Factor {
    #[inline(always)]
    pub fn of_len(len: u32) -> Self {
        FACTORS[0].get(len as usize).map_or_else(|| Self::of_long_len(len), |&factor| Self(factor))
    }

    #[inline(never)]
    fn of_long_len(len: u32) -> Self {
        let [low, middle, high] = [0, 1, 2].map(|place| (len as usize >> (place * DIGIT_BITS)) % DIGITS);
        Self(multiply(multiply(FACTORS[0][low], FACTORS[1][middle]), FACTORS[2][high]))
    }

    /// The CRC of the earlier bytes and the later ones together.
    #[inline]
    pub fn join(self, earlier: u32, later: u32) -> u32 {
        multiply(earlier, self.0) ^ later
    }
}

#[inline]
#[allow(unsafe_code)]
fn multiply(a: u32, b: u32) -> u32 {
    #[cfg(target_arch = "x86_64")]
    if std::arch::is_x86_feature_detected!("pclmulqdq") {
        // SAFETY: the processor has that instruction.
        return unsafe { multiply_carryless(a, b) };
    }
    multiply_portably(a, b)
}

#[cfg(target_arch = "x86_64")]
#[target_feature(enable = "pclmulqdq")]
fn multiply_carryless(a: u32, b: u32) -> u32 {
    use std::arch::x86_64::{_mm_clmulepi64_si128, _mm_cvtsi64_si128, _mm_cvtsi128_si64};
    // The generator, and x to the power of 64 divided by it, for Barrett's reduction.
    const GENERATOR: u64 = 0x1_DB71_0641;
    const QUOTIENT: u64 = 0x1_F701_1641;
    let times = |a: u32, b: u64| {
        _mm_cvtsi128_si64(_mm_clmulepi64_si128::<0>(_mm_cvtsi64_si128(a.into()), _mm_cvtsi64_si128(b as i64)))
            as u64
    };
    let product = times(a, b.into()) << 1;
    let multiple = times(times(product as u32, QUOTIENT) as u32, GENERATOR);
    ((product ^ multiple) >> 32) as u32
}

fn multiply_portably(a: u32, b: u32) -> u32 {
    // With three empty bits after each that counts, an integer multiplication carries into no other bit that counts.
    const EVERY_FOURTH: u64 = 0x1111_1111_1111_1111;
    let part = |number: u32, shift: usize| u64::from(number) & EVERY_FOURTH << shift;
    let mut product = 0;
    for shift in 0..4 {
        let terms = (0..4).map(|at| part(a, at) * part(b, (4 + shift - at) % 4));
        product |= terms.fold(0, |sum, term| sum ^ term) & EVERY_FOURTH << shift;
    }
    product <<= 1;
    // Passing four zeros through the CRC reduces the powers from 32 on.
    let mut reduced = Hasher::new_with_initial(!(product as u32));
    reduced.update(&[0; 4]);
    !reduced.finalize() ^ (product >> 32) as u32
}

#[test]
fn joining_gives_what_the_crate_gives() {
    let mut rng = fastrand::Rng::with_seed(1);
    for bits in (0..=32).cycle().take(1000) {
        let len = (rng.u64(..) % (1 << bits)).max(1) as u32;
        let (earlier, later) = (if bits == 7 { u32::MAX } else { rng.u32(..) }, rng.u32(..));
        let mut expected = Hasher::new_with_initial(earlier);
        expected.combine(&Hasher::new_with_initial_len(later, len.into()));
        assert_eq!(Factor::of_len(len).join(earlier, later), expected.finalize(), "{len}");
        assert_eq!(multiply(earlier, later), multiply_portably(earlier, later));
    }
}
