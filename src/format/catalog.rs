//! The catalog: what the queue and index files durably hold, as of one log offset.

use std::ops::Range;

use bytes::{Buf, BufMut};

use super::entry::ENTRY_LEN;
use super::index::{Header, Shape};
use super::names;
use super::thinning::Thinning;

/// No queue offset reaches this, so a position in bytes cannot overflow.
pub const MAX_QUEUE_OFFSET: u64 = 1 << 56;
/// An index file has fewer entries than this that no slot leads to.
pub const MAX_UNCHAINED: u32 = 1 << 22;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Catalog {
    pub queue_file_size: u64,
    pub shape: Shape,
    /// If false, the files are not to be trusted, and only each queue's `end` and `last_offset` hold.
    pub complete: bool,
    /// Every record before this log offset is accounted for.
    pub offset: u64,
    /// The log offsets of prepared records that await a decision.
    pub undecided: Vec<u64>,
    pub queues: Vec<(String, u32, QueueFiles)>,
    pub index: Vec<IndexFile>,
    /// The tables' snapshot must cover the log up to here. Version 1 lacks this field.
    pub tables_end: u64,
    /// The state records from here up to `offset` may be missing from the snapshot. Versions 1 and 2 lack this field.
    pub tables_from: u64,
    /// It holds even if the catalog is not complete. Versions 1 and 2 lack it.
    pub thinning: Thinning,
}

/// What one queue's files hold.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueFiles {
    /// The entries before this one stand for no live record.
    pub start: u64,
    /// The next queue offset.
    pub end: u64,
    /// The log offset in the last entry.
    pub last_offset: u64,
    /// The files are consecutive, and the last holds the entry `end - 1`.
    pub files: Vec<QueueFile>,
}

/// What one queue file holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueFile {
    /// The CRC of the file's entries.
    pub crc: u32,
    /// The log offset in its last entry.
    pub last_offset: u64,
}

/// What one index file holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IndexFile {
    /// The 17 digits of its name.
    pub name: u64,
    /// The header for all of its entries,
    pub header: Header,
    /// and the one in the file, which counts only those that slots lead to. Only in the newest file can they differ.
    pub chained: Header,
    /// The CRC of the chained entries.
    pub links_crc: u32,
    /// The CRC of the others, with zeros for the field that chains them.
    pub unchained_crc: u32,
    /// The sum of [`slot_term`] over all slots, which can be updated one slot at a time.
    pub slots_sum: u64,
}

impl QueueFiles {
    /// Forgets the files, and keeps the queue's next offset.
    pub fn keep_only_end(&mut self) {
        self.start = self.end;
        self.files.clear();
    }
}

impl IndexFile {
    /// The numbers of the entries that no slot leads to yet.
    pub fn unchained(&self) -> Range<u32> {
        self.chained.next..self.header.next
    }

    /// The stretch of the log in which its records start.
    pub fn covers(&self) -> Range<u64> {
        self.header.first_offset..self.header.last_offset.saturating_add(1)
    }
}

