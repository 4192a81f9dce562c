//! The store's calls for deleting topics, retention, backups, verifying and repair. `maintenance` does the work.

use std::path::Path;
use std::sync::Arc;

use super::{Store, locate, open};
use crate::format::names;
use crate::format::state::{self, Change};
use crate::maintenance::{self, Maintenance, RepairPlan, Retention};
use crate::{Error, ErrorKind, LogOffset, Options, Repair, Result, Ticket, Trimmed, Verification};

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
        let derived = writer.derived();
        self.flush()?;
        let had_unfinished = self.discard_unfinished(topic)?;
        let has_queues = derived.queues().iter().any(|queue| queue.topic == topic && queue.exists());
        if !had_unfinished && !has_queues && !derived.positions()?.iter().any(|saved| saved.topic == topic) {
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
        self.await_durable(Some(self.append_change(Change::TopicDeleted { topic, before: None })?))
    }

    /// Rolls back a topic's undecided messages, and cancels its timed ones. Says whether there were any.
    fn discard_unfinished(&self, topic: &str) -> Result<bool> {
        let mut count = 0;
        for prepared in self.undecided()?.iter().filter(|prepared| prepared.topic() == topic) {
            count += unless_gone(self.roll_back(prepared.offset()))?.map_or(0, |_| 1);
        }
        let writer = self.writer()?;
        let writer = writer.appender().table_writer();
        let mut from = 0;
        while let Some(timer) = writer.next_timer(from) {
            let record = match writer.timer_record(timer) {
                // Its topic cannot be told, and it is never delivered.
                Err(error) if error.kind() == ErrorKind::Damaged => None,
                record => unless_gone(record)?,
            };
            let waiting = record.as_ref().and_then(|record| state::waiting_message(record.view()));
            if waiting.is_some_and(|waiting| waiting.topic() == topic) {
                writer.end_timer(timer, None)?;
                count += 1;
            }
            from = timer.at + 1;
        }
        Ok(count > 0)
    }

    /// Appends one change to the tables.
    pub(crate) fn append_change(&self, change: Change<'_>) -> Result<Ticket> {
        self.writer()?.appender().blocking(|appender| appender.table_writer().try_change(change.clone()))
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
        if !self.is_replica() {
            self.flush()?;
        }
        self.writer()?.with_maintenance(trim)
    }

    /// What [`trim`](Self::trim) would do now. It also works on a read-only store.
    ///
    /// # Errors
    /// [`Damaged`](crate::ErrorKind::Damaged) if the log cannot be read.
    pub fn plan_trim(&self) -> Result<Trimmed> {
        let end = self.source().catch_up()?;
        let retention = Retention::new(Arc::clone(self.source().derived()), &self.0.options);
        let wanted = retention.expired_before(end)?;
        retention.plan(wanted, end)
    }

    /// Makes a closed, consistent copy in `to`, with every message acknowledged before this call.
    /// Appends and retention can go on meanwhile. `progress` is told how many of how many bytes are copied.
    /// Returns where the copy's log ends.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `to` is not empty or lies within the store,
    /// [`Damaged`](crate::ErrorKind::Damaged) if this store is, or an I/O error. `to` is then of no use.
    pub fn backup(&self, to: impl AsRef<Path>, progress: impl FnMut(u64, u64)) -> Result<LogOffset> {
        self.0.process.check()?;
        let options = &self.0.options;
        let mut io = locate::for_backup(self.source().derived().disk(), to.as_ref(), options)?;
        let lock = locate::lock(io.disk())?;
        let end = maintenance::copy_store(&self.source(), &mut io, options, progress)?;
        // Opening the copy builds its queues and its index.
        let options = Options { deliver_timed: false, ..Options::default().io(options.io) };
        open::for_writing(io, lock, options)?.close()?;
        Ok(LogOffset(end))
    }

    /// Checks every checksum, queue entry and index entry of the store in `dir`, and changes nothing.
    /// `progress` is told how many of how many bytes of log have been checked.
    ///
    /// It works beside a writer and after a crash. Entries that recovery would add are not missed.
    ///
    /// # Errors
    /// Damage is in the result. An error means that the check could not be made.
    pub fn verify(
        dir: impl AsRef<Path>,
        options: Options,
        progress: impl FnMut(u64, u64),
    ) -> Result<Verification> {
        let disk = locate::existing(dir.as_ref(), &options)?;
        maintenance::verify(&disk, &options, progress)
    }

    /// Says what [`repair`](Self::repair) would do to the store in `dir`, and changes nothing.
    ///
    /// # Errors
    /// As [`verify`](Self::verify).
    pub fn plan_repair(dir: impl AsRef<Path>, options: Options) -> Result<Repair> {
        let disk = locate::existing(dir.as_ref(), &options)?;
        open::check_is_lone(&disk)?;
        Ok(RepairPlan::make(&disk, &options)?.into_report())
    }

    /// Makes the damaged store in `dir` sound. Every intact record stays at its offset, also when the rest
    /// of its batch is lost.
    ///
    /// # Errors
    /// [`Locked`](crate::ErrorKind::Locked) if the store is open for writing, or the I/O error that stopped it.
    pub fn repair(dir: impl AsRef<Path>, options: Options) -> Result<Repair> {
        let options = Options { create: false, deliver_timed: false, ..options.without_retention() };
        let mut io = locate::for_writing(dir.as_ref(), &options)?;
        let lock = locate::lock(io.disk())?;
        open::check_is_lone(io.disk())?;
        let mut plan = RepairPlan::make(io.disk(), &options)?;
        locate::check_tail_is_free(io.disk(), plan.scan())?;
        if plan.has_problems() {
            plan.carry_out(&mut io, &options.clock)?;
            // Opening the store rebuilds its queues and its index.
            open::for_writing(io, lock, options)?.close()?;
        }
        Ok(plan.into_report())
    }

    #[cfg(test)]
    pub(crate) fn checkpoint(&self) -> Result<()> {
        self.writer()?.with_maintenance(Maintenance::checkpoint)
    }
}

/// `None` for a message that has been decided or moved meanwhile.
fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
