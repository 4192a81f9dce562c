//! State records: the changes to positions, producers' numbers, topics, timers and jobs, kept in the log itself.
//!
//! A state record is a rolled-back message of a reserved topic, so neither we nor a broker put it in a queue.
//! Its body is a run of changes. Each is a tag byte and then the fields of its [`Change`], in order:
//! numbers as in `varint.rs`, and names and bytes after their length.

use std::time::Duration;

use super::jobs::{Progress, Rows};
use super::record::{BLANK_LEN, View};
use super::{jobs, record, varint};
use crate::{Compression, Message, TopicSettings, Transaction};

/// No other message may have this topic.
pub const TOPIC: &str = "%URINGLOG%";
const FLAG: i32 = i32::from_be_bytes(*b"STAT");
const NOT_QUEUED: Transaction = Transaction::RolledBack(Transaction::ELSEWHERE);
/// A state record takes at most this many bytes besides the names and the messages in it, if it has two changes.
pub const OVERHEAD: usize = 256;
/// The tag of [`Change::Note`].
const NOTE: u8 = 11;
/// The tag of [`Change::Timer`].
const TIMER: u8 = 6;
/// No log offset reaches this.
const MAX_OFFSET: u64 = 1 << 62;

/// One change to the tables. Where a log offset is `None`, it is that of the state record itself. It is given
/// only when a row is written again, so that it outlives its first record.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Change<'a> {
    Position {
        group: &'a str,
        topic: &'a str,
        queue: u32,
        position: u64,
        saved_at: Option<u64>,
    },
    GroupDeleted {
        group: &'a str,
    },
    TopicDeleted {
        topic: &'a str,
        before: Option<u64>,
    },
    /// Every copy of the log is to remove the bytes of the topic's messages before `before`, which have been deleted.
    TopicErased {
        topic: &'a str,
        before: u64,
        ordered_at: Option<u64>,
    },
    /// The default removes the row.
    TopicSettings {
        topic: &'a str,
        settings: TopicSettings,
    },
    /// Every row that still holds has a record at or after this offset. So thinning may remove the earlier ones in any order.
    Restated {
        before: u64,
    },
    /// The append that this record ends has a sequence number. It starts `back` bytes before this record.
    Numbered {
        producer: &'a str,
        sequence: u64,
        back: u64,
        content: Content,
    },
    /// A producer's last appends, written again.
    Producer {
        producer: &'a str,
        appends: Vec<NumberedAppend>,
    },
    /// A message that waits for its time, as a whole record with the log offset 0.
    Timer {
        due_ms: i64,
        id: Option<u64>,
        message: &'a [u8],
    },
    /// The timer whose record is at this log offset has been delivered or written again.
    TimerDone {
        at: u64,
    },
    /// The timer whose record is at this log offset has been cancelled. Format 2 has `TimerDone` for that.
    TimerCancelled {
        at: u64,
    },
    /// A group's progress through the jobs of one queue, which saves its position too, and the rows that have changed.
    Jobs {
        group: &'a str,
        topic: &'a str,
        queue: u32,
        progress: Progress,
        rows: Rows,
    },
    /// The segment before this record was closed early. A record or its blank starts at `last`, near its end.
    Rolled {
        last: u64,
    },
    /// Fills space. Only format 2 has it.
    Padding(&'a [u8]),
    /// One of the server's settings. An empty value removes it.
    Setting {
        key: &'a str,
        value: &'a [u8],
    },
    /// Bytes that replication keeps in the log. No table has them.
    Note(&'a [u8]),
}

/// Where an append with a sequence number went.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct NumberedAppend {
    pub sequence: u64,
    pub offset: u64,
    pub len: u32,
    /// `None` if all its messages are timed.
    pub queue_offset: Option<u64>,
    pub store_ms: i64,
    pub content: Content,
}

/// What a numbered append held.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Content {
    /// Format 2 does not say.
    Unknown,
    /// It had a timed message that has been cancelled.
    Cancelled,
    Digest(u32),
}

/// The message of a state record with this body.
pub fn message(body: &[u8]) -> Message<'_> {
    Message { is_state: true, ..Message::new(TOPIC, body).flag(FLAG).transaction(NOT_QUEUED) }
}

/// Whether a state record that is being appended begins with a new timed message.
pub fn holds_message(record: &Message<'_>) -> bool {
    record.body.first() == Some(&TIMER)
}

pub fn is_state(view: View<'_>) -> bool {
    view.flag() == FLAG && view.topic_bytes() == TOPIC.as_bytes() && view.transaction() == NOT_QUEUED
}

