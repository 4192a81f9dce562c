//! Finding where the log ends, and whether what lies there is a torn tail or damage. It changes nothing.
//!
//! | The first bytes that are no whole record lie… | Verdict |
//! |---|---|
//! | below the durable mark | damage |
//! | in a block that the disk cannot read | damage |
//! | before a record whose stamp shows that their sync had ended | damage |
//! | in a file that is missing or cut short, with records in it or after it | damage |
//! | before a later record, in a store that was closed | damage |
//! | before a later record that a broker's checkpoint says was flushed | damage |
//! | anywhere else | a torn tail: the log ends there, or at the start of the batch |

use std::path::Path;
use std::sync::Arc;

use super::walk::{Walk, walk};
use crate::format::names;
use crate::format::record::SEGMENT_SIZES;
use crate::io::{Claim, Disk};
use crate::log::record_copy::RecordCopy;
use crate::log::{DIR, Manifest, mark_at};
use crate::mapped::{Segments, is_recycling_file, read_marker};
use crate::{Error, Result};

/// What the recovery scan found.
#[derive(Debug)]
pub struct RecoveryScan {
    /// The segments up to the one that holds `end`, if that exists.
    pub segments: Arc<Segments>,
    /// The start of every segment file in the directory.
    pub listed: Vec<u64>,
    /// Where reading began: all before it is known to be durable, or has expired.
    pub start: u64,
    /// The end of the last whole append.
    pub end: u64,
    /// In a replica, the mark. Otherwise it is `end`.
    pub acknowledged: u64,
    /// Whether the store is a replica.
    pub is_replica: bool,
    pub last_store_ms: i64,
    /// Whether the last writer closed the store.
    pub clean: bool,
    /// Whether another program may have written to the store since we did.
    pub externally_modified: bool,
    /// Where the scan has stopped, at or after `end`.
    pub fault: u64,
    /// From this offset on, where an append ends, the files may have stale bytes.
    pub guarded_from: Option<u64>,
    /// The same, unless an earlier release has written the log without salts.
    pub salted_from: Option<u64>,
    /// What is wrong at or just after `end`, if that is no torn tail.
    pub damage: Option<Error>,
}

impl RecoveryScan {
    /// Scans the log as far as readers may see it. `new_size` is the segment size if the store has none yet.
    pub fn run(disk: &Disk, manifest: &Manifest, new_size: u64) -> Result<Self> {
        let acknowledged = manifest.mark().map_or(0, |mark| mark.offset);
        Self::run_until(disk, manifest, new_size, if manifest.is_replica() { acknowledged } else { u64::MAX })
    }

    /// As [`run`](Self::run), with what is not acknowledged too.
    pub fn run_to_end(disk: &Disk, manifest: &Manifest, new_size: u64) -> Result<Self> {
        Self::run_until(disk, manifest, new_size, u64::MAX)
    }

    fn run_until(disk: &Disk, manifest: &Manifest, new_size: u64, until: u64) -> Result<Self> {
        let dir = disk.path(DIR);
        let listed = list(disk, &dir)?;
        let size = match manifest.state() {
            Some(state) => state.segment_size,
            None => infer_size(disk, &dir, &listed)?.unwrap_or(new_size),
        };
        if let Some(&start) = listed.iter().find(|&&start| !start.is_multiple_of(size)) {
            let what = format!("its name is no multiple of the segment size, {size}");
            return Err(Error::damaged(&dir.join(names::offset_name(start)), what).at(start));
        }
        let mark = manifest.mark();
        let first = match listed.first() {
            Some(&first) => first,
            None => mark.map_or(0, |mark| mark.offset.saturating_sub(1)),
        };
        let segments = Arc::new(Segments::new(dir, size, first));
        while segments.extend(disk)? {}

        // Reading starts at the mark if the log is still the one that was marked, and otherwise at its start.
        let trusted_mark = mark.filter(|mark| {
            !manifest.shows_external_change()
                && *mark == mark_at(&segments, mark.offset)
                && (segments.start()..=segments.end()).contains(&mark.offset)
        });
        let start = trusted_mark.map_or(segments.start(), |mark| mark.offset);
        segments.allow_readahead(0, mark.map_or(0, |mark| mark.offset.min(segments.end())));
        let walk = walk(disk, &segments, start, until)?;
        segments.settle(segments.start()..walk.end);
        segments.forget_from(walk.end + 1);
        segments.allow_readahead(0, walk.end);
        segments.note_opened(walk.end);

        let grew_while_closed =
            manifest.state().is_some_and(|state| state.closed && walk.end != state.durable.offset);
        let is_replica = manifest.is_replica();
        // A replica copies a broker's records as they are.
        let has_foreign_record = walk.saw_record_without_crc && !is_replica;
        let known_end = walk.end.max(mark.map_or(0, |mark| mark.offset));
        let marker = read_marker(disk, segments.dir())?;
        let guarded_from = marker.map(|marker| marker.from.max(known_end));
        let mut scan = Self {
            guarded_from,
            salted_from: guarded_from.filter(|_| marker.is_some_and(|marker| marker.has_salts)),
            segments,
            listed,
            start,
            end: walk.end,
            acknowledged: if is_replica { start } else { walk.end },
            is_replica,
            last_store_ms: walk.last_store_ms.max(manifest.last_store_ms()),
            externally_modified: trusted_mark.is_none() || has_foreign_record || grew_while_closed,
            clean: manifest.is_clean(),
            fault: walk.fault.offset().map_or(walk.end, |offset| offset.0),
            damage: None,
        };
        if walk.end < until && scan.is_damage(disk, manifest, &walk)? {
            scan.damage = Some(walk.fault);
        }
        Ok(scan)
    }

