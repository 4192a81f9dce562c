//! Counting the log's syncs.

use std::sync::atomic::{AtomicU64, Ordering};

use super::commit_delay::Synced;

/// The last bucket ends at 2²⁴: 17 seconds, or 17 million appends.
const BUCKETS: usize = 25;

/// Written by whoever finishes a sync. These are only statistics, so every access is `Relaxed`.
#[derive(Debug, Default)]
pub struct SyncMetrics {
    by_producers: AtomicU64,
    bytes: AtomicU64,
    micros: AtomicHistogram,
    appends: AtomicHistogram,
}

/// A snapshot of [`SyncMetrics`].
#[derive(Debug, Default)]
pub struct SyncCounts {
    /// How many syncs a producer made on its own thread.
    pub by_producers: u64,
    pub bytes: u64,
    /// How long each sync took.
    pub micros: Histogram,
    /// How many appends each sync covered.
    pub appends: Histogram,
}

impl SyncMetrics {
    pub fn record(&self, synced: Synced, by_producer: bool) {
        self.by_producers.fetch_add(by_producer.into(), Ordering::Relaxed);
        self.bytes.fetch_add(synced.bytes, Ordering::Relaxed);
        self.micros.record(synced.took.as_micros() as u64);
        let covered_before = self.appends.sum.load(Ordering::Relaxed);
        self.appends.record(synced.appends.saturating_sub(covered_before));
    }

    pub fn snapshot(&self) -> SyncCounts {
        SyncCounts {
            by_producers: self.by_producers.load(Ordering::Relaxed),
            bytes: self.bytes.load(Ordering::Relaxed),
            micros: self.micros.snapshot(),
            appends: self.appends.snapshot(),
        }
    }
}

#[derive(Debug, Default)]
struct AtomicHistogram {
    counts: [AtomicU64; BUCKETS + 1],
    sum: AtomicU64,
}

impl AtomicHistogram {
    fn record(&self, value: u64) {
        let bucket = u64::BITS - value.saturating_sub(1).leading_zeros();
        self.counts[BUCKETS.min(bucket as usize)].fetch_add(1, Ordering::Relaxed);
        self.sum.fetch_add(value, Ordering::Relaxed);
    }

    fn snapshot(&self) -> Histogram {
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
