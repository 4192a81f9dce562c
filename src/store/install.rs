//! Putting a copy of another replica's log in the place of this one's.
//!
//! The segments come in under other names, beside the old ones. Saving the plan decides the matter: before that a crash
//! leaves the old log, and after it the next open finishes the work. Every step of that can be repeated.

use std::ops::Range;
use std::path::Path;

use bytes::Buf;

use super::seed::Seed;
use crate::format::meta::Mark;
use crate::format::names::{INCOMING_PREFIX, offset_name, parse_offset_name};
use crate::io::{Disk, Io};
use crate::log::{self, FilePair, Manifest};
use crate::state::{index, queue};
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
    let (files, payload) = FilePair::load(&disk, &disk.path(PLAN))?;
    let Some(payload) = payload else { return Ok(()) };
    let plan = Plan::decode(&payload).ok_or_else(|| Error::damaged(&disk.path(PLAN), "it is no plan"))?;
    // After a kill, the plan may be only in the page cache.
    files.sync_loaded(io)?;
    io.sync_dir(disk.root())?;

    let mut manifest = Manifest::read(&disk)?;
    manifest.begin(io, false)?;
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

/// Removes the segments of a copy that was never completed.
pub fn discard_incoming(disk: &Disk) -> Result<()> {
    let dir = disk.path(log::DIR);
    let names = disk.list(&dir)?;
    names
        .iter()
        .filter(|name| name.starts_with(INCOMING_PREFIX))
        .try_for_each(|name| disk.remove(&dir.join(name)))
}

/// The name under which a segment comes in.
pub fn incoming_name(start: u64) -> String {
    format!("{INCOMING_PREFIX}{}", offset_name(start))
}

/// Gives the incoming segments their names, and removes all that lie outside the new log.
fn swap_segments(io: &mut Io, new_log: Range<u64>) -> Result<()> {
    let disk = io.disk().clone();
    let dir = disk.path(log::DIR);
    let names = disk.list(&dir)?;
    for start in names.iter().filter_map(|name| parse_offset_name(name)) {
        if !new_log.contains(&start) || names.binary_search(&incoming_name(start)).is_ok() {
            disk.remove(&dir.join(offset_name(start)))?;
        }
    }
    io.sync_dir(&dir)?;
    for name in &names {
        if let Some(new_name) = name.strip_prefix(INCOMING_PREFIX) {
            disk.rename(&dir.join(name), &dir.join(new_name))?;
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
