//! The generated messages. Each follows from its producer and number, so it can be checked when read back.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use uringlog::{Message, Options, Record};

use super::Workload;
use super::replay::{Replay, Replayed};
use super::sizes::Sizes;
use crate::{Usage, text};

const MAX_QUEUES: u64 = 1_000_000;
/// A file of bodies is held in memory, so that reading it is no part of the measurement.
const MAX_BODIES_BYTES: usize = 256 << 20;
/// The most bytes that the record of a generated message has besides its body.
const MAX_RECORD_OVERHEAD: u64 = 192;
/// How much a batch may exceed the maximum message size. See [`Options::max_message_size`].
const BATCH_ALLOWANCE: u64 = 64 << 10;

/// Random bodies start at this many different places. A filesystem compresses in smaller units, and so finds no repeats.
const BODY_STARTS: u64 = 256 << 10;

/// Real keys fall on random slots of the index. Multiplying by this makes ours do that too,
const SCATTER: u64 = 0x9E37_79B9_7F4A_7C15;
/// and multiplying by this undoes it.
const GATHER: u64 = 0xF1DE_83E1_9937_733D;

#[derive(Clone, Debug)]
enum Bodies {
    /// Each body is a slice of these random bytes, so making one copies nothing.
    Random(Sizes, Arc<[u8]>),
    Lines(Arc<[Box<[u8]>]>),
    /// These bring their topics and queues too.
    Replayed(Arc<Replay>),
}

impl Bodies {
    fn longest_and_mean(&self) -> (u64, u64) {
        let lens: Vec<u64> = match self {
            Self::Random(sizes, _) => return (sizes.max(), sizes.mean()),
            Self::Lines(lines) => lines.iter().map(|line| line.len() as u64).collect(),
            Self::Replayed(replay) => replay.body_lens().collect(),
        };
        (lens.iter().copied().max().unwrap_or(0), lens.iter().sum::<u64>() / lens.len() as u64)
    }
}

#[derive(Clone, Debug)]
pub struct Messages {
    topics: Arc<[String]>,
    queues: u64,
    producers: u64,
    batch: u64,
    bodies: Bodies,
    /// About how many bytes of log a message takes on average,
    pub mean_record: u64,
    /// and an append at most.
    pub longest_append: u64,
    /// Where in a replay the first message lies.
    first_slot: u64,
    pub tag: Arc<str>,
    key: [u8; 16],
}

#[derive(Clone, Copy, Debug)]
pub struct Parts<'a> {
    pub topic: &'a str,
    pub queue: u32,
    pub tag: &'a str,
    pub key: &'a str,
    pub body: &'a [u8],
}

impl<'a> Parts<'a> {
    pub fn message(self) -> Message<'a> {
        Message::new(self.topic, self.body).queue(self.queue).tag(self.tag).key(self.key)
    }
}

impl Messages {
    /// Fails if a store with these options would refuse a body or a batch for its size.
    pub fn new(workload: &Workload, replay: Option<Replay>, options: &Options) -> Result<Self> {
        let limit = max_body(options);
        let generated_queues = u64::from(workload.topics) * u64::from(workload.queues);
        let queues = replay.as_ref().map_or(generated_queues, |replay| replay.queues.len() as u64);
        if u64::from(workload.consumers) > queues || queues > MAX_QUEUES {
            bail!(Usage(format!(
                "there are {queues} queues; there must be at least one for each consumer, and at most {MAX_QUEUES}"
            )));
        }
        let sizes = workload.size.clone().unwrap_or_default();
        let bodies = match (replay, &workload.bodies, sizes.max()) {
            (Some(replay), ..) => Bodies::Replayed(Arc::new(replay)),
            (None, Some(path), _) => Bodies::Lines(
                read_lines(path, limit)
                    .with_context(|| format!("cannot take bodies from {}", path.display()))?,
            ),
            (None, None, size) if size > limit => bail!(Usage(format!(
                "--size is {size}, but the maximum message size and the segment size allow {limit}"
            ))),
            (None, None, size) => {
                let mut bytes = vec![0; (BODY_STARTS + size) as usize];
                fastrand::Rng::with_seed(size).fill(&mut bytes);
                Bodies::Random(sizes, bytes.into())
            }
        };
        let (longest, mean) = bodies.longest_and_mean();
        if longest > limit {
            bail!(Usage(format!(
                "--replay has a body of {longest} bytes, but --max-message-size and --segment-size allow {limit}"
            )));
        }
        let batch = u64::from(workload.batch);
        let longest_append = batch.saturating_mul(longest + MAX_RECORD_OVERHEAD);
        check_batch_fits(batch, longest_append, options)?;
        Ok(Self {
            topics: (0..workload.topics as usize).map(topic_name).collect(),
            queues: workload.queues.into(),
            producers: workload.producers.into(),
            batch,
            bodies,
            mean_record: mean + MAX_RECORD_OVERHEAD,
            longest_append,
            first_slot: 0,
            tag: "load".into(),
            key: [0; 16],
        })
    }

    /// The same messages, with a replay that starts elsewhere in each round.
    pub fn for_round(&self, round: u32) -> Self {
        let len = self.replay().map_or(0, |replay| replay.len());
        let first_slot = (u128::from(SCATTER.wrapping_mul(round.into())) * u128::from(len)) >> 64;
        Self { first_slot: first_slot as u64, ..self.clone() }
    }

    pub fn replay(&self) -> Option<&Arc<Replay>> {
        if let Bodies::Replayed(replay) = &self.bodies { Some(replay) } else { None }
    }

    /// Where in a replay a producer's message lies. The producers take turns.
    pub fn slot(&self, producer: u32, number: u64) -> u64 {
        self.first_slot + number * self.producers + u64::from(producer)
    }

