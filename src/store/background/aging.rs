//! Rolling a segment by age, so that retention can delete the messages of a quiet store too.

use std::time::Duration;

use crate::Result;
use crate::clock::Clock;
use crate::format::state;
use crate::log::Cursor;
use crate::store::write::{Appender, Batch};

#[derive(Debug)]
pub struct Aging {
    clock: Clock,
    max_age_ms: i64,
    /// The last segment holds only state records before this log offset. They alone do not make it old.
    searched: u64,
    /// The offset of the last segment's first message, and the earliest time at which that is known to have been there.
    first: Option<(u64, i64)>,
}

impl Aging {
    pub fn new(clock: Clock, max_age: Duration) -> Self {
        Self {
            clock,
            max_age_ms: max_age.as_millis().try_into().unwrap_or(i64::MAX),
            searched: 0,
            first: None,
        }
    }

    /// Rolls the last segment if its first message is too old.
    pub fn roll_if_old(&mut self, appender: &Appender) -> Result<()> {
        let log = appender.state().log();
        let end = log.visible().get();
        let start = log.segments.floor(end);
        let mut cursor = Cursor::new(self.searched.max(start));
        while let Some(found) = cursor.next(&log.segments, end)? {
            if state::is_state(found.view) {
                self.searched = found.view.end();
                continue;
            }
            // A store time lies in the future after a clock that was ahead has been set right.
            let now_ms = self.clock.now_ms();
            let store_ms = found.view.store_ms();
            let known = self.first.filter(|&(offset, _)| offset == found.view.offset() && store_ms > now_ms);
            let since_ms = known.map_or(store_ms, |(_, seen_ms)| seen_ms).min(now_ms);
            self.first = Some((found.view.offset(), since_ms));
            if now_ms.saturating_sub(since_ms) >= self.max_age_ms {
                appender.write(Batch::Roll(start + log.segments.size()))?;
                // Retention keeps the segment of the last acknowledged record, so the roll must be that.
                log.offsets.flush_to(u64::MAX)?;
            }
            break;
        }
        Ok(())
    }
}
