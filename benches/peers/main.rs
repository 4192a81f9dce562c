//! One timed run of a Rust peer, or of uringlog reading a backlog. It prints its figures as one JSON object.
//!
//!     peers ENGINE NAME=VALUE...
//!
//! `load.rs` lists the names. A buffered run ends with a sync of the peer's files, inside the timed span.

mod backlog;
mod commit_log;
#[cfg(feature = "commonware")]
mod commonware;
#[cfg(any(feature = "commonware", feature = "rocksdb", feature = "sqlite", feature = "walrus"))]
mod group_commit;
mod load;
mod okay_wal;
mod raft_engine_log;
mod raft_log_wal;
#[cfg(feature = "rocksdb")]
mod rocks_db;
#[cfg(feature = "sqlite")]
mod sqlite;
#[cfg(feature = "walrus")]
mod walrus;

use std::error::Error;
use std::fs::{self, File};
use std::path::Path;
use std::sync::mpsc::{self, RecvTimeoutError};
use std::time::{Duration, Instant};
use std::{env, thread};

use load::Load;

type Failure = Box<dyn Error + Send + Sync>;

const RETENTION_INTERVAL: Duration = Duration::from_millis(10);

trait Peer: Sync {
    /// Appends until `end`, and returns how many messages were acknowledged. `thread` counts from 0.
    fn produce(&self, thread: usize, body: &[u8], end: Instant) -> Result<u64, Failure>;

    /// Deletes or recycles what lies beyond the retained size. It runs on a thread of its own.
    fn trim(&self) -> Result<(), Failure>;
}

fn open(engine: &str, load: &Load) -> Result<Box<dyn Peer>, Failure> {
    fs::create_dir_all(&load.dir)?;
    Ok(match engine {
        "commitlog" => Box::new(commit_log::Log::open(load)?),
        "okaywal" => Box::new(okay_wal::Log::open(load)?),
        "raft-engine" => Box::new(raft_engine_log::Log::open(load)?),
        "raft-log" => Box::new(raft_log_wal::Log::open(load)?),
        #[cfg(feature = "commonware")]
        "commonware" => commonware::open(load)?,
        #[cfg(feature = "rocksdb")]
        "rocksdb" => rocks_db::open(load)?,
        #[cfg(feature = "sqlite")]
        "sqlite" => sqlite::open(load)?,
        #[cfg(feature = "walrus")]
        // SAFETY: `main` opens the peer before it starts any thread.
        "walrus" => unsafe { walrus::open(load)? },
        _ => return Err(format!("the engine {engine} is unknown, or its feature is off").into()),
    })
}

/// Calls `append` until `end`, and returns the sum of what it returned. A buffered append is so short that the
/// clock is read only now and then.
fn repeat(
    durable: bool,
    end: Instant,
    mut append: impl FnMut() -> Result<u64, Failure>,
) -> Result<u64, Failure> {
    let mut count = 0;
    while Instant::now() < end {
        for _ in 0..if durable { 1 } else { 64 } {
            count += append()?;
        }
    }
    Ok(count)
}

/// Skips a file that has been deleted or renamed meanwhile.
fn sync_files(dir: &Path) -> Result<(), Failure> {
    for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
        if entry.path().is_dir() {
            sync_files(&entry.path())?;
        } else if let Ok(file) = File::open(entry.path()) {
            file.sync_data()?;
        }
    }
    Ok(())
}

/// Returns messages per second.
fn phase(peer: &dyn Peer, load: &Load, body: &[u8], length: Duration) -> Result<f64, Failure> {
    let start = Instant::now();
    let count = thread::scope(|scope| -> Result<u64, Failure> {
        let producers: Vec<_> =
            (0..load.threads).map(|id| scope.spawn(move || peer.produce(id, body, start + length))).collect();
        producers.into_iter().map(|producer| producer.join().map_err(|_| "a producer panicked")?).sum()
    })?;
    if !load.durable {
        sync_files(&load.dir)?;
    }
    Ok(count as f64 / start.elapsed().as_secs_f64())
}

fn measure(peer: &dyn Peer, load: &Load) -> Result<f64, Failure> {
    let mut body = vec![0; load.size];
    fastrand::fill(&mut body);
    thread::scope(|scope| {
        let (running, stopped) = mpsc::channel::<()>();
        let retention = scope.spawn(move || -> Result<(), Failure> {
            while load.retain > 0
                && stopped.recv_timeout(RETENTION_INTERVAL) == Err(RecvTimeoutError::Timeout)
            {
                peer.trim()?;
            }
            Ok(())
        });
        phase(peer, load, &body, load.warmup)?;
        let rate = phase(peer, load, &body, load.duration)?;
        drop(running);
        retention.join().map_err(|_| "retention panicked")??;
        Ok(rate)
    })
}

/// The space that the files take, which shows whether retention kept up.
fn stored_bytes(dir: &Path) -> Result<u64, Failure> {
    let size = |entry: fs::DirEntry| match entry.metadata() {
        Ok(found) if found.is_dir() => stored_bytes(&entry.path()),
        found => Ok(found.map_or(0, |found| found.len())),
    };
    fs::read_dir(dir)?.flatten().map(size).sum()
}

fn main() -> Result<(), Failure> {
    let mut arguments = env::args().skip(1);
    let engine = arguments.next().ok_or("usage: peers ENGINE NAME=VALUE...")?;
    let load = Load::parse(arguments)?;
    if engine == "backlog" {
        return backlog::run(&load.dir, load.read, load.segment);
    }
    let peer = open(&engine, &load)?;
    let rate = measure(&*peer, &load)?;
    println!("{{\"msgs_per_sec\":{rate},\"stored_bytes\":{}}}", stored_bytes(&load.dir)?);
    Ok(())
}
