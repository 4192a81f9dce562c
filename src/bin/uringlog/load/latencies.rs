//! Latency histograms, for a whole run and for each interval of it.

use std::sync::{Mutex, PoisonError};
use std::time::{Duration, Instant};

use hdrhistogram::Histogram;
use serde::Serialize;

const INTERVALS: u32 = 50;

/// A histogram of latencies, in nanoseconds. Its range grows with the values, so none is clipped.
#[derive(Clone, Debug)]
pub struct Latencies(pub Histogram<u64>);

impl Default for Latencies {
    fn default() -> Self {
        Self::with_digits(3)
    }
}

impl Latencies {
    fn with_digits(significant: u8) -> Self {
        Self(Histogram::new(significant).expect("up to five significant digits are allowed"))
    }

    pub fn record(&mut self, latency: Duration) {
        self.record_many(latency, 1);
    }

    pub fn record_many(&mut self, latency: Duration, count: u64) {
        self.0.record_n(latency.as_nanos() as u64, count).expect("the histogram resizes");
    }

    pub fn add(&mut self, other: &Self) {
        self.0.add(&other.0).expect("the histogram resizes");
    }

    pub fn count(&self) -> u64 {
        self.0.len()
    }

    pub fn micros_at(&self, quantile: f64) -> f64 {
        self.0.value_at_quantile(quantile) as f64 / 1e3
    }

    pub fn percentiles(&self) -> Percentiles {
        let [p50, p90, p99, p999, p9999, max] =
            [0.5, 0.9, 0.99, 0.999, 0.9999, 1.0].map(|quantile| self.micros_at(quantile));
        Percentiles { p50, p90, p99, p999, p9999, max }
    }
}

/// In microseconds.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Percentiles {
    pub p50: f64,
    pub p90: f64,
    pub p99: f64,
    pub p999: f64,
    pub p9999: f64,
    pub max: f64,
}

/// The acknowledgements of all producers, by the interval in which they came.
#[derive(Debug)]
pub struct Timeline {
    start: Instant,
    pub interval: Duration,
    intervals: Mutex<Vec<Latencies>>,
}

impl Timeline {
    pub fn new(start: Instant, length: Duration) -> Self {
        // An interval log gives times in whole milliseconds, and the series needs intervals that add up to a second.
        let mut choices = [1000, 500, 200, 100, 50, 20].map(Duration::from_millis).into_iter();
        let interval =
            choices.find(|&choice| choice <= length / INTERVALS).unwrap_or(Duration::from_millis(10));
        Self { start, interval, intervals: Mutex::default() }
    }

    pub fn recorder(&self) -> Recorder<'_> {
        Recorder {
            timeline: self,
            index: 0,
            until: self.start + self.interval,
            latencies: Latencies::with_digits(2),
        }
    }

    /// Call it once all recorders have been dropped.
    pub fn take_intervals(&self) -> Vec<Latencies> {
        std::mem::take(&mut self.intervals.lock().unwrap_or_else(PoisonError::into_inner))
    }
}

/// Collects one thread's latencies, and adds them to the timeline when an interval ends and when it is
/// dropped. So the timeline's lock is not taken for each message.
#[derive(Debug)]
pub struct Recorder<'a> {
    timeline: &'a Timeline,
    index: usize,
    until: Instant,
    latencies: Latencies,
}

impl Recorder<'_> {
    pub fn record(&mut self, now: Instant, latency: Duration, messages: u64) {
        if now >= self.until {
            self.flush();
            let Timeline { start, interval, .. } = *self.timeline;
            self.index = ((now - start).as_nanos() / interval.as_nanos()) as usize;
            self.until = start + interval * (self.index as u32 + 1);
        }
        self.latencies.record_many(latency, messages);
    }

    fn flush(&mut self) {
        let mut intervals = self.timeline.intervals.lock().unwrap_or_else(PoisonError::into_inner);
        if intervals.len() <= self.index {
            intervals.resize(self.index + 1, Latencies::with_digits(2));
        }
        intervals[self.index].add(&self.latencies);
        self.latencies.0.reset();
    }
}

impl Drop for Recorder<'_> {
    fn drop(&mut self) {
        self.flush();
    }
}
