//! What happened in each second of a run, in the store and on the host.

use std::time::{Duration, Instant};

use serde::Serialize;
use uringlog::{Histogram, Stats};

use super::{Latencies, system};

pub const SECOND: Duration = Duration::from_secs(1);

/// One second, or the part of one that ends a run.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Interval {
    pub seconds: f64,
    pub msgs_per_sec: f64,
    /// `None` if nothing was acknowledged.
    pub ack_p99_us: Option<f64>,
    /// `None` if no sync has ended, or the store is a server's.
    pub sync_p99_us: Option<f64>,
    pub sync_mean_us: Option<f64>,
    pub stalls: Option<u64>,
    /// How long the hypervisor has kept the cores waiting, all together.
    pub steal_ms: f64,
    /// How long the cgroup's limit on processor time has held the process back.
    pub throttled_ms: f64,
}

/// The counters at one moment.
#[derive(Debug)]
struct Sample {
    elapsed: Duration,
    stats: Option<Stats>,
    stolen: Duration,
    throttled: Duration,
}

#[derive(Debug)]
pub struct Series {
    start: Instant,
    length: Duration,
    samples: Vec<Sample>,
}

impl Series {
    pub fn begin(start: Instant, length: Duration, stats: Option<Stats>) -> Self {
        let mut series = Self { start, length, samples: Vec::new() };
        series.sample(Duration::ZERO, stats);
        series
    }

    /// When [`update`](Self::update) should next be called.
    pub fn due(&self) -> Instant {
        self.start + SECOND * self.samples.len() as u32
    }

    /// Ends the seconds that have passed, but not the run's last.
    pub fn update(&mut self, stats: Option<&Stats>) {
        while self.due() <= Instant::now() && self.due() < self.start + self.length {
            self.sample(self.due() - self.start, stats.cloned());
        }
    }

    fn sample(&mut self, elapsed: Duration, stats: Option<Stats>) {
        self.samples.push(Sample {
            elapsed,
            stats,
            stolen: system::stolen(),
            throttled: system::throttled(),
        });
    }

    /// `acks` has the acknowledgements of each `step` from the start. A step divides a second.
    pub fn end(mut self, stats: Option<Stats>, acks: &[Latencies], step: Duration) -> Vec<Interval> {
        self.sample(self.start.elapsed(), stats);
        let steps_per_second = (SECOND.as_nanos() / step.as_nanos()) as usize;
        let mut seconds = vec![Latencies::default(); self.samples.len() - 1];
        let last = seconds.len() - 1;
        for (at, latencies) in acks.iter().enumerate() {
            seconds[last.min(at / steps_per_second)].add(latencies);
        }
        self.samples.windows(2).zip(&seconds).map(|(ends, acks)| interval(&ends[0], &ends[1], acks)).collect()
    }
}

fn interval(from: &Sample, to: &Sample, acks: &Latencies) -> Interval {
    let seconds = (to.elapsed - from.elapsed).as_secs_f64();
    let stats = from.stats.as_ref().zip(to.stats.as_ref());
    let synced = stats
        .filter(|(from, to)| to.syncs > from.syncs)
        .map(|(from, to)| (&from.sync_micros, &to.sync_micros));
    let millis = |from: Duration, to: Duration| to.saturating_sub(from).as_secs_f64() * 1e3;
    Interval {
        seconds,
        msgs_per_sec: acks.count() as f64 / seconds,
        ack_p99_us: (acks.count() > 0).then(|| acks.micros_at(0.99)),
        sync_p99_us: synced.map(|(from, to)| p99(&growth(from, to))),
        sync_mean_us: synced
            .map(|(from, to)| (to.sum() - from.sum()) as f64 / (to.count() - from.count()) as f64),
        stalls: stats.map(|(from, to)| to.stalls - from.stalls),
        steal_ms: millis(from.stolen, to.stolen),
        throttled_ms: millis(from.throttled, to.throttled),
    }
}

/// The upper end of each range that has got more values, and how many.
pub fn growth(from: &Histogram, to: &Histogram) -> Vec<(u64, u64)> {
    let buckets = to.buckets().zip(from.buckets());
    buckets.map(|((up_to, now), (_, then))| (up_to, now - then)).filter(|bucket| bucket.1 > 0).collect()
}

/// Each range starts at half of its end, and its values are taken to be spread evenly.
fn p99(buckets: &[(u64, u64)]) -> f64 {
    let mut rank = buckets.iter().map(|bucket| bucket.1 as f64).sum::<f64>() * 0.99;
    for &(up_to, count) in buckets {
        if rank <= count as f64 {
            return up_to as f64 / 2.0 * (1.0 + rank / count as f64);
        }
        rank -= count as f64;
    }
    0.0
}

#[test]
fn the_p99_lies_within_its_range() {
    assert_eq!(p99(&[(128, 98), (4096, 2)]), 3072.0);
    assert_eq!(p99(&[(128, 99), (4096, 1)]), 128.0);
}
