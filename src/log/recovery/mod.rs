//! Finding the log's end when a store is opened, and making the log safe to append to.

mod beyond;
mod cut;
mod holes;
mod quarantine;
mod scan;
mod tail;
mod walk;

use cut::Cut;
pub use holes::{Holes, fill_hole, find_holes};
pub use quarantine::Quarantine;
pub use scan::RecoveryScan;
pub use tail::{PendingCut, Recovery, erase_stale, recover, release_spares, release_unused_blocks, spares};
pub use walk::{check_supported, walk};
