//! `stat`: offsets, files, queues, consumer lag and jobs.

use std::fs;
use std::io::{self, BufWriter, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::{Context, Result};
use serde::Serialize;
use uringlog::{Options, Store, WorkStats};

use super::read;
use crate::json;
use crate::terminal::table;
use crate::units::show_size;

#[derive(Serialize)]
struct Stat<'a> {
    min_offset: u64,
    max_offset: u64,
    segment_size: u64,
    undecided_transactions: u64,
    waiting_messages: u64,
    pending_erasures: u64,
    files: [Files; 3],
    queues: Vec<Queue<'a>>,
    groups: Vec<Group<'a>>,
    work_queues: Vec<Jobs<'a>>,
}

#[derive(Serialize)]
struct Files {
    dir: &'static str,
    count: u64,
    /// What they occupy, which for sparse files is less than their length.
    disk_bytes: u64,
}

#[derive(Serialize)]
struct Queue<'a> {
    topic: &'a str,
    queue: u32,
    min_offset: u64,
    max_offset: u64,
}

#[derive(Serialize)]
struct Group<'a> {
    group: &'a str,
    topic: &'a str,
    queue: u32,
    position: u64,
    lag: u64,
}

#[derive(Serialize)]
struct Jobs<'a> {
    group: &'a str,
    topic: &'a str,
    ready: u64,
    claimed: u64,
    delayed: u64,
    dead: u64,
    oldest_age_seconds: Option<f64>,
}

impl<'a> Jobs<'a> {
    fn of(stats: &'a WorkStats) -> Self {
        let &WorkStats { ref group, ref topic, ready, claimed, delayed, dead, oldest_age, .. } = stats;
        Self {
            group,
            topic,
            ready,
            claimed,
            delayed,
            dead,
            oldest_age_seconds: oldest_age.map(|age| age.as_secs_f64()),
        }
    }
}

pub fn prometheus(dir: &Path, options: Options) -> Result<()> {
    let store = read::open(dir, options)?;
    let text = store.to_prometheus(&[("store", &dir.to_string_lossy())])?;
    let (waiting_for_broker, _) = in_brokers_queues(&store)?;
    let mut out = BufWriter::new(io::stdout().lock());
    for line in text.lines() {
        match line.rsplit_once(' ').filter(|_| line.starts_with("uringlog_waiting_messages{")) {
            Some((name, ours)) => writeln!(out, "{name} {}", ours.parse::<u64>()? + waiting_for_broker)?,
            None => writeln!(out, "{line}")?,
        }
    }
    Ok(out.flush()?)
}

/// How many messages wait for their time, and how many for a decision, in a broker's own queues.
#[cfg(feature = "server")]
fn in_brokers_queues(store: &Store) -> Result<(u64, u64)> {
    Ok(store.brokers_work().count()?)
}

/// Without the server, those queues are topics like any other.
#[cfg(not(feature = "server"))]
fn in_brokers_queues(_: &Store) -> Result<(u64, u64)> {
    Ok((0, 0))
}

pub fn run(dir: &Path, as_json: bool, options: Options) -> Result<()> {
    let store = read::open(dir, options)?;
    let positions = store.positions()?;
    let queues = store.queues()?;
    let (waiting_for_broker, undecided_for_broker) = in_brokers_queues(&store)?;
    let work_queues = store.work_queues()?;
    let stats = store.stats();
    let stat = Stat {
        min_offset: stats.min_offset.0,
        max_offset: stats.written.0,
        segment_size: stats.segment_size,
        undecided_transactions: store.undecided()?.len() as u64 + undecided_for_broker,
        waiting_messages: stats.waiting + waiting_for_broker,
        pending_erasures: stats.pending_erasures,
        files: [Files::of(dir, "commitlog")?, Files::of(dir, "consumequeue")?, Files::of(dir, "index")?],
        queues: queues
            .iter()
            .map(|queue| Queue {
                topic: &queue.topic,
                queue: queue.queue,
                min_offset: queue.min_offset.0,
                max_offset: queue.max_offset.0,
            })
            .collect(),
        groups: positions
            .iter()
            .map(|saved| Group {
                group: &saved.group,
                topic: &saved.topic,
                queue: saved.queue,
                position: saved.position.0,
                lag: saved.lag,
            })
            .collect(),
        work_queues: work_queues.iter().map(Jobs::of).collect(),
    };
    let out = &mut io::stdout().lock();
    if as_json {
        json::write_line(out, &stat)?;
    } else {
        stat.write(out)?;
    }
    Ok(())
}

