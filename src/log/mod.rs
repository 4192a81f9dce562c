//! The commit log: append, roll, scan and recover. It is the store's only source of truth.

mod boundary;
mod cursor;
mod file_pair;
mod flush;
mod manifest;
mod offsets;
mod queue_map;
mod record;
mod record_copy;
mod recovery;
mod write;

use std::sync::Arc;

pub use boundary::{check_start, last_store_ms, no_record_at};
pub use cursor::Cursor;
pub use file_pair::FilePair;
pub use flush::{Flusher, Histogram, SyncMetrics, Ticket};
pub use manifest::Manifest;
pub use offsets::Offsets;
pub use queue_map::QueueMap;
pub use record::Record;
pub use recovery::holes::{Holes, fill, find_holes};
pub use recovery::scan::{RecoveryScan, check_supported, mark, mark_in, walk};
pub use recovery::tail::{Recovery, recover, release_spares};
pub use write::back_pressure::{BackPressure, Stall};
pub use write::sequencer::{Attempt, Receipt, Sequencer};
pub use write::staged::Staging;

use crate::Result;
use crate::format::meta::Mark;
use crate::io::Disk;
use crate::mapped::Segments;
use crate::sync::Watermark;

pub const DIR: &str = "commitlog";

/// The log as its readers see it.
#[derive(Clone, Debug)]
pub struct Log {
    pub segments: Arc<Segments>,
    pub offsets: Arc<Offsets>,
    /// Whether readers wait for records to be durable, or only for them to be in the files.
    pub durable_reads: bool,
}

impl Log {
    /// The end of what readers may see.
    pub fn visible(&self) -> &Watermark {
        if self.durable_reads { &self.offsets.durable } else { self.offsets.in_file() }
    }

    /// Stops the store unless the segment that holds `offset` is still in its place. Otherwise appends would be
    /// acknowledged into a file that the next open does not find.
    pub fn check_in_place(&self, disk: &Disk, offset: u64) -> Result<()> {
        let Some(file) = self.segments.get(offset) else { return Ok(()) };
        match file.check_in_place(disk) {
            // It was checked when it was synced, so this is the work of retention.
            Err(_) if self.offsets.durable.get() > file.end() => Ok(()),
            checked => checked.map_err(|cause| self.offsets.fail(cause)),
        }
    }

    pub fn durable_mark(&self) -> Mark {
        mark(&self.segments, self.offsets.durable.get())
    }
}
