//! The commit log: append, roll, scan and recover. It is the store's only source of truth.

mod append;
mod back_pressure;
mod boundary;
mod cursor;
mod ledger;
mod patch;
mod record;
mod recover;
mod staging;
mod survey;
mod unsettled;

use std::sync::Arc;

pub use append::{Appender, Attempt, Receipt};
pub use back_pressure::{BackPressure, Stall};
pub use boundary::{check_start, last_store_ms, no_record_at};
pub use cursor::Cursor;
pub use ledger::Ledger;
pub use patch::{Holes, fill, find_holes};
pub use record::Record;
pub use recover::{Recovery, recover, release_spares, spares};
pub use staging::Staging;
pub use survey::{Survey, check_supported, mark, mark_in, walk};

use crate::Result;
use crate::format::meta::Mark;
use crate::io::Disk;
use crate::mapped::Segments;
use crate::sync::{Progress, Watermark};

pub const DIR: &str = "commitlog";

/// The log as its readers see it.
#[derive(Clone, Debug)]
pub struct Log {
    pub segments: Arc<Segments>,
    pub progress: Arc<Progress>,
    /// Whether readers wait for records to be durable, or only for them to be in the files.
    pub durable_reads: bool,
}

impl Log {
    /// The end of what readers may see.
    pub fn visible(&self) -> &Watermark {
        if self.durable_reads { &self.progress.durable } else { self.progress.committed() }
    }

    /// Stops the store unless the segment that holds `offset` is still in its place. Otherwise appends would be
    /// acknowledged into a file that the next open does not find.
    pub fn check_in_place(&self, disk: &Disk, offset: u64) -> Result<()> {
        let Some(file) = self.segments.get(offset) else { return Ok(()) };
        match file.check_in_place(disk) {
            // It was checked when it was synced, so this is the work of retention.
            Err(_) if self.progress.durable.get() > file.end() => Ok(()),
            checked => checked.map_err(|cause| self.progress.fail(cause)),
        }
    }

    pub fn durable_mark(&self) -> Mark {
        survey::mark(&self.segments, self.progress.durable.get())
    }
}
