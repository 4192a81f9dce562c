//! The transport: sockets, TLS, connections and the bounds on their memory.
//!
//! It cuts a connection's bytes into frames, and hands each to a [`Service`]. It does not know what a request means.
//! One thread runs every connection, so nothing here needs to be `Sync`.
//!
//! `listener` accepts a connection. Its task, in `connection`, reads from the `socket`, through `tls` if need be. One with
//! much input first takes its turn at the `pacer`, so that it cannot hold up the others. The `peer` counts the
//! connection's memory, and its share in the budgets of `memory`, which bound all connections together. Once both have
//! room, a request gets a permit, which counts its bytes until it is answered. The response waits in the peer's outbox.
//! `pace` tells whether the client has stalled. If so, and others wait for its memory, `transport` closes it.

mod connection;
pub mod http;
pub mod listener;
mod memory;
mod pace;
mod pacer;
mod panics;
mod peer;
#[cfg(feature = "replication")]
pub mod relay;
mod runtime;
mod service;
mod socket;
mod tls;
mod transport;
#[cfg(feature = "replication")]
pub mod upstream;
mod warnings;

pub use memory::Memory;
pub use pacer::Pacer;
pub use panics::catch_panic;
pub use peer::{ConnectionId, Peer, Permit};
pub use runtime::Runtime;
pub use service::Service;
pub use tls::TlsAcceptor;
pub use transport::{Peers, Transport};
pub use warnings::Warnings;
