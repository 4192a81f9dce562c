//! The cluster's time, which is the median of the nodes' clocks. So one wrong clock among three changes nothing.
//!
//! A reading of another node's clock runs on by this node's monotonic clock, and stays in use if that node is down. With
//! an even number of clocks, the earlier of the middle two counts, so that nothing happens early.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, AtomicI64, Ordering};
use std::time::Instant;

use crate::clock::{Clock, TimeSource};
use crate::sync::lock;

/// A reading that has taken longer than this does not replace an earlier one.
const MAX_DELAY_MS: i64 = 250;

/// Its numbers are the times that clocks showed at `origin`. Each is sound by itself, so `Relaxed` is enough.
#[derive(Debug)]
pub struct ClusterClock {
    own: Clock,
    origin: Instant,
    /// A reading is known only to have been taken between the request and the answer.
    readings: Mutex<BTreeMap<u64, RangeInclusive<i64>>>,
    /// This node's clock is the median if it lies between these two.
    earliest: AtomicI64,
    latest: AtomicI64,
    is_trusted: AtomicBool,
}

impl ClusterClock {
    pub fn new(own: Clock) -> Self {
        Self {
            own,
            origin: Instant::now(),
            readings: Mutex::default(),
            earliest: AtomicI64::new(i64::MIN),
            latest: AtomicI64::new(i64::MAX),
            is_trusted: AtomicBool::new(false),
        }
    }

    pub fn own_ms(&self) -> i64 {
        self.own.now_ms()
    }

    /// Notes what another node's clock has shown, between `asked` and now.
    pub fn note(&self, node: u64, time_ms: i64, asked: Instant) {
        let asked_ms = asked.saturating_duration_since(self.origin).as_millis() as i64;
        let answered_ms = self.elapsed_ms();
        let mut readings = lock(&self.readings);
        if answered_ms - asked_ms <= MAX_DELAY_MS || !readings.contains_key(&node) {
            // Each of the three numbers has been rounded down.
            readings
                .insert(node, time_ms.saturating_sub(answered_ms + 2)..=time_ms.saturating_sub(asked_ms - 2));
        }
        self.find_median(&readings);
    }

    /// Forgets the clocks of all but these other nodes. The time is trusted once a majority of `voters` has been read.
    pub fn keep(&self, others: impl Fn(u64) -> bool, voters: &[u64]) {
        let mut readings = lock(&self.readings);
        readings.retain(|&node, _| others(node));
        self.find_median(&readings);
        let known = voters.iter().filter(|&&voter| !others(voter) || readings.contains_key(&voter)).count();
        self.is_trusted.fetch_or(known * 2 > voters.len(), Ordering::Relaxed);
    }

    /// How far a node's clock is ahead of the cluster's time. Without a reading, that is this node's.
    pub fn error_ms(&self, node: Option<u64>) -> Option<i64> {
        let time_ms = match node {
            Some(node) => lock(&self.readings).get(&node)?.start().saturating_add(self.elapsed_ms()),
            None => self.own_ms(),
        };
        Some(time_ms.saturating_sub(self.now_ms()))
    }

    fn find_median(&self, readings: &BTreeMap<u64, RangeInclusive<i64>>) {
        let nth = |end: fn(&RangeInclusive<i64>) -> &i64, place: usize| {
            let mut times: Vec<i64> = readings.values().map(end).copied().collect();
            times.sort_unstable();
            times.get(place).copied()
        };
        let middle = readings.len() / 2;
        let earliest = middle.checked_sub(1).and_then(|below| nth(RangeInclusive::start, below));
        self.earliest.store(earliest.unwrap_or(i64::MIN), Ordering::Relaxed);
        self.latest.store(nth(RangeInclusive::end, middle).unwrap_or(i64::MAX), Ordering::Relaxed);
    }

    fn elapsed_ms(&self) -> i64 {
        self.origin.elapsed().as_millis() as i64
    }
}

impl TimeSource for ClusterClock {
    fn now_ms(&self) -> i64 {
        let elapsed_ms = self.elapsed_ms();
        let bound = |at_origin: &AtomicI64| at_origin.load(Ordering::Relaxed).saturating_add(elapsed_ms);
        self.own_ms().max(bound(&self.earliest)).min(bound(&self.latest))
    }

    fn is_trusted(&self) -> bool {
        self.is_trusted.load(Ordering::Relaxed)
    }
}

#[test]
fn the_time_is_the_median_of_the_clocks() {
    const HOUR: i64 = 3_600_000;
    let cases: [(&[i64], i64); 7] =
        [(&[], 0), (&[1], 0), (&[-1], -1), (&[1, 1], 1), (&[-1, -1], -1), (&[-1, 1], 0), (&[5, 1, 1, -9], 1)];
    for (others, median) in cases {
        let clock = ClusterClock::new(Clock::default());
        for (node, hours) in (2..).zip(others) {
            clock.note(node, clock.own_ms() + hours * HOUR, Instant::now());
        }
        assert_eq!((clock.now_ms() - clock.own_ms() + HOUR / 2).div_euclid(HOUR), median, "{others:?}");
        clock.keep(|node| node != 1, &[1, 2, 3]);
        assert_eq!(clock.is_trusted(), !others.is_empty());
    }
}
