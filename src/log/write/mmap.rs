//! The default write path: a record is encoded straight into the mapped segment, and a ranged sync follows.

use super::SegmentWriter;
use crate::mapped::PIECE;

#[derive(Debug)]
pub struct MmapWriter {
    pub overlap_bytes: u64,
}

impl SegmentWriter for MmapWriter {
    /// A sync that takes the folio at the tail makes the producer fault it in again, and the next sync write it again.
    fn overlap_unit(&self) -> u64 {
        (self.overlap_bytes / 4).next_power_of_two().min(PIECE)
    }
}
