//! The store's calls for retention, backups, verifying and repair. `maintenance` does the work.

use std::path::Path;
use std::sync::Arc;

use super::{Store, locate, open};
use crate::maintenance::{self, Maintenance, RepairPlan, Retention};
use crate::{LogOffset, Options, Repair, Result, Trimmed, Verification};

impl Store {
    /// Applies the retention options now. The store also does so by itself.
    ///
    /// # Errors
    /// [`ReadOnly`](crate::ErrorKind::ReadOnly), [`Closed`](crate::ErrorKind::Closed), or the I/O error that stopped it.
    pub fn trim(&self) -> Result<Trimmed> {
        self.flush()?;
        self.writer()?.with_maintenance(Maintenance::trim)
    }

    /// Deletes the segments that lie wholly before `offset`, whatever the retention options.
    ///
    /// # Errors
    /// As [`trim`](Self::trim).
    pub fn trim_before(&self, offset: LogOffset) -> Result<Trimmed> {
        self.flush()?;
        self.writer()?.with_maintenance(|maintenance| maintenance.trim_before(offset.0))
    }

    /// What [`trim`](Self::trim) would do now. It also works on a read-only store.
    ///
    /// # Errors
    /// [`Damaged`](crate::ErrorKind::Damaged) if the log cannot be read.
    pub fn plan_trim(&self) -> Result<Trimmed> {
        let end = self.0.source.catch_up()?;
        let retention = Retention::new(Arc::clone(self.0.source.derived()), &self.0.options);
        let wanted = retention.expired_before(end)?;
        Ok(retention.plan(wanted, end))
    }

    /// Makes a closed, consistent copy in `to`, with every message acknowledged before this call.
    /// Appends and retention can go on meanwhile. `progress` is told how many of how many bytes are copied.
    /// Returns where the copy's log ends.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `to` is not empty or lies within the store,
    /// [`Damaged`](crate::ErrorKind::Damaged) if this store is, or an I/O error. `to` is then of no use.
    pub fn backup(&self, to: impl AsRef<Path>, progress: impl FnMut(u64, u64)) -> Result<LogOffset> {
        let options = &self.0.options;
        let mut io = locate::for_backup(self.0.source.derived().disk(), to.as_ref(), options)?;
        let lock = locate::lock(io.disk())?;
        let end = maintenance::copy_store(self.groups(), &mut io, options, progress)?;
        // Opening the copy builds its queues and its index.
        open::for_writing(io, lock, Options::default().io(options.io))?.close()?;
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
        Ok(RepairPlan::make(&disk, &options)?.into_report())
    }

    /// Makes the damaged store in `dir` sound. Every intact record stays at its offset, also when the rest
    /// of its batch is lost.
    ///
    /// # Errors
    /// [`Locked`](crate::ErrorKind::Locked) if the store is open for writing, or the I/O error that stopped it.
    pub fn repair(dir: impl AsRef<Path>, options: Options) -> Result<Repair> {
        let options = Options {
            create: false,
            retention_age: None,
            retention_bytes: None,
            delete_when_full: false,
            ..options
        };
        let mut io = locate::for_writing(dir.as_ref(), &options)?;
        let lock = locate::lock(io.disk())?;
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
