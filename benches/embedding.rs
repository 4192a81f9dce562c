//! What an embedding service asks of the store, each beside its goal: `cargo bench --bench embedding`.

mod common;

use std::collections::VecDeque;
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::time::{Duration, Instant, SystemTime, UNIX_EPOCH};

use common::{Result, open, paired, report};
use tempfile::TempDir;
use uringlog::{Message, Options, Position, QueueOffset, Start, Store, Ticket};

const BODY: [u8; 1024] = [7; 1024];
const IN_FLIGHT: usize = 256;
/// The messages in one timed run of appends.
const RUN: usize = 50_000;
const MIB: f64 = (1 << 20) as f64;

fn main() -> Result {
    // This comes first, while the heap has no free space that it could use unseen.
    million_timers()?;
    tasks_under_back_pressure()?;
    positions()?;
    pipeline()?;
    lateness()?;
    small_stores()
}

/// A number from `/proc/self/status`.
fn status(name: &str) -> Result<f64> {
    let text = fs::read_to_string("/proc/self/status")?;
    let line = text.lines().find_map(|line| line.strip_prefix(name)).ok_or("no such line")?;
    Ok(line.trim_end_matches("kB").trim().parse()?)
}

fn now_ms() -> f64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_secs_f64() * 1000.0
}

/// Acknowledged appends a second, with `IN_FLIGHT` of them outstanding.
fn rate(mut append: impl FnMut() -> Result<Ticket>) -> Result<f64> {
    let began = Instant::now();
    let mut window = VecDeque::with_capacity(IN_FLIGHT);
    for _ in 0..RUN {
        if window.len() == IN_FLIGHT {
            window.pop_front().map(Ticket::wait).transpose()?;
        }
        window.push_back(append()?);
    }
    window.pop_back().map(Ticket::wait).transpose()?;
    Ok(RUN as f64 / began.elapsed().as_secs_f64())
}

fn plain_rate(store: &Store) -> Result<f64> {
    rate(|| Ok(store.append(Message::new("plain", &BODY))?))
}

fn million_timers() -> Result {
    const YEAR_MS: i64 = 365 * 24 * 3600 * 1000;
    let (waiting, _dir) = open(Options::default())?;
    let before = status("RssAnon:")?;
    let mut peak = before;
    for number in 0..1_000_000 {
        let due_ms = now_ms() as i64 + fastrand::i64(YEAR_MS / 365..YEAR_MS);
        drop(waiting.append(Message::new("timed", "a reminder").deliver_at_ms(due_ms))?);
        if number % 1000 == 0 {
            peak = peak.max(status("RssAnon:")?);
        }
    }
    // A checkpoint saves their snapshot within this time.
    for _ in 0..6000 {
        std::thread::sleep(Duration::from_millis(1));
        peak = peak.max(status("RssAnon:")?);
    }
    println!("a million waiting messages, peak heap in MiB: {:.1}; goal: under 64", (peak - before) / 1024.0);
    let (empty, _dir) = open(Options::default())?;
    report("appends beside them, as a share of those without", "1", |round| {
        paired(round, || plain_rate(&waiting), || plain_rate(&empty))
    })
}

fn tasks_under_back_pressure() -> Result {
    let (store, _dir) = open(Options::default().max_unsynced_bytes(16 << 10))?;
    // The kernel's workers for the ring count as threads of the process, and come and go by themselves.
    let threads = || -> Result<usize> {
        const IO_WORKER: u64 = 0x10;
        let flags = |stat: String| stat.rsplit(") ").next()?.split(' ').nth(6)?.parse::<u64>().ok();
        let tasks = fs::read_dir("/proc/self/task")?.flatten();
        let stats = tasks.flat_map(|task| fs::read_to_string(task.path().join("stat")));
        Ok(stats.filter_map(flags).filter(|flags| flags & IO_WORKER == 0).count())
    };
    let runtime = tokio::runtime::Runtime::new()?;
    let before = threads()?;
    let spawn = |store: Store| {
        runtime.spawn(async move {
            for _ in 0..20 {
                store.append_async(Message::new("t", &BODY)).await?.await?;
            }
            Ok::<(), uringlog::Error>(())
        })
    };
    let tasks: Vec<_> = (0..1000).map(|_| spawn(store.clone())).collect();
    let mut most = before;
    while !tasks.iter().all(|task| task.is_finished()) {
        most = most.max(threads()?);
        std::thread::sleep(Duration::from_millis(5));
    }
    for task in tasks {
        runtime.block_on(task)??;
    }
    println!("threads added by 1,000 tasks with {} stalls: {}; goal: 0", store.stats().stalls, most - before);
    Ok(())
}

