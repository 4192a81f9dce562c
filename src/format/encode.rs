//! Checking, measuring and writing a commit-log record. Nothing here allocates unless it fails.

use std::net::{IpAddr, SocketAddr};

use bytes::BufMut;
use crc32fast::Hasher;

use super::names::{self, MAX_RETRY_TOPIC, MAX_TOPIC};
use super::properties::{self, BATCH, CRC, KEYS, MULTI_DISPATCH, NAME_END, PAIR_END, SYNC, TAGS};
use super::record::{self, BLANK_LEN, FIXED_LEN, IPV6_EXTRA};
use super::{record_crc, state, sync_stamp};
use crate::error::excerpt;
use crate::{Error, Message, Result, Transaction};

/// For a body of this size or more, combining its CRC into the record's is quicker than reading it again.
const COMBINE_FROM: usize = 8192;

const MAX_PRODUCER: usize = 255;

/// Encodes one valid message. It measures the record in advance, before its place in the log is known.
pub struct RecordEncoder<'a> {
    message: &'a Message<'a>,
    store_host: SocketAddr,
    /// Whether another record of the same batch follows this one.
    continues_batch: bool,
    has_stamp: bool,
    properties_len: usize,
    /// The length of the whole record.
    pub size: usize,
}

/// The fields of a record that the sequencer assigns.
#[derive(Clone, Copy, Debug)]
pub struct Placement {
    pub offset: u64,
    pub queue_offset: u64,
    pub store_ms: i64,
    /// How far the log is durable.
    pub durable: u64,
}

impl Message<'_> {
    /// Checks the rules that hold in every store. An append does this too, and checks sizes.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput), naming the rule that is broken.
    pub fn validate(&self) -> Result<()> {
        validate(self, u64::MAX)
    }
}

/// Checks a message's names, keys and properties, and that its body has at most `max_body` bytes.
pub fn validate(message: &Message<'_>, max_body: u64) -> Result<()> {
    if message.is_state {
        return Ok(());
    }
    if message.topic == state::TOPIC {
        return Err(Error::invalid(format!(
            "the topic {} is reserved for the store's own records",
            state::TOPIC
        )));
    }
    if let Some((producer, _)) = message.number
        && !(1..=MAX_PRODUCER).contains(&producer.len())
    {
        let len = producer.len();
        return Err(Error::invalid(format!(
            "a producer's name must have 1 to {MAX_PRODUCER} bytes, not {len}"
        )));
    }
    if message.expected_offset.is_some()
        && (message.deliver_at_ms.is_some() || !message.transaction.is_queued())
    {
        return Err(Error::invalid("a timed, prepared or rolled-back message cannot expect a queue offset"));
    }
    let max_topic = if message.topic.starts_with("%RETRY%") { MAX_RETRY_TOPIC } else { MAX_TOPIC };
    names::check_queue(message.topic, message.queue, max_topic)?;
    if message.body.len() as u64 > max_body {
        let len = message.body.len();
        return Err(Error::invalid(format!(
            "the body has {len} bytes; the maximum message size is {max_body}"
        )));
    }
    if message.sys_flag & record::INNER_BATCH != 0 {
        return Err(Error::invalid("inner batches (sys_flag 0x80) are not supported"));
    }
    check_separators("the tag", message.tag)?;
    for key in message.keys.iter() {
        check_separators("a key", key)?;
        if key.is_empty() || key.contains(' ') {
            return Err(Error::invalid(format!(
                "the key {:?} is empty or holds a space, which divides keys",
                excerpt(key)
            )));
        }
    }
    for &(name, value) in message.properties.iter() {
        check_separators("a property's name", name)?;
        check_separators("a property's value", value)?;
        if name.is_empty() || value.is_empty() {
            return Err(Error::invalid(format!(
                "the property {:?} has an empty name or value",
                excerpt(name)
            )));
        }
        if [TAGS, KEYS, CRC, BATCH, SYNC, MULTI_DISPATCH].contains(&name) {
            return Err(Error::invalid(format!("the property name {name} is reserved")));
        }
    }
    Ok(())
}

