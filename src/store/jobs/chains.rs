//! The jobs of one queue that wait behind an earlier one of their key.
//!
//! The log does not list them, and this is only a cache of bounded size. What it lacks is found by reading the queue again.

use std::collections::VecDeque;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use foldhash::HashMap;

use crate::Record;

/// RocketMQ's clients put a FIFO message's group here.
const MESSAGE_GROUP: &str = "__SHARDINGKEY";
/// How many jobs all work queues of a store may cache together.
const ROOM: usize = 1 << 19;
/// While the cache has room, one key may have this many in it.
const MOST_PER_KEY: usize = if cfg!(test) { 4 } else { 4096 };
/// Any key may have this many.
const LEAST_PER_KEY: usize = if cfg!(test) { 1 } else { 4 };

/// What stands for a job's key. Two keys with the same checksum only take turns without need.
pub fn key_of(record: &Record) -> Option<u32> {
    let key = record.property(MESSAGE_GROUP).or_else(|| record.keys().next())?;
    Some(crc32fast::hash(key.as_bytes()))
}

/// How many jobs a store has cached. It only steers, so `Relaxed` is enough.
pub type Cached = Arc<AtomicUsize>;

/// A job by its queue offset and its log offset.
pub type Follower = (u64, u64);

#[derive(Debug, Default)]
struct Chain {
    known: VecDeque<Follower>,
    /// There may be more from this queue offset on.
    unknown_from: Option<u64>,
}

pub enum Successor {
    Known(Follower),
    /// The queue must be read again from this offset.
    Unknown(u64),
    None,
}

/// By key. A key that has no chain has no job waiting.
#[derive(Debug)]
pub struct Chains {
    by_key: HashMap<u32, Chain>,
    cached: Cached,
}

impl Drop for Chains {
    fn drop(&mut self) {
        self.cached.fetch_sub(self.by_key.values().map(|chain| chain.known.len()).sum(), Ordering::Relaxed);
    }
}

impl Chains {
    pub fn new(cached: &Cached) -> Self {
        Self { by_key: HashMap::default(), cached: Arc::clone(cached) }
    }

    pub fn has(&self, key: u32) -> bool {
        self.by_key.contains_key(&key)
    }

    /// Notes that a key may have jobs waiting from this queue offset on.
    pub fn add_unknown(&mut self, key: u32, from: u64) {
        self.by_key.insert(key, Chain { known: VecDeque::new(), unknown_from: Some(from) });
    }

    /// Notes a job that the group has just come to.
    pub fn push(&mut self, key: u32, follower: Follower) {
        if self.by_key.entry(key).or_default().unknown_from.is_none() && !self.cache(key, follower) {
            self.by_key.entry(key).or_default().unknown_from = Some(follower.0);
        }
    }

    pub fn pop(&mut self, key: u32) -> Successor {
        let Some(chain) = self.by_key.get_mut(&key) else { return Successor::None };
        let (first, unknown_from) = (chain.known.pop_front(), chain.unknown_from);
        chain.known.shrink_to(4 * chain.known.len());
        self.cached.fetch_sub(usize::from(first.is_some()), Ordering::Relaxed);
        if chain.known.is_empty() && unknown_from.is_none() {
            self.by_key.remove(&key);
        }
        first.map(Successor::Known).or(unknown_from.map(Successor::Unknown)).unwrap_or(Successor::None)
    }

    /// Takes in all jobs of the queue from the offset `from` up to `to`, with their keys, for each chain that they continue.
    /// `is_all` says that the group has come no further.
    pub fn learn(&mut self, from: u64, to: u64, is_all: bool, jobs: &[(u32, Follower)]) {
        let mut full: HashMap<u32, u64> = HashMap::default();
        for &(key, follower) in jobs {
            let unknown_from = self.by_key.get(&key).and_then(|chain| chain.unknown_from);
            let continues = unknown_from.is_some_and(|unknown| (from..=follower.0).contains(&unknown));
            if continues && !full.contains_key(&key) && !self.cache(key, follower) {
                full.insert(key, follower.0);
            }
        }
        self.by_key.retain(|key, chain| {
            if chain.unknown_from.is_some_and(|unknown| (from..=to).contains(&unknown)) {
                chain.unknown_from = full.get(key).copied().or((!is_all).then_some(to));
            }
            !chain.known.is_empty() || chain.unknown_from.is_some()
        });
    }

    /// Says whether there was room.
    fn cache(&mut self, key: u32, follower: Follower) -> bool {
        let known = &mut self.by_key.entry(key).or_default().known;
        let has_room = known.len()
            < if self.cached.load(Ordering::Relaxed) < ROOM { MOST_PER_KEY } else { LEAST_PER_KEY };
        if has_room {
            known.push_back(follower);
            self.cached.fetch_add(1, Ordering::Relaxed);
        }
        has_room
    }
}
