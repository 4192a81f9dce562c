//! Pulling from several queues over one connection.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Buf;
use uringlog::remoting::client::{Client, check_success};
use uringlog::remoting::codes::{pull, request, status};
use uringlog::remoting::frame::{Frame, sized, sized_text};

use super::GROUP;

const WAIT_MS: u32 = 10_000;

/// A topic, a queue, and the offset to go on from.
pub type QueuePosition = (String, u32, u64);

#[derive(Debug)]
pub struct Puller {
    client: Client,
    tag: String,
    /// The pulls that are under way, by the number that the response will carry.
    open: HashMap<i32, QueuePosition>,
}

#[derive(Debug)]
pub struct Pulled<'a> {
    pub topic: &'a str,
    pub queue: u32,
    pub flag: i32,
    pub body: &'a [u8],
    pub key: &'a str,
    tag: &'a str,
}

impl Puller {
    /// It takes only the messages that have this tag.
    pub fn new(client: Client, tag: &str, positions: impl Iterator<Item = QueuePosition>) -> Self {
        let mut puller = Self { client, tag: tag.to_owned(), open: HashMap::new() };
        for position in positions {
            puller.pull_from(position);
        }
        puller
    }

    /// Hands over the messages that come within `wait`.
    pub fn step(&mut self, wait: Duration, mut take: impl FnMut(Pulled<'_>) -> Result<()>) -> Result<()> {
        for response in self.client.exchange(wait)? {
            let Some((topic, queue, _)) = self.open.remove(&response.opaque) else { continue };
            if ![status::PULL_NOT_FOUND, status::PULL_RETRY_IMMEDIATELY].contains(&response.code) {
                check_success(&response)?;
            }
            let mut records = &response.body[..];
            while !records.is_empty() {
                let pulled = parse_record(&mut records).context("a pulled record is malformed")?;
                // A broker compares only the tags' hashes.
                if pulled.tag == self.tag {
                    take(pulled)?;
                }
            }
            self.pull_from((topic, queue, response.text("nextBeginOffset").unwrap_or_default().parse()?));
        }
        Ok(())
    }

    fn pull_from(&mut self, position: QueuePosition) {
        let request = Frame::new(request::PULL)
            .with("consumerGroup", GROUP)
            .with("topic", &position.0)
            .with("queueId", position.1)
            .with("queueOffset", position.2)
            .with("maxMsgNums", 256)
            .with("sysFlag", pull::HAS_SUBSCRIPTION | pull::WAITS)
            .with("commitOffset", 0)
            .with("suspendTimeoutMillis", WAIT_MS)
            .with("subscription", &self.tag)
            .with("subVersion", 0)
            .with("expressionType", "TAG");
        self.open.insert(self.client.enqueue(request), position);
    }
}

/// A record on the wire is as in the log. The generated topics are short, so their length takes one byte.
fn parse_record<'a>(input: &mut &'a [u8]) -> Option<Pulled<'a>> {
    let mut head = input.split_off(..40)?;
    head.advance(12);
    let queue = head.get_u32();
    let flag = head.get_i32();
    head.advance(16);
    let ipv6_hosts = (head.get_u32() & 0x30).count_ones() as usize;
    input.split_off(..44 + 12 * ipv6_hosts)?;
    let body = sized(input, 4)?;
    let topic = sized_text(input, 1)?;
    let properties = sized_text(input, 2)?;
    let property =
        |start: &str| properties.split('\x02').find_map(|pair| pair.strip_prefix(start)).unwrap_or_default();
    Some(Pulled { topic, queue, flag, body, key: property("KEYS\x01"), tag: property("TAGS\x01") })
}
