//! Giving out the offsets of the queues. The table has the one that each queue's next message gets.

use crate::format::record::View;
use crate::log::QueueMap;
use crate::{Error, Message, Result};

/// Gives a message the next offset of its queue. Prepared and rolled-back records take none, and state 0.
#[inline]
pub fn take_queue_offset(next_offsets: &mut QueueMap<u64>, message: &Message<'_>) -> u64 {
    if !message.transaction.is_queued() {
        return 0;
    }
    if let Some(next) = next_offsets.get_mut(message.topic, message.queue) {
        return std::mem::replace(next, *next + 1);
    }
    // This is the only allocation: the first append to a queue enters it in the table.
    next_offsets.insert(message.topic, message.queue, 1);
    0
}

/// Fails unless each message that expects a queue offset would get it.
pub fn check_expected_offsets(messages: &[Message<'_>], next_offsets: &QueueMap<u64>) -> Result<()> {
    let mut taken = QueueMap::default();
    for message in messages {
        let Message { topic, queue, .. } = *message;
        let next =
            next_offsets.get(topic, queue).copied().unwrap_or(0) + take_queue_offset(&mut taken, message);
        if let Some(expected) = message.expected_offset.filter(|&expected| expected != next) {
            return Err(Error::unexpected_offset(topic, queue, expected, next));
        }
    }
    Ok(())
}

/// Takes account of a record whose offset was given out by another sequencer.
pub fn note_queue_offset(next_offsets: &mut QueueMap<u64>, view: View<'_>) {
    if !view.transaction().is_queued() {
        return;
    }
    match next_offsets.get_mut(view.topic(), view.queue()) {
        Some(next) => *next = view.queue_offset() + 1,
        None => next_offsets.insert(view.topic(), view.queue(), view.queue_offset() + 1),
    }
}
