//! Reusing the segments that retention frees, so that syncs write to blocks that exist.
//!
//! A recycled segment holds the bytes of its earlier life beyond the tail, and a producer may have shaped those to look
//! like a record for any later offset. So a marker file gives a log offset from which the log is **guarded**:
//!
//! - A record counts only with a record CRC, and with the salt of the one before it (`format/sync_stamp.rs`). A
//!   segment's first record brings a new salt. Its head cannot be stale, since that place is erased beforehand.
//! - A blank counts only if zeros follow it to the segment's end. The stale one is erased too.
//! - Some records lack the salt: those that a replica copies from a broker or an earlier release, and those whose
//!   properties leave no room. The marker is moved past them when they are synced, before they count as durable.
//!
//! RocketMQ checks none of this. It refuses to start while the marker is there, since that has no segment's length.
//!
//! Invariant: the marker is durable for as long as any segment holds stale bytes.
//! Invariant: a file is written to again only if nobody else has it open or mapped, in any process.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;
use std::sync::atomic::{AtomicBool, Ordering};

use super::Folios;
use crate::io::{Access, Disk, File, Io};
use crate::sync::lock;
use crate::{Error, ErrorKind, Options, Result, Warm, WritePath};

/// The marker's name. It holds a big-endian log offset, or 0 while no segment has been reused, and then the
/// byte 1. An earlier release has written no such byte, and no salts.
pub const MARKER: &str = "NEEDS-URINGLOG-RECOVER";
/// A freed segment waits for its turn under this prefix and its old name.
const FREED_PREFIX: &str = "recycled-";
/// The name under which a segment's thinned copy is written.
pub const THINNED_COPY: &str = "thinned-copy";
/// Retention frees one segment for each that is filled, so more than this many would only take space.
const MAX_READY: usize = 2;
/// A segment whose first bytes are zeros counts as unused.
pub const HEAD: Range<u64> = 0..4096;

/// Hands freed segments from retention to the allocator.
#[derive(Debug)]
pub struct Recycler {
    dir: PathBuf,
    /// Where the log ended when the store was opened.
    own_from: u64,
    /// Folios of an unknown size may be far larger than the next appends, each of which would write a whole one. And a direct
    /// write must first remove the cached pages that it covers. But without warming, a fault would have to read each page.
    drops_cache: bool,
    /// Whether the marker's name is durable. Only retention uses this.
    is_marked: AtomicBool,
    /// Each with its folios, if the file has kept them.
    ready: Mutex<Vec<(PathBuf, Option<Folios>)>>,
}

/// Where a segment's file has come from.
#[derive(Debug)]
pub(super) enum Origin {
    New,
    Recycled(Option<Folios>),
}

impl Recycler {
    pub fn new(dir: &Path, end: u64, options: &Options) -> Self {
        Self {
            dir: dir.to_owned(),
            own_from: end,
            drops_cache: options.warm == Warm::Auto || options.write_path == WritePath::Direct,
            is_marked: AtomicBool::new(false),
            ready: Mutex::default(),
        }
    }

    /// The records from this offset on have been appended since the store was opened.
    pub fn own_from(&self) -> u64 {
        self.own_from
    }

    pub fn has_room(&self) -> bool {
        lock(&self.ready).len() < MAX_READY
    }

    /// Takes a segment out of the log by renaming it, and returns its new path.
    /// The caller syncs the directory, lets go of its own mapping, and calls [`offer`](Self::offer).
    pub fn set_aside(&self, io: &mut Io, segment: &Path) -> Result<PathBuf> {
        let freed = self.name_for(io, segment)?;
        io.disk().rename(segment, &freed).map(|()| freed)
    }

    /// As [`set_aside`](Self::set_aside), for a segment that keeps its name until a thinned copy takes that.
    pub fn link_aside(&self, io: &mut Io, segment: &Path) -> Result<PathBuf> {
        let freed = self.name_for(io, segment)?;
        io.disk().link(segment, &freed).map(|()| freed)
    }

    fn name_for(&self, io: &mut Io, segment: &Path) -> Result<PathBuf> {
        if !self.is_marked.load(Ordering::Relaxed) {
            let guarded_from = read_marker(io.disk(), &self.dir)?;
            if guarded_from.is_none() {
                write_marker(io, &self.dir, 0)?;
            }
            io.sync_dir(&self.dir)?;
            self.is_marked.store(true, Ordering::Relaxed);
        }
        let name = segment.file_name().unwrap_or_default().to_string_lossy();
        Ok(self.dir.join(format!("{FREED_PREFIX}{name}")))
    }

