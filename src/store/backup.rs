//! Copying a live store.
//!
//! The log is copied, with each queue's next offset and the groups' positions. The copy builds its own queues
//! and index, which also checks every record. Until all else is there, a marker keeps it from passing for a store.

use std::path::Path;
use std::sync::Arc;

use super::{Store, open};
use crate::derived::{self, Checkpointer};
use crate::format::names::offset_name;
use crate::io::{Access, Io, Lock, ZEROS};
use crate::log::{self, Ledger};
use crate::queue::Positions;
use crate::{Error, LogOffset, Options, Result};

pub const UNFINISHED: &str = "uringlog.unfinished-backup";
/// What others keep in a store's directory, and the log cannot tell: a broker's tables, and our server's.
const BROKER_TABLES: &str = "config";
const SERVER_TOPICS: &str = "uringlog.topics.json";

impl Store {
    /// Makes a closed, consistent copy in `to`, with every message acknowledged before this call.
    /// Appends and retention can go on meanwhile. `progress` is told how many of how many bytes are copied.
    /// Returns where the copy's log ends.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `to` is not empty or lies within the store,
    /// [`Damaged`](crate::ErrorKind::Damaged) if this store is, or an I/O error. `to` is then of no use.
    pub fn backup(&self, to: impl AsRef<Path>, mut progress: impl FnMut(u64, u64)) -> Result<LogOffset> {
        let (inner, segments) = (&*self.0, &self.0.log.segments);
        let (disk, size) = (&inner.derived.disk, segments.size());
        let root = open::locate(disk, to.as_ref(), false)?;
        if root.starts_with(&inner.derived.root) {
            return Err(Error::invalid(format!("{} lies within the store", root.display())));
        } else if !disk.list(&root)?.is_empty() {
            return Err(Error::invalid(format!("{} is not empty", root.display())));
        }
        let (io, dir) = (&mut Io::new(disk.clone(), inner.options.io)?, root.join(log::DIR));
        io.create_dirs(&root)?;
        disk.open(&root.join(UNFINISHED), Access::Create)?;
        io.sync_dir(&root)?;
        io.create_dirs(&dir)?;
        let lock = Lock::take(disk, &root)?;
        let mut ledger = Ledger::read(disk, &root)?;
        ledger.begin(io, true)?;
        // Read before the log's end, so that no position lies beyond it.
        let groups = self.positions()?;
        copy_tables(io, &inner.derived.root, &root)?;
        let (slots, _) = derived::read_catalog(disk, &root)?;
        let mut catalog = Checkpointer::new(Arc::clone(&inner.derived), slots, true);
        let (end, files) = loop {
            let end = inner.catch_up()?;
            inner.damage().map_or(Ok(()), Err)?;
            // Newest first, so that retention can only shorten the run, and leaves no gap in it.
            let starts = (0..end.div_ceil(size)).rev().map(|number| number * size);
            let files: Vec<_> = starts.map_while(|start| segments.get(start)).collect();
            catalog.save_positions(io, end)?;
            // A checkpoint that has passed `end` meanwhile has taken the queues' offsets along.
            let is_exact =
                inner.derived.queues().iter().all(|queue| queue.state().stored.last_offset < end.max(1));
            if is_exact && (end == 0 || !files.is_empty()) {
                break (end, files);
            }
        };
        let start = files.last().map_or(0, |file| file.start());
        ledger.opened(io, size, log::mark_in(files.first().map(Arc::as_ref), end), 1)?;
        for map in files.into_iter().rev() {
            let file = disk.open(&dir.join(offset_name(map.start())), Access::Create)?;
            file.set_len(size)?;
            let bytes = map.bytes_from(map.start());
            let chunks = bytes[..bytes.len().min((end - map.start()) as usize)].chunks(ZEROS.len());
            for (at, chunk) in (0..).step_by(ZEROS.len()).zip(chunks) {
                segments.expect_run(map.start() + at);
                file.write_at(at, chunk)?;
                progress(map.start() + at - start, end - start);
            }
            io.sync_file(&file)?;
        }
        io.sync_dir(&dir)?;
        let positions = Positions::new(disk.clone(), &root, inner.options.io);
        groups.iter().try_for_each(|saved| {
            positions.save(&saved.group, &saved.topic, saved.queue, saved.position.0)
        })?;
        disk.remove(&root.join(UNFINISHED))?;
        io.sync_dir(&root)?;
        drop(lock);
        Self::open(&root, Options::default().io(inner.options.io))?.close()?;
        Ok(LogOffset(end))
    }
}

fn copy_tables(io: &mut Io, from: &Path, to: &Path) -> Result<()> {
    let disk = io.disk().clone();
    let tables =
        disk.list(&from.join(BROKER_TABLES))?.into_iter().map(|name| Path::new(BROKER_TABLES).join(name));
    for name in tables.chain([SERVER_TOPICS.into()]).filter(|name| from.join(name).is_file()) {
        // Their owners replace them whole, and may be doing so now.
        let Some(table) = disk.open_if_exists(&from.join(&name), Access::Read)? else { continue };
        let path = to.join(name);
        let dir = path.parent().unwrap_or(to);
        io.create_dirs(dir)?;
        let copy = disk.open(&path, Access::Create)?;
        copy.write_at(0, &table.read_vec(0..table.len()?)?)?;
        io.sync_file(&copy)?;
        io.sync_dir(dir)?;
    }
    Ok(())
}
