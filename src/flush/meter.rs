//! Counting the log's syncs.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// Written by whoever holds the flusher's turn. Statistics only, so all is `Relaxed`.
#[derive(Debug, Default)]
pub struct Meter {
    pub syncs: AtomicU64,
    pub direct: AtomicU64,
    pub bytes: AtomicU64,
    pub nanos: AtomicU64,
}

impl Meter {
    pub fn note_sync(&self, bytes: u64, took: Duration) {
        self.syncs.fetch_add(1, Ordering::Relaxed);
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.nanos.fetch_add(took.as_nanos() as u64, Ordering::Relaxed);
    }

    pub fn note_direct(&self) {
        self.direct.fetch_add(1, Ordering::Relaxed);
    }
}
