//! Copying a live store.
//!
//! The log is copied, with each queue's next offset and the groups' positions. The copy builds its own queues
//! and index, which also checks every record. Until all else is there, a marker keeps it from passing for a store.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use super::locate::{self, UNFINISHED_BACKUP};
use super::{Store, open};
use crate::derived::{self, Checkpointer};
use crate::format::names::offset_name;
use crate::io::{Access, Disk, Io, ZEROS};
use crate::log::{self, Ledger};
use crate::queue::Positions;
use crate::{Error, LogOffset, Options, Result};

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
        let size = segments.size();
        let disk = &Disk::new(inner.options.faults.clone());
        let mut destination = Io::new(disk.clone(), inner.options.io)?;
        let io = &mut destination;
        let root = self.make_destination(io, to.as_ref())?;
        let dir = root.join(log::DIR);
        disk.open(&root.join(UNFINISHED_BACKUP), Access::Create)?;
        io.sync_dir(&root)?;
        io.create_dirs(&dir)?;
        let lock = locate::lock(disk, &root)?;
        let mut ledger = Ledger::read(disk, &root)?;
        ledger.begin(io, true)?;
        // Read before the log's end, so that no position lies beyond it.
        let groups = self.positions()?;
        copy_tables(io, &inner.derived.disk, &inner.derived.root, &root)?;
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
                progress(map.start() + at - start, end - start);
                segments.expect_run(map.start() + at);
                file.write_at(at, chunk)?;
            }
            io.sync_file(&file)?;
        }
        io.sync_dir(&dir)?;
        progress(end - start, end - start);
        let positions = Positions::new(disk.clone(), &root, inner.options.io);
        groups.iter().try_for_each(|saved| {
            positions.save(&saved.group, &saved.topic, saved.queue, saved.position.0)
        })?;
        disk.remove(&root.join(UNFINISHED_BACKUP))?;
        io.sync_dir(&root)?;
        open::with_lock(destination, root, lock, Options::default().io(inner.options.io))?.close()?;
        Ok(LogOffset(end))
    }

    /// Checks the directory for a backup, creates it if need be, and holds it.
    fn make_destination(&self, io: &mut Io, to: &Path) -> Result<PathBuf> {
        let source = &self.0.derived.disk;
        let disk = io.disk().clone();
        let root = locate::absolute(&disk, to)?;
        let ours = [&self.0.derived.root, self.0.log.segments.dir()].map(|dir| source.identity(dir));
        let is_ours = |dir: &PathBuf| disk.identity(dir).is_some_and(|found| ours.contains(&Some(found)));
        if locate::real_ancestors(&root).iter().any(is_ours) {
            return Err(Error::invalid(format!("{} lies within the store", root.display())));
        }
        // A path with `..` in it can lead through a missing directory back to one that exists.
        let is_plain = !root.components().any(|part| part == Component::ParentDir);
        let missing = root.ancestors().take_while(|dir| !disk.is_dir(dir));
        let new_dirs: Vec<PathBuf> =
            missing.filter(|dir| is_plain || *dir == root).map(Path::to_owned).collect();
        let root = locate::or_create(io, &root)?;
        if !disk.list(&root)?.is_empty() {
            return Err(Error::invalid(format!("{} is not empty", root.display())));
        }
        // A backup that root makes must be of use to the store's owner when it is moved into place.
        disk.create_for(source.owner());
        if let Some(owner) = source.owner() {
            for dir in &new_dirs {
                disk.give_dir(dir, owner).map_err(|cause| Error::io("open", dir, &cause))?;
            }
        }
        Ok(root)
    }
}

fn copy_tables(io: &mut Io, source: &Disk, from: &Path, to: &Path) -> Result<()> {
    let disk = io.disk().clone();
    let tables =
        source.list(&from.join(BROKER_TABLES))?.into_iter().map(|name| Path::new(BROKER_TABLES).join(name));
    for name in tables.chain([SERVER_TOPICS.into()]).filter(|name| source.is_file(&from.join(name))) {
        // Their owners replace them whole, and may be doing so now.
        let Some(table) = source.open_if_exists(&from.join(&name), Access::Read)? else { continue };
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