/// Fails if `text` holds one of the bytes that divide properties.
fn check_separators(what: &str, text: &str) -> Result<()> {
    // A fold has no early exit, so it vectorises.
    if text.bytes().fold(false, |found, byte| found | matches!(byte, NAME_END | PAIR_END)) {
        return Err(Error::invalid(format!("{what} holds a separator byte (0x01 or 0x02)")));
    }
    Ok(())
}

impl<'a> RecordEncoder<'a> {
    /// `message` must have passed [`validate`].
    pub fn new(message: &'a Message<'a>, store_host: SocketAddr, continues_batch: bool) -> Self {
        let mut encoder = Self {
            message,
            store_host,
            continues_batch,
            has_stamp: false,
            properties_len: record_crc::LEN,
            size: 0,
        };
        let mut len = 0;
        encoder.emit_properties(|piece| len += piece.len());
        encoder.properties_len += len;
        // The stamp gives way to the message's own properties. A seal is found from its end by its length, which every
        // release must agree on, so a note has none.
        let has_room = encoder.properties_len + sync_stamp::LEN <= properties::MAX_LEN;
        if !continues_batch && has_room && !state::is_note(message) {
            encoder.has_stamp = true;
            encoder.properties_len += sync_stamp::LEN;
        }
        encoder.size = FIXED_LEN
            + usize::from(message.topic.len() > MAX_TOPIC)
            + IPV6_EXTRA * (usize::from(encoder.born_host().is_ipv6()) + usize::from(store_host.is_ipv6()))
            + message.body.len()
            + message.topic.len()
            + encoder.properties_len;
        encoder
    }

    pub fn check_properties_len(&self) -> Result<()> {
        if self.properties_len <= properties::MAX_LEN {
            return Ok(());
        }
        Err(Error::invalid(format!(
            "the properties take {} bytes, with the tag, keys and checksum; the limit is {}",
            self.properties_len,
            properties::MAX_LEN
        )))
    }

    pub fn body_crc(&self) -> u32 {
        crc32fast::hash(self.message.body)
    }

    /// Writes the record into the first `self.size` bytes of `out`.
    pub fn write(&self, out: &mut [u8], place: Placement, body_crc: u32) {
        let message = self.message;
        let long_topic = message.topic.len() > MAX_TOPIC;
        let (state, prepared) = match message.transaction {
            Transaction::None => (0, 0),
            Transaction::Prepared => (record::PREPARED, 0),
            Transaction::Committed(prepared) => (record::COMMITTED, prepared.0),
            Transaction::RolledBack(prepared) => (record::ROLLED_BACK, prepared.0),
        };
        let sys_flag = message.sys_flag & !(record::TRANSACTION_BITS | record::BORN_V6 | record::STORE_V6)
            | state
            | if self.born_host().is_ipv6() { record::BORN_V6 } else { 0 }
            | if self.store_host.is_ipv6() { record::STORE_V6 } else { 0 };

        let (covered, crc_property) = out[..self.size].split_at_mut(self.size - record_crc::LEN);
        let covered_len = covered.len();
        let mut out = &mut *covered;
        out.put_u32(self.size as u32);
        out.put_u32(if long_topic { record::MAGIC_V2 } else { record::MAGIC_V1 });
        out.put_u32(record_crc::mask(body_crc));
        out.put_u32(message.queue);
        out.put_i32(message.flag);
        out.put_u64(place.queue_offset);
        out.put_u64(place.offset);
        out.put_u32(sys_flag);
        out.put_i64(message.born_ms.unwrap_or(place.store_ms));
        put_host(&mut out, self.born_host());
        out.put_i64(place.store_ms);
        put_host(&mut out, self.store_host);
        out.put_i32(message.redeliveries);
        out.put_u64(prepared);
        out.put_u32(message.body.len() as u32);
        let body_at = covered_len - out.len();
        out.put_slice(message.body);
        if long_topic {
            out.put_u8(0);
        }
        out.put_u8(message.topic.len() as u8);
        out.put_slice(message.topic.as_bytes());
        out.put_u16(self.properties_len as u16);
        self.emit_properties(|piece| out.put_slice(piece));
        if self.has_stamp {
            out.put_slice(&sync_stamp::encode(place.offset, place.durable));
        }
        debug_assert!(out.is_empty(), "a record is as long as it was measured");

        let mut crc = Hasher::new();
        if message.body.len() < COMBINE_FROM {
            crc.update(covered);
        } else {
            crc.update(&covered[..body_at]);
            crc.combine(&Hasher::new_with_initial_len(body_crc, message.body.len() as u64));
            crc.update(&covered[body_at + message.body.len()..]);
        }
        crc_property.copy_from_slice(&record_crc::encode(crc.finalize()));
    }

