//! One queue's directory. Its files have full length and are sparse, so they occupy only their entries.
//!
//! Invariant: we write only entries whose records are durable. So whatever a crash leaves beyond the
//! catalog is a part of what the next checkpoint writes there again.

use std::collections::BTreeSet;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crc32fast::Hasher;

use crate::format::catalog::{QueueFile, QueueFiles};
use crate::format::entry::{ENTRY_LEN, Entry, SCHEDULE_TOPIC};
use crate::format::names::{offset_name, parse_offset_name};
use crate::io::{Access, Disk, File, Io};
use crate::{Error, Result};

/// How many files are kept open to be synced side by side.
const SYNC_BATCH: usize = 32;

/// The directory of one queue. It keeps no file open.
#[derive(Clone, Debug)]
pub struct QueueDir {
    disk: Disk,
    path: PathBuf,
    entries_per_file: u64,
    /// Whether tag codes depend on a broker's settings, so that those it wrote are to be kept.
    keeps_codes: bool,
}

/// Files and directories that have been changed, and are not durable yet.
#[derive(Debug, Default)]
pub struct Unsynced {
    files: Vec<File>,
    dirs: BTreeSet<PathBuf>,
}

impl Unsynced {
    fn add(&mut self, io: &mut Io, file: File) -> Result<()> {
        self.files.push(file);
        if self.files.len() >= SYNC_BATCH {
            io.sync_files(&std::mem::take(&mut self.files))?;
        }
        Ok(())
    }

    pub fn sync(self, io: &mut Io) -> Result<()> {
        io.sync_files(&self.files)?;
        drop(self.files);
        io.sync_dirs(&Vec::from_iter(self.dirs))
    }
}

impl QueueDir {
    pub fn new(disk: &Disk, topic: &str, id: u32, file_size: u64) -> Self {
        let path = disk.path(super::DIR).join(topic).join(id.to_string());
        Self {
            disk: disk.clone(),
            path,
            entries_per_file: file_size / ENTRY_LEN,
            keeps_codes: topic == SCHEDULE_TOPIC,
        }
    }

    /// The file that holds an entry.
    pub fn file_of(&self, queue_offset: u64) -> PathBuf {
        self.path.join(offset_name((queue_offset - queue_offset % self.entries_per_file) * ENTRY_LEN))
    }

    /// The queue offset of each file's first entry.
    pub fn list(&self) -> Result<Vec<u64>> {
        let starts = self.disk.list(&self.path)?.into_iter().filter_map(|name| parse_offset_name(&name));
        Ok(starts
            .filter(|start| start.is_multiple_of(self.file_size()))
            .map(|start| start / ENTRY_LEN)
            .collect())
    }

    /// Up to `max` entries from `from` on, all from one file. Those that are missing or cannot be read are zeros.
    pub fn read(&self, from: u64, max: u64) -> Result<Vec<Entry>> {
        let position = from % self.entries_per_file;
        let len = max.min(self.entries_per_file - position) * ENTRY_LEN;
        let bytes = match self.disk.open_if_exists(&self.file_of(from), Access::Read)? {
            Some(file) => file.salvage(position * ENTRY_LEN..position * ENTRY_LEN + len)?.0,
            None => vec![0; len as usize],
        };
        Ok(Entry::decode_all(&bytes).collect())
    }

