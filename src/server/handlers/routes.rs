//! What a NameServer answers. A server that has none answers it too, with itself as the only node.

use std::net::SocketAddr;

use serde_json::{Value, json};

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::rocketmq::remoting::codes::request::{CLUSTER_INFO, LIST_TOPICS, ROUTE, SYSTEM_NAMES};
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::frame::Frame;
use crate::rocketmq::topics::{ABANDONED, Access, DEAD_LETTER_PREFIX, RETRY_PREFIX, TEMPLATE, TRACES};
use crate::server::shared::{Identity, Shared};
use crate::sync::lock;

pub async fn answer(shared: &Shared, request: &Request) -> Reply {
    let Identity { name, cluster, address, has_name_servers, .. } = &shared.identity;
    if *has_name_servers {
        return Err(ErrorResponse::unsupported(
            status::NOT_SUPPORTED,
            "a route lookup at a node that has a NameServer",
        ));
    }
    let body = match request.frame.code {
        ROUTE => route(shared, &request.field::<String>("topic")?)?,
        CLUSTER_INFO => {
            json!({ "brokerAddrTable": { name: broker(shared, name, *address) }, "clusterAddrTable": { cluster: [name] } })
        }
        LIST_TOPICS => {
            let _reserved = request.reserve_large_response().await?;
            json!({ "topicList": Vec::from_iter(shared.topics.settings().topics.keys()) })
        }
        SYSTEM_NAMES => json!({ "topicList": [cluster, name], "brokerAddr": address }),
        // A tool deletes a topic here after it has done so in the broker, which has taken the route along.
        // It also deletes the topic's key in a NameServer's table, and we keep none.
        _ => return Ok(success()),
    };
    Ok(success().with_body(body.to_string()))
}

/// The topics that tools list apart from the users' own.
pub fn system_topics() -> Frame {
    success().with_body(json!({ "topicList": [TEMPLATE, ABANDONED, TRACES] }).to_string())
}

fn route(shared: &Shared, name: &str) -> Reply<Value> {
    let topic = match name {
        TEMPLATE => shared.topics.template().map_or_else(|| shared.topics.get(name), Ok)?,
        _ => shared.topics.offer(name)?,
    };
    shared.is_in_routes.set(true);
    let Identity { name: own_name, address, leadership, .. } = &shared.identity;
    let queues = |name: &str, read_queues: u32, perm: u32| {
        json!({
            "brokerName": name,
            "readQueueNums": read_queues,
            "writeQueueNums": topic.write_queues,
            "perm": perm,
            "topicSysFlag": topic.sys_flag,
        })
    };
    let mut all_brokers = vec![broker(shared, own_name, *address)];
    let mut all_queues = vec![queues(own_name, topic.read_queues, topic.perm)];
    // A client asks for a new route only every 30 s, but it tries another broker at once when a send fails. So each
    // other node of a cluster can appear as a broker that has the same queues, for writing only.
    let is_for_producers =
        !name.starts_with(RETRY_PREFIX) && !name.starts_with(DEAD_LETTER_PREFIX) && name != TEMPLATE;
    let is_spread = shared.config.spread_sends && is_for_producers && topic.perm & Access::Write as u32 != 0;
    let others =
        leadership.iter().filter(|_| is_spread).flat_map(|leadership| lock(&leadership.others).clone());
    for (number, address) in (2..).zip(others) {
        let alias = format!("{own_name}-{number}");
        all_brokers.push(broker(shared, &alias, address));
        all_queues.push(queues(&alias, 0, Access::Write as u32));
    }
    Ok(json!({ "brokerDatas": all_brokers, "queueDatas": all_queues, "filterServerTable": {} }))
}

fn broker(shared: &Shared, name: &str, address: SocketAddr) -> Value {
    json!({ "cluster": shared.identity.cluster, "brokerName": name, "brokerAddrs": { "0": address } })
}
