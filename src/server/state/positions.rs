//! Consumer groups' positions. Clients send them with every pull, so they are saved in rounds.
//!
//! A crash can lose the last round. The groups then get those messages again, and miss none.
//!
//! Invariant: no position in here lies beyond its queue's end, where its group would skip the messages to come.

use std::cell::RefCell;
use std::collections::{HashMap, HashSet};

use uringlog::{QueueOffset, Start, Store};

use super::codes::status;
use super::frame::Frame;
use super::groups::check_group;
use super::node::Node;
use super::queue_ends::QueueEnds;
use super::requests::{Refusal, Reply, Request, success};
use super::topics::Access;

const MAX_POSITIONS: usize = 1 << 18;
/// As in RocketMQ, a new group starts at the beginning of a queue that is young, so that it misses nothing of a
/// new topic. A queue is young if its first message lies within this many bytes of the log's end.
const YOUNG: u64 = 4 << 30;

/// A group, a topic and a queue.
pub type GroupQueue = (String, String, u32);

#[derive(Debug)]
pub struct Positions {
    known: RefCell<HashMap<GroupQueue, QueueOffset>>,
    unsaved: RefCell<HashSet<GroupQueue>>,
    pub ends: QueueEnds,
}

impl Positions {
    /// A saved position beyond its queue's end is moved back to that end.
    pub fn load(store: &Store) -> uringlog::Result<Self> {
        let ends = QueueEnds::default();
        for queue in store.queues()? {
            ends.advance(&queue.topic, queue.queue, queue.max_offset);
        }
        let mut known = HashMap::new();
        let mut unsaved = HashSet::new();
        for saved in store.positions()? {
            let end = ends.get(&saved.topic, saved.queue);
            let key = (saved.group, saved.topic, saved.queue);
            if saved.position > end {
                let (group, topic, queue) = &key;
                tracing::warn!(
                    "group {group} was beyond the end of queue {topic}/{queue}; it goes on at {end}"
                );
                unsaved.insert(key.clone());
            }
            known.insert(key, saved.position.min(end));
        }
        Ok(Self { known: RefCell::new(known), unsaved: RefCell::new(unsaved), ends })
    }

    pub fn unsaved(&self) -> usize {
        self.unsaved.borrow().len()
    }
}

/// Saves what has changed, until `goes_on` says to stop. Only one task calls this, so an older position cannot
/// overwrite a newer. A position that cannot be saved is left for the next round, and does not hold up the others.
pub async fn save(node: &Node, goes_on: impl Fn() -> bool) -> Reply<()> {
    let Positions { known, unsaved, .. } = &node.positions;
    let mut result = Ok(());
    let mut keys = unsaved.take().into_iter();
    while let Some(key) = goes_on().then(|| keys.next()).flatten() {
        let Some(position) = known.borrow().get(&key).copied() else { continue };
        let (group, topic, queue) = key.clone();
        let save_one = move |store: &Store| store.save_position(&group, &topic, queue, position);
        if let Err(refusal) = node.on_store(&node.pools.saves, save_one).await {
            unsaved.borrow_mut().insert(key);
            result = Err(refusal);
        }
    }
    unsaved.borrow_mut().extend(keys);
    result
}

fn key(request: &Request) -> Reply<GroupQueue> {
    Ok((request.field("consumerGroup")?, request.field("topic")?, request.field("queueId")?))
}

/// For an update, and for a pull that carries one.
pub async fn update(request: &Request) -> Reply<()> {
    let key = key(request)?;
    let position = QueueOffset(request.field("commitOffset")?);
    let _in_order = request.peer().position_order.lock().await;
    check_within_queue(&request.node, &key.1, key.2, position).await?;
    let Positions { known, unsaved, .. } = &request.node.positions;
    let mut known = known.borrow_mut();
    if !known.contains_key(&key) {
        check_group(&key.0)?;
        request.node.topics.check(&key.1, key.2, Access::Read)?;
        if known.len() >= MAX_POSITIONS {
            return Err(Refusal::error(format_args!("there are {MAX_POSITIONS} positions already")));
        }
    }
    if known.insert(key.clone(), position) != Some(position) {
        unsaved.borrow_mut().insert(key);
    }
    Ok(())
}

/// A consumer's position usually lies within what it has pulled, and then the store need not be asked.
async fn check_within_queue(node: &Node, topic: &str, queue: u32, position: QueueOffset) -> Reply<()> {
    if position <= node.positions.ends.get(topic, queue) {
        return Ok(());
    }
    // An illegal name is refused here as in any other request.
    node.topics.peek(topic)?;
    let name = topic.to_owned();
    let read_end = move |store: &Store| Ok(store.reader(&name, queue, Start::Latest)?.position());
    let end = node.on_store(&node.pools.reads, read_end).await?;
    node.positions.ends.advance(topic, queue, end);
    if position > end {
        return Err(Refusal::error(format_args!(
            "position {position} is beyond the end of queue {topic}/{queue}, which is {end}"
        )));
    }
    Ok(())
}

pub async fn query(request: &Request) -> Reply {
    let key = key(request)?;
    let in_order = request.peer().position_order.lock().await;
    let mut position = request.node.positions.known.borrow().get(&key).copied();
    drop(in_order);
    if position.is_none() && request.optional("setZeroIfNotFound")? != Some(false) {
        let is_young = request.node.on_store(&request.node.pools.reads, move |store| {
            let mut reader = store.reader(&key.1, key.2, Start::Earliest)?;
            let is_near = |offset: u64| store.stats().written.0 - offset < YOUNG;
            Ok(reader.position().0 == 0 && reader.try_next()?.is_none_or(|first| is_near(first.offset().0)))
        });
        position = is_young.await?.then_some(QueueOffset(0));
    }
    Ok(position.map_or(Frame::new(status::QUERY_NOT_FOUND), |position| success().with("offset", position)))
}
