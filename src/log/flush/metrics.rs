//! Counting the log's syncs.

use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

/// The last bucket ends at 2²⁴: 17 seconds, or 17 million appends.
const BUCKETS: usize = 25;

/// Written by whoever holds the flusher's turn. Statistics only, so all is `Relaxed`.
#[derive(Debug, Default)]
pub struct SyncMetrics {
    pub direct: AtomicU64,
    pub bytes: AtomicU64,
    pub micros: AtomicHistogram,
    pub appends: AtomicHistogram,
}

impl SyncMetrics {
    /// `appends` is the count of all appends when the sync began.
    pub fn note_sync(&self, bytes: u64, appends: u64, took: Duration) {
        self.bytes.fetch_add(bytes, Ordering::Relaxed);
        self.micros.note(took.as_micros() as u64);
        self.appends.note(appends.saturating_sub(self.appends.sum.load(Ordering::Relaxed)));
    }

    pub fn note_direct(&self) {
        self.direct.fetch_add(1, Ordering::Relaxed);
    }
}

#[derive(Debug, Default)]
pub struct AtomicHistogram {
    counts: [AtomicU64; BUCKETS + 1],
    sum: AtomicU64,
}

impl AtomicHistogram {
    fn note(&self, value: u64) {
        let bucket = u64::BITS - value.saturating_sub(1).leading_zeros();
        self.counts[BUCKETS.min(bucket as usize)].fetch_add(1, Ordering::Relaxed);
        self.sum.fetch_add(value, Ordering::Relaxed);
    }

    pub fn snapshot(&self) -> Histogram {
        let counts = self.counts.each_ref().map(|count| count.load(Ordering::Relaxed));
        Histogram { counts, sum: self.sum.load(Ordering::Relaxed) }
    }
}

/// How often a value fell into each of a fixed set of ranges. Part of [`Stats`](crate::Stats).
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    counts: [u64; BUCKETS + 1],
    sum: u64,
}

impl Histogram {
    /// Each range's highest value, and how many values fell into it, in rising order. The last range ends
    /// at `u64::MAX`.
    pub fn buckets(&self) -> impl Iterator<Item = (u64, u64)> {
        (0..BUCKETS).map(|power| 1 << power).chain([u64::MAX]).zip(self.counts)
    }

    /// How many values there were.
    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }

    /// What they add up to.
    pub fn sum(&self) -> u64 {
        self.sum
    }
}
