//! An open file that knows its path, so that every error can name it.

use std::num::NonZeroU64;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, LazyLock};
use std::{fs, io};

use memmap2::MmapOptions;
use rustix::buffer::spare_capacity;
use rustix::fs::{
    Advice, AtFlags, FallocateFlags, SeekFrom, StatxFlags, fadvise, fallocate, fstatfs, fstatvfs, seek, statx,
};
use rustix::io::{Errno, pread, retry_on_intr};
use rustix::param::page_size;

use super::{Identity, Op, Seam, sys};
use crate::{Error, Result};

/// The size of the page cache's largest folios.
pub const MAX_FOLIO: u64 = 2 << 20;

/// Zeros to write from. The pages are never touched, so they take no memory.
pub static ZEROS: LazyLock<Box<[u8]>> = LazyLock::new(|| vec![0; 2 << 20].into());

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Read,
    Write,
    /// As `Write`, creating the file if it is missing.
    Create,
    /// As `Write`, past the page cache.
    Direct,
    /// As `Direct`, and each write is durable when it completes.
    Durable,
    /// As `Read`, past the page cache.
    #[cfg(feature = "replication")]
    Uncached,
    /// A new file without a name, in the directory that is given.
    #[cfg(feature = "replication")]
    Unnamed,
}

/// What a filesystem does when a block that has been allocated is written.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Overwrites {
    InPlace,
    /// It takes a new block if a copy of the file shares the old one.
    InPlaceUnlessShared,
    /// It always takes a new block.
    ByCopy,
}

/// Clones share the descriptor.
#[derive(Clone, Debug)]
pub struct File {
    file: Arc<fs::File>,
    path: Arc<Path>,
    seam: Seam,
    access: Access,
}

impl File {
    pub(super) fn new(file: fs::File, path: &Path, seam: Seam, access: Access) -> Self {
        Self { file: Arc::new(file), path: path.into(), seam, access }
    }

    pub fn path(&self) -> &Path {
        &self.path
    }

    pub fn raw(&self) -> &fs::File {
        &self.file
    }

    pub(super) fn into_raw(self) -> Arc<fs::File> {
        self.file
    }

    pub fn seam(&self) -> &Seam {
        &self.seam
    }

    pub fn writes_durably(&self) -> bool {
        self.access == Access::Durable
    }

    /// The size of the blocks in which this file can be written directly, or `None` if it cannot.
    pub fn direct_block_size(&self) -> Result<Option<usize>> {
        // Direct writes of less than the filesystem's block are slow, and a mapping is replaced in whole pages.
        let block =
            fstatvfs(&self.file).map_err(|cause| Error::io("examine", &self.path, &cause.into()))?.f_frsize;
        let least = page_size().max((block as usize).min(64 << 10)).next_power_of_two();
        Ok(match statx(&self.file, "", AtFlags::EMPTY_PATH, StatxFlags::DIOALIGN) {
            Ok(stat) if stat.stx_mask & StatxFlags::DIOALIGN.bits() != 0 => {
                let is_possible =
                    stat.stx_dio_offset_align > 0 && stat.stx_dio_mem_align as usize <= page_size();
                is_possible.then_some(least.max(stat.stx_dio_offset_align as usize))
            }
            // Before Linux 6.1, and on some filesystems, the kernel does not say.
            _ => Some(least),
        })
    }

    pub fn overwrites(&self) -> Result<Overwrites> {
        const BCACHEFS: u32 = 0xCA45_1A4E;
        const BTRFS: u32 = 0x9123_683E;
        const NILFS: u32 = 0x3434;
        const OCFS2: u32 = 0x7461_636F;
        const OVERLAY: u32 = 0x794C_7630;
        const XFS: u32 = 0x5846_5342;
        const ZFS: u32 = 0x2FC1_2FC1;
        let stat = fstatfs(&self.file).map_err(|cause| Error::io("examine", &self.path, &cause.into()))?;
        Ok(match stat.f_type as u32 {
            BCACHEFS | BTRFS | NILFS | ZFS => Overwrites::ByCopy,
            // An overlay hides the type of the filesystem under it, but not that btrfs counts no inodes.
            OVERLAY if stat.f_files == 0 => Overwrites::ByCopy,
            OCFS2 | OVERLAY | XFS => Overwrites::InPlaceUnlessShared,
            _ => Overwrites::InPlace,
        })
    }

