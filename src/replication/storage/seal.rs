//! The record that ends an entry, and finding entries by it.
//!
//! Each seal says where the one before it ends. It also says where the one ends whose index is its own without the lowest
//! bit that is set. So any entry is found from the last in a few steps, and no table of them has to be kept.

use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr};
use std::sync::LazyLock;

use bytes::Buf;

use crate::format::encode::RecordEncoder;
use crate::format::record::View;
use crate::format::state::{self, Change};
use crate::log::Cursor;
use crate::mapped::Segments;
use crate::replication::types::{Id, Members};
use crate::{Error, Result};

/// The first byte of a seal's note.
const SEAL: u8 = 1;
/// The first byte of the note with an entry's membership.
pub const MEMBERS: u8 = 2;
const LEN: usize = 1 + 6 * 8;

/// The length of a seal's record, if its leader had an IPv4 address and if it had an IPv6 one.
static RECORD_LENS: LazyLock<[u64; 2]> = LazyLock::new(|| {
    let body = state::encode(&[Change::Note(&[0; LEN])]);
    let hosts: [SocketAddr; 2] = [(Ipv4Addr::LOCALHOST, 0).into(), (Ipv6Addr::LOCALHOST, 0).into()];
    hosts.map(|host| RecordEncoder::new(&state::message(&body), host, false).size as u64)
});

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
}

pub fn skipped_to(index: u64) -> u64 {
    index & index.wrapping_sub(1)
}

impl Seal {
    /// Six big-endian numbers follow the first byte. An offset that may be missing is one more than it is, or 0.
    pub fn encode(&self) -> Vec<u8> {
        let optional = |offset: Option<u64>| offset.map_or(0, |offset| offset + 1);
        let Id { term, leader, index } = self.id;
        let numbers = [term, leader, index, self.start, optional(self.skip), optional(self.members_at)];
        [&[SEAL], numbers.map(u64::to_be_bytes).as_flattened()].concat()
    }

    pub fn decode(note: &[u8], end: u64) -> Option<Self> {
        let mut reader = note.strip_prefix(&[SEAL]).filter(|_| note.len() == LEN)?;
        let [term, leader, index, start, skip, members_at] = [(); 6].map(|()| reader.get_u64());
        let id = Id { term, leader, index };
        Some(Self { id, start, end, skip: skip.checked_sub(1), members_at: members_at.checked_sub(1) })
    }

    /// `None` for any other record.
    pub fn of(view: View<'_>) -> Option<Self> {
        Self::decode(note(view)?, view.end())
    }

    /// The seal that ends at an offset where one must.
    pub fn ending_at(segments: &Segments, end: u64) -> Result<Self> {
        let mut cursor = Cursor::default();
        let mut seal_at = |offset: u64| Self::of(cursor.at(segments, offset).ok()?.checked().ok()?);
        let seal =
            RECORD_LENS.iter().find_map(|&len| seal_at(end.checked_sub(len)?).filter(|seal| seal.end == end));
        seal.ok_or_else(|| {
            let what = format!("no entry of the replicated log ends at log offset {end}");
            Error::damaged(&segments.path(end), what).at(end)
        })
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

fn note(view: View<'_>) -> Option<&[u8]> {
    let mut body = Some(view.body()).filter(|_| state::is_state(view))?;
    match Change::decode(&mut body)? {
        Change::Note(note) => Some(note),
        _ => None,
    }
}
