//! The seam where tests fail, delay and observe I/O, and step the clock.

use std::ops::Range;
use std::path::Path;
use std::{fmt, io};

/// An operation about to reach the kernel.
#[derive(Clone, Debug)]
#[cfg_attr(not(test), expect(dead_code, reason = "only tests look inside"))]
pub enum Op<'a> {
    Open(&'a Path),
    /// Opens a file, and creates it if it is missing.
    Create(&'a Path),
    CreateDir(&'a Path),
    Remove(&'a Path),
    SetLen(&'a Path),
    Allocate(&'a Path),
    Map(&'a Path),
    Warm(&'a Path),
    Write(&'a Path, Range<u64>),
    /// Makes these bytes of a file durable, and its length.
    Sync(&'a Path, Range<u64>),
    /// Makes a directory's entries durable.
    SyncDir(&'a Path),
}

pub trait Faults: fmt::Debug + Send + Sync {
    /// Stands between the store and the kernel. `run` does the real operation.
    fn around(&self, op: Op<'_>, run: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()>;

    /// The wall clock, given the real one. An append reads it while it holds the append lock.
    fn now_ms(&self, real_ms: i64) -> i64 {
        real_ms
    }
}
