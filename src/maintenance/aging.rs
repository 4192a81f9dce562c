//! Rolling a segment by age, so that retention can delete the messages of a quiet store too.

use std::time::Duration;

use crate::Result;
use crate::clock::Clock;
use crate::derived::TableWriter;
use crate::format::state;
use crate::log::Cursor;

#[derive(Debug)]
pub struct Aging {
    clock: Clock,
    max_age_ms: i64,
    /// The last segment holds only state records before this log offset. They alone do not make it old.
    searched: u64,
}

impl Aging {
    pub fn new(clock: Clock, max_age: Duration) -> Self {
        Self { clock, max_age_ms: max_age.as_millis().try_into().unwrap_or(i64::MAX), searched: 0 }
    }

    /// Rolls the last segment if its first message is too old.
    pub fn roll_if_old(&mut self, writer: &TableWriter) -> Result<()> {
        let log = writer.derived().log();
        let end = log.visible().get();
        let start = log.segments.floor(end);
        let mut cursor = Cursor::new(self.searched.max(start));
        while let Some(found) = cursor.next(&log.segments, end)? {
            if state::is_state(found.view) {
                self.searched = found.view.end();
                continue;
            }
            let is_old = self.clock.now_ms().saturating_sub(found.view.store_ms()) >= self.max_age_ms;
            if is_old {
                writer.roll(start)?;
                // Retention keeps the segment of the last acknowledged record, so the roll must be that.
                log.offsets.flush_to(log.offsets.written().get())?;
            }
            break;
        }
        Ok(())
    }
}
