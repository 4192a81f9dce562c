//! Consumer groups' positions. Clients send them with every pull, so they are saved in rounds.
//!
//! A crash can lose the last round. The groups then get those messages again, and miss none.
//!
//! Invariant: no position in here lies beyond its queue's end, where its group would skip the messages to come.

use std::cell::RefCell;
use std::collections::{BTreeSet, HashMap, HashSet};
use std::rc::Rc;

use tokio::sync::Mutex;

use super::error::{ServeError, ServeResult};
use super::groups::{GroupQueue, check_consumer_group};
use super::queue_ends::QueueEnds;
use super::store::{AsyncStore, Work};
use super::topics::Topics;
use crate::format::broker_topics::TAKE_OVER_GROUP;
use crate::rocketmq::topics::Access;
use crate::{ErrorKind, GroupPosition, Position, QueueInfo, QueueOffset, Result, Start, Store};

const MAX_POSITIONS: usize = 1 << 18;
/// As in RocketMQ, a new group starts at the beginning of a queue that is young, so that it misses nothing of a
/// new topic. A queue is young if its first message lies within this many bytes of the log's end.
const YOUNG: u64 = 4 << 30;

#[derive(Debug)]
pub struct Positions {
    store: Rc<AsyncStore>,
    topics: Rc<Topics>,
    /// Those that the store had at the start, and those that clients have sent since.
    known: RefCell<HashMap<GroupQueue, QueueOffset>>,
    unsaved: RefCell<HashSet<GroupQueue>>,
    /// Those that the present round is saving.
    being_saved: RefCell<HashSet<GroupQueue>>,
    /// Where each group's last pull ended.
    pulled: RefCell<HashMap<GroupQueue, QueueOffset>>,
    /// The positions that an operator has set, and that no pull has been moved to yet. Clients cannot change them.
    resets: RefCell<HashSet<GroupQueue>>,
    /// Held during a round, so that an older position cannot overwrite a newer one.
    saving: Mutex<()>,
    /// Each queue's end as the server last saw it. The real end may be later.
    ends: QueueEnds,
}

impl Positions {
    /// Starts from the store's queues and positions. A position beyond its queue's end is moved back to that end.
    pub fn new(
        store: Rc<AsyncStore>,
        topics: Rc<Topics>,
        queues: &[QueueInfo],
        saved: Vec<GroupPosition>,
    ) -> Self {
        let ends = QueueEnds::default();
        for queue in queues {
            ends.advance(&queue.topic, queue.queue, queue.max_offset);
        }
        let mut known = HashMap::new();
        let mut unsaved = HashSet::new();
        for GroupPosition { group, topic, queue, position, .. } in saved {
            if group == TAKE_OVER_GROUP {
                continue;
            }
            let end = ends.get(&topic, queue);
            let key = GroupQueue { group, topic, queue };
            if position > end {
                let GroupQueue { group, topic, .. } = &key;
                tracing::warn!(
                    "group {group} was beyond the end of queue {topic}/{queue}; it goes on at {end}"
                );
                unsaved.insert(key.clone());
            }
            known.insert(key, position.min(end));
        }
        Self {
            store,
            topics,
            known: RefCell::new(known),
            unsaved: RefCell::new(unsaved),
            being_saved: RefCell::default(),
            pulled: RefCell::default(),
            resets: RefCell::default(),
            saving: Mutex::new(()),
            ends,
        }
    }

    /// The position, if it is in memory.
    pub fn get(&self, key: &GroupQueue) -> Option<QueueOffset> {
        self.known.borrow().get(key).copied()
    }

    /// The groups that have a position which `is_wanted` picks.
    pub fn groups(&self, is_wanted: impl Fn(&GroupQueue) -> bool) -> BTreeSet<String> {
        let known = self.known.borrow();
        let groups: BTreeSet<&String> =
            known.keys().filter(|key| is_wanted(key)).map(|key| &key.group).collect();
        groups.into_iter().cloned().collect()
    }

    /// The topics in which a group has a position.
    pub fn topics_of(&self, group: &str) -> BTreeSet<String> {
        self.known.borrow().keys().filter(|key| key.group == group).map(|key| key.topic.clone()).collect()
    }

