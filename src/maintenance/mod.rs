//! Looking after a store: checkpoints, retention, timed delivery, verifying, repair and backups.

mod aging;
mod backup;
mod consumed;
mod delivery;
mod install;
mod repair;
mod retention;
mod seed;
mod service;
mod verify;

pub use backup::{UNFINISHED_BACKUP, copy_store};
pub use delivery::Delivery;
#[cfg(feature = "replication")]
pub use install::{Plan, incoming_name};
pub use install::{check_not_installing, discard_incoming, finish_install};
pub use repair::{Repair, RepairPlan};
pub use retention::{Retention, Trimmed};
#[cfg(feature = "replication")]
pub use seed::{Pinned, Seed, pin_log};
pub use service::Maintenance;
pub use verify::{Verification, verify};
