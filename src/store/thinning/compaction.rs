//! Marking the queue entries of a compacted topic's messages that a later one of their key has superseded.
//!
//! A pass notes the keys of the messages that are new since the last, and then goes through all that are left before those.
//! Readers step over a marked entry at once, and thinning removes its record later.
//!
//! Invariant: a message that deletes its key is marked only in a later pass than the values before it.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BinaryHeap};
use std::hash::{BuildHasher, RandomState};
use std::sync::Arc;

use foldhash::HashMap;

use crate::clock::Clock;
use crate::format::properties;
use crate::state::queue::Queue;
use crate::state::{State, Topic};
use crate::store::background::SharedMaintenance;
use crate::store::read::Scanner;
use crate::{Record, Result};

/// The table of keys takes 25 bytes for each of its 2²⁰ places. More keys take more passes.
const MAX_KEYS: usize = if cfg!(test) { 48 } else { 7 << 17 };
/// How many entries are marked at a time.
const MARK_BATCH: usize = 64 << 10;
/// Stepping over this many marked entries takes as long as reading one record.
const ENTRIES_PER_RECORD: u64 = 32;

#[derive(Debug)]
pub struct Compactor {
    state: Arc<State>,
    maintenance: SharedMaintenance,
    clock: Clock,
    /// Two keyed hashes stand for a key. Nobody can know them, so no two keys will ever have the same.
    hashers: [RandomState; 2],
    last_passes: HashMap<String, Pass>,
}

/// What a pass has left.
#[derive(Clone, Copy, Debug, Default)]
struct Pass {
    /// How much the next has to read again, in records.
    cost: u64,
    /// The store time of the oldest message that deletes its key.
    oldest_tombstone_ms: Option<i64>,
    ended_ms: i64,
}

impl Compactor {
    pub fn new(state: Arc<State>, maintenance: SharedMaintenance, clock: Clock) -> Self {
        Self { state, maintenance, clock, hashers: Default::default(), last_passes: HashMap::default() }
    }

    /// Compacts the messages before the log offset `until`. Unless it `is_asked`, a topic waits until a pass is worth its cost.
    /// Returns when to come back for messages that delete their keys, in Unix milliseconds.
    pub fn compact(&mut self, until: u64, is_asked: bool) -> Result<Option<i64>> {
        let topics = self.state.topics().matching(|topic| topic.settings().compact);
        self.last_passes.retain(|name, _| topics.iter().any(|(other, _)| other == name));
        let mut due_ms = None;
        for (name, topic) in &topics {
            let queues = self.state.queues_of(name, topic);
            let age_ms = topic.settings().tombstone_age.as_millis() as i64;
            loop {
                let compacted_before =
                    self.state.thinning().topics.get(name).map_or(0, |it| it.compacted_before);
                let from = compacted_before.max(topic.hidden_before()).max(self.state.log().segments.start());
                let mut new = 0;
                for queue in &queues {
                    new += queue.first_from(until)?.saturating_sub(queue.first_from(from)?);
                }
                let last = self.last_passes.get(name);
                let ripe_ms = last.and_then(|last| {
                    let pause_ms = if is_asked { 0 } else { age_ms / 4 };
                    Some(last.oldest_tombstone_ms?.saturating_add(age_ms).max(last.ended_ms + pause_ms))
                });
                let is_worth = last.is_none_or(|last| new > 0 && (is_asked || 2 * new >= last.cost));
                if !is_worth
                    && (ripe_ms.is_none_or(|ripe_ms| ripe_ms > self.clock.now_ms())
                        || !self.clock.is_trusted())
                {
                    due_ms = due_ms.into_iter().chain(ripe_ms).min();
                    break;
                }
                let pass = self.pass(name, topic, &queues, from, until.max(from))?;
                self.last_passes.insert(name.clone(), pass);
            }
        }
        Ok(due_ms)
    }

