//! The leases by which an orderly consumer has a queue to itself.
//!
//! A lease outlives its connection, since the consumer may still be at work. It does not outlive the server.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::codes::request::LOCK_QUEUES;
use super::groups::{check_client, check_group};
use super::positions::GroupQueue;
use super::requests::{Reply, Request, success};
use super::topics::Access;

/// Clients renew theirs every 20 s, and stop consuming after 30 s without that.
const LEASE: Duration = Duration::from_secs(60);
const MAX_LEASES: usize = 1 << 16;

/// Each lease's client, and its end.
#[derive(Debug, Default)]
pub struct Locks(RefCell<BTreeMap<GroupQueue, (String, Instant)>>);

#[derive(Debug, Deserialize)]
#[serde(rename_all = "camelCase")]
struct Body {
    consumer_group: String,
    client_id: String,
    mq_set: Vec<Queue>,
}

#[derive(Debug, Deserialize, Serialize)]
#[serde(rename_all = "camelCase")]
struct Queue {
    topic: String,
    broker_name: String,
    queue_id: u32,
}

impl Locks {
    /// Whether the group consumes in order.
    pub fn is_used_by(&self, group: &str) -> bool {
        let leases = self.0.borrow();
        leases.range((group.to_owned(), String::new(), 0)..).next().is_some_and(|(key, _)| key.0 == group)
    }

    pub fn expire(&self) {
        let now = Instant::now();
        self.0.borrow_mut().retain(|_, (_, end)| *end > now);
    }
}

pub fn lock_or_unlock(request: &Request) -> Reply {
    let Body { consumer_group, client_id, mut mq_set } = request.json_body()?;
    check_group(&consumer_group).and(check_client(&client_id))?;
    let (mut leases, now) = (request.node.locks.0.borrow_mut(), Instant::now());
    mq_set.retain(|queue| {
        let key = (consumer_group.clone(), queue.topic.clone(), queue.queue_id);
        let is_free = match leases.get(&key) {
            Some((holder, end)) => *holder == client_id || *end <= now,
            None => {
                leases.len() < MAX_LEASES
                    && request.node.topics.check(&queue.topic, queue.queue_id, Access::Read).is_ok()
            }
        };
        match is_free {
            true if request.frame.code == LOCK_QUEUES => {
                drop(leases.insert(key, (client_id.clone(), now + LEASE)))
            }
            true => drop(leases.remove(&key)),
            false => {}
        }
        is_free
    });
    Ok(success().with_body(json!({ "lockOKMQSet": mq_set }).to_string()))
}
