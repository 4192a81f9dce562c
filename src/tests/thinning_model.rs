//! A model of topics that expire, are compacted and are erased, which is run against a store and against power cuts.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;
use std::sync::{Arc, Mutex};
use std::time::Duration;

use fastrand::Rng;

use super::crashes::assert_not_damage;
use super::model::{self, assert_sound};
use super::simulator::{Image, Promise, Simulator};
use super::support::*;
use crate::format::state::Change;
use crate::{
    Compression, ErrorKind, LogOffset, Message, Options, Position, QueueOffset, Record, Result, Start, Store,
    TopicSettings, Transaction,
};

const START_MS: i64 = 1_800_000_000_000;
const YEAR_MS: i64 = 366 * 24 * 3600 * 1000;
/// The clock moves in whole seconds, so no message is ever just at this age.
const AGE_MS: i64 = 2500;
const TOPICS: [&str; 4] = ["short", "kept", "table", "secret"];

#[derive(Clone, Debug, PartialEq)]
struct Sent {
    topic: &'static str,
    queue: u32,
    key: String,
    body: Vec<u8>,
}

impl Sent {
    /// `end` is the end of the log, which a secret tells in its key and its body.
    fn invent(rng: &mut Rng, end: u64) -> Self {
        let topic = match rng.u8(..20) {
            0 => "kept",
            1..3 => "secret",
            3..9 => "table",
            _ => "short",
        };
        let key = match topic {
            "secret" => format!("SECRET{end:010}"),
            // These are more keys than one pass of compaction takes.
            "table" if rng.bool() => format!("k{}", rng.u8(..70)),
            _ => format!("k{}", rng.u8(..4)),
        };
        let is_tombstone = topic == "table" && rng.u8(..5) == 0;
        let padding = vec![rng.u8(..); rng.usize(..if topic == "short" { 3000 } else { 900 })];
        let body = [key.as_bytes(), &rng.u64(..).to_be_bytes(), &padding].concat();
        Self { topic, queue: rng.u32(..2), key, body: if is_tombstone { Vec::new() } else { body } }
    }

    fn message(&self) -> Message<'_> {
        Message::new(self.topic, &self.body).queue(self.queue).key(&self.key)
    }
}

#[derive(Clone, Debug)]
enum Event {
    /// Messages that enter their queues, at this time. The first may commit a prepared one.
    Queued(Vec<Sent>, i64, Option<u64>),
    Prepared(Sent),
    RolledBack(u64),
    Timed,
    Cancelled(u64),
    Saved(u64),
    SecretDeleted,
}

/// Each event with the log offset of its append.
#[derive(Clone, Debug, Default)]
struct Model(Vec<(u64, Event)>);

/// A message in its queue.
struct Queued<'a> {
    sent: &'a Sent,
    queue_offset: u64,
    /// Its log offset, if it is the first of its append.
    offset: Option<u64>,
    may_be_read: bool,
}

fn set_topics(store: &Store) -> Result<()> {
    let age = Duration::from_millis(AGE_MS as u64);
    store.set_topic("short", TopicSettings::default().retention_age(age))?;
    store.set_topic("kept", TopicSettings::default().compress(Compression::Lz4))?;
    store.set_topic("table", TopicSettings::default().compact(true).tombstone_age(age))
}

/// The latest value of each key that has one.
fn table<'a>(changes: impl Iterator<Item = (&'a str, &'a [u8])>) -> BTreeMap<&'a str, &'a [u8]> {
    let mut table = BTreeMap::from_iter(changes);
    table.retain(|_, value| !value.is_empty());
    table
}

impl Model {
    fn undecided(&self) -> BTreeMap<u64, &Sent> {
        let mut undecided = BTreeMap::new();
        for (offset, event) in &self.0 {
            match event {
                Event::Prepared(sent) => undecided.insert(*offset, sent),
                Event::Queued(.., Some(prepared)) | Event::RolledBack(prepared) => undecided.remove(prepared),
                _ => None,
            };
        }
        undecided
    }

    fn timers(&self) -> BTreeSet<u64> {
        let mut timers = BTreeSet::new();
        for (offset, event) in &self.0 {
            match event {
                Event::Timed => timers.insert(*offset),
                Event::Cancelled(timer) => timers.remove(timer),
                _ => false,
            };
        }
        timers
    }

