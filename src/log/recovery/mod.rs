//! Finding the log's end when a store is opened, and making the log safe to append to.

mod beyond;
mod cut;
mod guard;
mod holes;
mod quarantine;
mod scan;
#[cfg(feature = "replication")]
mod survey;
mod tail;
mod walk;

#[cfg(feature = "replication")]
pub use beyond::next_intact_in_segment;
use cut::Cut;
pub use cut::{PendingCut, cut_off, release_spares, spares};
pub use holes::{Holes, fill_hole, find_holes};
pub use quarantine::Quarantine;
pub use scan::RecoveryScan;
#[cfg(feature = "replication")]
pub use survey::Found;
pub use tail::{Recovery, erase_stale, recover, release_unused_blocks};
pub use walk::{check_supported, walk};
