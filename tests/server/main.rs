//! `serve` and the library's `Server`, at the level of frames. scripts/interop has RocketMQ's own clients judge it.
#![cfg(all(feature = "cli", feature = "server"))]

mod access;
mod admin;
mod applications;
mod bad_peers;
mod bystanders;
#[path = "../common/mod.rs"]
mod common;
mod embedded;
mod forwarding;
mod harness;
mod memory;
mod operating;
mod popping;
mod positions;
#[cfg(feature = "replication")]
mod replicated;
mod requests;
mod service;
mod slow_disk;
mod stranding;
mod tls;
mod tools;
mod topics;

use uringlog::remoting::frame;

/// The ring where it works, and epoll.
const TRANSPORTS: [&str; 2] = ["--io auto", "--io syscall"];
