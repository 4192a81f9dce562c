//! How many messages have gone in and out, and how long that took, for operators' tools.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::time::{Duration, Instant};

use super::meter::Meter;
pub use super::meter::{Count, Period};
use crate::Record;
use crate::clock::Clock;

/// Further topics and groups are counted only in the totals.
const MAX_METERS: usize = 1 << 16;
const DAY_MS: i64 = 24 * 3600 * 1000;
/// A broker's classes of the time that a send takes, each with the milliseconds at which it ends.
pub const SEND_TIMES: [(&str, u128); 13] = [
    ("<=0ms", 1),
    ("0~10ms", 10),
    ("10~50ms", 50),
    ("50~100ms", 100),
    ("100~200ms", 200),
    ("200~500ms", 500),
    ("500ms~1s", 1000),
    ("1~2s", 2000),
    ("2~3s", 3000),
    ("3~4s", 4000),
    ("4~5s", 5000),
    ("5~10s", 10_000),
    ("10s~", u128::MAX),
];

/// Whose messages are counted.
#[derive(Clone, Copy, Debug)]
pub enum Flow<'a> {
    AllIn,
    AllOut,
    Into(&'a str),
    /// The messages of a topic that a group has pulled.
    OutOf(&'a str, &'a str),
}

/// What is counted of them.
#[derive(Clone, Copy, Debug)]
pub enum Measure {
    Messages,
    /// Of their records.
    Bytes,
    SentBack,
}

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
    Clock::default().now_ms() / DAY_MS
}

#[derive(Debug)]
pub struct Traffic {
    sent: Cell<Totals>,
    pulled: Cell<Totals>,
    started: Instant,
    /// By topic and then group, either of which may be empty.
    meters: RefCell<HashMap<String, HashMap<String, Meter<3>>>>,
    count: RefCell<usize>,
    /// The reads for pulls that have found messages, and those that have not.
    reads: RefCell<Meter<2>>,
    send_times: RefCell<Meter<{ SEND_TIMES.len() }>>,
    /// These three are since the start.
    pub sent_bytes: Cell<u64>,
    pub longest_send: Cell<Duration>,
    pub longest_read: Cell<Duration>,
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
            reads: RefCell::default(),
            send_times: RefCell::default(),
            sent_bytes: Cell::new(0),
            longest_send: Cell::default(),
            longest_read: Cell::default(),
        }
    }

    pub fn add_sent(&self, topic: &str, count: usize, bytes: u64) {
        self.sent.update(|totals| totals.add(count));
        self.sent_bytes.update(|sum| sum + bytes);
        self.add([Flow::AllIn, Flow::Into(topic)], [count as u64, bytes, 0]);
    }

    pub fn add_pulled<'a>(
        &self,
        topic: &str,
        group: &str,
        records: impl ExactSizeIterator<Item = &'a Record>,
    ) {
        let count = records.len();
        let bytes = records.map(|record| record.as_bytes().len() as u64).sum();
        self.pulled.update(|totals| totals.add(count));
        self.add([Flow::AllOut, Flow::OutOf(topic, group)], [count as u64, bytes, 0]);
    }

    pub fn add_sent_back(&self, topic: &str, group: &str) {
        self.add([Flow::AllOut, Flow::OutOf(topic, group)], [0, 0, 1]);
    }

    /// Notes the time from a send's arrival to its response.
    pub fn add_send_time(&self, time: Duration) {
        self.longest_send.update(|longest| longest.max(time));
        let class = SEND_TIMES.partition_point(|&(_, end)| end <= time.as_millis());
        self.send_times
            .borrow_mut()
            .add(self.started.elapsed(), std::array::from_fn(|at| u64::from(at == class)));
    }

    pub fn add_read(&self, has_found: bool, time: Duration) {
        self.longest_read.update(|longest| longest.max(time));
        self.reads.borrow_mut().add(self.started.elapsed(), [has_found, !has_found].map(u64::from));
    }

    /// The reads that have found messages, and those that have not.
    pub fn reads(&self, period: Period) -> [Count; 2] {
        self.reads.borrow().get(self.started.elapsed(), period)
    }

    /// The last minute's sends in each class of [`SEND_TIMES`].
    pub fn send_times(&self) -> [Count; SEND_TIMES.len()] {
        self.send_times.borrow().get(self.started.elapsed(), Period::Minute)
    }

    /// Those of the messages that have been sent, and of those that have been pulled.
    pub fn totals(&self) -> [Totals; 2] {
        [&self.sent, &self.pulled].map(|totals| totals.get().on(today()))
    }

    pub fn get(&self, flow: Flow<'_>, measure: Measure, period: Period) -> Count {
        let (topic, group) = flow.key();
        let meters = self.meters.borrow();
        let meter = meters.get(topic).and_then(|groups| groups.get(group));
        meter.map(|meter| meter.get(self.started.elapsed(), period)[measure as usize]).unwrap_or_default()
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

    /// `amounts` are in the order of [`Measure`].
    fn add(&self, flows: [Flow<'_>; 2], amounts: [u64; 3]) {
        let now = self.started.elapsed();
        let mut meters = self.meters.borrow_mut();
        for (topic, group) in flows.map(Flow::key) {
            let meter = match meters.get_mut(topic).and_then(|groups| groups.get_mut(group)) {
                Some(meter) => meter,
                None if *self.count.borrow() >= MAX_METERS && !topic.is_empty() => continue,
                None => {
                    *self.count.borrow_mut() += 1;
                    meters.entry(topic.to_owned()).or_default().entry(group.to_owned()).or_default()
                }
            };
            meter.add(now, amounts);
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
