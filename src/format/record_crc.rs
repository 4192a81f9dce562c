//! The record CRC: a checksum of the whole record, stored as its last property.
//!
//! Its bytes are `__CRC32#`, `01`, ten digits and `02`. RocketMQ's own records may lack it. So the hard part is
//! telling such a record from one whose CRC was torn off or damaged.

use super::properties::{self, PAIR_END};

/// The length of the whole property.
pub const LEN: usize = 20;
const NAME: &[u8; 9] = b"__CRC32#\x01";
/// Stands just before the record CRC in each record of a batch but the last.
pub const BATCH_MARK: &[u8] = b"__BATCH#\x01+\x02";

/// Shows that we computed the record CRC ourselves; see [`may_be_inherited`]. It consists of empty pairs, which
/// readers skip. There are enough of them that it is recognised with one damaged.
pub const OWN_MARK: &[u8] = &[PAIR_END; 3];

/// RocketMQ's checksums are CRC-32 with the top bit cleared.
pub fn mask(crc: u32) -> u32 {
    crc & 0x7FFF_FFFF
}

/// The property for a record whose earlier bytes have this CRC. Digits go least significant first.
#[inline(always)]
pub fn encode(crc: u32) -> [u8; LEN] {
    let mut property = [PAIR_END; LEN];
    property[..NAME.len()].copy_from_slice(NAME);
    let (high, low) = (mask(crc) / 100_000_000, u64::from(mask(crc) % 100_000_000));
    // Each step divides all the numbers in the word at once, and puts each quotient above its remainder.
    let fours = (low % 10_000) | (low / 10_000) << 32;
    let hundreds = (fours * 10_486) >> 20 & 0x7F_0000_007F;
    let twos = (fours - hundreds * 100) | hundreds << 16;
    let tens = (twos * 103) >> 10 & 0x000F_000F_000F_000F;
    let digits = (twos - tens * 10) | tens << 8 | u64::from_ne_bytes([b'0'; 8]);
    property[NAME.len()..][..8].copy_from_slice(&digits.to_le_bytes());
    property[LEN - 3] = b'0' + (high % 10) as u8;
    property[LEN - 2] = b'0' + (high / 10) as u8;
    property
}

/// If the bytes would end in their own record CRC with exactly one bit flipped, that bit's number from the start.
pub fn flipped_bit(record: &[u8]) -> Option<usize> {
    const GENERATOR: u32 = 0xEDB8_8320;
    let (covered, stored) = record.split_last_chunk::<LEN>()?;
    let crc = crc32fast::hash(covered);
    let right = encode(crc);
    let mut wrong = (0..8 * LEN).filter(|bit| (stored[bit / 8] ^ right[bit / 8]) >> (bit % 8) & 1 == 1);
    if let (Some(bit), None) = (wrong.next(), wrong.next()) {
        return Some(8 * covered.len() + bit);
    }
    let digits = stored[NAME.len()..LEN - 1].iter().rev();
    let value = digits.fold(0_u32, |sum, digit| sum.wrapping_mul(10).wrapping_add(u32::from(digit & 15)));
    // This is what a flip of the last bit does to the CRC, then one of the bit before it, and so on.
    let effects =
        std::iter::successors(Some(GENERATOR), |effect| Some(effect >> 1 ^ (GENERATOR * (effect & 1))));
    if encode(value) != *stored {
        return None;
    }
    let mut bits = (0..8 * covered.len()).rev().zip(effects);
    bits.find(|&(_, effect)| mask(crc ^ effect) == value).map(|(bit, _)| bit)
}

/// Whether a record's properties end in a record CRC.
#[derive(Debug, PartialEq, Eq)]
pub enum Presence {
    /// The property is there. Its value may still be wrong.
    Whole,
    /// The property was there, but some of its bytes are now zeros, or one or two have changed.
    Broken,
    Absent,
}

/// Looks for a record CRC at the end of the properties, without testing its value.
#[inline]
pub fn presence(properties: &[u8]) -> Presence {
    let Some(property) = properties.last_chunk::<LEN>() else { return Presence::Absent };
    if property.starts_with(NAME) && property[LEN - 1] == PAIR_END {
        return Presence::Whole;
    }
    let fits = |at: usize, byte: u8| match at {
        0..9 => byte == NAME[at],
        9..19 => byte.is_ascii_digit(),
        _ => byte == PAIR_END,
    };
    let misfits =
        || property.iter().enumerate().filter(|&(at, &byte)| !fits(at, byte)).map(|(_, &byte)| byte);
    if misfits().count() <= 2 || misfits().all(|byte| byte == 0) {
        Presence::Broken
    } else {
        Presence::Absent
    }
}

/// Whether a broker adds this property when it stores a message again, to retry or delay it.
pub fn is_restore_property(name: &[u8]) -> bool {
    name == b"RETRY_TOPIC" || name == b"REAL_TOPIC"
}

/// Whether a record CRC that does not match may be an old one, which a broker copied along with the other
/// properties of a message that it stored again.
///
/// When we write such a message ourselves, its properties open with [`OWN_MARK`]. A broker drops that.
pub fn may_be_inherited(properties: &[u8]) -> bool {
    properties.first() != Some(&PAIR_END)
        && properties.get(1..OWN_MARK.len()) != Some(&OWN_MARK[1..])
        && !properties.contains(&0)
        && properties::pairs(properties).any(|(name, _)| is_restore_property(name))
}

/// Whether the properties have a [`BATCH_MARK`]. One that a broker may have copied along does not count.
pub fn continues_batch(properties: &[u8]) -> bool {
    properties.split_last_chunk::<LEN>().is_some_and(|(before, property)| {
        before.ends_with(BATCH_MARK) && property.starts_with(NAME) && !may_be_inherited(properties)
    })
}

#[test]
fn the_digits_are_those_of_the_number_in_reverse() {
    let mut rng = fastrand::Rng::with_seed(1);
    let each_group = (0..10_000).flat_map(|number| [number, number * 10_000]);
    for crc in each_group.chain([u32::MAX]).chain((0..10_000).map(|_| rng.u32(..))) {
        let digits: String = format!("{:010}", mask(crc)).chars().rev().collect();
        assert_eq!(encode(crc), format!("__CRC32#\x01{digits}\x02").as_bytes());
    }
}