    /// The files of `stored`, each with the queue offsets that it holds.
    fn spans<'a>(
        &self,
        stored: &'a QueueFiles,
    ) -> impl DoubleEndedIterator<Item = (Range<u64>, &'a QueueFile)> {
        let entries_per_file = self.entries_per_file;
        let first = stored.end.div_ceil(entries_per_file) - stored.files.len() as u64;
        stored.files.iter().enumerate().map(move |(at, file)| {
            let start = (first + at as u64) * entries_per_file;
            (start..stored.end.min(start + entries_per_file), file)
        })
    }

    /// The queue offset at which the first file with an unexpired entry starts, or the end if there is none.
    pub fn first_live_file(&self, stored: &QueueFiles, log_start: u64) -> u64 {
        match self.spans(stored).find(|(_, file)| file.last_offset >= log_start) {
            Some((span, _)) => span.start,
            None => stored.end,
        }
    }

    /// Drops the entries from `end` on. Only a rebuild gets here, and it computes each file's CRC afresh.
    pub fn truncate(&self, stored: &mut QueueFiles, end: u64) {
        let kept = self.spans(stored).filter(|(span, _)| span.start < end).count();
        stored.files.truncate(kept);
        stored.end = stored.end.min(end);
    }

    /// Writes `entries` after `stored`. What is returned holds once `unsynced` has been synced.
    ///
    /// A rebuild does not trust the file that it appends to, so it reads that and computes its CRC again.
    pub fn append(
        &self,
        io: &mut Io,
        mut stored: QueueFiles,
        mut entries: &[Entry],
        rebuilding: bool,
        unsynced: &mut Unsynced,
    ) -> Result<QueueFiles> {
        if stored.files.is_empty() {
            for dir in self.path.ancestors().take(3).collect::<Vec<_>>().into_iter().rev() {
                self.disk.create_dir(dir)?;
                unsynced.dirs.extend(dir.parent().map(Path::to_owned));
            }
            if stored.end > 0 && !rebuilding {
                // A deleted topic can be used again before its files have been removed.
                self.remove_files()?;
            }
        }
        loop {
            // With nothing to add, it is the last entry's file that must be there: it keeps the queue's position.
            let at = if entries.is_empty() { stored.end.saturating_sub(1) } else { stored.end };
            let file_start = at - at % self.entries_per_file;
            let file = self.disk.open(&self.file_of(at), Access::Create)?;
            file.set_len(self.file_size())?;
            if rebuilding {
                file.overwrite_unreadable()?;
            }
            let existing = stored.end - file_start;
            let known = stored.files.pop_if(|_| existing > 0);
            if known.is_none() {
                unsynced.dirs.insert(self.path.clone());
            }
            let crc = match known {
                Some(known) if !rebuilding => known.crc,
                _ => {
                    let expired = existing.min(stored.start.saturating_sub(file_start));
                    let next_offset = entries.first().map_or(u64::MAX, |entry| entry.offset);
                    mend_expired(&file, expired, next_offset)?;
                    file.crc(0..existing * ENTRY_LEN)?
                }
            };

            let room = (self.entries_per_file - existing) as usize;
            let (now, later) = entries.split_at(entries.len().min(room));
            let bytes = self.encode(stored.end, now)?;
            file.write_at(existing * ENTRY_LEN, &bytes)?;
            unsynced.add(io, file)?;
            let mut hasher = Hasher::new_with_initial(crc);
            hasher.update(&bytes);
            stored.end += now.len() as u64;
            stored.last_offset = now.last().map_or(stored.last_offset, |last| last.offset);
            stored.files.push(QueueFile { crc: hasher.finalize(), last_offset: stored.last_offset });
            entries = later;
            if entries.is_empty() {
                return Ok(stored);
            }
        }
    }

    /// The bytes of the entries from queue offset `from` on. A delivery time that a broker wrote is kept.
    fn encode(&self, from: u64, entries: &[Entry]) -> Result<Vec<u8>> {
        let mut encoded: Vec<[u8; ENTRY_LEN as usize]> = entries.iter().map(|entry| entry.encode()).collect();
        let old = if self.keeps_codes { self.read(from, entries.len() as u64)? } else { Vec::new() };
        for ((old, &new), bytes) in old.into_iter().zip(entries).zip(&mut encoded) {
            let is_same_record = old == Entry { code: old.code, ..new };
            if is_same_record && old.code > i64::from(u32::MAX) {
                *bytes = old.encode();
            }
        }
        Ok(encoded.into_flattened())
    }

    /// Ends a rebuild: removes every file and entry that `stored` does not account for.
    pub fn trim(&self, io: &mut Io, stored: &QueueFiles, unsynced: &mut Unsynced) -> Result<()> {
        let first = self.first_stored(stored);
        for start in self.list()?.into_iter().filter(|start| !(first..stored.end).contains(start)) {
            self.disk.remove(&self.file_of(start))?;
            unsynced.dirs.insert(self.path.clone());
        }
        let Some((last, _)) = self.spans(stored).next_back() else { return Ok(()) };
        let file = self.disk.open(&self.file_of(last.start), Access::Write)?;
        file.erase((last.end - last.start) * ENTRY_LEN..self.file_size(), true)?;
        unsynced.add(io, file)
    }

    /// Durably removes the files whose records have all expired, but never the last. Returns what is left.
    pub fn expire(&self, io: &mut Io, mut stored: QueueFiles, log_start: u64) -> Result<QueueFiles> {
        let keep_from = self.first_live_file(&stored, log_start).min(stored.end.saturating_sub(1));
        let expired: Vec<Range<u64>> =
            self.spans(&stored).map(|(span, _)| span).filter(|span| span.end <= keep_from).collect();
        if let Some(last) = expired.last() {
            for span in &expired {
                self.disk.remove(&self.file_of(span.start))?;
            }
            io.sync_dir(&self.path)?;
            stored.files.drain(..expired.len());
            stored.start = stored.start.max(last.end);
        }
        Ok(stored)
    }

    /// Removes the directory with its files, and its topic's if that has no other. A crash may bring them back.
    pub fn remove(&self) -> Result<()> {
        self.remove_files()?;
        self.path.ancestors().take(2).for_each(|dir| self.disk.remove_empty_dir(dir));
        Ok(())
    }

    fn remove_files(&self) -> Result<()> {
        self.list()?.into_iter().try_for_each(|start| self.disk.remove(&self.file_of(start)).map(drop))
    }

    /// The queue offset of the first file's first entry.
    pub fn first_stored(&self, stored: &QueueFiles) -> u64 {
        self.spans(stored).next().map_or(stored.end, |(span, _)| span.start)
    }

    /// Checks that the files are there, and the checksums of the newest as far as `budget` bytes go.
    pub fn check(&self, stored: &QueueFiles, log_start: u64, budget: &mut u64) -> Result<()> {
        for (span, known) in self.spans(stored).rev() {
            // An expired file may be gone, unless it is the last.
            if known.last_offset < log_start && span.end != stored.end {
                continue;
            }
            let path = self.file_of(span.start);
            let is_whole = self.disk.len(&path)? == Some(self.file_size());
            // A writer in another process may remove it at any moment.
            let Some(file) = self.disk.open_if_exists(&path, Access::Read)?.filter(|_| is_whole) else {
                return Err(Error::damaged(
                    &path,
                    format_args!("it is missing, or does not have {} bytes", self.file_size()),
                ));
            };
            let len = (span.end - span.start) * ENTRY_LEN;
            // An older copy of the file lacks its last entry.
            let last = self.read(span.end - 1, 1)?;
            if known.last_offset >= log_start
                && last.iter().any(|last| !last.is_present() || last.offset != known.last_offset)
            {
                return Err(Error::damaged(&path, "its last entry is missing or wrong"));
            }
            if let Some(left) = budget.checked_sub(len) {
                *budget = left;
                // Where entries have been changed since, the read that meets damage finds it.
                let has_changes = |entries: Vec<Entry>| entries.iter().any(|it| it.is_gone() || it.is_void());
                if file.crc(0..len)? != known.crc
                    && !has_changes(self.read(span.start, span.end - span.start)?)
                {
                    return Err(Error::damaged(&path, "the checksum of its entries does not match"));
                }
            }
        }
        Ok(())
    }

    pub fn file_size(&self) -> u64 {
        self.entries_per_file * ENTRY_LEN
    }
}

/// Mends a file's first `expired` entries, which stand for records that are gone. Any of them that is missing,
/// or does not point before the log offset `next_offset`, becomes a filler.
fn mend_expired(file: &File, expired: u64, next_offset: u64) -> Result<()> {
    let old = file.read_vec(0..expired * ENTRY_LEN)?;
    let mut new = Vec::with_capacity(old.len());
    for entry in Entry::decode_all(&old) {
        let mended = if entry.has_expired(next_offset) { entry } else { Entry::FILLER };
        new.extend(mended.encode());
    }
    if new != old {
        file.write_at(0, &new)?;
    }
    Ok(())
}
