//! How many messages have gone in and out in the last minute, hour and day, for operators' tools.

use std::cell::{Cell, RefCell};
use std::collections::{HashMap, VecDeque};
use std::time::Instant;

use crate::clock::Clock;

/// Further topics and groups are counted only in the totals.
const MAX_METERS: usize = 1 << 16;
/// Each period is counted in this many steps, and moves on by one at a time.
const STEPS: u64 = 12;

/// In seconds.
#[derive(Clone, Copy, Debug)]
pub enum Period {
    Minute = 60,
    Hour = 3600,
    Day = 86_400,
}

const PERIODS: [Period; 3] = [Period::Minute, Period::Hour, Period::Day];

/// What is counted.
#[derive(Clone, Copy, Debug)]
pub enum Flow<'a> {
    AllIn,
    AllOut,
    Into(&'a str),
    /// The messages of a topic that a group has pulled.
    OutOf(&'a str, &'a str),
}

/// The messages of one period, and how many that is in a second.
#[derive(Clone, Copy, Debug, Default)]
pub struct Count {
    pub sum: u64,
    pub per_second: f64,
}

/// For each period, the numbers of its recent steps that had messages, and how many.
#[derive(Debug, Default)]
struct Meter([VecDeque<(u64, u64)>; 3]);

/// How many messages there have been since the server started. Days begin at midnight UTC.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Totals {
    /// The day that counts as today, since the Unix epoch.
    day: i64,
    pub before_yesterday: u64,
    pub before_today: u64,
    pub now: u64,
}

impl Totals {
    fn on(self, day: i64) -> Self {
        match day - self.day {
            ..=0 => self,
            1 => Self { day, before_yesterday: self.before_today, before_today: self.now, ..self },
            _ => Self { day, before_yesterday: self.now, before_today: self.now, ..self },
        }
    }

    fn add(self, count: usize) -> Self {
        Self { now: self.now + count as u64, ..self.on(today()) }
    }
}

fn today() -> i64 {
    Clock::default().now_ms() / (Period::Day as i64 * 1000)
}

#[derive(Debug)]
pub struct Traffic {
    sent: Cell<Totals>,
    pulled: Cell<Totals>,
    started: Instant,
    /// By topic and then group, either of which may be empty.
    meters: RefCell<HashMap<String, HashMap<String, Meter>>>,
    count: RefCell<usize>,
}

impl<'a> Flow<'a> {
    fn key(self) -> (&'a str, &'a str) {
        match self {
            Self::AllIn => ("", ""),
            Self::AllOut => ("", "*"),
            Self::Into(topic) => (topic, ""),
            Self::OutOf(topic, group) => (topic, group),
        }
    }
}

impl Traffic {
    pub fn new() -> Self {
        Self {
            sent: Cell::default(),
            pulled: Cell::default(),
            started: Instant::now(),
            meters: RefCell::default(),
            count: RefCell::new(0),
        }
    }

    pub fn add_sent(&self, topic: &str, count: usize) {
        self.sent.update(|totals| totals.add(count));
        self.add(Flow::AllIn, count as u64);
        self.add(Flow::Into(topic), count as u64);
    }

    pub fn add_pulled(&self, topic: &str, group: &str, count: usize) {
        self.pulled.update(|totals| totals.add(count));
        self.add(Flow::AllOut, count as u64);
        self.add(Flow::OutOf(topic, group), count as u64);
    }

    /// Those of the messages that have been sent, and of those that have been pulled.
    pub fn totals(&self) -> [Totals; 2] {
        [&self.sent, &self.pulled].map(|totals| totals.get().on(today()))
    }

    pub fn get(&self, flow: Flow<'_>, period: Period) -> Count {
        let (topic, group) = flow.key();
        let meters = self.meters.borrow();
        let Some(meter) = meters.get(topic).and_then(|groups| groups.get(group)) else {
            return Count::default();
        };
        let elapsed = self.started.elapsed();
        let step = period as u64 / STEPS;
        let first = (elapsed.as_secs() / step).saturating_sub(STEPS);
        let steps =
            PERIODS.iter().zip(&meter.0).filter(|(of, _)| **of as u64 == period as u64).flat_map(|it| it.1);
        let sum = steps.filter(|(number, _)| *number >= first).map(|(_, count)| count).sum();
        let seconds = elapsed.as_secs_f64() - (first * step) as f64;
        Count { sum, per_second: sum as f64 / seconds.max(1.0) }
    }

    /// Forgets the meters whose topic and group `is_gone` picks.
    pub fn forget(&self, is_gone: impl Fn(&str, &str) -> bool) {
        let mut meters = self.meters.borrow_mut();
        meters.retain(|topic, groups| {
            groups.retain(|group, _| !is_gone(topic, group));
            !groups.is_empty()
        });
        self.count.replace(meters.values().map(HashMap::len).sum());
    }

    fn add(&self, flow: Flow<'_>, count: u64) {
        let (topic, group) = flow.key();
        let mut meters = self.meters.borrow_mut();
        let meter = match meters.get_mut(topic).and_then(|groups| groups.get_mut(group)) {
            Some(meter) => meter,
            None if *self.count.borrow() >= MAX_METERS && !topic.is_empty() => return,
            None => {
                *self.count.borrow_mut() += 1;
                meters.entry(topic.to_owned()).or_default().entry(group.to_owned()).or_default()
            }
        };
        let seconds = self.started.elapsed().as_secs();
        for (period, steps) in PERIODS.into_iter().zip(&mut meter.0) {
            let now = seconds / (period as u64 / STEPS);
            match steps.back_mut() {
                Some((number, sum)) if *number == now => *sum += count,
                _ => {
                    steps.retain(|(number, _)| number + STEPS >= now);
                    steps.push_back((now, count));
                }
            }
        }
    }
}

#[test]
fn totals_move_on_at_midnight() {
    let totals = Totals { day: 7, before_yesterday: 1, before_today: 3, now: 9 };
    assert_eq!([totals.on(6), totals.on(7)], [totals; 2]);
    assert_eq!(totals.on(8), Totals { day: 8, before_yesterday: 3, before_today: 9, now: 9 });
    assert_eq!(totals.on(9), Totals { day: 9, before_yesterday: 9, before_today: 9, now: 9 });
}
