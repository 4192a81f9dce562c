//! A line of `put --format jsonl`, and the message that it stands for.

use std::borrow::Cow;

use anyhow::{Context, Result, anyhow, bail, ensure};
use base64::engine::{DecodePaddingMode, GeneralPurpose, GeneralPurposeConfig};
use base64::{Engine, alphabet};
use serde::de::IgnoredAny;
use serde::{Deserialize, Deserializer};
use uringlog::Message;

use super::bounded::{Keys, Name, Properties, not_string};
use crate::fingerprint::{Content, Fingerprint};

/// The store's own note on a message that it has taken over from a broker. It holds only in that store.
const MOVED: &str = "__MOVED#";
/// An error quotes at most this many characters of a line.
const MAX_QUOTE: usize = 400;
const BASE64: GeneralPurpose = GeneralPurpose::new(
    &alphabet::STANDARD,
    GeneralPurposeConfig::new().with_decode_padding_mode(DecodePaddingMode::Indifferent),
);

/// Fields that the store assigns are not stored.
#[derive(Debug, Default, Deserialize)]
#[serde(default, deny_unknown_fields)]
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
    #[serde(rename = "size")]
    _size: IgnoredAny,
    #[serde(rename = "id")]
    _id: IgnoredAny,
    #[serde(rename = "queue_offset")]
    _queue_offset: IgnoredAny,
    #[serde(deserialize_with = "not_string")]
    redeliveries: Option<i32>,
    #[serde(deserialize_with = "not_string")]
    finished: Option<bool>,
    #[serde(deserialize_with = "not_string")]
    forward_at_ms: Option<i64>,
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
pub enum Phase {
    Ordinary,
    Prepared,
    Committed,
    RolledBack,
}

impl Input {
    pub fn parse(text: &[u8]) -> Result<Self> {
        // Files that have been joined each bring their byte-order mark.
        let text = text.strip_prefix("\u{feff}".as_bytes()).unwrap_or(text);
        ensure!(text.trim_ascii_start().starts_with(b"{"), "bad JSON: expected an object");
        let mut input: Self = serde_json::from_slice(text).map_err(|cause| {
            let column = cause.column();
            let place = format!(" at line {} column {column}", cause.line());
            anyhow!("bad JSON: {:.MAX_QUOTE$} at column {column}", cause.to_string().trim_end_matches(&place))
        })?;
        ensure!(
            input.producer.is_some() == input.sequence.is_some(),
            "producer and sequence must be given together"
        );
        let decides = matches!(input.phase(), Phase::Committed | Phase::RolledBack);
        ensure!(
            decides || input.prepared_offset.is_none_or(|offset| offset == 0) || input.is_stored_record(),
            "prepared_offset needs the sys_flag 8, which commits, or 12, which rolls back"
        );
        if let Some(time_ms) = input.forward_at_ms {
            input.forward(time_ms)?;
        }
        Ok(input)
    }

    /// Turns a record of a broker's own queue into the timed message that it stands for.
    fn forward(&mut self, time_ms: i64) -> Result<()> {
        let Properties(properties) = self.properties.get_or_insert_default();
        let topic = properties.remove("REAL_TOPIC").context("forward_at_ms needs the property REAL_TOPIC")?;
        self.topic = Some(Name(topic));
        self.queue = Some(properties.remove("REAL_QID").and_then(|queue| queue.parse().ok()).unwrap_or(0));
        properties.remove("DELAY");
        self.sys_flag = self.sys_flag.map(|sys_flag| sys_flag & !0xC);
        self.deliver_at_ms = Some(time_ms);
        Ok(())
    }

    pub fn topic(&self) -> Option<&str> {
        self.topic.as_ref().map(|topic| topic.0.as_str())
    }

    pub fn body(&self) -> Result<Cow<'_, [u8]>> {
        match (&self.body, &self.body_base64) {
            (Some(text), None) => Ok(text.as_bytes().into()),
            (None, Some(encoded)) => BASE64
                // Many tools wrap the text in lines.
                .decode(encoded.replace(['\n', '\r'], ""))
                .map(Cow::Owned)
                .map_err(|cause| anyhow!("bad body_base64: {cause}")),
            _ => bail!("a message needs exactly one of body and body_base64"),
        }
    }

    pub fn phase(&self) -> Phase {
        match self.sys_flag.unwrap_or(0) & 0xC {
            0x4 => Phase::Prepared,
            // No decision can be timed or numbered, so this is a message that is being sent again.
            0x8 if self.is_delivered() && (self.deliver_at_ms.is_some() || self.producer.is_some()) => {
                Phase::Ordinary
            }
            0x8 => Phase::Committed,
            0xC => Phase::RolledBack,
            _ => Phase::Ordinary,
        }
    }

    /// Whether this is a committed message as `get` and `find` print it. In a dump it would have `prepared`.
    pub fn is_delivered(&self) -> bool {
        let is_commit = self.sys_flag.is_some_and(|sys_flag| sys_flag & 0xC == 0x8);
        // A prepared record that has been edited into its own decision names itself.
        let names_itself = self.offset.is_some() && self.offset == self.prepared_offset;
        is_commit && !names_itself && self.store_ms.is_some() && self.prepared == Prepared::Unstated
    }

    /// Whether the line has a field that only a record from a log has.
    pub fn is_stored_record(&self) -> bool {
        self.store_ms.is_some() || self.prepared != Prepared::Unstated
    }
}

fn prepared<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Prepared, D::Error> {
    #[derive(Deserialize)]
    #[serde(deny_unknown_fields, expecting = "an object with born_ms and crc32")]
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
            .sys_flag(self.input.sys_flag.unwrap_or(0))
            .redeliveries(self.input.redeliveries.unwrap_or(0));
        for key in self.keys() {
            message = message.key(key);
        }
        for (name, value) in self.properties() {
            message = message.property(name, value);
        }
        if self.input.finished == Some(true) {
            message = message.property(MOVED, "finished");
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
        pairs.map(|(name, value)| (name.as_str(), value.as_str())).filter(|(name, _)| *name != MOVED)
    }
}
