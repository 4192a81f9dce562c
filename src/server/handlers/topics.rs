//! Looking up a topic's route, and creating or changing a topic.

use serde_json::{Value, json};

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::remoting::codes::status;
use crate::server::config::MAX_QUEUES;
use crate::server::state::topics::{TEMPLATE, Topic};
use crate::server::state::{Identity, State};

/// The attributes that ask for nothing beyond what every topic here can do.
const SUPPORTED_ATTRIBUTES: [&str; 4] =
    ["", "+message.type=NORMAL", "+message.type=FIFO", "+message.type=TRANSACTION"];

/// Answers as a NameServer would: the topic's queues are all on this server.
pub fn route(state: &State, request: &Request) -> Reply {
    let name: String = request.field("topic")?;
    let Identity { name: broker, cluster, address, has_name_servers } = &state.identity;
    if *has_name_servers {
        return Err(ErrorResponse::unsupported(
            status::NOT_SUPPORTED,
            "a route lookup at a node that has a NameServer",
        ));
    }
    let topic =
        if name == TEMPLATE { state.topics.template() } else { state.topics.get_or_default(&name)? };
    let route = json!({
        "brokerDatas": [{ "cluster": cluster, "brokerName": broker, "brokerAddrs": { "0": address } }],
        "queueDatas": [to_json(topic, "brokerName", broker)],
        "filterServerTable": {},
    });
    Ok(success().with_body(route.to_string()))
}

pub async fn create(state: &State, request: &Request) -> Reply {
    let topic = Topic {
        read_queues: request.field("readQueueNums")?,
        write_queues: request.field("writeQueueNums")?,
        perm: request.field("perm")?,
    };
    if topic.read_queues.max(topic.write_queues) > MAX_QUEUES || topic.perm > 7 {
        return Err(ErrorResponse::system(format_args!(
            "a topic has at most {MAX_QUEUES} queues, and a perm of at most 7"
        )));
    }
    let attributes = request.frame.text("attributes").unwrap_or_default();
    if !SUPPORTED_ATTRIBUTES.contains(&attributes) {
        return Err(ErrorResponse::unsupported(
            status::NOT_SUPPORTED,
            format_args!("a topic with {attributes}"),
        ));
    }
    state.topic_saver.set(request.field("topic")?, topic).await?;
    Ok(success())
}

/// A topic as routes and registrations have it. The two differ only in one field, which holds `name`.
pub fn to_json(topic: Topic, name_field: &str, name: &str) -> Value {
    json!({
        name_field: name,
        "readQueueNums": topic.read_queues,
        "writeQueueNums": topic.write_queues,
        "perm": topic.perm,
        "topicSysFlag": 0,
    })
}
