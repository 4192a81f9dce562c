//! Looking after a store: checkpoints, retention, verifying, repair and backups.

mod backup;
mod repair;
mod retention;
mod service;
mod verify;

pub use backup::{UNFINISHED_BACKUP, copy_store};
pub use repair::{Repair, RepairPlan};
pub use retention::{Retention, Trimmed};
pub use service::Maintenance;
pub use verify::{Verification, verify};
