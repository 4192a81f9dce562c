//! Finding the log's end when a store is opened, and making the log safe to append to.

mod holes;
mod scan;
mod tail;
mod walk;

pub use holes::{Holes, fill_hole, find_holes};
pub use scan::RecoveryScan;
pub use tail::{Recovery, erase_stale, recover, release_spares, release_unused_blocks, spares};
pub use walk::{check_supported, walk};
