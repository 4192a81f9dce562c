//! The commands, through the binary.
#![cfg(feature = "cli")]

mod basics;
mod bench;
#[path = "../common/mod.rs"]
mod common;
mod compare;
mod config;
mod copying;
mod groups;
mod limits;
mod load;
mod reading;
mod replay;
mod topics;
mod transactions;