    pub fn queue_count(&self) -> u64 {
        self.replay().map_or(self.topics.len() as u64 * self.queues, |replay| replay.queues.len() as u64)
    }

    /// The topic and queue of the `slot`th queue, starting again after the last.
    pub fn address(&self, slot: u64) -> (&str, u32) {
        if let Some(replay) = self.replay() {
            let (topic, queue) = &replay.queues[slot as usize % replay.queues.len()];
            return (topic, *queue);
        }
        // Division is slow, and mostly there is one topic.
        let topic = if self.topics.len() == 1 { 0 } else { slot % self.queue_count() / self.queues };
        (&self.topics[topic as usize], (slot % self.queues) as u32)
    }

    /// The producer and number of a record, if it is exactly what `make` gives for them.
    pub fn identify(&mut self, record: &Record) -> Option<(u32, u64)> {
        let (producer, number) = identity(record.keys().next()?)?;
        let Parts { topic, queue, tag, body, .. } = self.make(producer, number);
        let same =
            (record.topic(), record.queue(), record.tag(), record.body()) == (topic, queue, Some(tag), body);
        same.then_some((producer, number))
    }

    /// A producer's message with this number. Its key is 16 hex digits, which [`identity`] turns back into those.
    pub fn make(&mut self, producer: u32, number: u64) -> Parts<'_> {
        let identity = u64::from(producer) << 48 | number;
        self.key = hex_digits(identity.wrapping_mul(SCATTER));
        let key = str::from_utf8(&self.key).unwrap_or_default();
        let body = match &self.bodies {
            Bodies::Replayed(replay) => {
                let Replayed { topic, queue, body, .. } = replay.message(self.slot(producer, number));
                return Parts { topic, queue: *queue, tag: &self.tag, key, body };
            }
            Bodies::Lines(lines) => &lines[(u64::from(producer) + number) as usize % lines.len()],
            Bodies::Random(sizes, bytes) => {
                // A producer's bodies follow one another, and each producer starts elsewhere.
                let step = (bytes.len() as u64 - BODY_STARTS) | 1;
                let start = number.wrapping_mul(step).wrapping_add(u64::from(producer).wrapping_mul(SCATTER));
                let size = sizes.pick(&mut fastrand::Rng::with_seed(identity));
                &bytes[(start % BODY_STARTS) as usize..][..size as usize]
            }
        };
        // All messages of a batch must go to one queue.
        let append = if self.batch == 1 { number } else { number / self.batch };
        let (topic, queue) = self.address(u64::from(producer) + append);
        Parts { topic, queue, tag: &self.tag, key, body }
    }
}

pub fn topic_name(number: usize) -> String {
    format!("bench-{number}")
}

/// The same as `{:016x}` gives, in a few instructions.
fn hex_digits(number: u64) -> [u8; 16] {
    const ONES: u64 = u64::from_ne_bytes([1; 8]);
    let digits = |half: u64| {
        // Each of the eight nibbles moves to a byte of its own.
        let spread = (half | half << 16) & 0x0000_FFFF_0000_FFFF;
        let spread = (spread | spread << 8) & 0x00FF_00FF_00FF_00FF;
        let nibbles = (spread | spread << 4) & (0x0F * ONES);
        let letters = (nibbles + 6 * ONES) >> 4 & ONES;
        u128::from(nibbles + u64::from(b'0') * ONES + letters * u64::from(b'a' - b'0' - 10))
    };
    (digits(number >> 32) << 64 | digits(number & 0xFFFF_FFFF)).to_be_bytes()
}

/// The longest body that a store with these options takes, with the rest of a generated message.
fn max_body(options: &Options) -> u64 {
    let limit = options.max_message_size.min(options.segment_size.saturating_sub(256));
    // If the options leave no room at all, use the default, so that the store gets to report what is wrong.
    if limit > 0 { limit } else { 4 << 20 }
}

fn check_batch_fits(batch: u64, bytes: u64, options: &Options) -> Result<(), Usage> {
    let limit = options.max_message_size.saturating_add(BATCH_ALLOWANCE).min(options.segment_size);
    if batch > 1 && bytes > limit {
        return Err(Usage(format!(
            "--batch {batch} can take {bytes} bytes, but --max-message-size and --segment-size allow {limit}"
        )));
    }
    Ok(())
}

/// The producer and number that a key stands for.
pub fn identity(key: &str) -> Option<(u32, u64)> {
    let identity = u64::from_str_radix(key, 16).ok()?.wrapping_mul(GATHER);
    Some(((identity >> 48) as u32, identity & ((1 << 48) - 1)))
}

fn read_lines(path: &Path, limit: u64) -> Result<Arc<[Box<[u8]>]>> {
    let mut input = BufReader::new(text::decode(File::open(path)?));
    let mut lines = Vec::new();
    let mut buffer = Vec::new();
    let mut bytes = 0;
    for number in 1_u64.. {
        let Some(line) = text::read_line(&mut input, limit, &mut buffer)? else { break };
        ensure!(
            line.len() as u64 <= limit,
            "line {number} is longer than the {limit} bytes that a body may have"
        );
        bytes += line.len() + size_of::<Box<[u8]>>();
        ensure!(
            bytes <= MAX_BODIES_BYTES,
            "by line {number} it takes more than {MAX_BODIES_BYTES} bytes; give a sample of it"
        );
        if !line.trim_ascii().is_empty() {
            lines.push(line.into());
        }
    }
    ensure!(!lines.is_empty(), "it has no line that is not blank");
    Ok(lines.into())
}

#[test]
fn keys_are_the_usual_hex_digits() {
    for number in (0..1000).map(|number| SCATTER.wrapping_mul(number)).chain([u64::MAX]) {
        assert_eq!(hex_digits(number), format!("{number:016x}").as_bytes());
    }
}
