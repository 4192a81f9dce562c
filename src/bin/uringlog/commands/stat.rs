//! `stat`: offsets, files, queues and consumer lag.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::Path;

use anyhow::Result;
use serde::Serialize;
use uringlog::Options;

use super::read;
use crate::json;
use crate::terminal::table;
use crate::units::show_size;

#[derive(Serialize)]
struct Stat<'a> {
    min_offset: u64,
    max_offset: u64,
    segment_size: u64,
    undecided_transactions: usize,
    waiting_messages: u64,
    files: [Files; 3],
    queues: Vec<Queue<'a>>,
    groups: Vec<Group<'a>>,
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

pub fn prometheus(dir: &Path, options: Options) -> Result<()> {
    let text = read::open(dir, options)?.to_prometheus(&[("store", &dir.to_string_lossy())])?;
    Ok(io::stdout().write_all(text.as_bytes())?)
}

pub fn run(dir: &Path, as_json: bool, options: Options) -> Result<()> {
    let store = read::open(dir, options)?;
    let positions = store.positions()?;
    let queues = store.queues()?;
    let stats = store.stats();
    let stat = Stat {
        min_offset: stats.min_offset.0,
        max_offset: stats.written.0,
        segment_size: stats.segment_size,
        undecided_transactions: store.undecided()?.len(),
        waiting_messages: stats.waiting,
        files: ["commitlog", "consumequeue", "index"].map(|name| {
            let mut files = Files { dir: name, count: 0, disk_bytes: 0 };
            files.add(&dir.join(name));
            files
        }),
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
    };
    let out = &mut io::stdout().lock();
    if as_json {
        json::write_line(out, &stat)?;
    } else {
        stat.write(out)?;
    }
    Ok(())
}

impl Files {
    /// Counts the files under `dir`. One that cannot be read, or is deleted meanwhile, is left out.
    fn add(&mut self, dir: &Path) {
        for entry in fs::read_dir(dir).into_iter().flatten().flatten() {
            match entry.metadata() {
                Ok(meta) if meta.is_dir() => self.add(&entry.path()),
                Ok(meta) => {
                    self.count += 1;
                    self.disk_bytes += meta.blocks() * 512;
                }
                Err(_) => {}
            }
        }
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
        Ok(())
    }
}
