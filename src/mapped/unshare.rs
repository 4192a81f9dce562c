//! Keeping the blocks at the tail from being shared with a copy, as `cp --reflink` shares them on XFS.
//!
//! A store through the mapping into a shared block needs a new one, and raises SIGBUS if the disk has none. Asking for
//! blocks of our own beforehand gives an error instead. A copy raises no event, so appends look for one now and then.

use std::ops::Range;

use crate::Result;
use crate::clock::coarse_ms;
use crate::io::{File, MAX_FOLIO};

/// What has been found is trusted for this long,
const TRUSTED_MS: i64 = 10;
/// and for this many bytes beyond the append that looked.
const AHEAD: u64 = 4 << 20;

#[derive(Debug)]
pub struct Unsharer {
    file: File,
    len: u64,
    trusted_until_ms: i64,
    trusted_end: u64,
}

impl Unsharer {
    pub fn new(file: File, len: u64) -> Self {
        Self { file, len, trusted_until_ms: 0, trusted_end: 0 }
    }

    /// Makes sure that no other file has the blocks of these positions.
    pub fn unshare(&mut self, range: Range<u64>) -> Result<()> {
        let now_ms = coarse_ms();
        if now_ms < self.trusted_until_ms && range.end <= self.trusted_end {
            return Ok(());
        }
        // One store makes a whole folio writable.
        let start = range.start - range.start % MAX_FOLIO;
        let end = (range.end + AHEAD).next_multiple_of(MAX_FOLIO).min(self.len);
        self.file.unshare(start..end)?;
        self.trusted_until_ms = now_ms + TRUSTED_MS;
        self.trusted_end = end;
        Ok(())
    }
}
