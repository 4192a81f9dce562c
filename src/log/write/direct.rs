//! The direct write path: records are encoded into memory, and go from there to the device with `O_DIRECT`.
//!
//! Readers see that memory at the segment's own addresses; see `mapped/file/`. A write is durable when it
//! completes, unless `sync_after_write` has a sync follow it.
//!
//! A direct write covers whole blocks, but a span ends in the middle of one, and the log has no padding. So there
//! are two ways to end a span. With blocks of 4,096 bytes and appends that end at 4,000, 5,000 and 6,000:
//!
//! - A span that ends at 6,000 writes up to 8,192, with zeros after its last record. The next span writes that
//!   block again, so it must wait for this one.
//! - A span that ends at 4,000 writes up to 4,096, with the start of the next record as it is. The next span
//!   starts at 4,096, so the two can be under way together.
//!
//! Invariant: two writes that are under way never share a block.

use std::ops::Range;
use std::sync::Mutex;

use memmap2::MmapMut;

use super::SegmentWriter;
use crate::io::{Data, Io, Request};
use crate::mapped::MappedFile;
use crate::sync::lock;
use crate::{Error, Result};

#[derive(Debug)]
pub struct DirectWriter {
    block: u64,
    progress: Mutex<Progress>,
}

#[derive(Debug)]
struct Progress {
    /// The log offset of the first block that has not been written with its final bytes.
    next_block: u64,
    /// Whether the last write covered that block, and so must complete before the next starts.
    ends_in_partial_block: bool,
    /// The buffer for such a block, while no write has it.
    spare: Option<MmapMut>,
}

impl Progress {
    fn at(end: u64, block: u64) -> Self {
        Self { next_block: end - end % block, ends_in_partial_block: false, spare: None }
    }
}

impl DirectWriter {
    /// For a log that ends at `end`. Segments are a multiple of `block` long.
    pub fn new(block: usize, end: u64) -> Self {
        let block = block as u64;
        Self { block, progress: Mutex::new(Progress::at(end, block)) }
    }

    /// A copy of a block that is still being appended to. Some devices need a write's bytes to stay unchanged.
    fn copy_block(&self, spare: Option<MmapMut>, file: &MappedFile, bytes: &[u8]) -> Result<MmapMut> {
        let mut copy = match spare {
            Some(spare) => spare,
            None => MmapMut::map_anon(self.block as usize)
                .map_err(|cause| Error::io("write", file.path(), &cause))?,
        };
        let (used, rest) = copy.split_at_mut(bytes.len());
        used.copy_from_slice(bytes);
        rest.fill(0);
        Ok(copy)
    }
}

impl SegmentWriter for DirectWriter {
    fn overlap_unit(&self) -> u64 {
        self.block
    }

    fn may_overlap(&self) -> bool {
        !lock(&self.progress).ends_in_partial_block
    }

    fn persist(&self, _io: &Io, file: &MappedFile, span: Range<u64>, lane: usize) -> Result<Option<Request>> {
        let mut progress = lock(&self.progress);
        let from = progress.next_block.max(file.start());
        let settled = file.bytes_from(file.start());
        // If the span goes on in the next segment, this one ends with its blank, and only zeros follow that.
        let is_closed = span.end >= file.end();
        let end = span.end.min(file.start() + settled.len() as u64);
        let block_end = end.next_multiple_of(self.block);
        let is_block_final = is_closed || file.start() + settled.len() as u64 >= block_end;
        progress.ends_in_partial_block = !is_block_final;
        if is_block_final {
            progress.next_block = from.max(block_end);
            return (from < block_end).then(|| file.direct_request(from..block_end, None, lane)).transpose();
        }
        let block_start = block_end - self.block;
        let partial = &settled[(block_start - file.start()) as usize..(end - file.start()) as usize];
        let last = self.copy_block(progress.spare.take(), file, partial)?;
        progress.next_block = block_start;
        file.direct_request(from..block_start, Some(last), lane).map(Some)
    }

    fn restart_at(&self, end: u64) {
        *lock(&self.progress) = Progress::at(end, self.block);
    }

    fn take_back(&self, io: &Io, request: Request) -> Option<Request> {
        let Request::Write { file, offset, data } = request else { return None };
        let sync =
            (!file.writes_durably()).then(|| io.sync_request(&file, offset..offset + data.len() as u64));
        if let Data::Blocks { last: Some(buffer), .. } = data {
            lock(&self.progress).spare = Some(buffer);
        }
        sync
    }
}
