//! Encoding large records outside the append lock. Each leaves a gap in its segment, and the gaps are closed in order.
//!
//! Invariant: the written offset does not pass a gap. Any other append first waits until there is none.

use std::slice;
use std::sync::{MutexGuard, PoisonError};

use super::{Head, Sequencer};
use crate::format::encode::{BodyCrc, Placement};
use crate::log::write::attempt::Placed;
use crate::log::write::needs::{Needs, Origin};
use crate::mapped::Tail;
use crate::sync::{Stoppable, lock};
use crate::{Error, ErrorKind, Message, QueueOffset, Result};

/// The record of a body of this size is encoded outside the lock. A smaller copy is quicker than taking the lock again.
pub const LARGE_BODY: usize = 8 << 10;

impl Sequencer {
    /// Leaves a gap for the record, and fills that outside the lock, beside other threads that do the same. `None` leaves
    /// a case that is out of the ordinary to [`try_write`](Self::try_write).
    #[inline(never)]
    pub(super) fn try_write_large(&self, message: &Message<'_>) -> Result<Option<Placed>> {
        let (encoder, size) = self.measure(slice::from_ref(message))?;
        if self.staging.is_some()
            || message.expected_offset.is_some()
            || message.is_state
            || !encoder.has_stamp
        {
            return Ok(None);
        }
        let body_crc = BodyCrc::of(message.body);
        let needs = Needs { size, from: 0, has_messages: true, leaves_room: true, origin: Origin::Store };
        let now_ms = self.now_ms()?;
        let offsets = &self.log.offsets;

        let mut guard = self.wait_while(self.lock_with_gaps()?, |head| head.waiting > 0);
        let head = &mut *guard;
        let topic = head.queue_ends.checked_topic(message)?;
        if self.find_stall(head, needs)?.is_some() {
            return Ok(None);
        }
        let offset = head.end;
        let goes_on = |tail: &&mut Tail| !needs.rolls(tail) && tail.offset() == offset && tail.position() > 0;
        let (Some(salt), Some(tail)) = (head.salt, head.tail.as_mut().filter(goes_on)) else {
            return Ok(None);
        };
        let mut gap = tail.leave_gap(size);
        let (end, store_ms) = (offset + size as u64, now_ms.max(head.last_store_ms));
        let place = Placement { offset, queue_offset: 0, store_ms, durable: offsets.durable().get(), salt };
        let place = self.enqueue(place, &mut head.queue_ends, topic, &encoder);
        head.last_store_ms = store_ms;
        head.advance(end, 1, Origin::Store);
        drop(guard);

        encoder.write(gap.bytes(), place, body_crc);

        let mut head = self.wait_while(lock(&self.head), |_| offsets.written().get() < offset);
        let tail = head.tail.as_mut().ok_or_else(Error::closed)?;
        let positions = tail.close_gap(gap);
        self.note_filled(tail, positions);
        self.publish(end);
        let is_awaited = head.has_gaps() || head.waiting > 0;
        drop(head);
        if is_awaited {
            self.gaps_changed.notify_all();
        }
        Ok(Some(Placed { offset, end, queue_offset: Some(QueueOffset(place.queue_offset)), store_ms }))
    }

    /// Takes the append lock, once no record is being encoded outside it.
    #[inline(always)]
    pub(super) fn lock(&self) -> Result<MutexGuard<'_, Head>> {
        let head = self.lock_with_gaps()?;
        Ok(if head.has_gaps() { self.await_gaps(head) } else { head })
    }

    #[inline(always)]
    fn lock_with_gaps(&self) -> Result<MutexGuard<'_, Head>> {
        self.head.lock().map_err(|_| self.log.offsets.fail(Error::new(ErrorKind::Io, "an append panicked")))
    }

    #[cold]
    pub(super) fn await_gaps<'a>(&self, mut head: MutexGuard<'a, Head>) -> MutexGuard<'a, Head> {
        head.waiting += 1;
        head = self.wait_while(head, |head| head.has_gaps());
        head.waiting -= 1;
        self.gaps_changed.notify_all();
        head
    }

    fn wait_while<'a>(
        &self,
        head: MutexGuard<'a, Head>,
        holds: impl FnMut(&mut Head) -> bool,
    ) -> MutexGuard<'a, Head> {
        self.gaps_changed.wait_while(head, holds).unwrap_or_else(PoisonError::into_inner)
    }
}
