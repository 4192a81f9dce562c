//! When bytes become durable, and who is told.

mod gather;
mod meter;
mod service;
mod ticket;

pub use meter::{Histogram, Meter};
pub use service::Flusher;
pub use ticket::Ticket;
