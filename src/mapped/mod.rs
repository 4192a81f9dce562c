//! The log's segments as mapped files, and the thread that keeps the next one ready and warm.
//!
//! `file` is one mapping, and `segments` is the run of them. The `allocator` puts the next in the `pool`, has blocks
//! `reserve`d and pages made `warm` ahead of the tail, and has them `retire`d behind it. `recycle` reuses freed files,
//! with their `folios` if it can, and `prefetch` reads ahead of readers.

mod allocator;
mod ballast;
mod file;
mod folios;
mod free_space;
mod layout;
mod mappings;
mod pool;
mod prefetch;
mod probes;
mod progress;
mod recycle;
mod reserve;
mod retire;
mod segments;
mod unshare;
mod warm;

pub use allocator::{Allocator, Obstacle};
pub use ballast::{ballast_len, release_ballast, release_ballast_for_overwrites, take_ballast};
pub use file::{LANES, MappedFile, Tail};
pub use folios::{Folios, PIECE};
pub use free_space::FreeSpace;
pub use layout::Layout;
pub use pool::SegmentPool;
pub use prefetch::Prefetcher;
pub use progress::LogProgress;
pub use recycle::{
    HEAD as ERASED_HEAD, MARKER, Recycler, THINNED_COPY, end_recycling, is_recycling_file, read_marker,
    remove_freed, write_marker,
};
pub use reserve::FIRST_STEP;
pub use segments::Segments;
