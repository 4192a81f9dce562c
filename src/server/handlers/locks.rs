//! Locking and unlocking queues, which orderly consumers do.

use serde::{Deserialize, Serialize};
use serde_json::json;

use super::request::Request;
use super::response::{Reply, success};
use crate::remoting::codes::request::LOCK_QUEUES;
use crate::server::state::State;
use crate::server::state::groups::{GroupQueue, check_client_id, check_consumer_group};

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

/// The response lists the queues for which it worked.
pub fn lock_or_unlock(state: &State, request: &Request) -> Reply {
    let Body { consumer_group, client_id, mq_set } = request.json_body()?;
    check_consumer_group(&consumer_group)?;
    check_client_id(&client_id)?;
    let mut granted = Vec::new();
    for queue in mq_set {
        let key =
            GroupQueue { group: consumer_group.clone(), topic: queue.topic.clone(), queue: queue.queue_id };
        let is_granted = if request.frame.code == LOCK_QUEUES {
            state.locks.lock(key, &client_id)
        } else {
            state.locks.unlock(&key, &client_id)
        };
        if is_granted {
            granted.push(queue);
        }
    }
    Ok(success().with_body(json!({ "lockOKMQSet": granted }).to_string()))
}
