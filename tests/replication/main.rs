//! Clusters of nodes in one process, through the public API. scripts/cluster-faults breaks their disks and their network.
#![cfg(feature = "replication")]

mod cluster;
#[path = "../common/mod.rs"]
mod common;
mod damage;
mod embedding;
mod failing;
mod link;
mod members;
mod topics;
