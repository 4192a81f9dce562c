//! Names that become paths: topics, and files named by their start offset.

use crate::{Error, Result};

pub const MAX_TOPIC: usize = 127;
/// The longest name of a topic that starts with `%RETRY%`, and so of any topic.
pub const MAX_RETRY_TOPIC: usize = 255;
pub const MAX_GROUP: usize = 255;
/// Starts the name of a segment that a replica is receiving, and does not use yet.
pub const INCOMING_PREFIX: &str = "incoming-";
/// Opens the name of a replica's segment that has been set aside, because its log is damaged.
pub const DAMAGED_PREFIX: &str = "damaged-";
pub const MAX_QUEUE_ID: u32 = i32::MAX as u32;

/// Checks a name that will be a directory's. `what` is "topic" or "group".
pub fn check_name(what: &str, name: &str, max_len: usize) -> Result<()> {
    if name.is_empty() || name.len() > max_len {
        return Err(Error::invalid(format!("a {what} must have 1 to {max_len} bytes, not {}", name.len())));
    }
    if !name.bytes().all(|byte| byte.is_ascii_alphanumeric() || matches!(byte, b'%' | b'|' | b'_' | b'-')) {
        return Err(Error::invalid(format!(
            "the {what} {name:?} has a character outside A-Z a-z 0-9 % | _ -"
        )));
    }
    Ok(())
}

/// Checks the address of a queue that is read.
pub fn check_stored_queue(topic: &str, queue: u32) -> Result<()> {
    check_queue_id(queue)?;
    check_stored_topic(topic)
}

/// A broker's own topics have other characters than ours, so any name can be read that is safe as a directory's.
pub fn check_stored_topic(topic: &str) -> Result<()> {
    let is_unsafe = |character: char| character == '/' || character.is_control();
    if (1..=MAX_RETRY_TOPIC).contains(&topic.len())
        && !topic.contains(is_unsafe)
        && !matches!(topic, "." | "..")
    {
        return Ok(());
    }
    check_name("topic", topic, MAX_RETRY_TOPIC)
}

#[inline]
pub fn check_queue_id(queue: u32) -> Result<()> {
    if queue > MAX_QUEUE_ID {
        return Err(Error::invalid(format!("queue {queue} is above the highest queue id, {MAX_QUEUE_ID}")));
    }
    Ok(())
}

/// Checks the names under which a position is saved.
pub fn check_position(group: &str, topic: &str, queue: u32) -> Result<()> {
    check_name("group", group, MAX_GROUP)?;
    check_stored_queue(topic, queue)
}

/// Whether two names are the same. For a short one, a call to the C library would take longer than the comparison.
#[inline(always)]
pub fn is_same(a: &[u8], b: &[u8]) -> bool {
    match a.len() {
        len if len != b.len() => false,
        4..=8 => a.first_chunk::<4>() == b.first_chunk() && a.last_chunk::<4>() == b.last_chunk(),
        9..=16 => a.first_chunk::<8>() == b.first_chunk() && a.last_chunk::<8>() == b.last_chunk(),
        _ => a == b,
    }
}

/// The name of the file that starts at this offset.
pub fn offset_name(offset: u64) -> String {
    format!("{offset:020}")
}

/// The offset in a file's name. It must be below 2⁶², so that adding a file size to it cannot overflow.
pub fn parse_offset_name(name: &str) -> Option<u64> {
    parse_digits(name, 20).filter(|&offset| offset < 1 << 62)
}

/// The number in a name that consists of exactly `len` digits.
pub fn parse_digits(name: &str, len: usize) -> Option<u64> {
    if name.len() != len || !name.bytes().all(|byte| byte.is_ascii_digit()) {
        return None;
    }
    name.parse().ok()
}

#[test]
fn names_that_differ_in_any_place_are_not_the_same() {
    for len in 0..20 {
        let name = vec![b'a'; len];
        assert!(is_same(&name, &name.clone()) && !is_same(&name, &vec![b'a'; len + 1]));
        for at in 0..len {
            let mut other = name.clone();
            other[at] = b'b';
            assert!(!is_same(&name, &other), "{at} of {len}");
        }
    }
}
