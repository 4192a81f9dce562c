//! Counting the log's syncs.

use super::commit_delay::Synced;

/// The last bucket ends at 2²⁴: 17 seconds, or 17 million appends.
const BUCKETS: usize = 25;

#[derive(Clone, Debug, Default)]
pub struct SyncCounts {
    /// How many syncs a producer made on its own thread.
    pub by_producers: u64,
    pub bytes: u64,
    /// How long each sync took.
    pub micros: Histogram,
    /// How many appends each sync covered.
    pub appends: Histogram,
}

impl SyncCounts {
    pub fn record(&mut self, synced: Synced, by_producer: bool) {
        self.by_producers += u64::from(by_producer);
        self.bytes += synced.bytes;
        self.micros.record(synced.took.as_micros() as u64);
        self.appends.record(synced.appends.saturating_sub(self.appends.sum));
    }
}

/// How often a value fell into each of a fixed set of ranges. Part of [`Stats`](crate::Stats).
#[derive(Clone, Debug, Default)]
pub struct Histogram {
    counts: [u64; BUCKETS + 1],
    sum: u64,
}

impl Histogram {
    fn record(&mut self, value: u64) {
        let bucket = u64::BITS - value.saturating_sub(1).leading_zeros();
        self.counts[BUCKETS.min(bucket as usize)] += 1;
        self.sum += value;
    }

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
