//! Parsing a commit-log record.

use std::fmt;
use std::net::{IpAddr, Ipv4Addr, SocketAddr};
use std::ops::RangeInclusive;

use bytes::Buf;

use super::properties::{self, KEYS, TAGS};
use super::record_crc::{self, Presence};
use crate::{LogOffset, Message, Transaction};

/// The sizes that a segment may have. A blank record states its length in 31 bits.
pub const SEGMENT_SIZES: RangeInclusive<u64> = 4096..=i32::MAX as u64;

/// The magic number of a record with a one-byte topic length.
pub const MAGIC_V1: u32 = 0xDAA3_20A7;
/// As v1, with a two-byte topic length.
pub const MAGIC_V2: u32 = 0xDAA3_20AB;
/// The magic number of a blank record.
pub const MAGIC_BLANK: u32 = 0xCBD4_3194;
/// A blank record closes a segment, so every record leaves this much room behind it.
pub const BLANK_LEN: usize = 8;
/// A v1 record with IPv4 hosts, less its body, topic and properties.
pub const FIXED_LEN: usize = 91;
/// How many more bytes an IPv6 host takes than an IPv4 one.
pub const IPV6_EXTRA: usize = 12;
/// The fields before the body take at most this much.
pub const HEAD_LEN: usize = 88 + 2 * IPV6_EXTRA;
/// The longest head, topic and properties.
const MAX_OVERHEAD: u32 = 3 << 16;
/// The first byte of both [`MAGIC_V1`] and [`MAGIC_V2`]. A search for the start of a record looks for it.
pub const MAGIC_LEAD: u8 = MAGIC_V1.to_be_bytes()[0];
/// The position of the magic number in a record.
pub const MAGIC_AT: usize = 4;

/// The bits of `sys_flag` that hold the transaction state: one of the next three values, or none.
pub const TRANSACTION_BITS: u32 = 0xC;
pub const PREPARED: u32 = 0x4;
pub const COMMITTED: u32 = 0x8;
pub const ROLLED_BACK: u32 = 0xC;
/// Set in `sys_flag` if the producer's address is IPv6.
pub const BORN_V6: u32 = 0x10;
/// Set in `sys_flag` if the store's address is IPv6.
pub const STORE_V6: u32 = 0x20;
/// Set in `sys_flag` if the one record stands for several queue offsets.
pub const INNER_BATCH: u32 = 0x80;

/// The flag of the fillers that a repair writes. See `filler.rs`.
pub const LOST: i32 = i32::from_be_bytes(*b"LOST");
/// The flag of those that thinning writes,
pub const THINNED: i32 = i32::from_be_bytes(*b"GONE");
/// unless they stand for one record, and keep its topic.
pub const STUB: i32 = i32::from_be_bytes(*b"STUB");
pub const FILLER_TOPIC: &str = "_";

/// Why some bytes are not a whole record.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    Empty,
    Magic,
    Size,
    Lengths,
    Offset,
    Text,
    BodyCrc,
    RecordCrc,
    Salt,
    Unreadable,
}

impl fmt::Display for Defect {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(match self {
            Self::Empty => "zeros where a record should start",
            Self::Magic => "no record starts here (wrong magic number)",
            Self::Size => "the record's size does not fit the segment",
            Self::Lengths => "the record's lengths do not add up to its size",
            Self::Offset => "the record names another offset as its own",
            Self::Text => "the record's topic or properties are not valid text",
            Self::BodyCrc => "the body's checksum does not match",
            Self::RecordCrc => "the whole-record checksum does not match",
            Self::Salt => {
                "the record lacks its segment's salt, so it is left from an earlier use of the file"
            }
            Self::Unreadable => "the disk cannot read a block there",
        })
    }
}

/// Where a record's parts start. Only [`parse`] makes one, so each lies within the record.
#[derive(Clone, Copy, Debug)]
pub struct Layout {
    size: u32,
    body: u32,
    body_end: u32,
    topic: u32,
    properties: u32,
}

impl Layout {
    pub fn size(self) -> usize {
        self.size as usize
    }
}

/// A record whose structure is sound. [`View::check`] tests its checksums.
#[derive(Clone, Copy)]
pub struct View<'a> {
    bytes: &'a [u8],
    layout: Layout,
}

