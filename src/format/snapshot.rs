//! A snapshot of the tables: what the state records before one log offset add up to.
//!
//! It has that offset, the number of timers, the timers, and then the other rows up to its end. Each of those
//! is the log offset of its last state record, and the change that makes it again.

use super::state::{Change, get_offset};
use super::varint;

/// A message that waits for its time. There can be millions, so it is packed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[repr(Rust, packed(4))]
pub struct Timer {
    /// The log offset of the state record that holds the message now.
    pub at: u64,
    /// The log offset of the first one that did, which the user knows.
    pub id: u64,
    pub due_ms: i64,
    /// The length of the state record.
    pub len: u32,
}

#[derive(Debug, Default, PartialEq, Eq)]
pub struct Snapshot<'a> {
    /// The end of the last state record that it covers.
    pub end: u64,
    /// In the order of the log.
    pub timers: Vec<Timer>,
    pub rows: Vec<(u64, Change<'a>)>,
}

/// `timers` must be in the order of the log, and there must be `count` of them.
pub fn encode<'a>(
    end: u64,
    count: usize,
    timers: impl Iterator<Item = Timer>,
    rows: impl Iterator<Item = (u64, Change<'a>)>,
) -> Vec<u8> {
    let mut out = Vec::with_capacity(count * 13);
    varint::put(&mut out, end);
    varint::put(&mut out, count as u64);
    // Each timer is stated by its difference from the one before.
    let mut last_at = 0;
    let mut last_due_ms = 0_i64;
    for Timer { at, id, due_ms, len } in timers {
        varint::put(&mut out, at - last_at);
        varint::put(&mut out, at - id);
        varint::put_signed(&mut out, due_ms.wrapping_sub(last_due_ms));
        varint::put(&mut out, len.into());
        last_at = at;
        last_due_ms = due_ms;
    }
    for (at, change) in rows {
        varint::put(&mut out, at);
        change.encode(&mut out);
    }
    out
}

impl<'a> Snapshot<'a> {
    pub fn decode(mut payload: &'a [u8]) -> Option<Self> {
        let reader = &mut payload;
        let mut snapshot = Self { end: get_offset(reader)?, ..Self::default() };
        let mut at = 0;
        let mut due_ms = 0_i64;
        for _ in 0..varint::get(reader)? {
            at = Some(at + get_offset(reader)?).filter(|&at| at < snapshot.end)?;
            let id = at.checked_sub(get_offset(reader)?)?;
            due_ms = due_ms.wrapping_add(varint::get_signed(reader)?);
            let len = varint::get(reader)?.try_into().ok().filter(|&len| len > 0)?;
            snapshot.timers.push(Timer { at, id, due_ms, len });
        }
        while !reader.is_empty() {
            let at = varint::get(reader)?;
            let change = Change::decode(reader)?;
            // A row always states its first log offset, since `at` may be no offset at all.
            if matches!(
                change,
                Change::Position { saved_at: None, .. }
                    | Change::TopicDeleted { before: None, .. }
                    | Change::TopicErased { ordered_at: None, .. }
            ) {
                return None;
            }
            snapshot.rows.push((at, change));
        }
        Some(snapshot)
    }
}

#[test]
fn a_row_must_state_its_first_offset() {
    let position = |saved_at| Change::Position { group: "g", topic: "t", queue: 0, position: 1, saved_at };
    let deletion = |before| Change::TopicDeleted { topic: "t", before };
    for (change, is_valid) in [(position(Some(3)), true), (position(None), false), (deletion(None), false)] {
        let payload = encode(9, 0, std::iter::empty(), [(u64::MAX, change)].into_iter());
        assert_eq!(Snapshot::decode(&payload).is_some(), is_valid);
    }
}
