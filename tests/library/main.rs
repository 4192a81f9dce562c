//! The library, through its public API.

mod appending;
#[path = "../common/mod.rs"]
mod common;
mod conflicts;
mod old_stores;
mod operating;
mod reading;
mod state;
mod subscribing;
