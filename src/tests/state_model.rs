//! The model of the state that is not a message: positions, producers' numbers, deletions and timers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fastrand::Rng;

use super::support::*;
use crate::format::state::Change;
use crate::{LogOffset, Message, Receipt, Result, Start, Store, Ticket};

/// Deliveries come when they will, so this topic is left out of the model of messages.
pub const TIMED: &str = "timed";
pub const GROUPS: [&str; 2] = ["h0", "h1"];
pub const PRODUCERS: [&str; 2] = ["p0", "p 1"];
const YEAR_MS: i64 = 366 * 24 * 3600 * 1000;

#[derive(Clone, Debug)]
pub enum Event {
    Saved { group: &'static str, topic: &'static str, queue: u32, position: u64 },
    Numbered { producer: &'static str, sequence: u64, queue_offset: u64 },
    GroupDeleted(&'static str),
    TopicDeleted(&'static str),
    Timed { body: u64, due_ms: i64, is_far: bool },
    Cancelled(u64),
}

/// Each event with the log offset of its append.
#[derive(Clone, Debug, Default)]
pub struct StateModel(pub Vec<(u64, Event)>);

fn now_ms() -> i64 {
    crate::clock::Clock::default().now_ms()
}

impl StateModel {
    pub fn before(&self, end: u64) -> Self {
        Self(self.0.iter().filter(|(offset, _)| *offset < end).cloned().collect())
    }

    pub fn deleted_before(&self, topic: &str) -> u64 {
        let deletions =
            self.0.iter().filter(|(_, event)| matches!(event, Event::TopicDeleted(name) if *name == topic));
        deletions.map(|(offset, _)| *offset).next_back().unwrap_or(0)
    }

    /// A producer's last sequence number, and the log offset and queue offset of that append.
    pub fn last_of(&self, name: &str) -> Option<(u64, u64, u64)> {
        self.0.iter().rev().find_map(|(offset, event)| match *event {
            Event::Numbered { producer, sequence, queue_offset } if producer == name => {
                Some((sequence, *offset, queue_offset))
            }
            _ => None,
        })
    }

    /// The timers that are not cancelled, by their offsets.
    fn timers(&self) -> BTreeMap<u64, (u64, i64, bool)> {
        let mut timers = BTreeMap::new();
        for (offset, event) in &self.0 {
            match *event {
                Event::Timed { body, due_ms, is_far } => timers.insert(*offset, (body, due_ms, is_far)),
                Event::Cancelled(offset) => timers.remove(&offset),
                _ => None,
            };
        }
        timers
    }

    /// Makes one random append that holds no ordinary message.
    pub fn append(&mut self, store: &Store, rng: &mut Rng) -> Result<Ticket> {
        let far: Vec<u64> =
            self.timers().into_iter().filter(|(_, timer)| timer.2).map(|(offset, _)| offset).collect();
        let (ticket, event) = match (rng.u8(..10), rng.choice(far)) {
            (0, _) => {
                let group = rng.choice(GROUPS).unwrap();
                (store.append_change(Change::GroupDeleted { group })?, Event::GroupDeleted(group))
            }
            (1, _) => {
                let topic = rng.choice(["BB", "rare"]).unwrap();
                (
                    store.append_change(Change::TopicDeleted { topic, before: None })?,
                    Event::TopicDeleted(topic),
                )
            }
            (2 | 3, Some(offset)) => (store.cancel(LogOffset(offset))?, Event::Cancelled(offset)),
            _ => {
                let (body, is_far) = (rng.u64(..), rng.bool());
                let due_ms = now_ms() + if is_far { YEAR_MS } else { rng.i64(0..8) };
                let ticket = store.append(Message::new(TIMED, &body.to_be_bytes()).deliver_at_ms(due_ms))?;
                (ticket, Event::Timed { body, due_ms, is_far })
            }
        };
        self.0.push((ticket.offset().0, event));
        Ok(ticket)
    }

    /// `append_at` gives the messages of the append at a log offset.
    pub fn check<'a>(&self, store: &Store, append_at: impl Fn(u64) -> Vec<Message<'a>>) {
        let mut positions = BTreeMap::new();
        for (_, event) in &self.0 {
            match *event {
                Event::Saved { group, topic, queue, position } => {
                    _ = positions.insert((group, topic, queue), position)
                }
                Event::GroupDeleted(group) => positions.retain(|key, _| key.0 != group),
                Event::TopicDeleted(topic) => positions.retain(|key, _| key.1 != topic),
                _ => {}
            }
        }
        let saved = store.positions().unwrap();
        let saved = saved.iter().filter(|saved| GROUPS.contains(&&*saved.group));
        let saved = saved.map(|saved| ((&*saved.group, &*saved.topic, saved.queue), saved.position.0));
        assert_eq!(saved.collect::<BTreeMap<_, _>>(), positions);

        for producer in PRODUCERS {
            let last = self.last_of(producer);
            assert_eq!(store.last_sequence(producer).unwrap(), last.map(|last| last.0));
            if let Some((sequence, offset, queue_offset)) =
                last.filter(|_| store.recovery().is_some() && !store.is_replica())
            {
                let other = store.append(Message::new("Aa", "other").numbered(producer, sequence));
                let error = other.unwrap_err();
                assert_eq!(error.kind(), crate::ErrorKind::Conflict, "{error}");
                let mut messages = append_at(offset);
                messages[0] = messages[0].clone().numbered(producer, sequence);
                let is_deleted = self.0.iter().any(|(at, event)| {
                    *at > offset
                        && messages
                            .iter()
                            .any(|it| matches!(event, Event::TopicDeleted(topic) if *topic == it.topic))
                });
                let retry = store.append_atomic(&messages, &[]).and_then(Ticket::wait);
                let found =
                    retry.map(|Receipt { offset, queue_offset, .. }| (offset.0, queue_offset.map(|it| it.0)));
                // A rebuild cannot tell the queue offset of a record that has been thinned.
                let is_forgotten = matches!(found, Ok((_, None))) && store.read(LogOffset(offset)).is_err();
                let stored = (offset, Some(queue_offset).filter(|_| !is_forgotten));
                let expected = if is_deleted { Err(crate::ErrorKind::Conflict) } else { Ok(stored) };
                assert_eq!(found.map_err(|error| error.kind()), expected);
            }
        }
        self.check_deliveries(store);
    }

    /// What has been delivered was scheduled, is there once, and was not early. Returns how many there have been.
    fn check_deliveries(&self, store: &Store) -> u64 {
        let due: BTreeMap<u64, i64> =
            self.timers().into_values().map(|(body, due_ms, _)| (body, due_ms)).collect();
        let mut reader = store.reader(TIMED, 0, Start::Earliest).unwrap();
        let mut seen = BTreeSet::new();
        while let Some(record) = reader.try_next().unwrap() {
            let body = u64::from_be_bytes(record.body().try_into().unwrap());
            assert!(record.store_ms() >= due[&body] && seen.insert(body));
        }
        reader.position().0
    }

    /// Opens the store two years later, when every timer must be delivered exactly once.
    pub fn check_later(&self, dir: &Path) {
        let store = Store::open(dir, Clock::attach(inspecting(), now_ms() + 2 * YEAR_MS).0).unwrap();
        eventually("all timers are delivered", || store.stats().waiting == 0);
        store.flush().unwrap();
        assert_eq!(self.check_deliveries(&store), self.timers().len() as u64);
        store.close().unwrap();
    }
}
