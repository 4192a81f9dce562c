//! The log's segments as mapped files, and the thread that keeps the next one ready and warm.

mod allocator;
mod count;
mod file;
mod free_space;
mod pool;
mod progress;
mod retire;
mod segments;
mod warm;

pub use allocator::Allocator;
pub use file::{MappedFile, Tail};
pub use free_space::FreeSpace;
pub use pool::SegmentPool;
pub use progress::LogProgress;
pub use segments::Segments;
