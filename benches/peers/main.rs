//! One timed run of a peer, or of the floor. It prints messages per second as one JSON object.
//!
//!     peers ENGINE DIR durable|buffered SIZE THREADS SECONDS SEGMENT-SIZE
//!     peers backlog DIR MESSAGES SEGMENT-SIZE
//!
//! Every thread blocks on each append. A buffered run ends with a sync of its files, inside the timed span.

mod backlog;

use std::error::Error;
use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::sync::Mutex;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, Instant};
use std::{env, thread};

use protobuf::well_known_types::BytesValue;

type Failure = Box<dyn Error + Send + Sync>;
/// Takes the thread's number, the message's number within that thread, and the body.
type Append = Box<dyn Fn(u64, u64, &[u8]) -> Result<(), Failure> + Sync>;

const WARM_UP: Duration = Duration::from_millis(500);
/// The pre-written file that the floor goes round in.
const FLOOR_FILE: u64 = 64 << 20;

const SEQUENTIAL_FILE: u64 = 1 << 30;

/// A raft-engine entry whose first eight bytes are its index.
struct Indexed;

impl raft_engine::MessageExt for Indexed {
    type Entry = BytesValue;

    fn index(entry: &BytesValue) -> u64 {
        entry.value.first_chunk().map_or(0, |index| u64::from_le_bytes(*index))
    }
}

fn open(engine: &str, dir: &Path, durable: bool, size: u64, segment: u64) -> Result<Append, Failure> {
    Ok(match engine {
        "raft-engine" => {
            let dir = dir.display().to_string();
            let off = raft_engine::ReadableSize(0);
            let engine = raft_engine::Engine::open(raft_engine::Config {
                dir,
                batch_compression_threshold: off,
                target_file_size: raft_engine::ReadableSize(segment),
                ..Default::default()
            })?;
            Box::new(move |thread, number, body| {
                let mut entry = BytesValue { value: body.to_vec(), ..BytesValue::default() };
                entry.value[..8].copy_from_slice(&(number + 1).to_le_bytes());
                let mut batch = raft_engine::LogBatch::default();
                batch.add_entries::<Indexed>(thread + 1, &[entry])?;
                Ok(engine.write(&mut batch, durable).map(drop)?)
            })
        }
        // With its defaults it recycles small files once they are checkpointed, which here discards them.
        "okaywal" => {
            let log = okaywal::Configuration::default_for(dir).open(okaywal::LogVoid)?;
            Box::new(move |_, _, body| {
                let mut entry = log.begin_entry()?;
                entry.write_chunk(body)?;
                Ok(entry.commit().map(drop)?)
            })
        }
        "commitlog" => {
            let mut options = commitlog::LogOptions::new(dir);
            options.segment_max_bytes(segment as usize);
            let log = Mutex::new(commitlog::CommitLog::new(options)?);
            Box::new(move |_, _, body| {
                Ok(log
                    .lock()
                    .map_err(|_| "poisoned")?
                    .append_msg(body)
                    .map(drop)
                    .map_err(|error| error.to_string())?)
            })
        }
        // Durable: pwrite and fdatasync over blocks written beforehand. Buffered: a plain sequential write.
        "floor" => {
            let file = File::create(dir.join("floor"))?;
            if durable {
                (0..FLOOR_FILE).step_by(64 << 10).try_for_each(|at| file.write_all_at(&[0; 64 << 10], at))?;
                file.sync_all()?;
            }
            Box::new(move |_, number, body| {
                file.write_all_at(
                    body,
                    number % (if durable { FLOOR_FILE } else { SEQUENTIAL_FILE } / size) * size,
                )?;
                // A sequential write is synced as it goes, or it would measure the memory.
                if durable || ((number + 1) * size).is_multiple_of(128 << 20) {
                    file.sync_data()?;
                }
                // As under retention, so that the kernel can reuse memory here too.
                if !durable && number % (SEQUENTIAL_FILE / size) == SEQUENTIAL_FILE / size - 1 {
                    file.set_len(0)?;
                }
                Ok(())
            })
        }
        _ => return Err(format!("unknown engine {engine}").into()),
    })
}

fn main() -> Result<(), Failure> {
    let arguments: Vec<String> = env::args().skip(1).collect();
    if let [command, dir, count, segment] = &arguments[..]
        && command == "backlog"
    {
        return backlog::run(dir.as_ref(), count.parse()?, segment.parse()?);
    }
    let [engine, dir, mode, size, threads, seconds, segment] = &arguments[..] else {
        return Err("see the top of main.rs".into());
    };
    let (dir, size, threads): (&Path, usize, u64) = (dir.as_ref(), size.parse()?, threads.parse()?);
    fs::create_dir_all(dir)?;
    let append = open(engine, dir, mode == "durable", size as u64, segment.parse()?)?;
    let mut body = vec![0; size];
    fastrand::fill(&mut body);

    let sent: Vec<AtomicU64> = (0..threads).map(|_| AtomicU64::new(0)).collect();
    let phase = |length: Duration| -> Result<f64, Failure> {
        let total = || sent.iter().map(|count| count.load(Ordering::Relaxed)).sum::<u64>();
        let (start, before) = (Instant::now(), total());
        let produce = |thread: u64, count: &AtomicU64| -> Result<(), Failure> {
            while start.elapsed() < length {
                append(thread, count.fetch_add(1, Ordering::Relaxed), &body)?;
            }
            Ok(())
        };
        thread::scope(|scope| {
            let running: Vec<_> =
                (0..).zip(&sent).map(|(thread, count)| scope.spawn(move || produce(thread, count))).collect();
            running.into_iter().try_for_each(|thread| thread.join().map_err(|_| "a thread panicked")?)
        })?;
        // A file that okaywal has renamed meanwhile is durable in any case.
        for file in fs::read_dir(dir)?.flatten().filter_map(|entry| File::open(entry.path()).ok()) {
            file.sync_data()?;
        }
        Ok((total() - before) as f64 / start.elapsed().as_secs_f64())
    };
    phase(WARM_UP)?;
    println!("{{\"msgs_per_sec\":{}}}", phase(Duration::from_secs_f64(seconds.parse()?))?);
    Ok(())
}
