//! The work that a store does by itself: checkpoints, retention and timed delivery.

mod aging;
mod carry;
mod consumed;
mod delivery;
mod retention;
mod service;

pub use delivery::Delivery;
pub use retention::{Hold, Retention, Trimmed};
pub use service::Maintenance;