    /// Whether writing to a range that has its blocks takes new ones.
    pub fn copies_on_write(&self, range: Range<u64>) -> Result<bool> {
        Ok(self.overwrites()? == Overwrites::ByCopy || sys::has_shared_blocks(&self.file, range))
    }

    /// Whether reading a hole through a mapping takes a block, as it does on tmpfs.
    pub fn fills_holes_on_read(&self) -> bool {
        fstatfs(&self.file).is_ok_and(|stat| stat.f_type == libc::TMPFS_MAGIC)
    }

    /// Gives a range blocks of its own, if it shares any with another file.
    pub fn unshare(&self, range: Range<u64>) -> Result<()> {
        if !sys::has_shared_blocks(&self.file, range.clone()) {
            return Ok(());
        }
        let flags = FallocateFlags::UNSHARE_RANGE | FallocateFlags::KEEP_SIZE;
        self.seam.run(Op::Allocate(&self.path), || {
            match retry_on_intr(|| fallocate(&self.file, flags, range.start, range.end - range.start)) {
                Err(Errno::OPNOTSUPP) => Ok(()),
                unshared => Ok(unshared?),
            }
        })
    }

    /// Whether this file has one name, and nobody else has it open or mapped, in any process.
    pub fn has_no_other_user(&self) -> bool {
        self.metadata().is_ok_and(|metadata| metadata.nlink() == 1)
            && self.lease_sees_mappings()
            && sys::is_only_user(&self.file)
    }

    /// Whether a mapping keeps a lease from being granted, even after its descriptor is closed. On overlayfs it
    /// does not, since the mapping belongs to the file underneath.
    fn lease_sees_mappings(&self) -> bool {
        let Ok(other) = fs::File::open(format!("/proc/self/fd/{}", self.file.as_raw_fd())) else {
            return false;
        };
        let map = MmapOptions::new().len(1).map_raw_read_only(&other);
        drop(other);
        map.is_ok() && !sys::is_only_user(&self.file)
    }

    pub fn len(&self) -> Result<u64> {
        Ok(self.metadata()?.len())
    }

    pub fn identity(&self) -> Result<Identity> {
        Ok(Identity::of(&self.metadata()?))
    }

    /// The bytes that the file occupies on the disk.
    pub fn allocated(&self) -> Result<u64> {
        Ok(self.metadata()?.blocks() * 512)
    }

    pub fn set_len(&self, len: u64) -> Result<()> {
        if self.len()? == len {
            return Ok(());
        }
        self.seam.run(Op::SetLen(&self.path), || self.file.set_len(len))
    }

    /// Fills `buffer`, with zeros where the file has ended.
    pub fn read_at(&self, mut offset: u64, mut buffer: &mut [u8]) -> Result<()> {
        while !buffer.is_empty() {
            match self.file.read_at(buffer, offset) {
                Ok(0) => break,
                Ok(read) => (buffer, offset) = (&mut buffer[read..], offset + read as u64),
                Err(cause) if cause.kind() == io::ErrorKind::Interrupted => {}
                Err(cause) if cause.raw_os_error() == Some(libc::EIO) => {
                    return Err(Error::unreadable(&self.path, offset));
                }
                Err(cause) => return Err(Error::io("read", &self.path, &cause)),
            }
        }
        buffer.fill(0);
        Ok(())
    }

    pub fn read_vec(&self, range: Range<u64>) -> Result<Vec<u8>> {
        let mut bytes = Vec::new();
        self.read_into(range, &mut bytes).map(|()| bytes)
    }

    /// As [`read_vec`](Self::read_vec), into a buffer that is used again.
    pub fn read_into(&self, range: Range<u64>, bytes: &mut Vec<u8>) -> Result<()> {
        let len = range.end.saturating_sub(range.start) as usize;
        let mut read = 0;
        if bytes.capacity() < len {
            // New memory need not be cleared first. An error comes again in the read of what is left.
            *bytes = Vec::with_capacity(len);
            read = pread(&self.file, spare_capacity(bytes), range.start).map_or(0, |read| read.min(len));
        }
        bytes.resize(len, 0);
        self.read_at(range.start + read as u64, &mut bytes[read..])
    }

