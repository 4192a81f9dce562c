//! The generated messages. Each follows from its producer and number, so it can be checked when read back.

use uringlog::{Message, Record};

use super::Workload;

const TAG: &str = "load";

#[derive(Clone, Debug)]
pub struct Messages {
    topics: Vec<String>,
    queues: u64,
    size: usize,
    /// Random words. Each body adds a different number to all of them, so no two bodies share any.
    noise: Vec<u64>,
    body: Vec<u8>,
    key: [u8; 16],
}

impl Messages {
    pub fn new(workload: &Workload) -> Self {
        let words = workload.size.div_ceil(8) as usize;
        let mut random = fastrand::Rng::with_seed(workload.size);
        Self {
            topics: (0..workload.topics).map(|topic| format!("bench-{topic}")).collect(),
            queues: workload.queues.into(),
            size: workload.size as usize,
            noise: (0..words).map(|_| random.u64(..)).collect(),
            body: vec![0; words * 8],
            key: [0; 16],
        }
    }

    pub fn queue_count(&self) -> u64 {
        self.topics.len() as u64 * self.queues
    }

    /// The topic and queue of the `slot`th queue, counting round and round.
    pub fn address(&self, slot: u64) -> (&str, u32) {
        let slot = slot % self.queue_count();
        (&self.topics[(slot / self.queues) as usize], (slot % self.queues) as u32)
    }

    pub fn make(&mut self, producer: u32, number: u64) -> Message<'_> {
        let (topic, queue, key, body) = self.parts(producer, number);
        Message::new(topic, body).queue(queue).tag(TAG).key(key)
    }

    /// The producer and number of a record, if it is exactly what `make` gives for them.
    pub fn identify(&mut self, record: &Record) -> Option<(u32, u64)> {
        let identity = u64::from_str_radix(record.keys().next()?, 16).ok()?;
        let (producer, number) = ((identity >> 48) as u32, identity & ((1 << 48) - 1));
        let (topic, queue, _, body) = self.parts(producer, number);
        let same =
            (record.topic(), record.queue(), record.tag(), record.body()) == (topic, queue, Some(TAG), body);
        same.then_some((producer, number))
    }

    fn parts(&mut self, producer: u32, number: u64) -> (&str, u32, &str, &[u8]) {
        let identity = u64::from(producer) << 48 | number;
        let salt = fastrand::Rng::with_seed(identity).u64(..);
        for (bytes, word) in self.body.as_chunks_mut().0.iter_mut().zip(&self.noise) {
            *bytes = word.wrapping_add(salt).to_le_bytes();
        }
        self.key = std::array::from_fn(|at| b"0123456789abcdef"[(identity >> (60 - 4 * at)) as usize & 15]);
        let (topic, queue) = self.address(u64::from(producer) + number);
        (topic, queue, str::from_utf8(&self.key).unwrap_or_default(), &self.body[..self.size])
    }
}