/// The space that one of a store's directories takes.
pub fn disk_bytes(store: &Path, dir: &'static str) -> Result<u64> {
    Ok(Files::of(store, dir)?.disk_bytes)
}

impl Files {
    fn of(store: &Path, dir: &'static str) -> Result<Self> {
        let mut files = Self { dir, count: 0, disk_bytes: 0 };
        let path = store.join(dir);
        files.add(&path).with_context(|| format!("cannot count the files in {}", path.display()))?;
        Ok(files)
    }

    /// Counts the files under `dir`. One that is deleted meanwhile is left out.
    fn add(&mut self, dir: &Path) -> io::Result<()> {
        for entry in unless_gone(fs::read_dir(dir))?.into_iter().flatten() {
            let entry = entry?;
            match unless_gone(entry.metadata())? {
                // A log that has a filesystem to itself lies beside this, which only root can read.
                Some(_) if entry.file_name() == "lost+found" => {}
                Some(meta) if meta.is_dir() => self.add(&entry.path())?,
                Some(meta) => {
                    self.count += 1;
                    self.disk_bytes += meta.blocks() * 512;
                }
                None => {}
            }
        }
        Ok(())
    }
}

fn unless_gone<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == io::ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

impl Stat<'_> {
    fn write(&self, out: &mut impl Write) -> io::Result<()> {
        let len = show_size(self.max_offset - self.min_offset);
        let segment = show_size(self.segment_size);
        writeln!(
            out,
            "log offsets {} to {}: {len} in segments of {segment}",
            self.min_offset, self.max_offset
        )?;
        writeln!(out, "undecided transactions: {}", self.undecided_transactions)?;
        writeln!(out, "messages that wait for their time: {}", self.waiting_messages)?;
        if self.pending_erasures > 0 {
            writeln!(out, "erasures that are not finished: {}", self.pending_erasures)?;
        }
        let files = self
            .files
            .iter()
            .map(|files| vec![files.dir.to_owned(), files.count.to_string(), show_size(files.disk_bytes)]);
        writeln!(out, "\n{}", table(&["directory", "files", "on disk"], files, |column| column > 0))?;
        let row = |names: &[&str], numbers: &[u64]| {
            names.iter().map(|name| name.to_string()).chain(numbers.iter().map(u64::to_string)).collect()
        };
        let queues = self.queues.iter().map(|it| {
            row(&[it.topic], &[it.queue.into(), it.min_offset, it.max_offset, it.max_offset - it.min_offset])
        });
        writeln!(
            out,
            "\n{}",
            table(&["topic", "queue", "min offset", "max offset", "messages"], queues, |column| column > 0)
        )?;
        if !self.groups.is_empty() {
            let groups = self
                .groups
                .iter()
                .map(|it| row(&[it.group, it.topic], &[it.queue.into(), it.position, it.lag]));
            writeln!(
                out,
                "\n{}",
                table(&["group", "topic", "queue", "position", "lag"], groups, |column| column > 1)
            )?;
        }
        if !self.work_queues.is_empty() {
            let jobs = self.work_queues.iter().map(|it| {
                let mut cells: Vec<String> =
                    row(&[it.group, it.topic], &[it.ready, it.claimed, it.delayed, it.dead]);
                cells.push(it.oldest_age_seconds.map_or("-".to_owned(), |age| format!("{age:.0} s")));
                cells
            });
            let headings = ["group", "topic", "ready jobs", "claimed", "delayed", "dead", "oldest"];
            writeln!(out, "\n{}", table(&headings, jobs, |column| column > 1))?;
        }
        Ok(())
    }
}