    /// The position of the group that has got furthest in a queue.
    pub fn furthest(&self, topic: &str, queue: u32) -> QueueOffset {
        let known = self.known.borrow();
        let in_queue = known.iter().filter(|(key, _)| key.queue == queue && key.topic == topic);
        in_queue.map(|(_, &position)| position).max().unwrap_or_default()
    }

    pub fn pulled(&self, key: &GroupQueue) -> Option<QueueOffset> {
        self.pulled.borrow().get(key).copied()
    }

    /// Notes where a pull ended, if its group has a position in that queue.
    pub fn note_pulled(&self, key: GroupQueue, next: QueueOffset) {
        if self.known.borrow().contains_key(&key) {
            self.pulled.borrow_mut().insert(key, next);
        }
    }

    /// Forgets the positions that `is_gone` picks. Deleting them from the store is the caller's job.
    pub fn forget(&self, is_gone: impl Fn(&GroupQueue) -> bool) {
        for positions in [&self.known, &self.pulled] {
            positions.borrow_mut().retain(|key, _| !is_gone(key));
        }
        for keys in [&self.unsaved, &self.resets] {
            keys.borrow_mut().retain(|key| !is_gone(key));
        }
    }

    /// Sets a position for an operator. With `moves_pulls`, it holds until a pull has been sent there.
    pub async fn reset(&self, key: GroupQueue, position: QueueOffset, moves_pulls: bool) -> ServeResult<()> {
        self.resets.borrow_mut().remove(&key);
        self.update(key.clone(), position).await?;
        // The store may have another position than memory had.
        self.unsaved.borrow_mut().insert(key.clone());
        self.pulled.borrow_mut().remove(&key);
        if moves_pulls {
            self.resets.borrow_mut().insert(key);
        }
        Ok(())
    }

    /// Where an operator has moved the group, if no pull has been told so yet.
    pub fn take_reset(&self, key: &GroupQueue) -> Option<QueueOffset> {
        self.resets.borrow_mut().take(key).and_then(|key| self.get(&key))
    }

    /// Where a group goes on in a queue. Without a position that is the queue's start, if `starts_if_young` is set and
    /// the queue is young.
    ///
    /// The embedding program or another process may have moved the group. So the store is asked, unless a client has sent
    /// a position that is not saved yet.
    pub async fn look_up(&self, key: GroupQueue, starts_if_young: bool) -> ServeResult<Option<QueueOffset>> {
        let is_unsaved = || self.unsaved.borrow().contains(&key) || self.being_saved.borrow().contains(&key);
        let known = self.get(&key);
        if known.is_some() && is_unsaved() {
            return Ok(known);
        }
        let asked = key.clone();
        let find = move |store: &Store| match read_saved(store, &asked)? {
            None if starts_if_young => Ok((None, young_start(store, &asked.topic, asked.queue)?)),
            saved => Ok((saved, None)),
        };
        let (saved, start) = self.store.run(Work::Read, find).await?;
        if self.get(&key) != known {
            // A client or an operator has changed it meanwhile.
            return Ok(self.get(&key).or(start));
        }
        if let Some(position) = saved.filter(|_| known.is_some()) {
            self.ends.advance(&key.topic, key.queue, position);
            self.known.borrow_mut().insert(key, position);
        } else if known.is_some() {
            self.known.borrow_mut().remove(&key);
        }
        Ok(saved.or(start))
    }

    /// Sets a position in memory. The next round saves it.
    pub async fn update(&self, key: GroupQueue, position: QueueOffset) -> ServeResult<()> {
        self.check_within_queue(&key.topic, key.queue, position).await?;
        if self.resets.borrow().contains(&key) {
            return Ok(());
        }
        let mut known = self.known.borrow_mut();
        if !known.contains_key(&key) {
            check_consumer_group(&key.group)?;
            self.topics.check(&key.topic, key.queue, Access::Read)?;
            check_count(known.len())?;
        }
        debug_assert!(position <= self.ends.get(&key.topic, key.queue), "a position lies within its queue");
        let previous = known.insert(key.clone(), position);
        if previous != Some(position) {
            self.unsaved.borrow_mut().insert(key);
        }
        Ok(())
    }

