//! Reusing the segments that retention frees, so that syncs write to blocks that exist.
//!
//! A recycled segment holds the records of its earlier life beyond the tail. These keep them from being read:
//!
//! - A stale record has the wrong offset in it. A blank has no offset, so the stale one is erased beforehand.
//! - A new record that is torn could pass for a broker's, which has no record CRC. So a marker file says from
//!   which offset on the records are all ours, and the recovery walk is strict from there.
//! - RocketMQ checks no offsets. It refuses to start while the marker is there, since that has no segment's length.
//!
//! Invariant: the marker is durable for as long as any segment holds stale bytes.
//! Invariant: a file is written to again only if nobody else has it open or mapped, in any process.

use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Mutex;

use crate::io::{Access, Disk, Io};
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// The marker's name. It holds a big-endian log offset.
const MARKER: &str = "NEEDS-URINGLOG-RECOVER";
/// A freed segment waits for its turn under this prefix and its old name.
const FREED_PREFIX: &str = "recycled-";
/// Retention frees one segment for each that is filled, so more than this many would only take space.
const MAX_READY: usize = 2;
/// A segment whose first bytes are zeros counts as unused.
const HEAD: Range<u64> = 0..4096;

/// Hands freed segments from retention to the allocator.
#[derive(Debug)]
pub struct Recycler {
    dir: PathBuf,
    /// Where the log ended when the store was opened.
    own_from: u64,
    stock: Mutex<Stock>,
}

#[derive(Debug, Default)]
struct Stock {
    is_marked: bool,
    ready: Vec<PathBuf>,
}

impl Recycler {
    pub fn new(dir: &Path, end: u64) -> Self {
        // In the marker, 0 means that it is not yet complete.
        Self { dir: dir.to_owned(), own_from: end.max(1), stock: Mutex::default() }
    }

    /// The records from this offset on have been appended since the store was opened.
    pub fn own_from(&self) -> u64 {
        self.own_from
    }

    pub fn has_room(&self) -> bool {
        lock(&self.stock).ready.len() < MAX_READY
    }

    /// Takes a segment out of the log by renaming it, and returns its new path.
    /// The caller syncs the directory, lets go of its own mapping, and calls [`offer`](Self::offer).
    pub fn set_aside(&self, io: &mut Io, segment: &Path) -> Result<PathBuf> {
        if !lock(&self.stock).is_marked {
            let marker = io.disk().open(&self.dir.join(MARKER), Access::Create)?;
            marker.write_at(0, &self.own_from.to_be_bytes())?;
            io.sync_file(&marker)?;
            io.sync_dir(&self.dir)?;
            lock(&self.stock).is_marked = true;
        }
        let name = segment.file_name().unwrap_or_default().to_string_lossy();
        let freed = self.dir.join(format!("{FREED_PREFIX}{name}"));
        io.disk().rename(segment, &freed)?;
        Ok(freed)
    }

    /// Makes a file that was set aside ready for reuse, or else deletes it. `blank` is where its blank starts.
    pub fn offer(&self, io: &mut Io, freed: PathBuf, blank: u64) -> Result<()> {
        match erase_head_and_blank(io, &freed, blank) {
            Ok(()) => lock(&self.stock).ready.push(freed),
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
        lock(&self.stock).ready.clear();
        remove_freed(disk, &self.dir)
    }

    /// Moves a ready file to a new segment's path, if there is one. The caller syncs the directory.
    pub(super) fn reuse_as(&self, disk: &Disk, segment: &Path) -> bool {
        let Some(freed) = lock(&self.stock).ready.pop() else { return false };
        let Err(error) = disk.rename(&freed, segment) else { return true };
        tracing::debug!("a segment is not recycled: {error}");
        // If this fails too, closing or the next recovery removes the file.
        let _ = disk.remove(&freed);
        false
    }
}

fn erase_head_and_blank(io: &mut Io, path: &Path, blank: u64) -> Result<()> {
    let file = io.disk().open(path, Access::Write)?;
    if io.disk().is_link(path) || !file.has_no_other_user() {
        return Err(Error::new(ErrorKind::Io, format!("{} is in use, or has another name", path.display())));
    }
    file.no_readahead();
    file.write_zeros(HEAD)?;
    file.write_zeros(blank..file.len()?)?;
    io.sync_file(&file)
}

/// Whether a file in the log's directory is the marker or a freed segment.
pub fn is_recycling_file(name: &str) -> bool {
    name == MARKER || name.starts_with(FREED_PREFIX)
}

/// The offset from which the log may have stale bytes beyond its end, if it may have any.
/// Call it after mapping the segments that it is to speak for.
pub fn read_marker(disk: &Disk, dir: &Path) -> Result<Option<u64>> {
    let Some(marker) = disk.open_if_exists(&dir.join(MARKER), Access::Read)? else { return Ok(None) };
    let mut bytes = [0; 8];
    marker.read_at(0, &mut bytes)?;
    Ok(Some(u64::from_be_bytes(bytes)).filter(|&offset| offset > 0))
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
