//! The commit log as Raft's log, so that a node writes its data once.
//!
//! The leader's appends go straight into its log. To make an entry of them, it appends a **seal**: a state record with
//! the entry's term and index. An entry is all the bytes from the end of one seal to the end of the next. A follower
//! appends those bytes as they are. Applying an entry acknowledges the log up to its end.

pub mod doubt;
mod log;
mod machine;
mod saved;
mod seal;
mod store;

pub use log::RaftLog;
pub use machine::{Machine, Received};
pub use seal::Seal;
pub use store::LogStore;

#[cfg(any(test, fuzzing))]
pub fn exercise(bytes: &[u8]) {
    use saved::Saved;
    let survives =
        |saved: Saved| saved.encode().is_ok_and(|bytes| Saved::decode(&bytes, false) == Some(saved));
    assert!(Saved::decode(bytes, false).is_none_or(survives));
    assert!(Seal::decode(bytes, u64::MAX, 0).is_none_or(|seal| seal.encode() == bytes));
}
