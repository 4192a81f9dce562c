//! The default write path: a record is encoded straight into the mapped segment.

use super::SegmentWriter;
use crate::Result;
use crate::io::Io;
use crate::mapped::Tail;

#[derive(Debug)]
pub struct MmapWriter;

impl SegmentWriter for MmapWriter {
    fn has_room(&self, _rolls: bool) -> bool {
        true
    }

    fn append(&self, tail: &mut Tail, len: usize, encode: &mut dyn FnMut(&mut [u8])) -> Result<()> {
        tail.append(len, encode);
        Ok(())
    }

    fn close_segment(&self, tail: &mut Tail, blank: &[u8]) -> Result<()> {
        tail.append(blank.len(), |out| out.copy_from_slice(blank));
        Ok(())
    }

    /// What is written is in the file already.
    fn drain(&self, _io: &mut Io, _target: u64) -> Result<()> {
        Ok(())
    }
}
