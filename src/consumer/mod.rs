//! Reading: queues, scans, lookups and consumer groups.

mod filter;
mod find;
mod groups;
mod read_only_tail;
mod reader;
mod resolve;
mod scan;

pub use filter::Filter;
pub use read_only_tail::ReadOnlyTail;
pub use reader::{Reader, Start};
pub use scan::Scan;
