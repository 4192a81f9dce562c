//! A plain in-memory model of the store, and a seeded workload that is run against both.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use fastrand::Rng;

use super::state_model::{Event, GROUPS, PRODUCERS, StateModel, TIMED};
use super::support::*;
use crate::{
    ErrorKind, Flush, LogOffset, Message, Options, Position, QueueOffset, Record, Result, Start, Store,
    Ticket, Transaction, Warm, WritePath,
};

// `Aa` and `BB` have the same hash, as topics, tags and keys.
const TOPICS: [&str; 3] = ["Aa", "BB", "rare"];
const TAGS: [&str; 4] = ["", "Aa", "BB", "paid"];
pub const KEYS: [&str; 5] = ["Aa", "BB", "k1", "k2", "键"];

/// A message that was appended, and where it went.
#[derive(Clone, Debug, PartialEq)]
pub struct Sent {
    pub offset: u64,
    pub queue_offset: u64,
    topic: &'static str,
    queue: u32,
    tag: &'static str,
    keys: Vec<&'static str>,
    body: Vec<u8>,
    transaction: Transaction,
    /// Whether the next message is of the same batch.
    pub batch_goes_on: bool,
}

impl Sent {
    fn invent((topic, queue): (&'static str, u32), rng: &mut Rng) -> Self {
        let mut body = vec![0; if rng.bool() { rng.usize(..40) } else { rng.usize(..1200) }];
        rng.fill(&mut body);
        let (tag, keys) =
            (rng.choice(TAGS).unwrap(), (0..rng.usize(..4)).map(|_| rng.choice(KEYS).unwrap()).collect());
        Self {
            offset: 0,
            queue_offset: 0,
            topic,
            queue,
            tag,
            keys,
            body,
            transaction: Transaction::None,
            batch_goes_on: false,
        }
    }

    fn message(&self) -> Message<'_> {
        self.keys
            .iter()
            .fold(Message::new(self.topic, &self.body).queue(self.queue).tag(self.tag), |message, key| {
                message.key(key)
            })
    }

    /// Keeps the model from deciding this message, if it is a prepared one.
    pub fn forget_transaction(&mut self) {
        if self.transaction == Transaction::Prepared {
            self.transaction = Transaction::RolledBack(Transaction::ELSEWHERE);
        }
    }

    pub fn is(&self, record: &Record) -> bool {
        (record.offset().0, record.queue_offset().0, record.topic(), record.queue())
            == (self.offset, self.queue_offset, self.topic, self.queue)
            && (record.body(), record.tag().unwrap_or(""), record.transaction())
                == (&self.body[..], self.tag, self.transaction)
            && record.keys().eq(self.keys.iter().copied())
    }
}

#[derive(Clone, Debug, Default)]
pub struct Model {
    /// Every record, the expired ones too.
    pub log: Vec<Sent>,
    pub state: StateModel,
}

/// Small files and frequent checkpoints, so that a short run meets every boundary.
pub fn options(rng: &mut Rng) -> Options {
    let options = tiny()
        .flush(*rng.choice(Flush::ALL).unwrap())
        .write_path(*rng.choice(WritePath::ALL).unwrap())
        .warm(*rng.choice(Warm::ALL).unwrap())
        .recycle(rng.bool())
        .sync_after_write(rng.bool())
        .max_message_size(4000)
        .index_slots(rng.choice([1, 7, 3000]).unwrap());
    Options {
        checkpoint_bytes: rng.choice([3000, 20_000, 1 << 30]).unwrap(),
        pending_limit: rng.choice([8, 1000]).unwrap(),
        overlap_bytes: rng.choice([300, 2000, 1 << 20]).unwrap(),
        cache_size: rng.choice([None, Some(0), Some(SEGMENT)]).unwrap(),
        ..options
    }
}

impl Model {
    fn undecided(&self) -> BTreeSet<u64> {
        let mut undecided = BTreeSet::new();
        for sent in &self.log {
            match sent.transaction {
                Transaction::Prepared => undecided.insert(sent.offset),
                Transaction::Committed(prepared) | Transaction::RolledBack(prepared) => {
                    undecided.remove(&prepared.0)
                }
                Transaction::None => false,
            };
        }
        undecided
    }

