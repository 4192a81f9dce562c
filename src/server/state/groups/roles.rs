//! Who produces and consumes for which group. A membership lasts as long as its connection.

use std::collections::{HashMap, HashSet};
use std::rc::Rc;

use serde::Deserialize;
use uringlog::{Filter, Message};

use super::codes::request::{HEARTBEAT, LIST_CONSUMERS};
use super::codes::status;
use super::node::Node;
use super::peer::Peer;
use super::requests::{Refusal, Reply, Request, success};
use super::topics::{Access, DEAD_PREFIX, RETRY_PREFIX};

/// What one connection may have us remember.
const MAX_GROUPS: usize = 1024;
const MAX_SUBSCRIPTION_BYTES: usize = 1 << 20;
const MAX_CLIENT_ID: usize = 512;
const MAX_PRODUCER_GROUP: usize = 255;
const MAX_EXPRESSION: usize = 8 << 10;

/// The groups that one connection is in.
#[derive(Debug, Default)]
pub struct Roles {
    producer_groups: HashSet<String>,
    consumer_groups: HashMap<String, Vec<Subscription>>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
pub struct Subscription {
    topic: String,
    pub sub_string: String,
    expression_type: Option<String>,
    pub sub_version: i64,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Heartbeat {
    #[serde(rename = "clientID")]
    client: String,
    producer_data_set: Vec<Group>,
    consumer_data_set: Vec<Group>,
}

#[derive(Debug, Default, Deserialize)]
#[serde(default, rename_all = "camelCase")]
struct Group {
    group_name: String,
    subscription_data_set: Vec<Subscription>,
}

impl Roles {
    pub fn produces_for(&self, group: &str) -> bool {
        self.producer_groups.contains(group)
    }

    /// Checks that the connection may also produce for this group.
    pub fn check_producer(&self, group: &str) -> Reply<()> {
        if self.produces_for(group) {
            return Ok(());
        }
        check_producer_group(group)?;
        self.check_room_for(1)
    }

    pub fn add_producer(&mut self, group: String) {
        self.producer_groups.insert(group);
    }

    pub fn subscription(&self, group: &str, topic: &str) -> Option<&Subscription> {
        self.consumer_groups.get(group)?.iter().find(|subscription| subscription.topic == topic)
    }

    /// Checks that all of `added` can be taken in. Its subscriptions replace those of the same group.
    fn check_addition(&self, added: &Self) -> Reply<()> {
        let mut new_groups = 0;
        for group in added.producer_groups.difference(&self.producer_groups) {
            check_producer_group(group)?;
            new_groups += 1;
        }
        for group in added.consumer_groups.keys().filter(|group| !self.consumer_groups.contains_key(*group)) {
            check_group(group)?;
            new_groups += 1;
        }
        self.check_room_for(new_groups)?;

        let kept =
            self.consumer_groups.iter().filter(|(group, _)| !added.consumer_groups.contains_key(*group));
        let subscriptions = kept.chain(&added.consumer_groups).flat_map(|(_, subscriptions)| subscriptions);
        if subscriptions.map(Subscription::weight).sum::<usize>() > MAX_SUBSCRIPTION_BYTES {
            return Err(Refusal::error(format_args!(
                "a connection's subscriptions may take {MAX_SUBSCRIPTION_BYTES} bytes"
            )));
        }
        Ok(())
    }

    fn check_room_for(&self, new_groups: usize) -> Reply<()> {
        if self.producer_groups.len() + self.consumer_groups.len() + new_groups > MAX_GROUPS {
            return Err(Refusal::error(format_args!("a connection may be in {MAX_GROUPS} groups")));
        }
        Ok(())
    }
}

impl Subscription {
    pub fn filter(&self) -> Reply<Filter> {
        parse_filter(self.expression_type.as_deref(), &self.sub_string)
    }

