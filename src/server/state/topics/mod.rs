//! The topics, how many queues each has, and the groups' settings.
//!
//! The store needs no list of topics, but clients do. `table` has that list in memory, and `saver` writes it to
//! `storage`. A topic that is missing there is derived from the store's queues, so no message depends on that.

mod file;
mod names;
mod saver;
pub mod storage;
mod table;
mod topic;

pub use names::{ABANDONED, DEAD_LETTER_PREFIX, RETRY_PREFIX, TEMPLATE, check_deletable, is_system};
pub use saver::TopicSaver;
pub use table::{Edit, Topics, Version};
pub use topic::{Access, Forbidden, Group, Topic};
