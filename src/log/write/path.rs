//! What a write path must do.

use std::fmt::Debug;

use crate::Result;
use crate::io::Io;
use crate::mapped::Tail;

/// Gets the bytes of appends into the segments, and raises the in-file offset.
///
/// The sequencer calls `has_room`, `append` and `close_segment` under the append lock, so they must not wait.
pub trait SegmentWriter: Debug + Send + Sync {
    /// Whether one more append can be taken now, after a blank record if the log `rolls` to a new segment.
    fn has_room(&self, rolls: bool) -> bool;

    /// Has `encode` fill the next `len` bytes of the segment, which are claimed, and moves the tail past them.
    fn append(&self, tail: &mut Tail, len: usize, encode: &mut dyn FnMut(&mut [u8])) -> Result<()>;

    /// Appends the blank record that ends a segment.
    fn close_segment(&self, tail: &mut Tail, blank: &[u8]) -> Result<()>;

    /// Blocks until the log is in the files up to `target`, which has been written.
    fn drain(&self, io: &mut Io, target: u64) -> Result<()>;
}
