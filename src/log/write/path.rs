//! What a write path must do.

use std::fmt::Debug;
use std::ops::Range;

use crate::Result;
use crate::io::{Io, Request};
use crate::mapped::MappedFile;

/// Gets the bytes of appends to where readers see them, and makes the requests that make them durable.
/// The defaults are for a path that stores straight into a mapping of the page cache.
pub trait SegmentWriter: Debug + Send + Sync {
    /// Blocks until the in-file offset has reached `target`, which has been written.
    fn drain(&self, _io: &mut Io, _target: u64) -> Result<()> {
        Ok(())
    }

    /// The size of the pieces that a sync takes whole, as a power of two. A large span ends in one that is full.
    fn overlap_unit(&self) -> u64;

    /// Whether another span may start while the last one is under way.
    fn may_overlap(&self) -> bool {
        true
    }

    /// The request that makes one segment's part of a span durable, if any is needed. Spans come in order.
    fn persist(&self, io: &Io, file: &MappedFile, span: Range<u64>, lane: usize) -> Result<Option<Request>> {
        file.sync_request(io, span, lane).map(Some)
    }

    /// Forgets what it knows of the log's end, which is now `end`. All is durable.
    fn restart_at(&self, _end: u64) {}

    /// Takes back a request that `persist` made, once it has succeeded. Returns the one that must follow it, if any.
    fn take_back(&self, _io: &Io, _request: Request) -> Option<Request> {
        None
    }
}