/// Parses the record at the start of `rest`, which runs at most to the end of its segment, `room` bytes
/// away. `None` is the blank record that closes the segment.
#[inline(always)]
pub fn parse(rest: &[u8], offset: u64, room: usize) -> Result<Option<View<'_>>, Defect> {
    let head: &[u8; BLANK_LEN] = rest.first_chunk().ok_or(Defect::Size)?;
    let size = u32::from_be_bytes(field(head, 0));
    let magic = u32::from_be_bytes(field(head, MAGIC_AT));
    match magic {
        MAGIC_V1 | MAGIC_V2 => {}
        MAGIC_BLANK if size as usize == room => return Ok(None),
        MAGIC_BLANK => return Err(Defect::Size),
        0 if size == 0 => return Err(Defect::Empty),
        _ => return Err(Defect::Magic),
    }
    let bytes =
        rest.get(..size as usize).filter(|bytes| bytes.len() + BLANK_LEN <= room).ok_or(Defect::Size)?;
    let view = View { bytes, layout: measure(bytes, magic).ok_or(Defect::Lengths)? };
    if view.offset() != offset {
        return Err(Defect::Offset);
    }
    let topic = view.topic_bytes();
    // Nearly every topic is ASCII without a zero byte, which needs no closer look.
    let is_plain = |word: &[u8; 4]| {
        (u32::from_ne_bytes(*word).wrapping_sub(0x0101_0101) | u32::from_ne_bytes(*word)) & 0x8080_8080 == 0
    };
    let is_ascii = match topic.first_chunk().zip(topic.last_chunk()) {
        Some((first, last)) => {
            is_plain(first) & is_plain(last) && (topic.len() <= 8 || topic.as_chunks().0.iter().all(is_plain))
        }
        None => topic.iter().all(|byte| (1..0x80).contains(byte)),
    };
    if topic.is_empty() || (!is_ascii && (topic.contains(&0) || view.topic().is_empty())) {
        return Err(Defect::Text);
    }
    Ok(Some(view))
}

/// Whether these bytes start as a record does, and not as a blank.
#[inline]
pub fn has_magic(head: &[u8]) -> bool {
    matches!(u32::from_be_bytes(field(head, MAGIC_AT)), MAGIC_V1 | MAGIC_V2)
}

/// The `N` bytes at position `at`, or zeros if they are not all there.
#[inline(always)]
pub fn field<const N: usize>(bytes: &[u8], at: usize) -> [u8; N] {
    bytes.get(at..at + N).and_then(|field| field.try_into().ok()).unwrap_or([0; N])
}

/// The log offset at which the record with this head says that it lies.
#[cfg(feature = "replication")]
pub fn claimed_offset(head: &[u8]) -> u64 {
    u64::from_be_bytes(field(head, 28))
}

/// Whether a record with this head may be a filler that thinning has written.
pub fn may_be_thinned(head: &[u8]) -> bool {
    let sys_flag = u32::from_be_bytes(field(head, 36));
    i32::from_be_bytes(field(head, 16)) == THINNED && sys_flag == ROLLED_BACK
}

/// The sizes that a record with this head may have, if one of its bits is flipped.
pub fn possible_sizes(head: &[u8], offset: u64) -> impl Iterator<Item = u32> {
    let claimed = u32::from_be_bytes(field(head, 0));
    let rest = head.get(MAGIC_AT..).unwrap_or_default();
    let fits_head = move |size: &u32| needed_len(&[&size.to_be_bytes(), rest].concat(), offset).is_ok();
    [claimed].into_iter().chain((0..32).map(move |bit| claimed ^ 1 << bit).filter(fits_head))
}

/// How many bytes [`parse`] needs. `head` is the record's first [`HEAD_LEN`] bytes, or all that are left.
/// A size that disagrees with the rest of the head is refused, so that garbage does not lead to a huge copy.
pub fn needed_len(head: &[u8], offset: u64) -> Result<usize, Defect> {
    let field = |at: usize| head.get(at..).unwrap_or_default();
    if !has_magic(head) {
        return Ok(head.len());
    }
    let sys_flag = field(36).try_get_u32().unwrap_or(0);
    let v6_hosts = (sys_flag & (BORN_V6 | STORE_V6)).count_ones() as usize;
    let size = field(0).try_get_u32().map_err(|_| Defect::Size)?;
    let body_len = field(84 + IPV6_EXTRA * v6_hosts).try_get_u32().map_err(|_| Defect::Size)?;
    if size.checked_sub(body_len).is_none_or(|overhead| overhead > MAX_OVERHEAD) {
        return Err(Defect::Lengths);
    }
    if field(28).try_get_u64().ok() != Some(offset) {
        return Err(Defect::Offset);
    }
    Ok(size as usize)
}

