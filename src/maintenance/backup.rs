//! Copying a store that is in use.
//!
//! The log is copied, with each queue's next offset, the tables and the positions' files. The copy builds its own queues and
//! index when it is first opened, which also checks every record.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::consumer::Source;
use crate::derived::{Checkpoint, Checkpointer, PositionFiles, TABLES};
use crate::format::names::offset_name;
use crate::io::{Access, Disk, Io};
use crate::log::{self, FilePair, Manifest};
use crate::mapped::MappedFile;
use crate::{Options, Result};

/// This file is in a backup until all else is there, and keeps it from passing for a store.
pub const UNFINISHED_BACKUP: &str = "uringlog.unfinished-backup";
/// The directory where a broker keeps its tables.
const BROKER_TABLES: &str = "config";
/// Progress is reported once for this many bytes.
const CHUNK: usize = 2 << 20;

/// Copies a store into the empty directory of `io`, and returns where the copy's log ends.
/// `progress` is told how many of how many bytes are copied.
pub fn copy_store(
    source: &Source,
    io: &mut Io,
    options: &Options,
    progress: impl FnMut(u64, u64),
) -> Result<u64> {
    let disk = io.disk().clone();
    disk.open(&disk.path(UNFINISHED_BACKUP), Access::Create)?;
    io.sync_dir(disk.root())?;
    io.create_dirs(&disk.path(log::DIR))?;
    let mut manifest = Manifest::read(&disk)?;
    manifest.begin(io, true)?;

    // The positions are read before the log's end is, so that none lies beyond it.
    let saved_positions = source.derived().position_files().list()?;
    copy_tables(source.derived().disk(), io)?;
    let (end, files) = pin_log(source, io, options)?;
    let mark = log::mark_in(files.last().map(Arc::as_ref), end);
    manifest.opened(io, source.log().segments.size(), mark, 1)?;
    copy_log(source, files, end, io, progress)?;
    let positions = PositionFiles::new(disk.clone(), options.io);
    for ((group, topic, queue), saved) in saved_positions {
        positions.save(&group, &topic, queue, saved)?;
    }

    disk.remove(&disk.path(UNFINISHED_BACKUP))?;
    io.sync_dir(disk.root())?;
    Ok(end)
}

/// Chooses where the copy ends, and saves each queue's next offset as of there in the copy's catalog.
/// Returns that end and the segments before it, which stay readable even if retention deletes them.
fn pin_log(source: &Source, io: &mut Io, options: &Options) -> Result<(u64, Vec<Arc<MappedFile>>)> {
    let segments = &source.log().segments;
    let (_, files) = Checkpoint::read(io.disk())?;
    let mut catalog = Checkpointer::new(Arc::clone(source.derived()), files, options.clock.clone(), true);
    let mut table_files = FilePair::new(&io.disk().path(TABLES));
    loop {
        // The snapshot comes first, so that the copy has every state record in it, and replays those that follow.
        let snapshot_from = source.catch_up()?;
        let tables = source.derived().tables();
        let tables_end = tables.end();
        let snapshot = tables.snapshot();
        // Retention may move a timed message past the copy's end, so the copy needs the record that the snapshot names.
        let needed_from =
            tables.timers.iter_from(0).next().map_or(snapshot_from, |first| first.at.min(snapshot_from));
        drop(tables);
        source.log().offsets.flush_to(tables_end)?;
        if tables_end > 0 {
            table_files.save(io, &snapshot)?;
        }
        let end = source.catch_up()?;
        source.check_end()?;
        // They are taken newest first, so that retention can only shorten the run, and leaves no gap in it.
        let starts = (0..end.div_ceil(segments.size())).rev().map(|number| number * segments.size());
        let mut files: Vec<Arc<MappedFile>> = starts.map_while(|start| segments.get(start)).collect();
        files.reverse();
        catalog.save_next_offsets(io, end)?;
        // If a checkpoint has passed `end` meanwhile, the offsets that were saved are too high.
        let queues = source.derived().queues();
        let is_exact = queues.iter().all(|queue| queue.state().stored.last_offset < end.max(1));
        if is_exact && (end == 0 || files.first().is_some_and(|first| first.start() <= needed_from)) {
            return Ok((end, files));
        }
    }
}

fn copy_log(
    source: &Source,
    files: Vec<Arc<MappedFile>>,
    end: u64,
    io: &mut Io,
    mut progress: impl FnMut(u64, u64),
) -> Result<()> {
    let segments = &source.log().segments;
    let dir = io.disk().path(log::DIR);
    let start = files.first().map_or(0, |file| file.start());
    for segment in files {
        let copy = io.disk().open(&dir.join(offset_name(segment.start())), Access::Create)?;
        copy.set_len(segments.size())?;
        let bytes = segment.bytes_from(segment.start());
        let used_end = segment.start() + log::used_len(segments, segment.start());
        let len = bytes.len().min((end.min(used_end) - segment.start()) as usize);
        for (at, chunk) in (0..).step_by(CHUNK).zip(bytes[..len].chunks(CHUNK)) {
            progress(segment.start() + at - start, end - start);
            segments.expect_run(segment.start() + at);
            copy.write_at(at, chunk)?;
        }
        io.sync_file(&copy)?;
    }
    io.sync_dir(&dir)?;
    progress(end - start, end - start);
    Ok(())
}

/// Copies what programs keep in a store's directory, and the log cannot tell: the files in a broker's `config/`,
/// and any named `uringlog.*.json`.
fn copy_tables(source: &Disk, io: &mut Io) -> Result<()> {
    let disk = io.disk().clone();
    let brokers = source.list(&source.path(BROKER_TABLES))?;
    let mut names: Vec<PathBuf> = brokers.iter().map(|name| Path::new(BROKER_TABLES).join(name)).collect();
    let is_table = |name: &String| name.starts_with("uringlog.") && name.ends_with(".json");
    names.extend(source.list(source.root())?.into_iter().filter(is_table).map(PathBuf::from));
    for name in names.iter().filter(|name| source.is_file(&source.path(name))) {
        // Their owners replace them whole, and may be doing so now.
        let Some(table) = source.open_if_exists(&source.path(name), Access::Read)? else { continue };
        let path = disk.path(name);
        let dir = path.parent().unwrap_or(disk.root());
        io.create_dirs(dir)?;
        let copy = disk.open(&path, Access::Create)?;
        copy.write_at(0, &table.read_vec(0..table.len()?)?)?;
        io.sync_file(&copy)?;
        io.sync_dir(dir)?;
    }
    Ok(())
}
