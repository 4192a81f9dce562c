//! Measuring and writing a commit-log record. Nothing here allocates unless it fails.

use std::net::SocketAddr;

use crc32fast::Hasher;

use super::crc_join::Factor;
use super::names::MAX_TOPIC;
use super::properties::{self, NAME_END, PAIR_END};
use super::record::{self, BLANK_LEN, FIXED_LEN, IPV6_EXTRA};
use super::record_crc;
use super::sync_stamp::{self, Salt};
use crate::{Error, Message, Result, Transaction};

/// For a body of this size or more, joining its CRC into the record's is quicker than reading it again.
const JOIN_FROM: usize = 512;

/// Encodes one valid message. It measures the record in advance, before its place in the log is known.
pub struct RecordEncoder<'a> {
    pub message: &'a Message<'a>,
    pub keys: &'a [&'a str],
    pub properties: &'a [(&'a str, &'a str)],
    store_host: &'a SocketAddr,
    /// Whether another record of the same batch follows this one.
    continues_batch: bool,
    has_own_mark: bool,
    /// The stamp gives way to properties that leave it no room.
    pub has_stamp: bool,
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
    pub salt: Salt,
}

impl Placement {
    /// For a record that is in no queue, and whose stamp shows nothing.
    pub const fn apart(offset: u64, store_ms: i64) -> Self {
        Self { offset, queue_offset: 0, store_ms, durable: 0, salt: Salt::ZEROS }
    }
}

/// What can be known of a record's checksums before it has its place.
#[derive(Clone, Copy, Debug)]
pub struct BodyCrc {
    crc: u32,
    factor: Option<Factor>,
}

impl BodyCrc {
    #[inline(always)]
    pub fn of(body: &[u8]) -> Self {
        let factor = (body.len() >= JOIN_FROM).then(|| Factor::of_len(body.len() as u32));
        Self { crc: crc32fast::hash(body), factor }
    }
}

impl<'a> RecordEncoder<'a> {
    /// `message` must be valid.
    #[inline(always)]
    pub fn new(message: &'a Message<'a>, store_host: &'a SocketAddr, continues_batch: bool) -> Self {
        let (keys, properties) = (&*message.keys, &*message.properties);
        let has_own_mark =
            properties.iter().any(|(name, _)| record_crc::is_restore_property(name.as_bytes()));
        let mut properties_len =
            record_crc::LEN + usize::from(continues_batch) * record_crc::BATCH_MARK.len();
        emit_properties(message.tag, keys, properties, has_own_mark, |piece| properties_len += piece.len());
        let has_stamp = properties_len + sync_stamp::LEN <= properties::MAX_LEN;
        properties_len += usize::from(has_stamp) * sync_stamp::LEN;
        let born_host = message.born_host.as_ref().unwrap_or(store_host);
        let size = FIXED_LEN
            + usize::from(message.topic.len() > MAX_TOPIC)
            + IPV6_EXTRA * (usize::from(born_host.is_ipv6()) + usize::from(store_host.is_ipv6()))
            + message.body.len()
            + message.topic.len()
            + properties_len;
        Self {
            message,
            keys,
            properties,
            store_host,
            continues_batch,
            has_own_mark,
            has_stamp,
            properties_len,
            size,
        }
    }

    #[inline]
    pub fn check_properties_len(&self) -> Result<()> {
        if self.has_stamp || self.properties_len <= properties::MAX_LEN {
            return Ok(());
        }
        let (len, limit) = (self.properties_len, properties::MAX_LEN);
        Err(Error::invalid(format!(
            "the properties take {len} bytes, with the tag, keys and checksum; the limit is {limit}"
        )))
    }

    /// Writes the record into the first `self.size` bytes of `out`.
    #[inline(always)]
    pub fn write(&self, out: &mut [u8], place: Placement, body_crc: BodyCrc) {
        let message = self.message;
        let (covered, crc_property) = out[..self.size].split_at_mut(self.size - record_crc::LEN);
        let covered_len = covered.len();
        let mut out = Out(covered);
        self.write_head(&mut out, place, body_crc.crc);
        let body_at = covered_len - out.0.len();
        out.put(message.body);
        if message.topic.len() > MAX_TOPIC {
            out.put(&[0]);
        }
        let mut topic = out.take(1 + message.topic.len() + 2);
        topic.put(&[message.topic.len() as u8]);
        topic.put_text(message.topic.as_bytes());
        topic.put(&(self.properties_len as u16).to_be_bytes());
        emit_properties(
            message.tag,
            self.keys,
            self.properties,
            self.has_own_mark,
            #[inline(always)]
            |piece| out.put_text(piece),
        );
        if self.has_stamp {
            out.put(&sync_stamp::encode(place.offset, place.durable, place.salt));
        }
        if self.continues_batch {
            out.put(record_crc::BATCH_MARK);
        }
        debug_assert!(out.0.is_empty(), "a record is as long as it was measured");

        let crc = match body_crc.factor {
            Some(factor) => {
                let head_crc = crc32fast::hash(&covered[..body_at]);
                let mut crc = Hasher::new_with_initial(factor.join(head_crc, body_crc.crc));
                crc.update(&covered[body_at + message.body.len()..]);
                crc.finalize()
            }
            None => crc32fast::hash(covered),
        };
        crc_property.copy_from_slice(&record_crc::encode(crc));
    }

