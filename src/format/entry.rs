//! A consume-queue entry, and the string hash behind tag codes and index keys.

use std::time::Duration;

use bytes::{Buf, BufMut};

use super::properties;
use super::record::View;

pub const ENTRY_LEN: u64 = 20;
/// The topic where a broker parks delayed messages. Its tag codes are delivery times.
pub const SCHEDULE_TOPIC: &str = "SCHEDULE_TOPIC_XXXX";
/// RocketMQ's default `messageDelayLevel`.
pub const DELAY_SECONDS: [u64; 18] =
    [1, 5, 10, 30, 60, 120, 180, 240, 300, 360, 420, 480, 540, 600, 1200, 1800, 3600, 7200];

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
        self == Self::FILLER || (self.is_present() && self.offset < log_start)
    }

    /// Whether the code is the tag's hash, as against a delivery time or an address in `consumequeue_ext/`.
    pub fn code_is_hash(self, topic: &str) -> bool {
        i32::try_from(self.code).is_ok() && topic != SCHEDULE_TOPIC
    }

    pub fn encode(self) -> [u8; ENTRY_LEN as usize] {
        let mut bytes = [0; ENTRY_LEN as usize];
        let mut out = &mut bytes[..];
        out.put_slice(&self.offset.to_be_bytes());
        out.put_slice(&self.size.to_be_bytes());
        out.put_slice(&self.code.to_be_bytes());
        bytes
    }

    pub fn decode_all(bytes: &[u8]) -> impl Iterator<Item = Self> {
        let mut reader = bytes;
        std::iter::from_fn(move || {
            Some(Self {
                offset: reader.try_get_u64().ok()?,
                size: reader.try_get_u32().ok()?,
                code: reader.try_get_i64().ok()?,
            })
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

pub fn tag_code(tag: &str) -> i64 {
    string_hash(0, tag).into()
}

/// Java's `String.hashCode`, continued from `hash`.
pub fn string_hash(hash: i32, text: &str) -> i32 {
    let step = |hash: i32, unit: u16| hash.wrapping_mul(31).wrapping_add(unit.into());
    if !text.is_ascii() {
        return text.encode_utf16().fold(hash, step);
    }
    // Four bytes are hashed at a time, so that each multiplication need not wait for the one before.
    let (chunks, rest) = text.as_bytes().as_chunks::<4>();
    let step_by_four = |hash: i32, chunk: &[u8; 4]| {
        let chunk_hash = chunk.map(u16::from).into_iter().fold(0, step);
        hash.wrapping_mul(31_i32.pow(4)).wrapping_add(chunk_hash)
    };
    let hash = chunks.iter().fold(hash, step_by_four);
    rest.iter().map(|&byte| u16::from(byte)).fold(hash, step)
}
