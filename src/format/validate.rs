//! The rules for a message that is appended. Nothing here allocates unless it fails.

use super::names::{self, MAX_RETRY_TOPIC, MAX_TOPIC};
use super::properties::{BATCH, CRC, KEYS, MULTI_DISPATCH, NAME_END, PAIR_END, SYNC, TAGS};
use super::{record, state};
use crate::error::excerpt;
use crate::{Error, Message, Result};

const MAX_PRODUCER: usize = 255;

impl Message<'_> {
    /// Checks the rules that hold in every store. An append does this too, and checks sizes.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), naming the rule that is broken.
    pub fn validate(&self) -> Result<()> {
        if !self.is_state {
            check_topic(self.topic)?;
        }
        check_content(self, &self.keys, &self.properties, u64::MAX)
    }
}

/// Checks that users may append to a topic.
pub fn check_topic(topic: &str) -> Result<()> {
    if topic == state::TOPIC {
        return Err(Error::invalid(format!("the topic {topic} is reserved for the store's own records")));
    }
    let max_len = if topic.starts_with("%RETRY%") { MAX_RETRY_TOPIC } else { MAX_TOPIC };
    names::check_name("topic", topic, max_len)
}

/// Checks all of a message but its topic, and that its body has at most `max_body` bytes. The keys and the
/// properties are its own.
#[inline(always)]
pub fn check_content(
    message: &Message<'_>,
    keys: &[&str],
    properties: &[(&str, &str)],
    max_body: u64,
) -> Result<()> {
    if message.is_state {
        return Ok(());
    }
    if let Some((producer, _)) = message.number
        && !(1..=MAX_PRODUCER).contains(&producer.len())
    {
        let len = producer.len();
        return Err(Error::invalid(format!(
            "a producer's name must have 1 to {MAX_PRODUCER} bytes, not {len}"
        )));
    }
    if message.expected_offset.is_some()
        && (message.deliver_at_ms.is_some() || !message.transaction.is_queued())
    {
        return Err(Error::invalid("a timed, prepared or rolled-back message cannot expect a queue offset"));
    }
    names::check_queue_id(message.queue)?;
    if message.body.len() as u64 > max_body {
        let len = message.body.len();
        return Err(Error::invalid(format!(
            "the body has {len} bytes; the maximum message size is {max_body}"
        )));
    }
    if message.sys_flag & record::INNER_BATCH != 0 {
        return Err(Error::invalid("inner batches (sys_flag 0x80) are not supported"));
    }
    check_separators("the tag", message.tag)?;
    for key in keys {
        if key.is_empty() || has_byte_up_to(b' ', key) {
            check_key(key)?;
        }
    }
    for &(name, value) in properties {
        check_property(name, value)?;
    }
    Ok(())
}

#[cold]
fn check_key(key: &str) -> Result<()> {
    check_separators("a key", key)?;
    if key.is_empty() || key.contains(' ') {
        let key = excerpt(key);
        return Err(Error::invalid(format!("the key {key:?} is empty or holds a space, which divides keys")));
    }
    Ok(())
}

fn check_property(name: &str, value: &str) -> Result<()> {
    check_separators("a property's name", name)?;
    check_separators("a property's value", value)?;
    if name.is_empty() || value.is_empty() {
        return Err(Error::invalid(format!("the property {:?} has an empty name or value", excerpt(name))));
    }
    if [TAGS, KEYS, CRC, BATCH, SYNC, MULTI_DISPATCH].contains(&name) {
        return Err(Error::invalid(format!("the property name {name} is reserved")));
    }
    Ok(())
}

/// Fails if `text` holds one of the bytes that divide properties.
#[inline(always)]
fn check_separators(what: &str, text: &str) -> Result<()> {
    if has_byte_up_to(PAIR_END, text) && memchr::memchr2(NAME_END, PAIR_END, text.as_bytes()).is_some() {
        return Err(Error::invalid(format!("{what} holds a separator byte (0x01 or 0x02)")));
    }
    Ok(())
}

/// Whether any byte is at most `limit`, which must be below 127. It looks at four at a time.
#[inline(always)]
fn has_byte_up_to(limit: u8, text: &str) -> bool {
    const ONES: u32 = u32::from_ne_bytes([1; 4]);
    let bytes = text.as_bytes();
    let (Some(first), Some(last)) = (bytes.first_chunk(), bytes.last_chunk()) else {
        return bytes.iter().any(|&byte| byte <= limit);
    };
    // The subtraction sets a byte's top bit if it has to borrow.
    let borrows = |word: &[u8; 4]| {
        let word = u32::from_ne_bytes(*word);
        word.wrapping_sub(ONES * u32::from(limit + 1)) & !word & ONES << 7 != 0
    };
    borrows(first) | borrows(last) || bytes.len() > 8 && bytes[4..].as_chunks().0.iter().any(borrows)
}

#[test]
fn each_low_byte_is_found_in_each_place() {
    for (place, character) in (0..20).flat_map(|place| ('\0'..'\u{200}').map(move |it| (place, it))) {
        let text = format!(
            "{}{character}{}",
            "é~!".repeat(7).chars().take(place).collect::<String>(),
            "x".repeat(place % 9)
        );
        assert_eq!(has_byte_up_to(b' ', &text), character <= ' ', "{text:?}");
        assert_eq!(check_separators("it", &text).is_err(), matches!(character, '\u{1}' | '\u{2}'));
    }
}
