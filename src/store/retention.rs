//! Deleting the oldest segments, and the queue and index files behind them.
//!
//! Invariant: a segment goes only when the catalog no longer needs it, and never while it holds the last
//! record or an undecided transaction. Each deletion is durable before the next, so no crash leaves a gap.

use std::time::Duration;

use super::Store;
use super::keeper::Keeper;
use crate::derived::Derived;
use crate::log::{self, Cursor};
use crate::{ErrorKind, LogOffset, Options, Result};

/// What a deletion did, or would do.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Trimmed {
    /// Segments deleted.
    pub segments: u64,
    /// The first offset that the log then holds.
    pub min_offset: LogOffset,
    /// The undecided transaction that kept more from being deleted, if one did.
    pub held_by: Option<LogOffset>,
}

impl Store {
    /// Applies the retention options now. The store also does so by itself.
    ///
    /// # Errors
    /// [`ReadOnly`](ErrorKind::ReadOnly), [`Closed`](ErrorKind::Closed), or the I/O error that stopped it.
    pub fn trim(&self) -> Result<Trimmed> {
        self.flush()?;
        self.writer()?.with_keeper(Keeper::trim)
    }

    /// Deletes the segments that lie wholly before `offset`, whatever the retention options.
    ///
    /// # Errors
    /// As [`trim`](Self::trim).
    pub fn trim_before(&self, offset: LogOffset) -> Result<Trimmed> {
        self.flush()?;
        self.writer()?.with_keeper(|keeper| keeper.trim_before(offset.0))
    }

    /// What [`trim`](Self::trim) would do now. It also works on a read-only store.
    ///
    /// # Errors
    /// [`Damaged`](ErrorKind::Damaged) if the log cannot be read.
    pub fn plan_trim(&self) -> Result<Trimmed> {
        let end = self.0.catch_up()?;
        Ok(plan(&self.0.derived, expired_before(&self.0.derived, &self.0.options, end)?, end))
    }
}

/// The offset before which the options let the log go.
fn expired_before(derived: &Derived, options: &Options, end: u64) -> Result<u64> {
    let segments = &derived.log.segments;
    let (start, size) = (segments.start(), segments.size());
    let mut before = options
        .retention_bytes
        .map_or(0, |bytes| end.saturating_sub(bytes).next_multiple_of(size))
        .max(start);
    if let Some(age) = options.retention_age {
        let cutoff = derived.disk.now_ms().saturating_sub(age.as_millis().try_into().unwrap_or(i64::MAX));
        for next in (before + size..end).step_by(size as usize) {
            match is_older(derived, next - size, cutoff, end) {
                Ok(true) => before = next,
                Ok(false) => break,
                // A later segment that has expired speaks for this one too.
                Err(error) => tracing::debug!("retention cannot date a segment: {error}"),
            }
        }
    }
    if options.delete_when_full {
        // Room for the next segment and the one after. What readers still hold is as good as freed.
        let pinned = segments.mapped_files().saturating_sub((segments.end() - start) / size) * size;
        let short =
            derived.disk.shortfall(segments.dir(), 2 * size, options.reserve())?.saturating_sub(pinned);
        before = before.max(start.saturating_add(short.min(end).next_multiple_of(size)));
    }
    Ok(before)
}

/// Whether no record in the full segment at `start` is newer than `cutoff`.
fn is_older(derived: &Derived, start: u64, cutoff: i64, end: u64) -> Result<bool> {
    let segments = &derived.log.segments;
    // The next segment's first record is quick to read, and no record before it is newer.
    let mut next = Cursor::new(start + segments.size());
    if matches!(next.next_checked(segments, end), Ok(Some(first)) if first.store_ms() <= cutoff) {
        return Ok(true);
    }
    Ok(log::last_store_ms(segments, start)? <= cutoff)
}

/// How much of the log before `wanted` may go, when it is durable and dispatched up to `end`.
fn plan(derived: &Derived, wanted: u64, end: u64) -> Trimmed {
    let segments = &derived.log.segments;
    let start = segments.start();
    let wanted = segments.floor(wanted.min(end.saturating_sub(1))).max(start);
    let held_by = derived.undecided_before(end).first().copied().filter(|&prepared| prepared < wanted);
    let before = held_by.map_or(wanted, |prepared| segments.floor(prepared));
    Trimmed {
        segments: (before - start) / segments.size(),
        min_offset: LogOffset(before),
        held_by: held_by.map(LogOffset),
    }
}

impl Keeper {
    /// How often retention must be looked at although nothing is appended.
    pub fn retention_period(&self) -> Option<Duration> {
        const LONGEST: Duration = Duration::from_secs(10);
        let by_age =
            self.options.retention_age.map(|age| (age / 4).clamp(Duration::from_millis(100), LONGEST));
        by_age.into_iter().chain(self.options.delete_when_full.then_some(Duration::from_secs(1))).min()
    }

    pub fn trim(&mut self) -> Result<Trimmed> {
        self.trim_before(expired_before(
            &self.derived,
            &self.options,
            self.derived.log.progress.durable.get(),
        )?)
    }

    fn trim_before(&mut self, wanted: u64) -> Result<Trimmed> {
        let (segments, durable) =
            (self.derived.log.segments.clone(), self.derived.log.progress.durable.get());
        self.derived.catch_up(durable)?;
        let trimmed = plan(&self.derived, wanted, durable);
        let held_by = trimmed.held_by.map(|prepared| prepared.0);
        if let Some(prepared) = held_by.filter(|_| held_by != self.held_by) {
            tracing::warn!("retention waits for the undecided transaction at log offset {prepared}");
        }
        self.held_by = held_by;

        if trimmed.segments > 0 {
            self.check_files_are_ours()?;
        }
        if trimmed.segments > 0 && trimmed.min_offset.0 > self.checkpointer.offset {
            match self.checkpoint() {
                // Deleting is what makes room. The queues' positions are all that the log could not tell again.
                Err(error) if error.kind() == ErrorKind::NoSpace => {
                    self.checkpointer.save_positions(&mut self.io, durable)?
                }
                other => other?,
            }
        }
        while segments.start() < trimmed.min_offset.0 {
            self.expiry_due = true;
            self.io.disk().remove(&segments.path(segments.start()))?;
            self.io.sync_dir(segments.dir())?;
            segments.forget_first();
        }
        if self.expiry_due {
            self.checkpointer.expire(&mut self.io)?;
            self.expiry_due = false;
        }
        Ok(trimmed)
    }
}
