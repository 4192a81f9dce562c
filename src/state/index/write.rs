//! Adding keys to the index files, and removing files.
//!
//! Invariant: an entry is durable before any slot points at it. So every chain on the disk is whole,
//! whenever the power fails.

use std::ops::Range;

use crc32fast::Hasher;

use super::IndexDir;
use crate::Result;
use crate::clock::Clock;
use crate::format::catalog::{IndexFile, slot_term};
use crate::format::index::{Header, Key, LINK_LEN, Link, SLOT_LEN};
use crate::io::{Access, File, Io};

const PAGE: u64 = 4096;
/// The most that one read or write of slots spans.
const MAX_RUN: u64 = 256 << 10;
const LINKS_PER_WRITE: usize = 16 << 10;

/// A key's slot and its place among the keys that are being added. They share one word, so that a plain sort
/// puts the keys in the order of the slot table.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct SlotUpdate(u64);

impl SlotUpdate {
    fn new(slot: u32, key_index: u32) -> Self {
        Self(u64::from(slot) << 32 | u64::from(key_index))
    }

    fn slot(self) -> u32 {
        (self.0 >> 32) as u32
    }

    fn key_index(self) -> u32 {
        self.0 as u32
    }
}

impl IndexDir {
    /// Durably adds `keys` to `files`, and returns the new list.
    pub fn append(
        &self,
        io: &mut Io,
        clock: &Clock,
        mut files: Vec<IndexFile>,
        mut keys: &[Key],
    ) -> Result<Vec<IndexFile>> {
        while !keys.is_empty() {
            let (file, mut known) = match files.pop_if(|last| last.header.next < self.shape.entries) {
                Some(last) => (self.open(last.name, Access::Write)?, last),
                None => self.create(io, clock, files.last())?,
            };
            file.no_readahead();
            let room = (self.shape.entries - known.header.next) as usize;
            let (now, later) = keys.split_at(keys.len().min(room));
            self.add(io, &file, &mut known, now)?;
            files.push(known);
            keys = later;
        }
        Ok(files)
    }

    fn create(&self, io: &mut Io, clock: &Clock, previous: Option<&IndexFile>) -> Result<(File, IndexFile)> {
        io.create_dirs(&self.path)?;
        // Files are ordered by name, so names must grow even if the clock does not.
        let name = clock.now_as_digits().max(previous.map_or(0, |previous| previous.name + 1));
        let file = self.disk.open(&self.path_of(name), Access::Create)?;
        file.set_len(self.shape.file_len())?;
        io.sync_dir(&self.path)?;
        let first_ms = previous.map_or(0, |previous| previous.header.last_ms);
        let header = Header { first_ms, next: 1, ..Header::default() };
        Ok((file, IndexFile { name, header, ..IndexFile::default() }))
    }

    /// Durably adds keys to one file, which must have room for them: first the entries, and then the slots.
    fn add(&self, io: &mut Io, file: &File, known: &mut IndexFile, keys: &[Key]) -> Result<()> {
        let base = known.header.next;
        debug_assert!(base as usize + keys.len() <= self.shape.entries as usize, "the keys fit the file");
        let mut order: Vec<SlotUpdate> =
            (0..).zip(keys).map(|(at, key)| SlotUpdate::new(key.hash % self.shape.slots, at)).collect();
        order.sort_unstable();

        // This pass writes nothing. It finds the entry that comes before each key in its chain.
        let mut previous = vec![0; keys.len()];
        self.update_slots(file, &order, base, false, |slot, at, old| {
            previous[at as usize] = old;
            known.header.slots_used += u32::from(old == 0);
            known.slots_sum =
                known.slots_sum.wrapping_sub(slot_term(slot, old)).wrapping_add(slot_term(slot, base + at));
        })?;

        let header = &mut known.header;
        let mut crc = Hasher::new_with_initial(known.links_crc);
        for (keys, previous) in keys.chunks(LINKS_PER_WRITE).zip(previous.chunks(LINKS_PER_WRITE)) {
            let position = self.shape.link_at(header.next);
            let mut bytes = Vec::with_capacity(keys.len() * LINK_LEN as usize);
            for (key, &previous) in keys.iter().zip(previous) {
                bytes.extend(next_link(header, key, previous).encode());
            }
            crc.update(&bytes);
            file.write_at(position, &bytes)?;
        }
        known.links_crc = crc.finalize();
        file.write_at(0, &header.encode())?;
        io.sync_file(file)?;

        self.update_slots(file, &order, base, true, |_, _, _| {})?;
        io.sync_file(file)
    }