fn positions() -> Result {
    let (store, _dir) = open(Options::default())?;
    report("milliseconds to save 20,000 new positions", "under 100", |round| {
        let groups: Vec<String> = (0..5000).map(|number| format!("group-{round}-{number}")).collect();
        let pairs = groups.iter().flat_map(|group| (0..4).map(move |queue| (group, queue)));
        let positions =
            Vec::from_iter(pairs.map(|(group, queue)| Position::new(group, "t", queue, QueueOffset(0))));
        let began = Instant::now();
        store.save_positions(&positions)?;
        Ok(began.elapsed().as_secs_f64() * 1000.0)
    })
}

/// Each input is read, and makes one atomic append of an output and a position.
fn pipeline() -> Result {
    let (store, _dir) = open(Options::default().segment_size(64 << 20).retention_bytes(256 << 20))?;
    let exactly_once = || {
        let mut inputs = store.subscribe("plain", Start::Latest)?;
        plain_rate(&store)?;
        rate(|| {
            let input = inputs.try_next()?.ok_or("an input is missing")?;
            Ok(store.append_atomic(&[Message::new("out", input.body())], &inputs.positions("pipeline"))?)
        })
    };
    report("an exactly-once pipeline, as a share of plain appends", "0.5", |round| {
        paired(round, exactly_once, || plain_rate(&store))
    })
}

/// From a message's time until a consumer holds it, with 1,000 a second falling due.
fn lateness() -> Result {
    let (store, _dir) = open(Options::default())?;
    let mut consumer = store.subscribe("timed", Start::Earliest)?.into_iter();
    report("timers' lateness at p99, in milliseconds", "at most 10", |_| {
        let first_ms = now_ms() as i64 + 100;
        for due_ms in first_ms..first_ms + 1000 {
            drop(store.append(Message::new("timed", &due_ms.to_be_bytes()).deliver_at_ms(due_ms))?);
        }
        let mut late = Vec::new();
        for record in consumer.by_ref().take(1000) {
            late.push(now_ms() - i64::from_be_bytes(record?.body().try_into()?) as f64);
        }
        late.sort_by(f64::total_cmp);
        Ok(late[989])
    })
}

fn small_stores() -> Result {
    fn disk_bytes(path: &Path) -> u64 {
        let within =
            fs::read_dir(path).into_iter().flatten().flatten().map(|entry| disk_bytes(&entry.path()));
        fs::metadata(path).map_or(0, |metadata| metadata.blocks() * 512) + within.sum::<u64>()
    }
    let with_one_message = |options: Options| -> Result<(Store, TempDir)> {
        let (store, dir) = open(options)?;
        store.append(Message::new("t", "x").key("k"))?.wait()?;
        Ok((store, dir))
    };
    let (store, dir) = with_one_message(Options::default())?;
    std::thread::sleep(Duration::from_secs(6));
    let when_open = disk_bytes(dir.path()) as f64 / MIB;
    store.close()?;
    let when_closed = disk_bytes(dir.path()) as f64 / MIB;
    println!(
        "a store of one message, in MiB: {when_open:.1} open, {when_closed:.1} closed; goal: under 64 and 4"
    );

    let began = Instant::now();
    for _ in 0..1000 {
        with_one_message(Options::for_tests())?.0.close()?;
    }
    println!("seconds for 1,000 temporary stores: {:.1}", began.elapsed().as_secs_f64());
    Ok(())
}
