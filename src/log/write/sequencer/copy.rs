//! Appending records that another log has placed, as a replica does.

use super::Sequencer;
use crate::format::sync_stamp::Salt;
use crate::format::{record_crc, state};
use crate::log::Run;
use crate::log::write::attempt::{Attempt, Placed};
use crate::log::write::needs::{Needs, Origin};
use crate::{Error, Result};

impl Sequencer {
    /// Appends another log's records as they are. The caller must then [announce](Self::announce) it.
    pub fn try_copy(&self, run: &Run<'_>) -> Result<Attempt> {
        let size = run.bytes.len();
        let count = run.records.iter().filter(|&&view| !state::is_state(view)).count() as u64;
        let needs = Needs {
            size,
            from: run.offset,
            has_messages: count > 0,
            leaves_room: false,
            origin: Origin::Owner,
        };
        let mut guard = self.lock()?;
        let head = &mut *guard;
        if head.end != run.after {
            return Err(Error::not_at_end(run.after, head.end));
        }
        if let Some(stall) = self.find_stall(head, needs)? {
            drop(guard);
            return Ok(self.stalled(stall));
        }
        let tail = self.tail_for(&mut head.tail, &mut head.next, needs)?;
        self.log.ensure(tail.offset() == run.offset, "copied records keep their offsets")?;
        let (segment_start, is_guarded) = (tail.file().start(), tail.file().is_guarded());
        self.fill(tail, size, false, |out| out.copy_from_slice(run.bytes))?;
        let mut is_salted = true;
        for &view in &run.records {
            let salt =
                Salt::of(view.properties()).filter(|_| !record_crc::may_be_inherited(view.properties()));
            is_salted &= salt.is_some() && (salt == head.salt || view.offset() == segment_start);
            head.salt = salt;
            head.take_in(view);
        }
        let end = run.offset + size as u64;
        if is_guarded && !is_salted {
            self.log.offsets.note_unsalted(end);
        }
        head.advance(end, count, Origin::Owner);
        self.publish(end);
        let placed = Placed { offset: run.offset, end, queue_offset: None, store_ms: head.last_store_ms };
        Ok(Attempt::Appended(self.receipt(placed)))
    }
}
