//! Messages that own their parts: those of a send, and copies of stored ones. A [`Message`] only borrows.

use std::fmt::Display;
use std::net::SocketAddr;

use crate::format::properties::{self, KEYS, STORES_OWN, TAGS};
use crate::format::record::View;
use crate::{Message, Transaction};

const NAME_END: char = properties::NAME_END as char;
const PAIR_END: char = properties::PAIR_END as char;
/// The properties that the store adds take at most this many bytes.
const STORES_OWN_LEN: usize = 64;

/// One or more messages for one queue, with the fields that they have in common.
#[derive(Debug)]
pub struct OwnedBatch {
    pub topic: String,
    pub queue: u32,
    pub sys_flag: u32,
    pub born_ms: i64,
    pub born_host: SocketAddr,
    pub redeliveries: i32,
    pub transaction: Transaction,
    pub deliver_at_ms: Option<i64>,
    /// The count of queues that the producer proposes, should the topic be new.
    pub proposed_queues: Option<u32>,
    pub messages: Vec<OwnedMessage>,
}

#[derive(Debug)]
pub struct OwnedMessage {
    flag: i32,
    body: Vec<u8>,
    /// In RocketMQ's form, with the tag and the keys: byte 1 after each name, and byte 2 between pairs.
    properties: String,
}

impl OwnedMessage {
    pub fn new(flag: i32, body: Vec<u8>, properties: &str) -> Self {
        Self { flag, body, properties: properties.to_owned() }
    }

    /// The properties to store, as names and values.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.properties.split(PAIR_END).filter_map(|pair| pair.split_once(NAME_END));
        pairs.filter(|(name, value)| !name.is_empty() && !value.is_empty() && !STORES_OWN.contains(name))
    }

    /// If a name occurs twice, the last value is returned.
    pub fn property(&self, name: &str) -> Option<&str> {
        let (_, value) = self.properties().filter(|(found, _)| *found == name).last()?;
        Some(value)
    }

    /// Whether a consumer got it from a server, and is sending it again. Servers and consumers add these properties.
    pub fn was_pulled(&self) -> bool {
        self.properties().any(|(name, _)| ["CLUSTER", "MIN_OFFSET"].contains(&name))
    }

    pub fn set_property_if_absent(&mut self, name: &str, value: impl Display) {
        if self.property(name).is_none() {
            self.properties += &format!("{PAIR_END}{name}{NAME_END}{value}");
        }
    }

    /// Adds properties in RocketMQ's form, if there is room. If the message has the `first`, they replace its own.
    pub fn add_if_room(&mut self, first: &str, properties: &str) {
        if self.properties.len() + properties.len() + STORES_OWN_LEN <= properties::MAX_LEN {
            if self.property(first).is_some() {
                self.remove_properties(|name| {
                    properties.split([NAME_END, PAIR_END]).step_by(2).any(|ours| ours == name)
                });
            }
            self.properties.push(PAIR_END);
            self.properties.push_str(properties);
        }
    }

    pub fn remove_properties(&mut self, is_removed: impl Fn(&str) -> bool) {
        self.properties = join(self.properties().filter(|(name, _)| !is_removed(name)));
    }
}

fn join<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    let mut joined = String::new();
    for (name, value) in pairs {
        joined.push_str(name);
        joined.push(NAME_END);
        joined.push_str(value);
        joined.push(PAIR_END);
    }
    joined
}

impl OwnedBatch {
    /// A copy of a stored message, to store again. It takes no part in a transaction.
    pub fn copy_of(record: View<'_>) -> Self {
        let stored = record.properties();
        // `of_user` leaves these two out.
        let tag_and_keys =
            [TAGS, KEYS].into_iter().filter_map(|name| Some((name, properties::get(stored, name)?)));
        let properties = join(tag_and_keys.chain(properties::of_user(stored)));
        Self {
            topic: record.topic().to_owned(),
            queue: record.queue(),
            sys_flag: record.sys_flag(),
            born_ms: record.born_ms(),
            born_host: record.born_host(),
            redeliveries: record.redeliveries(),
            transaction: Transaction::None,
            deliver_at_ms: None,
            proposed_queues: None,
            messages: vec![OwnedMessage { flag: record.flag(), body: record.body().to_vec(), properties }],
        }
    }

    pub fn to_messages(&self) -> Vec<Message<'_>> {
        self.messages.iter().map(|owned| self.to_message(owned)).collect()
    }

    fn to_message<'a>(&'a self, owned: &'a OwnedMessage) -> Message<'a> {
        let mut message = Message::new(&self.topic, &owned.body)
            .queue(self.queue)
            .flag(owned.flag)
            .sys_flag(self.sys_flag)
            .born_ms(self.born_ms)
            .born_host(self.born_host)
            .redeliveries(self.redeliveries)
            .transaction(self.transaction);
        for (name, value) in owned.properties() {
            message = match name {
                TAGS => message.tag(value),
                KEYS => properties::split_keys(value).fold(message, Message::key),
                _ => message.property(name, value),
            };
        }
        self.deliver_at_ms.into_iter().fold(message, Message::deliver_at_ms)
    }
}
