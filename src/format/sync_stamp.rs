//! The sync stamp: the property `__SYNC#`, which stands before a record's batch mark and its CRC.
//!
//! Its value has two parts, in digits of six bits each. Five digits, the least significant first, give the distance from
//! the durable offset to the record. Recovery tells damage from a torn tail by that. Eight more are the [`Salt`].

use std::hash::{BuildHasher, RandomState};

use super::properties::PAIR_END;
use super::record::View;
use super::record_crc;

/// The length of the whole property.
pub const LEN: usize = 22;
/// A record's stamp lies within this many bytes of its end.
pub const REACH: usize = LEN + record_crc::BATCH_MARK.len() + record_crc::LEN;
const NAME: &[u8; 8] = b"__SYNC#\x01";
const SALT_AT: usize = NAME.len() + 5;
/// Stands for this distance and any longer one, so it shows nothing.
const TOO_FAR: u64 = (1 << 30) - 1;

/// A random value that each record repeats from the one before it in its segment. Nobody could know it while the file
/// was an earlier segment, so no body from that time can hold a record that has it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Salt([u8; 8]);

impl Salt {
    /// For a record that takes no part in that chain.
    pub const ZEROS: Self = Self([b'0'; 8]);

    pub fn random() -> Self {
        // The keys of this hash come from the kernel's generator, and differ for each call.
        Self(RandomState::new().hash_one(()).to_le_bytes().map(|byte| b'0' + byte % 64))
    }

    /// The salt of the record that these bytes end with.
    pub fn of(bytes: &[u8]) -> Option<Self> {
        stamp_of(bytes)?[SALT_AT..].first_chunk().copied().map(Self)
    }
}

/// The property for a record at `offset`, in a log that is durable up to `durable`.
#[inline]
pub fn encode(offset: u64, durable: u64, salt: Salt) -> [u8; LEN] {
    let distance = (offset - durable).min(TOO_FAR);
    let mut property = [PAIR_END; LEN];
    property[..NAME.len()].copy_from_slice(NAME);
    // The digits move apart in pairs, and then one by one, so that each comes to have a byte.
    let pairs = distance & 0xFFF | (distance & 0xFF_F000) << 4 | (distance >> 24) << 32;
    let spread = pairs + 3 * (pairs & 0x0FC0_0FC0);
    property[NAME.len()..][..8].copy_from_slice(&(spread + u64::from_ne_bytes([b'0'; 8])).to_le_bytes());
    property[SALT_AT..LEN - 1].copy_from_slice(&salt.0);
    property
}

/// The offset up to which the log was durable when this record was written, if the record shows that.
pub fn durable_before(view: View<'_>) -> Option<u64> {
    // A broker that stores a message again copies the stamp along with a record CRC that no longer matches.
    view.check_record_crc().ok()?;
    let digits = &stamp_of(view.properties())?[NAME.len()..SALT_AT];
    let distance =
        digits.iter().rev().fold(0, |sum, digit| sum << 6 | u64::from(digit.wrapping_sub(b'0') & 63));
    view.offset().checked_sub(distance).filter(|_| distance < TOO_FAR)
}

fn stamp_of(bytes: &[u8]) -> Option<&[u8; LEN]> {
    let (before_crc, _) = bytes.split_last_chunk::<{ record_crc::LEN }>()?;
    let stamp = before_crc.strip_suffix(record_crc::BATCH_MARK).unwrap_or(before_crc).last_chunk::<LEN>()?;
    (stamp.starts_with(NAME) && stamp[LEN - 1] == PAIR_END).then_some(stamp)
}