/// The changes in a state record's body. `None` if it is not one.
pub fn decode(mut body: &[u8]) -> Option<Vec<Change<'_>>> {
    let mut changes = Vec::new();
    while !body.is_empty() {
        changes.push(Change::decode(&mut body)?);
    }
    Some(changes)
}

pub fn encode(changes: &[Change<'_>]) -> Vec<u8> {
    let mut body = Vec::new();
    for change in changes {
        change.encode(&mut body);
    }
    body
}

/// The message that waits in a timer's state record. `None` for any other record.
pub fn waiting_message(view: View<'_>) -> Option<View<'_>> {
    let changes = decode(view.body()).filter(|_| is_state(view))?;
    let Change::Timer { message, .. } = *changes.last()? else { return None };
    record::parse(message, 0, message.len() + BLANK_LEN).ok().flatten()
}

impl<'a> Change<'a> {
    pub fn encode(&self, out: &mut Vec<u8>) {
        match *self {
            Self::Position { group, topic, queue, position, saved_at } => {
                out.push(1);
                put_bytes(out, group.as_bytes());
                put_bytes(out, topic.as_bytes());
                varint::put(out, queue.into());
                varint::put(out, position);
                put_optional(out, saved_at);
            }
            Self::GroupDeleted { group } => {
                out.push(2);
                put_bytes(out, group.as_bytes());
            }
            Self::TopicDeleted { topic, before } => {
                out.push(3);
                put_bytes(out, topic.as_bytes());
                put_optional(out, before);
            }
            Self::TopicErased { topic, before, ordered_at } => {
                out.push(16);
                put_bytes(out, topic.as_bytes());
                varint::put(out, before);
                put_optional(out, ordered_at);
            }
            Self::TopicSettings { topic, settings } => {
                out.push(17);
                put_bytes(out, topic.as_bytes());
                put_settings(out, settings);
            }
            Self::Restated { before } => {
                out.push(18);
                varint::put(out, before);
            }
            Self::Numbered { producer, sequence, back, content } => {
                out.push(12);
                put_bytes(out, producer.as_bytes());
                varint::put(out, sequence);
                varint::put(out, back);
                content.encode(out);
            }
            Self::Producer { producer, ref appends } => {
                out.push(13);
                put_bytes(out, producer.as_bytes());
                varint::put(out, appends.len() as u64);
                for append in appends {
                    append.encode(out);
                }
            }
            Self::Timer { due_ms, id, message } => {
                out.push(TIMER);
                varint::put_signed(out, due_ms);
                put_optional(out, id);
                put_bytes(out, message);
            }
            Self::TimerDone { at } => {
                out.push(7);
                varint::put(out, at);
            }
            Self::TimerCancelled { at } => {
                out.push(14);
                varint::put(out, at);
            }
            Self::Jobs { group, topic, queue, progress, ref rows } => {
                out.push(15);
                put_bytes(out, group.as_bytes());
                put_bytes(out, topic.as_bytes());
                varint::put(out, queue.into());
                jobs::encode(out, progress, rows);
            }
            Self::Rolled { last } => {
                out.push(8);
                varint::put(out, last);
            }
            Self::Padding(bytes) => {
                out.push(9);
                put_bytes(out, bytes);
            }
            Self::Setting { key, value } => {
                out.push(10);
                put_bytes(out, key.as_bytes());
                put_bytes(out, value);
            }
            Self::Note(bytes) => {
                out.push(NOTE);
                put_bytes(out, bytes);
            }
        }
    }

    pub fn decode(reader: &mut &'a [u8]) -> Option<Self> {
        // The tags 4 and 5 are format 2's forms of 12 and 13.
        Some(match *reader.split_off_first()? {
            1 => Self::Position {
                group: get_name(reader)?,
                topic: get_name(reader)?,
                queue: varint::get(reader)?.try_into().ok()?,
                position: varint::get(reader)?,
                saved_at: get_offset(reader)?.checked_sub(1),
            },
            2 => Self::GroupDeleted { group: get_name(reader)? },
            3 => Self::TopicDeleted { topic: get_name(reader)?, before: get_offset(reader)?.checked_sub(1) },
            tag @ (4 | 12) => Self::Numbered {
                producer: get_name(reader)?,
                sequence: varint::get(reader)?,
                back: get_offset(reader)?,
                content: if tag == 4 { Content::Unknown } else { Content::decode(reader)? },
            },
            tag @ (5 | 13) => {
                let producer = get_name(reader)?;
                let mut appends = Vec::new();
                for _ in 0..varint::get(reader)? {
                    appends.push(NumberedAppend::decode(reader, tag == 5)?);
                }
                Self::Producer { producer, appends }
            }
            TIMER => Self::Timer {
                due_ms: varint::get_signed(reader)?,
                id: get_offset(reader)?.checked_sub(1),
                message: get_bytes(reader)?,
            },
            7 => Self::TimerDone { at: get_offset(reader)? },
            8 => Self::Rolled { last: get_offset(reader)? },
            9 => Self::Padding(get_bytes(reader)?),
            10 => Self::Setting { key: get_name(reader)?, value: get_bytes(reader)? },
            NOTE => Self::Note(get_bytes(reader)?),
            14 => Self::TimerCancelled { at: get_offset(reader)? },
            15 => {
                let group = get_name(reader)?;
                let topic = get_name(reader)?;
                let queue = varint::get(reader)?.try_into().ok()?;
                let (progress, rows) = jobs::decode(reader)?;
                Self::Jobs { group, topic, queue, progress, rows }
            }
            16 => Self::TopicErased {
                topic: get_name(reader)?,
                before: get_offset(reader)?,
                ordered_at: get_offset(reader)?.checked_sub(1),
            },
            17 => Self::TopicSettings { topic: get_name(reader)?, settings: get_settings(reader)? },
            18 => Self::Restated { before: get_offset(reader)? },
            _ => return None,
        })
    }
}

impl NumberedAppend {
    fn encode(self, out: &mut Vec<u8>) {
        for number in [self.sequence, self.offset, self.len.into()] {
            varint::put(out, number);
        }
        put_optional(out, self.queue_offset);
        varint::put_signed(out, self.store_ms);
        self.content.encode(out);
    }

    fn decode(reader: &mut &[u8], is_format_2: bool) -> Option<Self> {
        Some(Self {
            sequence: varint::get(reader)?,
            offset: get_offset(reader)?,
            len: varint::get(reader)?.try_into().ok()?,
            queue_offset: get_offset(reader)?.checked_sub(u64::from(!is_format_2)),
            store_ms: varint::get_signed(reader)?,
            content: if is_format_2 { Content::Unknown } else { Content::decode(reader)? },
        })
    }
}

impl Content {
    fn encode(self, out: &mut Vec<u8>) {
        let number = match self {
            Self::Unknown => 0,
            Self::Cancelled => 1,
            Self::Digest(digest) => u64::from(digest) + 2,
        };
        varint::put(out, number);
    }

    fn decode(reader: &mut &[u8]) -> Option<Self> {
        Some(match varint::get(reader)? {
            0 => Self::Unknown,
            1 => Self::Cancelled,
            number => Self::Digest((number - 2).try_into().ok()?),
        })
    }
}

fn put_settings(out: &mut Vec<u8>, settings: TopicSettings) {
    let TopicSettings { retention_age, compact, tombstone_age, compress } = settings;
    varint::put(out, retention_age.map_or(0, |age| age.as_millis() as u64));
    varint::put(out, compact.into());
    varint::put(out, tombstone_age.as_millis() as u64);
    varint::put(out, compress as u64);
}

fn get_settings(reader: &mut &[u8]) -> Option<TopicSettings> {
    Some(TopicSettings {
        retention_age: Some(Duration::from_millis(get_offset(reader)?)).filter(|age| !age.is_zero()),
        compact: varint::get(reader)? != 0,
        tombstone_age: Duration::from_millis(get_offset(reader)?),
        compress: *Compression::ALL.get(varint::get(reader)? as usize)?,
    })
}

/// `None` is written as 0, and an offset as one more than it is.
fn put_optional(out: &mut Vec<u8>, offset: Option<u64>) {
    varint::put(out, offset.map_or(0, |offset| offset + 1));
}

pub fn get_offset(reader: &mut &[u8]) -> Option<u64> {
    varint::get(reader).filter(|&offset| offset <= MAX_OFFSET)
}

pub fn put_bytes(out: &mut Vec<u8>, bytes: &[u8]) {
    varint::put(out, bytes.len() as u64);
    out.extend_from_slice(bytes);
}

fn get_bytes<'a>(reader: &mut &'a [u8]) -> Option<&'a [u8]> {
    let len = varint::get(reader)?.try_into().ok()?;
    reader.split_off(..len)
}

pub fn get_name<'a>(reader: &mut &'a [u8]) -> Option<&'a str> {
    str::from_utf8(get_bytes(reader)?).ok()
}
