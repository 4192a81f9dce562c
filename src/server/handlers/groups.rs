//! Joining and leaving groups: RocketMQ's ClientManageProcessor.

use serde::Deserialize;

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::remoting::codes::request::{HEARTBEAT, LIST_CONSUMERS};
use crate::server::state::State;
use crate::server::state::groups::{Roles, Subscription, check_client_id, check_group_count};
use crate::server::state::topics::{Access, RETRY_PREFIX};

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Heartbeat {
    #[serde(rename = "clientID")]
    client: String,
    producer_data_set: Vec<GroupData>,
    consumer_data_set: Vec<GroupData>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct GroupData {
    group_name: String,
    subscription_data_set: Vec<SubscriptionData>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct SubscriptionData {
    topic: String,
    sub_string: String,
    expression_type: Option<String>,
    sub_version: i64,
}

impl From<SubscriptionData> for Subscription {
    fn from(data: SubscriptionData) -> Self {
        let SubscriptionData { topic, sub_string, expression_type, sub_version } = data;
        Self { topic, expression: sub_string, expression_type, version: sub_version }
    }
}

/// The work that a request takes, in the pacer's units, if it grows with the number of groups or members.
pub fn cost(state: &State, request: &Request) -> Option<usize> {
    match request.frame.code {
        HEARTBEAT => Some(10 + request.frame.body.len() / 16),
        LIST_CONSUMERS => {
            let group = request.frame.text("consumerGroup")?;
            Some(10 + state.groups.members().count(group) / 8)
        }
        _ => None,
    }
}

/// A heartbeat names the groups that a client is in. It takes effect whole, or not at all.
pub fn heartbeat(state: &State, request: &Request) -> Reply {
    let Heartbeat { client, producer_data_set, consumer_data_set } = request.json_body()?;
    check_client_id(&client)?;
    // The connection may have left its groups already, and nothing would remove it a second time.
    if request.peer().closing.is_cancelled() {
        return Err(ErrorResponse::system("the connection is closing"));
    }
    check_group_count(producer_data_set.len() + consumer_data_set.len())?;

    let mut roles = Roles::default();
    for group in producer_data_set {
        roles.producer_groups.insert(group.group_name);
    }
    for group in consumer_data_set {
        let subscriptions = group.subscription_data_set.into_iter().map(Subscription::from).collect();
        roles.consumer_groups.insert(group.group_name, subscriptions);
    }
    let retry_topics = subscribed_retry_topics(&roles);
    state.groups.join(request.peer().id, &client, roles)?;

    // A NameServer should have a retry topic's route before the first retry. If the topic cannot be created, the
    // heartbeat still succeeds, and each retry gets the error.
    for topic in retry_topics {
        if state.topics.check(&topic, 0, Access::Read).is_ok() {
            state.topics.create_if_absent(&topic);
        }
    }
    Ok(success())
}

fn subscribed_retry_topics(roles: &Roles) -> Vec<String> {
    let mut topics = Vec::new();
    for (group, subscriptions) in &roles.consumer_groups {
        let retry_topic = [RETRY_PREFIX, group].concat();
        if subscriptions.iter().any(|subscription| subscription.topic == retry_topic) {
            topics.push(retry_topic);
        }
    }
    topics
}

pub fn unregister(state: &State, request: &Request) -> Reply {
    let connection = request.peer().id;
    if let Some(group) = request.frame.text("producerGroup") {
        state.groups.remove_producer(connection, group);
    }
    if let Some(group) = request.frame.text("consumerGroup") {
        state.groups.remove_consumer(connection, group);
    }
    Ok(success())
}

pub async fn list_consumers(state: &State, request: &Request) -> Reply {
    let group: String = request.field("consumerGroup")?;
    let _reserved = request.reserve_large_response().await?;
    // An empty list would make a client that has just reconnected give up its queues.
    let Some(clients) = state.groups.members().client_list(&group) else {
        return Err(ErrorResponse::system(format_args!("group {group} has no consumer")));
    };
    Ok(success().with_body(format!(r#"{{"consumerIdList":{clients}}}"#)))
}

/// Succeeds if the subscription's filter is one that pulls can use.
pub fn check_subscription(request: &Request) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Body {
        subscription_data: SubscriptionData,
    }
    let body: Body = request.json_body()?;
    Subscription::from(body.subscription_data).filter()?;
    Ok(success())
}
