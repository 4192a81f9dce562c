//! `--replay`: the traffic that an existing store has seen.

use std::collections::{BTreeSet, VecDeque};
use std::path::Path;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Result, ensure};
use uringlog::{LogOffset, Options, Store, Transaction};

/// The newest messages are held in memory up to this size, so that reading them is no part of the measurement.
const MAX_BYTES: usize = 256 << 20;

#[derive(Debug)]
pub struct Replay {
    /// In the order of the log, and never empty.
    messages: Vec<Replayed>,
    /// When each came, from the first on.
    times: Vec<Duration>,
    /// When the first comes again.
    period: Duration,
    /// Each topic and queue that has a message, in order.
    pub queues: Vec<(Arc<str>, u32)>,
    /// If so, the times are never scaled.
    pub keeps_pace: bool,
}

#[derive(Debug)]
pub struct Replayed {
    pub topic: Arc<str>,
    pub queue: u32,
    pub body: Box<[u8]>,
    store_ms: i64,
}

impl Replayed {
    fn bytes(&self) -> usize {
        self.body.len() + size_of::<Self>()
    }
}

impl Replay {
    /// Changes nothing in the store.
    pub fn read(dir: &Path, options: Options) -> Result<Self> {
        let store = Store::open_read_only(dir, options)?;
        let stats = store.stats();
        let newest = stats.written.0.saturating_sub(MAX_BYTES as u64);
        let from = LogOffset(newest - newest % stats.segment_size);
        let mut topics: BTreeSet<Arc<str>> = BTreeSet::new();
        let mut messages: VecDeque<Replayed> = VecDeque::new();
        let mut bytes = 0;
        for record in if from > stats.min_offset { store.scan(from) } else { store.scan_all() } {
            let record = record?;
            if matches!(record.transaction(), Transaction::Prepared | Transaction::RolledBack(_)) {
                continue;
            }
            let topic = topics.get(record.topic()).cloned().unwrap_or_else(|| record.topic().into());
            topics.insert(Arc::clone(&topic));
            let message = Replayed {
                topic,
                queue: record.queue(),
                body: record.stored_body().into(),
                store_ms: record.store_ms(),
            };
            bytes += message.bytes();
            messages.push_back(message);
            while bytes > MAX_BYTES && messages.len() > 1 {
                bytes -= messages.pop_front().map_or(0, |oldest| oldest.bytes());
            }
        }
        ensure!(!messages.is_empty(), "the store is empty: it holds no messages");
        Ok(Self::of(messages.into()))
    }

    fn of(messages: Vec<Replayed>) -> Self {
        let queues: BTreeSet<(Arc<str>, u32)> =
            messages.iter().map(|message| (Arc::clone(&message.topic), message.queue)).collect();
        let (times, period) = arrival_times(&messages);
        Self { messages, times, period, queues: queues.into_iter().collect(), keeps_pace: false }
    }

    /// Gives the topics other names, by their numbers.
    #[cfg(feature = "server")]
    pub fn renamed(mut self, name: impl Fn(usize) -> String) -> Self {
        let mut old: Vec<Arc<str>> = self.queues.into_iter().map(|(topic, _)| topic).collect();
        old.dedup();
        let new: Vec<Arc<str>> = (0..old.len()).map(|number| name(number).into()).collect();
        for message in &mut self.messages {
            message.topic = Arc::clone(&new[old.partition_point(|topic| *topic < message.topic)]);
        }
        Self { keeps_pace: self.keeps_pace, ..Self::of(self.messages) }
    }

    pub fn len(&self) -> u64 {
        self.messages.len() as u64
    }

    pub fn body_lens(&self) -> impl Iterator<Item = u64> {
        self.messages.iter().map(|message| message.body.len() as u64)
    }

    /// After the last message, the first comes again.
    pub fn message(&self, slot: u64) -> &Replayed {
        &self.messages[(slot % self.len()) as usize]
    }

    /// The messages per second that the store has seen, as a whole number.
    pub fn rate(&self) -> u64 {
        (self.exact_rate().round() as u64).max(1)
    }

    fn exact_rate(&self) -> f64 {
        self.len() as f64 / self.period.as_secs_f64()
    }

    /// The seconds from the first message to this one, when the times are scaled to give `rate` on average.
    pub fn seconds(&self, slot: u64, rate: u64) -> f64 {
        let laps = (slot / self.len()) as f64;
        let seconds =
            laps * self.period.as_secs_f64() + self.times[(slot % self.len()) as usize].as_secs_f64();
        if self.keeps_pace { seconds } else { seconds * self.exact_rate() / rate as f64 }
    }
}

/// Returns the period too. Store times are in milliseconds, so the messages of each are spread evenly over it.
fn arrival_times(messages: &[Replayed]) -> (Vec<Duration>, Duration) {
    const TICK: Duration = Duration::from_millis(1);
    let mut times = Vec::with_capacity(messages.len());
    let mut now = Duration::ZERO;
    let mut last_ms = messages[0].store_ms;
    let mut ticks = 0;
    for group in messages.chunk_by(|a, b| a.store_ms == b.store_ms) {
        // A broker's clock can go back.
        now += TICK * group[0].store_ms.saturating_sub(last_ms).clamp(ticks.min(1), u32::MAX.into()) as u32;
        times.extend((0..group.len() as u32).map(|at| now + TICK * at / group.len() as u32));
        last_ms = group[0].store_ms;
        ticks += 1;
    }
    // The pause before the first message comes again is an average one.
    (times, now + (now / (ticks as u32 - 1).max(1)).max(TICK))
}

#[test]
fn arrivals_keep_their_gaps_and_scale_with_the_rate() {
    let message = |store_ms| Replayed { topic: "t".into(), queue: 0, body: Box::default(), store_ms };
    let replay = Replay::of([5000, 5000, 5029, 4000, 4000].map(message).into());
    let micros =
        |rate| -> Vec<u64> { (0..7).map(|slot| (replay.seconds(slot, rate) * 1e6).round() as u64).collect() };
    assert_eq!(replay.rate(), 111);
    assert_eq!(micros(111), [0, 501, 29_029, 30_030, 30_531, 45_045, 45_546]);
    assert_eq!(micros(1000), [0, 56, 3222, 3333, 3389, 5000, 5056]);
    assert_eq!(Replay { keeps_pace: true, ..replay }.seconds(5, 111), 0.045);
}