    fn pass(&self, name: &str, topic: &Topic, queues: &[Arc<Queue>], from: u64, until: u64) -> Result<Pass> {
        let state = &*self.state;
        let restarts = state.log().offsets.restarts().get();
        let (latest, reached) = self.latest_offsets(queues, from, until)?;
        let ripe_ms = self.clock.now_ms().saturating_sub(topic.settings().tombstone_age.as_millis() as i64);
        let mut pass = Pass::default();
        let mut first_kept = reached;
        for queue in queues {
            let start = queue.bounds(state.log().segments.start())?.start;
            let mut scanner = Scanner::new(Arc::clone(queue), start);
            let mut gone = Gone::default();
            while scanner.peek(state)?.is_some_and(|offset| offset < reached) {
                let Some((at, record)) =
                    self.next(&mut scanner)?.filter(|(_, record)| record.offset().0 < reached)
                else {
                    continue;
                };
                let offset = record.offset().0;
                let key = self.key_of(&record);
                let is_tombstone = key.is_some() && record.stored_body().is_empty();
                let is_ripe =
                    is_tombstone && offset < from && record.store_ms() <= ripe_ms && self.clock.is_trusted();
                if is_ripe || key.and_then(|key| latest.get(&key)).is_some_and(|&latest| latest > offset) {
                    gone.queue_offsets.push(at);
                    *gone.lens.entry(state.log().segments.floor(offset)).or_default() +=
                        record.as_bytes().len() as u64;
                } else {
                    pass.cost += 1;
                    first_kept = first_kept.min(offset);
                    let tombstone_ms = is_tombstone.then(|| record.store_ms());
                    pass.oldest_tombstone_ms = pass.oldest_tombstone_ms.into_iter().chain(tombstone_ms).min();
                }
                if gone.queue_offsets.len() >= MARK_BATCH {
                    self.mark(queue, std::mem::take(&mut gone), restarts)?;
                }
            }
            self.mark(queue, gone, restarts)?;
            pass.cost += scanner.position().saturating_sub(start) / ENTRIES_PER_RECORD;
        }
        self.maintenance.with(|maintenance| {
            maintenance.check_not_restarted(restarts)?;
            state.thinning().topics.entry(name.to_owned()).or_default().compacted_before = reached;
            // All before that is marked, so retention can delete it whole.
            maintenance.expire_topic(name, first_kept, u64::MAX)
        })?;
        state.checkpoint_requests().bump();
        Ok(Pass { ended_ms: self.clock.now_ms(), ..pass })
    }

    /// The log offset of each key's last message from `from` on, and how far the table has had room for that.
    fn latest_offsets(
        &self,
        queues: &[Arc<Queue>],
        from: u64,
        until: u64,
    ) -> Result<(HashMap<[u64; 2], u64>, u64)> {
        let mut scanners = Vec::new();
        let mut heads = BinaryHeap::new();
        for (index, queue) in queues.iter().enumerate() {
            let mut scanner = Scanner::new(Arc::clone(queue), queue.first_from(from)?);
            heads.extend(scanner.peek(&self.state)?.map(|offset| Reverse((offset, index))));
            scanners.push(scanner);
        }
        let mut latest = HashMap::default();
        while let Some(Reverse((offset, index))) = heads.pop().filter(|Reverse((offset, _))| *offset < until)
        {
            if latest.len() >= MAX_KEYS {
                return Ok((latest, offset));
            }
            // The next record can lie beyond its entry's, if that has been thinned.
            if let Some((_, record)) =
                self.next(&mut scanners[index])?.filter(|(_, record)| record.offset().0 < until)
                && let Some(key) = self.key_of(&record)
            {
                let known = latest.entry(key).or_insert(0);
                *known = record.offset().0.max(*known);
            }
            heads.extend(scanners[index].peek(&self.state)?.map(|offset| Reverse((offset, index))));
        }
        Ok((latest, until))
    }

    fn next(&self, scanner: &mut Scanner) -> Result<Option<(u64, Record)>> {
        self.state.log().offsets.check_running()?;
        scanner.next(&self.state)
    }

    fn key_of(&self, record: &Record) -> Option<[u64; 2]> {
        let key = properties::first_key(record.view().properties())?;
        Some(self.hashers.each_ref().map(|hasher| hasher.hash_one(key)))
    }

    fn mark(&self, queue: &Queue, gone: Gone, restarts: u64) -> Result<()> {
        if gone.queue_offsets.is_empty() {
            return Ok(());
        }
        self.maintenance.with(|maintenance| maintenance.mark_gone(queue, &gone.queue_offsets, restarts))?;
        let mut thinning = self.state.thinning();
        for (segment, len) in gone.lens {
            thinning.segments.entry(segment).or_default().dead += len;
        }
        Ok(())
    }
}

/// Messages of one queue that are about to be marked.
#[derive(Default)]
struct Gone {
    queue_offsets: Vec<u64>,
    /// Their bytes in each segment.
    lens: BTreeMap<u64, u64>,
}
