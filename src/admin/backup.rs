//! Copying a store that is in use.
//!
//! The log is copied without what has been deleted or has expired, and with each queue's next offset, the tables and the
//! positions' files. The copy builds its own queues and index when it is first opened.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use crate::format::catalog::Catalog;
use crate::format::names::offset_name;
use crate::io::{Access, Disk, Io};
use crate::log::{self, Manifest};
use crate::mapped::{MappedFile, Segments};
use crate::state::PositionFiles;
use crate::store::locate::UNFINISHED_BACKUP;
use crate::store::read::Source;
use crate::store::thinning::{Needs, Scope, Survey, write_copy};
use crate::store::{Pinned, Seed, pin_log};
use crate::{Error, Options, Result};

/// The directory where a broker keeps its tables.
const BROKER_TABLES: &str = "config";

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
    let saved_positions = source.state().position_files().list()?;
    copy_tables(source.state().disk(), io)?;
    let Pinned { seed, files } = pin_log(source, options)?;
    let end = seed.mark.offset;
    let mut catalog =
        Catalog::decode(&seed.catalog).ok_or_else(|| Error::invalid("the store's catalog is illegal"))?;
    for (name, topic) in source.state().topics().matching(|topic| topic.deleted_before() > 0) {
        let progress = catalog.thinning.topics.entry(name).or_default();
        progress.expired_before = progress.expired_before.max(topic.deleted_before().min(end));
    }
    Seed { catalog: catalog.encode(), ..seed }.save_state(io)?;
    let undecided = catalog.undecided.into_iter().collect();
    copy_log(
        source,
        files,
        Needs::new(source.state(), Scope::Backup, catalog.thinning, undecided),
        end,
        io,
        progress,
    )?;
    let size = source.log().segments.size();
    let last = Segments::new(disk.path(log::DIR), size, 0).map(&disk, end - end % size)?;
    manifest.opened(io, size, log::mark_in(last.as_ref(), end), 1)?;
    let positions = PositionFiles::new(disk.clone(), options.io);
    for ((group, topic, queue), saved) in saved_positions {
        positions.save(&group, &topic, queue, saved)?;
    }

    disk.remove(&disk.path(UNFINISHED_BACKUP))?;
    io.sync_dir(disk.root())?;
    Ok(end)
}

fn copy_log(
    source: &Source,
    files: Vec<Arc<MappedFile>>,
    mut needs: Needs<'_>,
    end: u64,
    io: &mut Io,
    mut progress: impl FnMut(u64, u64),
) -> Result<()> {
    let segments = &source.log().segments;
    let dir = io.disk().path(log::DIR);
    let start = files.first().map_or(0, |file| file.start());
    for segment in files {
        let copy = io.disk().open(&dir.join(offset_name(segment.start())), Access::Create)?;
        let survey = Survey::of(segment, &mut needs, end, || Ok(()))?;
        write_copy(io, segments, &survey, &copy, |offset| {
            progress(offset - start, end - start);
            Ok(())
        })?;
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
