//! Adding keys to the index files, and removing files.

use crc32fast::Hasher;

use super::IndexDir;
use crate::Result;
use crate::clock::Clock;
use crate::format::catalog::{IndexFile, MAX_UNCHAINED};
use crate::format::index::{Header, Key, LINK_LEN, Link};
use crate::io::{Access, File, Io};
use crate::mapped::Segments;

const LINKS_PER_WRITE: usize = 16 << 10;
/// Chaining is due when there is one entry for this many slots. Those take as many bytes as the entry does.
const SLOTS_PER_ENTRY: u32 = 5;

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
            let limit = self.shape.entries.min(known.chained.next + MAX_UNCHAINED);
            let (now, later) = keys.split_at(keys.len().min((limit - known.header.next) as usize));
            self.add(&file, &mut known, now)?;
            io.sync_file(&file)?;
            let is_due = known.unchained().len() as u32 >= self.shape.slots / SLOTS_PER_ENTRY;
            if is_due || known.header.next == limit {
                self.chain(io, &file, &mut known)?;
            }
            files.push(known);
            keys = later;
        }
        Ok(files)
    }

    /// Durably chains what is left, as RocketMQ needs it.
    pub fn chain_all(&self, io: &mut Io, files: &mut [IndexFile]) -> Result<()> {
        let Some(last) = files.last_mut().filter(|last| !last.unchained().is_empty()) else { return Ok(()) };
        let file = self.open(last.name, Access::Write)?;
        file.no_readahead();
        self.chain(io, &file, last)
    }

    fn create(&self, io: &mut Io, clock: &Clock, previous: Option<&IndexFile>) -> Result<(File, IndexFile)> {
        io.create_dirs(&self.path)?;
        // Files are ordered by name, so names must grow even if the clock does not.
        let name = clock.now_as_digits().max(previous.map_or(0, |previous| previous.name + 1));
        let file = self.disk.open(&self.path_of(name), Access::Create)?;
        file.set_len(self.shape.file_len())?;
        io.sync_dir(&self.path)?;
        let first_ms = previous.map_or(0, |previous| previous.header.last_ms);
        let chained = Header { next: 1, ..Header::default() };
        Ok((
            file,
            IndexFile { name, header: Header { first_ms, ..chained }, chained, ..IndexFile::default() },
        ))
    }

    /// Writes the entries for these keys to one file, which must have room for them.
    fn add(&self, file: &File, known: &mut IndexFile, keys: &[Key]) -> Result<()> {
        let (Some(first), Some(last)) = (keys.first(), keys.last()) else { return Ok(()) };
        let before = known.header;
        let mut header = Header { last_ms: last.store_ms, last_offset: last.offset, ..before };
        if before.next == 1 {
            (header.first_ms, header.first_offset) = (first.store_ms, first.offset);
        }
        let mut crc = Hasher::new_with_initial(known.unchained_crc);
        let mut links: Vec<[u8; LINK_LEN as usize]> = Vec::new();
        for keys in keys.chunks(LINKS_PER_WRITE) {
            links.clear();
            links.extend(keys.iter().map(|key| link(key, header.first_ms).encode()));
            if header.next == 1 {
                // A file's first entry counts from the last time of the file before, as in RocketMQ.
                links[0] = link(first, before.first_ms).encode();
            }
            crc.update(links.as_flattened());
            file.write_at(self.shape.link_at(header.next), links.as_flattened())?;
            header.next += keys.len() as u32;
        }
        debug_assert!(header.next <= self.shape.entries, "the keys fit the file");
        *known = IndexFile { header, unchained_crc: crc.finalize(), ..*known };
        Ok(())
    }

    /// Undoes whatever a checkpoint that was cut short added to `files`.
    pub fn undo_unfinished(&self, io: &mut Io, files: &[IndexFile]) -> Result<()> {
        let strays: Vec<u64> =
            self.list()?.into_iter().filter(|name| files.iter().all(|file| file.name != *name)).collect();
        self.remove(io, &strays)?;
        let Some(last) = files.last() else { return Ok(()) };
        let file = self.open(last.name, Access::Write)?;
        // The header is written and synced before any slot, so it shows whether there is anything to undo.
        if Self::header(&file)? != last.chained {
            self.rewind_slots(&file, last.chained.next, true)?;
            io.sync_file(&file)?;
            file.write_at(0, &last.chained.encode())?;
            io.sync_file(&file)?;
        }
        Ok(())
    }

    /// Durably removes the files whose records have all expired, but never the last. Returns what is left.
    pub fn expire(
        &self,
        io: &mut Io,
        mut files: Vec<IndexFile>,
        segments: &Segments,
    ) -> Result<Vec<IndexFile>> {
        let expired = files.extract_if(..files.len().saturating_sub(1), |file| segments.lacks(file.covers()));
        let names: Vec<u64> = expired.map(|file| file.name).collect();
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

/// The unchained entry for a key, in a file whose times count from `first_ms`.
#[inline]
fn link(key: &Key, first_ms: i64) -> Link {
    let since_ms = if first_ms > 0 { key.store_ms.max(first_ms).abs_diff(first_ms) } else { 0 };
    let seconds = (since_ms / 1000).min(i32::MAX as u64) as u32;
    Link { hash: key.hash, offset: key.offset, seconds, previous: 0 }
}
