//! `serve`, at the level of frames. scripts/interop has RocketMQ's own clients judge it.
#![cfg(feature = "server")]

mod bad_peers;
mod bystanders;
#[path = "../common/mod.rs"]
mod common;
#[allow(dead_code, reason = "the server uses more of it")]
#[path = "../../src/remoting/frame/mod.rs"]
mod frame;
mod harness;
mod operating;
mod positions;
mod requests;
mod slow_disk;
mod tls;

/// The ring where it works, and epoll.
const TRANSPORTS: [&str; 2] = ["--io auto", "--io syscall"];
