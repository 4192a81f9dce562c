//! The client's side of a connection.
//!
//! `codec` turns requests into bytes and bytes into responses. [`Client`] drives it from a thread of its own, for
//! the load generator. [`AsyncClient`] drives it on tokio, for the server's calls to NameServers.

mod asynchronous;
mod blocking;
mod codec;
mod error;

pub use asynchronous::AsyncClient;
pub use blocking::Client;
pub use error::{ClientError, check_success};
