//! A line of `put --format jsonl`, and the message that it stands for.

use std::borrow::Cow;

use anyhow::{Result, anyhow, bail, ensure};
use base64::prelude::{BASE64_STANDARD, Engine};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use uringlog::Message;

use super::bounded::{Keys, Name, Properties, not_string};
use crate::fingerprint::{Content, Fingerprint};

/// Fields that the store assigns are not stored, and unknown ones are ignored.
#[derive(Debug, Default, Deserialize)]
#[serde(default)]
pub struct Input {
    topic: Option<Name>,
    #[serde(deserialize_with = "not_string")]
    pub queue: Option<u32>,
    tag: Option<Name>,
    #[serde(deserialize_with = "not_string")]
    keys: Option<Keys>,
    #[serde(deserialize_with = "not_string")]
    properties: Option<Properties>,
    #[serde(deserialize_with = "not_string")]
    flag: Option<i32>,
    #[serde(deserialize_with = "not_string")]
    sys_flag: Option<u32>,
    #[serde(deserialize_with = "not_string")]
    pub born_ms: Option<i64>,
    /// The record's offset in the log that it is copied from.
    #[serde(deserialize_with = "not_string")]
    pub offset: Option<u64>,
    store_ms: Option<IgnoredAny>,
    #[serde(deserialize_with = "not_string")]
    pub prepared_offset: Option<u64>,
    #[serde(deserialize_with = "prepared")]
    pub prepared: Prepared,
    producer: Option<Name>,
    #[serde(deserialize_with = "not_string")]
    sequence: Option<u64>,
    #[serde(deserialize_with = "not_string")]
    deliver_at_ms: Option<i64>,
    body: Option<String>,
    body_base64: Option<String>,
}

/// What a decision says of its prepared message, besides the offset.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Prepared {
    #[default]
    Unstated,
    /// The log that was dumped did not hold it.
    Missing,
    Known(Fingerprint),
}

/// The transaction state in `sys_flag`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum State {
    Ordinary,
    Prepared,
    Committed,
    RolledBack,
}

impl Input {
    pub fn parse(text: &[u8]) -> Result<Self> {
        ensure!(text.trim_ascii_start().starts_with(b"{"), "bad JSON: expected an object");
        let input: Self = serde_json::from_slice(text).map_err(|cause| {
            let place = format!(" at line {} column", cause.line());
            anyhow!("bad JSON: {}", cause.to_string().replace(&place, " at column"))
        })?;
        ensure!(
            input.producer.is_some() == input.sequence.is_some(),
            "producer and sequence must be given together"
        );
        Ok(input)
    }

    pub fn topic(&self) -> Option<&str> {
        self.topic.as_ref().map(|topic| topic.0.as_str())
    }

    pub fn body(&self) -> Result<Cow<'_, [u8]>> {
        match (&self.body, &self.body_base64) {
            (Some(text), None) => Ok(text.as_bytes().into()),
            (None, Some(encoded)) => BASE64_STANDARD
                .decode(encoded)
                .map(Cow::Owned)
                .map_err(|cause| anyhow!("bad body_base64: {cause}")),
            _ => bail!("a message needs exactly one of body and body_base64"),
        }
    }

    pub fn state(&self) -> State {
        match self.sys_flag.unwrap_or(0) & 0xC {
            0x4 => State::Prepared,
            0x8 => State::Committed,
            0xC => State::RolledBack,
            _ => State::Ordinary,
        }
    }

    /// Whether the line has a field that only a record from a log has.
    pub fn is_stored_record(&self) -> bool {
        self.store_ms.is_some() || self.prepared != Prepared::Unstated
    }
}

fn prepared<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Prepared, D::Error> {
    #[derive(Deserialize)]
    #[serde(expecting = "an object with born_ms and crc32")]
    struct Fields {
        #[serde(deserialize_with = "not_string")]
        born_ms: Option<i64>,
        #[serde(deserialize_with = "not_string")]
        crc32: Option<u32>,
    }
    Ok(match not_string(deserializer)? {
        Some(Fields { born_ms: Some(born_ms), crc32: Some(crc32) }) => {
            Prepared::Known(Fingerprint { born_ms, crc32 })
        }
        _ => Prepared::Missing,
    })
}

/// An input with its defaults filled in and its body decoded.
pub struct Line<'a> {
    pub input: &'a Input,
    pub topic: &'a str,
    pub queue: u32,
    pub body: &'a [u8],
}

impl<'a> Line<'a> {
    pub fn message(&self) -> Message<'a> {
        let mut message = Message::new(self.topic, self.body)
            .queue(self.queue)
            .tag(self.tag())
            .flag(self.input.flag.unwrap_or(0))
            .sys_flag(self.input.sys_flag.unwrap_or(0));
        for key in self.keys() {
            message = message.key(key);
        }
        for (name, value) in self.properties() {
            message = message.property(name, value);
        }
        if let Some((producer, sequence)) = self.input.producer.as_ref().zip(self.input.sequence) {
            message = message.numbered(&producer.0, sequence);
        }
        if let Some(time_ms) = self.input.deliver_at_ms {
            message = message.deliver_at_ms(time_ms);
        }
        match self.input.born_ms {
            Some(born_ms) => message.born_ms(born_ms),
            None => message,
        }
    }

    /// The checksum in the message's [`Fingerprint`].
    pub fn crc32(&self) -> u32 {
        let content = Content {
            topic: self.topic,
            queue: self.queue,
            tag: self.tag(),
            keys: self.keys().collect(),
            properties: self.properties().collect(),
            body: self.body,
        };
        content.crc32()
    }

    fn tag(&self) -> &'a str {
        self.input.tag.as_ref().map_or("", |tag| &tag.0)
    }

    fn keys(&self) -> impl Iterator<Item = &'a str> {
        self.input.keys.iter().flat_map(|keys| &keys.0).map(String::as_str)
    }

    fn properties(&self) -> impl Iterator<Item = (&'a str, &'a str)> {
        let pairs = self.input.properties.iter().flat_map(|properties| &properties.0);
        pairs.map(|(name, value)| (name.as_str(), value.as_str()))
    }
}
