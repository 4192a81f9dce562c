//! Which of a segment's pages are in memory: reading them ahead, locking them, and giving them back. No byte changes by that.

use std::io;
use std::ops::Range;
use std::sync::Arc;

use memmap2::{Advice, MmapOptions, UncheckedAdvice};

use super::{Backing, MappedFile};
use crate::Result;
use crate::io::{Access, Disk, File, MAX_FOLIO, Op, Populate, Request, page_size};
use crate::mapped::folios::Folios;

impl MappedFile {
    /// Gives back the memory or the cached pages of a range of log offsets, which must be durable and start on a
    /// page boundary. Reading them again then takes the disk.
    pub fn release(&self, disk: &Disk, offsets: Range<u64>) -> Result<()> {
        let range = self.positions(offsets);
        if range.is_empty() {
            return Ok(());
        }
        if self.backing == Backing::Memory {
            return self.replace_by_file(&self.file(0)?, range);
        }
        self.folios.iter().for_each(Folios::spoil);
        self.unmap_pages(range.clone());
        disk.open(&self.path, Access::Read)?.drop_cache(range.start as u64..range.end as u64);
        Ok(())
    }

    /// Takes the whole pages of a range out of the page table. They stay in the page cache.
    pub(super) fn unmap_pages(&self, range: Range<usize>) {
        let len = range.len() - range.len() % page_size();
        if self.backing != Backing::Memory && len > 0 {
            // SAFETY: in a shared mapping of a file this changes no byte: the next access maps the same page.
            let _ = unsafe { self.map.unchecked_advise_range(UncheckedAdvice::DontNeed, range.start, len) };
        }
    }

    /// Maps the file over a range of our memory, whose bytes it must hold already.
    pub(super) fn replace_by_file(&self, file: &File, range: Range<usize>) -> Result<()> {
        debug_assert!(range.start.is_multiple_of(page_size()));
        debug_assert!(range.end.is_multiple_of(page_size()) || range.end == self.len());
        file.seam().run(Op::Map(&self.path), || {
            // A failed `mmap` over our memory could leave a hole. So the file is mapped elsewhere, and then moved.
            let len = range.len();
            let new = MmapOptions::new().offset(range.start as u64).len(len).map_raw_read_only(file.raw())?;
            let target = self.map.as_mut_ptr().wrapping_add(range.start);
            let flags = libc::MREMAP_MAYMOVE | libc::MREMAP_FIXED;
            // SAFETY: the target lies within our own mapping, and the tail has passed it. The file has the same
            // bytes there, and the kernel swaps the two in one step, so whoever borrows them sees no change.
            // If it fails halfway, the process ends below.
            if unsafe { libc::mremap(new.as_mut_ptr().cast(), len, len, flags, target) } != libc::MAP_FAILED {
                // Nothing is left at its old address to unmap.
                std::mem::forget(new);
                return Ok(());
            }
            let cause = io::Error::last_os_error();
            if self.map.advise_range(Advice::Normal, range.start, len).is_err() {
                // The kernel ran out of memory after it had removed ours. Borrowed bytes now point at nothing.
                tracing::error!("cannot map {}: {cause}", self.path.display());
                std::process::abort();
            }
            Err(cause)
        })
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

    /// Whether the page with this log offset is in memory. If the kernel does not tell, it is taken to be.
    pub fn is_cached(&self, offset: u64) -> bool {
        let position = self.positions(0..offset).end.min(self.len() - 1);
        let page = self.map.as_mut_ptr().wrapping_add(position - position % self.page_size as usize);
        let mut state = 1;
        // SAFETY: the call only looks at that page of our mapping, and writes one byte for it.
        unsafe { libc::mincore(page.cast(), 1, &raw mut state) };
        state & 1 == 1
    }

    /// The request that reads a range of settled log offsets in huge pages, and maps them.
    pub(in crate::mapped) fn huge_read_request(&self, file: File, offsets: Range<u64>) -> Request {
        let range = self.positions(offsets);
        self.folios.iter().for_each(Folios::spoil);
        let _ = self.map.advise_range(Advice::HugePage, range.start, range.len());
        Request::Populate { file, map: Arc::clone(&self.map), range, how: Populate::Read }
    }

    pub(in crate::mapped) fn end_huge_reads(&self) {
        let settled = self.bytes_from(self.start).len();
        let _ = self.map.advise_range(Advice::NoHugePage, 0, settled - settled % MAX_FOLIO as usize);
    }

    /// Starts loading a record into the processor's cache.
    #[inline]
    pub fn prefetch_lines(&self, offset: u64, len: usize) {
        #[cfg(target_arch = "x86_64")]
        {
            use std::arch::x86_64::{_MM_HINT_T0, _mm_prefetch};
            let record = self.map.as_ptr().wrapping_add(offset.wrapping_sub(self.start) as usize);
            let fetch = |lines: Range<usize>| {
                // SAFETY: a prefetch cannot fault, whatever its address, and every x86-64 processor has it.
                lines.for_each(|line| unsafe {
                    _mm_prefetch::<_MM_HINT_T0>(record.wrapping_add(64 * line).cast())
                });
            };
            // A small record needs no loop.
            fetch(0..5);
            if len > 5 * 64 {
                fetch(5..len.min(2048).div_ceil(64));
            }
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
}
