//! The floor: what the device gives a log that grows, with no store on top.
//!
//! Each window of messages is one durable `O_DIRECT` write into blocks that are allocated and not yet
//! written. Devices differ in whether `O_DSYNC` or a sync after the write is faster, so both are tried.
//! Nothing is encoded, indexed or handed to another thread. For a window of one message the blocks
//! are written beforehand, as a store does for a lone producer.

use std::fs::{File, OpenOptions};
use std::os::unix::fs::{FileExt, OpenOptionsExt};
use std::path::Path;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use memmap2::{Advice, MmapMut};
use rustix::fs::FallocateFlags;
use rustix::process::{Resource, getrlimit};
use serde::Serialize;

use super::ratio::{Ratio, SAME};
use crate::load::{Interrupt, Report, StoreDir, Workload};
use crate::spread::Spread;

const BLOCK: u64 = 4096;
/// Each way is tried for this time or half of `--duration`, or when its file is full.
const MAX_TIME: Duration = Duration::from_millis(500);
const MAX_FILE: u64 = 1536 << 20;
/// The size of a file whose blocks are written beforehand, unless its messages are large.
const PREWRITTEN_FILE: u64 = 32 << 20;
/// A larger window takes several writes, so that the buffer stays small and Ctrl-C is seen soon.
const MAX_WRITE: u64 = 64 << 20;
/// The kernel backs only whole, aligned ranges of this size with huge pages.
const HUGE_PAGE: u64 = 2 << 20;

#[derive(Debug, Serialize)]
pub struct Floor {
    /// Of the faster way.
    pub msgs_per_sec: Spread,
    /// The same for each round.
    pub rounds: Vec<f64>,
    /// The throughput of a write that a sync follows, over that of a write with `O_DSYNC`.
    pub sync_after_write: Ratio,
    /// The messages that all producers together may have in flight.
    pub window: u64,
    /// The bytes of log that one message took in the runs.
    pub record_bytes: u64,
    /// The new bytes in each write.
    pub write_bytes: u64,
    /// Whether the blocks were written beforehand.
    pub prewritten: bool,
}

impl Floor {
    /// Whether that is worth a strategy's runs. They will show what it gains.
    pub fn prefers_sync_after_write(&self) -> bool {
        self.sync_after_write.median > SAME * SAME
    }
}

/// Measures the floor once in each round.
#[derive(Debug)]
pub struct Probe {
    window: u64,
    record_bytes: u64,
    length: Duration,
    /// The messages per second of each round so far, with a sync after each write and with `O_DSYNC`.
    rates: Vec<(f64, f64)>,
}