    /// Makes each key in `order` the head of its slot, and tells `replaced` the slot, the key and the old head.
    fn update_slots(
        &self,
        file: &File,
        mut order: &[SlotUpdate],
        base: u32,
        write: bool,
        mut replaced: impl FnMut(u32, u32, u32),
    ) -> Result<()> {
        let mut bytes = Vec::new();
        while !order.is_empty() {
            let (run, range) = self.next_run(&mut order);
            bytes.resize((range.end - range.start) as usize, 0);
            file.read_at(range.start, &mut bytes)?;
            let cells = bytes.as_chunks_mut().0;
            let first = run[0].slot();
            for update in run {
                let slot = update.slot();
                let at = update.key_index();
                let old = std::mem::replace(&mut cells[(slot - first) as usize], (base + at).to_be_bytes());
                replaced(slot, at, u32::from_be_bytes(old));
            }
            if write {
                file.write_at(range.start, &bytes)?;
            }
        }
        Ok(())
    }

    /// Takes the keys whose slots lie on adjacent pages, and returns them with the bytes that they span.
    fn next_run<'a>(&self, order: &mut &'a [SlotUpdate]) -> (&'a [SlotUpdate], Range<u64>) {
        let position = |update: SlotUpdate| self.shape.slot_at(update.slot());
        let start = position(order[0]);
        let adjacent = |pair: &[SlotUpdate]| {
            let here = position(pair[0]);
            let next = position(pair[1]);
            here == next || (next / PAGE <= here / PAGE + 1 && next - start < MAX_RUN)
        };
        let (run, rest) = order.split_at(1 + order.windows(2).take_while(|pair| adjacent(pair)).count());
        *order = rest;
        (run, start..position(run[run.len() - 1]) + SLOT_LEN)
    }

    /// Undoes whatever a checkpoint that was cut short added to `files`.
    pub fn undo_unfinished(&self, io: &mut Io, files: &[IndexFile]) -> Result<()> {
        let strays: Vec<u64> =
            self.list()?.into_iter().filter(|name| files.iter().all(|file| file.name != *name)).collect();
        self.remove(io, &strays)?;
        let Some(last) = files.last() else { return Ok(()) };
        let file = self.open(last.name, Access::Write)?;
        // The header is written and synced before any slot, so it shows whether there is anything to undo.
        if Self::header(&file)? != last.header {
            self.rewind_slots(&file, last.header.next, true)?;
            io.sync_file(&file)?;
            file.write_at(0, &last.header.encode())?;
            io.sync_file(&file)?;
        }
        Ok(())
    }

    /// Durably removes the files whose records have all expired, but never the last. Returns what is left.
    pub fn expire(&self, io: &mut Io, mut files: Vec<IndexFile>, log_start: u64) -> Result<Vec<IndexFile>> {
        let expired = files
            .iter()
            .take(files.len().saturating_sub(1))
            .take_while(|file| file.header.last_offset < log_start)
            .count();
        let names: Vec<u64> = files.drain(..expired).map(|file| file.name).collect();
        self.remove(io, &names)?;
        Ok(files)
    }

    fn remove(&self, io: &mut Io, names: &[u64]) -> Result<()> {
        for &name in names {
            self.disk.remove(&self.path_of(name))?;
        }
        if names.is_empty() { Ok(()) } else { io.sync_dir(&self.path) }
    }
}

/// Makes the entry for the next key, and updates the header to include it.
fn next_link(header: &mut Header, key: &Key, previous: u32) -> Link {
    // A file's first entry counts from the last time of the file before, as in RocketMQ.
    let since_ms = if header.first_ms > 0 { key.store_ms.saturating_sub(header.first_ms) } else { 0 };
    if header.next == 1 {
        header.first_ms = key.store_ms;
        header.first_offset = key.offset;
    }
    header.last_ms = key.store_ms;
    header.last_offset = key.offset;
    header.next += 1;
    Link {
        hash: key.hash,
        offset: key.offset,
        seconds: (since_ms / 1000).clamp(0, i32::MAX.into()) as u32,
        previous,
    }
}