    fn queues(&self) -> BTreeMap<(&str, u32), Vec<&Sent>> {
        let mut queues = BTreeMap::<_, Vec<_>>::new();
        for sent in self.log.iter().filter(|sent| sent.transaction.is_queued()) {
            queues.entry((sent.topic, sent.queue)).or_default().push(sent);
        }
        queues
    }

    pub fn queued(&self, topic: &str, queue: u32) -> u64 {
        self.log
            .iter()
            .filter(|sent| sent.transaction.is_queued() && (sent.topic, sent.queue) == (topic, queue))
            .count() as u64
    }

    fn use_every_queue(&mut self, store: &Store, rng: &mut Rng) {
        for address in TOPICS.into_iter().flat_map(|topic| [(topic, 0), (topic, 1)]) {
            let sent = Sent::invent(address, rng);
            let offset = store.append(sent.message()).unwrap().wait().unwrap().offset;
            self.add(vec![sent], offset.0);
        }
    }

    /// Rolls back every undecided transaction.
    pub fn decide_all(&mut self, store: &Store) {
        for prepared in self.undecided() {
            let offset = store.roll_back(LogOffset(prepared)).unwrap().offset().0;
            let before = self.log.iter().find(|sent| sent.offset == prepared).unwrap().clone();
            let transaction = Transaction::RolledBack(LogOffset(prepared));
            self.log.push(Sent {
                offset,
                transaction,
                tag: "",
                keys: Vec::new(),
                body: Vec::new(),
                ..before
            });
        }
    }

    /// As [`append`](Self::append), but some appends change the tables.
    pub fn append_or_change(&mut self, store: &Store, rng: &mut Rng) -> Result<Ticket> {
        match rng.u8(..8) {
            0 => self.state.append(store, rng),
            1 => self.append_atomic(store, rng),
            _ => self.append(store, rng),
        }
    }

    /// Appends to several queues, with a number and a position.
    fn append_atomic(&mut self, store: &Store, rng: &mut Rng) -> Result<Ticket> {
        let address = |rng: &mut Rng| (rng.choice(TOPICS).unwrap(), rng.u32(..2));
        let (topic, queue) = address(rng);
        let (group, position) = (rng.choice(GROUPS).unwrap(), rng.u64(..=self.queued(topic, queue)));
        let producer = rng.choice(PRODUCERS).unwrap();
        let sequence = self.state.last_of(producer).map_or(0, |last| last.0 + rng.u64(1..3));
        let count = rng.usize(1..4);
        let sent: Vec<Sent> = (1..=count)
            .map(|at| Sent { batch_goes_on: at < count, ..Sent::invent(address(rng), rng) })
            .collect();
        let mut messages: Vec<Message> = sent.iter().map(Sent::message).collect();
        let queue_offset = self.queued(sent[0].topic, sent[0].queue);
        messages[0] =
            messages[0].clone().numbered(producer, sequence).expect_offset(QueueOffset(queue_offset));
        let ticket =
            store.append_atomic(&messages, &[Position::new(group, topic, queue, QueueOffset(position))])?;
        let offset = ticket.offset().0;
        self.state.0.push((offset, Event::Saved { group, topic, queue, position }));
        self.state.0.push((offset, Event::Numbered { producer, sequence, queue_offset }));
        self.add(sent, offset);
        Ok(ticket)
    }

