//! Carrying out the erasures that the log has ordered. Each copy of the log does so for itself.
//!
//! Invariant: the catalog says that they are done only once no file has their bytes. After a crash, the work begins again.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::routine::Effort;
use super::{Thinner, is_short};
use crate::format::names::{DAMAGED_PREFIX, INCOMING_PREFIX};
use crate::format::record::BLANK_LEN;
use crate::io::{Access, Io};
use crate::log::{self, Quarantine};
use crate::mapped::read_marker;
use crate::store::background::Maintenance;
use crate::store::thinning::needs::Scope;
use crate::store::thinning::survey::Survey;
use crate::store::write::Batch;
use crate::sync::{Stoppable, lock};
use crate::{Error, ErrorKind, IoBackend, Result};

impl Thinner {
    /// Says whether none is left. If one is, it waits for the log's owner.
    pub fn erase(&mut self) -> Result<bool> {
        let end = self.dispatched_end()?;
        let state = Arc::clone(&self.state);
        let segments = &state.log().segments;
        let erased_before = state.thinning().erased_before;
        let orders = state
            .tables()
            .topics
            .erasures()
            .map(|(_, erasure)| erasure.ordered_at)
            .filter(|&at| at < end)
            .max();
        let Some(last_order) = orders.filter(|&at| at >= erased_before) else { return Ok(true) };
        let restarts = state.log().offsets.restarts().get();
        let until = segments.floor(last_order) + segments.size();
        if is_short(&state, self.free_space) {
            // The topic may have filled the disk, and closing its last segment takes room.
            self.maintenance.with(Maintenance::expire_deleted)?;
            self.thin_due(Effort::Asked)?;
        }
        self.close_before(until)?;
        if self.claim(until) < until {
            return Ok(false);
        }
        let is_set_aside =
            |name: &String| name.starts_with(DAMAGED_PREFIX) || name.starts_with(INCOMING_PREFIX);
        if state.disk().list(segments.dir())?.iter().any(is_set_aside) {
            return Err(Error::new(ErrorKind::WouldBlock, "the node is replacing its log"));
        }
        self.maintenance.with(Maintenance::expire_deleted)?;
        self.remove_messages(until, |survey| survey.removes_erased)?;
        self.maintenance.with(|maintenance| {
            maintenance.check_not_restarted(restarts)?;
            let mut io = Io::new(state.disk().clone(), IoBackend::Syscall)?;
            // This comes last, since retention may have freed a segment before it was thinned.
            maintenance.discard_freed()?;
            self.wipe_stale_bytes(&mut io)?;
            io.sync_dir(segments.dir())?;
            // A lone store has emptied it when it gave the order. If it erases again, after its catalog was lost, what a
            // later repair has kept stays.
            Quarantine::erase_before(
                &mut io,
                if state.log().offsets.has_owner() { u64::MAX } else { last_order },
            )?;
            state.thinning().erased_before = last_order + 1;
            maintenance.remove_expired_files()
        })?;
        Ok(true)
    }

    /// Makes sure that the segments before `until` are closed, so that they can be thinned.
    pub fn close_before(&self, until: u64) -> Result<()> {
        if self.dispatched_end()? <= until {
            self.appender.state().log().offsets.check_epoch()?;
            self.appender.write(Batch::Roll(until))?;
            self.appender.settle()?;
        }
        Ok(())
    }

    /// Surveys each segment before `until`, and thins those that `is_due` accepts, however little that gains. It fails on
    /// a damaged one only after it has seen to the others.
    pub fn remove_messages(&mut self, until: u64, is_due: impl Fn(&Survey) -> bool) -> Result<()> {
        let state = Arc::clone(&self.state);
        let segments = &state.log().segments;
        let mut needs = self.needs(&state, Scope::Messages)?;
        let check_running = || state.log().offsets.check_running();
        let mut damage = None;
        for start in (segments.start()..until).step_by(segments.size() as usize) {
            let Some(file) = segments.get(start) else { continue };
            let outcome =
                Survey::of(file, &mut needs, self.dispatched_end()?, check_running).and_then(|survey| {
                    if is_due(&survey) {
                        self.rewrite(survey, &mut needs, 0, check_running).map(drop)
                    } else {
                        self.erase_after_blank(&survey)
                    }
                });
            match outcome {
                Err(error) if error.kind() == ErrorKind::Damaged => damage = damage.or(Some(error)),
                outcome => outcome?,
            }
            // Appends must not wait for all of this.
            if self.backlog.is_awaited.load(Ordering::Relaxed) {
                self.thin_due(Effort::Routine)?;
            }
        }
        damage.map_or(Ok(()), Err)
    }

    /// A broker cuts its log without erasing, so what it has cut off may lie there.
    fn erase_after_blank(&self, survey: &Survey) -> Result<()> {
        self.maintenance.with(|_| {
            let (disk, source) = (self.state.disk(), &survey.file);
            if self
                .state
                .log()
                .segments
                .get(source.start())
                .is_none_or(|current| !Arc::ptr_eq(&current, source))
            {
                return Ok(());
            }
            let file = disk.open(source.path(), Access::Write)?;
            let blank =
                log::blank_offset(&self.state.log().segments, source.start(), false)?.max(survey.records_end);
            if file.erase(blank + BLANK_LEN as u64 - source.start()..source.len() as u64, true)? > 0 {
                Io::new(disk.clone(), IoBackend::Syscall)?.sync_file(&file)?;
            }
            Ok(())
        })
    }

    /// Erases what recycled segments hold beyond the log's end. Appends wait meanwhile.
    fn wipe_stale_bytes(&self, io: &mut Io) -> Result<()> {
        let log = self.state.log();
        if read_marker(io.disk(), log.segments.dir())?.is_none() {
            return Ok(());
        }
        // An append needs a segment from the allocator, so none goes in while that is held.
        let mut allocator = lock(&self.allocator);
        let allocator = allocator.as_mut().ok_or_else(|| log.offsets.stop_error())?;
        self.appender.sequencer().release();
        let cut =
            log.offsets.sync().and_then(|()| log::cut_off(io, &log.segments, log.offsets.written().get()));
        cut.map_err(|cause| if cause.kind() == ErrorKind::Closed { cause } else { log.offsets.fail(cause) })?;
        allocator.restart();
        Ok(())
    }
}
