//! What a state record says of one group's jobs in one queue.
//!
//! The group has looked at the queue up to `next`. Each job before that is done, unless it has a row, or has the key of an
//! earlier job that has one. So a stuck job takes one row, however many others pass it or wait behind it.

use super::varint;

/// A row takes at most this many bytes.
pub const ROW_LEN: usize = 48;
/// A change takes at most this many besides its names and its rows.
pub const HEADER_LEN: usize = 56;
/// No offset or count reaches this.
const MAX_NUMBER: u64 = 1 << 62;
const HAS_KEY: u8 = 4;

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Progress {
    /// The group's position: all jobs before it are done.
    pub position: u64,
    pub next: u64,
    /// The [`digest`] of all rows. It shows whether a repair has lost a change.
    pub digest: u32,
    /// At most this many jobs before `next` wait behind an earlier one of their key.
    pub behind: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Phase {
    /// It can be claimed from `until_ms` on.
    Waiting = 1,
    /// Its lease ends at `until_ms`.
    Claimed = 2,
    /// The row stays because the job lies beyond `next`, or until the next job of its key has been found.
    Done = 3,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Row {
    pub phase: Phase,
    /// The log offset of the job's message.
    pub at: u64,
    pub until_ms: i64,
    pub attempts: u32,
    /// A random number that tells one claim from another.
    pub token: u32,
    /// The CRC-32 of the job's key, if it was taken in order.
    pub key: Option<u32>,
}

impl Row {
    /// For a job that has not been claimed yet.
    pub fn new(at: u64, key: Option<u32>) -> Self {
        Self { phase: Phase::Waiting, at, until_ms: 0, attempts: 0, token: 0, key }
    }
}

/// Rows by their queue offsets. `None` removes one.
pub type Rows = Vec<(u64, Option<Row>)>;

/// The XOR of a hash of each row's queue offset.
pub fn digest(offsets: impl IntoIterator<Item = u64>) -> u32 {
    let hash = |offset: u64| {
        let mixed = (offset + 1).wrapping_mul(0x9E37_79B9_7F4A_7C15);
        ((mixed ^ mixed >> 32).wrapping_mul(0x9E37_79B9_7F4A_7C15) >> 32) as u32
    };
    offsets.into_iter().fold(0, |all, offset| all ^ hash(offset))
}

pub fn encode(out: &mut Vec<u8>, progress: Progress, rows: &Rows) {
    for number in
        [progress.position, progress.next, progress.digest.into(), progress.behind, rows.len() as u64]
    {
        varint::put(out, number);
    }
    for &(offset, row) in rows {
        varint::put(out, offset);
        out.push(row.map_or(0, |row| row.phase as u8 | row.key.map_or(0, |_| HAS_KEY)));
        let Some(row) = row else { continue };
        varint::put(out, row.at);
        varint::put_signed(out, row.until_ms);
        for number in [row.attempts, row.token].into_iter().chain(row.key) {
            varint::put(out, number.into());
        }
    }
}

pub fn decode(reader: &mut &[u8]) -> Option<(Progress, Rows)> {
    let progress = Progress {
        position: get_number(reader)?,
        next: get_number(reader)?,
        digest: get_u32(reader)?,
        behind: get_number(reader)?,
    };
    let mut rows = Vec::new();
    for _ in 0..varint::get(reader)? {
        let offset = get_number(reader)?;
        let row = match *reader.split_off_first()? {
            0 => None,
            kind => Some(decode_row(reader, kind)?),
        };
        rows.push((offset, row));
    }
    Some((progress, rows))
}

fn decode_row(reader: &mut &[u8], kind: u8) -> Option<Row> {
    let phases = [Phase::Waiting, Phase::Claimed, Phase::Done];
    Some(Row {
        phase: phases.into_iter().find(|&phase| phase as u8 == kind & !HAS_KEY)?,
        at: get_number(reader)?,
        until_ms: varint::get_signed(reader)?,
        attempts: get_u32(reader)?,
        token: get_u32(reader)?,
        key: if kind & HAS_KEY == 0 { None } else { Some(get_u32(reader)?) },
    })
}

fn get_number(reader: &mut &[u8]) -> Option<u64> {
    varint::get(reader).filter(|&number| number <= MAX_NUMBER)
}

fn get_u32(reader: &mut &[u8]) -> Option<u32> {
    varint::get(reader)?.try_into().ok()
}

#[test]
fn the_largest_row_fits_its_bound_and_comes_back() {
    let (key, attempts, token) = (Some(u32::MAX), u32::MAX, u32::MAX);
    let row = Row { phase: Phase::Done, at: MAX_NUMBER, until_ms: i64::MAX, attempts, token, key };
    let rows = vec![(MAX_NUMBER, Some(row)), (1, None), (2, Some(Row::new(7, None)))];
    let progress = Progress { position: 1, next: 2, digest: 3, behind: 4 };
    let mut bytes = Vec::new();
    encode(&mut bytes, progress, &rows);
    assert!(bytes.len() <= 5 + ROW_LEN + 2 + 6);
    assert_eq!(decode(&mut &bytes[..]), Some((progress, rows)));
    assert_eq!(decode(&mut &bytes[..bytes.len() - 1]), None);
}

#[test]
fn the_stored_form_stays_as_it_is() {
    let row = Row { phase: Phase::Claimed, at: 300, until_ms: 5, attempts: 1, token: 9, key: Some(8) };
    let mut bytes = Vec::new();
    encode(
        &mut bytes,
        Progress { position: 1, next: 2, digest: 3, behind: 4 },
        &vec![(1, Some(row)), (0, None)],
    );
    assert_eq!(bytes, [1, 2, 3, 4, 2, 1, 6, 172, 2, 10, 1, 9, 8, 0, 0]);
    assert_eq!([digest([]), digest([0]), digest([0, 1, 2, 3])], [0, 0xAB169EB8, 0x94F08879]);
}