    /// Fails if a position would be new, and there are too many.
    pub fn check_room(&self, key: &GroupQueue) -> ServeResult<()> {
        let known = self.known.borrow();
        if known.contains_key(key) { Ok(()) } else { check_count(known.len()) }
    }

    /// Takes in positions that the store has saved, unless a client has sent a newer one.
    pub fn learn(&self, saved: Vec<GroupPosition>) {
        for GroupPosition { group, topic, queue, position, .. } in saved {
            self.ends.advance(&topic, queue, position);
            let key = GroupQueue { group, topic, queue };
            if !self.unsaved.borrow().contains(&key) && !self.being_saved.borrow().contains(&key) {
                self.known.borrow_mut().insert(key, position);
            }
        }
    }

    /// Records a queue's end as a pull saw it, so that positions up to there need no check against the store.
    pub fn note_queue_end(&self, topic: &str, queue: u32, end: QueueOffset) {
        self.ends.advance(topic, queue, end);
    }

    /// One round: saves the positions that have changed, all with one sync.
    ///
    /// After an error they are left for the next round.
    pub async fn save(&self) -> ServeResult<()> {
        let _saving = self.saving.lock().await;
        let keys = self.unsaved.take();
        let changed: Vec<(GroupQueue, QueueOffset)> =
            keys.iter().filter_map(|key| Some((key.clone(), self.get(key)?))).collect();
        if changed.is_empty() {
            return Ok(());
        }
        let save_all = move |store: &Store| {
            let positions =
                changed.iter().map(|(key, at)| Position::new(&key.group, &key.topic, key.queue, *at));
            store.save_positions(&Vec::from_iter(positions))
        };
        self.being_saved.replace(keys);
        let saved = self.store.run(Work::Save, save_all).await;
        let keys = self.being_saved.take();
        saved.inspect_err(|_| self.unsaved.borrow_mut().extend(keys))
    }

    /// A consumer's position usually lies within what it has pulled, and then the store need not be asked.
    async fn check_within_queue(&self, topic: &str, queue: u32, position: QueueOffset) -> ServeResult<()> {
        if position <= self.ends.get(topic, queue) {
            return Ok(());
        }
        // This gives an illegal name the same error as in any other request.
        self.topics.check(topic, 0, Access::Read)?;
        let name = topic.to_owned();
        let end = self.store.run(Work::Read, move |store| queue_end(store, &name, queue)).await?;
        self.ends.advance(topic, queue, end);
        if position > end {
            return Err(ServeError::Other(format!(
                "position {position} is beyond the end of queue {topic}/{queue}, which is {end}"
            )));
        }
        Ok(())
    }
}

fn check_count(known: usize) -> ServeResult<()> {
    if known >= MAX_POSITIONS {
        return Err(ServeError::Other(format!("there are {MAX_POSITIONS} positions already")));
    }
    Ok(())
}

/// The position that the store has, or the queue's end if that is less.
fn read_saved(store: &Store, key: &GroupQueue) -> Result<Option<QueueOffset>> {
    match store.position(&key.group, &key.topic, key.queue) {
        Ok(Some(position)) => Ok(Some(position.min(queue_end(store, &key.topic, key.queue)?))),
        // Nothing can have been saved under an illegal name.
        Err(error) if error.kind() == ErrorKind::InvalidInput => Ok(None),
        other => other,
    }
}

fn queue_end(store: &Store, topic: &str, queue: u32) -> Result<QueueOffset> {
    Ok(store.reader(topic, queue, Start::Latest)?.position())
}

/// The queue's first offset, if the queue is young. That is above 0 in a topic that was deleted and made anew.
pub(super) fn young_start(store: &Store, topic: &str, queue: u32) -> Result<Option<QueueOffset>> {
    let mut reader = store.reader(topic, queue, Start::Earliest)?;
    let start = reader.position();
    if start != QueueOffset(0) && !store.was_deleted(topic) {
        return Ok(None);
    }
    let is_young = reader.try_next()?.is_none_or(|first| store.stats().written.0 - first.offset().0 < YOUNG);
    Ok(is_young.then_some(start))
}
