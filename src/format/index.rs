//! A key-index file: a header, a table of slots, and chains of entries from newest to oldest.

use bytes::{Buf, BufMut};

use super::entry::string_hash;
use super::record::field;

pub const HEADER_LEN: u64 = 40;
pub const SLOT_LEN: u64 = 4;
pub const LINK_LEN: u64 = 20;

/// How many slots and entries an index file has: RocketMQ's `maxHashSlotNum` and `maxIndexNum`.
/// The file itself does not state them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Shape {
    pub slots: u32,
    /// Entry 0 is never used, so a file holds one key less than this.
    pub entries: u32,
}

impl Shape {
    pub const DEFAULT: Self = Self { slots: 5_000_000, entries: 20_000_000 };

    pub fn is_valid(self) -> bool {
        self.slots > 0 && self.entries > 1 && self.file_len() <= i32::MAX as u64
    }

    pub fn file_len(self) -> u64 {
        self.link_at(self.entries)
    }

    /// The position of a slot in the file.
    pub fn slot_at(self, slot: u32) -> u64 {
        HEADER_LEN + SLOT_LEN * u64::from(slot)
    }

    /// The position in the file of the entry with this number.
    pub fn link_at(self, number: u32) -> u64 {
        self.slot_at(self.slots) + LINK_LEN * u64::from(number)
    }
}

/// The start of an index file. The times and log offsets are those of its first and last entries.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Header {
    pub first_ms: i64,
    pub last_ms: i64,
    pub first_offset: u64,
    pub last_offset: u64,
    pub slots_used: u32,
    /// The number that the next entry gets, from 1.
    pub next: u32,
}

impl Header {
    pub fn encode(self) -> [u8; HEADER_LEN as usize] {
        let mut bytes = [0; HEADER_LEN as usize];
        let mut out = &mut bytes[..];
        out.put_slice(&self.first_ms.to_be_bytes());
        out.put_slice(&self.last_ms.to_be_bytes());
        out.put_slice(&self.first_offset.to_be_bytes());
        out.put_slice(&self.last_offset.to_be_bytes());
        out.put_slice(&self.slots_used.to_be_bytes());
        out.put_slice(&self.next.to_be_bytes());
        bytes
    }

    pub fn decode(reader: &mut &[u8]) -> Option<Self> {
        Some(Self {
            first_ms: reader.try_get_i64().ok()?,
            last_ms: reader.try_get_i64().ok()?,
            first_offset: reader.try_get_u64().ok()?,
            last_offset: reader.try_get_u64().ok()?,
            slots_used: reader.try_get_u32().ok()?,
            next: reader.try_get_u32().ok()?.max(1),
        })
    }
}

/// An index entry: one link of a slot's chain.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Link {
    pub hash: u32,
    pub offset: u64,
    /// The record's store time, in seconds since the header's `first_ms`.
    pub seconds: u32,
    /// The number of the entry before it in the chain, or 0.
    pub previous: u32,
}

impl Link {
    /// The position of `previous`, which is the last field.
    pub const PREVIOUS_AT: usize = 16;

    pub fn encode(self) -> [u8; LINK_LEN as usize] {
        let mut bytes = [0; LINK_LEN as usize];
        bytes[..4].copy_from_slice(&self.hash.to_be_bytes());
        bytes[4..12].copy_from_slice(&self.offset.to_be_bytes());
        bytes[12..16].copy_from_slice(&self.seconds.to_be_bytes());
        bytes[Self::PREVIOUS_AT..].copy_from_slice(&self.previous.to_be_bytes());
        bytes
    }

    pub fn decode_all(bytes: &[u8]) -> impl DoubleEndedIterator<Item = Self> {
        bytes.as_chunks::<{ LINK_LEN as usize }>().0.iter().map(|bytes| Self {
            hash: u32::from_be_bytes(field(bytes, 0)),
            offset: u64::from_be_bytes(field(bytes, 4)),
            seconds: u32::from_be_bytes(field(bytes, 12)),
            previous: u32::from_be_bytes(field(bytes, Self::PREVIOUS_AT)),
        })
    }
}

/// A key of a record, on its way into the index.
#[derive(Clone, Copy, Debug)]
#[repr(Rust, packed(4))]
pub struct Key {
    pub hash: u32,
    pub offset: u64,
    pub store_ms: i64,
}

/// The hash of `topic#key`.
pub fn key_hash(topic: &str, key: &str) -> u32 {
    KeyHasher::new(topic).hash(key)
}

/// Hashes the keys of one topic.
#[derive(Clone, Copy, Debug)]
pub struct KeyHasher(i32);

impl KeyHasher {
    pub fn new(topic: &str) -> Self {
        Self(string_hash(string_hash(0, topic), "#"))
    }

    #[inline(always)]
    pub fn hash(self, key: &str) -> u32 {
        string_hash(self.0, key).checked_abs().unwrap_or(0) as u32
    }
}
