//! Thinning and compression: `cargo bench --bench thinning`. It needs about 3 GiB of free disk space.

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

type Part = fn() -> Result;

const MIB: u64 = 1 << 20;
const BODY: [u8; 1024] = [7; 1024];
/// How long appends are timed. Thinning a log of `LARGE` bytes beside them takes longer.
const RUN: Duration = Duration::from_millis(500);
const LARGE: u64 = 640 * MIB;

/// The arguments may name the parts to run.
fn main() -> Result {
    let names: Vec<String> = std::env::args().skip(1).filter(|name| !name.starts_with('-')).collect();
    let parts: [(&str, Part); 4] = [
        ("space", space_and_time),
        ("beside", || [1, 256].into_iter().try_for_each(beside_thinning)),
        ("steady", steady_state),
        ("compression", || [Compression::Lz4, Compression::Zstd].into_iter().try_for_each(compression)),
    ];
    let is_wanted = |part: &str| names.is_empty() || names.iter().any(|name| name == part);
    parts.into_iter().filter(|(part, _)| is_wanted(part)).try_for_each(|(_, run)| run())
}

fn space_and_time() -> Result {
    report("the share of a store's space that comes back, with one message in 100 kept", "0.85", |_| {
        let (store, dir) = filled(2 * LARGE)?;
        let before = space(dir.path())?;
        thin(&store)?;
        Ok(1.0 - space(dir.path())? / before)
    })?;
    report("the time to thin ten times the log, as a multiple", "about 10", |round| {
        paired(round, || thin(&filled(LARGE)?.0), || thin(&filled(LARGE / 10)?.0))
    })
}

/// One message of this topic, and 99 clicks.
fn mix(rare_topic: &str) -> Vec<Message<'_>> {
    (0..100).map(|at| Message::new(if at == 0 { rare_topic } else { "clicks" }, &BODY)).collect()
}

fn filled(len: u64) -> Result<(Store, TempDir)> {
    let (store, dir) = open(Options::default().segment_size(16 * MIB))?;
    for message in mix("audit").into_iter().cycle().take_while(|_| store.stats().written.0 < len) {
        drop(store.append(message)?);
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

/// Appends these messages in turn for `RUN`. Gives the acknowledged appends a second, and the p99 of their times.
fn load(store: &Store, messages: &[Message<'_>], in_flight: usize) -> Result<[f64; 2]> {
    let mut times = Histogram::<u64>::new(3)?;
    let mut window: VecDeque<(Instant, Ticket)> = VecDeque::new();
    let began = Instant::now();
    for message in messages.iter().cycle().take_while(|_| began.elapsed() < RUN) {
        window.push_back((Instant::now(), store.append(message.clone())?));
        if window.len() == in_flight
            && let Some((sent, ticket)) = window.pop_front()
        {
            ticket.wait()?;
            times.record(sent.elapsed().as_nanos() as u64)?;
        }
    }
    Ok([times.len() as f64 / began.elapsed().as_secs_f64(), times.value_at_quantile(0.99) as f64])
}

/// Each round times appends before the store thins its backlog by itself, during that, and after it.
fn beside_thinning(in_flight: usize) -> Result {
    let messages = [Message::new("load", &BODY)];
    let mut p99s = Vec::new();
    report(&format!("appends beside thinning, {in_flight} in flight: share of their rate"), "0.9", |_| {
        let (store, dir) = filled(LARGE)?;
        let is_thinned = |start: u64| {
            let segment = dir.path().join(format!("commitlog/{start:020}"));
            fs::metadata(segment).is_ok_and(|segment| segment.blocks() * 512 < 8 * MIB)
        };
        let before = load(&store, &messages, in_flight)?;
        store.set_topic("clicks", TopicSettings::default().retention_age(Duration::from_millis(1)))?;
        while !is_thinned(0) {
            thread::sleep(Duration::from_millis(1));
        }
        let during = load(&store, &messages, in_flight)?;
        if is_thinned(LARGE - 32 * MIB) {
            return Err("thinning has ended before the appends".into());
        }
        store.trim()?;
        let after = load(&store, &messages, in_flight)?;
        let [rate, p99] = [0, 1].map(|at| 2.0 * during[at] / (before[at] + after[at]));
        p99s.push(p99);
        Ok(rate)
    })?;
    report("  and their p99, as a multiple", "2 at most", |round| Ok(p99s[round]))
}

/// The thinner must keep up with appends at full speed, of which it keeps one in 100. The other store deletes its segments whole.
fn steady_state() -> Result {
    let rate = |rare_topic: &str| -> Result<f64> {
        let (store, _dir) = open(Options::default().segment_size(16 * MIB))?;
        store.set_topic("clicks", TopicSettings::default().retention_age(Duration::from_millis(1)))?;
        let messages = mix(rare_topic);
        load(&store, &messages, 256)?;
        Ok(load(&store, &messages, 256)?[0])
    };
    report(
        "appends that are thinned as fast as they come, 256 in flight: share of their rate",
        "0.9",
        |round| paired(round, || rate("audit"), || rate("clicks")),
    )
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
    let orders = Vec::from_iter(orders.iter().map(|order| Message::new("load", order)));
    let rate = |codec: Compression| -> Result<f64> {
        let (store, _dir) = open(Options::default())?;
        store.set_topic("load", TopicSettings::default().compress(codec))?;
        load(&store, &orders, 256)?;
        Ok(load(&store, &orders, 256)?[0])
    };
    println!("JSON of 4 KiB, not packed: {:.0} MiB a second", rate(Compression::None)? / 256.0);
    report(&format!("  with {codec}, as a multiple"), "1.5, where the disk is the limit", |round| {
        paired(round, || rate(codec), || rate(Compression::None))
    })
}