    /// In the order of the log.
    fn queued(&self, now_ms: i64) -> Vec<Queued<'_>> {
        let (mut queued, mut ends) = (Vec::<Queued>::new(), BTreeMap::<_, u64>::new());
        for (offset, event) in &self.0 {
            match event {
                Event::Queued(batch, stored_ms, _) => {
                    for (at, sent) in batch.iter().enumerate() {
                        let end = ends.entry((sent.topic, sent.queue)).or_default();
                        let may_be_read = sent.topic != "short" || now_ms - stored_ms < AGE_MS;
                        let offset = (at == 0).then_some(*offset);
                        queued.push(Queued { sent, queue_offset: *end, offset, may_be_read });
                        *end += 1;
                    }
                }
                Event::SecretDeleted => {
                    queued.iter_mut().for_each(|it| it.may_be_read &= it.sent.topic != "secret");
                }
                _ => {}
            }
        }
        queued
    }

    /// Makes one random append, and does not wait for it.
    fn append(&mut self, store: &Store, now_ms: i64, rng: &mut Rng) -> Result<()> {
        let end = store.stats().written.0;
        let invent = |rng: &mut Rng| Sent::invent(rng, end);
        let undecided = rng.choice(self.undecided()).map(|(offset, sent)| (offset, sent.clone()));
        let (ticket, event) = match (rng.u8(..40), undecided, rng.choice(self.timers())) {
            (0..3, ..) => {
                let sent = Sent { topic: "short", key: "k0".into(), body: vec![7; 200], queue: 0 };
                (store.prepare(sent.message())?, Event::Prepared(sent))
            }
            (3, Some((offset, sent)), _) => {
                (store.commit(LogOffset(offset))?, Event::Queued(vec![sent], now_ms, Some(offset)))
            }
            (4, Some((offset, _)), _) => (store.roll_back(LogOffset(offset))?, Event::RolledBack(offset)),
            (5 | 6, ..) => (
                store.append(Message::new("timed", "later").deliver_at_ms(START_MS + YEAR_MS))?,
                Event::Timed,
            ),
            (7, _, Some(timer)) => (store.cancel(LogOffset(timer))?, Event::Cancelled(timer)),
            (8 | 9, ..) => {
                let queued = self.queued(now_ms);
                let count = queued.iter().filter(|it| (it.sent.topic, it.sent.queue) == ("short", 0)).count();
                let position = rng.u64(..=count as u64);
                let saved = Position::new("g", "short", 0, QueueOffset(position));
                (store.append_atomic(&[], &[saved])?, Event::Saved(position))
            }
            (10..16, ..) => {
                let batch: Vec<Sent> = (0..rng.usize(2..4)).map(|_| invent(rng)).collect();
                let ticket = store.append_atomic(&Vec::from_iter(batch.iter().map(Sent::message)), &[])?;
                (ticket, Event::Queued(batch, now_ms, None))
            }
            _ => {
                let sent = invent(rng);
                (store.append(sent.message())?, Event::Queued(vec![sent], now_ms, None))
            }
        };
        self.0.push((ticket.offset().0, event));
        Ok(())
    }

    /// Erases the secrets. Returns the log offset before which they are gone.
    fn erase(&mut self, store: &Store) -> Result<u64> {
        let offset = store.append_change(Change::TopicDeleted { topic: "secret", before: None })?.offset().0;
        self.0.push((offset, Event::SecretDeleted));
        store.erase_topic("secret").map(|()| offset)
    }

    /// Panics unless every kind of read gives what is live, and nothing that has expired or is deleted.
    fn check(&self, store: &Store, now_ms: i64) {
        let queued = self.queued(now_ms);
        let same = |what: &str, topic: &str, records: Vec<Record>, pick: &dyn Fn(&Sent) -> bool| {
            let expected: Vec<&Queued> = queued
                .iter()
                .filter(|it| it.may_be_read && it.sent.topic == topic && pick(it.sent))
                .collect();
            let mut rest = expected.iter();
            for record in &records {
                let place = (record.queue(), record.queue_offset().0);
                // The log alone does not tell where a deleted topic's queues had got to.
                let found = rest.find(|it| match topic {
                    "secret" => it.sent.body == record.body(),
                    _ => (it.sent.queue, it.queue_offset) == place,
                });
                let found = found.unwrap_or_else(|| panic!("{what} of {topic} gives {place:?}"));
                assert_eq!(
                    (record.keys().next(), record.body()),
                    (Some(&*found.sent.key), &*found.sent.body)
                );
                assert!(found.offset.is_none_or(|offset| offset == record.offset().0));
            }
            if topic == "table" {
                let served = table(records.iter().map(|it| (it.keys().next().unwrap(), it.body())));
                assert!(served == table(expected.iter().map(|it| (&*it.sent.key, &*it.sent.body))), "{what}");
            } else {
                assert_eq!(records.len(), expected.len(), "{what} of {topic}");
            }
        };
        let is_queued = |record: &Record| record.transaction().is_queued();
        let scanned: Vec<Record> = store.scan_all().map(Result::unwrap).filter(is_queued).collect();
        for topic in TOPICS {
            same(
                "a scan",
                topic,
                scanned.iter().filter(|it| it.topic() == topic).cloned().collect(),
                &|_| true,
            );
            let mut read = Vec::new();
            for queue in 0..2 {
                let mut reader = store.reader(topic, queue, Start::Earliest).unwrap();
                read.extend(std::iter::from_fn(|| reader.try_next().unwrap()));
                let count =
                    queued.iter().filter(|it| (it.sent.topic, it.sent.queue) == (topic, queue)).count();
                assert!(
                    topic == "secret" || reader.position().0 == count as u64,
                    "the end of {topic}/{queue}"
                );
            }
            read.sort_by_key(Record::offset);
            same("a reader", topic, read, &|_| true);
            let found = store.find(topic, "k1", .., usize::MAX).unwrap();
            same("a lookup", topic, found.into_iter().filter(is_queued).collect(), &|sent| sent.key == "k1");
        }
        for it in queued.iter().filter(|it| it.sent.topic != "table") {
            let read = it.offset.map(|offset| store.read(LogOffset(offset)));
            assert!(read.is_none_or(|read| read.is_ok() == it.may_be_read), "a read at {:?}", it.offset);
        }
        let undecided = store.undecided().unwrap();
        assert!(
            undecided.iter().all(|it| it.transaction() == Transaction::Prepared && it.body() == [7; 200])
        );
        assert!(undecided.iter().map(|it| it.offset().0).eq(self.undecided().into_keys()), "undecided");
        let saved = self.0.iter().rev().find_map(|(_, event)| match event {
            Event::Saved(position) => Some(QueueOffset(*position)),
            _ => None,
        });
        assert_eq!(store.position("g", "short", 0).unwrap(), saved);
        assert_eq!(store.stats().waiting, self.timers().len() as u64);
    }

    /// Opens the store when every timer is due.
    fn check_later(&self, dir: &Path) {
        let store = Store::open(dir, Clock::attach(inspecting(), START_MS + 2 * YEAR_MS).0).unwrap();
        eventually("all timers are delivered", || store.stats().waiting == 0);
        store.flush().unwrap();
        assert_eq!(store.reader("timed", 0, Start::Latest).unwrap().position().0, self.timers().len() as u64);
        store.close().unwrap();
    }
}

