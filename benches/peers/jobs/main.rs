//! The work queue's figures in one process, as a Markdown table. It takes a directory that it may make and delete.
//!
//!     jobs DIR

mod ours;
mod sqlite;

use std::error::Error;
use std::path::Path;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, fs, thread};

type Result<T = ()> = std::result::Result<T, Box<dyn Error + Send + Sync>>;

const ROUNDS: usize = 7;
const WORKERS: usize = 16;
/// The producer has this many jobs on their way to the disk.
const IN_FLIGHT: usize = 256;
/// It pauses while this many are unfinished, so that the workers' rate is the whole's.
const MAX_BACKLOG: u64 = 4096;
const WARMUP: Duration = Duration::from_millis(700);
const TIMED: Duration = Duration::from_millis(700);
const BODY: [u8; 1024] = [7; 1024];

/// Repeats `enqueue` on one thread and `work` on each worker's. Each says how many jobs it has durably added or finished.
/// Returns how many were finished in a second.
fn rate(
    enqueue: impl Fn() -> Result<usize> + Sync,
    work: impl Fn() -> Result<usize> + Sync,
    workers: usize,
) -> Result<f64> {
    let (added, finished) = (AtomicU64::new(0), AtomicU64::new(0));
    let end = Instant::now() + WARMUP + TIMED;
    let repeat = |step: &dyn Fn() -> Result<usize>, count: &AtomicU64| -> Result {
        while Instant::now() < end {
            count.fetch_add(step()? as u64, Ordering::Relaxed);
        }
        Ok(())
    };
    let enqueue_if_room = || {
        if workers > 0 && added.load(Ordering::Relaxed) >= finished.load(Ordering::Relaxed) + MAX_BACKLOG {
            thread::sleep(Duration::from_micros(500));
            return Ok(0);
        }
        enqueue()
    };
    let counted = if workers > 0 { &finished } else { &added };
    thread::scope(|scope| {
        let mut threads = vec![scope.spawn(|| repeat(&enqueue_if_room, &added))];
        threads.extend((0..workers).map(|_| scope.spawn(|| repeat(&work, &finished))));
        thread::sleep(WARMUP);
        let (began, before) = (Instant::now(), counted.load(Ordering::Relaxed));
        thread::sleep(end.saturating_duration_since(began));
        let rate = (counted.load(Ordering::Relaxed) - before) as f64 / began.elapsed().as_secs_f64();
        threads.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?)?;
        Ok(rate)
    })
}

/// Prints the median of some figures, with their quartiles.
fn report(what: &str, figures: impl IntoIterator<Item = f64>) {
    let mut figures = Vec::from_iter(figures);
    figures.sort_by(f64::total_cmp);
    let [low, median, high] = [1, 2, 3].map(|quarter| figures[((figures.len() - 1) * quarter + 2) / 4]);
    let digits = if median < 100.0 { 2 } else { 0 };
    println!("| {what} | {median:.digits$} | {low:.digits$} to {high:.digits$} |");
}

type Run<'a> = (&'a str, &'a dyn Fn(&Path) -> Result<f64>);

/// Runs each once in every round, in an empty directory, and reverses their order in every other. Prints their figures, and
/// the first one's over each of the others'.
fn paired(dir: &Path, title: &str, runs: &[Run<'_>]) -> Result {
    let mut figures = vec![Vec::new(); runs.len()];
    for round in 0..ROUNDS {
        for turn in 0..runs.len() {
            let at = if round.is_multiple_of(2) { turn } else { runs.len() - 1 - turn };
            fs::create_dir(dir)?;
            figures[at].push(runs[at].1(dir)?);
            fs::remove_dir_all(dir)?;
        }
    }
    for ((name, _), own) in runs.iter().zip(&figures) {
        report(&format!("{title}: {name}"), own.iter().copied());
    }
    for ((name, _), theirs) in runs.iter().zip(&figures).skip(1) {
        report(
            &format!("{title}: {} over {name}", runs[0].0),
            figures[0].iter().zip(theirs).map(|(a, b)| a / b),
        );
    }
    Ok(())
}

fn main() -> Result {
    let dir = env::args().nth(1).ok_or("usage: jobs DIR")?;
    let dir = Path::new(&dir);
    println!("| Figure | Median | Quartiles |\n|---|--:|--:|");
    // This comes first, while the heap has no free space that it could use unseen.
    ours::beside_a_backlog(dir)?;
    for count in [1, 16, 64] {
        let runs: [Run<'_>; 4] = [
            ("uringlog", &|dir| ours::jobs(dir, count)),
            ("plain appends", &ours::plain),
            ("SQLite, pages of 4 KiB", &|dir| sqlite::jobs(dir, count, 4096)),
            ("SQLite, pages of 16 KiB", &|dir| sqlite::jobs(dir, count, 16384)),
        ];
        paired(dir, &format!("Jobs a second, {count} in each claim"), &runs)?;
    }
    let runs: [Run<'_>; 2] = [
        ("to an idle worker", &|dir| ours::wake_up(dir, true)),
        ("one sync", &|dir| ours::wake_up(dir, false)),
    ];
    paired(dir, "Microseconds at p99", &runs)
}