/// One slot's share of [`IndexFile::slots_sum`]. `head` is the number of the slot's newest entry.
pub fn slot_term(slot: u32, head: u32) -> u64 {
    (u64::from(slot) << 1 | 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(32).wrapping_mul(head.into())
}

/// Whether a queue file may have this size.
pub fn is_queue_file_size(size: u64) -> bool {
    (ENTRY_LEN..=i32::MAX as u64).contains(&size) && size.is_multiple_of(ENTRY_LEN)
}

impl Catalog {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = Vec::new();
        out.put_u64(self.queue_file_size);
        out.put_u32(self.shape.slots);
        out.put_u32(self.shape.entries);
        out.put_u8(self.complete.into());
        out.put_u64(self.offset);
        put_list(&mut out, &self.undecided, |out, &offset| out.put_u64(offset));
        put_list(&mut out, &self.queues, |out, (topic, id, queue)| put_queue(out, topic, *id, queue));
        put_list(&mut out, &self.index, put_index_file);
        out.put_u64(self.tables_end);
        out.put_u64(self.tables_from);
        if let Some(newest) = self.index.last() {
            out.put_slice(&newest.chained.encode());
            out.put_u32(newest.unchained_crc);
        }
        self.thinning.encode(&mut out);
        out
    }

    pub fn decode(payload: &[u8]) -> Option<Self> {
        let reader = &mut &payload[..];
        let queue_file_size = reader.try_get_u64().ok()?;
        let shape = Shape { slots: reader.try_get_u32().ok()?, entries: reader.try_get_u32().ok()? };
        if !is_queue_file_size(queue_file_size) || !shape.is_valid() {
            return None;
        }
        let mut catalog = Self {
            queue_file_size,
            shape,
            complete: reader.try_get_u8().ok()? != 0,
            offset: reader.try_get_u64().ok()?,
            undecided: get_list(reader, |reader| reader.try_get_u64().ok())?,
            queues: get_list(reader, |reader| get_queue(reader, queue_file_size / ENTRY_LEN))?,
            index: get_list(reader, |reader| get_index_file(reader, shape))?,
            tables_end: reader.try_get_u64().unwrap_or(0),
            tables_from: reader.try_get_u64().unwrap_or(u64::MAX),
            thinning: Thinning::default(),
        };
        catalog.tables_from = catalog.tables_from.min(catalog.offset);
        if let Some(newest) = catalog.index.last_mut().filter(|_| reader.has_remaining()) {
            let is_near = |chained: &Header| {
                newest.header.next.checked_sub(chained.next).is_some_and(|count| count < MAX_UNCHAINED)
            };
            newest.chained = Header::decode(reader).filter(is_near)?;
            newest.unchained_crc = reader.try_get_u32().ok()?;
        }
        if reader.has_remaining() {
            catalog.thinning = Thinning::decode(reader)?;
        }
        Some(catalog)
    }
}

fn put_queue(out: &mut Vec<u8>, topic: &str, id: u32, queue: &QueueFiles) {
    out.put_u8(topic.len() as u8);
    out.put_slice(topic.as_bytes());
    out.put_u32(id);
    out.put_u64(queue.start);
    out.put_u64(queue.end);
    out.put_u64(queue.last_offset);
    put_list(out, &queue.files, |out, file| {
        out.put_u32(file.crc);
        out.put_u64(file.last_offset);
    });
}

fn get_queue(reader: &mut &[u8], entries_per_file: u64) -> Option<(String, u32, QueueFiles)> {
    let topic_len = reader.try_get_u8().ok()?;
    let topic = str::from_utf8(reader.split_off(..topic_len.into())?).ok()?;
    let id = reader.try_get_u32().ok()?;
    names::check_stored_queue(topic, id).ok()?;
    let start = reader.try_get_u64().ok()?;
    let end = reader.try_get_u64().ok()?;
    let last_offset = reader.try_get_u64().ok()?;
    let files = get_list(reader, |reader| {
        Some(QueueFile { crc: reader.try_get_u32().ok()?, last_offset: reader.try_get_u64().ok()? })
    })?;
    if start > end || end > MAX_QUEUE_OFFSET || files.len() as u64 > end.div_ceil(entries_per_file) {
        return None;
    }
    Some((topic.to_owned(), id, QueueFiles { start, end, last_offset, files }))
}

fn put_index_file(out: &mut Vec<u8>, file: &IndexFile) {
    out.put_u64(file.name);
    out.put_slice(&file.header.encode());
    out.put_u32(file.links_crc);
    out.put_u64(file.slots_sum);
}

fn get_index_file(reader: &mut &[u8], shape: Shape) -> Option<IndexFile> {
    let name = reader.try_get_u64().ok()?;
    let header = Header::decode(reader).filter(|header| header.next <= shape.entries)?;
    Some(IndexFile {
        name,
        header,
        chained: header,
        unchained_crc: 0,
        links_crc: reader.try_get_u32().ok()?,
        slots_sum: reader.try_get_u64().ok()?,
    })
}

fn put_list<T>(out: &mut Vec<u8>, items: &[T], mut put: impl FnMut(&mut Vec<u8>, &T)) {
    out.put_u32(items.len() as u32);
    for item in items {
        put(out, item);
    }
}

/// The list grows as items are read, so a damaged count reserves nothing.
fn get_list<'a, T>(
    reader: &mut &'a [u8],
    mut item: impl FnMut(&mut &'a [u8]) -> Option<T>,
) -> Option<Vec<T>> {
    let mut items = Vec::new();
    for _ in 0..reader.try_get_u32().ok()? {
        items.push(item(reader)?);
    }
    Some(items)
}
