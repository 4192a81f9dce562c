//! Cutting off what lies beyond the log's end.
//!
//! That is most likely a torn tail, which was never acknowledged. But no later record vouches for the last syncs, so
//! damage to them looks the same. Invariant: the bytes are durably in the quarantine before they are erased.

use std::ops::{ControlFlow, Range};
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use super::{Quarantine, RecoveryScan};
use crate::Result;
use crate::clock::Clock;
use crate::format::names::parse_offset_name;
use crate::format::record::{self, HEAD_LEN};
use crate::io::{Access, Disk, Io};
use crate::mapped::{Obstacle, Segments, read_marker};
use crate::sync::lock;

/// What has to be cut off before the log can be appended to.
#[derive(Debug)]
pub struct Cut {
    segments: Arc<Segments>,
    end: u64,
    /// The starts of the segment files.
    listed: Vec<u64>,
    /// What may hold acknowledged records. It is emptied once it is in the quarantine.
    in_doubt: Range<u64>,
    /// Whether the page cache shows what the disk holds.
    clean: bool,
    clock: Clock,
    pub quarantine: Option<PathBuf>,
    pub erased_bytes: u64,
    pub removed_segments: u64,
}

impl Cut {
    pub(super) fn new(disk: &Disk, scan: &RecoveryScan, clock: &Clock) -> Result<Self> {
        let is_recycled = scan.guarded_from.is_some();
        let doubt_end = if is_recycled { end_of_fresh(disk, scan, scan.fault)? } else { u64::MAX };
        Ok(Self {
            segments: Arc::clone(&scan.segments),
            end: scan.end,
            listed: scan.listed.clone(),
            in_doubt: scan.end..doubt_end,
            clean: scan.clean,
            clock: clock.clone(),
            quarantine: None,
            erased_bytes: 0,
            removed_segments: 0,
        })
    }

    /// Copies what is in doubt to the quarantine, unless that has been done.
    fn keep(&mut self, io: &mut Io) -> Result<()> {
        let mut quarantine = Quarantine::new(io, &self.clock);
        for &start in &self.listed {
            quarantine.keep_log(io, &self.segments, start, self.in_doubt.clone())?;
        }
        self.in_doubt = self.end..self.end;
        if !quarantine.is_empty() {
            tracing::warn!(
                "the log is not whole after offset {}, and is cut off there. That is a write which a crash has \
                 interrupted, or else damage to the last writes before it. The bytes are kept in {}",
                self.end,
                quarantine.dir().display()
            );
            self.quarantine = Some(quarantine.dir().to_owned());
        }
        Ok(())
    }

    /// Durably removes and erases all beyond the end. After an error it can be called again.
    pub fn carry_out(&mut self, io: &mut Io) -> Result<()> {
        self.keep(io)?;
        self.removed_segments += release_spares(io, &self.segments, self.end)?;
        self.erased_bytes = erase_from(io, &self.segments, self.end, self.clean)?;
        Ok(())
    }
}

/// Durably takes back all beyond `end` in a log that is open. All must be durable, and nothing may be appended meanwhile.
pub fn cut_off(io: &mut Io, segments: &Segments, end: u64) -> Result<()> {
    segments.unsettle_from(end);
    release_spares(io, segments, end)?;
    erase_from(io, segments, end, true).map(drop)
}

/// Durably erases a segment from `end` on, and says how far its bytes reached beyond that.
fn erase_from(io: &mut Io, segments: &Segments, end: u64, trusts_cache: bool) -> Result<u64> {
    let Some(file) = io.disk().open_if_exists(&segments.path(end), Access::Write)? else { return Ok(0) };
    file.no_readahead();
    let mut range = end - segments.floor(end)..segments.size();
    // Reading and overwriting all that is stale would take seconds.
    if read_marker(io.disk(), segments.dir())?.is_some() {
        range.end = file.punch_after(range.clone())?;
    }
    let erased = file.erase(range, trusts_cache)?;
    io.sync_file(&file).map(|()| erased)
}

/// In a log with recycled segments, where the bytes end that are not stale. The first that are no record lie at `fault`.
fn end_of_fresh(disk: &Disk, scan: &RecoveryScan, fault: u64) -> Result<u64> {
    let mut end = fault;
    scan.visit_admitted(disk, fault, None, |view| {
        end = view.end();
        ControlFlow::<()>::Continue(())
    })?;
    // One more record may follow that is not intact, here or at the start of the next segment.
    let segments = &scan.segments;
    for at in [end, segments.floor(end) + segments.size()] {
        let Some(file) = disk.open_if_exists(&segments.path(at), Access::Read)? else { continue };
        let position = at - segments.floor(at);
        file.no_readahead();
        let (head, _) = file.salvage(position..position + HEAD_LEN as u64)?;
        if let Some(len) = record::fresh_len(&head, at, scan.last_store_ms) {
            end = end.max(at + len);
        }
    }
    Ok(end)
}

/// The cut that a full disk has kept recovery from making, if there is one. Nothing is appended before it is made.
#[derive(Clone, Debug)]
pub struct PendingCut(Arc<Mutex<Option<Cut>>>);

impl PendingCut {
    pub(super) fn new(cut: Option<Cut>) -> Self {
        Self(Arc::new(Mutex::new(cut)))
    }

    pub fn is_pending(&self) -> bool {
        lock(&self.0).is_some()
    }

    /// For a log whose end has been moved, with nothing left beyond it.
    pub fn cancel(&self) {
        *lock(&self.0) = None;
    }
}

impl Obstacle for PendingCut {
    fn clear(&self, io: &mut Io) -> Result<()> {
        let mut pending = lock(&self.0);
        pending.as_mut().map_or(Ok(()), |cut| cut.carry_out(io))?;
        *pending = None;
        Ok(())
    }
}

/// Durably removes the segments after the one that holds `end`, and counts them.
pub fn release_spares(io: &mut Io, segments: &Segments, end: u64) -> Result<u64> {
    segments.forget_from(end + 1);
    let spares = spares(io.disk(), segments, end)?;
    for &start in spares.iter().rev() {
        io.disk().remove(&segments.path(start))?;
        // They are removed one at a time and from the back, so that no crash leaves a gap.
        io.sync_dir(segments.dir())?;
    }
    // An earlier attempt may have removed one and crashed before it synced the directory.
    io.sync_dir(segments.dir())?;
    Ok(spares.len() as u64)
}

/// The starts of the segment files after the one that holds `end`.
pub fn spares(disk: &Disk, segments: &Segments, end: u64) -> Result<Vec<u64>> {
    let names = disk.list(segments.dir())?;
    Ok(names.iter().filter_map(|name| parse_offset_name(name)).filter(|&start| start > end).collect())
}
