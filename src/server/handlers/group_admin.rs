//! What operators ask about groups: their settings, and who is connected.

use std::collections::BTreeSet;

use serde_json::{Map, Value, json};

use super::request::Request;
use super::response::{ErrorResponse, Reply, success};
use crate::rocketmq::remoting::codes::status;
use crate::rocketmq::remoting::lenient::Lenient;
use crate::rocketmq::topics::Group;
use crate::server::net::ConnectionId;
use crate::server::shared::groups::check_consumer_group;
use crate::server::shared::topics::Edit;
use crate::server::shared::{Shared, Work};
use crate::{ErrorKind, Store};

/// A group's settings are stored as they come.
const MAX_SETTINGS: usize = 16 << 10;

pub async fn set(shared: &Shared, request: &Request) -> Reply {
    if request.frame.body.len() > MAX_SETTINGS {
        return Err(ErrorResponse::system(format_args!("a group's settings may have {MAX_SETTINGS} bytes")));
    }
    let settings = request.json_body()?;
    let name: String = settings.field("groupName").unwrap_or_default();
    check_consumer_group(&name)?;
    shared.topic_saver.edit(Edit::Group(name, Some(Group(settings)))).await?;
    Ok(success())
}

/// The proxy asks for this before it serves a consumer.
pub fn config(shared: &Shared, request: &Request) -> Reply {
    let name: String = request.field("group")?;
    check_consumer_group(&name)?;
    if !shared.knows_group(&name) {
        return Err(ErrorResponse::new(status::GROUP_NOT_EXIST, format_args!("group {name} does not exist")));
    }
    Ok(success().with_body(shared.topics.group(&name).to_config(&name).to_string()))
}

/// As in a broker, the group's positions stay unless the request asks otherwise.
pub async fn delete(shared: &Shared, request: &Request) -> Reply {
    let name: String = request.field("groupName")?;
    check_consumer_group(&name)?;
    if request.optional("cleanOffset").unwrap_or(false) {
        shared.positions.forget(|key| key.group == name);
        shared.jobs.forget_group(&name);
        let group = name.clone();
        let delete = move |store: &Store| match store.delete_group(&group) {
            Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
            deleted => deleted,
        };
        shared.store.run(Work::Save, delete).await?;
    }
    shared.traffic.forget(|_, group| group == name);
    shared.topic_saver.edit(Edit::Group(name, None)).await?;
    Ok(success())
}

/// Says whether a group may read a topic. It first changes that, if the request has the field `readable`.
pub async fn forbid(shared: &Shared, request: &Request) -> Reply {
    let group: String = request.field("group")?;
    let topic: String = request.field("topic")?;
    check_consumer_group(&group)?;
    if let Some(is_readable) = request.optional("readable") {
        let edit = Edit::Readable { group: group.clone(), topic: topic.clone(), is_readable };
        shared.topic_saver.edit(edit).await?;
    }
    let readable = shared.topics.is_readable_by(&group, &topic);
    Ok(success().with_body(json!({ "group": group, "topic": topic, "readable": readable }).to_string()))
}

/// The groups that have settings, positions or members.
pub async fn list(shared: &Shared, request: &Request) -> Reply {
    let _reserved = request.reserve_large_response().await?;
    let mut names: BTreeSet<String> = shared.topics.settings().groups.keys().cloned().collect();
    names.extend(shared.positions.groups(|_| true));
    names.extend(shared.groups.consumer_groups(|_| true));
    let with_config = |name: String| {
        let config = shared.topics.group(&name).to_config(&name);
        (name, config)
    };
    let table: Map<_, _> = names.into_iter().map(with_config).collect();
    let body =
        json!({ "subscriptionGroupTable": table, "forbiddenTable": shared.topics.settings().forbidden });
    Ok(success().with_body(body.to_string()))
}

/// The groups that subscribe to a topic, or have a position in it.
pub async fn of_topic(shared: &Shared, request: &Request) -> Reply {
    let topic: String = request.field("topic")?;
    let _reserved = request.reserve_large_response().await?;
    let mut names = shared.positions.groups(|key| key.topic == topic);
    names.extend(shared.groups.consumer_groups(|consumer| consumer.subscribes_to(&topic)));
    Ok(success().with_body(json!({ "groupList": names }).to_string()))
}

pub async fn consumers(shared: &Shared, request: &Request) -> Reply {
    let group: String = request.field("consumerGroup")?;
    let _reserved = request.reserve_large_response().await?;
    let members = shared.groups.members().connections(&group);
    let Some(consumer) = members.last().and_then(|&newest| shared.groups.consumer(newest, &group)) else {
        return Err(ErrorResponse::new(
            status::CONSUMER_NOT_ONLINE,
            format_args!("group {group} is not online"),
        ));
    };
    let subscriptions = consumer.subscriptions.iter().map(|subscription| {
        let tags = subscription.expression.split("||").map(str::trim).filter(|tag| !["", "*"].contains(tag));
        let data = json!({
            "topic": subscription.topic,
            "subString": subscription.expression,
            "tagsSet": Vec::from_iter(tags),
            "subVersion": subscription.version,
            "expressionType": subscription.expression_type.as_deref().unwrap_or("TAG"),
        });
        (subscription.topic.clone(), data)
    });
    let body = json!({
        "connectionSet": describe(shared, &members),
        "subscriptionTable": Map::from_iter(subscriptions),
        "consumeType": if consumer.is_push { "CONSUME_PASSIVELY" } else { "CONSUME_ACTIVELY" },
        "messageModel": if consumer.broadcasts { "BROADCASTING" } else { "CLUSTERING" },
        "consumeFromWhere": consumer.starts_from,
    });
    Ok(success().with_body(body.to_string()))
}

pub async fn producers(shared: &Shared, request: &Request) -> Reply {
    let group: String = request.field("producerGroup")?;
    let _reserved = request.reserve_large_response().await?;
    let connections = describe(shared, &shared.groups.producers(&group));
    if connections.is_empty() {
        return Err(ErrorResponse::system(format_args!("producer group {group} is not online")));
    }
    Ok(success().with_body(json!({ "connectionSet": connections }).to_string()))
}

pub async fn all_producers(shared: &Shared, request: &Request) -> Reply {
    let _reserved = request.reserve_large_response().await?;
    let describe_one = |connection: ConnectionId| {
        let client = shared.groups.client(connection)?;
        Some(json!({
            "clientId": client.id,
            "remoteIP": shared.peers.get(connection)?.address,
            "language": client.language,
            "version": client.version,
            "lastUpdateTimestamp": client.heard_ms,
        }))
    };
    let groups = shared.groups.all_producers().into_iter();
    let data: Map<_, _> = groups
        .map(|(group, connections)| (group, connections.into_iter().filter_map(describe_one).collect()))
        .collect();
    Ok(success().with_body(json!({ "data": data }).to_string()))
}

fn describe(shared: &Shared, connections: &[ConnectionId]) -> Vec<Value> {
    let describe_one = |&connection: &ConnectionId| {
        let client = shared.groups.client(connection)?;
        let address = shared.peers.get(connection)?.address;
        Some(
            json!({ "clientId": client.id, "clientAddr": address, "language": client.language, "version": client.version }),
        )
    };
    connections.iter().filter_map(describe_one).collect()
}
