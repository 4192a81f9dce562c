//! The store's calls for deleting topics, and for retention.

use std::sync::Arc;

use super::Store;
use super::background::{Maintenance, Retention};
use super::write::Batch;
use crate::format::names;
use crate::format::state::{self, Change};
use crate::{Error, ErrorKind, LogOffset, Result, Ticket, Trimmed};

impl Store {
    /// Durably deletes a topic: its messages, those that are undecided or wait for their time, and all positions in it.
    ///
    /// No read shows them again. Their bytes stay in the log until retention deletes their segments. If the topic is
    /// used again, its queues go on at their next offsets, so that no offset ever names two messages.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is nothing to delete. Otherwise as [`append`](Self::append).
    pub fn delete_topic(&self, topic: &str) -> Result<()> {
        names::check_stored_topic(topic)?;
        let writer = self.writer()?;
        let state = writer.state();
        self.settle()?;
        let had_unfinished = self.discard_unfinished(topic)?;
        let has_queues = state.queues().iter().any(|queue| queue.topic == topic && queue.exists());
        if !had_unfinished && !has_queues && !state.positions()?.iter().any(|saved| saved.topic == topic) {
            return Err(Error::no_topic(topic));
        }
        self.record_deletion(topic)
    }

    /// As [`delete_topic`](Self::delete_topic), whether or not the store has anything of it.
    #[cfg(feature = "server")]
    pub(crate) fn erase_topic(&self, topic: &str) -> Result<()> {
        match self.delete_topic(topic) {
            Err(error) if error.kind() == ErrorKind::NotFound => self.record_deletion(topic),
            deleted => deleted,
        }
    }

    fn record_deletion(&self, topic: &str) -> Result<()> {
        self.move_positions_to_log(|_, found| found == topic)?;
        self.await_durable([self.append_change(Change::TopicDeleted { topic, before: None })?])?;
        // A reader that is under way learns of the deletion without catching up.
        self.source().catch_up().map(drop)
    }

    /// Rolls back a topic's undecided messages, and cancels its timed ones. Says whether there were any.
    fn discard_unfinished(&self, topic: &str) -> Result<bool> {
        let mut count = 0;
        for prepared in self.undecided()?.iter().filter(|prepared| prepared.topic() == topic) {
            count += unless_gone(self.roll_back(prepared.offset()))?.map_or(0, |_| 1);
        }
        let writer = self.writer()?;
        let state = writer.state();
        let mut from = 0;
        while let Some(timer) = state.next_timer(from) {
            let record = match state.timer_record(timer) {
                // Its topic cannot be told, and it is never delivered.
                Err(error) if error.kind() == ErrorKind::Damaged => None,
                record => unless_gone(record)?,
            };
            let waiting = record.as_ref().and_then(|record| state::waiting_message(record.view()));
            if waiting.is_some_and(|waiting| waiting.topic() == topic) {
                writer.appender().write_if_due(Batch::EndTimer(timer, None))?;
                count += 1;
            }
            from = timer.at + 1;
        }
        Ok(count > 0)
    }

    /// Appends one change to the tables.
    pub(crate) fn append_change(&self, change: Change<'_>) -> Result<Ticket> {
        self.write(Batch::Changes(&[change]))
    }

    /// Blocks until all that has been appended is acknowledged and applied.
    pub(crate) fn settle(&self) -> Result<()> {
        self.writer()?.appender().settle()
    }

    /// Applies the retention options now. The store also does so by itself.
    ///
    /// # Errors
    /// [`ReadOnly`](crate::ErrorKind::ReadOnly), [`Closed`](crate::ErrorKind::Closed), or the I/O error that stopped it.
    pub fn trim(&self) -> Result<Trimmed> {
        self.trim_with(Maintenance::trim)
    }

    /// Deletes the segments that lie wholly before `offset`, whatever the retention options.
    ///
    /// # Errors
    /// As [`trim`](Self::trim).
    pub fn trim_before(&self, offset: LogOffset) -> Result<Trimmed> {
        self.trim_with(|maintenance| maintenance.trim_before(offset.0))
    }

    fn trim_with(&self, trim: impl FnOnce(&mut Maintenance) -> Result<Trimmed>) -> Result<Trimmed> {
        self.source().log().offsets.sync()?;
        self.writer()?.with_maintenance(trim)
    }

    /// What [`trim`](Self::trim) would do now. It also works on a read-only store.
    ///
    /// # Errors
    /// [`Damaged`](crate::ErrorKind::Damaged) if the log cannot be read.
    pub fn plan_trim(&self) -> Result<Trimmed> {
        let end = self.source().catch_up()?;
        let retention = Retention::new(Arc::clone(self.source().state()), self.options());
        let wanted = retention.expired_before(end)?;
        retention.plan(wanted, end)
    }

    #[cfg(test)]
    pub(crate) fn between_checkpoints<T>(&self, look: impl FnOnce() -> T) -> T {
        self.writer().and_then(|writer| writer.with_maintenance(|_| Ok(look()))).unwrap()
    }

    #[cfg(test)]
    pub(crate) fn checkpoint(&self) -> Result<()> {
        self.writer()?.with_maintenance(|maintenance| maintenance.checkpoint(crate::state::Purpose::Routine))
    }
}

/// `None` for a message that has been decided or moved meanwhile.
fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
