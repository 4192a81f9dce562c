//! A record's properties: pairs `name 01 value`, divided by `02`, with no escaping.

pub const NAME_END: u8 = 1;
pub const PAIR_END: u8 = 2;
/// The most bytes that a record's properties may take.
pub const MAX_LEN: usize = i16::MAX as usize;

pub const TAGS: &str = "TAGS";
pub const KEYS: &str = "KEYS";
/// The producer's own id for a message, which is indexed like a key.
pub const UNIQ_KEY: &str = "UNIQ_KEY";
/// The record CRC.
pub const CRC: &str = "__CRC32#";
/// Says that the next record belongs to the same batch.
pub const BATCH: &str = "__BATCH#";
/// Says how far the log was durable when the record was written.
pub const SYNC: &str = "__SYNC#";
/// Names the record in a broker's own queue from which a message was taken over.
pub const MOVED: &str = "__MOVED#";
/// The store's own bookkeeping. It is true of one record, and never goes with a message that is stored again.
pub const STORES_OWN: [&str; 4] = [CRC, BATCH, SYNC, MOVED];
/// In a retry or a dead letter, the topic in which a consumer failed on the message.
pub const RETRY_TOPIC: &str = "RETRY_TOPIC";
/// Likewise, the id of the record that it first failed on.
pub const ORIGIN_ID: &str = "ORIGIN_MESSAGE_ID";
/// A broker sets this in the retries of its pop consumers.
pub const FIRST_POP_TIME: &str = "1ST_POP_TIME";
/// Has a RocketMQ broker list the record in further, "light" queues.
pub const MULTI_DISPATCH: &str = "INNER_MULTI_DISPATCH";

/// The pairs in stored order. Those that lack a name or a value are skipped, as RocketMQ's readers skip them.
pub fn pairs(mut rest: &[u8]) -> impl Iterator<Item = (&[u8], &[u8])> {
    std::iter::from_fn(move || {
        while !rest.is_empty() {
            let end = memchr::memchr(PAIR_END, rest).unwrap_or(rest.len());
            let pair = &rest[..end];
            rest = rest.get(end + 1..).unwrap_or_default();
            if let Some(at) = pair.iter().position(|&byte| byte == NAME_END)
                && at > 0
                && at + 1 < pair.len()
            {
                return Some((&pair[..at], &pair[at + 1..]));
            }
        }
        None
    })
}

/// All pairs but the tag, the keys and the store's own bookkeeping.
pub fn of_user(properties: &[u8]) -> impl Iterator<Item = (&str, &str)> {
    pairs(properties)
        .filter_map(|(name, value)| str::from_utf8(name).ok().zip(str::from_utf8(value).ok()))
        .filter(|(name, _)| ![TAGS, KEYS].contains(name) && !STORES_OWN.contains(name))
}

/// The value of `name`. The last duplicate wins.
pub fn get<'a>(properties: &'a [u8], name: &str) -> Option<&'a str> {
    let (_, value) = pairs(properties).filter(|(found, _)| *found == name.as_bytes()).last()?;
    str::from_utf8(value).ok()
}

/// The keys in a value of [`KEYS`], which spaces divide.
pub fn split_keys(keys: &str) -> impl Iterator<Item = &str> {
    keys.split(' ').filter(|key| !key.is_empty())
}

/// The key by which a compacted topic tells whether a message is the latest.
pub fn first_key(properties: &[u8]) -> Option<&str> {
    split_keys(get(properties, KEYS)?).next()
}

/// The properties by which a record is looked up, found in one pass.
#[derive(Clone, Copy, Debug, Default)]
pub struct Lookup<'a> {
    pub tag: Option<&'a str>,
    keys: Option<&'a str>,
    unique: Option<&'a str>,
}

impl<'a> Lookup<'a> {
    pub fn of(properties: &'a [u8]) -> Self {
        let mut lookup = Self::default();
        for (name, value) in pairs(properties) {
            let field = if name == TAGS.as_bytes() {
                &mut lookup.tag
            } else if name == KEYS.as_bytes() {
                &mut lookup.keys
            } else if name == UNIQ_KEY.as_bytes() {
                &mut lookup.unique
            } else {
                continue;
            };
            *field = str::from_utf8(value).ok();
        }
        lookup
    }

    /// The record's keys, in the order in which RocketMQ indexes them, repeats included.
    pub fn indexed_keys(self) -> impl Iterator<Item = &'a str> {
        self.unique.into_iter().chain(split_keys(self.keys.unwrap_or_default()))
    }
}
