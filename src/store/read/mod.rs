//! Reading: queues, scans, lookups and consumer groups. All of it starts from a [`Source`].
//!
//! A `reader` has its `source` catch up with what is acknowledged, and fetches a run of its queue's entries. The `filter`
//! skips entries by the hash of their tag. `resolve` follows the others into the log, and searches for the right record
//! if one leads elsewhere. `ages` says where a queue starts if its topic has an age of its own. A `subscription` joins the
//! readers of a topic's queues.

mod ages;
mod filter;
mod find;
mod groups;
mod read_only_tail;
mod reader;
mod resolve;
mod scan;
mod scanner;
mod source;
mod subscription;
mod topic_reader;

pub use ages::{first_record_from, live_offsets};
pub use filter::Filter;
pub use find::{find_by_id, find_by_key, find_newest, read, undecided};
pub use groups::Groups;
pub use read_only_tail::ReadOnlyTail;
pub use reader::{Reader, Start};
pub use scan::Scan;
pub use scanner::Scanner;
pub use source::Source;
pub use subscription::{BlockingIter, Subscription};