    /// Makes one random append: a message, a batch, or a step of a transaction.
    pub fn append(&mut self, store: &Store, rng: &mut Rng) -> Result<Ticket> {
        let (topic, queue) = (TOPICS[if rng.u8(..30) == 0 { 2 } else { rng.usize(..2) }], rng.u32(..2));
        let invent = |rng: &mut Rng| Sent::invent((topic, queue), rng);
        let mut sent = vec![invent(rng)];
        let prepared =
            self.undecided().first().and_then(|&offset| self.log.iter().find(|sent| sent.offset == offset));
        let ticket = match (rng.u8(..12), prepared) {
            (0, _) => {
                sent[0].transaction = Transaction::Prepared;
                store.prepare(sent[0].message())
            }
            (1, Some(prepared)) => {
                sent[0] = Sent {
                    transaction: Transaction::Committed(LogOffset(prepared.offset)),
                    ..prepared.clone()
                };
                store.commit(LogOffset(prepared.offset))
            }
            (2, Some(prepared)) => {
                let transaction = Transaction::RolledBack(LogOffset(prepared.offset));
                sent[0] = Sent { transaction, tag: "", keys: vec![], body: vec![], ..prepared.clone() };
                store.roll_back(LogOffset(prepared.offset))
            }
            (3 | 4, _) => {
                sent.splice(..0, (0..rng.usize(1..4)).map(|_| Sent { batch_goes_on: true, ..invent(rng) }));
                store.append_batch(&sent.iter().map(Sent::message).collect::<Vec<_>>())
            }
            _ => store.append(sent[0].message()),
        }?;
        self.add(sent, ticket.offset().0);
        Ok(ticket)
    }

    fn add(&mut self, sent: Vec<Sent>, mut offset: u64) {
        for mut sent in sent {
            (sent.offset, sent.queue_offset) =
                (offset, if sent.transaction.is_queued() { self.queued(sent.topic, sent.queue) } else { 0 });
            offset +=
                crate::format::encode::RecordEncoder::new(&sent.message(), &store_host(), sent.batch_goes_on)
                    .size as u64;
            self.log.push(sent);
        }
    }

    /// Whether a store has let nothing go from this log offset on, but what was deleted.
    pub fn is_whole_from(&self, from: u64, store: &Store) -> bool {
        let stays = |sent: &&Sent| sent.offset >= from.max(self.state.deleted_before(sent.topic));
        self.log.iter().filter(stays).all(|sent| sent.offset >= kept_from(store, sent.topic))
    }

    /// Panics unless the store serves exactly the model: by scan, by queue, by tag and by key.
    pub fn check(&self, store: &Store) {
        let scanned: Vec<Record> =
            store.scan_all().map(Result::unwrap).filter(|record| record.topic() != TIMED).collect();
        let undecided = self.undecided();
        let is_live = |sent: &Sent| {
            sent.offset >= self.state.deleted_before(sent.topic)
                && (sent.offset >= kept_from(store, sent.topic) || undecided.contains(&sent.offset))
        };
        let same = |what: &str, records: &[Record], expected: &mut dyn Iterator<Item = &Sent>| {
            let expected: Vec<_> = expected.filter(|sent| is_live(sent)).collect();
            let offsets: Vec<_> = records.iter().map(|record| record.offset().0).collect();
            assert_eq!(offsets, expected.iter().map(|sent| sent.offset).collect::<Vec<_>>(), "{what}");
            assert!(expected.iter().zip(records).all(|(sent, record)| sent.is(record)), "{what}");
        };
        same("scan", &scanned, &mut self.log.iter());

        let mut bounds = Vec::new();
        for ((topic, queue), sent) in self.queues() {
            let (min, max) = (sent.iter().filter(|sent| !is_live(sent)).count() as u64, sent.len() as u64);
            if sent.last().unwrap().offset >= self.state.deleted_before(topic) {
                bounds.push((topic.to_owned(), queue, min, max));
            }
            let read = |filter: &str| {
                let reader = store.reader(topic, queue, Start::Earliest).unwrap();
                reader.with_filter(filter.parse().unwrap()).next_batch(usize::MAX, usize::MAX).unwrap()
            };
            same(topic, &read("*"), &mut sent.iter().copied());
            same(
                "tags",
                &read("Aa || paid"),
                &mut sent.iter().copied().filter(|sent| matches!(sent.tag, "Aa" | "paid")),
            );
            for outside in min.checked_sub(1).into_iter().chain([max + 1]) {
                let error = store.reader(topic, queue, Start::At(QueueOffset(outside))).unwrap_err();
                assert_eq!(
                    (error.kind(), error.bounds()),
                    (ErrorKind::OutOfRange, Some(QueueOffset(min)..QueueOffset(max)))
                );
            }
        }
        let queues = store
            .queues()
            .unwrap()
            .into_iter()
            .filter(|info| info.topic != TIMED)
            .map(|info| (info.topic, info.queue, info.min_offset.0, info.max_offset.0));
        assert_eq!(queues.collect::<Vec<_>>(), bounds);

        for (topic, key) in TOPICS.into_iter().flat_map(|topic| KEYS.map(|key| (topic, key))) {
            let found = store.find(topic, key, .., usize::MAX).unwrap();
            same(
                &format!("key {key} of {topic}"),
                &found,
                &mut self.log.iter().filter(|sent| sent.topic == topic && sent.keys.contains(&key)),
            );
        }
        let undecided: BTreeSet<u64> =
            store.undecided().unwrap().iter().map(|record| record.offset().0).collect();
        assert_eq!(undecided, self.undecided());
        self.state.check(store, |offset| {
            let from = &self.log[self.log.partition_point(|sent| sent.offset < offset)..];
            let count = from.iter().position(|sent| !sent.batch_goes_on).unwrap() + 1;
            from[..count].iter().map(Sent::message).collect()
        });
    }
}

