//! One mapped segment. Whoever holds an `Arc` of it keeps the mapping alive, through deletion and close.
//!
//! Invariant: bytes below `readable` are settled: they never change again, so they can be borrowed. Above it,
//! the one [`Tail`] writes, here or in another process, and everyone else takes copies.
//!
//! The warmer, on the allocator's thread, writes zeros ahead of the tail. So the tail first **claims** the bytes that
//! it is about to write, which keeps the warmer off them.
//!
//! Like every mapping, this trusts other programs not to truncate or overwrite the file. A repair overwrites
//! only stretches that hold no intact record, so no [`Record`](crate::Record) borrows from them.
#![allow(unsafe_code)]

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::{io, slice};

use memmap2::{Advice, MmapOptions, MmapRaw, UncheckedAdvice};

use super::count::{Counted, MappingCount};
use crate::io::{Disk, File, Identity, Io, Op, Populate, page_size};
use crate::sync::lock;
use crate::{Error, Result};

/// The tail claims this much at a time, so that most appends skip the claims' lock.
const CLAIM_STEP: usize = 4096;

/// Below this many bytes, unmapping before a sync costs more than it saves.
const UNMAP_FROM: usize = 32 << 10;

#[derive(Debug)]
pub struct MappedFile {
    map: MmapRaw,
    start: u64,
    path: PathBuf,
    identity: Identity,
    writable: bool,
    /// The end of the settled bytes. Stored with `Release`, which publishes them.
    readable: AtomicUsize,
    /// Open only while there is something left to write or sync, so that descriptors stay few.
    file: Mutex<Option<Arc<File>>>,
    claims: Mutex<Claims>,
    /// The store time of the last record, once the segment is full and retention has looked for it.
    pub last_store_ms: OnceLock<i64>,
    /// Counts this mapping among the store's for as long as it lives.
    _counted: Counted,
}

/// Keeps the tail and the warmer, which writes zeros ahead of it, out of each other's way.
#[derive(Debug)]
struct Claims {
    tail_end: usize,
    filling_from: Option<usize>,
}

impl MappedFile {
    /// Maps a whole file for reading. Nothing can be borrowed from it before [`settle`](Self::settle).
    pub fn open(file: &File, start: u64, count: &MappingCount) -> Result<Self> {
        Self::map(file, start, false, count)
    }

    fn map(file: &File, start: u64, writable: bool, count: &MappingCount) -> Result<Self> {
        let options = MmapOptions::new();
        let map = file.seam().run(Op::Map(file.path()), || {
            if writable { options.map_raw(file.raw()) } else { options.map_raw_read_only(file.raw()) }
        })?;
        // Readahead makes large folios, and one store dirties a whole folio: a 1 KiB append could then
        // cost 2 MiB of writeback. So it is off until `allow_readahead` is called for settled bytes.
        let _ = map.advise(Advice::Random);
        Ok(Self {
            map,
            start,
            writable,
            path: file.path().to_owned(),
            identity: file.identity()?,
            readable: AtomicUsize::new(0),
            file: Mutex::new(None),
            claims: Mutex::new(Claims { tail_end: 0, filling_from: None }),
            last_store_ms: OnceLock::new(),
            _counted: count.add(),
        })
    }

    /// Lets the bytes before a log offset be borrowed. They must be whole appends, which no writer changes.
    pub fn settle(&self, offset: u64) {
        if !self.writable {
            self.readable.fetch_max(self.positions(0..offset).end, Ordering::AcqRel);
        }
    }

    /// Fails unless the file is still in its place in the store.
    pub fn check_in_place(&self, disk: &Disk) -> Result<()> {
        disk.check_in_place(&self.path, self.identity)
    }

    /// The log offset of the first byte.
    pub fn start(&self) -> u64 {
        self.start
    }

    pub fn end(&self) -> u64 {
        self.start + self.len() as u64
    }

