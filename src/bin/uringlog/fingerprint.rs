//! A message's fingerprint, which stays the same when it is copied to another store. Its offset and id do not.

use std::collections::BTreeMap;

use serde::Serialize;
use uringlog::Record;

/// Dumps hold these, so the way that they are computed must not change.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize)]
pub struct Fingerprint {
    pub born_ms: i64,
    pub crc32: u32,
}

impl Fingerprint {
    pub fn of(record: &Record) -> Self {
        // Another store may pack the body as its topic says, but never with zlib.
        let is_zlib = matches!(record.stored_sys_flag() & 0x700, 0 | 0x300);
        let content = Content {
            topic: record.topic(),
            queue: record.queue(),
            tag: record.tag().unwrap_or_default(),
            keys: record.keys().collect(),
            properties: record.properties().collect(),
            body: if is_zlib { record.stored_body() } else { record.body() },
        };
        Self { born_ms: record.born_ms(), crc32: content.crc32() }
    }
}

/// The parts of a message that its checksum covers.
pub struct Content<'a> {
    pub topic: &'a str,
    pub queue: u32,
    pub tag: &'a str,
    pub keys: Vec<&'a str>,
    pub properties: BTreeMap<&'a str, &'a str>,
    pub body: &'a [u8],
}

impl Content<'_> {
    pub fn crc32(&self) -> u32 {
        let mut hasher = crc32fast::Hasher::new();
        hasher.update(&self.queue.to_be_bytes());
        let keys = self.keys.join(" ");
        let properties = self.properties.iter().flat_map(|(&name, &value)| [name, value]);
        for text in [self.topic, self.tag, &keys].into_iter().chain(properties) {
            hasher.update(text.as_bytes());
            // A separator: none of these texts can hold the byte 1.
            hasher.update(&[1]);
        }
        hasher.update(self.body);
        hasher.finalize()
    }
}
