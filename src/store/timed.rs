//! The store's calls for the timed messages that wait.

use super::Store;
use crate::format::record::View;
use crate::format::snapshot::Timer;
use crate::format::state;
use crate::{ErrorKind, LogOffset, Message, Record, Result};

/// A timed message that has not been delivered.
#[derive(Debug)]
pub(crate) struct Waiting {
    timer: Timer,
    record: Record,
}

impl Waiting {
    pub fn id(&self) -> LogOffset {
        LogOffset(self.timer.id)
    }

    pub fn due_ms(&self) -> i64 {
        self.timer.due_ms
    }

    pub fn message(&self) -> Option<View<'_>> {
        state::waiting_message(self.record.view())
    }
}

impl Store {
    /// The timed messages that wait now, in the order of the log.
    pub(crate) fn waiting(&self) -> Result<impl Iterator<Item = Result<Waiting>>> {
        let writer = self.writer()?;
        let mut from = 0;
        Ok(std::iter::from_fn(move || {
            let writer = writer.appender().table_writer();
            loop {
                let timer = writer.next_timer(from)?;
                from = timer.at + 1;
                match writer.timer_record(timer) {
                    // Retention has written it again, further on.
                    Err(error) if error.kind() == ErrorKind::NotFound => {}
                    record => return Some(record.map(|record| Waiting { timer, record })),
                }
            }
        }))
    }

    /// Cancels a timed message and appends another message, as one. It does nothing if that has been delivered.
    pub(crate) fn replace_waiting(&self, waiting: &Waiting, by: Message<'_>) -> Result<()> {
        self.writer()?.appender().table_writer().end_timer(waiting.timer, Some(by))
    }
}
