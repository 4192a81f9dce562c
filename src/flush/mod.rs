//! When bytes become durable, and who is told.

mod service;
mod ticket;

pub use service::Flusher;
pub use ticket::Ticket;