    /// Whether the walk stopped at damage, and not at a torn tail. See the table at the top of this file.
    fn is_damage(&self, disk: &Disk, manifest: &Manifest, walk: &Walk) -> Result<bool> {
        if walk.is_unreadable || manifest.mark().is_some_and(|mark| walk.end < mark.offset) {
            return Ok(true);
        }
        let mut at = self.fault;
        if !manifest.is_clean() && self.stamps_show_damage(disk, walk, at)? {
            return Ok(true);
        }
        let file_is_whole = disk.len(&self.segments.path(at))? == Some(self.segments.size());
        if file_is_whole && !manifest.is_clean() && manifest.broker_checkpoint().log_ms <= 0 {
            return Ok(false);
        }
        // A broker's recovery cuts the log without erasing. What it left behind is older than what came after.
        let was_flushed = |store_ms: i64| {
            store_ms >= walk.last_store_ms
                && (manifest.is_clean() || store_ms < manifest.broker_checkpoint().log_ms)
        };
        // In a closed store, a record that parses and that the checkpoint covers was not torn by a crash.
        if file_is_whole
            && manifest.is_clean()
            && let Some(file) = self.segments.get(at)
            && let Ok(Some(last)) = RecordCopy::default().parse(&file, at, file.end())
            && (walk.last_store_ms..=manifest.broker_checkpoint().log_ms).contains(&last.store_ms())
        {
            return Ok(true);
        }
        while let Some((found, store_ms)) = self.next_intact(disk, at)? {
            if !file_is_whole || was_flushed(store_ms) {
                return Ok(true);
            }
            if store_ms >= walk.last_store_ms {
                break;
            }
            at = found + 1;
        }
        Ok(false)
    }

    /// Whether a later record shows that the walk has stopped within what a sync had made durable.
    fn stamps_show_damage(&self, disk: &Disk, walk: &Walk, fault: u64) -> Result<bool> {
        // A writer has recovered the log that it appends to. Beside one, there is no need to search.
        if Claim::is_held(disk, &self.segments.path(fault))?
            || !self.was_synced(disk, walk.end, fault, walk.last_store_ms)?
        {
            return Ok(false);
        }
        // A writer that has started meanwhile has written the records in between.
        let segments = Segments::new(self.segments.dir().to_owned(), self.segments.size(), walk.end);
        while segments.extend(disk)? {}
        Ok(super::walk(disk, &segments, walk.end, walk.end + 1)?.end == walk.end)
    }
}

/// The start of every segment file in `dir`.
fn list(disk: &Disk, dir: &Path) -> Result<Vec<u64>> {
    let mut starts = Vec::new();
    for name in disk.list(dir)? {
        match names::parse_offset_name(&name) {
            Some(start) => starts.push(start),
            None if is_recycling_file(&name) || name.starts_with(names::INCOMING_PREFIX) => {}
            None if name.starts_with(names::DAMAGED_PREFIX) => {}
            None => tracing::warn!("ignoring {:?}, which is no segment", dir.join(name)),
        }
    }
    Ok(starts)
}

/// The segment size, taken from the longest file: a crash can leave one that is short, but none that is long.
fn infer_size(disk: &Disk, dir: &Path, listed: &[u64]) -> Result<Option<u64>> {
    let mut longest = None;
    for path in listed.iter().map(|&start| dir.join(names::offset_name(start))) {
        let len = disk.len(&path)?.filter(|&len| len > 0);
        longest = longest.max(len.map(|len| (len, path)));
    }
    let Some((len, path)) = longest else { return Ok(None) };
    if !SEGMENT_SIZES.contains(&len) {
        let what = format!("a segment has from 4 KiB to under 2 GiB, not {len} bytes");
        return Err(Error::damaged(&path, what));
    }
    Ok(Some(len))
}
