//! What the docs promise to programs and scripts.
//!
//! `api` and `traits` use the library as the docs show it. `flags` and `json` run the binary, and compare what it
//! offers with the `.txt` lists beside them. If one of these tests fails, or no longer compiles, a user's program breaks
//! in the same way. Change such a test only where users gain, and give the upgrade step in CHANGELOG.md.

mod api;
#[path = "../common/mod.rs"]
mod common;
#[cfg(feature = "cli")]
mod flags;
#[cfg(feature = "cli")]
mod json;
#[cfg(feature = "cli")]
mod list;
#[cfg(feature = "server")]
mod server;
mod traits;
