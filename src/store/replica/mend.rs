//! Mending the acknowledged log with another replica's bytes.
//!
//! Invariant: a record that is intact is never overwritten. Each replica thins for itself, so the other may have nothing left
//! of the damaged records. They are then given up, and fillers take their place, if this replica has no use for them either.
//! Or the other may still have a record that this one has thinned or erased. That must not come back, so a stub takes its place.

use std::ops::Range;

use super::Replica;
use super::scrub::{Checked, step};
use crate::format::encode;
use crate::format::filler::Filler;
use crate::format::record::{self, BLANK_LEN, FIXED_LEN, HEAD_LEN};
use crate::format::sync_stamp::Salt;
use crate::io::{Access, Io};
use crate::log::{self, Cursor, Log};
use crate::store::thinning::{Needs, Scope};
use crate::{Error, ErrorKind, IoBackend, Result};

/// What is written over the log up to `end`.
struct Patch {
    bytes: Vec<u8>,
    end: u64,
    /// How many of the bytes stand for records that are gone.
    removed_len: u64,
}

/// What takes the place of damaged records that are given up.
struct StandIn {
    bytes: Vec<u8>,
    end: u64,
    /// Whether it may be just what was there.
    is_own_blank: bool,
}

impl Replica {
    /// The intact bytes from `from` on, for another replica to mend its log with. They end with their segment, and with
    /// the record that brings them to `max_len`. Fillers are made anew, since `from` may lie within one.
    pub(crate) fn read_for_mending(&self, from: u64, max_len: usize) -> Result<Vec<u8>> {
        let log = self.log();
        let acknowledged = log.offsets.acknowledged().get();
        let segment_end = log.segments.floor(from).saturating_add(log.segments.size());
        let mut cursor = Cursor::new(from);
        let mut bytes = Vec::new();
        while bytes.len() < max_len && cursor.offset < acknowledged {
            let offset = cursor.offset;
            match cursor.next_checked(&log.segments, acknowledged.min(segment_end)) {
                Ok(Some(view)) if view.offset() == offset => bytes.extend_from_slice(view.bytes()),
                Ok(Some(view)) if view.offset() > offset + FIXED_LEN as u64 => {
                    let salt = Salt::of(view.properties());
                    let first = Filler::thinned(offset..view.offset(), view.store_ms(), salt).next();
                    let Some(filler) = first else { break };
                    filler.encode(&mut bytes);
                    cursor.offset = filler.place.end;
                }
                Ok(None) if offset < segment_end && segment_end <= acknowledged => {
                    bytes.extend(encode::blank((segment_end - offset) as usize));
                }
                Err(error) if bytes.is_empty() => return Err(error),
                Ok(_) | Err(_) => break,
            }
        }
        Ok(bytes)
    }

    /// Durably puts another replica's bytes in the place of the damaged records from `from` on. Returns how far that
    /// has got. Records are given up only before `released`; if more must be, the error is `WouldBlock`.
    pub(crate) fn mend(&self, from: u64, theirs: &[u8], released: u64) -> Result<u64> {
        let state = self.store.source().state();
        let Log { segments, offsets, .. } = self.log();
        // No thinned copy can take the segment's place meanwhile.
        self.store.writer()?.with_maintenance(|maintenance| {
            let mut needs = self.needs_at(from);
            let patch = self.patch(from, theirs, released, &mut needs)?;
            if patch.removed_len > 0 {
                // Some of those records may go only now, so this takes the steps that thinning does.
                needs.mark_erased(|queue, at| maintenance.mark_gone(queue, at, offsets.restarts().get()))?;
                maintenance.prepare_thinning(patch.end)?;
                state.thinning().segments.entry(segments.floor(from)).or_default().dead += patch.removed_len;
            }
            // This is one write, since a block that cannot be read can only be overwritten whole.
            let file = state.disk().open(&segments.path(from), Access::Write)?;
            file.write_at(from - segments.floor(from), &patch.bytes)?;
            Io::new(state.disk().clone(), IoBackend::Syscall)?.sync_file(&file)?;
            Ok(patch.end)
        })
    }

    fn patch(&self, from: u64, mut theirs: &[u8], released: u64, needs: &mut Needs<'_>) -> Result<Patch> {
        let state = self.store.source().state();
        let segments = &self.log().segments;
        let may_be_thinned_before = released.min(state.dispatched().get());
        let mut bytes = Vec::new();
        let mut offset = from;
        let mut removed_len = 0;
        while let Ok((len, next)) = step(theirs, offset, segments.size())
            && self.check(offset, 0)? == Checked::DamagedAt(offset)
        {
            let stand_in = self.stand_in(offset..next, &theirs[..len])?;
            let (own, end) = stand_in.as_ref().map_or((&theirs[..len], next), |it| (&it.bytes, it.end));
            if end > self.mendable_end() {
                break;
            }
            if let Some(stand_in) = &stand_in {
                // A read may have been at any offset, and the other replica makes a filler for any.
                if (offset == from && !self.is_boundary(from)?) || self.has_live_message(offset..end)? {
                    break;
                }
                if !stand_in.is_own_blank {
                    self.give_up_before(end, released)?;
                    removed_len += stand_in.bytes.len() as u64;
                }
            }
            let view = record::parse(own, offset, usize::MAX).ok().flatten().filter(|view| !view.is_filler());
            if let Some(view) = view
                && end <= may_be_thinned_before
                && needs.is_needless(view)?
            {
                Filler::stub(view).encode(&mut bytes);
                removed_len += end - offset;
            } else {
                bytes.extend_from_slice(own);
            }
            theirs = if end == next { &theirs[len..] } else { &[] };
            offset = end;
        }
        if bytes.is_empty() {
            return Err(Error::invalid("those bytes do not mend it"));
        }
        Ok(Patch { bytes, end: offset, removed_len })
    }

