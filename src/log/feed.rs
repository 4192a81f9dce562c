//! What the sequencer hands to dispatch, so that a message which is appended here is neither parsed nor read again.
//!
//! Dispatch parses every record for which it finds no item, so the feed may leave out any. It has the plain messages.
//! Invariant: items and keys are in the order of the log, and an item's keys come with it.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use crate::format::entry::{Entry, SCHEDULE_TOPIC, tag_code};
use crate::format::index::{Key, key_hashes};
use crate::format::properties::UNIQ_KEY;
use crate::sync::lock;
use crate::{Message, Transaction};

/// The feed has room for this many items, and as many keys. So an append allocates nothing.
const CAPACITY: usize = 32 << 10;

/// A message's entry, and where that goes.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub entry: Entry,
    /// The sequencer's number for the topic and the queue's id.
    pub queue: u32,
    pub queue_offset: u64,
}

#[derive(Debug, Default)]
pub struct Items {
    items: VecDeque<Item>,
    keys: VecDeque<Key>,
}

impl Items {
    /// Adds a message that has just been given its place. `item` lacks only the tag's code.
    #[inline]
    pub(super) fn add(&mut self, message: &Message<'_>, mut item: Item, store_ms: i64) {
        let has_room = self.items.len() < CAPACITY && self.keys.len() + message.keys.len() < CAPACITY;
        if !has_room || message.transaction != Transaction::None || message.topic == SCHEDULE_TOPIC {
            return;
        }
        item.entry.code = tag_code(message.tag);
        self.items.push_back(item);
        let unique = message.properties.iter().rfind(|(name, _)| *name == UNIQ_KEY).map(|&(_, value)| value);
        if unique.is_some() || !message.keys.is_empty() {
            let hashes = key_hashes(message.topic, unique.into_iter().chain(message.keys.iter().copied()));
            hashes.for_each(|hash| self.keys.push_back(Key { hash, offset: item.entry.offset, store_ms }));
        }
    }

    /// The item of the record at `offset`, whose keys are added to `keys`. All before it is dropped.
    #[inline]
    pub fn take(&mut self, offset: u64, keys: &mut Vec<Key>) -> Option<Item> {
        while self.items.front()?.entry.offset < offset {
            self.items.pop_front();
        }
        let item = self.items.front().copied().filter(|item| item.entry.offset == offset)?;
        self.items.pop_front();
        while let Some(&key) = self.keys.front().filter(|key| key.offset <= offset) {
            if key.offset == offset {
                keys.push(key);
            }
            self.keys.pop_front();
        }
        Some(item)
    }
}

#[derive(Debug, Default)]
pub struct Feed(Mutex<Items>);

impl Feed {
    /// Makes room for the items. A log that takes no appends needs none.
    pub(super) fn reserve(&self) {
        *self.lock() =
            Items { items: VecDeque::with_capacity(CAPACITY), keys: VecDeque::with_capacity(CAPACITY) };
    }

    pub(super) fn lock(&self) -> MutexGuard<'_, Items> {
        lock(&self.0)
    }

    /// Moves all that has been added to the end of `taken`.
    pub fn move_to(&self, taken: &mut Items) {
        let mut added = self.lock();
        move_all(&mut added.items, &mut taken.items);
        move_all(&mut added.keys, &mut taken.keys);
    }
}

fn move_all<T>(from: &mut VecDeque<T>, to: &mut VecDeque<T>) {
    to.append(from);
    // A slow sync can make many items wait. Their memory is given back afterwards.
    to.shrink_to(CAPACITY.max(to.len() * 4));
}
