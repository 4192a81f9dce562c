//! Finding where the log ends, and whether what lies there is a torn tail or damage. It changes nothing.
//!
//! | The first bytes that are no whole record lie… | Verdict |
//! |---|---|
//! | below the durable mark | damage |
//! | in a file that is missing or cut short, with records in it or after it | damage |
//! | before a later record, in a store that was closed | damage |
//! | before a later record that a broker's checkpoint says was flushed | damage |
//! | anywhere else | a torn tail: the log ends there, or at the start of the batch |

use std::path::Path;
use std::sync::Arc;

use super::walk::{Walk, walk};
use crate::format::names;
use crate::format::record::{self, SEGMENT_SIZES};
use crate::io::{Access, Disk};
use crate::log::record_copy::RecordCopy;
use crate::log::{DIR, Manifest, mark_at};
use crate::mapped::{Segments, is_recycling_file};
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
    /// What is wrong at or just after `end`, if that is no torn tail.
    pub damage: Option<Error>,
}

impl RecoveryScan {
    /// Scans the log as far as readers may see it. `new_size` is the segment size if the store has none yet.
    pub fn run(disk: &Disk, manifest: &Manifest, new_size: u64) -> Result<Self> {
        let acknowledged = manifest.mark().map_or(0, |mark| mark.offset);
        Self::run_until(disk, manifest, new_size, if manifest.is_replica() { acknowledged } else { u64::MAX })
    }

    /// As [`run`](Self::run), but the log ends at `until` if it is longer. That may not lie below the mark.
    pub fn run_until(disk: &Disk, manifest: &Manifest, new_size: u64, until: u64) -> Result<Self> {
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
        let mut scan = Self {
            segments,
            listed,
            start,
            end: walk.end,
            acknowledged: if is_replica { start } else { walk.end },
            is_replica,
            last_store_ms: walk.last_store_ms.max(manifest.last_store_ms()),
            externally_modified: trusted_mark.is_none() || has_foreign_record || grew_while_closed,
            clean: manifest.is_clean(),
            damage: None,
        };
        if walk.end < until && scan.is_damage(disk, manifest, &walk)? {
            scan.damage = Some(walk.fault);
        }
        Ok(scan)
    }

    /// Whether the walk stopped at damage, and not at a torn tail. See the table at the top of this file.
    fn is_damage(&self, disk: &Disk, manifest: &Manifest, walk: &Walk) -> Result<bool> {
        if manifest.mark().is_some_and(|mark| walk.end < mark.offset) {
            return Ok(true);
        }
        let mut at = walk.fault.offset().map_or(walk.end, |offset| offset.0);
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

    /// The offset and store time of the first intact record at or after `from`, in any listed file.
    pub fn next_intact(&self, disk: &Disk, from: u64) -> Result<Option<(u64, i64)>> {
        let size = self.segments.size();
        let mut buffer = Vec::new();
        let mut copy = RecordCopy::default();
        for &start in self.listed.iter().filter(|&&start| start + size > from) {
            let file = disk.open_if_exists(&self.segments.path(start), Access::Read)?;
            let map = self.segments.map(disk, start)?;
            let (Some(file), Some(map)) = (file, map) else { continue };
            for piece in file.data_within(from.saturating_sub(start)..size)? {
                map.prefetch(start + piece.start..start + piece.end);
                let bytes = map.copy(start + piece.start..start + piece.end, &mut buffer);
                for hit in memchr::memchr_iter(record::MAGIC_LEAD, bytes) {
                    let position = (piece.start + hit as u64).checked_sub(record::MAGIC_AT as u64);
                    if let Some(offset) = position.map(|position| start + position)
                        && offset >= from
                        && let Ok(Some(view)) = copy.checked(&map, offset, start + size)
                    {
                        return Ok(Some((offset, view.store_ms())));
                    }
                }
            }
        }
        Ok(None)
    }
}

/// The start of every segment file in `dir`.
fn list(disk: &Disk, dir: &Path) -> Result<Vec<u64>> {
    let mut starts = Vec::new();
    for name in disk.list(dir)? {
        match names::parse_offset_name(&name) {
            Some(start) => starts.push(start),
            None if is_recycling_file(&name) || name.starts_with(names::INCOMING_PREFIX) => {}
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
