//! The leases by which an orderly consumer has a queue to itself.
//!
//! A lease outlives its connection, since the consumer may still be at work. It outlives the server too:
//! its holder is in the log before it is granted, and the next server takes it as just renewed.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::groups::GroupQueue;
use super::rows::{self, Rows};
use super::topics::Topics;
use crate::rocketmq::topics::Access;

/// Clients renew a lease every 20 s, and stop consuming if they could not for 30 s.
const LEASE_TIME: Duration = Duration::from_secs(60);
const MAX_LEASES: usize = 1 << 16;
const ROW: &str = "lease/";

#[derive(Debug)]
pub struct Locks {
    topics: Rc<Topics>,
    rows: Rc<Rows>,
    leases: RefCell<BTreeMap<GroupQueue, Lease>>,
}

#[derive(Debug)]
struct Lease {
    client: String,
    expires: Instant,
}

impl Lease {
    fn new(client: &str) -> Self {
        Self { client: client.to_owned(), expires: Instant::now() + LEASE_TIME }
    }
}

fn row_of(GroupQueue { group, topic, queue }: &GroupQueue) -> String {
    format!("{ROW}{group}/{topic}/{queue}")
}

fn parse_row(name: &str) -> Option<GroupQueue> {
    let (group, rest) = name.split_once('/')?;
    let (topic, queue) = rest.rsplit_once('/')?;
    Some(GroupQueue { group: group.to_owned(), topic: topic.to_owned(), queue: queue.parse().ok()? })
}

impl Locks {
    pub fn new(topics: Rc<Topics>, rows: Rc<Rows>, saved: &BTreeMap<String, Vec<u8>>) -> Self {
        let leases =
            rows::under(saved, ROW).filter_map(|(name, client)| Some((parse_row(name)?, Lease::new(client))));
        Self { topics, rows, leases: RefCell::new(leases.collect()) }
    }

    /// Takes or renews a lease, and returns whether it could. The rows must be saved before the client is told.
    pub fn lock(&self, key: GroupQueue, client: &str) -> bool {
        if !self.is_available(&key, client) {
            return false;
        }
        let mut leases = self.leases.borrow_mut();
        if leases.get(&key).is_none_or(|lease| lease.client != client) {
            self.rows.set(row_of(&key), Some(client));
        }
        leases.insert(key, Lease::new(client));
        debug_assert!(leases.len() <= MAX_LEASES);
        true
    }

    /// Ends a lease unless another client holds it, and returns whether the queue can now be locked.
    pub fn unlock(&self, key: &GroupQueue, client: &str) -> bool {
        if !self.is_available(key, client) {
            return false;
        }
        if self.leases.borrow_mut().remove(key).is_some() {
            self.rows.set(row_of(key), None);
        }
        true
    }

    /// Whether the group has a lease, which shows that it consumes in order.
    pub fn is_used_by(&self, group: &str) -> bool {
        let first_possible = GroupQueue { group: group.to_owned(), topic: String::new(), queue: 0 };
        let leases = self.leases.borrow();
        leases.range(first_possible..).next().is_some_and(|(key, _)| key.group == group)
    }

    pub fn remove_expired(&self) {
        let now = Instant::now();
        self.leases.borrow_mut().retain(|key, lease| {
            let has_expired = lease.expires <= now;
            if has_expired {
                self.rows.set(row_of(key), None);
            }
            !has_expired
        });
    }

    fn is_available(&self, key: &GroupQueue, client: &str) -> bool {
        let leases = self.leases.borrow();
        match leases.get(key) {
            Some(lease) => lease.client == client || lease.expires <= Instant::now(),
            None => {
                leases.len() < MAX_LEASES && self.topics.check(&key.topic, key.queue, Access::Read).is_ok()
            }
        }
    }
}