    /// Makes a file that was set aside ready for reuse, or else deletes it. `blank` is where its blank starts.
    pub fn offer(&self, io: &mut Io, freed: PathBuf, blank: u64, folios: Option<Folios>) -> Result<()> {
        match erase_head_and_blank(io, &freed, blank) {
            Ok(file) => {
                if self.drops_cache && folios.is_none() {
                    file.drop_cache_from(0);
                }
                drop(file);
                lock(&self.ready).push((freed, folios));
            }
            Err(error) if error.kind() == ErrorKind::Failed => return Err(error),
            Err(error) => {
                tracing::debug!("a segment is not recycled: {error}");
                io.disk().remove(&freed)?;
            }
        }
        Ok(())
    }

    /// Deletes all the files that have been set aside, to give their space back.
    pub fn discard(&self, disk: &Disk) -> Result<()> {
        lock(&self.ready).clear();
        remove_freed(disk, &self.dir)
    }

    /// Makes a ready file the segment that starts at `start`, if there is one. The caller syncs the directory.
    pub(super) fn reuse_as(&self, io: &mut Io, segment: &Path, start: u64) -> Result<Origin> {
        let Some((freed, folios)) = lock(&self.ready).pop() else { return Ok(Origin::New) };
        let guarded = read_marker(io.disk(), &self.dir).and_then(|marker| match marker {
            Some(marker) if marker.from <= start => Ok(()),
            _ => write_marker(io, &self.dir, start),
        });
        match guarded.and_then(|()| io.disk().rename(&freed, segment)) {
            Ok(()) => Ok(Origin::Recycled(folios)),
            Err(error) if error.kind() == ErrorKind::Failed => Err(error),
            Err(error) => {
                tracing::debug!("a segment is not recycled: {error}");
                // If this fails too, closing or the next recovery removes the file.
                let _ = io.disk().remove(&freed);
                Ok(Origin::New)
            }
        }
    }
}

fn erase_head_and_blank(io: &mut Io, path: &Path, blank: u64) -> Result<File> {
    let file = io.disk().open(path, Access::Write)?;
    if io.disk().is_link(path) || !file.has_no_other_user() {
        return Err(Error::new(ErrorKind::Io, format!("{} is in use, or has another name", path.display())));
    }
    file.no_readahead();
    file.write_zeros(HEAD)?;
    file.write_zeros(blank..file.len()?)?;
    io.sync_file(&file).map(|()| file)
}

/// Whether a file in the log's directory is the marker, a freed segment or an unfinished copy of one.
pub fn is_recycling_file(name: &str) -> bool {
    name == MARKER || name == THINNED_COPY || name.starts_with(FREED_PREFIX)
}

/// From where a log is guarded, and whether by salts too.
#[derive(Clone, Copy, Debug)]
pub struct Marker {
    pub from: u64,
    pub has_salts: bool,
}

impl Marker {
    /// The log offset from which records must have their salt. `None` in a format that has no salts.
    pub fn salted_from(self) -> Option<u64> {
        self.has_salts.then_some(self.from)
    }
}

/// `None` if the log has no stale bytes beyond its end.
/// Call it after mapping the segments that it is to speak for.
pub fn read_marker(disk: &Disk, dir: &Path) -> Result<Option<Marker>> {
    let Some(marker) = disk.open_if_exists(&dir.join(MARKER), Access::Read)? else { return Ok(None) };
    let mut bytes = [0; 9];
    marker.read_at(0, &mut bytes)?;
    let [offset @ .., has_salts] = bytes;
    let from = u64::from_be_bytes(offset);
    Ok((from > 0).then_some(Marker { from, has_salts: has_salts != 0 }))
}

/// Durably has the log guarded from this offset on. No stale byte may lie before it.
pub fn write_marker(io: &mut Io, dir: &Path, offset: u64) -> Result<()> {
    let marker = io.disk().open(&dir.join(MARKER), Access::Create)?;
    marker.write_at(0, &[&offset.to_be_bytes()[..], &[1]].concat())?;
    io.sync_file(&marker)
}

/// Removes the segments that wait for their turn.
pub fn remove_freed(disk: &Disk, dir: &Path) -> Result<()> {
    let names = disk.list(dir)?;
    let mut freed = names.iter().filter(|name| name.starts_with(FREED_PREFIX));
    freed.try_for_each(|name| disk.remove(&dir.join(name)))
}

/// Removes the freed segments and the marker. The log must durably hold nothing beyond its end.
pub fn end_recycling(io: &mut Io, dir: &Path) -> Result<()> {
    let mut names = io.disk().list(dir)?;
    names.retain(|name| is_recycling_file(name));
    // The marker goes last, so that it explains any file that a crash leaves.
    names.sort_by_key(|name| name == MARKER);
    for name in names {
        io.disk().remove(&dir.join(name))?;
        io.sync_dir(dir)?;
    }
    Ok(())
}