    #[inline(always)]
    fn write_head(&self, out: &mut Out<'_>, place: Placement, body_crc: u32) {
        let message = self.message;
        let born_host = message.born_host.as_ref().unwrap_or(self.store_host);
        let (state, prepared) = match message.transaction {
            Transaction::None => (0, 0),
            Transaction::Prepared => (record::PREPARED, 0),
            Transaction::Committed(prepared) => (record::COMMITTED, prepared.0),
            Transaction::RolledBack(prepared) => (record::ROLLED_BACK, prepared.0),
        };
        let sys_flag = message.sys_flag & !(record::TRANSACTION_BITS | record::BORN_V6 | record::STORE_V6)
            | state
            | if born_host.is_ipv6() { record::BORN_V6 } else { 0 }
            | if self.store_host.is_ipv6() { record::STORE_V6 } else { 0 };
        let magic = if message.topic.len() > MAX_TOPIC { record::MAGIC_V2 } else { record::MAGIC_V1 };

        let mut fields = out.take(48);
        fields.put(&(self.size as u32).to_be_bytes());
        fields.put(&magic.to_be_bytes());
        fields.put(&record_crc::mask(body_crc).to_be_bytes());
        fields.put(&message.queue.to_be_bytes());
        fields.put(&message.flag.to_be_bytes());
        fields.put(&place.queue_offset.to_be_bytes());
        fields.put(&place.offset.to_be_bytes());
        fields.put(&sys_flag.to_be_bytes());
        fields.put(&message.born_ms.unwrap_or(place.store_ms).to_be_bytes());
        match (born_host, self.store_host) {
            // The same code is compiled twice, so that the usual head has a fixed length.
            (SocketAddr::V4(_), SocketAddr::V4(_)) => {
                self.write_hosts(&mut out.take(40), born_host, place, prepared)
            }
            _ => self.write_hosts(out, born_host, place, prepared),
        }
    }

    /// Writes the rest of the head, from the first host on.
    #[inline(always)]
    fn write_hosts(&self, out: &mut Out<'_>, born_host: &SocketAddr, place: Placement, prepared: u64) {
        out.put_host(born_host);
        out.put(&place.store_ms.to_be_bytes());
        out.put_host(self.store_host);
        out.put(&self.message.redeliveries.to_be_bytes());
        out.put(&prepared.to_be_bytes());
        out.put(&(self.message.body.len() as u32).to_be_bytes());
    }
}

/// Passes the message's own encoded properties to `put`, piece by piece.
#[inline(always)]
fn emit_properties(
    tag: &str,
    keys: &[&str],
    properties: &[(&str, &str)],
    has_own_mark: bool,
    mut put: impl FnMut(&[u8]),
) {
    if has_own_mark {
        put(record_crc::OWN_MARK);
    }
    if !tag.is_empty() {
        put(b"TAGS\x01");
        put(tag.as_bytes());
        put(&[PAIR_END]);
    }
    if let Some((first, others)) = keys.split_first() {
        put(b"KEYS\x01");
        put(first.as_bytes());
        for key in others {
            put(b" ");
            put(key.as_bytes());
        }
        put(&[PAIR_END]);
    }
    for (name, value) in properties {
        put(name.as_bytes());
        put(&[NAME_END]);
        put(value.as_bytes());
        put(&[PAIR_END]);
    }
}

/// The bytes that are still to be filled. Unlike `BufMut`, it is always inlined, so a field takes one store.
struct Out<'a>(&'a mut [u8]);

impl<'a> Out<'a> {
    /// Fields that are put into a part of a fixed length need no further check of their bounds.
    #[inline(always)]
    fn take(&mut self, len: usize) -> Self {
        let (taken, rest) = std::mem::take(&mut self.0).split_at_mut(len);
        self.0 = rest;
        Self(taken)
    }

    #[inline(always)]
    fn put(&mut self, bytes: &[u8]) {
        self.take(bytes.len()).0.copy_from_slice(bytes);
    }

    /// As [`put`](Self::put). For a short text, a call to the C library would take longer than the copy.
    #[inline(always)]
    fn put_text(&mut self, text: &[u8]) {
        let out = self.take(text.len()).0;
        match text.len() {
            4..=8 => copy_ends::<4>(out, text),
            9..=16 => copy_ends::<8>(out, text),
            _ => out.copy_from_slice(text),
        }
    }

    #[inline(always)]
    fn put_host(&mut self, host: &SocketAddr) {
        match host {
            SocketAddr::V4(host) => self.put(&host.ip().octets()),
            SocketAddr::V6(host) => self.put(&host.ip().octets()),
        }
        self.put(&u32::from(host.port()).to_be_bytes());
    }
}

/// Copies a text of `N` to `2 * N` bytes by its first and its last `N`.
#[inline(always)]
fn copy_ends<const N: usize>(out: &mut [u8], text: &[u8]) {
    if let (Some(to), Some(from)) = (out.first_chunk_mut::<N>(), text.first_chunk()) {
        *to = *from;
    }
    if let (Some(to), Some(from)) = (out.last_chunk_mut::<N>(), text.last_chunk()) {
        *to = *from;
    }
}

/// The blank record that closes a segment with `room` bytes left.
pub fn blank(room: usize) -> [u8; BLANK_LEN] {
    ((room as u64) << 32 | u64::from(record::MAGIC_BLANK)).to_be_bytes()
}
