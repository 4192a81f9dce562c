//! Verifying, repairing and backing up a store's files.

mod backup;
mod repair;
mod verify;

use std::path::Path;

pub use repair::Repair;
use repair::RepairPlan;
pub use verify::Verification;

use crate::store::{locate, open};
use crate::{LogOffset, Options, Result, Store};

impl Store {
    /// Makes a closed, consistent copy in `to`, with every message acknowledged before this call.
    /// Appends and retention can go on meanwhile. `progress` is told how many of how many bytes are copied.
    /// Returns where the copy's log ends.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) if `to` is not empty or lies within the store,
    /// [`Damaged`](crate::ErrorKind::Damaged) if this store is, or an I/O error. `to` is then of no use.
    pub fn backup(&self, to: impl AsRef<Path>, progress: impl FnMut(u64, u64)) -> Result<LogOffset> {
        self.check_process()?;
        let options = self.options();
        let mut io = locate::for_backup(self.source().state().disk(), to.as_ref(), options)?;
        let lock = locate::lock(io.disk())?;
        let end = backup::copy_store(self.source(), &mut io, options, progress)?;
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
        verify::verify(&disk, &options, progress)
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
}
