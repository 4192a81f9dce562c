//! The index's part of a verification. Its entries are in log order, so it is read once, beside the log.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::PathBuf;

use super::Verification;
use crate::format::catalog::IndexFile;
use crate::format::index::{Link, key_hash};
use crate::format::properties::Lookup;
use crate::format::record::View;
use crate::format::state;
use crate::io::{Access, File};
use crate::state::State;
use crate::state::index::{self, IndexDir};
use crate::{Error, Result, Transaction};

/// How many entries are read at a time.
const READ_AHEAD: u32 = 4096;

pub struct IndexCheck<'a> {
    dir: &'a IndexDir,
    log_start: u64,
    /// The keys of all records before this offset must be there.
    covered: u64,
    is_ours: bool,
    /// The files still to read.
    files: VecDeque<ListedFile>,
    current: Option<OpenFile>,
    /// The file that entries last came from.
    path: PathBuf,
    /// Entries that have been read, and not yet matched with their records.
    buffered: VecDeque<Link>,
}

/// The index file that is being read.
struct OpenFile {
    file: File,
    /// The number of the next entry to read.
    next: u32,
    /// The numbers of the last entries, which no slot leads to.
    unchained: Range<u32>,
    /// Each slot's newest entry so far.
    heads: Vec<u32>,
}

/// A file's name, and the numbers of its unchained entries if the catalog gives those.
type ListedFile = (u64, Option<Range<u32>>);

impl<'a> IndexCheck<'a> {
    /// `known` is the catalog's list of files. Without it, the files in the directory are checked.
    pub fn new(state: &'a State, known: Option<Vec<IndexFile>>, covered: u64) -> Result<Self> {
        let dir = state.index();
        let log_start = state.log().segments.start();
        let is_ours = known.is_some();
        let (files, covered): (VecDeque<ListedFile>, u64) = match known {
            Some(known) => {
                let live = known.iter().filter(|file| !state.log().segments.lacks(file.covers()));
                (live.map(|file| (file.name, Some(file.unchained()))).collect(), covered)
            }
            None => {
                let names = dir.list()?;
                // A broker may run without an index.
                let covered = if names.is_empty() { 0 } else { covered };
                (names.into_iter().map(|name| (name, None)).collect(), covered)
            }
        };
        Ok(Self {
            dir,
            log_start,
            covered,
            is_ours,
            files,
            current: None,
            path: state.disk().path(index::DIR),
            buffered: VecDeque::new(),
        })
    }

    /// Checks that the index has this record's keys, and no other entry up to its offset.
    pub fn check(&mut self, view: View<'_>, lookup: Lookup<'_>, report: &mut Verification) -> Result<()> {
        let topic = view.topic();
        let offset = view.offset();
        let is_state = state::is_state(view);
        let indexed = is_state || !matches!(view.transaction(), Transaction::RolledBack(_));
        let keys: Vec<u32> =
            lookup.indexed_keys().filter(|_| indexed).map(|key| key_hash(topic, key)).collect();
        let mut missing = keys.clone();
        while let Some(link) = self.next_before(offset + 1, report)? {
            // From 5.4 on, a broker indexes the tag too.
            let is_tag = || lookup.tag.is_some_and(|tag| key_hash(topic, &format!("T#{tag}")) == link.hash);
            if link.offset == offset && (keys.contains(&link.hash) || is_tag()) {
                missing.retain(|&hash| hash != link.hash);
                report.index_entries += u64::from(!is_state);
            } else if link.offset >= self.log_start {
                report.note(Err(self.stray_entry(link)))?;
            }
        }
        // A broker that builds the index leaves out the keys of state records.
        if offset < self.covered && !missing.is_empty() && (self.is_ours || !is_state) {
            report.note(Err(Error::damaged(
                &self.path,
                format_args!("it lacks a key of the record at log offset {offset}"),
            )))?;
        }
        Ok(())
    }

    /// Passes over the entries of records that could not be read.
    pub fn skip_to(&mut self, offset: u64, report: &mut Verification) -> Result<()> {
        while self.next_before(offset, report)?.is_some() {}
        Ok(())
    }

    /// Reads the rest. In a `closed` store, no entry may be left.
    pub fn finish(&mut self, closed: bool, report: &mut Verification) -> Result<()> {
        while let Some(link) = self.next_before(u64::MAX, report)? {
            if closed && link.offset >= self.log_start {
                report.note(Err(self.stray_entry(link)))?;
            }
        }
        Ok(())
    }

    /// The error for an entry that no record accounts for.
    fn stray_entry(&self, link: Link) -> Error {
        Error::damaged(
            &self.path,
            format_args!("it has an entry for log offset {}, where no record has that key", link.offset),
        )
    }

    /// Takes the next entry, if it is for a log offset before `offset`.
    fn next_before(&mut self, offset: u64, report: &mut Verification) -> Result<Option<Link>> {
        while self.buffered.is_empty() && (self.current.is_some() || !self.files.is_empty()) {
            let read = self.read_more();
            report.note(read)?;
        }
        match self.buffered.front() {
            Some(link) if link.offset < offset => Ok(self.buffered.pop_front()),
            _ => Ok(None),
        }
    }

    /// Reads some entries and checks their chains. At a file's end it checks the slots. Damage ends the file.
    fn read_more(&mut self) -> Result<()> {
        let shape = self.dir.shape;
        let mut current = match self.current.take() {
            Some(current) => current,
            None => {
                let Some((name, unchained)) = self.files.pop_front() else { return Ok(()) };
                self.path = self.dir.path_of(name);
                let file = self.dir.open(name, Access::Read)?;
                let end = IndexDir::header(&file)?.next.min(shape.entries);
                OpenFile {
                    file,
                    next: 1,
                    unchained: unchained.unwrap_or(end..end),
                    heads: vec![0; shape.slots as usize],
                }
            }
        };
        let broken =
            |slot: u32| Error::damaged(&self.path, format_args!("the chain of slot {slot} is broken"));
        let Range { start: chained_end, end } = current.unchained;
        if current.next >= end {
            self.dir.for_each_slot(&current.file, false, |slot, head| {
                // A writer may be adding entries beyond those that we know.
                let expected = std::mem::take(&mut current.heads[slot as usize]);
                if head == expected || (chained_end..shape.entries).contains(&head) {
                    Ok(head)
                } else {
                    Err(broken(slot))
                }
            })?;
            // A head that is left over belongs to a slot that has entries, but is empty in the file.
            return match current.heads.iter().position(|&head| head != 0) {
                Some(slot) => Err(broken(slot as u32)),
                None => Ok(()),
            };
        }
        for link in self.dir.links(&current.file, current.next, end.min(current.next + READ_AHEAD))? {
            let slot = link.hash % shape.slots;
            if current.next < chained_end
                && link.previous != std::mem::replace(&mut current.heads[slot as usize], current.next)
            {
                return Err(broken(slot));
            }
            current.next += 1;
            self.buffered.push_back(link);
        }
        self.current = Some(current);
        Ok(())
    }
}
