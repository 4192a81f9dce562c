//! Which topic a copy of a message has come from.
//!
//! A client can send any property, and a consumer that forwards a message sends the old ones along. So these count
//! only in the topics that hold copies.

use super::broker_topics::{ABANDONED, DEAD_LETTER_PREFIX, RETRY_PREFIX, is_system};
use super::properties::{self, FIRST_POP_TIME, RETRY_TOPIC};
use super::record::View;

/// In a broker's own topics and among the abandoned transactions, the topic that the message was meant for.
pub const REAL_TOPIC: &str = "REAL_TOPIC";

/// Whether a topic holds the messages that consumers have failed on.
pub fn holds_failures(topic: &str) -> bool {
    topic.starts_with(RETRY_PREFIX) || topic.starts_with(DEAD_LETTER_PREFIX)
}

/// The record's own topic, and then those that its message has been in before.
pub fn topics_of(record: View<'_>) -> impl Iterator<Item = &str> {
    let earlier = move |topic: &&str| match *topic {
        topic if holds_failures(topic) => properties::get(record.properties(), RETRY_TOPIC),
        topic if topic == ABANDONED || is_system(topic) => properties::get(record.properties(), REAL_TOPIC),
        _ => None,
    };
    // The two properties could name each other's kind of topic for ever.
    let named = std::iter::successors(Some(record.topic()), earlier).take(3);
    named.flat_map(move |topic| std::iter::once(topic).chain(popped_from(record, topic)))
}

/// A pop consumer's retry names its topic only in that of the copy: `%RETRY%GROUP+TOPIC` or `%RETRY%GROUP_TOPIC`. Both
/// names may have underscores, so the second form gives every topic that it could mean.
fn popped_from<'a>(record: View<'_>, topic: &'a str) -> impl Iterator<Item = &'a str> + use<'a> {
    let is_popped = |_: &&str| {
        properties::get(record.properties(), FIRST_POP_TIME).is_some()
            && properties::get(record.properties(), RETRY_TOPIC).is_none_or(|named| named == topic)
    };
    let names = topic.strip_prefix(RETRY_PREFIX).filter(is_popped).unwrap_or_default();
    let separator = if names.contains('+') { '+' } else { '_' };
    names.match_indices(separator).map(move |(at, _)| &names[at + 1..])
}

/// Whether the record is an abandoned transaction that had no room to name its topic.
#[cfg(feature = "server")]
pub fn is_unknown(record: View<'_>) -> bool {
    record.topic() == ABANDONED && properties::get(record.properties(), REAL_TOPIC).is_none()
}
