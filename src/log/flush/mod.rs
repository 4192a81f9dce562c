//! When bytes become durable, and who is told.

mod commit_delay;
mod flusher;
mod metrics;
mod pipeline;
mod ticket;
mod turns;

pub use flusher::Flusher;
pub use metrics::Histogram;
pub use ticket::Ticket;
