//! Thinning and compression: `cargo bench --bench thinning`. It needs about 2 GiB of free disk space.

mod common;

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::thread;
use std::time::{Duration, Instant};

use common::{Result, open, paired, report};
use hdrhistogram::Histogram;
use tempfile::TempDir;
use uringlog::{Compression, Message, Options, Store, Ticket, TopicSettings};

const MIB: u64 = 1 << 20;
const BODY: [u8; 1024] = [7; 1024];
/// How long appends are timed. Thinning a log of `LARGE` bytes beside them takes longer.
const RUN: Duration = Duration::from_millis(300);
const LARGE: u64 = 640 * MIB;

fn main() -> Result {
    report("the share of the space that comes back, with one message in 100 kept", "0.85", |_| {
        let (store, dir) = filled(LARGE / 4)?;
        let before = space(dir.path())?;
        thin(&store)?;
        Ok(1.0 - space(dir.path())? / before)
    })?;
    report("the time to thin ten times the log, as a multiple", "about 10", |round| {
        paired(round, || thin(&filled(LARGE)?.0), || thin(&filled(LARGE / 10)?.0))
    })?;
    for in_flight in [1, 256] {
        beside_thinning(in_flight)?;
    }
    [Compression::Lz4, Compression::Zstd].into_iter().try_for_each(compression)
}

/// A store in which one message in 100 is of the topic `audit`, and the others are of `clicks`.
fn filled(len: u64) -> Result<(Store, TempDir)> {
    let (store, dir) = open(Options::default().segment_size(16 * MIB))?;
    let topics = (0..100).map(|at| if at == 0 { "audit" } else { "clicks" }).cycle();
    for topic in topics.take_while(|_| store.stats().written.0 < len) {
        drop(store.append(Message::new(topic, &BODY))?);
    }
    store.trim()?;
    // A message is given a moment beyond its age.
    thread::sleep(Duration::from_millis(200));
    Ok((store, dir))
}

/// Lets the clicks expire, and says how many seconds it took to get their space back.
fn thin(store: &Store) -> Result<f64> {
    let began = Instant::now();
    store.set_topic("clicks", TopicSettings::default().retention_age(Duration::from_millis(1)))?;
    store.trim()?;
    Ok(began.elapsed().as_secs_f64())
}

/// The disk space of a directory and all that is in it.
fn space(path: &Path) -> Result<f64> {
    let mut bytes = fs::metadata(path)?.blocks() as f64 * 512.0;
    for entry in fs::read_dir(path).into_iter().flatten() {
        // A freed segment can go meanwhile.
        bytes += space(&entry?.path()).unwrap_or(0.0);
    }
    Ok(bytes)
}

/// Appends these bodies in turn while `goes_on`. Gives the acknowledged appends a second, and the p99 of their times.
fn load(store: &Store, bodies: &[Vec<u8>], in_flight: usize, goes_on: impl Fn() -> bool) -> Result<[f64; 2]> {
    let mut times = Histogram::<u64>::new(3)?;
    let mut window: VecDeque<(Instant, Ticket)> = VecDeque::new();
    let began = Instant::now();
    for body in bodies.iter().cycle().take_while(|_| goes_on()) {
        window.push_back((Instant::now(), store.append(Message::new("load", body))?));
        if window.len() == in_flight
            && let Some((sent, ticket)) = window.pop_front()
        {
            ticket.wait()?;
            times.record(sent.elapsed().as_nanos() as u64)?;
        }
    }
    Ok([times.len() as f64 / began.elapsed().as_secs_f64(), times.value_at_quantile(0.99) as f64])
}

fn timed_load(store: &Store, bodies: &[Vec<u8>], in_flight: usize) -> Result<[f64; 2]> {
    let began = Instant::now();
    load(store, bodies, in_flight, || began.elapsed() < RUN)
}

/// Each round times appends before the store thins its backlog by itself, during that, and after it.
fn beside_thinning(in_flight: usize) -> Result {
    let bodies = [BODY.to_vec()];
    let mut p99s = Vec::new();
    report(&format!("appends beside thinning, {in_flight} in flight: share of their rate"), "0.9", |_| {
        let (store, dir) = filled(LARGE)?;
        let is_thinned = |start: u64| {
            let segment = dir.path().join(format!("commitlog/{start:020}"));
            fs::metadata(segment).is_ok_and(|segment| segment.blocks() * 512 < 8 * MIB)
        };
        let before = timed_load(&store, &bodies, in_flight)?;
        store.set_topic("clicks", TopicSettings::default().retention_age(Duration::from_millis(1)))?;
        while !is_thinned(0) {
            thread::sleep(Duration::from_millis(1));
        }
        let began = Instant::now();
        let during = thread::scope(|scope| {
            let watcher = scope.spawn(|| {
                while began.elapsed() < RUN && !is_thinned(LARGE - 32 * MIB) {
                    thread::sleep(Duration::from_millis(10));
                }
            });
            load(&store, &bodies, in_flight, || !watcher.is_finished())
        })?;
        store.trim()?;
        let after = timed_load(&store, &bodies, in_flight)?;
        let [rate, p99] = [0, 1].map(|at| 2.0 * during[at] / (before[at] + after[at]));
        p99s.push(p99);
        Ok(rate)
    })?;
    report("  and their p99, as a multiple", "2 at most", |round| Ok(p99s[round]))
}

/// An order of about 4 KiB.
fn order() -> Vec<u8> {
    let mut text = format!(r#"{{"order":"{:032x}","lines":["#, fastrand::u128(..));
    while text.len() < 4000 {
        let state = ["ordered", "packed", "shipped"][fastrand::usize(..3)];
        let [item, count, cents] = [1_000_000, 9, 20_000].map(|end| fastrand::u32(1..end));
        text += &format!(
            r#"{{"item":{item},"quantity":{count},"price_cents":{cents},"currency":"EUR","state":"{state}","gift":false}},"#
        );
    }
    (text + "null]}").into_bytes()
}

fn compression(codec: Compression) -> Result {
    let orders: Vec<Vec<u8>> = (0..1000).map(|_| order()).collect();
    let rate = |codec: Compression| -> Result<f64> {
        let (store, _dir) = open(Options::default())?;
        store.set_topic("load", TopicSettings::default().compress(codec))?;
        timed_load(&store, &orders, 256)?;
        Ok(timed_load(&store, &orders, 256)?[0])
    };
    println!("JSON of 4 KiB, not packed: {:.0} MiB a second", rate(Compression::None)? / 256.0);
    report(&format!("  with {codec}, as a multiple"), "1.5, where the disk is the limit", |round| {
        paired(round, || rate(codec), || rate(Compression::None))
    })
}
