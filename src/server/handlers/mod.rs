//! One file for each family of requests.
//!
//! A handler reads the fields of a [`Request`], calls what the handlers share, and returns the response or an [`ErrorResponse`].
//! The router chooses the handler and sends what it returns.

pub mod access;
pub mod acks;
pub mod consumers;
pub mod group_admin;
pub mod groups;
pub mod locks;
pub mod lookup;
pub mod node;
pub mod pop;
pub mod positions;
pub mod progress;
pub mod pull;
mod queues;
pub mod recall;
mod request;
mod response;
pub mod retry;
pub mod routes;
pub mod send;
pub mod topics;
pub mod transactions;

pub use request::{Request, Session};
pub use response::{ErrorResponse, Reply};
