//! The catalog: what the queue and index files durably hold, as of one log offset.

use super::entry::ENTRY_LEN;
use super::index::{Header, Shape};
use super::names::{self, MAX_RETRY_TOPIC};
use bytes::Buf;

/// No queue offset reaches this, so a position in bytes cannot overflow.
pub const MAX_QUEUE_OFFSET: u64 = 1 << 56;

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
}

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct QueueFiles {
    /// The entries before this one stand for no live record.
    pub start: u64,
    /// The next queue offset.
    pub end: u64,
    /// The log offset in the last entry.
    pub last_offset: u64,
    /// Consecutive, and the last holds the entry `end - 1`.
    pub files: Vec<QueueFile>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct QueueFile {
    /// Of the file's entries.
    pub crc: u32,
    /// The log offset in its last entry.
    pub last_offset: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct IndexFile {
    /// The 17 digits of its name.
    pub name: u64,
    pub header: Header,
    pub links_crc: u32,
    /// The sum of [`slot_term`] over all slots, which can be updated one slot at a time.
    pub slots_sum: u64,
}

pub fn slot_term(slot: u32, head: u32) -> u64 {
    (u64::from(slot) << 1 | 1).wrapping_mul(0x9E37_79B9_7F4A_7C15).rotate_left(32).wrapping_mul(head.into())
}

pub fn is_queue_file_size(size: u64) -> bool {
    (ENTRY_LEN..=i32::MAX as u64).contains(&size) && size.is_multiple_of(ENTRY_LEN)
}

impl Catalog {
    pub fn encode(&self) -> Vec<u8> {
        let mut out = self.queue_file_size.to_be_bytes().to_vec();
        out.extend([self.shape.slots, self.shape.entries].map(u32::to_be_bytes).concat());
        out.push(self.complete.into());
        out.extend(self.offset.to_be_bytes());
        put_list(&mut out, &self.undecided, |out, offset| out.extend(offset.to_be_bytes()));
        put_list(&mut out, &self.queues, |out, (topic, id, queue)| {
            out.push(topic.len() as u8);
            out.extend(topic.bytes().chain(id.to_be_bytes()));
            out.extend([queue.start, queue.end, queue.last_offset].map(u64::to_be_bytes).as_flattened());
            put_list(out, &queue.files, |out, file| {
                out.extend(file.crc.to_be_bytes().into_iter().chain(file.last_offset.to_be_bytes()))
            });
        });
        put_list(&mut out, &self.index, |out, file| {
            out.extend(file.name.to_be_bytes().into_iter().chain(file.header.encode()));
            out.extend(file.links_crc.to_be_bytes().into_iter().chain(file.slots_sum.to_be_bytes()));
        });
        out
    }

    pub fn decode(payload: &[u8]) -> Option<Self> {
        let reader = &mut &payload[..];
        let queue_file_size = reader.try_get_u64().ok().filter(|&size| is_queue_file_size(size))?;
        let shape = Some(Shape { slots: reader.try_get_u32().ok()?, entries: reader.try_get_u32().ok()? })
            .filter(|shape| shape.is_valid())?;
        Some(Self {
            queue_file_size,
            shape,
            complete: reader.try_get_u8().ok()? != 0,
            offset: reader.try_get_u64().ok()?,
            undecided: list(reader, |reader| reader.try_get_u64().ok())?,
            queues: list(reader, |reader| queue(reader, queue_file_size / ENTRY_LEN))?,
            index: list(reader, |reader| {
                let name = reader.try_get_u64().ok()?;
                let header = Header::decode(reader).filter(|header| header.next <= shape.entries)?;
                Some(IndexFile {
                    name,
                    header,
                    links_crc: reader.try_get_u32().ok()?,
                    slots_sum: reader.try_get_u64().ok()?,
                })
            })?,
        })
    }
}

fn queue(reader: &mut &[u8], per_file: u64) -> Option<(String, u32, QueueFiles)> {
    let len = reader.try_get_u8().ok()?;
    let (topic, id) = (str::from_utf8(reader.split_off(..len.into())?).ok()?, reader.try_get_u32().ok()?);
    names::check_queue(topic, id, MAX_RETRY_TOPIC).ok()?;
    let (start, end, last_offset) =
        (reader.try_get_u64().ok()?, reader.try_get_u64().ok()?, reader.try_get_u64().ok()?);
    let files = list(reader, |reader| {
        Some(QueueFile { crc: reader.try_get_u32().ok()?, last_offset: reader.try_get_u64().ok()? })
    })?;
    let sound = start <= end && end <= MAX_QUEUE_OFFSET && files.len() as u64 <= end.div_ceil(per_file);
    sound.then(|| (topic.to_owned(), id, QueueFiles { start, end, last_offset, files }))
}

fn put_list<T>(out: &mut Vec<u8>, items: &[T], mut put: impl FnMut(&mut Vec<u8>, &T)) {
    out.extend((items.len() as u32).to_be_bytes());
    items.iter().for_each(|item| put(out, item));
}

/// The list grows as items are read, so a damaged count reserves nothing.
fn list<'a, T>(reader: &mut &'a [u8], mut item: impl FnMut(&mut &'a [u8]) -> Option<T>) -> Option<Vec<T>> {
    let mut items = Vec::new();
    for _ in 0..reader.try_get_u32().ok()? {
        items.push(item(reader)?);
    }
    Some(items)
}
