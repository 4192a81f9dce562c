//! The generated messages. Each follows from its producer and number, so it can be checked when read back.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::sync::Arc;

use anyhow::{Context, Result, bail, ensure};
use uringlog::{Message, Options, Record};

use super::Workload;
use super::sizes::Sizes;
use crate::{Usage, text};

pub const TAG: &str = "load";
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
}

#[derive(Clone, Debug)]
pub struct Messages {
    topics: Arc<[String]>,
    queues: u64,
    batch: u64,
    bodies: Bodies,
    key: [u8; 16],
}

#[derive(Clone, Copy, Debug)]
pub struct Parts<'a> {
    pub topic: &'a str,
    pub queue: u32,
    pub key: &'a str,
    pub body: &'a [u8],
}

impl<'a> Parts<'a> {
    pub fn message(self) -> Message<'a> {
        Message::new(self.topic, self.body).queue(self.queue).tag(TAG).key(self.key)
    }
}

impl Messages {
    /// Fails if a store with these options would refuse a body or a batch for its size.
    pub fn new(workload: &Workload, options: &Options) -> Result<Self> {
        let limit = max_body(options);
        let queues = u64::from(workload.topics) * u64::from(workload.queues);
        if u64::from(workload.consumers) > queues || queues > MAX_QUEUES {
            bail!(Usage(format!(
                "there are {queues} queues; there must be at least one for each consumer, and at most {MAX_QUEUES}"
            )));
        }
        let sizes = workload.size.clone().unwrap_or_default();
        let bodies = match (&workload.bodies, sizes.max()) {
            (Some(path), _) => Bodies::Lines(
                read_lines(path, limit)
                    .with_context(|| format!("cannot take bodies from {}", path.display()))?,
            ),
            (None, size) if size > limit => bail!(Usage(format!(
                "--size is {size}, but the maximum message size and the segment size allow {limit}"
            ))),
            (None, size) => {
                let mut bytes = vec![0; (BODY_STARTS + size) as usize];
                fastrand::Rng::with_seed(size).fill(&mut bytes);
                Bodies::Random(sizes, bytes.into())
            }
        };
        let topics = (0..workload.topics).map(|topic| format!("bench-{topic}")).collect();
        let batch = u64::from(workload.batch);
        check_batch_fits(batch, &bodies, options)?;
        Ok(Self { topics, queues: workload.queues.into(), batch, bodies, key: [0; 16] })
    }

    pub fn queue_count(&self) -> u64 {
        self.topics.len() as u64 * self.queues
    }

    /// The topic and queue of the `slot`th queue, starting again after the last.
    pub fn address(&self, slot: u64) -> (&str, u32) {
        // Division is slow, and mostly there is one topic.
        let topic = if self.topics.len() == 1 { 0 } else { slot % self.queue_count() / self.queues };
        (&self.topics[topic as usize], (slot % self.queues) as u32)
    }

    /// The producer and number of a record, if it is exactly what `make` gives for them.
    pub fn identify(&mut self, record: &Record) -> Option<(u32, u64)> {
        let (producer, number) = identity(record.keys().next()?)?;
        let Parts { topic, queue, body, .. } = self.make(producer, number);
        let same =
            (record.topic(), record.queue(), record.tag(), record.body()) == (topic, queue, Some(TAG), body);
        same.then_some((producer, number))
    }

    /// A producer's message with this number. Its key is 16 hex digits, which [`identity`] turns back into those.
    pub fn make(&mut self, producer: u32, number: u64) -> Parts<'_> {
        let identity = u64::from(producer) << 48 | number;
        let key = identity.wrapping_mul(SCATTER);
        self.key = hex_digits(key);
        let body = match &self.bodies {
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
        Parts { topic, queue, key: str::from_utf8(&self.key).unwrap_or_default(), body }
    }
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

fn check_batch_fits(batch: u64, bodies: &Bodies, options: &Options) -> Result<(), Usage> {
    let longest = match bodies {
        Bodies::Random(sizes, _) => sizes.max(),
        Bodies::Lines(lines) => lines.iter().map(|line| line.len() as u64).max().unwrap_or(0),
    };
    let bytes = batch.saturating_mul(longest + MAX_RECORD_OVERHEAD);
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