impl Probe {
    /// Takes the size of a record from runs of the workload. `None` if they appended nothing.
    pub fn new<'a>(workload: &Workload, reports: impl Iterator<Item = &'a Report>) -> Option<Self> {
        let mut log_bytes = 0;
        let mut messages = 0;
        for report in reports {
            log_bytes += report.log_bytes;
            messages += report.outcome.messages;
        }
        let record_bytes = log_bytes.checked_div(messages)?.max(1);
        Some(Self {
            window: workload.window(),
            record_bytes,
            length: (workload.duration() / 2).min(MAX_TIME),
            rates: Vec::new(),
        })
    }

    /// Runs one round in a scratch directory under `parent`. A round that Ctrl-C cuts short does not count.
    pub fn measure(&mut self, parent: &Path, interrupt: &Interrupt) -> Result<()> {
        // The two ways take turns at going first.
        let syncs_first = self.rates.len().is_multiple_of(2);
        let first = self.rate(parent, syncs_first, interrupt)?;
        if let Some((first, second)) = first.zip(self.rate(parent, !syncs_first, interrupt)?) {
            self.rates.push(if syncs_first { (first, second) } else { (second, first) });
        }
        Ok(())
    }

    fn rate(&self, parent: &Path, syncs_after_write: bool, interrupt: &Interrupt) -> Result<Option<f64>> {
        // Dropping this deletes the file, on every way out.
        let scratch = StoreDir::scratch(parent)?;
        let write_bytes = self.write_bytes();
        let size = self.file_size(scratch.budget);
        ensure!(write_bytes <= size, "there is no room for a write of {write_bytes} bytes");
        let file =
            allocate(&scratch.path.join("floor"), size, if syncs_after_write { 0 } else { libc::O_DSYNC })?;
        let buffer = random_buffer(write_bytes + 2 * BLOCK)?;
        if self.is_prewritten() {
            for offset in (0..size).step_by(buffer.len()) {
                if interrupt.happened() {
                    return Ok(None);
                }
                let len = buffer.len().min((size - offset) as usize);
                file.write_all_at(&buffer[..len], offset).context("a direct write failed")?;
            }
        }
        file.sync_all().context("cannot sync its file")?;

        let began = Instant::now();
        let mut tail = 0;
        while tail + write_bytes <= size {
            if interrupt.happened() {
                return Ok(None);
            }
            // Direct writes take whole blocks, so the block that holds the tail is written again.
            let start = tail - tail % BLOCK;
            tail += write_bytes;
            let len = tail.next_multiple_of(BLOCK) - start;
            file.write_all_at(&buffer[..len as usize], start).context("a direct write failed")?;
            if syncs_after_write {
                file.sync_data().context("a sync failed")?;
            }
            if began.elapsed() >= self.length {
                break;
            }
        }
        Ok(Some(tail as f64 / self.record_bytes as f64 / began.elapsed().as_secs_f64()))
    }

    /// `None` if no round has ended.
    pub fn floor(&self) -> Option<Floor> {
        let sync_after_write = Ratio::of_pairs(self.rates.iter().copied())?;
        let faster = |rates: &(f64, f64)| if sync_after_write.median > 1.0 { rates.0 } else { rates.1 };
        let rounds: Vec<f64> = self.rates.iter().map(faster).collect();
        Some(Floor {
            msgs_per_sec: Spread::of(rounds.iter().copied()),
            rounds,
            sync_after_write,
            window: self.window,
            record_bytes: self.record_bytes,
            write_bytes: self.write_bytes(),
            prewritten: self.is_prewritten(),
        })
    }

    fn write_bytes(&self) -> u64 {
        self.window.saturating_mul(self.record_bytes).min(MAX_WRITE)
    }

    fn is_prewritten(&self) -> bool {
        self.window == 1
    }

    /// The size of the file, in whole blocks and within `budget`.
    fn file_size(&self, budget: u64) -> u64 {
        let wanted =
            if self.is_prewritten() { PREWRITTEN_FILE.max(4 * self.write_bytes()) } else { MAX_FILE };
        // A file above the process's limit would raise SIGXFSZ.
        let allowed = getrlimit(Resource::Fsize).current.unwrap_or(u64::MAX);
        let size = wanted.min(budget).min(allowed);
        size - size % BLOCK
    }
}

/// Creates a file for direct writes, with these further flags and with `size` bytes allocated.
fn allocate(path: &Path, size: u64, flags: i32) -> Result<File> {
    let file = OpenOptions::new()
        .write(true)
        .create_new(true)
        .custom_flags(libc::O_DIRECT | flags)
        .open(path)
        .context("cannot open a file with O_DIRECT")?;
    rustix::fs::fallocate(&file, FallocateFlags::empty(), 0, size)
        .with_context(|| format!("cannot allocate {size} bytes"))?;
    Ok(file)
}

/// At least `len` bytes that cannot be compressed, aligned for direct writes.
fn random_buffer(len: u64) -> Result<MmapMut> {
    let len = len.next_multiple_of(HUGE_PAGE) + HUGE_PAGE;
    let mut buffer = MmapMut::map_anon(len as usize).context("cannot allocate a buffer")?;
    // Huge pages make a direct write cheaper to set up. It works without them too.
    let _ = buffer.advise(Advice::HugePage);
    fastrand::Rng::new().fill(&mut buffer);
    Ok(buffer)
}

#[test]
fn the_file_and_the_writes_are_bounded() {
    let probe = |window: u64| Probe { window, record_bytes: 1160, length: MAX_TIME, rates: Vec::new() };
    assert_eq!(probe(256).file_size(u64::MAX), MAX_FILE);
    assert_eq!(probe(256).file_size(10_000), 2 * BLOCK);
    assert_eq!(probe(1).file_size(u64::MAX), PREWRITTEN_FILE);
    assert_eq!(probe(1 << 32).write_bytes(), MAX_WRITE);
}
