//! The commit log. It is the store's only source of truth.
//!
//! `write` gives records their offsets and gets their bytes into the files. `flush` makes them durable and tells
//! those who wait. `recovery` finds the log's end when a store is opened. A [`Cursor`] reads it. `offsets` says how far
//! it has got, an `epoch` whose appends that acknowledges, and the `feed` hands new messages to dispatch.

mod boundary;
mod cursor;
mod epoch;
mod feed;
mod file_pair;
mod flush;
mod handle;
mod hint;
mod manifest;
mod mark;
mod offsets;
mod parse;
mod queue_map;
mod raw;
mod record;
mod record_copy;
mod recovery;
mod write;

pub use boundary::{
    blank_offset, check_in_use, check_start, early_blank, emptied_until, last_store_ms, no_record_at,
    used_len,
};
pub use cursor::Cursor;
pub use epoch::{Epoch, Epochs};
pub use feed::{Feed, Item};
pub use file_pair::FilePair;
#[cfg(test)]
pub use flush::{CommitDelay, Synced};
pub use flush::{Flusher, Histogram, Ticket};
pub use handle::Log;
pub use hint::{HintPublisher, read_hint};
pub use manifest::{Manifest, REPLICA, REPLICA_SIGN, STATE};
pub use mark::{mark_at, mark_in};
pub use offsets::Offsets;
pub use queue_map::QueueMap;
pub use raw::{Raw, Run, check_raw, read_raw_within};
#[cfg(feature = "replication")]
pub use raw::{blanks, check_received, read_raw};
pub use record::Record;
use record_copy::salt_before;
#[cfg(feature = "replication")]
pub use recovery::{Found, next_intact_in_segment};
pub use recovery::{
    Holes, PendingCut, Quarantine, Recovery, RecoveryScan, check_supported, cut_off, erase_stale, fill_hole,
    find_holes, recover, release_spares, release_unused_blocks, spares, walk,
};
#[cfg(feature = "replication")]
pub use write::MAX_UNACKNOWLEDGED;
pub use write::{Attempt, BackPressure, QueueEnds, Receipt, Sequencer, Stall};

/// The log's directory within the store.
pub const DIR: &str = "commitlog";