    fn weight(&self) -> usize {
        size_of::<Self>()
            + self.topic.len()
            + self.sub_string.len()
            + self.expression_type.as_ref().map_or(0, String::len)
    }
}

pub fn parse_filter(kind: Option<&str>, expression: &str) -> Reply<Filter> {
    match kind.unwrap_or_default() {
        "" | "TAG" if expression.len() > MAX_EXPRESSION => Err(Refusal::new(
            status::SUBSCRIPTION_PARSE_FAILED,
            format_args!("a tag expression may have {MAX_EXPRESSION} bytes"),
        )),
        "" | "TAG" => {
            expression.parse().map_err(|error| Refusal::new(status::SUBSCRIPTION_PARSE_FAILED, error))
        }
        kind => Err(Refusal::unsupported(
            status::SUBSCRIPTION_PARSE_FAILED,
            format_args!("a filter of type {kind}"),
        )),
    }
}

/// A consumer group's name must be one from which its dead-letter topic's can be made.
pub fn check_group(group: &str) -> Reply<()> {
    let is_legal = !group.is_empty() && Message::new(&[DEAD_PREFIX, group].concat(), b"").validate().is_ok();
    is_legal.then_some(()).ok_or_else(|| {
        Refusal::error(format_args!(
            "{group:.200?} is no legal name for a group: 1 to 122 of A-Z a-z 0-9 % | _ -"
        ))
    })
}

fn check_producer_group(group: &str) -> Reply<()> {
    if group.len() > MAX_PRODUCER_GROUP {
        return Err(Refusal::error(format_args!(
            "a producer group's name may have {MAX_PRODUCER_GROUP} bytes"
        )));
    }
    Ok(())
}

pub fn check_client(client: &str) -> Reply<()> {
    let is_legal = (1..=MAX_CLIENT_ID).contains(&client.len());
    is_legal
        .then_some(())
        .ok_or_else(|| Refusal::error(format_args!("a client's id has from 1 to {MAX_CLIENT_ID} bytes")))
}

/// The work that a request takes, in the pacer's units, if it grows with the number of groups or members.
pub fn cost(request: &Request) -> Option<usize> {
    match request.frame.code {
        HEARTBEAT => Some(10 + request.frame.body.len() / 16),
        LIST_CONSUMERS => Some(10 + request.node.members.count(request.frame.text("consumerGroup")?) / 8),
        _ => None,
    }
}

/// A heartbeat takes effect whole, or not at all.
pub fn heartbeat(request: &Request) -> Reply {
    let (node, peer, heartbeat) = (&*request.node, request.peer(), request.json_body::<Heartbeat>()?);
    check_client(&heartbeat.client)?;
    if peer.closing.is_cancelled() {
        return Err(Refusal::error("the connection is closing"));
    }
    if heartbeat.producer_data_set.len() + heartbeat.consumer_data_set.len() > MAX_GROUPS {
        return Err(Refusal::error(format_args!("a connection may be in {MAX_GROUPS} groups")));
    }
    let consumers = heartbeat.consumer_data_set.into_iter();
    let added = Roles {
        producer_groups: heartbeat.producer_data_set.into_iter().map(|group| group.group_name).collect(),
        consumer_groups: consumers.map(|group| (group.group_name, group.subscription_data_set)).collect(),
    };
    let mut roles = peer.roles.borrow_mut();
    roles.check_addition(&added)?;

    let client = Rc::from(heartbeat.client);
    for (group, subscriptions) in &added.consumer_groups {
        node.members.join(group, peer.id, &client);
        let retry_topic = [RETRY_PREFIX, group].concat();
        let takes_retries = subscriptions.iter().any(|subscription| subscription.topic == retry_topic);
        // So that a NameServer has its route before the first retry. Without room for it, retries fail and say so.
        if takes_retries && node.topics.check(&retry_topic, 0, Access::Read).is_ok() {
            node.topics.create_if_absent(&retry_topic);
        }
    }
    roles.producer_groups.extend(added.producer_groups);
    roles.consumer_groups.extend(added.consumer_groups);
    Ok(success())
}

pub fn unregister(request: &Request) -> Reply {
    let mut roles = request.peer().roles.borrow_mut();
    if let Some(group) = request.frame.text("producerGroup") {
        roles.producer_groups.remove(group);
    }
    if let Some(group) = request.frame.text("consumerGroup") {
        roles.consumer_groups.remove(group);
        request.node.members.leave(group, request.peer().id);
    }
    Ok(success())
}

pub async fn leave_all(node: &Node, peer: &Peer) {
    let groups = peer.roles.borrow().consumer_groups.len();
    if groups > 0 {
        node.group_pacer.admit(groups).await;
    }
    for group in peer.roles.take().consumer_groups.keys() {
        node.members.leave(group, peer.id);
    }
}

pub async fn list_consumers(request: &Request) -> Reply {
    let group: String = request.field("consumerGroup")?;
    let _turn = request.room().await?;
    // An empty list would make a client that has just reconnected give up its queues.
    let Some(clients) = request.node.members.client_list(&group) else {
        return Err(Refusal::error(format_args!("group {group} has no consumer")));
    };
    Ok(success().with_body(format!(r#"{{"consumerIdList":{clients}}}"#)))
}

pub fn check_subscription(request: &Request) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Body {
        subscription_data: Subscription,
    }
    request.json_body::<Body>()?.subscription_data.filter().map(|_| success())
}