fn assert_erased(files: &Snapshot, before: u64) {
    for (path, bytes) in files {
        for at in memchr::memmem::find_iter(bytes, "SECRET") {
            // A power cut can tear the digits of a later one.
            let end = bytes
                .get(at + 6..at + 16)
                .and_then(|digits| str::from_utf8(digits).ok()?.parse::<u64>().ok());
            assert!(end.is_none_or(|end| end >= before), "{} has a secret from {end:?}", path.display());
        }
    }
}

/// Once segments have been deleted, only the queues' files tell where those queues end that have nothing left.
fn remove_all_but_the_log(dir: &Path) {
    let is_whole = segment_path(dir, 0).exists();
    let stays =
        |name: &Path| name.starts_with("commitlog") || (name.starts_with("consumequeue") && !is_whole);
    for name in snapshot(dir).into_keys().filter(|name| !stays(name)) {
        std::fs::remove_file(dir.join(name)).unwrap();
    }
}

#[test]
fn topics_behave_as_the_model() {
    let thinned = Mutex::new(0);
    for_seeds("URINGLOG_MODEL_RUNS", 10, |rng| {
        let (dir, mut model, mut now_ms) = (tempfile::tempdir().unwrap(), Model::default(), START_MS);
        let (inspected, clock) = Clock::attach(tiny(), now_ms);
        let open = |rng: &mut Rng| {
            Store::open(dir.path(), Options { clock: inspected.clock.clone(), ..model::options(rng) })
                .unwrap()
        };
        let mut store = open(rng);
        let mut held: Vec<(Record, Vec<u8>)> = Vec::new();
        set_topics(&store).unwrap();
        for _ in 0..500 {
            let step = rng.u8(..100);
            if step < 20 {
                store.flush().unwrap();
            }
            match step {
                0..2 => model.check(&store, now_ms),
                2..8 => {
                    now_ms += 1000;
                    clock.set(now_ms);
                }
                8..11 => *thinned.lock().unwrap() += store.trim().unwrap().thinned,
                11 => {
                    let before = model.erase(&store).unwrap();
                    assert_erased(&snapshot(dir.path()), before);
                }
                12 => {
                    let record = rng.choice(store.scan_all().map(Result::unwrap).collect::<Vec<_>>());
                    held.extend(record.map(|record| (record.clone(), record.as_bytes().to_vec())));
                }
                13 => {
                    model.check(&Store::open_read_only(dir.path(), inspected.clone()).unwrap(), now_ms);
                    assert_sound(dir.path());
                }
                14 => {
                    let copy = tempfile::tempdir().unwrap();
                    store.backup(copy.path(), |_, _| {}).unwrap();
                    let deletion = model.0.iter().rfind(|(_, event)| matches!(event, Event::SecretDeleted));
                    assert_erased(&snapshot(copy.path()), deletion.map_or(0, |(offset, _)| *offset));
                    assert_sound(copy.path());
                    model.check(&Store::open(copy.path(), inspected.clone()).unwrap(), now_ms);
                    model.check_later(copy.path());
                }
                15..19 => {
                    store.close().unwrap();
                    assert_sound(dir.path());
                    match step {
                        15 => remove_all_but_the_log(dir.path()),
                        16 => _ = Store::repair(dir.path(), inspected.clone()).unwrap(),
                        _ => {}
                    }
                    store = open(rng);
                    assert!(step == 15 || !store.recovery().unwrap().rebuilt);
                    model.check(&store, now_ms);
                }
                _ => model.append(&store, now_ms, rng).unwrap(),
            }
        }
        store.flush().unwrap();
        model.check(&store, now_ms);
        store.close().unwrap();
        assert!(held.iter().all(|(record, bytes)| record.as_bytes() == bytes), "a held record has changed");
        model.check_later(dir.path());
    });
    assert!(thinned.into_inner().unwrap() > 0);
}

