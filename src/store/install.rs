//! Putting a copy of another replica's log in the place of this one's.
//!
//! The segments come in under other names, beside the old ones. Saving the plan decides the matter: before that a crash
//! leaves the old log, and after it the next open finishes the work. Every step of that can be repeated.

use std::ops::Range;
use std::path::{Path, PathBuf};

use bytes::Buf;

use super::seed::Seed;
use crate::format::meta::Mark;
use crate::format::names::{DAMAGED_PREFIX, INCOMING_PREFIX, offset_name, parse_offset_name};
use crate::io::{Disk, Io};
use crate::log::{self, FilePair, Manifest};
use crate::mapped::MARKER;
use crate::state::{self, index, queue};
use crate::{Error, Result};

const PLAN: &str = "uringlog.incoming";

/// All that finishing an installation needs, besides the segments.
#[derive(Debug, PartialEq, Eq)]
pub struct Plan {
    pub segment_size: u64,
    /// Where the new log starts.
    pub start: u64,
    pub seed: Seed,
    /// The owner's state that goes with the new log.
    pub state: Vec<u8>,
}

impl Plan {
    /// Saves the plan. The segments must be durable, and nothing may be appended.
    #[cfg(feature = "replication")]
    pub fn save(&self, io: &mut Io) -> Result<()> {
        let Seed { mark, catalog, tables } = &self.seed;
        let mut payload = [self.segment_size, self.start].map(u64::to_be_bytes).concat();
        payload.extend(mark.encode());
        for part in [catalog, tables, &self.state] {
            payload.extend((part.len() as u64).to_be_bytes());
            payload.extend(part);
        }
        FilePair::new(&io.disk().path(PLAN)).save(io, &payload)
    }

    fn decode(mut payload: &[u8]) -> Option<Self> {
        let reader = &mut payload;
        let segment_size = reader.try_get_u64().ok()?;
        let start = reader.try_get_u64().ok()?;
        let mark = Mark::decode(reader)?;
        let mut part = || {
            let len = reader.try_get_u64().ok()?;
            reader.split_off(..len as usize).map(<[u8]>::to_vec)
        };
        Some(Self {
            segment_size,
            start,
            seed: Seed { mark, catalog: part()?, tables: part()? },
            state: part()?,
        })
    }
}

/// Fails if the directory is halfway between two logs.
pub fn check_not_installing(disk: &Disk) -> Result<()> {
    match FilePair::load(disk, &disk.path(PLAN))? {
        (_, None) => Ok(()),
        _ => Err(Error::damaged(
            disk.root(),
            "this replica is replacing its log; start it, so that it can finish",
        )),
    }
}

/// Finishes an installation if one has been decided.
pub fn finish_install(io: &mut Io) -> Result<()> {
    let disk = io.disk().clone();
    let (mut files, payload) = FilePair::load(&disk, &disk.path(PLAN))?;
    let Some(payload) = payload else { return Ok(()) };
    let plan = Plan::decode(&payload).ok_or_else(|| Error::damaged(&disk.path(PLAN), "it is no plan"))?;
    // After a kill, the plan may be only in the page cache.
    files.sync_loaded(io)?;
    io.sync_dir(disk.root())?;

    let mut manifest = Manifest::read(&disk)?;
    manifest.begin(io, false)?;
    manifest.forget_hint(io)?;
    swap_segments(io, plan.start..plan.seed.mark.offset)?;
    for dir in [queue::DIR, index::DIR] {
        remove_files(io, &disk.path(dir))?;
    }
    plan.seed.save_state(io)?;
    manifest.opened(io, plan.segment_size, plan.seed.mark, manifest.last_store_ms())?;
    FilePair::load(&disk, &disk.path(log::REPLICA))?.0.save(io, &plan.state)?;
    files.remove(&disk)?;
    io.sync_dir(disk.root())
}