    pub fn len(&self) -> usize {
        self.map.len()
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    /// The settled bytes from a log offset on.
    pub fn bytes_from(&self, offset: u64) -> &[u8] {
        // SAFETY: `readable` is within the mapping, which lives as long as `self`. The bytes below it are
        // settled: the tail has passed them, and recovery keeps every whole append as it is.
        let bytes =
            unsafe { slice::from_raw_parts(self.map.as_ptr(), self.readable.load(Ordering::Acquire)) };
        offset.checked_sub(self.start).and_then(|at| bytes.get(at as usize..)).unwrap_or_default()
    }

    /// Copies a range of log offsets that a writer may be changing, as far as it lies in this file.
    /// The copy can be torn, so only a checksum can vouch for it.
    pub fn copy<'a>(&self, offsets: Range<u64>, buffer: &'a mut Vec<u8>) -> &'a [u8] {
        const WORD: usize = size_of::<u64>();
        let range = self.positions(offsets);
        let first_word = range.start / WORD;
        buffer.resize((range.end.div_ceil(WORD) - first_word) * WORD, 0);
        let words = self.map.as_ptr().cast::<u64>();
        for (word, bytes) in (first_word..).zip(buffer.as_chunks_mut().0) {
            // SAFETY: the mapping covers whole pages, so each aligned word that holds a byte of the file lies
            // in it. The read is volatile and makes no reference, so it assumes nothing about other writers.
            *bytes = unsafe { words.add(word).read_volatile() }.to_ne_bytes();
        }
        &buffer[range.start % WORD..][..range.len()]
    }

    /// Writes bytes from a buffer to the file, after the settled ones, and settles them.
    pub fn write(&self, io: &mut Io, bytes: &[u8]) -> Result<()> {
        let at = self.readable.load(Ordering::Relaxed);
        io.write(&*self.file()?, at as u64, bytes)?;
        self.readable.store((at + bytes.len()).min(self.len()), Ordering::Release);
        Ok(())
    }

    /// Makes the part of a range of log offsets that lies in this file durable.
    pub fn sync(&self, io: &mut Io, offsets: Range<u64>) -> Result<()> {
        let range = self.positions(offsets);
        self.unmap_pages(range.clone());
        io.sync_mapped(&*self.file()?, &self.map, range.start as u64..range.end as u64)
    }

    /// Writeback write-protects each mapped page by itself, and interrupts the other cores for each.
    /// Taking the pages out of the page table beforehand does that once. They stay in the page cache.
    fn unmap_pages(&self, range: Range<usize>) {
        let (page, start) = (page_size(), range.start - range.start % page_size());
        let len = (range.end - start) / page * page;
        if self.writable && len >= UNMAP_FROM {
            // SAFETY: in a shared mapping of a file this changes no byte: the next access maps the same page.
            let _ = unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, start, len) };
        }
    }

    /// As `sync`, through another descriptor of the same file. A writeback error is still reported to `sync`.
    pub fn sync_through(&self, io: &mut Io, file: &File, offsets: Range<u64>) -> Result<()> {
        let range = self.positions(offsets);
        io.sync_range(file, range.start as u64..range.end as u64)
    }

    pub fn populate(&self, io: &mut Io, offsets: Range<u64>, how: Populate) -> Result<()> {
        let range = self.positions(offsets);
        io.populate(&self.path, &self.map, range.start - range.start % page_size()..range.end, how)
    }

    /// Runs `fill` on the part of `offsets` that the tail has not claimed, and holds the tail back meanwhile.
    pub fn fill_ahead(&self, offsets: Range<u64>, fill: impl FnOnce(Range<u64>) -> Result<()>) -> Result<()> {
        let range = self.positions(offsets);
        let from = {
            let mut claims = lock(&self.claims);
            let from = range.start.max(claims.tail_end);
            *claims.filling_from.insert(from)
        };
        let result = fill(from as u64..range.end as u64);
        lock(&self.claims).filling_from = None;
        result
    }

    /// Lets the kernel read ahead below a log offset, where nothing will be written again.
    pub fn allow_readahead(&self, below: u64) {
        let len = self.positions(0..below).end;
        let _ = self.map.advise_range(Advice::Normal, 0, len);
    }

    /// Starts reading a range of log offsets into the page cache, in small folios.
    pub fn prefetch(&self, offsets: Range<u64>) {
        // The kernel caps one request at about a readahead window.
        const STEP: usize = 128 << 10;
        let range = self.positions(offsets);
        for at in range.clone().step_by(STEP) {
            let _ = self.map.advise_range(Advice::WillNeed, at, STEP.min(range.end - at));
        }
    }

    /// Starts loading a record into the processor's cache.
    pub fn prefetch_lines(&self, offset: u64, len: usize) {
        #[cfg(target_arch = "x86_64")]
        for line in self.bytes_from(offset).iter().take(len.min(2048)).step_by(64) {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            // SAFETY: a prefetch cannot fault, and every x86-64 processor has it.
            unsafe { _mm_prefetch::<_MM_HINT_T0>(std::ptr::from_ref(line).cast()) };
        }
        #[cfg(not(target_arch = "x86_64"))]
        let _ = (offset, len);
    }

    /// Keeps each page in memory from its first use on.
    pub fn lock_in_memory(&self) -> io::Result<()> {
        // SAFETY: the range is exactly this mapping, and locking changes none of its bytes.
        match unsafe { libc::mlock2(self.map.as_ptr().cast(), self.len(), libc::MLOCK_ONFAULT) } {
            0 => Ok(()),
            _ => Err(io::Error::last_os_error()),
        }
    }

    /// Lets go of what writing needed. Call it once the whole file is durable.
    pub fn retire(&self) {
        let file = lock(&self.file).take();
        drop(file);
        let _ = self.map.unlock();
        self.allow_readahead(self.end());
    }

    fn file(&self) -> Result<Arc<File>> {
        let file = lock(&self.file).clone();
        file.ok_or_else(|| Error::io("write", &self.path, &io::Error::other("it is not open for writing")))
    }

    /// The part of a range of log offsets that lies in this file, as positions from the file's start.
    fn positions(&self, offsets: Range<u64>) -> Range<usize> {
        let position = |offset: u64| (offset.clamp(self.start, self.end()) - self.start) as usize;
        position(offsets.start)..position(offsets.end)
    }
}