/// The most bytes that a record with this head can have, if it looks as if it was written at `offset` no earlier
/// than `since_ms`. Any one field may be damaged. `None` is for the stale bytes of a recycled segment.
pub fn fresh_len(head: &[u8], offset: u64, since_ms: i64) -> Option<u64> {
    let field = |at: usize| head.get(at..).unwrap_or_default();
    let sys_flag = field(36).try_get_u32().ok()?;
    let born_extra = if sys_flag & BORN_V6 == 0 { 0 } else { IPV6_EXTRA };
    let is_recent = field(56 + born_extra).try_get_i64().ok()? >= since_ms;
    if field(28).try_get_u64().ok()? != offset && !(has_magic(head) && is_recent) {
        return None;
    }
    let size = field(0).try_get_u32().ok()?;
    let v6_hosts = (sys_flag & (BORN_V6 | STORE_V6)).count_ones() as usize;
    let body_len = field(84 + IPV6_EXTRA * v6_hosts).try_get_u32().ok()?;
    Some(u64::from(size.max(body_len)) + u64::from(MAX_OVERHEAD))
}

/// Finds where the record's parts start. `None` if their lengths do not add up to that of `bytes`.
#[inline(always)]
fn measure(bytes: &[u8], magic: u32) -> Option<Layout> {
    if bytes.len() < FIXED_LEN {
        return None;
    }
    let sys_flag = u32::from_be_bytes(field(bytes, 36));
    let v6_hosts = usize::from(sys_flag & BORN_V6 != 0) + usize::from(sys_flag & STORE_V6 != 0);
    let body = 88 + IPV6_EXTRA * v6_hosts;
    let body_len = u32::from_be_bytes(*bytes.get(..body)?.last_chunk()?) as usize;
    let body_end = body.checked_add(body_len)?;
    let (topic, topic_len) = match (magic, bytes.get(body_end..)?) {
        (MAGIC_V2, &[high, low, ..]) => (body_end + 2, u16::from_be_bytes([high, low]).into()),
        (MAGIC_V1, &[len, ..]) => (body_end + 1, usize::from(len)),
        _ => return None,
    };
    let properties = topic + topic_len + 2;
    let properties_len = u16::from_be_bytes(*bytes.get(..properties)?.last_chunk()?);
    let [size, body, body_end, topic, properties] =
        [bytes.len(), body, body_end, topic, properties].map(|position| position as u32);
    (size - properties == u32::from(properties_len)).then_some(Layout {
        size,
        body,
        body_end,
        topic,
        properties,
    })
}

impl<'a> View<'a> {
    /// `rest` must start with the record that `layout` came from.
    #[inline]
    pub fn new(rest: &'a [u8], layout: Layout) -> Self {
        Self { bytes: &rest[..layout.size()], layout }
    }

    /// Tests the record CRC, or the body's CRC in a record that has no record CRC of its own.
    #[inline(always)]
    pub fn check(self) -> Result<Self, Defect> {
        if self.properties().len() >= record_crc::LEN && self.check_record_crc().is_ok() {
            return Ok(self);
        }
        self.check_without_record_crc()
    }

    fn check_without_record_crc(self) -> Result<Self, Defect> {
        match record_crc::presence(self.properties()) {
            Presence::Whole if record_crc::may_be_inherited(self.properties()) => {}
            Presence::Whole | Presence::Broken => return Err(Defect::RecordCrc),
            Presence::Absent => {}
        }
        if record_crc::mask(crc32fast::hash(self.body())) != u32::from_be_bytes(self.field(8)) {
            return Err(Defect::BodyCrc);
        }
        str::from_utf8(self.properties()).map(|_| self).map_err(|_| Defect::Text)
    }

    /// As [`check`](Self::check), for a record that must be ours, and so must end in a record CRC that matches.
    #[inline(always)]
    pub fn check_record_crc(self) -> Result<Self, Defect> {
        match self.bytes.split_last_chunk() {
            Some((covered, stored)) if record_crc::encode(crc32fast::hash(covered)) == *stored => Ok(self),
            _ => Err(Defect::RecordCrc),
        }
    }

    pub fn layout(self) -> Layout {
        self.layout
    }

