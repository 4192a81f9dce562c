//! Finding one hash's entries in an index file, oldest first.
//!
//! A slot's chain runs from the newest entry to the oldest, so the oldest match of a hot key lies at the end of
//! a very long walk. But such a key is also met early by reading the entries in order. So a lookup does both
//! in turns, until they meet or the chain ends. It costs about twice what the cheaper of the two would.

use std::ops::{ControlFlow, RangeInclusive};

use super::IndexDir;
use crate::format::catalog::IndexFile;
use crate::format::index::{LINK_LEN, Link, SLOT_LEN};
use crate::io::{Access, File};
use crate::state::queue::partition_point;
use crate::{Error, Result};

/// In each turn, the chain is followed for this many entries.
const CHAIN_STEPS: usize = 32;
/// In each turn, this many entries are read in order, which takes about as long as following the chain.
const SCAN_STEPS: u32 = 8192;

/// What is looked for.
#[derive(Clone, Debug)]
pub struct Query {
    pub hash: u32,
    /// The lowest log offset that is wanted.
    pub from: u64,
    /// Entries tell the store time only to the second, so some just outside this range are found too.
    pub store_ms: RangeInclusive<i64>,
}

impl Query {
    /// Whether the entry with this number, in the file that `known` describes, may be for a wanted record.
    fn may_match(&self, known: &IndexFile, number: u32, link: Link) -> bool {
        if link.hash != self.hash || link.offset < self.from {
            return false;
        }
        // The time is unknown for a file's first entry, which counts its seconds from the previous file's last
        // time, and for an entry whose count was clamped.
        if number == 1 || known.header.first_ms <= 0 || link.seconds >= i32::MAX as u32 {
            return true;
        }
        let earliest = known.header.first_ms.saturating_add(i64::from(link.seconds) * 1000);
        let not_too_late = link.seconds == 0 || earliest <= *self.store_ms.end();
        not_too_late && earliest.saturating_add(999) >= *self.store_ms.start()
    }
}

impl IndexDir {
    /// Passes `visit` the log offset of each entry that may match, in order, until it says to stop.
    pub fn lookup(
        &self,
        known: &IndexFile,
        query: &Query,
        mut visit: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let file = self.open(known.name, Access::Read)?;
        file.no_readahead();
        let mut chain = Chain::new(self, &file, query.hash)?;
        // The matches on the chain, newest first, with their numbers.
        let mut newer: Vec<(u32, u64)> = Vec::new();
        // The first entry that has not been read in order. It stays 0 if one turn ends the chain.
        let mut scanned = 0;
        loop {
            for _ in 0..CHAIN_STEPS {
                let Some((number, link)) = chain.step(query.from)? else { break };
                // A writer may have added entries that the caller's catalog does not know yet.
                if number < known.chained.next && query.may_match(known, number, link) {
                    newer.push((number, link.offset));
                }
            }
            if scanned == 0 && chain.next > 0 {
                scanned = self.first_from(&file, known, query.from)?;
            }
            let end = (scanned + SCAN_STEPS).min(chain.next + 1).min(known.chained.next);
            if chain.next == 0 || scanned >= end {
                break;
            }
            let links = self.links(&file, scanned, end)?;
            if !links.is_sorted_by_key(|link| link.offset) {
                return Err(Error::damaged(file.path(), "its entries are not in the order of the log"));
            }
            for (number, link) in (scanned..).zip(links) {
                if query.may_match(known, number, link) && visit(link.offset).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
            scanned = end;
        }
        for (number, offset) in newer.into_iter().rev() {
            if number >= scanned && visit(offset).is_break() {
                return Ok(ControlFlow::Break(()));
            }
        }
        let blocks = self.unchained_blocks(&file, known, query.hash)?;
        let first = if blocks.len() > CHAIN_STEPS { self.first_from(&file, known, query.from)? } else { 0 };
        for block in blocks.into_iter().filter(|block| block.end > first) {
            for (number, link) in block.clone().zip(self.links(&file, block.start, block.end)?) {
                if query.may_match(known, number, link) && visit(link.offset).is_break() {
                    return Ok(ControlFlow::Break(()));
                }
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// As [`lookup`](Self::lookup), newest first. That is the order of the chain.
    pub fn lookup_newest(
        &self,
        known: &IndexFile,
        query: &Query,
        mut visit: impl FnMut(u64) -> ControlFlow<()>,
    ) -> Result<ControlFlow<()>> {
        let file = self.open(known.name, Access::Read)?;
        file.no_readahead();
        let any_later = Query { store_ms: *query.store_ms.start()..=i64::MAX, ..query.clone() };
        let mut is_last = |number: u32, link: Link| {
            let is_too_old = || !any_later.may_match(known, number, link);
            link.hash == query.hash
                && (is_too_old() || (query.may_match(known, number, link) && visit(link.offset).is_break()))
        };
        for block in self.unchained_blocks(&file, known, query.hash)?.into_iter().rev() {
            let mut links = block.clone().zip(self.links(&file, block.start, block.end)?).rev();
            if links.any(|(number, link)| is_last(number, link)) {
                return Ok(ControlFlow::Break(()));
            }
        }
        let mut chain = Chain::new(self, &file, query.hash)?;
        while let Some((number, link)) = chain.step(query.from)? {
            if number < known.chained.next && is_last(number, link) {
                return Ok(ControlFlow::Break(()));
            }
        }
        Ok(ControlFlow::Continue(()))
    }

    /// The number of the first entry at or after a log offset.
    fn first_from(&self, file: &File, known: &IndexFile, offset: u64) -> Result<u32> {
        if known.header.first_offset >= offset {
            return Ok(1);
        }
        let is_before = |number: u64| Ok(self.link(file, number as u32)?.offset < offset);
        Ok(partition_point(1..known.header.next.into(), is_before)? as u32)
    }

    fn link(&self, file: &File, number: u32) -> Result<Link> {
        let mut bytes = [0; LINK_LEN as usize];
        file.read_at(self.shape.link_at(number), &mut bytes)?;
        Ok(Link::decode_all(&bytes).next().unwrap_or_default())
    }
}

/// A walk along one slot's chain.
struct Chain<'a> {
    dir: &'a IndexDir,
    file: &'a File,
    slot: u32,
    /// The number of the next entry, or 0 at the chain's end.
    next: u32,
}

impl<'a> Chain<'a> {
    fn new(dir: &'a IndexDir, file: &'a File, hash: u32) -> Result<Self> {
        let slot = hash % dir.shape.slots;
        let mut head = [0; SLOT_LEN as usize];
        file.read_at(dir.shape.slot_at(slot), &mut head)?;
        Ok(Self { dir, file, slot, next: u32::from_be_bytes(head) })
    }

    /// The next entry with its number. The chain ends at the first that lies before the log offset `from`.
    fn step(&mut self, from: u64) -> Result<Option<(u32, Link)>> {
        let number = self.next;
        if number == 0 {
            return Ok(None);
        }
        let link = self.dir.link(self.file, number)?;
        let shape = self.dir.shape;
        // Numbers must fall along a chain, so that the walk ends.
        if number >= shape.entries || link.previous >= number || link.hash % shape.slots != self.slot {
            let slot = self.slot;
            return Err(Error::damaged(self.file.path(), format_args!("the chain of slot {slot} is broken")));
        }
        if link.offset < from {
            self.next = 0;
            return Ok(None);
        }
        self.next = link.previous;
        Ok(Some((number, link)))
    }
}
