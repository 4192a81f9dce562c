//! uringlog's side, with no option set but those for retention.

use std::path::Path;
use std::sync::mpsc;
use std::time::{Duration, Instant};
use std::{fs, thread};

use uringlog::{Message, Options, Store, Ticket, WorkOptions, WorkQueue};

use crate::{BODY, IN_FLIGHT, ROUNDS, Result, WORKERS, rate, report};

/// The segments are small enough for retention to be reusing them once the warm-up is over.
fn open(dir: &Path, segment_mib: u64) -> Result<(Store, WorkQueue)> {
    let store =
        Store::open(dir, Options::default().segment_size(segment_mib << 20).retention_consumed(true))?;
    let queue = store.work_queue("workers", "jobs", WorkOptions::default())?;
    Ok((store, queue))
}

fn enqueue(store: &Store, topic: &str) -> Result<usize> {
    let tickets: Vec<Ticket> =
        (0..IN_FLIGHT).map(|_| store.append(Message::new(topic, &BODY))).collect::<uringlog::Result<_>>()?;
    tickets.into_iter().try_for_each(|ticket| ticket.wait().map(drop))?;
    Ok(IN_FLIGHT)
}

pub fn plain(dir: &Path) -> Result<f64> {
    let store = Store::open(dir, Options::default().segment_size(16 << 20).retention_bytes(32 << 20))?;
    rate(|| enqueue(&store, "plain"), || Ok(0), 0)
}

/// A worker does not wait for its acknowledgement, which shares the sync of its next claim.
pub fn jobs(dir: &Path, count: usize) -> Result<f64> {
    let (store, queue) = open(dir, if count == 1 { 2 } else { 16 })?;
    let work = || {
        let jobs = queue.claim_many(count, Duration::from_millis(20))?;
        let finished = jobs.len();
        if finished > 0 {
            drop(queue.ack_all(jobs, &[])?);
        }
        Ok(finished)
    };
    rate(|| enqueue(&store, "jobs"), work, WORKERS)
}

/// The p99 in microseconds, from a lone append's acknowledgement until one of the idle workers has the job. Without
/// `to_worker`, it is that of the append itself.
pub fn wake_up(dir: &Path, to_worker: bool) -> Result<f64> {
    let (store, queue) = open(dir, 16)?;
    let (sender, arrivals) = mpsc::channel();
    thread::scope(|scope| {
        for _ in 0..if to_worker { WORKERS } else { 0 } {
            scope.spawn(|| {
                while let Ok(job) = queue.claim() {
                    let arrived = Instant::now();
                    let _ = job.ack().and_then(Ticket::wait);
                    let _ = sender.send(arrived);
                }
            });
        }
        let once = |_| -> Result<Duration> {
            thread::sleep(Duration::from_micros(500));
            let began = Instant::now();
            store.append(Message::new("jobs", &BODY))?.wait()?;
            let acknowledged = Instant::now();
            Ok(if to_worker {
                arrivals.recv()?.saturating_duration_since(acknowledged)
            } else {
                acknowledged - began
            })
        };
        let times: Result<Vec<Duration>> = (0..1000).map(once).collect();
        store.close()?;
        let mut times = times?;
        times.sort_unstable();
        Ok(times[989].as_secs_f64() * 1e6)
    })
}

fn heap_mib() -> Result<f64> {
    let status = fs::read_to_string("/proc/self/status")?;
    let kib = status.split_whitespace().skip_while(|word| *word != "RssAnon:").nth(1).ok_or("no RssAnon")?;
    Ok(kib.parse::<f64>()? / 1024.0)
}

/// The heap with a million jobs waiting and 100,000 claimed, and the time of a claim there beside that in a small queue.
pub fn beside_a_backlog(dir: &Path) -> Result {
    let before = heap_mib()?;
    let mut peak = before;
    let mut filled = |name: &str, waiting: usize, claimed: usize| -> Result<_> {
        let store = Store::open(dir.join(name), Options::default())?;
        let queue =
            store.work_queue("workers", "jobs", WorkOptions::default().lease(Duration::from_secs(3600)))?;
        for _ in 0..(waiting + claimed).div_ceil(IN_FLIGHT) {
            enqueue(&store, "jobs")?;
            peak = peak.max(heap_mib()?);
        }
        let mut held = Vec::new();
        while held.len() < claimed {
            held.append(&mut queue.claim_many(1000, Duration::ZERO)?);
        }
        // A checkpoint saves their snapshot within this time.
        for _ in 0..claimed / 16 {
            thread::sleep(Duration::from_millis(1));
            peak = peak.max(heap_mib()?);
        }
        Ok((store, queue, held))
    };
    let large = filled("large", 1_000_000, 100_000)?;
    let small = filled("small", 4000, 0)?;
    report("Peak heap in MiB with a million jobs waiting and 100,000 in hand", [peak - before]);
    let time = |queue: &WorkQueue| -> Result<f64> {
        let began = Instant::now();
        for _ in 0..500 {
            queue.claim()?.ack()?.wait()?;
        }
        Ok(began.elapsed().as_secs_f64())
    };
    let ratios: Result<Vec<f64>> = (0..ROUNDS).map(|_| Ok(time(&large.1)? / time(&small.1)?)).collect();
    report("The time of a claim there, over that in a small queue", ratios?);
    large.0.close()?;
    small.0.close()?;
    drop((large, small));
    Ok(fs::remove_dir_all(dir)?)
}