    /// As [`read_vec`](Self::read_vec), with zeros for the pages that the disk cannot read. Says whether there were any.
    pub fn salvage(&self, range: Range<u64>) -> Result<(Vec<u8>, bool)> {
        let is_unreadable = |error: &Error| error.raw_os_error() == Some(libc::EIO);
        match self.read_vec(range.clone()) {
            Err(error) if is_unreadable(&error) => {}
            read => return Ok((read?, false)),
        }
        let mut bytes = Vec::new();
        let mut at = range.start;
        while at < range.end {
            let end = (at + 1).next_multiple_of(page_size() as u64).min(range.end);
            match self.read_vec(at..end) {
                Err(error) if is_unreadable(&error) => bytes.resize((end - range.start) as usize, 0),
                page => bytes.extend(page?),
            }
            at = end;
        }
        Ok((bytes, true))
    }

    /// Writes zeros over the pages that the disk cannot read. Until then, a write to a part of one fails.
    pub fn overwrite_unreadable(&self) -> Result<()> {
        for piece in self.data_within(0..self.len()?)? {
            if let (bytes, true) = self.salvage(piece.clone())? {
                self.write_at(piece.start, &bytes)?;
            }
        }
        Ok(())
    }

    pub fn write_at(&self, offset: u64, bytes: &[u8]) -> Result<()> {
        self.seam.run(Op::Write(&self.path, offset..offset + bytes.len() as u64), || {
            self.file.write_all_at(bytes, offset)
        })
    }

    /// Writes the parts one after the other from the file's start, and returns their length.
    ///
    /// If they fit in one page, a kill leaves all of them or none.
    pub fn write_parts(&self, parts: &[&[u8]]) -> Result<u64> {
        let len = parts.iter().map(|part| part.len() as u64).sum();
        self.seam.run(Op::Write(&self.path, 0..len), || {
            if len <= 4096 {
                return self.file.write_all_at(&parts.concat(), 0).map(|()| len);
            }
            let write =
                |at: u64, part: &&[u8]| self.file.write_all_at(part, at).map(|()| at + part.len() as u64);
            parts.iter().try_fold(0, write)
        })
    }

    pub fn write_zeros(&self, range: Range<u64>) -> Result<()> {
        // The pieces meet between pages, since writing a part of a page means reading the rest.
        pieces(range, ZEROS.len() as u64)
            .try_for_each(|piece| self.write_at(piece.start, &ZEROS[..(piece.end - piece.start) as usize]))
    }

    /// Zeroes a range, and returns how far into it there was anything else.
    ///
    /// Only parts that hold data are written, so this needs no free space. Parts that read as zeros are
    /// written too unless the page cache is `trusted`: an earlier erase may have failed to sync.
    pub fn erase(&self, range: Range<u64>, trusted: bool) -> Result<u64> {
        let mut reach = 0;
        for piece in self.data_within(range.clone())? {
            let (bytes, has_unreadable) = self.salvage(piece.clone())?;
            let last =
                (*bytes != ZEROS[..bytes.len()]).then(|| bytes.iter().rposition(|&byte| byte != 0)).flatten();
            reach = last.map_or(reach, |last| piece.start + last as u64 + 1 - range.start);
            if last.is_some() || has_unreadable || !trusted {
                self.write_zeros(piece)?;
            }
        }
        Ok(reach)
    }

    /// Gives back the blocks after the first `used` of `len` bytes, which must hold only zeros. The length stays.
    pub fn release_blocks(&self, used: u64, len: u64) {
        if let Err(cause) = self.punch(kept_end(used).min(len)..len) {
            tracing::debug!("{} keeps its unused blocks: {cause}", self.path.display());
        }
    }