/// The starts of the segments that lie beside the log under names with this prefix, in order.
pub fn list_beside(disk: &Disk, prefix: &str) -> Result<Vec<u64>> {
    let names = disk.list(&disk.path(log::DIR))?;
    Ok(names.iter().filter_map(|name| parse_offset_name(name.strip_prefix(prefix)?)).collect())
}

/// Removes those segments.
pub fn discard_beside(disk: &Disk, prefix: &str) -> Result<()> {
    list_beside(disk, prefix)?
        .into_iter()
        .try_for_each(|start| disk.remove(&path_beside(disk, prefix, start)))
}

pub fn path_beside(disk: &Disk, prefix: &str, start: u64) -> PathBuf {
    disk.path(log::DIR).join(format!("{prefix}{}", offset_name(start)))
}

/// The files that tell what has expired from the log and what in it is stale, each with the name under which it is set aside.
pub fn state_files(disk: &Disk) -> impl Iterator<Item = (PathBuf, PathBuf)> {
    let names = [state::CATALOG, state::TABLES]
        .into_iter()
        .flat_map(|pair| [0, 1].map(|copy| format!("{pair}.{copy}")));
    let paths =
        names.map(|name| (disk.root().to_owned(), name)).chain([(disk.path(log::DIR), MARKER.to_owned())]);
    paths.map(|(dir, name)| (dir.join(&name), dir.join(format!("{DAMAGED_PREFIX}{name}"))))
}

/// Brings back the files of a damaged log that was set aside, in place of what has been copied since.
pub fn bring_back_damaged(io: &mut Io) -> Result<()> {
    let disk = io.disk().clone();
    let damaged = list_beside(&disk, DAMAGED_PREFIX)?;
    if damaged.is_empty() {
        return Ok(());
    }
    // Without a mark, the next open reads the whole log, and builds its queues and its index anew.
    Manifest::read(&disk)?.forget_hint(io)?;
    FilePair::load(&disk, &disk.path(log::STATE))?.0.remove(&disk)?;
    for (path, aside) in state_files(&disk).filter(|(_, aside)| disk.is_file(aside)) {
        disk.remove(&path)?;
        disk.rename(&aside, &path)?;
    }
    io.sync_dirs(&[disk.root().to_owned(), disk.path(log::DIR)])?;
    // The first goes last, so that a second attempt still knows where the log starts.
    for start in list_beside(&disk, "")?.into_iter().filter(|start| *start < damaged[0]) {
        disk.remove(&path_beside(&disk, "", start))?;
    }
    for start in damaged.into_iter().rev() {
        disk.remove(&path_beside(&disk, "", start))?;
        disk.rename(&path_beside(&disk, DAMAGED_PREFIX, start), &path_beside(&disk, "", start))?;
    }
    io.sync_dir(&disk.path(log::DIR))
}

/// Gives the incoming segments their names, and removes all that lie outside the new log.
fn swap_segments(io: &mut Io, new_log: Range<u64>) -> Result<()> {
    let disk = io.disk().clone();
    let dir = disk.path(log::DIR);
    let incoming = list_beside(&disk, INCOMING_PREFIX)?;
    for start in list_beside(&disk, "")? {
        if !new_log.contains(&start) || incoming.binary_search(&start).is_ok() {
            disk.remove(&path_beside(&disk, "", start))?;
        }
    }
    io.sync_dir(&dir)?;
    for start in incoming {
        let path = path_beside(&disk, INCOMING_PREFIX, start);
        if new_log.contains(&start) {
            disk.rename(&path, &path_beside(&disk, "", start))?;
        } else {
            disk.remove(&path)?;
        }
    }
    io.sync_dir(&dir)
}

/// Durably removes every file below a directory. The directories stay.
fn remove_files(io: &mut Io, dir: &Path) -> Result<()> {
    let disk = io.disk().clone();
    if !disk.is_dir(dir) {
        return disk.remove(dir);
    }
    for name in disk.list(dir)? {
        remove_files(io, &dir.join(name))?;
    }
    io.sync_dir(dir)
}
