//! RocketMQ's remoting protocol: its frames, its codes, and clients. It knows nothing of stores.
//!
//! This module is not part of the API, and may change in any release. It is public only so that the `uringlog`
//! binary and the tests can share it with the server.

pub mod client;
pub mod codes;
pub mod frame;
pub mod lenient;
