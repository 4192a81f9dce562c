//! Writing rows and timers again at the log's end, so that retention can delete the segments that have them.

use crate::Result;
use crate::format::state;
use crate::store::write::{Appender, Batch};

/// Once it has succeeded, no row and no timer depends on a record before `offset`.
pub fn carry_forward(appender: &Appender, offset: u64) -> Result<()> {
    let state = appender.state();
    // A row that has a change pending is left out, since that change moves it. The next round sees to the rest.
    while !state.tables().rewrite_before(offset, 0, |_| true).is_empty() {
        appender.write_if_due(Batch::MoveRows(offset))?;
        appender.settle()?;
    }
    let mut from = 0;
    while let Some(timer) = state.next_timer(from).filter(|timer| timer.at < offset) {
        let record = state.timer_record(timer)?;
        appender.write_if_due(match state::waiting_message(record.view()) {
            Some(waiting) => Batch::MoveTimer(timer, waiting.bytes()),
            None => Batch::EndTimer(timer, None),
        })?;
        from = timer.at + 1;
    }
    if from > 0 { appender.settle() } else { Ok(()) }
}
