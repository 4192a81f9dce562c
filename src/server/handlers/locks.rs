//! Locking and unlocking queues, which orderly consumers do.

use serde_json::json;

use super::request::Request;
use super::response::{Reply, success};
use crate::ErrorKind;
use crate::rocketmq::remoting::codes::request::LOCK_QUEUES;
use crate::rocketmq::remoting::lenient::Lenient;
use crate::server::shared::access::Right;
use crate::server::shared::groups::{GroupQueue, check_client_id, check_consumer_group};
use crate::server::shared::{ServeError, Shared};

/// The response lists the queues for which it worked.
pub async fn lock_or_unlock(shared: &Shared, request: &Request) -> Reply {
    let body = request.json_body()?;
    let consumer_group: String = body.field("consumerGroup").unwrap_or_default();
    let client_id: String = body.field("clientId").unwrap_or_default();
    request.check_group(&consumer_group)?;
    check_consumer_group(&consumer_group)?;
    check_client_id(&client_id)?;
    let mut granted = Vec::new();
    for queue in body.list("mqSet") {
        let Some((topic, id)) = queue.field::<String>("topic").zip(queue.field::<u32>("queueId")) else {
            continue;
        };
        if request.check_topic(&topic, Right::Subscribe).is_err() {
            continue;
        }
        let key = GroupQueue { group: consumer_group.clone(), topic: topic.clone(), queue: id };
        let is_granted = if request.frame.code == LOCK_QUEUES {
            shared.locks.lock(key, &client_id)
        } else {
            shared.locks.unlock(&key, &client_id)
        };
        if is_granted {
            granted.push(json!({ "topic": topic, "brokerName": queue.member("brokerName"), "queueId": id }));
        }
    }
    match shared.rows.save().await {
        // Consumers must go on, since that is what lets retention make room.
        Err(ServeError::Store(error)) if error.kind() == ErrorKind::NoSpace => {}
        saved => saved?,
    }
    Ok(success().with_body(json!({ "lockOKMQSet": granted }).to_string()))
}
