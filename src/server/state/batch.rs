//! Messages that own their parts: those of a send, and copies of stored ones.

use std::fmt::Display;
use std::net::SocketAddr;

use bytes::Buf;
use uringlog::{Message, Receipt, Record, Ticket, Transaction};

use super::codes::status;
use super::frame::{sized, sized_text};
use super::node::Node;
use super::requests::{Refusal, Reply};

const MAX_BATCH: usize = 32 << 10;
/// A consumer that sends a message on also sends our bookkeeping, which is of the old record.
const BOOKKEEPING: [&str; 2] = ["__CRC32#", "__BATCH#"];

/// One message or a batch, for one queue.
#[derive(Debug)]
pub struct Parcel {
    pub topic: String,
    pub queue: u32,
    pub sys_flag: u32,
    pub born_ms: i64,
    pub born_host: SocketAddr,
    pub redeliveries: i32,
    pub transaction: Transaction,
    pub items: Vec<Item>,
}

#[derive(Debug)]
pub struct Item {
    flag: i32,
    body: Vec<u8>,
    /// In RocketMQ's form, with the tag and the keys: byte 1 after each name, and byte 2 between pairs.
    properties: String,
}

impl Item {
    pub fn new(flag: i32, body: Vec<u8>, properties: &str) -> Self {
        Self { flag, body, properties: properties.to_owned() }
    }

    /// Each message of a batch has a size, a magic number and a checksum, which clients leave at zero, then its
    /// flag, its body and its properties.
    pub fn parse_batch(mut body: &[u8]) -> Reply<Vec<Self>> {
        let next = |body: &mut &[u8]| {
            let flag = body.split_off(..12).and_then(|_| body.try_get_i32().ok())?;
            Some(Self::new(flag, sized(body, 4)?.to_vec(), sized_text(body, 2)?))
        };
        let mut items = Vec::new();
        while !body.is_empty() {
            let item = next(&mut body).filter(|_| items.len() < MAX_BATCH);
            let why = || {
                format!(
                    "message {} of the batch is malformed, or there are more than {MAX_BATCH}",
                    items.len() + 1
                )
            };
            items.push(item.ok_or_else(|| Refusal::new(status::MESSAGE_ILLEGAL, why()))?);
        }
        Ok(items)
    }

    /// The properties to store.
    pub fn pairs(&self) -> impl Iterator<Item = (&str, &str)> {
        let pairs = self.properties.split('\x02').filter_map(|pair| pair.split_once('\x01'));
        pairs.filter(|(name, value)| !name.is_empty() && !value.is_empty() && !BOOKKEEPING.contains(name))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.pairs().filter(|pair| pair.0 == name).last().map(|pair| pair.1)
    }

    pub fn set_if_absent(&mut self, name: &str, value: impl Display) {
        if self.get(name).is_none() {
            self.properties += &format!("\x02{name}\x01{value}");
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.properties = join(self.pairs().filter(|pair| pair.0 != name));
    }
}

fn join<'a>(pairs: impl Iterator<Item = (&'a str, &'a str)>) -> String {
    pairs.flat_map(|(name, value)| [name, "\x01", value, "\x02"]).collect()
}

impl Parcel {
    /// A stored message, to store again. It takes no part in a transaction.
    pub fn of(record: &Record) -> Self {
        let lookup = ["TAGS", "KEYS"].into_iter().filter_map(|name| Some((name, record.property(name)?)));
        let properties = join(lookup.chain(record.properties()));
        Self {
            topic: record.topic().to_owned(),
            queue: record.queue(),
            sys_flag: record.sys_flag(),
            born_ms: record.born_ms(),
            born_host: record.born_host(),
            redeliveries: record.redeliveries(),
            transaction: Transaction::None,
            items: vec![Item { flag: record.flag(), body: record.body().to_vec(), properties }],
        }
    }

    /// Takes a place in the log. Only if that succeeds is a new topic created.
    pub async fn append(self, node: &Node) -> Reply<Ticket> {
        let ticket = node.append(&self.messages()).await?;
        node.topics.create_if_absent(&self.topic);
        Ok(ticket)
    }

    /// Appends, and waits for the acknowledgement.
    pub async fn store(self, node: &Node) -> Reply<Receipt> {
        self.append(node).await?.await.map_err(|error| node.refusal(&error))
    }

    fn messages<'a>(&'a self) -> Vec<Message<'a>> {
        let message = |item: &'a Item| {
            let message = Message::new(&self.topic, &item.body)
                .queue(self.queue)
                .flag(item.flag)
                .sys_flag(self.sys_flag)
                .born_ms(self.born_ms)
                .born_host(self.born_host)
                .redeliveries(self.redeliveries)
                .transaction(self.transaction);
            item.pairs().fold(message, |message, (name, value)| match name {
                "TAGS" => message.tag(value),
                "KEYS" => value.split(' ').filter(|key| !key.is_empty()).fold(message, Message::key),
                _ => message.property(name, value),
            })
        };
        self.items.iter().map(message).collect()
    }
}