    /// Makes a hole of all but the first pages of a range, if the filesystem can. Returns where that starts.
    pub fn punch_after(&self, range: Range<u64>) -> Result<u64> {
        let hole = kept_end(range.start).min(range.end)..range.end;
        match self.seam.run(Op::Write(&self.path, hole.clone()), || self.punch(hole.clone())) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSPC)) => {
                Ok(range.end)
            }
            punched => punched.map(|()| hole.start),
        }
    }

    /// Zeroes a range, which keeps its blocks. Most filesystems can do that without writing them.
    pub fn zero_range(&self, range: Range<u64>) -> Result<()> {
        let zero = || {
            retry_on_intr(|| {
                fallocate(&self.file, FallocateFlags::ZERO_RANGE, range.start, range.end - range.start)
            })
        };
        match self.seam.run(Op::Write(&self.path, range.clone()), || Ok(zero()?)) {
            Err(error) if matches!(error.raw_os_error(), Some(libc::EOPNOTSUPP | libc::ENOSPC)) => {
                self.write_zeros(range)
            }
            zeroed => zeroed,
        }
    }

    fn punch(&self, range: Range<u64>) -> io::Result<()> {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        if !range.is_empty() {
            retry_on_intr(|| fallocate(&self.file, flags, range.start, range.end - range.start))?;
        }
        Ok(())
    }

    /// The CRC-32 of a range.
    pub fn crc(&self, range: Range<u64>) -> Result<u32> {
        const STEP: u64 = 256 << 10;
        let mut hasher = crc32fast::Hasher::new();
        let mut bytes = Vec::new();
        for at in range.clone().step_by(STEP as usize) {
            self.read_into(at..range.end.min(at + STEP), &mut bytes)?;
            hasher.update(&bytes);
        }
        Ok(hasher.finalize())
    }

    /// The parts of `range` that may hold anything but zeros, in pieces of at most 1 MiB.
    pub fn data_within(&self, range: Range<u64>) -> Result<Vec<Range<u64>>> {
        let mut found = Vec::new();
        let mut at = range.start;
        let fail = |cause: io::Error| Error::io("seek in", &self.path, &cause);
        while let Some(data) = self.next_data(at).map_err(fail)?.filter(|data| data.start < range.end) {
            at = data.end.min(range.end);
            found.extend(pieces(data.start..at, 1 << 20));
        }
        Ok(found)
    }

    /// Has reads fetch only what they ask for. Only advice, so it cannot fail.
    pub fn no_readahead(&self) {
        let _ = fadvise(&self.file, 0, None, Advice::Random);
    }

    /// Drops clean cached pages from `offset` on. Only advice, so it cannot fail.
    pub fn drop_cache_from(&self, offset: u64) {
        let _ = fadvise(&self.file, offset, None, Advice::DontNeed);
    }

    /// As [`drop_cache_from`](Self::drop_cache_from), for a range. A folio that reaches beyond it stays.
    pub fn drop_cache(&self, range: Range<u64>) {
        if let Some(len) = NonZeroU64::new(range.end - range.start) {
            let _ = fadvise(&self.file, range.start, Some(len), Advice::DontNeed);
        }
    }

    /// The first run of data at or after `from`. A filesystem that tracks no holes reports all as data.
    fn next_data(&self, from: u64) -> io::Result<Option<Range<u64>>> {
        // This moves the file's position, which none of our reads and writes use.
        match seek(&self.file, SeekFrom::Data(from)) {
            Ok(start) => Ok(Some(start..seek(&self.file, SeekFrom::Hole(start))?)),
            Err(Errno::NXIO) => Ok(None),
            Err(cause) => Err(cause.into()),
        }
    }

    fn metadata(&self) -> Result<fs::Metadata> {
        self.file.metadata().map_err(|cause| Error::io("examine", &self.path, &cause))
    }
}

/// The end of the blocks that a segment keeps if it has `used` bytes. That is one page more, since a reader looks past the
/// last record, and on tmpfs reading a hole takes space.
fn kept_end(used: u64) -> u64 {
    let page = page_size() as u64;
    used.next_multiple_of(page) + page
}

/// Cuts a range at the multiples of `step`.
pub(super) fn pieces(range: Range<u64>, step: u64) -> impl Iterator<Item = Range<u64>> {
    let starts = (range.start - range.start % step..range.end).step_by(step as usize);
    starts
        .map(move |start| start.max(range.start)..range.end.min(start + step))
        .filter(|piece| !piece.is_empty())
}