/// Before this offset, only a topic's undecided transactions stay.
fn kept_from(store: &Store, topic: &str) -> u64 {
    let state = store.source().state();
    let thinning = state.thinning();
    thinning.forced_before.max(thinning.expired_before(topic)).max(state.log().segments.start())
}

fn store_host() -> std::net::SocketAddr {
    Options::default().store_host
}

pub fn assert_sound(dir: &Path) {
    let problems = Store::verify(dir, tiny(), |_, _| {}).unwrap().problems;
    assert!(problems.is_empty(), "{}", problems[0]);
}

#[test]
fn the_store_behaves_as_the_model() {
    for_seeds("URINGLOG_MODEL_RUNS", 20, |rng| {
        let (dir, mut model) = (tempfile::tempdir().unwrap(), Model::default());
        let mut store = Store::open(dir.path(), options(rng)).unwrap();
        for _ in 0..400 {
            match rng.u8(..100) {
                0..3 => model.check(&store),
                3..5 => {
                    let wanted = rng.u64(..=store.stats().written.0);
                    let trimmed = store.trim_before(LogOffset(wanted)).unwrap();
                    assert!(
                        model.undecided().first().is_none_or(|&prepared| prepared >= trimmed.min_offset.0)
                    );
                    assert!(trimmed.held_by.is_some() || trimmed.min_offset.0 + SEGMENT >= wanted);
                }
                5..7 => {
                    store.close().unwrap();
                    assert_sound(dir.path());
                    store = Store::open(dir.path(), options(rng)).unwrap();
                    assert!(!store.recovery().unwrap().rebuilt);
                }
                7 => {
                    store.flush().unwrap();
                    model.check(&Store::open_read_only(dir.path(), tiny()).unwrap());
                    assert_sound(dir.path());
                }
                8 if rng.bool() => {
                    let copy = tempfile::tempdir().unwrap();
                    store.flush().unwrap();
                    store.backup(copy.path(), |_, _| {}).unwrap();
                    model.check(&Store::open(copy.path(), tiny()).unwrap());
                    model.state.check_later(copy.path());
                }
                8 => {
                    // Only the log is left to tell the state. It says neither where the queues of a deleted topic
                    // had got to, nor how far it was trimmed around a transaction.
                    model.use_every_queue(&store, rng);
                    let trimmed_to = kept_from(&store, "Aa");
                    if trimmed_to > store.stats().min_offset.0 {
                        model.decide_all(&store);
                        store.trim_before(LogOffset(trimmed_to)).unwrap();
                    }
                    store.close().unwrap();
                    for (name, _) in snapshot(dir.path()) {
                        if name.to_string_lossy().starts_with("uringlog.") || name.starts_with("index") {
                            std::fs::remove_file(dir.path().join(name)).unwrap();
                        }
                    }
                    store = Store::open(dir.path(), options(rng)).unwrap();
                    model.check(&store);
                }
                _ => _ = model.append_or_change(&store, rng).unwrap().wait().unwrap(),
            }
        }
        model.check(&store);
        store.close().unwrap();
        model.state.check_later(dir.path());
    });
}
