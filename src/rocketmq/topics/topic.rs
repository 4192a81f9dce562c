//! The settings of topics and of consumer groups.

use std::collections::BTreeMap;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

use super::attributes::ERASE_ON_DELETE;
use super::names::{DEAD_LETTER_PREFIX, RETRY_PREFIX, is_system};
use crate::QueueInfo;
use crate::rocketmq::remoting::lenient::Lenient;

/// The most queues that a topic can have in a route.
pub const MAX_QUEUES: u32 = 1024;

/// All that the server knows of topics and groups. The names of the fields here and in [`Topic`] are a part of the
/// stored format.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Settings {
    pub topics: BTreeMap<String, Topic>,
    /// The groups that an operator has set up. Any other has the defaults.
    #[serde(default)]
    pub groups: BTreeMap<String, Group>,
    #[serde(default, skip_serializing_if = "BTreeMap::is_empty")]
    pub forbidden: Forbidden,
}

/// A broker's `forbiddenTable`, and the same JSON: by group and topic, the bits of [`Access`] that the group is denied.
/// No row is empty or zero.
pub type Forbidden = BTreeMap<String, BTreeMap<String, u32>>;

impl Settings {
    /// What a topic gets that nobody has set up. An ordinary one has `default_queues`.
    pub fn default_topic(&self, name: &str, default_queues: u32) -> Topic {
        Topic::with_queues(match name.strip_prefix(RETRY_PREFIX) {
            Some(group) => self.groups.get(group).map_or(1, Group::retry_queues).clamp(1, MAX_QUEUES),
            None if name.starts_with(DEAD_LETTER_PREFIX) => 1,
            None => default_queues,
        })
    }

    /// The topics that have queues in the store and are not listed here. Each gets enough read queues to cover them.
    pub fn unlisted_topics(&self, queues: &[QueueInfo], default_queues: u32) -> Vec<(String, Topic)> {
        // The store lists its queues in order of topic and id.
        let highest = queues.chunk_by(|a, b| a.topic == b.topic).filter_map(<[QueueInfo]>::last);
        let unlisted =
            highest.filter(|queue| !self.topics.contains_key(&queue.topic) && !is_system(&queue.topic));
        let cover = |queue: &QueueInfo| {
            let topic = self.default_topic(&queue.topic, default_queues);
            let read_queues = topic.read_queues.max((queue.queue + 1).min(MAX_QUEUES));
            (queue.topic.clone(), Topic { read_queues, ..topic })
        };
        unlisted.map(cover).collect()
    }

    /// The bits of [`Access`] that a group is denied in a topic.
    pub fn forbidden_bits(&self, group: &str, topic: &str) -> u32 {
        self.forbidden.get(group).and_then(|topics| topics.get(topic)).copied().unwrap_or(0)
    }

    /// Sets [`forbidden_bits`](Self::forbidden_bits). Zero forbids nothing.
    pub fn set_forbidden_bits(&mut self, group: &str, topic: &str, bits: u32) {
        let topics = self.forbidden.entry(group.to_owned()).or_default();
        topics.insert(topic.to_owned(), bits);
        topics.retain(|_, bits| *bits != 0);
        if topics.is_empty() {
            self.forbidden.remove(group);
        }
    }
}

/// The bits of [`Topic::perm`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// New topics may take this one's route.
    Inherit = 1,
    Write = 2,
    Read = 4,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Topic {
    pub read_queues: u32,
    pub write_queues: u32,
    pub perm: u32,
    /// These three are kept for clients and tools. The attributes lack those that stand for the topic's settings in the store.
    #[serde(default)]
    pub sys_flag: i32,
    #[serde(default)]
    pub order: bool,
    #[serde(default)]
    pub attributes: BTreeMap<String, String>,
    /// Whether the counts are only those that its first producer proposed. A send to a higher queue then raises them to
    /// the server's default.
    #[serde(default)]
    pub may_grow: bool,
}

impl Topic {
    /// One that can be read and written.
    pub fn with_queues(queues: u32) -> Self {
        let perm = Access::Read as u32 | Access::Write as u32;
        Self { read_queues: queues, write_queues: queues, perm, ..Self::default() }
    }

    /// From a broker's TopicConfig.
    pub fn from_config(config: &Value) -> Option<Self> {
        let attributes = config.member("attributes").members();
        Some(Self {
            read_queues: config.field("readQueueNums")?,
            write_queues: config.field("writeQueueNums")?,
            perm: config.field("perm")?,
            sys_flag: config.field("topicSysFlag").unwrap_or(0),
            order: config.field("order").unwrap_or(false),
            attributes: attributes
                .filter_map(|(name, value)| Some((name.to_owned(), value.convert()?)))
                .collect(),
            may_grow: false,
        })
    }

    /// As a broker's TopicConfig.
    pub fn to_config(&self, name: &str) -> Value {
        json!({
            "topicName": name,
            "readQueueNums": self.read_queues,
            "writeQueueNums": self.write_queues,
            "perm": self.perm,
            "topicFilterType": "SINGLE_TAG",
            "topicSysFlag": self.sys_flag,
            "order": self.order,
            "attributes": self.attributes,
        })
    }

    /// The first attribute that asks for something that we cannot do, as `NAME=VALUE`.
    pub fn unsupported_attribute(&self) -> Option<String> {
        let is_supported = |name: &str, value: &str| match name {
            "message.type" => {
                ["UNSPECIFIED", "NORMAL", "FIFO", "DELAY", "TRANSACTION", "MIXED"].contains(&value)
            }
            "queue.type" => value == "SimpleCQ",
            "cleanup.policy" => value == "DELETE",
            ERASE_ON_DELETE => ["true", "false"].contains(&value),
            _ => false,
        };
        let (name, value) = self.attributes.iter().find(|(name, value)| !is_supported(name, value))?;
        Some(format!("{name}={value}"))
    }
}

/// A broker's SubscriptionGroupConfig. It is kept whole, so that tools and a broker get back what they gave.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Group(pub Value);

impl Group {
    pub fn may_consume(&self) -> bool {
        self.0.field("consumeEnable").unwrap_or(true)
    }

    pub fn may_broadcast(&self) -> bool {
        self.0.field("consumeBroadcastEnable").unwrap_or(true)
    }

    pub fn max_retries(&self) -> i32 {
        self.0.field("retryMaxTimes").unwrap_or(16)
    }

    pub fn retry_queues(&self) -> u32 {
        self.0.field("retryQueueNums").unwrap_or(1)
    }

    /// With its name, and with the settings that apply here spelled out.
    pub fn to_config(&self, name: &str) -> Value {
        let mut config = self.0.as_object().cloned().unwrap_or_default();
        config.insert("groupName".into(), name.into());
        config.insert("consumeEnable".into(), self.may_consume().into());
        config.insert("consumeBroadcastEnable".into(), self.may_broadcast().into());
        config.insert("retryMaxTimes".into(), self.max_retries().into());
        config.insert("retryQueueNums".into(), self.retry_queues().into());
        config.into()
    }
}
