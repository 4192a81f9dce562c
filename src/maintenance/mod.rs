//! Looking after a store: checkpoints, retention, timed delivery, verifying, repair and backups.

mod aging;
mod backup;
mod consumed;
mod delivery;
mod repair;
mod retention;
mod service;
mod verify;

pub use backup::{UNFINISHED_BACKUP, copy_store};
pub use delivery::Delivery;
pub use repair::{Repair, RepairPlan};
pub use retention::{Retention, Trimmed};
pub use service::Maintenance;
pub use verify::{Verification, verify};
