//! The work that a store does by itself: checkpoints, retention and timed delivery.
//!
//! `service` is the maintenance thread. In `trimming`, it has `retention` judge the log, and deletes the segments before the
//! first record that must stay. What has expired beyond that goes on the `backlog`, for `store/thinning/`.

mod aging;
mod backlog;
mod carry;
mod consumed;
mod delivery;
mod retention;
mod service;
mod sizes;
mod trimming;
mod verdict;

pub use backlog::{Backlog, Hold};
pub use carry::restate_rows;
pub use delivery::Delivery;
pub use retention::{Retention, Trimmed};
pub use service::{Maintenance, SharedMaintenance};
