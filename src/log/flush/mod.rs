//! When bytes become durable, and who is told.
//!
//! The `flusher` decides when a sync is due. `turns` says whether it or a blocked producer makes that, after any
//! `commit_delay`, which `spacing` steers. The `pipeline` submits the requests, and a `ticket` waits for the outcome.

mod commit_delay;
mod flusher;
mod metrics;
mod pipeline;
mod spacing;
mod ticket;
mod turns;

#[cfg(test)]
pub use commit_delay::{CommitDelay, Synced};
pub use flusher::Flusher;
pub use metrics::Histogram;
pub use ticket::Ticket;
