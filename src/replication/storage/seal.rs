//! The record that ends an entry, and finding entries by it.
//!
//! Each seal says where the one before it ends. It also says where the one ends whose index is its own without the lowest
//! bit that is set. So any entry is found from the last in a few steps, and no table of them has to be kept.
//!
//! The seals form a chain. Each has the CRC of the one before, and a checksum of the records since that, and its own
//! CRC covers both. Only the leader computes these. So nodes can compare a log whose records have become fillers.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::ops::Range;
use std::sync::LazyLock;

use bytes::{Buf, BufMut};

use crate::format::encode::RecordEncoder;
use crate::format::record::View;
use crate::format::state::{self, Change};
use crate::format::{record_crc, sync_stamp};
use crate::log::Cursor;
use crate::mapped::Segments;
use crate::replication::types::{Digest, Id, Members, Witness};
use crate::{Error, Result};

/// The first byte of a seal's note.
const SEAL: u8 = 1;
/// The first byte of the note with an entry's membership.
pub const MEMBERS: u8 = 2;
const LEN: usize = 1 + 8 * 8 + 3 * 4;
/// A seal that an earlier release has written ends before its link, and its record has no sync stamp.
const UNLINKED_LEN: usize = 1 + 6 * 8;

/// The lengths that a seal's record can have. They depend on whether its leader had an IPv4 address or an IPv6 one.
static RECORD_LENS: LazyLock<[u64; 4]> = LazyLock::new(|| {
    let v4: SocketAddr = (Ipv4Addr::LOCALHOST, 0).into();
    let v6: SocketAddr = (Ipv6Addr::LOCALHOST, 0).into();
    [(LEN, v4), (LEN, v6), (UNLINKED_LEN, v4), (UNLINKED_LEN, v6)].map(|(len, host)| {
        let body = state::encode(&[Change::Note(&vec![0; len])]);
        let size = RecordEncoder::new(&state::message(&body), &host, false).size;
        (if len == LEN { size } else { size - sync_stamp::LEN }) as u64
    })
});

/// No seal's record is longer than this.
pub fn max_record_len() -> u64 {
    RECORD_LENS[1]
}

/// What ties a seal to the log before it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Link {
    /// The index of the leader's last entry that a majority was known to have.
    pub settled: Option<u64>,
    /// Where the records end that `checksum` covers. The next seal covers those that have slipped in after them.
    pub covered: u64,
    /// As in a [`Digest`].
    pub spell: u32,
    /// The CRC-32 of the seal before, or 0 if the leader did not know it.
    pub previous: u32,
    /// The CRC-32 of the record CRCs from the earlier seal's `covered` on.
    pub checksum: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Seal {
    pub id: Id,
    /// Where the entry starts.
    pub start: u64,
    /// Where it ends. This is not in the record.
    pub end: u64,
    /// Where the entry with the index [`skipped_to`] ends, if the leader still had that.
    pub skip: Option<u64>,
    /// Where the record with the entry's membership starts.
    pub members_at: Option<u64>,
    pub link: Option<Link>,
    /// The CRC-32 of the whole record. This is not in the record either.
    pub crc: u32,
}

pub fn skipped_to(index: u64) -> u64 {
    index & index.wrapping_sub(1)
}

impl Seal {
    /// Big-endian numbers follow the first byte. One that may be missing is one more than it is, or 0.
    pub fn encode(&self) -> Vec<u8> {
        let optional = |number: Option<u64>| number.map_or(0, |number| number + 1);
        let Id { term, leader, index } = self.id;
        let numbers = [term, leader, index, self.start, optional(self.skip), optional(self.members_at)];
        let mut note = [&[SEAL], numbers.map(u64::to_be_bytes).as_flattened()].concat();
        if let Some(link) = self.link {
            note.put_u64(optional(link.settled));
            note.put_u64(link.covered);
            note.put_u32(link.spell);
            note.put_u32(link.previous);
            note.put_u32(link.checksum);
        }
        note
    }

