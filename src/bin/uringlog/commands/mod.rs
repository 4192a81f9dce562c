//! The commands that work on a store. `bench` is in `load`, and `compare` in `compare`.

#[cfg(all(feature = "replication", feature = "server"))]
pub mod cluster;
pub mod doctor;
#[cfg(feature = "server")]
pub mod handover;
pub mod housekeep;
pub mod maintain;
pub mod put;
pub mod read;
#[cfg(feature = "server")]
pub mod serve;
pub mod stat;
pub mod topic;
