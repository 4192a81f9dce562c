//! Pulling from several queues over one connection.

use std::collections::HashMap;
use std::time::Duration;

use anyhow::{Context, Result};
use bytes::Buf;

use super::GROUP;
use super::client::{Client, check};
use crate::server::codes::{pull, request, status};
use crate::server::frame::{Frame, sized, sized_text};

const WAIT_MS: u32 = 10_000;

/// A topic, a queue, and the offset to go on from.
pub type Place = (String, u32, u64);

#[derive(Debug)]
pub struct Puller {
    client: Client,
    open: HashMap<i32, Place>,
}

#[derive(Debug)]
pub struct Pulled<'a> {
    pub topic: &'a str,
    pub queue: u32,
    pub flag: i32,
    pub body: &'a [u8],
    pub key: &'a str,
}

impl Puller {
    pub fn new(client: Client, places: impl Iterator<Item = Place>) -> Self {
        let mut puller = Self { client, open: HashMap::new() };
        places.for_each(|place| puller.ask(place));
        puller
    }

    /// Hands over the messages that come within `wait`.
    pub fn step(&mut self, wait: Duration, mut take: impl FnMut(Pulled<'_>) -> Result<()>) -> Result<()> {
        for response in self.client.exchange(wait)? {
            let Some((topic, queue, _)) = self.open.remove(&response.opaque) else { continue };
            if ![status::PULL_NOT_FOUND, status::PULL_RETRY_IMMEDIATELY].contains(&response.code) {
                check(&response)?;
            }
            let mut records = &response.body[..];
            while !records.is_empty() {
                take(parse_record(&mut records).context("a pulled record is malformed")?)?;
            }
            self.ask((topic, queue, response.text("nextBeginOffset").unwrap_or_default().parse()?));
        }
        Ok(())
    }

    fn ask(&mut self, place: Place) {
        let request = Frame::new(request::PULL)
            .with("consumerGroup", GROUP)
            .with("topic", &place.0)
            .with("queueId", place.1)
            .with("queueOffset", place.2)
            .with("maxMsgNums", 256)
            .with("sysFlag", pull::HAS_SUBSCRIPTION | pull::WAITS)
            .with("commitOffset", 0)
            .with("suspendTimeoutMillis", WAIT_MS)
            .with("subscription", "*")
            .with("subVersion", 0)
            .with("expressionType", "TAG");
        self.open.insert(self.client.post(request), place);
    }
}

/// A record on the wire is as in the log. The generated topics are short, so their length takes one byte.
fn parse_record<'a>(input: &mut &'a [u8]) -> Option<Pulled<'a>> {
    let mut head = input.split_off(..40)?;
    head.advance(12);
    let (queue, flag) = (head.get_u32(), head.get_i32());
    head.advance(16);
    let ipv6_hosts = (head.get_u32() & 0x30).count_ones() as usize;
    input.split_off(..44 + 12 * ipv6_hosts)?;
    let (body, topic, properties) = (sized(input, 4)?, sized_text(input, 1)?, sized_text(input, 2)?);
    let key = properties.split('\x02').find_map(|pair| pair.strip_prefix("KEYS\x01")).unwrap_or_default();
    Some(Pulled { topic, queue, flag, body, key })
}
