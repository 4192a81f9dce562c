//! The messages that a broker's pop consumers hold and have not acknowledged.
//!
//! A broker's position passes a message when that is popped. It notes each pop as a checkpoint, and each acknowledgement too.
//! Both wait as timers until the lease ends, and then go to its revive topic, where it matches them up.

use std::collections::{BTreeMap, HashSet};

use serde_json::Value;

use super::broker_files::Tables;
use super::last_seen::LastSeen;
use super::queues::{REAL_QUEUE, REAL_TOPIC, for_each};
use crate::rocketmq::remoting::lenient::{self, Lenient};
use crate::store::jobs::Handle;
use crate::{LogOffset, Position, QueueInfo, QueueOffset, Record, Result, Store};

const REVIVE_PREFIX: &str = "rmq_sys_REVIVE_LOG_";
const REVIVE_GROUP: &str = "CID_RMQ_SYS_REVIVE_GROUP";

/// A group, a topic and a queue.
type Place = (String, String, u32);

#[derive(Default)]
struct Leases {
    /// Each with its pop time.
    popped: BTreeMap<Place, Vec<(i64, Handle)>>,
    /// Each with its offset and its pop time.
    acknowledged: HashSet<(Place, u64, i64)>,
    unreadable: u64,
}

/// Whether a timer message is a checkpoint or an acknowledgement.
pub fn is_note(timer: &Record) -> bool {
    timer.property(REAL_TOPIC).is_some_and(|topic| topic.starts_with(REVIVE_PREFIX))
}

/// Makes the leases ours, in the queues whose positions have just been taken over. `timers` are the notes that still wait.
/// Returns how many leases there were, and how many notes could not be read.
pub fn take(
    store: &Store,
    tables: &Tables,
    seen: &LastSeen,
    queues: &[QueueInfo],
    timers: &[LogOffset],
) -> Result<(u64, u64)> {
    let mut leases = Leases::default();
    let mut add = |record: Record| {
        if record.offset().0 >= seen.handed_back_before && leases.add(&record).is_none() {
            leases.unreadable += 1;
        }
        Ok(())
    };
    for queue in revive_queues(queues) {
        // This position is that of the last note which the broker has dealt with.
        let from =
            tables.position(&queue.topic, REVIVE_GROUP, queue.queue).map_or(0, |last| last.saturating_add(1));
        for_each(store, &queue.topic, queue.queue, from, &mut add)?;
    }
    timers.iter().try_for_each(|&offset| add(store.read(offset)?))?;

    let mut count = 0;
    for (place @ (group, topic, id), popped) in &leases.popped {
        let Some(queue) = queues.iter().find(|queue| (&queue.topic, queue.queue) == (topic, *id)) else {
            continue;
        };
        let brokers = tables
            .position(topic, group, *id)
            .filter(|&it| seen.tables.position(topic, group, *id) != Some(it));
        let next = brokers.map(|position| queue.max_offset.min(QueueOffset(position)));
        let Some(next) =
            next.filter(|&next| store.position(group, topic, *id).is_ok_and(|ours| ours == Some(next)))
        else {
            continue;
        };
        let is_open = |(pop_ms, handle): &&(i64, Handle)| {
            (queue.min_offset.0..next.0).contains(&handle.offset)
                && !leases.acknowledged.contains(&(place.clone(), handle.offset, *pop_ms))
        };
        // Of two leases on one message, the later counts.
        let open: BTreeMap<u64, Handle> =
            popped.iter().filter(is_open).map(|(_, it)| (it.offset, it.clone())).collect();
        count += open.len() as u64;
        store.adopt_leases(Position::new(group, topic, *id, next), &Vec::from_iter(open.into_values()))?;
    }
    Ok((count, leases.unreadable))
}

/// Makes the tables say that the broker has dealt with its revive topic.
pub fn skip_taken(tables: &mut Tables, queues: &[QueueInfo]) {
    for queue in revive_queues(queues).filter(|queue| queue.max_offset.0 > 0) {
        let positions = tables.positions.entry(format!("{}@{REVIVE_GROUP}", queue.topic)).or_default();
        positions.insert(queue.queue, queue.max_offset.0 - 1);
    }
}

fn revive_queues(queues: &[QueueInfo]) -> impl Iterator<Item = &QueueInfo> {
    queues.iter().filter(|queue| queue.topic.starts_with(REVIVE_PREFIX))
}

impl Leases {
    fn add(&mut self, record: &Record) -> Option<()> {
        let note: Value = lenient::parse(record.body()).ok()?;
        let place: Place = (note.field("c")?, note.field("t")?, note.field("q")?);
        let pop_ms: i64 = note.field("pt")?;
        let numbers =
            |name: &str| note.member(name).as_array().into_iter().flatten().filter_map(Value::as_u64);
        if record.tag()? != "ck" {
            let offsets = numbers("aol").chain(note.field("ao").filter(|_| record.tag() == Some("ack")));
            self.acknowledged.extend(offsets.map(|offset| (place.clone(), offset, pop_ms)));
            return Some(());
        }
        // A client's handle has the revive queue where ours has the token.
        let token = record.property(REAL_QUEUE).and_then(|id| id.parse().ok()).unwrap_or(record.queue());
        let until_ms = pop_ms.checked_add(note.field("it")?)?;
        let (first, done): (u64, i32) = (note.field("so")?, note.field("bm").unwrap_or(0));
        let mut distances = Vec::from_iter(numbers("d"));
        if distances.is_empty() {
            distances.extend(0..note.field::<u64>("n")?.min(i32::BITS.into()));
        }
        for (bit, distance) in (0..).zip(distances) {
            if done.checked_shr(bit).unwrap_or(0) & 1 == 0 {
                let (topic, queue, offset) = (place.1.clone(), place.2, first.checked_add(distance)?);
                self.popped
                    .entry(place.clone())
                    .or_default()
                    .push((pop_ms, Handle { topic, queue, offset, token, until_ms }));
            }
        }
        Some(())
    }
}
