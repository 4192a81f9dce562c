//! Writing rows and timers again at the log's end, so that retention can delete the segments that have them.
//!
//! Thinning could leave them where they are. But then no later segment could be deleted either, and a quiet group or a distant
//! timer would have the log's files pile up for ever. So thinning does that only where this fails.

use crate::Result;
use crate::format::state::{self, Change};
use crate::store::write::{Appender, Batch};

/// Once it has succeeded, thinning need keep no record of a row before `offset`, nor any that removes one.
pub fn restate_rows(appender: &Appender, offset: u64) -> Result<()> {
    move_rows(appender, offset)?;
    appender.write(Batch::Changes(&[Change::Restated { before: offset }]))?;
    appender.settle()
}

fn move_rows(appender: &Appender, offset: u64) -> Result<()> {
    // A row that has a change pending is left out, since that change moves it. The next round sees to the rest.
    while !appender.state().tables().rewrite_before(offset, 0, |_| true).is_empty() {
        appender.write_if_due(Batch::MoveRows(offset))?;
        appender.settle()?;
    }
    Ok(())
}

/// Once it has succeeded, no row and no timer depends on a record before `offset`.
pub fn carry_forward(appender: &Appender, offset: u64) -> Result<()> {
    let state = appender.state();
    move_rows(appender, offset)?;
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
