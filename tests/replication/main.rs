//! Groups of nodes in one process, through the public API. scripts/cluster-faults breaks their disks and their network.
#![cfg(feature = "replication")]

mod failing;
mod group;
mod link;
mod members;
