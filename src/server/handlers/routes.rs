//! What a NameServer answers. A server that has none answers it too, with itself as the only node.

use serde_json::{Value, json};

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::remoting::codes::request::{CLUSTER_INFO, LIST_TOPICS, ROUTE};
use crate::remoting::codes::status;
use crate::server::state::topics::TEMPLATE;
use crate::server::state::{Identity, State};

pub async fn answer(state: &State, request: &Request) -> Reply {
    let Identity { name, cluster, has_name_servers, .. } = &state.identity;
    if *has_name_servers {
        return Err(ErrorResponse::unsupported(
            status::NOT_SUPPORTED,
            "a route lookup at a node that has a NameServer",
        ));
    }
    let body = match request.frame.code {
        ROUTE => route(state, &request.field::<String>("topic")?)?,
        CLUSTER_INFO => {
            json!({ "brokerAddrTable": { name: broker(state) }, "clusterAddrTable": { cluster: [name] } })
        }
        LIST_TOPICS => {
            let _reserved = request.reserve_large_response().await?;
            json!({ "topicList": Vec::from_iter(state.topics.settings().topics.keys()) })
        }
        // A tool deletes a topic here after it has done so in the broker, which has taken the route along.
        // It also deletes the topic's key in a NameServer's table, and we keep none.
        _ => return Ok(success()),
    };
    Ok(success().with_body(body.to_string()))
}

fn route(state: &State, name: &str) -> Reply<Value> {
    let topic = match name {
        TEMPLATE => state.topics.template().map_or_else(|| state.topics.get(name), Ok)?,
        _ => state.topics.offer(name)?,
    };
    let queues = json!({
        "brokerName": state.identity.name,
        "readQueueNums": topic.read_queues,
        "writeQueueNums": topic.write_queues,
        "perm": topic.perm,
        "topicSysFlag": topic.sys_flag,
    });
    Ok(json!({ "brokerDatas": [broker(state)], "queueDatas": [queues], "filterServerTable": {} }))
}

fn broker(state: &State) -> Value {
    let Identity { name, cluster, address, .. } = &state.identity;
    json!({ "cluster": cluster, "brokerName": name, "brokerAddrs": { "0": address } })
}
