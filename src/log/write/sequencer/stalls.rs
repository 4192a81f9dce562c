//! Finding what an append has to wait for. `back_pressure.rs` does the waiting.

use super::{Head, RECORD_ALLOWANCE, Sequencer, blank_len};
use crate::format::record::BLANK_LEN;
use crate::log::write::attempt::{Attempt, Stall};
use crate::log::write::needs::{Needs, Origin};
use crate::mapped::Tail;
use crate::{Error, Result};

/// The store's appends wait while the log's owner has not acknowledged this much. That bounds what the owner must send
/// at once, and what it may have to discard.
pub const MAX_UNACKNOWLEDGED: u64 = 8 << 20;

impl Sequencer {
    /// What a user's append of state records has to wait for, if the log has outgrown its size. Retention's own
    /// records must not wait for retention, so the other calls hold back only messages.
    pub fn oversize(&self) -> Option<Attempt> {
        let reach = self.log.offsets.written().get() + (self.max_append + BLANK_LEN) as u64;
        (reach > self.log.offsets.size_limit().get()).then(|| self.stalled(Stall::Oversize(reach)))
    }

    /// Call it outside the lock.
    #[cold]
    pub(super) fn stalled(&self, stall: Stall) -> Attempt {
        // Retention, too, follows only what is durable.
        if let Stall::Unsynced(target) | Stall::Oversize(target) = stall {
            self.log.offsets.requested().advance(target);
        }
        Attempt::Stalled(stall)
    }

    /// Says what an append has to wait for. If that is nothing, its bytes are claimed for it.
    #[inline(always)]
    pub(super) fn find_stall(&self, head: &mut Head, needs: Needs) -> Result<Option<Stall>> {
        let offsets = &self.log.offsets;
        offsets.check()?;
        let awaits_owner = needs.origin == Origin::Store && offsets.has_owner();
        if awaits_owner {
            offsets.check_epoch()?;
        }
        if head.closed {
            return Err(Error::closed());
        }
        if awaits_owner && head.end.saturating_sub(offsets.acknowledged().get()) >= MAX_UNACKNOWLEDGED {
            return Ok(Some(Stall::Unacknowledged(head.end - MAX_UNACKNOWLEDGED + 1)));
        }
        // State records alone add nothing to the queues. Retention needs them in order to make room.
        if needs.has_messages {
            self.back_pressure.check_refusal()?;
        }
        if head.end.saturating_sub(offsets.durable().get()) >= self.max_unsynced {
            return Ok(Some(Stall::Unsynced(head.end - self.max_unsynced + 1)));
        }
        // Dispatch can follow only what readers may see, so unsynced bytes do not count as its lag.
        let dispatchable = if self.log.waits_for_sync { offsets.acknowledged().get() } else { head.end };
        if needs.has_messages && dispatchable >= offsets.lag_limit().get() {
            return Ok(Some(Stall::Lagging(dispatchable + 1)));
        }

        let reach = head.end + (needs.size + BLANK_LEN) as u64;
        if needs.has_messages && needs.origin == Origin::Store && reach > offsets.size_limit().get() {
            return Ok(Some(Stall::Oversize(reach)));
        }

        // The count is read before the pool is, so that a notification which comes in between is not missed.
        let next_notification = self.pool.notifications().get() + 1;
        if head.tail.is_none() {
            head.tail = self.pool.take()?;
        }
        let Some(tail) = &mut head.tail else { return Ok(Some(Stall::Segment(next_notification))) };
        let rolls = needs.rolls(tail);
        if rolls && blank_len(tail) > self.max_append + BLANK_LEN {
            // One append can overwrite only so much of a recycled segment that is closed early.
            tail.give_up_claim();
            let position = tail.offset() - tail.file().start() + BLANK_LEN as u64;
            self.pool.want_wiped(tail.file().start() + position.next_multiple_of(RECORD_ALLOWANCE));
            return self.pool.check().map(|()| Some(Stall::Segment(next_notification)));
        }
        let size = needs.size;
        let reserved = if needs.leaves_room { size + self.state_room } else { size };
        let needs_next = rolls || reserved + BLANK_LEN > tail.room();
        if needs_next && head.next.is_none() {
            self.pool.want_next(tail.file());
            head.next = self.pool.take()?;
        }
        let is_ready = match &head.next {
            Some(next) if rolls => self.is_reserved(next, reserved)?,
            None if needs_next => false,
            _ => self.is_reserved(tail, reserved)?,
        };
        if !is_ready {
            return Ok(Some(Stall::Segment(next_notification)));
        }
        let is_claimed = match &mut head.next {
            // The page after the last append is always reserved, so the blank has its blocks.
            Some(next) if rolls => claim(tail, blank_len(tail))? && claim(next, size)?,
            _ => claim(tail, size)?,
        };
        if !is_claimed {
            return Ok(Some(Stall::Warming(next_notification)));
        }
        let Some(staging) = &self.staging else { return Ok(None) };
        // The offset is read before the buffers are, so that a buffer which is freed in between is not missed.
        let in_file = offsets.in_file().get();
        Ok((!staging.has_room(rolls)).then_some(Stall::Staging(in_file + 1)))
    }

    /// Whether the next `size` bytes of a segment have their blocks. If not, the allocator is asked for them.
    #[inline(always)]
    fn is_reserved(&self, tail: &Tail, size: usize) -> Result<bool> {
        let end = tail.offset() + size.min(tail.room()) as u64;
        if tail.file().is_reserved(end) {
            return Ok(true);
        }
        self.pool.want_blocks(tail.file(), end);
        self.pool.check().map(|()| false)
    }
}

/// Readies the next `len` bytes of a segment for an append. False means that the warmer is filling them just now.
#[inline(always)]
fn claim(tail: &mut Tail, len: usize) -> Result<bool> {
    tail.unshare(len)?;
    Ok(tail.claim(len))
}
