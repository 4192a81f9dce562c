//! Searching the log beyond a place where it is not whole, for the records that are still intact.

use std::ops::ControlFlow;

use super::RecoveryScan;
use super::guard::Guard;
use crate::Result;
use crate::format::record::{self, View};
use crate::format::sync_stamp;
use crate::io::{Access, Disk};
use crate::log::record_copy::RecordCopy;
use crate::mapped::Segments;

impl RecoveryScan {
    /// The offset and store time of the first intact record at or after `from`, in any listed file.
    pub fn next_intact(&self, disk: &Disk, from: u64) -> Result<Option<(u64, i64)>> {
        self.visit_intact(disk, from, |view| ControlFlow::Break((view.offset(), view.store_ms())))
    }

    /// Whether a record at or after `from` shows that a sync had made the log durable beyond `end`.
    /// `last_store_ms` is the store time at `end`. A record that is older is a broker's leftover.
    pub(super) fn was_synced(&self, disk: &Disk, end: u64, from: u64, last_store_ms: i64) -> Result<bool> {
        // A replica has another node's records, whose stamps speak of that node's disk.
        if self.is_replica {
            return Ok(false);
        }
        let witness = self.visit_intact(disk, from, |view| {
            if view.store_ms() >= last_store_ms && sync_stamp::durable_before(view) > Some(end) {
                return ControlFlow::Break(());
            }
            ControlFlow::Continue(())
        })?;
        Ok(witness.is_some())
    }

    /// Passes the intact records from `from` on to `visit`, until that says to stop.
    pub(super) fn visit_intact<T>(
        &self,
        disk: &Disk,
        from: u64,
        visit: impl FnMut(View<'_>) -> ControlFlow<T>,
    ) -> Result<Option<T>> {
        self.visit_admitted(disk, from, self.salted_from, visit)
    }

    /// As [`visit_intact`](Self::visit_intact). Without `salted_from`, a record needs no salt.
    pub(super) fn visit_admitted<T>(
        &self,
        disk: &Disk,
        from: u64,
        salted_from: Option<u64>,
        mut visit: impl FnMut(View<'_>) -> ControlFlow<T>,
    ) -> Result<Option<T>> {
        for &start in self.listed.iter().filter(|&&start| start + self.segments.size() > from) {
            let found = visit_segment(disk, &self.segments, from.max(start), salted_from, &mut visit)?;
            if found.is_some() {
                return Ok(found);
            }
        }
        Ok(None)
    }
}

/// The offset, store time and salt of the first intact record at or after `from`, in that segment.
#[cfg(feature = "replication")]
pub fn next_intact_in_segment(
    disk: &Disk,
    segments: &Segments,
    from: u64,
) -> Result<Option<(u64, i64, Option<sync_stamp::Salt>)>> {
    let marker = crate::mapped::read_marker(disk, segments.dir())?;
    let salted_from = marker.and_then(|marker| marker.salted_from());
    visit_segment(disk, segments, from, salted_from, |view| {
        ControlFlow::Break((view.offset(), view.store_ms(), sync_stamp::Salt::of(view.properties())))
    })
}

/// Passes the intact records from `from` to the end of that segment to `visit`, until that says to stop.
fn visit_segment<T>(
    disk: &Disk,
    segments: &Segments,
    mut from: u64,
    salted_from: Option<u64>,
    mut visit: impl FnMut(View<'_>) -> ControlFlow<T>,
) -> Result<Option<T>> {
    let start = segments.floor(from);
    let file = disk.open_if_exists(&segments.path(start), Access::Read)?;
    let (Some(file), Some(map)) = (file, segments.map(disk, start)?) else { return Ok(None) };
    file.no_readahead();
    let guard = Guard::of(&map, salted_from);
    let mut copy = RecordCopy::default();
    for piece in file.data_within(from - start..segments.size())? {
        let (bytes, _) = file.salvage(piece.clone())?;
        for hit in memchr::memchr_iter(record::MAGIC_LEAD, &bytes) {
            let position = (piece.start + hit as u64).checked_sub(record::MAGIC_AT as u64);
            if let Some(offset) = position.map(|position| start + position)
                && offset >= from
                && let Ok(Some(view)) = copy.checked(&map, offset, start + segments.size())
                && guard.admits(view)
            {
                if let ControlFlow::Break(found) = visit(view) {
                    return Ok(Some(found));
                }
                // What looks like a record within this one is a part of its body.
                from = view.end();
            }
        }
    }
    Ok(None)
}
