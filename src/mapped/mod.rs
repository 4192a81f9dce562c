//! Mapped files with shared ownership, a run of them addressed by offset, and the allocator that keeps
//! the next one ready and warm.

mod allocator;
mod file;
mod segments;
mod warm;

pub use allocator::{Allocator, SegmentPool};
pub use file::{MappedFile, Tail};
pub use segments::Segments;
