//! Giving records their offsets, and getting their bytes into the files.

pub mod back_pressure;
pub mod sequencer;
pub mod staged;
