//! What release 4fb83ad promised to programs and scripts. Anything may be added, and nothing may go.
//!
//! `api`, `signatures` and `traits` use the library's whole public API. `flags`, `json` and `metrics` run the
//! binary and compare what it offers with the `.txt` lists beside them. If one of these tests fails, or no
//! longer compiles, a user's program breaks in the same way. Fix the product, and leave the test as it is.

mod api;
#[path = "../common/mod.rs"]
mod common;
#[cfg(feature = "cli")]
mod flags;
#[cfg(feature = "cli")]
mod json;
#[cfg(feature = "cli")]
mod list;
#[cfg(feature = "cli")]
mod metrics;
#[cfg(feature = "server")]
mod server;
mod signatures;
mod traits;