fn survivors(store: &Store, model: &Model, promise: Promise) -> Model {
    let end = store.recovery().map_or(store.stats().written, |recovery| recovery.end).0;
    let kept = model.0.partition_point(|(offset, _)| *offset < end);
    assert!(
        kept >= promise.acknowledged,
        "{} appends were acknowledged, but {kept} are there",
        promise.acknowledged
    );
    Model(model.0[..kept].to_vec())
}

/// Opens the store, works on it and closes it. It adds the model of this run to `runs`.
fn run_store(disk: &Arc<Simulator>, runs: &mut Vec<Model>, rng: &mut Rng, steps: usize) -> Result<()> {
    let promise = disk.state().promise;
    let (options, clock) = Clock::attach(model::options(rng), promise.now_ms);
    let earlier_images = disk.state().images.len();
    let store = Store::open(disk.store(), disk.attach(options))?;
    runs.push(survivors(&store, &runs[promise.run], promise));
    let (run, model) = (runs.len() - 1, runs.last_mut().unwrap());
    disk.state().promise = Promise { run, acknowledged: model.0.len(), ..promise };
    // The store may have appended by itself, at the offsets of appends that recovery has dropped.
    disk.state().images[earlier_images..].iter_mut().for_each(|image| image.promise.run = run);
    if run == 1 {
        set_topics(&store)?;
    }
    let mut step = || -> Result<()> {
        let now_ms = disk.state().promise.now_ms;
        model.append(&store, now_ms, rng)?;
        match rng.u8(..40) {
            0..5 => {
                store.flush()?;
                disk.state().promise.now_ms = now_ms + 1000;
                clock.set(now_ms + 1000);
            }
            5..9 => store.flush().and_then(|()| store.trim().map(drop))?,
            9 => {
                let before = model.erase(&store)?;
                disk.state().promise.erased_before = before;
            }
            _ => return Ok(()),
        }
        disk.state().promise.acknowledged = model.0.len();
        Ok(())
    };
    for _ in 0..steps {
        match step() {
            Err(error) if matches!(error.kind(), ErrorKind::Io | ErrorKind::NoSpace) => {}
            other => other?,
        }
    }
    store.close()
}

