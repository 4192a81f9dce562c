//! Giving out the offsets of the queues.

use crate::format::record::View;
use crate::log::QueueMap;
use crate::{Error, Message, Result};

/// Where each queue ends, with the appends that are not acknowledged yet.
#[derive(Debug, Default)]
pub struct QueueEnds(QueueMap<Slot>);

/// A place in a queue.
#[derive(Clone, Copy, Debug, Default)]
pub struct Slot {
    /// Stands for the topic and the queue's id. The queues are numbered from 0 as they appear.
    pub queue: u32,
    pub offset: u64,
}

impl QueueEnds {
    /// The offset that a queue's next message gets.
    pub fn get(&self, topic: &str, queue: u32) -> u64 {
        self.0.get(topic, queue).map_or(0, |next| next.offset)
    }

    /// Returns the queue's number.
    pub fn set(&mut self, topic: &str, queue: u32, end: u64) -> u32 {
        if let Some(next) = self.0.get_mut(topic, queue) {
            next.offset = end;
            return next.queue;
        }
        let number = self.0.len() as u32;
        self.0.insert(topic, queue, Slot { queue: number, offset: end });
        number
    }

    /// Gives a message the next place in its queue. Prepared and rolled-back records take none, and state the offset 0.
    #[inline]
    pub(super) fn take(&mut self, message: &Message<'_>) -> Slot {
        if !message.transaction.is_queued() {
            return Slot::default();
        }
        let Some(next) = self.0.get_mut(message.topic, message.queue) else {
            return Slot { queue: self.set(message.topic, message.queue, 1), offset: 0 };
        };
        let taken = *next;
        next.offset += 1;
        taken
    }

    /// Fails unless each message that expects a queue offset would get it.
    pub(super) fn check_expected(&self, messages: &[Message<'_>]) -> Result<()> {
        let mut taken = Self::default();
        for message in messages {
            let Message { topic, queue, .. } = *message;
            let next = self.get(topic, queue) + taken.take(message).offset;
            if let Some(expected) = message.expected_offset.filter(|&expected| expected != next) {
                return Err(Error::unexpected_offset(topic, queue, expected, next));
            }
        }
        Ok(())
    }

    /// Takes account of a record whose offset was given out earlier, or by another sequencer.
    pub(super) fn note(&mut self, view: View<'_>) {
        if view.transaction().is_queued() {
            self.set(view.topic(), view.queue(), view.queue_offset() + 1);
        }
    }
}
