//! One mapped segment. Whoever holds an `Arc` of it keeps the mapping alive, through deletion and close.
//!
//! Invariant: bytes below `readable` are settled: no store changes them again, so they are borrowed. Above it,
//! the one [`Tail`] writes, here or in another process, and everyone else takes copies. Only a truncation takes settled
//! bytes back. It lowers `readable` first, and no reader looks at bytes that are not acknowledged.
//!
//! The warmer, on the allocator's thread, writes zeros ahead of the tail. So the tail first **claims** the bytes that
//! it is about to write, which keeps the warmer off them.
//!
//! Another program can break that invariant, and no lock can stop it. If it overwrites the file, borrowed bytes change
//! after their checksum was tested, and text among them may no longer be UTF-8. If it truncates the file, a load raises
//! SIGBUS. So the library is sound only while nothing else writes to a segment, as is every use of a mapped file. A
//! repair or a mending overwrites only stretches that hold no intact record, so no [`Record`](crate::Record) borrows from them.
//! Thinning changes no file: it puts a new one in its place.
#![allow(unsafe_code)]

mod pages;
mod tail;

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, OnceLock};
use std::{io, slice};

use memmap2::{Advice, MmapMut, MmapOptions, MmapRaw};

pub use self::tail::{Prepared, Tail};
use super::folios::Folios;
use super::mappings::{Counted, Mappings};
use super::probes::Probes;
use crate::format::encode::blank;
use crate::format::record::BLANK_LEN;
use crate::io::{Access, Data, Disk, File, Identity, Io, Op, Populate, Request, page_size};
use crate::sync::lock;
use crate::{Error, IoBackend, Result};

/// How many syncs of one segment can be under way. The kernel reports a writeback error once for each open file,
/// so each of these lanes has its own. Otherwise a later sync could use up the error that an earlier one needs.
pub const LANES: usize = 2;

/// No filesystem's block is larger.
const MAX_BLOCK: u64 = 128 << 10;

/// Below this many bytes, unmapping before a sync costs more than it saves.
const UNMAP_FROM: usize = 32 << 10;

/// What lies behind the addresses of a segment that is being written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Backing {
    /// The file, for reading. Bytes get in by [`MappedFile::write`].
    ReadOnly,
    /// The file, for writing.
    File,
    /// The process's own memory, from which direct writes take the bytes. Well behind the tail, the file takes
    /// its place. So readers use the same addresses throughout, and those near the tail read no file.
    Memory,
}

#[derive(Debug)]
pub struct MappedFile {
    map: Arc<MmapRaw>,
    backing: Backing,
    start: u64,
    /// Asking for it takes a call to the C library.
    page_size: u64,
    path: PathBuf,
    identity: Identity,
    /// The end of the settled bytes. Stored with `Release`, which publishes them.
    readable: AtomicUsize,
    /// One for each lane. They are open only while there is something left to do, so that descriptors stay few.
    files: Mutex<Option<[File; LANES]>>,
    /// The end of the reserved blocks, while the file is appended to.
    reserved: AtomicUsize,
    /// An append waits until they reach this log offset.
    pub(super) wanted: AtomicU64,
    claims: Mutex<Claims>,
    is_recycled: bool,
    /// No stale byte lies beyond this position. Stored with `Release`, once those have been durably wiped.
    stale_end: AtomicUsize,
    is_guarded: bool,
    /// `None` unless this process has written the whole segment.
    pub folios: Option<Folios>,
    probes: Probes,
    /// The bytes from this position on are being written by this process, and need no probe until it is retired.
    probes_end: AtomicUsize,
    /// The store time of the last record, once the segment is full and retention has looked for it.
    pub last_store_ms: OnceLock<i64>,
    /// Where the blank is if the segment was closed before it was full, once someone has looked.
    pub early_blank: OnceLock<Option<u64>>,
    /// The positions of some of its records, once someone has had to know what lies at an offset.
    pub landmarks: OnceLock<Box<[u32]>>,
    /// The disk space that it took when it was mapped for reading. Otherwise it is the file's length.
    pub allocated: u64,
    /// One more than the log offset at which a read has last met damage, or 0. It is only a hint, so `Relaxed` is enough.
    suspect: AtomicU64,
    /// Counts this mapping among the store's for as long as it lives.
    counted: Counted,
}