    pub fn bytes(self) -> &'a [u8] {
        self.bytes
    }

    #[inline]
    pub fn queue(self) -> u32 {
        u32::from_be_bytes(self.field(12))
    }

    #[inline]
    pub fn flag(self) -> i32 {
        i32::from_be_bytes(self.field(16))
    }

    #[inline]
    pub fn queue_offset(self) -> u64 {
        u64::from_be_bytes(self.field(20))
    }

    #[inline]
    pub fn offset(self) -> u64 {
        u64::from_be_bytes(self.field(28))
    }

    /// The log offset just after the record.
    #[inline]
    pub fn end(self) -> u64 {
        self.offset() + u64::from(self.layout.size)
    }

    #[inline]
    pub fn sys_flag(self) -> u32 {
        u32::from_be_bytes(self.field(36))
    }

    pub fn born_ms(self) -> i64 {
        i64::from_be_bytes(self.field(40))
    }

    pub fn born_host(self) -> SocketAddr {
        self.host(48, BORN_V6)
    }

    pub fn store_ms(self) -> i64 {
        i64::from_be_bytes(self.field(self.store_time_at()))
    }

    pub fn store_host(self) -> SocketAddr {
        self.host(self.store_time_at() + 8, STORE_V6)
    }

    pub fn redeliveries(self) -> i32 {
        i32::from_be_bytes(self.field(self.redeliveries_at()))
    }

    #[inline]
    pub fn transaction(self) -> Transaction {
        let prepared = || LogOffset(u64::from_be_bytes(self.field(self.layout.body as usize - 12)));
        match self.sys_flag() & TRANSACTION_BITS {
            PREPARED => Transaction::Prepared,
            COMMITTED => Transaction::Committed(prepared()),
            ROLLED_BACK => Transaction::RolledBack(prepared()),
            _ => Transaction::None,
        }
    }

    #[inline]
    pub fn body(self) -> &'a [u8] {
        &self.bytes[self.layout.body as usize..self.layout.body_end as usize]
    }

    pub fn topic(self) -> &'a str {
        str::from_utf8(self.topic_bytes()).unwrap_or_default()
    }

    #[inline]
    pub fn topic_bytes(self) -> &'a [u8] {
        &self.bytes[self.layout.topic as usize..self.layout.properties as usize - 2]
    }

    #[inline]
    pub fn properties(self) -> &'a [u8] {
        &self.bytes[self.layout.properties as usize..]
    }

    /// Whether the next record belongs to the same batch.
    pub fn continues_batch(self) -> bool {
        record_crc::continues_batch(self.properties())
    }

    /// Whether this record only stands where others were.
    pub fn is_filler(self) -> bool {
        self.is_lost() || self.is_thinned() || self.is_stub()
    }

    /// Whether it is a filler that a repair has written.
    pub fn is_lost(self) -> bool {
        self.flag() == LOST && self.fills_space()
    }

    /// Whether it is a filler that thinning has written, and that tells nothing.
    #[inline]
    pub fn is_thinned(self) -> bool {
        self.flag() == THINNED && self.fills_space()
    }

    pub fn is_stub(self) -> bool {
        self.flag() == STUB && matches!(self.transaction(), Transaction::RolledBack(_))
    }

    #[cold]
    fn fills_space(self) -> bool {
        self.topic() == FILLER_TOPIC && self.transaction() == Transaction::RolledBack(Transaction::ELSEWHERE)
    }

    /// The offset that its queue's next message gets, if this record has moved that.
    pub fn queue_end(self) -> Option<u64> {
        if self.transaction().is_queued() {
            return Some(self.queue_offset() + 1);
        }
        Some(self.queue_offset()).filter(|&end| end > 0 && self.is_stub())
    }

    /// A message with this record's content. It takes no part in a transaction.
    pub fn to_message(self) -> Message<'a> {
        let property = |name: &str| properties::get(self.properties(), name).unwrap_or_default();
        let mut message = Message::new(self.topic(), self.body())
            .queue(self.queue())
            .tag(property(TAGS))
            .flag(self.flag())
            .sys_flag(self.sys_flag())
            .born_ms(self.born_ms())
            .born_host(self.born_host())
            .redeliveries(self.redeliveries());
        for key in properties::split_keys(property(KEYS)) {
            message = message.key(key);
        }
        for (name, value) in properties::of_user(self.properties()) {
            message = message.property(name, value);
        }
        message
    }

    /// Changes the count of redeliveries in a copy of this record's bytes.
    #[cfg(feature = "server")]
    pub fn set_redeliveries(self, copy: &mut [u8], count: i32) {
        copy[self.redeliveries_at()..][..4].copy_from_slice(&count.to_be_bytes());
    }

    fn redeliveries_at(self) -> usize {
        self.layout.body as usize - 16
    }

    /// The position of the store time, which follows the producer's address.
    fn store_time_at(self) -> usize {
        if self.sys_flag() & BORN_V6 == 0 { 56 } else { 56 + IPV6_EXTRA }
    }

    /// The address at position `at`. `v6_bit` is the bit of `sys_flag` that says whether it is IPv6.
    fn host(self, at: usize, v6_bit: u32) -> SocketAddr {
        let (ip, port_at): (IpAddr, usize) = match self.sys_flag() & v6_bit {
            0 => (Ipv4Addr::from(self.field::<4>(at)).into(), at + 4),
            _ => (self.field::<16>(at).into(), at + 16),
        };
        SocketAddr::new(ip, u32::from_be_bytes(self.field(port_at)) as u16)
    }

    /// The `N` bytes at position `at`.
    #[inline]
    fn field<const N: usize>(self, at: usize) -> [u8; N] {
        field(self.bytes, at)
    }
}
