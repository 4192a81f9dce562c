//! The library, through its public API.

mod appending;
#[path = "../common/mod.rs"]
mod common;
mod conflicts;
mod old_stores;
mod operating;
mod packing;
mod reading;
mod state;
mod subscribing;
mod topics;
