//! Reserving a segment's blocks in growing steps ahead of the tail, so that a small store takes little of the disk.
//!
//! A segment has its full length from the start, as RocketMQ needs. Invariant: the tail claims only bytes whose
//! blocks are reserved, so a full disk stalls an append and raises no SIGBUS.

use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::{FreeSpace, MappedFile};
use crate::io::{Disk, File, Io, page_size};
use crate::{ErrorKind, Result};

/// How much is reserved ahead of the tail at first. It doubles with each step that appends bring about.
pub const FIRST_STEP: u64 = 32 << 20;
const MAX_STEP: u64 = 1 << 30;
/// On a disk that is nearly full, the steps within a large segment shrink down to this.
const MIN_STEP: u64 = 256 << 10;

#[derive(Debug)]
pub struct Reserver {
    free_space: FreeSpace,
    ahead: u64,
    /// The segments that are not reserved to their ends, in the order of the log.
    partial: Vec<(Arc<MappedFile>, File)>,
    /// The recycled ones that are about to be closed early.
    wiped: Vec<(Arc<MappedFile>, File)>,
}

impl Reserver {
    pub fn new(free_space: FreeSpace) -> Self {
        Self { free_space, ahead: FIRST_STEP, partial: Vec::new(), wiped: Vec::new() }
    }

    /// The next step is due when the tail comes this near to the end of what is reserved.
    pub fn lead(&self) -> u64 {
        self.ahead / 2
    }

    /// Notes that appends have used up a step.
    pub fn grow(&mut self) {
        self.ahead = (self.ahead * 2).min(MAX_STEP);
    }

    /// Fails with `NoSpace` if a new segment of `len` bytes takes one step, and that does not fit the filesystem.
    pub fn check_room(&self, disk: &Disk, dir: &Path, len: u64) -> Result<()> {
        if len <= FIRST_STEP { self.free_space.check(disk, dir, len) } else { Ok(()) }
    }

    /// Reserves a segment's first step, from `position` on and at least up to `needed`. Returns its end.
    pub fn begin(&mut self, io: &mut Io, file: &File, len: u64, position: u64, needed: u64) -> Result<u64> {
        match self.reserve(io, file, len, position, needed) {
            // A store that has filled its disk must still roll, or retention could never delete its last segment.
            Err(error) if error.kind() == ErrorKind::NoSpace && len > FIRST_STEP && needed == 0 => {
                let end = step_end(position, MIN_STEP, len);
                io.allocate(file, position..end).map(|()| end)
            }
            result => result,
        }
    }

    /// Reserves from `position` on in a file of `len` bytes, up to a step beyond `needed`. Returns the end.
    fn reserve(&mut self, io: &mut Io, file: &File, len: u64, position: u64, needed: u64) -> Result<u64> {
        let allocated = file.allocated()?;
        let dir = file.path().parent().unwrap_or(file.path());
        let min_step = if len > FIRST_STEP { MIN_STEP } else { FIRST_STEP };
        loop {
            let end = step_end(position.max(needed), self.ahead, len);
            let has_room = self.free_space.check(io.disk(), dir, end.saturating_sub(allocated));
            match has_room.and_then(|()| io.allocate(file, position..end)) {
                Err(error) if error.kind() == ErrorKind::NoSpace && self.ahead > min_step => {
                    self.ahead = (self.ahead / 2).min(FIRST_STEP);
                }
                result => return result.map(|()| end),
            }
        }
    }

    /// Takes over a segment, whose first step has been reserved.
    pub fn add(&mut self, segment: &Arc<MappedFile>, file: File) {
        if segment.reserved_end() < segment.end() {
            self.partial.push((Arc::clone(segment), file));
        }
    }

    pub fn release_later(&mut self, segment: Arc<MappedFile>, file: File) {
        self.wiped.push((segment, file));
    }

    /// Forgets the segments that reach beyond the log's new end.
    pub fn restart_at(&mut self, end: u64) {
        self.partial.retain(|(segment, _)| segment.end() <= end);
        self.wiped.retain(|(segment, _)| segment.end() <= end);
    }

    /// The end of what is reserved without a gap from `written` on, if that lies within a segment.
    pub fn reserved_end(&self, written: u64) -> Option<u64> {
        self.partial
            .iter()
            .find(|(segment, _)| written < segment.end())
            .map(|(segment, _)| segment.reserved_end())
    }

    /// The written offset at which the next step is due.
    pub fn due_at(&self, written: u64) -> u64 {
        self.reserved_end(written).map_or(u64::MAX, |end| end.saturating_sub(self.lead()))
    }

    /// Reserves the next step if one is due, or if an append waits for it. Says whether it did.
    pub fn step(&mut self, io: &mut Io, written: u64) -> Result<bool> {
        let wanted = |segment: &MappedFile| segment.wanted.load(Ordering::Acquire);
        let is_wanted = |segment: &MappedFile| !segment.is_reserved(wanted(segment));
        let is_near = |segment: &MappedFile| segment.reserved_end() <= written + self.lead();
        let is_due =
            |segment: &MappedFile| written < segment.end() && (is_wanted(segment) || is_near(segment));
        let Some((segment, file)) = self.partial.iter().find(|(segment, _)| is_due(segment)).cloned() else {
            return Ok(false);
        };
        let start = segment.start();
        let needed = if is_wanted(&segment) { wanted(&segment).saturating_sub(start) } else { 0 };
        let end = self.reserve(io, &file, segment.len() as u64, segment.reserved_end() - start, needed)?;
        self.grow();
        segment.set_reserved(end as usize);
        self.partial.retain(|(segment, _)| segment.reserved_end() < segment.end());
        Ok(true)
    }

    /// Gives back the unused blocks of the segments that were closed early, once they are durable.
    pub fn release(&mut self, durable: u64) {
        let is_durable = |(segment, _): &mut (Arc<MappedFile>, File)| segment.end() <= durable;
        for (segment, file) in
            self.partial.extract_if(.., is_durable).chain(self.wiped.extract_if(.., is_durable))
        {
            let used = segment.bytes_from(segment.start()).len() as u64;
            file.release_blocks(used, segment.len() as u64);
        }
    }
}

fn step_end(position: u64, step: u64, len: u64) -> u64 {
    (position + step).next_multiple_of(page_size() as u64).min(len)
}