/// The sole right to append to a mapped file.
#[derive(Debug)]
pub struct Tail {
    file: Arc<MappedFile>,
    /// The written position.
    position: usize,
    claimed: usize,
}

impl Tail {
    /// Maps a file to append from `position` on. Unless it is `writable`, bytes get in by [`MappedFile::write`].
    pub fn open(
        file: File,
        start: u64,
        position: usize,
        writable: bool,
        count: &MappingCount,
    ) -> Result<Self> {
        let mapped = MappedFile::map(&file, start, writable, count)?;
        let position = position.min(mapped.len());
        mapped.readable.store(position, Ordering::Relaxed);
        lock(&mapped.claims).tail_end = position;
        *lock(&mapped.file) = Some(Arc::new(file));
        Ok(Self { file: Arc::new(mapped), position, claimed: position })
    }

    pub fn file(&self) -> &Arc<MappedFile> {
        &self.file
    }

    /// The log offset of the next byte to write.
    pub fn offset(&self) -> u64 {
        self.file.start + self.position as u64
    }

    pub fn room(&self) -> usize {
        self.file.len() - self.position
    }

    /// Claims the next `len` bytes, which must fit. False means that the warmer is filling them just now.
    pub fn claim(&mut self, len: usize) -> bool {
        let end = self.position + len;
        if end > self.claimed {
            let mut claims = lock(&self.file.claims);
            let limit = claims.filling_from.unwrap_or(usize::MAX).min(self.file.len());
            if end > limit {
                return false;
            }
            self.claimed = end.next_multiple_of(CLAIM_STEP).min(limit);
            claims.tail_end = self.claimed;
        }
        true
    }

    /// Has `write` fill the next `len` bytes, which must be claimed, and publishes them.
    pub fn append(&mut self, len: usize, write: impl FnOnce(&mut [u8])) {
        assert!(
            self.file.writable && len <= self.claimed - self.position,
            "append to bytes that are not claimed"
        );
        // SAFETY: claimed bytes lie within the writable mapping. They are above `readable`, so no shared
        // slice covers them, and `&mut self` on the only tail rules out another writer.
        write(unsafe { slice::from_raw_parts_mut(self.file.map.as_mut_ptr().add(self.position), len) });
        self.position += len;
        self.file.readable.store(self.position, Ordering::Release);
    }

    /// Moves past `len` claimed bytes that have been staged.
    pub fn skip(&mut self, len: usize) {
        self.position = (self.position + len).min(self.claimed);
    }
}
