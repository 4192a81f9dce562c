//! Appending. The sequencer gives a record its offsets, and a write path gets its bytes into the file.
//!
//! `sequencer` makes one attempt, with the queues' offsets from `queue_ends`, and `back_pressure` waits between attempts.
//! `path` says what a write path must do: `mmap` stores into the mapping, `staged` collects records in buffers first, and
//! `direct` writes past the page cache.

mod attempt;
mod back_pressure;
mod direct;
mod mmap;
mod needs;
mod path;
mod queue_ends;
mod sequencer;
mod staged;

use std::sync::Arc;

pub use attempt::{Attempt, Receipt, Stall};
pub use back_pressure::BackPressure;
pub use path::SegmentWriter;
pub use queue_ends::QueueEnds;
#[cfg(feature = "replication")]
pub use sequencer::MAX_UNACKNOWLEDGED;
pub use sequencer::Sequencer;

use self::staged::StagedWriter;
use super::Log;
use crate::WritePath;
use crate::mapped::Layout;

/// The implementation of a write path, and its buffers if appends go to those. `max_append` is the most bytes that one can have.
fn writer_for(
    log: &Log,
    layout: Layout,
    max_append: usize,
    overlap_bytes: u64,
) -> (Arc<dyn SegmentWriter>, Option<Arc<StagedWriter>>) {
    match layout.write_path() {
        WritePath::Mmap => (Arc::new(mmap::MmapWriter { overlap_bytes }), None),
        WritePath::Staged => {
            let staged = Arc::new(StagedWriter::new(log.clone(), max_append));
            (staged.clone(), Some(staged))
        }
        WritePath::Direct => {
            (Arc::new(direct::DirectWriter::new(layout.block, log.offsets.written().get())), None)
        }
    }
}
