//! The default write path: a record is encoded straight into the mapped segment, and a ranged sync follows.

use super::SegmentWriter;

#[derive(Debug)]
pub struct MmapWriter;

impl SegmentWriter for MmapWriter {}