    pub fn decode(note: &[u8], end: u64, crc: u32) -> Option<Self> {
        let mut reader = note.strip_prefix(&[SEAL]).filter(|_| matches!(note.len(), LEN | UNLINKED_LEN))?;
        let [term, leader, index, start, skip, members_at] = [(); 6].map(|()| reader.get_u64());
        let link = reader.has_remaining().then(|| Link {
            settled: reader.get_u64().checked_sub(1),
            covered: reader.get_u64(),
            spell: reader.get_u32(),
            previous: reader.get_u32(),
            checksum: reader.get_u32(),
        });
        let id = Id { term, leader, index };
        let skip = skip.checked_sub(1);
        Some(Self { id, start, end, skip, members_at: members_at.checked_sub(1), link, crc })
    }

    /// `None` for any other record.
    pub fn of(view: View<'_>) -> Option<Self> {
        Self::decode(note(view)?, view.end(), crc32fast::hash(view.bytes()))
    }

    /// The seal that ends at an offset where one must.
    pub fn ending_at(segments: &Segments, end: u64) -> Result<Self> {
        let mut cursor = Cursor::default();
        let mut seal_at = |offset: u64| Self::of(cursor.probe(segments, offset)?);
        let seal =
            RECORD_LENS.iter().find_map(|&len| seal_at(end.checked_sub(len)?).filter(|seal| seal.end == end));
        seal.ok_or_else(|| {
            // Where it starts is not known. The caller tries again, so each place gets its turn.
            let start = end.saturating_sub(RECORD_LENS[fastrand::usize(..RECORD_LENS.len())]);
            segments.get(start).inspect(|file| file.suspect(start));
            let what = format!("no entry of the replicated log ends at log offset {end}");
            Error::damaged(&segments.path(end), what).at(end)
        })
    }

    pub fn witness(&self) -> Witness {
        let spell = self.link.map_or(0, |link| link.spell);
        Witness { id: self.id, digest: Digest { spell, crc: self.crc } }
    }

    /// The last entry that this seal shows a majority to have.
    pub fn settled(&self) -> Option<Id> {
        Some(Id { index: self.link?.settled?, ..self.id })
    }

    /// The first seal up to this one that `is_wanted` holds for, given its index and its end.
    /// That must hold for all from some seal on.
    pub fn first_that(mut self, segments: &Segments, is_wanted: impl Fn(u64, u64) -> bool) -> Result<Self> {
        while let Some(previous) = self.id.index.checked_sub(1) {
            let far = self.skip.map(|end| (skipped_to(self.id.index), end));
            let mut steps = far.into_iter().chain([(previous, self.start)]);
            let Some((index, end)) = steps.find(|&(index, end)| is_wanted(index, end)) else { break };
            self = Self::ending_at(segments, end)?;
            if self.id.index != index {
                let what =
                    format!("entry {} ends at log offset {end}, where entry {index} should", self.id.index);
                return Err(Error::damaged(&segments.path(end), what).at(end));
            }
        }
        Ok(self)
    }

    pub fn members(&self, segments: &Segments) -> Result<Option<Members>> {
        let Some(offset) = self.members_at else { return Ok(None) };
        let mut cursor = Cursor::default();
        let bytes =
            note(cursor.at(segments, offset)?.checked()?).and_then(|note| note.strip_prefix(&[MEMBERS]));
        let members = bytes.and_then(|bytes| postcard::from_bytes(bytes).ok());
        let damage =
            || Error::damaged(&segments.path(offset), format!("log offset {offset} holds no membership"));
        members.map(Some).ok_or_else(damage)
    }
}

/// The checksum of the records in a range of the log, for a [`Link`].
pub fn checksum(segments: &Segments, range: Range<u64>) -> Result<u32> {
    let mut hasher = crc32fast::Hasher::new();
    let mut cursor = Cursor::new(range.start);
    while let Some(found) = cursor.next(segments, range.end)? {
        let bytes = found.view.bytes();
        hasher.update(&bytes[bytes.len() - record_crc::LEN..]);
    }
    Ok(hasher.finalize())
}

fn note(view: View<'_>) -> Option<&[u8]> {
    let mut body = Some(view.body()).filter(|_| state::is_state(view))?;
    match Change::decode(&mut body)? {
        Change::Note(note) => Some(note),
        _ => None,
    }
}
