//! The topics, how many queues each has, and the groups' settings.
//!
//! The store needs no list of topics, but clients do. A topic that is missing from it is derived from the store's queues,
//! so no message depends on that list.

pub mod attributes;
mod file;
mod names;
pub mod storage;
mod topic;

pub use names::{ABANDONED, DEAD_LETTER_PREFIX, RETRY_PREFIX, TEMPLATE, TRACES, is_system};
pub use topic::{Access, Forbidden, Group, MAX_QUEUES, Settings, Topic};
