//! The sync stamp: how far the log was durable when a record was written. Recovery tells damage from a torn tail by it.
//!
//! It is the property `__SYNC#` of the last record of an append, just before the record CRC. Its value is the distance
//! from the durable offset to the record, in five digits of six bits each, the least significant first.

use super::properties::PAIR_END;
use super::record::View;
use super::record_crc;

/// The length of the whole property.
pub const LEN: usize = 14;
const NAME: &[u8; 8] = b"__SYNC#\x01";
/// Stands for this distance and any longer one, so it shows nothing.
const TOO_FAR: u64 = (1 << 30) - 1;

/// The property for a record at `offset`, in a log that is durable up to `durable`.
#[inline]
pub fn encode(offset: u64, durable: u64) -> [u8; LEN] {
    let distance = (offset - durable).min(TOO_FAR);
    let mut property = [PAIR_END; LEN];
    property[..NAME.len()].copy_from_slice(NAME);
    for (place, digit) in (0..5).zip(&mut property[NAME.len()..]) {
        *digit = b'0' + (distance >> (6 * place) & 63) as u8;
    }
    property
}

/// The offset up to which the log was durable when this record was written, if the record shows that.
pub fn durable_before(view: View<'_>) -> Option<u64> {
    // A broker that stores a message again copies the stamp along with a record CRC that no longer matches.
    view.check_record_crc().ok()?;
    let (before_crc, _) = view.properties().split_last_chunk::<{ record_crc::LEN }>()?;
    let digits = before_crc.last_chunk::<LEN>()?.strip_prefix(NAME)?.strip_suffix(&[PAIR_END])?;
    let distance =
        digits.iter().rev().fold(0, |sum, digit| sum << 6 | u64::from(digit.wrapping_sub(b'0') & 63));
    view.offset().checked_sub(distance).filter(|_| distance < TOO_FAR)
}
