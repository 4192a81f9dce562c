//! The log's files, addressed by offset in constant time: RocketMQ's MappedFileQueue.
//!
//! Invariant: the files are consecutive, of one size, and start at multiples of it.

use std::collections::VecDeque;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Mutex, Weak};

use super::MappedFile;
use super::mappings::Mappings;
use crate::format::names::offset_name;
use crate::io::{Access, Disk, File};
use crate::sync::lock;
use crate::{Error, Result};

/// Readahead stays off this near to the tail, so that the kernel will not read across it.
const MARGIN: u64 = 32 << 20;

#[derive(Debug)]
pub struct Segments {
    dir: PathBuf,
    size: u64,
    run: Mutex<Run>,
    mappings: Mappings,
    /// What was in the log when it was opened, and lies too near the tail for readahead.
    cold_tail: Mutex<Range<u64>>,
}

#[derive(Debug)]
struct Run {
    start: u64,
    files: VecDeque<Arc<MappedFile>>,
    /// Earlier mappings of those files, which cursors may still hold.
    replaced: Vec<Weak<MappedFile>>,
}

impl Segments {
    /// An empty run whose first file will hold the offset `start`.
    pub fn new(dir: PathBuf, size: u64, start: u64) -> Self {
        let run = Run { start: start - start % size, files: VecDeque::new(), replaced: Vec::new() };
        Self { dir, size, run: Mutex::new(run), mappings: Mappings::default(), cold_tail: Mutex::default() }
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn size(&self) -> u64 {
        self.size
    }

    /// The start of the segment that holds `offset`.
    pub fn floor(&self, offset: u64) -> u64 {
        offset - offset % self.size
    }

    /// The path of the segment that holds `offset`.
    pub fn path(&self, offset: u64) -> PathBuf {
        self.dir.join(offset_name(self.floor(offset)))
    }

    /// The first offset held.
    pub fn start(&self) -> u64 {
        lock(&self.run).start
    }

    /// The offset after the last file.
    pub fn end(&self) -> u64 {
        let run = lock(&self.run);
        run.start + run.files.len() as u64 * self.size
    }

    /// Live mappings, with those that only a reader still holds.
    pub fn mapped_files(&self) -> u64 {
        self.mappings.count()
    }

    /// The disk space of deleted segments that readers still hold. It is freed when they let go.
    pub fn pinned_bytes(&self) -> u64 {
        let in_log = lock(&self.run).files.len() as u64;
        self.mappings.count().saturating_sub(in_log) * self.size
    }

    pub fn get(&self, offset: u64) -> Option<Arc<MappedFile>> {
        let run = lock(&self.run);
        run.files.get((offset.checked_sub(run.start)? / self.size) as usize).cloned()
    }

    /// Maps the file that starts at `start` for reading, whatever its length. `None` if it is missing or empty.
    pub fn map(&self, disk: &Disk, start: u64) -> Result<Option<MappedFile>> {
        let path = self.path(start);
        loop {
            let Some(file) = disk.open_if_exists(&path, Access::Read)? else { return Ok(None) };
            let Some(identity) = disk.identity(&path) else { return Ok(None) };
            // Between the lookup and the open, a writer may have set the file aside for recycling, and found it unused.
            if identity == file.identity()? {
                return (file.len()? > 0).then(|| MappedFile::open(&file, start, &self.mappings)).transpose();
            }
        }
    }

    /// Maps a thinned copy, which is about to take the place of the segment at `start`.
    pub fn map_copy(&self, copy: &File, start: u64) -> Result<MappedFile> {
        Ok(MappedFile::open(copy, start, &self.mappings)?.renamed(self.path(start)))
    }

    /// Puts a thinned copy in the place of a closed segment. Whoever holds the old mapping keeps that.
    pub fn replace(&self, file: MappedFile) {
        let start = file.start();
        file.settle(file.end());
        let mut file = Arc::new(file);
        let mut run = lock(&self.run);
        let index = start.checked_sub(run.start).map(|distance| (distance / self.size) as usize);
        if let Some(old) = index.and_then(|index| run.files.get_mut(index)) {
            std::mem::swap(old, &mut file);
        }
        // The old one is unmapped outside the lock.
        drop(run);
    }

    /// Whether no record is left in this stretch of the log.
    pub fn lacks(&self, offsets: Range<u64>) -> bool {
        let mut starts =
            (self.floor(offsets.start).max(self.start())..offsets.end).step_by(self.size as usize);
        starts.all(|start| self.get(start).map_or(start < self.start(), |file| file.is_emptied()))
    }

    /// Adds the next file, mapped for reading, if it is there in full.
    pub fn extend(&self, disk: &Disk) -> Result<bool> {
        let next = self.map(disk, self.end())?.filter(|file| file.len() as u64 == self.size);
        Ok(next.map(|file| self.put(Arc::new(file))).is_some())
    }

    /// Adds the next file, or replaces the last one by a new mapping of it.
    pub fn put(&self, file: Arc<MappedFile>) {
        let mut run = lock(&self.run);
        let replaced = run.files.back().is_some_and(|last| last.start() == file.start());
        let replaced = if replaced { run.files.pop_back() } else { None };
        debug_assert_eq!(
            file.start(),
            run.start + run.files.len() as u64 * self.size,
            "segments are consecutive"
        );
        debug_assert_eq!(file.len() as u64, self.size, "segments have one size");
        run.files.push_back(file);
        run.replaced.retain(|earlier| earlier.strong_count() > 0);
        run.replaced.extend(replaced.iter().map(Arc::downgrade));
        drop(run);
        drop(replaced);
    }

    /// Forgets the files that start at or after `offset`.
    pub fn forget_from(&self, offset: u64) {
        let mut run = lock(&self.run);
        let keep = run.files.iter().take_while(|file| file.start() < offset).count();
        let forgotten = run.files.split_off(keep);
        drop(run);
        drop(forgotten);
    }

    /// Forgets the oldest file. It is unmapped here, unless a reader still holds it.
    pub fn forget_first(&self) {
        let mut run = lock(&self.run);
        let first = run.files.pop_front().inspect(|first| run.start = first.end());
        drop(run);
        drop(first);
    }

    /// Fails unless every segment that holds log before `end` is still in its place.
    ///
    /// The oldest may be missing, since deleting those by hand leaves a whole log, as retention does.
    pub fn check_in_place(&self, disk: &Disk, end: u64) -> Result<()> {
        let files: Vec<Arc<MappedFile>> = lock(&self.run).files.iter().cloned().collect();
        // Newest first, because `rm` deletes in the order of the names, and may be doing so now.
        let mut newest_first = files.iter().rev().filter(|file| file.start() < end);
        newest_first.next().map_or(Ok(()), |newest| newest.check_in_place(disk))?;
        let mut gap = None;
        for file in newest_first {
            match file.check_in_place(disk) {
                Ok(()) => gap.take().map_or(Ok(()), Err)?,
                Err(error) if disk.len(file.path())?.is_none() => gap = Some(error),
                Err(error) => return Err(error),
            }
        }
        Ok(())
    }

    /// Fails if the file for a segment that we have not written to yet holds records. They are another store's.
    pub fn check_unused(&self, disk: &Disk, start: u64) -> Result<()> {
        let Some(file) = disk.open_if_exists(&self.path(start), Access::Read)? else { return Ok(()) };
        file.no_readahead();
        if file.read_vec(0..8)? == [0; 8] {
            return Ok(());
        }
        Err(Error::changed_while_open(file.path(), "added"))
    }

    /// Lets a range of the log be borrowed, in the files that are mapped for reading.
    pub fn settle(&self, offsets: Range<u64>) {
        for start in (self.floor(offsets.start)..offsets.end).step_by(self.size as usize) {
            if let Some(file) = self.get(start) {
                file.settle(offsets.end);
            }
        }
    }

    /// Takes back the bytes from `offset` on. A cursor that holds one of those mappings then looks for a new one.
    pub fn unsettle_from(&self, offset: u64) {
        let run = lock(&self.run);
        let earlier = run.replaced.iter().filter_map(Weak::upgrade);
        let mappings: Vec<Arc<MappedFile>> = run.files.iter().cloned().chain(earlier).collect();
        drop(run);
        mappings.iter().filter(|file| file.end() > offset).for_each(|file| file.unsettle_from(offset));
    }

    /// Maps the files anew, which now hold this range of another log.
    #[cfg(feature = "replication")]
    pub fn reload(&self, disk: &Disk, log: Range<u64>) -> Result<()> {
        let new =
            Self { mappings: self.mappings.clone(), ..Self::new(self.dir.clone(), self.size, log.start) };
        while new.extend(disk)? {}
        new.allow_readahead(log.start, log.end);
        new.settle(log);
        std::mem::swap(&mut *lock(&self.run), &mut *lock(&new.run));
        Ok(())
    }

    /// The log offsets at which reads have met damage since the last call.
    #[cfg(feature = "replication")]
    pub fn take_suspects(&self) -> Vec<u64> {
        lock(&self.run).files.iter().filter_map(|file| file.take_suspect()).collect()
    }

    /// Turns readahead on behind `tail`.
    pub fn allow_readahead(&self, from: u64, tail: u64) {
        let below = tail.saturating_sub(MARGIN).max(self.floor(tail));
        for start in (self.floor(from)..below).step_by(self.size as usize) {
            self.get(start).inspect(|file| file.allow_readahead(below));
        }
    }

    /// Notes where the log ended when it was opened. The pages before that may not be cached.
    pub fn note_opened(&self, tail: u64) {
        *lock(&self.cold_tail) = self.floor(tail).max(tail.saturating_sub(MARGIN))..tail;
    }

    /// Says that a reader is on its way through the log, and will soon want `offset`.
    ///
    /// Without readahead, each page of the cold tail would be a read of its own.
    pub fn expect_run(&self, offset: u64) {
        let mut cold = lock(&self.cold_tail);
        if cold.contains(&offset) {
            let range = std::mem::take(&mut *cold);
            drop(cold);
            self.get(offset).inspect(|file| file.prefetch(range));
        }
    }

    pub fn mappings(&self) -> &Mappings {
        &self.mappings
    }
}