fn check_image(image: &Image, runs: &[Model], rebuilds: bool) {
    let (dir, promise) = (restore(&image.files), image.promise);
    let (path, model) = (dir.path().join("store"), &runs[promise.run]);
    let options = Clock::attach(inspecting(), promise.now_ms).0;
    let checked = std::panic::catch_unwind(std::panic::AssertUnwindSafe(|| {
        assert_erased(&image.files, promise.erased_before);
        let store = Store::open_read_only(&path, options.clone()).unwrap();
        survivors(&store, model, promise).check(&store, promise.now_ms);
        assert_sound(&path);
        let store = Store::open(&path, options.clone()).unwrap();
        let kept = survivors(&store, model, promise);
        kept.check(&store, promise.now_ms);
        store.trim().unwrap();
        assert_eq!(store.stats().pending_erasures, 0);
        kept.check(&store, promise.now_ms);
        store.close().unwrap();
        assert_sound(&path);
        if rebuilds {
            remove_all_but_the_log(&path);
            kept.check(&Store::open(&path, options.clone()).unwrap(), promise.now_ms);
        }
        kept.check_later(&path);
    }));
    assert!(checked.is_ok(), "after a power cut during {}", image.during);
}

#[test]
fn a_power_cut_loses_no_live_message_and_brings_back_no_erased_one() {
    let counts = Mutex::new([0, 0]);
    for_seeds("URINGLOG_CRASH_RUNS", 4, |rng| {
        let mut runs = vec![Model::default()];
        let first =
            Simulator::new(&Snapshot::new(), rng.u64(..), Promise { now_ms: START_MS, ..Promise::default() });
        run_store(&first, &mut runs, rng, 20).unwrap();
        first.cut_power();
        let Image { mut files, mut promise, .. } = first.state().images.remove(0);
        for _ in 0..3 {
            let disk = Simulator::new(&files, rng.u64(..), promise);
            disk.state().image_one_in = 120;
            // The first run meets an error or a kill, and leaves its page cache to the second.
            match rng.u8(..3) {
                0 => disk.state().kill_at = rng.u64(1..800),
                kind => {
                    disk.state().fail =
                        Some((rng.u64(1..800), [libc::EIO, libc::ENOSPC][usize::from(kind - 1)]))
                }
            }
            assert_not_damage(run_store(&disk, &mut runs, rng, 50));
            disk.state().kill_at = u64::MAX;
            disk.state().fail = None;
            run_store(&disk, &mut runs, rng, 50).unwrap();
            disk.cut_power();
            let mut images = std::mem::take(&mut disk.state().images);
            images.iter().for_each(|image| check_image(image, &runs, rng.bool()));
            let counts = &mut *counts.lock().unwrap();
            counts[0] += images.len() as u64;
            counts[1] += disk.state().seen.thinned;
            Image { files, promise, .. } = images.swap_remove(rng.usize(..images.len()));
        }
    });
    let [images, thinned] = counts.into_inner().unwrap();
    assert!(thinned > 0);
    println!("{images} simulated power cuts, around {thinned} thinnings");
}
