//! Work queues: a group's workers share the messages of a topic as jobs.
//!
//! The tables have a group's unfinished jobs as far as the log is acknowledged. The `engine` keeps a copy, the `board`, that is
//! as far as the log is written, and appends each change to it. `picking` chooses the jobs for a claim: those that are due
//! again, and then new ones from each queue's `scanner`. `chains` knows which wait behind another of their key.
//! `work_queue`, `job`, `dead_letters` and `stats` are the public side, and `copies` says where dead letters go.
//! `remote` serves the workers that hold their leases elsewhere.

mod alarm;
mod board;
mod chains;
mod copies;
mod dead_letters;
mod engine;
mod job;
mod options;
mod picking;
#[cfg(feature = "server")]
mod remote;
mod stats;
mod work_queue;

pub(super) use copies::copy_topics;
pub use dead_letters::DeadLetter;
pub(super) use engine::Engines;
pub use job::Job;
pub use options::WorkOptions;
pub use stats::WorkStats;
#[cfg(any(test, feature = "server"))]
pub(crate) use work_queue::Look;
pub use work_queue::WorkQueue;
#[cfg(feature = "server")]
pub(crate) use {copies::own_topic, remote::Handle};