    /// Notes that damaged records before `end` are given up, unless the log's owner has not released them.
    fn give_up_before(&self, end: u64, released: u64) -> Result<()> {
        if end > released {
            return Err(Error::new(ErrorKind::WouldBlock, "the log's owner still needs those records"));
        }
        // State records may have been among them.
        let mut thinning = self.store.source().state().thinning();
        thinning.state_before = thinning.state_before.max(end);
        Ok(())
    }

    /// What this replica needs of the segment that holds an offset, as far as it has dispatched its log.
    fn needs_at(&self, offset: u64) -> Needs<'_> {
        let state = self.store.source().state();
        let log = self.log();
        let thinning = state.thinning().clone();
        let lacks_state = log.segments.floor(offset) + log.segments.size() <= thinning.state_before;
        let scope = if lacks_state { Scope::Everything } else { Scope::Messages };
        Needs::new(state, scope, thinning, state.undecided_before(log.offsets.acknowledged().get()))
    }

    /// The other replica's filler or blank for `place` may stand for several records, of which this one still has some. This
    /// stands for the damaged ones alone. `None` if `theirs` is any other record.
    fn stand_in(&self, place: Range<u64>, theirs: &[u8]) -> Result<Option<StandIn>> {
        let disk = self.store.disk();
        let segments = &self.log().segments;
        let is_blank = theirs.len() == BLANK_LEN;
        let view = record::parse(theirs, place.start, usize::MAX).ok().flatten();
        if view.is_some_and(|view| view.is_stub()) {
            return Ok(Some(StandIn { bytes: theirs.to_vec(), end: place.end, is_own_blank: false }));
        }
        if !is_blank && !view.is_some_and(|view| view.is_filler()) {
            return Ok(None);
        }
        let from =
            (place.start + FIXED_LEN as u64 + 1).min(segments.floor(place.start) + segments.size() - 1);
        let next = log::next_intact_in_segment(disk, segments, from)?;
        // A rest that is too short for a record has none there either.
        let next = next.filter(|&(offset, ..)| offset <= place.end + FIXED_LEN as u64 && offset != place.end);
        if let Some((end, store_ms, salt)) = next {
            let mut bytes = Vec::new();
            Filler::thinned(place.start..end, store_ms, salt).for_each(|filler| filler.encode(&mut bytes));
            return Ok(Some(StandIn { bytes, end, is_own_blank: false }));
        }
        let position = place.start - segments.floor(place.start);
        let file = disk.open(&segments.path(place.start), Access::Read)?;
        let (own, _) = file.salvage(position..position + HEAD_LEN as u64)?;
        let is_own_blank = is_blank && record::claimed_offset(&own) != place.start;
        Ok(Some(StandIn { bytes: theirs.to_vec(), end: place.end, is_own_blank }))
    }

    /// Whether the records before an offset in its segment end exactly there.
    fn is_boundary(&self, offset: u64) -> Result<bool> {
        let segments = &self.log().segments;
        let mut end = segments.floor(offset);
        let mut cursor = Cursor::with_fillers(end);
        while let Some(found) = cursor.next(segments, offset)? {
            end = found.view.end();
        }
        Ok(end == offset)
    }

    /// Whether a queue lists a message in this stretch of the log that has neither expired nor been superseded here.
    fn has_live_message(&self, place: Range<u64>) -> Result<bool> {
        let end = self.store.source().catch_up()?;
        let state = self.store.source().state();
        // No message there is newer than the record after them.
        let mut cursor = Cursor::new(place.end);
        let next = cursor.next(&self.log().segments, end).ok().flatten();
        let newest_ms = next.map_or(i64::MAX, |next| next.view.store_ms());
        for queue in state.queues() {
            if Some(newest_ms) <= state.topics().cutoff_ms(&queue.shared) {
                continue;
            }
            let first = queue.first_from(place.start.max(queue.shared.hidden_before()))?;
            let count = queue.first_from(place.end)?.saturating_sub(first);
            if count > 0 && queue.entries(first, count)?.iter().any(|entry| !entry.is_gone()) {
                return Ok(true);
            }
        }
        Ok(false)
    }
}
