//! A consume-queue entry, and the string hash behind tag codes and index keys.

use std::time::Duration;

use super::properties;
use super::record::{View, field};

pub const ENTRY_LEN: u64 = 20;
/// The topic where a broker parks delayed messages. Its tag codes are delivery times.
pub const SCHEDULE_TOPIC: &str = "SCHEDULE_TOPIC_XXXX";
/// RocketMQ's default `messageDelayLevel`.
pub const DELAY_SECONDS: [u64; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];

/// The upper half of a code, in place of the hash's sign. Four aligned bytes lie in one sector, so no crash tears them.
const GONE: i64 = i32::from_be_bytes(*b"GONE") as i64;
const VOID: i64 = i32::from_be_bytes(*b"VOID") as i64;

/// Says where one message of a queue lies in the log.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[repr(Rust, packed(4))]
pub struct Entry {
    pub offset: u64,
    pub size: u32,
    /// The tag code, which is usually the tag's hash. See [`Entry::code_is_hash`].
    pub code: i64,
}

impl Entry {
    /// Stands for the entries before a queue's first, in its first file.
    pub const FILLER: Self = Self { offset: 0, size: i32::MAX as u32, code: 0 };

    /// Stands for an expired message whose segment is still in the log. It reaches past the first segment's end, so a broker
    /// finds no record for it, and skips no entry of a later segment. With [`FILLER`](Self::FILLER) as a queue's last
    /// entry, a broker would take the first 2 GiB of the log for dispatched.
    pub fn void(segment_size: u64) -> Self {
        Self { offset: segment_size - 1, size: 2, code: VOID << 32 }
    }

    /// The same entry, once its message has been superseded or erased.
    pub fn gone(self) -> Self {
        Self { code: GONE << 32 | self.code & 0xFFFF_FFFF, ..self }
    }

    /// Whether readers step over it.
    #[inline]
    pub fn is_gone(self) -> bool {
        self.code >> 32 == GONE
    }

    pub fn is_void(self) -> bool {
        self.code == VOID << 32
    }

    /// The entry for a record that has this tag.
    pub fn of(view: View<'_>, tag: Option<&str>) -> Self {
        let is_scheduled = view.topic_bytes() == SCHEDULE_TOPIC.as_bytes();
        let delay = if is_scheduled { delay(view) } else { None };
        let code = match delay {
            Some(delay) => view.store_ms().saturating_add(delay.as_millis() as i64),
            None => tag.map_or(0, tag_code),
        };
        Self { offset: view.offset(), size: view.bytes().len() as u32, code }
    }

    /// Whether this entry has been written. A queue ends at the first one that has not.
    pub fn is_present(self) -> bool {
        self.offset as i64 >= 0 && self.size as i32 > 0
    }

    /// Whether it stands for a record that lies before `log_start`, or for none.
    pub fn has_expired(self, log_start: u64) -> bool {
        self == Self::FILLER || self.is_void() || (self.is_present() && self.offset < log_start)
    }

    /// Whether the code is the tag's hash, as against a delivery time or an address in `consumequeue_ext/`.
    pub fn code_is_hash(self, topic: &str) -> bool {
        i32::try_from(self.code).is_ok() && topic != SCHEDULE_TOPIC
    }

    pub fn encode(self) -> [u8; ENTRY_LEN as usize] {
        let mut bytes = [0; ENTRY_LEN as usize];
        bytes[..8].copy_from_slice(&self.offset.to_be_bytes());
        bytes[8..12].copy_from_slice(&self.size.to_be_bytes());
        bytes[12..].copy_from_slice(&self.code.to_be_bytes());
        bytes
    }

    pub fn decode_all(bytes: &[u8]) -> impl DoubleEndedIterator<Item = Self> {
        bytes.as_chunks::<{ ENTRY_LEN as usize }>().0.iter().map(|bytes| Self {
            offset: u64::from_be_bytes(field(bytes, 0)),
            size: u32::from_be_bytes(field(bytes, 8)),
            code: i64::from_be_bytes(field(bytes, 12)),
        })
    }
}

/// RocketMQ's default delay for the level in a record's `DELAY` property. Levels count from 1. A broker may have had other
/// levels, so a take-over does not trust a time that comes from here.
fn delay(view: View<'_>) -> Option<Duration> {
    let level: usize = properties::get(view.properties(), "DELAY")?.parse().ok()?;
    let index = level.checked_sub(1)?.min(DELAY_SECONDS.len() - 1);
    Some(Duration::from_secs(DELAY_SECONDS[index]))
}

#[inline]
pub fn tag_code(tag: &str) -> i64 {
    string_hash(0, tag).into()
}

/// Java's `String.hashCode`, continued from `hash`.
#[inline(always)]
pub fn string_hash(hash: i32, text: &str) -> i32 {
    ascii_hash(hash, text.as_bytes()).unwrap_or_else(|| utf16_hash(hash, text))
}

#[inline(always)]
fn ascii_hash(mut hash: i32, bytes: &[u8]) -> Option<i32> {
    const ASCII: u64 = u64::from_ne_bytes([0x7F; 8]);
    // All the pairs of bytes in a word are hashed at once, and then the pairs of those.
    let quads = |word: u64| {
        let pairs = (word & 0x00FF_00FF_00FF_00FF) * 31 + (word >> 8 & 0x00FF_00FF_00FF_00FF);
        (pairs & 0x0000_FFFF_0000_FFFF) * 31 * 31 + (pairs >> 16 & 0x0000_FFFF_0000_FFFF)
    };
    let append = |hash: i32, quad: u64| hash.wrapping_mul(31_i32.pow(4)).wrapping_add(quad as i32);
    let mut rest = bytes;
    while let Some((word, after)) = rest.split_first_chunk() {
        let quads = quads(Some(u64::from_le_bytes(*word)).filter(|word| word & !ASCII == 0)?);
        hash = append(append(hash, quads), quads >> 32);
        rest = after;
    }
    if let Some((word, after)) = rest.split_first_chunk() {
        let word = Some(u32::from_le_bytes(*word).into()).filter(|word| word & !ASCII == 0)?;
        hash = append(hash, quads(word));
        rest = after;
    }
    rest.iter().try_fold(hash, |hash, &byte| byte.is_ascii().then(|| hash_step(hash, byte.into())))
}

#[cold]
fn utf16_hash(hash: i32, text: &str) -> i32 {
    text.encode_utf16().fold(hash, hash_step)
}

fn hash_step(hash: i32, unit: u16) -> i32 {
    hash.wrapping_mul(31).wrapping_add(unit.into())
}