/// Keeps the tail and the warmer, which writes zeros ahead of it, out of each other's way.
#[derive(Debug)]
struct Claims {
    tail_end: usize,
    filling_from: Option<usize>,
}

impl MappedFile {
    /// Maps a whole file for reading. Nothing can be borrowed from it before [`settle`](Self::settle).
    pub fn open(file: &File, start: u64, mappings: &Mappings) -> Result<Self> {
        let own = map(file, Backing::ReadOnly, 0)?;
        let allocated = file.allocated()?;
        let is_sparse = allocated < own.len() as u64;
        let is_emptied = allocated <= MAX_BLOCK && own.len() >= BLANK_LEN && {
            file.no_readahead();
            file.salvage(0..BLANK_LEN as u64)?.0 == blank(own.len())
        };
        let map = if is_emptied { mappings.of_emptied(own) } else { Arc::new(own) };
        let mut mapped = Self::new(file, map, Backing::ReadOnly, start, mappings)?;
        mapped.allocated = allocated;
        if is_sparse && file.fills_holes_on_read() {
            mapped.probes = Probes::exact(mapped.len());
        }
        Ok(mapped)
    }

    fn new(
        file: &File,
        map: Arc<MmapRaw>,
        backing: Backing,
        start: u64,
        mappings: &Mappings,
    ) -> Result<Self> {
        Ok(Self {
            probes: Probes::new(map.len()),
            probes_end: AtomicUsize::new(map.len()),
            allocated: map.len() as u64,
            map,
            backing,
            start,
            page_size: page_size() as u64,
            path: file.path().to_owned(),
            identity: file.identity()?,
            readable: AtomicUsize::new(0),
            files: Mutex::new(None),
            reserved: AtomicUsize::new(0),
            wanted: AtomicU64::new(0),
            claims: Mutex::new(Claims { tail_end: 0, filling_from: None }),
            is_recycled: false,
            stale_end: AtomicUsize::new(0),
            is_guarded: false,
            folios: None,
            last_store_ms: OnceLock::new(),
            early_blank: OnceLock::new(),
            suspect: AtomicU64::new(0),
            landmarks: OnceLock::new(),
            counted: mappings.add(),
        })
    }

    /// The same mapping, of a file that is about to get this name.
    pub(super) fn renamed(self, path: PathBuf) -> Self {
        Self { path, ..self }
    }

    /// Lets the bytes before a log offset be borrowed. They must be whole appends, which no writer changes.
    pub fn settle(&self, offset: u64) {
        if self.backing == Backing::ReadOnly {
            self.readable.fetch_max(self.positions(0..offset).end, Ordering::AcqRel);
        }
    }

    /// Takes back the bytes from a log offset on, before they are erased. A new mapping takes the appends that follow.
    pub fn unsettle_from(&self, offset: u64) {
        self.readable.fetch_min(self.positions(0..offset).end, Ordering::AcqRel);
        let files = lock(&self.files).take();
        drop(files);
    }

    /// Notes that a read has met damage at a log offset, for whoever can mend it.
    pub fn suspect(&self, offset: u64) {
        self.suspect.store(offset + 1, Ordering::Relaxed);
    }

