//! Looking after a store: checkpoints, retention, verifying, repair and backups.

mod backup;
mod repair;
mod retention;
mod service;
mod verify;

pub use repair::Repair;
pub use retention::Trimmed;
pub use service::Maintenance;
pub use verify::Verification;
