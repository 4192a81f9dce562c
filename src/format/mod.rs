//! Byte layouts as pure functions: no files, no threads. Every integer of fixed width is big-endian.
//!
//! Parsers take any bytes: they never panic, and never allocate by a length that they read, beyond a given limit.

pub mod broker_topics;
pub mod catalog;
mod crc_join;
pub mod encode;
pub mod entry;
pub mod filler;
pub mod id;
pub mod index;
pub mod jobs;
pub mod meta;
pub mod names;
pub mod origin;
pub mod packing;
pub mod prometheus;
pub mod properties;
pub mod record;
pub mod record_crc;
pub mod snapshot;
pub mod state;
pub mod sync_stamp;
pub mod thinning;
pub mod validate;
mod varint;

#[cfg(test)]
pub mod tests;
