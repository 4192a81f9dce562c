//! When each message is due.

use std::sync::Arc;
use std::time::Duration;

use super::arrivals::Arrivals;
use super::replay::Replay;
use super::{Messages, Workload};

/// When one producer's messages are due. The run's messages are numbered by `slot`, and dealt out in turn:
/// of three producers, the first sends slots 0, 3, 6 and so on. A batch takes adjacent slots, and is due with
/// its first: with batches of 10, that producer sends at slots 0, 30, 60 and so on.
#[derive(Debug)]
pub struct Schedule {
    arrivals: Arrivals,
    rate: u64,
    /// The slots from one append of this producer to its next.
    stride: u64,
    slot: u64,
    random: fastrand::Rng,
    /// With the seconds of it that lie before the start. It takes the place of `arrivals`.
    replay: Option<(Arc<Replay>, f64)>,
    /// When the next message is due, from the start.
    pub due: Duration,
}

impl Schedule {
    /// For a producer that has `sent` so many messages in `elapsed` time before. `None` without a rate.
    pub fn of(
        workload: &Workload,
        messages: &Messages,
        producer: u32,
        sent: u64,
        elapsed: Duration,
    ) -> Option<Self> {
        let rate = workload.rate?;
        let mut schedule =
            Self::new(workload.arrivals, rate, producer, workload.producers).in_batches_of(workload.batch);
        if let Some(replay) = messages.replay() {
            schedule.slot = messages.slot(producer, sent);
            let reached = replay.seconds(messages.slot(0, 0), rate) + elapsed.as_secs_f64();
            // A producer that has fallen behind, or appended a backlog, starts with its next message.
            let start = if workload.backlog > 0 { f64::MAX } else { reached };
            schedule.replay = Some((Arc::clone(replay), start.min(replay.seconds(schedule.slot, rate))));
            schedule.update_due();
        }
        Some(schedule)
    }

    fn new(arrivals: Arrivals, rate: u64, producer: u32, producers: u32) -> Self {
        let slot = producer.into();
        let random = fastrand::Rng::with_seed(producer.into());
        let mut schedule = Self {
            arrivals,
            rate,
            stride: producers.into(),
            slot,
            random,
            replay: None,
            due: Duration::ZERO,
        };
        schedule.update_due();
        schedule
    }

    /// Makes a new schedule count appends of `batch` messages, at the same rate of messages.
    fn in_batches_of(mut self, batch: u32) -> Self {
        self.slot *= u64::from(batch);
        self.stride *= u64::from(batch);
        self.due = Duration::ZERO;
        self.update_due();
        self
    }

    pub fn advance(&mut self) {
        self.slot += self.stride;
        self.update_due();
    }

    fn update_due(&mut self) {
        if let Some((replay, start)) = &self.replay {
            self.due = Duration::from_secs_f64((replay.seconds(self.slot, self.rate) - start).max(0.0));
            return;
        }
        let at = |slot: u64| {
            Duration::from_nanos((u128::from(slot) * 1_000_000_000 / u128::from(self.rate)) as u64)
        };
        self.due = match self.arrivals {
            Arrivals::Steady => at(self.slot),
            Arrivals::Burst(size) => at(self.slot - self.slot % u64::from(size)),
            Arrivals::Poisson => {
                let mean_gap = self.stride as f64 / self.rate as f64;
                self.due + Duration::from_secs_f64(mean_gap * (1.0 - self.random.f64()).ln().abs())
            }
        };
    }
}

#[test]
fn every_pattern_keeps_the_rate_and_has_its_own_gaps() {
    // Of exponential gaps, a share of 1 - 1/e is below the mean.
    for (arrivals, short_gaps) in [("steady", 0..1), ("poisson", 6100..6550), ("burst:20", 9000..9001)] {
        let mut schedule = Schedule::new(arrivals.parse().unwrap(), 2000, 1, 2);
        let gap = |_| {
            let before = schedule.due;
            schedule.advance();
            schedule.due - before
        };
        let short = (0..10_000).map(gap).filter(|&gap| gap < Duration::from_millis(1)).count();
        assert!(
            short_gaps.contains(&short) && (9.6..10.4).contains(&schedule.due.as_secs_f64()),
            "{arrivals}: {short}"
        );
    }
}

#[test]
fn batches_keep_the_rate_of_messages() {
    for arrivals in ["steady", "poisson", "burst:1k"] {
        let mut schedule = Schedule::new(arrivals.parse().unwrap(), 20_000, 1, 2).in_batches_of(10);
        for _ in 0..10_000 {
            schedule.advance();
        }
        assert!((9.6..10.4).contains(&schedule.due.as_secs_f64()), "{arrivals}: {:?}", schedule.due);
    }
}
