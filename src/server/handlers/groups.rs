//! Joining and leaving groups: RocketMQ's ClientManageProcessor.

use serde_json::Value;

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::rocketmq::remoting::codes::request::{HEARTBEAT, LIST_CONSUMERS};
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::lenient::Lenient;
use crate::rocketmq::topics::{Access, RETRY_PREFIX};
use crate::server::shared::Shared;
use crate::server::shared::access::{Right, Signer};
use crate::server::shared::groups::{
    Client, Consumer, Roles, Subscription, check_client_id, check_group_count,
};

/// The usual length of a client's id.
const CLIENT_ID_LEN: usize = 64;
/// The values of RocketMQ's enums, which some clients give by name and others by number.
const CONSUME_TYPES: [&str; 2] = ["CONSUME_ACTIVELY", "CONSUME_PASSIVELY"];
const MESSAGE_MODELS: [&str; 2] = ["BROADCASTING", "CLUSTERING"];
const STARTS: [&str; 6] = [
    "CONSUME_FROM_LAST_OFFSET",
    "CONSUME_FROM_LAST_OFFSET_AND_FROM_MIN_WHEN_BOOT_FIRST",
    "CONSUME_FROM_MIN_OFFSET",
    "CONSUME_FROM_MAX_OFFSET",
    "CONSUME_FROM_FIRST_OFFSET",
    "CONSUME_FROM_TIMESTAMP",
];

fn parse_consumer(data: &Value, signer: Option<Signer>) -> Consumer {
    Consumer {
        signer,
        subscriptions: data.list("subscriptionDataSet").iter().map(parse_subscription).collect(),
        is_push: data.one_of("consumeType", &CONSUME_TYPES) != Some(CONSUME_TYPES[0]),
        broadcasts: data.one_of("messageModel", &MESSAGE_MODELS) == Some(MESSAGE_MODELS[0]),
        starts_from: data.one_of("consumeFromWhere", &STARTS).unwrap_or(STARTS[0]),
    }
}

fn parse_subscription(data: &Value) -> Subscription {
    Subscription {
        topic: data.field("topic").unwrap_or_default(),
        expression: data.field("subString").unwrap_or_default(),
        expression_type: data.field("expressionType"),
        version: data.field("subVersion").unwrap_or(0),
    }
}

/// The work that a request takes, in the pacer's units, if it grows with the number of groups or members.
pub fn cost(shared: &Shared, request: &Request) -> Option<usize> {
    match request.frame.code {
        HEARTBEAT => Some(10 + request.frame.body.len() / 16),
        LIST_CONSUMERS => {
            let group = request.frame.text("consumerGroup")?;
            Some(10 + shared.groups.members().count(group) / 8)
        }
        _ => None,
    }
}

/// A heartbeat names the groups that a client is in. It takes effect whole, or not at all.
pub fn heartbeat(shared: &Shared, request: &Request) -> Reply {
    let body = request.json_body()?;
    let client: String = body.field("clientID").unwrap_or_default();
    let producer_data_set = body.list("producerDataSet");
    let consumer_data_set = body.list("consumerDataSet");
    check_client_id(&client)?;
    // The connection may have left its groups already, and nothing would remove it a second time.
    if request.peer().closing.is_cancelled() {
        return Err(ErrorResponse::system("the connection is closing"));
    }
    check_group_count(producer_data_set.len() + consumer_data_set.len())?;

    let about = Client {
        id: client.clone(),
        language: request.frame.language,
        version: request.frame.version,
        heard_ms: shared.now_ms(),
    };
    let mut roles = Roles { client: Some(about), ..Roles::default() };
    roles.signers.extend(request.signer.clone().map(|signer| (signer.name().to_owned(), signer)));
    let name_of = |data: &Value| data.field::<String>("groupName").unwrap_or_default();
    roles.producer_groups.extend(producer_data_set.iter().map(name_of));
    for data in consumer_data_set {
        let group = name_of(data);
        let consumer = parse_consumer(data, request.signer.clone());
        request.check_group(&group)?;
        consumer.subscriptions.iter().try_for_each(|it| request.check_topic(&it.topic, Right::Subscribe))?;
        roles.consumer_groups.insert(group, consumer);
    }
    let broadcasts = roles.consumer_groups.values().any(|consumer| consumer.broadcasts);
    let retry_topics = subscribed_retry_topics(shared, &roles);
    shared.groups.join(request.peer(), &client, roles)?;
    shared.is_in_routes.set(true);

    // A NameServer should have a retry topic's route before the first retry. If the topic cannot be created, the
    // heartbeat still succeeds, and each retry gets the error.
    for topic in retry_topics {
        if shared.topics.check(&topic, 0, Access::Read).is_ok() {
            shared.topics.create_if_absent(&topic, 0, None);
        }
    }
    // The client has joined all the same. So its other groups go on, and its pulls can be told the reason too.
    if broadcasts {
        check_broadcasting(shared)?;
    }
    Ok(success())
}

/// A broadcasting consumer keeps its positions to itself, so retention by consumption would delete what it has not read.
pub fn check_broadcasting(shared: &Shared) -> Reply<()> {
    if shared.store.direct().options().retention_consumed {
        let remark = "a broadcasting consumer cannot be served under --retention-consumed, which does not see its \
                      positions; use retention by age or size";
        return Err(ErrorResponse::new(status::NO_PERMISSION, remark));
    }
    Ok(())
}

fn subscribed_retry_topics(shared: &Shared, roles: &Roles) -> Vec<String> {
    let mut topics = Vec::new();
    for (group, consumer) in &roles.consumer_groups {
        let retry_topic = [RETRY_PREFIX, group].concat();
        if consumer.subscribes_to(&retry_topic) && shared.knows_group(group) {
            topics.push(retry_topic);
        }
    }
    topics
}

pub fn unregister(shared: &Shared, request: &Request) -> Reply {
    let connection = request.peer().id;
    if let Some(group) = request.frame.text("producerGroup") {
        shared.groups.remove_producer(connection, group);
    }
    if let Some(group) = request.frame.text("consumerGroup") {
        shared.groups.remove_consumer(connection, group);
        if request.check_group(group).is_ok() {
            shared.groups.members().stop_expecting(group, request.frame.text("clientID").unwrap_or_default());
        }
    }
    Ok(success())
}

pub async fn list_consumers(shared: &Shared, request: &Request) -> Reply {
    let group: String = request.field("consumerGroup")?;
    let _turn = request.take_turn().await?;
    request.permit.reserve(shared.groups.members().count(&group) * CLIENT_ID_LEN).await;
    // An empty list would make a client that has just reconnected give up its queues.
    let Some(clients) = shared.groups.members().client_list(&group) else {
        return Err(ErrorResponse::system(format_args!("group {group} has no consumer")));
    };
    Ok(success().with_body(format!(r#"{{"consumerIdList":{clients}}}"#)))
}

/// Succeeds if the subscription's filter is one that pulls can use.
pub fn check_subscription(request: &Request) -> Reply {
    parse_subscription(request.json_body()?.member("subscriptionData")).filter()?;
    Ok(success())
}
