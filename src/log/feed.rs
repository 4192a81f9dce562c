//! What the sequencer hands to dispatch, so that a message which is appended here is neither parsed nor read again.
//!
//! Dispatch parses every record for which it finds no item, so the feed may leave out any. It has the plain messages, in
//! the order of the log. It is a ring of cells: the append lock guards its one end, and the dispatch lock the other.

use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};

use crate::format::entry::Entry;
use crate::format::index::{Key, KeyHasher};

/// This is enough for about as many small messages as dispatch may be behind.
const CELLS: usize = 1 << 16;

/// An item, with the number of its keys and the hashes of the first two. Its other keys take one more cell each.
type Cell = [AtomicU64; 5];

/// A message's entry, and where that goes.
#[derive(Clone, Copy, Debug)]
pub struct Item {
    pub entry: Entry,
    /// The sequencer's number for the topic and the queue's id.
    pub queue: u32,
    pub store_ms: i64,
}

/// A count of cells. It has a cache line to itself, since another thread changes the other.
#[derive(Debug, Default)]
#[repr(align(64))]
struct Count(AtomicUsize);

#[derive(Debug, Default)]
pub struct Feed {
    /// A log that takes no appends needs none. Storing a count with `Release` hands cells over, so their words are `Relaxed`.
    cells: OnceLock<Box<[Cell; CELLS]>>,
    added: Count,
    taken: Count,
}

impl Feed {
    pub(super) fn reserve(&self) {
        let cells: Box<[Cell]> = (0..CELLS).map(|_| Cell::default()).collect();
        let _ = cells.try_into().map(|cells| self.cells.set(cells));
    }

    /// Adds a message that has just been given its place. The producer's own id for it, if any, is its first key.
    #[inline(always)]
    pub(super) fn add(&self, item: Item, hasher: KeyHasher, unique: Option<&str>, mut keys: &[&str]) {
        let start = self.added.0.load(Ordering::Relaxed);
        let used = start.wrapping_sub(self.taken.0.load(Ordering::Acquire));
        let Some(cells) = self.cells.get().filter(|_| used + keys.len() < CELLS) else { return };
        let key_count = keys.len() + usize::from(unique.is_some());
        let mut hashes = 0;
        if let Some(first) = unique.or_else(|| keys.split_off_first().copied()) {
            hashes = u64::from(hasher.hash(first));
        }
        let mut end = start.wrapping_add(1);
        if let Some((second, others)) = keys.split_first() {
            hashes |= u64::from(hasher.hash(second)) << 32;
            for key in others {
                cells[end % CELLS][0].store(hasher.hash(key).into(), Ordering::Relaxed);
                end = end.wrapping_add(1);
            }
        }
        let Item { entry, queue, store_ms } = item;
        let queue_and_keys = u64::from(queue) << 32 | key_count as u64;
        let code_and_size = (entry.code << 32) as u64 | u64::from(entry.size);
        let words = [entry.offset, queue_and_keys, code_and_size, store_ms as u64, hashes];
        for (at, word) in cells[start % CELLS].iter().enumerate() {
            word.store(words[at], Ordering::Relaxed);
        }
        self.added.0.store(end, Ordering::Release);
    }

    /// Offers `take` the items of adjacent records from `offset` on, until it refuses one. The keys of those that it takes
    /// are added to `keys`, and all before them is dropped. Returns the end of the last.
    #[inline(always)]
    pub fn take(&self, mut offset: u64, keys: &mut Vec<Key>, mut take: impl FnMut(Item) -> bool) -> u64 {
        let Some(cells) = self.cells.get() else { return offset };
        let end = self.added.0.load(Ordering::Acquire);
        let mut start = self.taken.0.load(Ordering::Relaxed);
        while start != end {
            let word = |at: usize| cells[start % CELLS][at].load(Ordering::Relaxed);
            let (found, queue_and_keys) = (word(0), word(1));
            let key_count = queue_and_keys as u32 as usize;
            if found >= offset {
                let (code_and_size, store_ms) = (word(2), word(3) as i64);
                let entry = Entry { offset, size: code_and_size as u32, code: code_and_size as i64 >> 32 };
                let item = Item { entry, queue: (queue_and_keys >> 32) as u32, store_ms };
                if found > offset || !take(item) {
                    break;
                }
                if key_count > 0 {
                    keys.push(Key { hash: word(4) as u32, offset, store_ms });
                }
                for at in 1..key_count {
                    let other = &cells[start.wrapping_add(at - 1) % CELLS][0];
                    let hash = if at == 1 { word(4) >> 32 } else { other.load(Ordering::Relaxed) };
                    keys.push(Key { hash: hash as u32, offset, store_ms });
                }
                offset += u64::from(entry.size);
            }
            start = start.wrapping_add(key_count.max(2) - 1);
        }
        self.taken.0.store(start, Ordering::Release);
        offset
    }

    /// Drops all items.
    pub fn clear(&self) {
        self.taken.0.store(self.added.0.load(Ordering::Acquire), Ordering::Release);
    }
}

#[test]
fn a_full_feed_leaves_items_out_and_goes_on() {
    let feed = Feed::default();
    feed.reserve();
    let hasher = KeyHasher::new("t");
    let keys_at = |offset: u64| &["a", "b", "c", "d"][..offset as usize % 5];
    let unique_at = |offset: u64| offset.is_multiple_of(2).then_some("u");
    for start in [0, 1 << 20, 2 << 20] {
        for offset in start..start + CELLS as u64 {
            let item = Item { entry: Entry { offset, size: 1, code: -7 }, queue: 3, store_ms: 9 };
            feed.add(item, hasher, unique_at(offset), keys_at(offset));
        }
        let mut keys = Vec::new();
        let is_right = |item: Item| (item.entry.code, item.queue, item.store_ms) == (-7, 3, 9);
        let end = feed.take(start + 4, &mut keys, is_right);
        assert!((CELLS / 2..CELLS).contains(&((end - start) as usize)), "{end}");
        let expected = (start + 4..end).flat_map(|offset| {
            unique_at(offset)
                .into_iter()
                .chain(keys_at(offset).to_vec())
                .map(move |key| (offset, hasher.hash(key)))
        });
        assert!(keys.iter().map(|key| (key.offset, key.hash)).eq(expected));
    }
}