    fn born_host(&self) -> SocketAddr {
        self.message.born_host.unwrap_or(self.store_host)
    }

    /// Passes the encoded properties to `put` piece by piece, all but the sync stamp and the record CRC.
    #[inline]
    fn emit_properties(&self, mut put: impl FnMut(&[u8])) {
        let message = self.message;
        if message.properties.iter().any(|(name, _)| record_crc::is_restore_property(name.as_bytes())) {
            put(record_crc::OWN_MARK);
        }
        if !message.tag.is_empty() {
            put(b"TAGS\x01");
            put(message.tag.as_bytes());
            put(&[PAIR_END]);
        }
        if let Some((first, others)) = message.keys.split_first() {
            put(b"KEYS\x01");
            put(first.as_bytes());
            for key in others {
                put(b" ");
                put(key.as_bytes());
            }
            put(&[PAIR_END]);
        }
        for (name, value) in message.properties.iter() {
            put(name.as_bytes());
            put(&[NAME_END]);
            put(value.as_bytes());
            put(&[PAIR_END]);
        }
        if self.continues_batch {
            put(record_crc::BATCH_MARK);
        }
    }
}

#[inline]
fn put_host(out: &mut &mut [u8], host: SocketAddr) {
    match host.ip() {
        IpAddr::V4(ip) => out.put_slice(&ip.octets()),
        IpAddr::V6(ip) => out.put_slice(&ip.octets()),
    }
    out.put_u32(host.port().into());
}

/// The blank record that closes a segment with `room` bytes left.
pub fn blank(room: usize) -> [u8; BLANK_LEN] {
    ((room as u64) << 32 | u64::from(record::MAGIC_BLANK)).to_be_bytes()
}

/// A rolled-back record of `len` bytes, with which a repair fills a hole. `len` must be above [`FIXED_LEN`].
/// It has a record CRC if there is room for one.
pub fn filler(offset: u64, len: usize, store_ms: i64) -> Vec<u8> {
    let (flag, topic, transaction) = record::FILLER;
    let own_len = sync_stamp::LEN + record_crc::LEN;
    let spare = len.saturating_sub(FIXED_LEN + topic.len());
    let body = vec![0; spare.checked_sub(own_len).unwrap_or(spare)];
    let message = Message::new(topic, &body).flag(flag).transaction(transaction);
    let encoder = RecordEncoder::new(&message, ([0; 4], 0).into(), false);
    let mut bytes = vec![0; encoder.size];
    encoder.write(
        &mut bytes,
        Placement { offset, queue_offset: 0, store_ms, durable: 0 },
        encoder.body_crc(),
    );
    if encoder.size > len {
        // The properties do not fit. Cut them off, and correct their length and the record's size.
        bytes.truncate(encoder.size - own_len - 2);
        bytes.extend([0; 2]);
        bytes[..4].copy_from_slice(&(len as u32).to_be_bytes());
    }
    bytes
}
