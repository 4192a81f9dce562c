//! The leases by which an orderly consumer has a queue to itself.
//!
//! A lease outlives its connection, since the consumer may still be at work. It does not outlive the server.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use super::groups::GroupQueue;
use super::topics::Topics;
use crate::rocketmq::topics::Access;

/// Clients renew a lease every 20 s, and stop consuming if they could not for 30 s.
const LEASE_TIME: Duration = Duration::from_secs(60);
const MAX_LEASES: usize = 1 << 16;

#[derive(Debug)]
pub struct Locks {
    topics: Rc<Topics>,
    leases: RefCell<BTreeMap<GroupQueue, Lease>>,
}

#[derive(Debug)]
struct Lease {
    client: String,
    expires: Instant,
}

impl Locks {
    pub fn new(topics: Rc<Topics>) -> Self {
        Self { topics, leases: RefCell::default() }
    }

    /// Takes or renews a lease, and returns whether it could.
    pub fn lock(&self, key: GroupQueue, client: &str) -> bool {
        if !self.is_available(&key, client) {
            return false;
        }
        let mut leases = self.leases.borrow_mut();
        leases.insert(key, Lease { client: client.to_owned(), expires: Instant::now() + LEASE_TIME });
        debug_assert!(leases.len() <= MAX_LEASES);
        true
    }

    /// Ends a lease unless another client holds it, and returns whether the queue can now be locked.
    pub fn unlock(&self, key: &GroupQueue, client: &str) -> bool {
        if !self.is_available(key, client) {
            return false;
        }
        self.leases.borrow_mut().remove(key);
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
        self.leases.borrow_mut().retain(|_, lease| lease.expires > now);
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
