//! Giving out the offsets of the queues. What depends only on a topic's name is worked out once, and kept here too.

use foldhash::HashMap;

use crate::format::entry::SCHEDULE_TOPIC;
use crate::format::index::KeyHasher;
use crate::format::names;
use crate::format::record::View;
use crate::format::validate::check_topic;
use crate::{Error, Message, Result};

const LOW_IDS: u32 = 64;

/// Where each queue ends, with the appends that are not acknowledged yet.
#[derive(Debug, Default)]
pub struct QueueEnds {
    topics: Vec<Topic>,
    by_name: HashMap<Box<str>, TopicId>,
    /// The topic that was looked up last. Comparing its name is quicker than hashing one.
    last: TopicId,
    queue_count: u32,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct TopicId(usize);

#[derive(Debug)]
struct Topic {
    name: Box<str>,
    /// A broker's own topics have queues, and take no appends.
    is_legal: bool,
    /// `None` if its entries depend on more than the tag, so that dispatch must parse its records.
    key_hasher: Option<KeyHasher>,
    /// The queues with low ids, by id. Nearly all are such.
    low: Vec<Option<Slot>>,
    high: HashMap<u32, Slot>,
}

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
        let Some(topic) = self.by_name.get(topic).map(|id| &self.topics[id.0]) else { return 0 };
        let next = topic.low.get(queue as usize).and_then(Option::as_ref).or_else(|| topic.high.get(&queue));
        next.map_or(0, |next| next.offset)
    }

    pub fn set(&mut self, topic: &str, queue: u32, end: u64) {
        let topic = self.find_or_add(topic);
        self.next_in(topic, queue).offset = end;
    }

    /// Fails unless the message may go to its topic.
    #[inline(always)]
    pub(super) fn checked_topic(&mut self, message: &Message<'_>) -> Result<TopicId> {
        match self.find(message.topic) {
            Some(id) if self.topics[id.0].is_legal || message.is_state => Ok(id),
            _ if message.is_state => Ok(self.find_or_add(message.topic)),
            _ => check_topic(message.topic).map(|()| self.find_or_add(message.topic)),
        }
    }

    pub(super) fn find_or_add(&mut self, name: &str) -> TopicId {
        self.find(name).unwrap_or_else(|| {
            let id = TopicId(self.topics.len());
            self.topics.push(Topic {
                name: name.into(),
                is_legal: check_topic(name).is_ok(),
                key_hasher: (name != SCHEDULE_TOPIC).then(|| KeyHasher::new(name)),
                low: Vec::new(),
                high: HashMap::default(),
            });
            self.by_name.insert(name.into(), id);
            id
        })
    }

    #[inline]
    pub(super) fn key_hasher(&self, topic: TopicId) -> Option<KeyHasher> {
        self.topics[topic.0].key_hasher
    }

    /// Gives a message the next place in its queue. Prepared and rolled-back records take none, and state the offset 0.
    #[inline(always)]
    pub(super) fn take(&mut self, topic: TopicId, message: &Message<'_>) -> Slot {
        if !message.transaction.is_queued() {
            return Slot::default();
        }
        let next = match self.topics[topic.0].low.get_mut(message.queue as usize) {
            Some(Some(next)) => next,
            _ => self.next_in(topic, message.queue),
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
            let id = taken.find_or_add(topic);
            let next = self.get(topic, queue) + taken.take(id, message).offset;
            if let Some(expected) = message.expected_offset.filter(|&expected| expected != next) {
                return Err(Error::unexpected_offset(topic, queue, expected, next));
            }
        }
        Ok(())
    }

    /// Takes account of a record whose offset was given out earlier, or by another sequencer.
    pub(super) fn note(&mut self, view: View<'_>) {
        if let Some(end) = view.queue_end() {
            self.set(view.topic(), view.queue(), end);
        }
    }

    #[inline(always)]
    fn find(&mut self, name: &str) -> Option<TopicId> {
        if self
            .topics
            .get(self.last.0)
            .is_none_or(|last| !names::is_same(last.name.as_bytes(), name.as_bytes()))
        {
            self.last = *self.by_name.get(name)?;
        }
        Some(self.last)
    }

    #[inline(never)]
    fn next_in(&mut self, topic: TopicId, queue: u32) -> &mut Slot {
        let new = || {
            self.queue_count += 1;
            Slot { queue: self.queue_count - 1, offset: 0 }
        };
        let Topic { low, high, .. } = &mut self.topics[topic.0];
        if queue >= LOW_IDS {
            return high.entry(queue).or_insert_with(new);
        }
        low.resize(low.len().max(queue as usize + 1), None);
        low[queue as usize].get_or_insert_with(new)
    }
}