    #[cfg(feature = "replication")]
    pub(super) fn take_suspect(&self) -> Option<u64> {
        self.suspect.swap(0, Ordering::Relaxed).checked_sub(1)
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

    /// The most bytes that a record's body is unpacked to.
    pub fn max_body(&self) -> u64 {
        self.counted.max_body()
    }

    /// Whether it holds nothing but a blank.
    pub fn is_emptied(&self) -> bool {
        self.can_read(self.start..self.start + BLANK_LEN as u64)
            && self.bytes_from(self.start).starts_with(&blank(self.len()))
    }

    /// Whether the file was another segment before, so that it holds stale records beyond the tail.
    pub fn is_recycled(&self) -> bool {
        self.is_recycled
    }

    /// Whether recovery may take this segment for a recycled one; see `recycle.rs`.
    pub fn is_guarded(&self) -> bool {
        self.is_guarded
    }

    /// The log offset up to which blocks are reserved.
    pub(super) fn reserved_end(&self) -> u64 {
        self.start + self.reserved.load(Ordering::Acquire) as u64
    }

    pub(super) fn set_reserved(&self, len: usize) {
        self.reserved.store(len, Ordering::Release);
    }

    /// Whether an append may end at this log offset. Readers look past it, so one more page must be reserved too.
    #[inline]
    pub fn is_reserved(&self, end: u64) -> bool {
        self.reserved_end() >= self.end().min(end + self.page_size)
    }

    /// Whether the disk can give the bytes at these log offsets. Where it cannot, reading them raises SIGBUS.
    #[inline]
    pub fn can_read(&self, offsets: Range<u64>) -> bool {
        let range = self.positions(offsets);
        self.probes.can_read(&self.map, range.start..range.end.min(self.probes_end.load(Ordering::Relaxed)))
    }

    /// How many bytes from a log offset in this file on are already known to be readable.
    #[inline]
    pub fn known_readable(&self, offset: u64) -> usize {
        let position = offset.wrapping_sub(self.start) as usize;
        if position >= self.probes_end.load(Ordering::Relaxed) {
            usize::MAX
        } else {
            self.probes.known_from(position)
        }
    }

    /// The settled bytes from a log offset on. Ask [`can_read`](Self::can_read) before looking at any.
    #[inline]
    pub fn bytes_from(&self, offset: u64) -> &[u8] {
        // SAFETY: `readable` is within the mapping, which lives as long as `self`. No store changes the bytes
        // below it: the tail has passed them, and recovery keeps every whole append as it is. A truncation waits
        // for those who read beyond its end. That no other program changes them is an assumption; see the top of this file.
        let bytes =
            unsafe { slice::from_raw_parts(self.map.as_ptr(), self.readable.load(Ordering::Acquire)) };
        // An offset before the start wraps to one far beyond the end.
        bytes.get(offset.wrapping_sub(self.start) as usize..).unwrap_or_default()
    }

    /// Copies a range of log offsets that a writer may be changing, as far as it lies in this file.
    /// The copy can be torn, so only a checksum can vouch for it. `None` if the disk cannot give the bytes.
    pub fn copy<'a>(&self, offsets: Range<u64>, buffer: &'a mut Vec<u8>) -> Option<&'a [u8]> {
        const WORD: usize = size_of::<u64>();
        if !self.can_read(offsets.clone()) {
            return None;
        }
        let range = self.positions(offsets);
        let first_word = range.start / WORD;
        buffer.resize((range.end.div_ceil(WORD) - first_word) * WORD, 0);
        let words = self.map.as_ptr().cast::<u64>();
        for (word, bytes) in (first_word..).zip(buffer.as_chunks_mut().0) {
            // SAFETY: the mapping covers whole pages, so each aligned word that holds a byte of the file lies
            // in it. The read is volatile and makes no reference, so it assumes nothing about other writers.
            *bytes = unsafe { words.add(word).read_volatile() }.to_ne_bytes();
        }
        Some(&buffer[range.start % WORD..][..range.len()])
    }

    /// Writes the first `len` bytes of a buffer after the settled bytes, and settles them. Returns the buffer.
    pub fn write(&self, io: &mut Io, bytes: Box<[u8]>, len: usize) -> Result<Box<[u8]>> {
        let at = self.readable.load(Ordering::Relaxed);
        let request =
            Request::Write { file: self.file(0)?, offset: at as u64, data: Data::Buffer { bytes, len } };
        let request = io.run(request)?;
        self.readable.store((at + len).min(self.len()), Ordering::Release);
        match request {
            Request::Write { data: Data::Buffer { bytes, .. }, .. } => Ok(bytes),
            _ => Err(Error::invalid("a write has come back as another request")),
        }
    }

    /// The request that makes this file's part of a range of log offsets durable, from the page cache.
    pub fn sync_request(&self, io: &Io, offsets: Range<u64>, lane: usize) -> Result<Request> {
        let file = self.file(lane)?;
        let range = self.positions(offsets);
        if range.len() >= UNMAP_FROM {
            // Writeback write-protects each mapped page by itself, and interrupts the other cores for each.
            // Taking the pages of each folio out of the page table beforehand does that once.
            let whole = self.folios.as_ref().map_or(range.clone(), |folios| folios.widen(range.clone()));
            self.unmap_pages(whole.start - whole.start % page_size()..whole.end.min(self.len()));
        }
        if io.backend() == IoBackend::Msync {
            // A mapping counts as the open file that it was made from, which is that of the first lane.
            return Ok(Request::SyncMapping { file, map: Arc::clone(&self.map), range });
        }
        Ok(io.sync_request(&file, range.start as u64..range.end as u64))
    }

    /// The request that writes settled bytes from memory to the device: the whole blocks at `offsets`, and then
    /// `last`, which is a copy of the block after them.
    pub fn direct_request(&self, offsets: Range<u64>, last: Option<MmapMut>, lane: usize) -> Result<Request> {
        let range = self.positions(offsets);
        let offset = range.start as u64;
        let data = Data::Blocks { map: Arc::clone(&self.map), range, last };
        Ok(Request::Write { file: self.file(lane)?, offset, data })
    }

    /// Syncs a range through another descriptor of the same file. A writeback error still reaches the lanes.
    pub fn sync_through(&self, io: &mut Io, file: &File, offsets: Range<u64>) -> Result<()> {
        let range = self.positions(offsets);
        io.sync_range(file, range.start as u64..range.end as u64)
    }

    pub fn populate(&self, io: &mut Io, offsets: Range<u64>, how: Populate) -> Result<()> {
        let range = self.positions(offsets);
        let range = range.start - range.start % page_size()..range.end;
        io.run(Request::Populate { file: self.file(0)?, map: Arc::clone(&self.map), range, how }).map(drop)
    }

    /// Runs `fill` on the positions of `offsets`, unless the tail is within `margin` bytes of them. An append that
    /// gets there all the same has to wait. Returns whether `fill` was run.
    pub fn fill_ahead(
        &self,
        offsets: Range<u64>,
        margin: usize,
        fill: impl FnOnce(Range<u64>) -> Result<()>,
    ) -> Result<bool> {
        let range = self.positions(offsets);
        let mut claims = lock(&self.claims);
        if claims.tail_end > 0 && claims.tail_end + margin > range.start {
            return Ok(false);
        }
        claims.filling_from = Some(range.start);
        drop(claims);
        let result = fill(range.start as u64..range.end as u64);
        lock(&self.claims).filling_from = None;
        result.map(|()| true)
    }

    /// Durably zeroes the stale bytes from a log offset on, unless the tail has got there. Returns the file if it did.
    pub(super) fn wipe_from(&self, io: &mut Io, offset: u64) -> Result<Option<File>> {
        let position = (offset - self.start) as usize;
        if position >= self.stale_end.load(Ordering::Acquire) {
            return Ok(None);
        }
        let file = io.disk().open(&self.path, Access::Write)?;
        if !self.fill_ahead(offset..self.end(), 0, |range| file.zero_range(range))? {
            return Ok(None);
        }
        io.sync_file(&file)?;
        self.stale_end.store(position, Ordering::Release);
        Ok(Some(file))
    }

    /// Lets go of what writing needed. The whole file must be durable, and its memory released.
    pub fn retire(&self) {
        let files = lock(&self.files).take();
        drop(files);
        let _ = self.map.unlock();
        self.probes_end.store(self.len(), Ordering::Relaxed);
        self.allow_readahead(self.end());
    }

    fn file(&self, lane: usize) -> Result<File> {
        let file = lock(&self.files).as_ref().map(|files| files[lane].clone());
        file.ok_or_else(|| Error::io("write", &self.path, &io::Error::other("it is not open for writing")))
    }

    /// The part of a range of log offsets that lies in this file, as positions from the file's start.
    fn positions(&self, offsets: Range<u64>) -> Range<usize> {
        let position = |offset: u64| (offset.clamp(self.start, self.end()) - self.start) as usize;
        position(offsets.start)..position(offsets.end)
    }
}

/// Maps a whole file, or `len` bytes of memory in its place.
fn map(file: &File, backing: Backing, len: usize) -> Result<MmapRaw> {
    let map = file.seam().run(Op::Map(file.path()), || match backing {
        Backing::ReadOnly => MmapOptions::new().map_raw_read_only(file.raw()),
        Backing::File => MmapOptions::new().map_raw(file.raw()),
        Backing::Memory => MmapOptions::new().len(len).no_reserve_swap().map_anon().map(MmapRaw::from),
    })?;
    // Huge pages are cheap to fault in, and let a direct write go to the device in few pieces.
    // Readahead makes large folios, and one store dirties a whole folio: a 1 KiB append could then cost 2 MiB of
    // writeback. So it is off until `allow_readahead` is called for settled bytes.
    let _ = map.advise(if backing == Backing::Memory { Advice::HugePage } else { Advice::Random });
    Ok(map)
}
