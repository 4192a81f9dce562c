//! Who produces and consumes for which group. A membership lasts as long as its connection.

use std::collections::{BTreeSet, HashMap, HashSet};

use serde::Deserialize;
use serde_json::json;
use uringlog::{Filter, Message};

use super::codes::request::CONSUMERS_CHANGED;
use super::codes::status;
use super::frame::Frame;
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

#[derive(Debug, Default)]
pub struct Roles {
    producer_groups: HashSet<String>,
    consumer_groups: HashMap<String, Member>,
}

#[derive(Debug)]
struct Member {
    client: String,
    subscriptions: Vec<Subscription>,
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

    pub fn produce_for(&mut self, group: &str) -> Reply<()> {
        if !self.produces_for(group) {
            self.check_room()?;
            if group.len() > MAX_PRODUCER_GROUP {
                return Err(Refusal::error(format_args!(
                    "a producer group's name may have {MAX_PRODUCER_GROUP} bytes"
                )));
            }
            self.producer_groups.insert(group.to_owned());
        }
        Ok(())
    }

    pub fn subscription(&self, group: &str, topic: &str) -> Option<&Subscription> {
        self.consumer_groups.get(group)?.subscriptions.iter().find(|subscription| subscription.topic == topic)
    }

    /// Returns whether the group has a new member.
    fn consume_for(&mut self, group: &str, member: Member) -> Reply<bool> {
        let others = self.consumer_groups.iter().filter(|(name, _)| *name != group).map(|(_, member)| member);
        if others
            .chain([&member])
            .flat_map(|member| &member.subscriptions)
            .map(Subscription::weight)
            .sum::<usize>()
            > MAX_SUBSCRIPTION_BYTES
        {
            return Err(Refusal::error(format_args!(
                "a connection's subscriptions may take {MAX_SUBSCRIPTION_BYTES} bytes"
            )));
        }
        let is_new = self.consumer_groups.get(group).map(|known| known.client != member.client);
        is_new.map_or_else(|| self.check_room().and(check_group(group)), |_| Ok(()))?;
        self.consumer_groups.insert(group.to_owned(), member);
        Ok(is_new.unwrap_or(true))
    }

    fn check_room(&self) -> Reply<()> {
        if self.producer_groups.len() + self.consumer_groups.len() >= MAX_GROUPS {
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

pub fn check_client(client: &str) -> Reply<()> {
    let is_legal = (1..=MAX_CLIENT_ID).contains(&client.len());
    is_legal
        .then_some(())
        .ok_or_else(|| Refusal::error(format_args!("a client's id has from 1 to {MAX_CLIENT_ID} bytes")))
}

pub fn heartbeat(request: &Request) -> Reply {
    let (node, peer, heartbeat) = (&*request.node, request.peer(), request.json_body::<Heartbeat>()?);
    check_client(&heartbeat.client)?;
    if peer.closing.is_cancelled() {
        return Err(Refusal::error("the connection is closing"));
    }
    if heartbeat.producer_data_set.len() + heartbeat.consumer_data_set.len() > MAX_GROUPS {
        return Err(Refusal::error(format_args!("a connection may be in {MAX_GROUPS} groups")));
    }
    for Group { group_name, .. } in &heartbeat.producer_data_set {
        peer.roles.borrow_mut().produce_for(group_name)?;
    }
    for Group { group_name, subscription_data_set: subscriptions } in heartbeat.consumer_data_set {
        let retry_topic = [RETRY_PREFIX, &group_name].concat();
        // So that a NameServer has its route before the first retry. Without room for it, retries fail and say so.
        if subscriptions.iter().any(|subscription| subscription.topic == retry_topic) {
            let _ = node.topics.open(&retry_topic, 0, Access::Read);
        }
        let is_new = peer
            .roles
            .borrow_mut()
            .consume_for(&group_name, Member { client: heartbeat.client.clone(), subscriptions })?;
        if is_new {
            announce(node, &group_name);
        }
    }
    Ok(success())
}

pub fn unregister(request: &Request) -> Reply {
    let mut roles = request.peer().roles.borrow_mut();
    request.frame.text("producerGroup").map(|group| roles.producer_groups.remove(group));
    let left =
        request.frame.text("consumerGroup").filter(|group| roles.consumer_groups.remove(*group).is_some());
    drop(roles);
    left.inspect(|group| announce(&request.node, group));
    Ok(success())
}

pub fn leave_all(node: &Node, peer: &Peer) {
    peer.roles.take().consumer_groups.keys().for_each(|group| announce(node, group));
}

pub async fn list_consumers(request: &Request) -> Reply {
    let (group, _turn): (String, _) = (request.field("consumerGroup")?, request.room().await?);
    let peers = request.node.peers.borrow();
    let clients: BTreeSet<String> = peers
        .iter()
        .filter_map(|peer| Some(peer.roles.borrow().consumer_groups.get(&group)?.client.clone()))
        .collect();
    // An empty list would make a client that has just reconnected give up its queues.
    if clients.is_empty() {
        return Err(Refusal::error(format_args!("group {group} has no consumer")));
    }
    Ok(success().with_body(json!({ "consumerIdList": clients }).to_string()))
}

pub fn check_subscription(request: &Request) -> Reply {
    #[derive(Deserialize)]
    #[serde(rename_all = "camelCase")]
    struct Body {
        subscription_data: Subscription,
    }
    request.json_body::<Body>()?.subscription_data.filter().map(|_| success())
}

/// Has a group's members share its queues out anew. One that misses this does so within 20 s in any case.
fn announce(node: &Node, group: &str) {
    for peer in
        node.peers.borrow().iter().filter(|peer| peer.roles.borrow().consumer_groups.contains_key(group))
    {
        peer.tell(Frame::new(CONSUMERS_CHANGED).with("consumerGroup", group));
    }
}
