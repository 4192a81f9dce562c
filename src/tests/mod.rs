//! Tests of whole stores that need the fault seam. Those that need only the public API are in `tests/`.

mod acknowledged;
mod bounds;
#[cfg(feature = "replication")]
mod cluster;
mod costs;
mod crashes;
mod damage;
mod direct;
mod file_pairs;
mod flipped_bits;
mod flushing;
#[cfg(feature = "server")]
mod handover;
#[cfg(feature = "server")]
mod handover_popped;
#[cfg(feature = "replication")]
mod hung_disks;
mod jobs;
mod jobs_in_topics;
mod jobs_model;
mod lookups;
mod model;
#[cfg(feature = "replication")]
mod raft_log;
mod recycling;
mod replica;
mod replica_crashes;
#[cfg(feature = "replication")]
mod replica_sharing;
mod simulator;
mod slips;
mod state_files;
mod state_model;
mod support;
mod tables;
mod thinning_model;
mod time;
mod torn_tail;
mod trouble;
mod warming;
