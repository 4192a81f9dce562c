//! The log as its readers see it.

use std::sync::Arc;

use super::{Feed, Offsets, mark_at};
use crate::format::meta::Mark;
use crate::io::Disk;
use crate::mapped::Segments;
use crate::sync::{Stoppable, Watermark, any_of};
use crate::{Error, ErrorKind, Result};

/// The log's segments and offsets. Clones share them.
#[derive(Clone, Debug)]
pub struct Log {
    pub segments: Arc<Segments>,
    pub offsets: Arc<Offsets>,
    /// Whether tickets and readers wait for the acknowledged offset. Otherwise a ticket is ready at once, and
    /// readers see a record as soon as it is in the file.
    pub waits_for_sync: bool,
    pub feed: Arc<Feed>,
}

impl Log {
    pub fn new(segments: &Arc<Segments>, offsets: Offsets, waits_for_sync: bool) -> Self {
        Self {
            segments: Arc::clone(segments),
            offsets: Arc::new(offsets),
            waits_for_sync,
            feed: Arc::default(),
        }
    }

    /// The end of what readers may see.
    pub fn visible(&self) -> &Watermark {
        if self.waits_for_sync { self.offsets.acknowledged() } else { self.offsets.in_file() }
    }

    /// Blocks until readers may see the log up to `end`, which has been written.
    pub fn await_visible(&self, end: u64) -> Result<()> {
        if self.waits_for_sync {
            return self.offsets.flush_to(end);
        }
        self.offsets.in_file().wait(end, None);
        Ok(())
    }

    /// Blocks until the writer may borrow the record at `offset`. The log's owner may yet discard what is not acknowledged.
    pub fn await_readable(&self, offset: u64) -> Result<()> {
        if self.offsets.has_owner() {
            return self.offsets.flush_to(offset + 1);
        }
        self.offsets.in_file().wait(offset + 1, None);
        self.offsets.check()
    }

    /// As [`await_readable`](Self::await_readable), for a task.
    pub async fn await_readable_async(&self, offset: u64) -> Result<()> {
        if self.offsets.has_owner() {
            return self.offsets.flush_to_async(offset + 1).await;
        }
        any_of([(self.offsets.in_file(), offset + 1)]).await;
        self.offsets.check()
    }

    /// Checks an invariant whose breach would lose data. If it does not hold, the store stops.
    #[inline]
    pub fn ensure(&self, holds: bool, invariant: &str) -> Result<()> {
        if holds { Ok(()) } else { Err(self.fail_for(invariant)) }
    }

    #[cold]
    fn fail_for(&self, invariant: &str) -> Error {
        let text = format!("uringlog has broken its own rule that {invariant}; please report this");
        self.offsets.fail(Error::new(ErrorKind::Io, text))
    }

    /// The mark for the acknowledged offset.
    pub fn acknowledged_mark(&self) -> Mark {
        mark_at(&self.segments, self.offsets.acknowledged().get())
    }

    /// Stops the store unless the segment that holds `offset` is still in its place. Otherwise appends would be
    /// acknowledged into a file that the next open does not find.
    pub fn check_in_place(&self, disk: &Disk, offset: u64) -> Result<()> {
        let Some(file) = self.segments.get(offset) else { return Ok(()) };
        match file.check_in_place(disk) {
            // It was checked when it was synced, so this is the work of retention.
            Err(_) if self.offsets.durable().get() > file.end() => Ok(()),
            checked => checked.map_err(|cause| self.offsets.fail(cause)),
        }
    }
}
