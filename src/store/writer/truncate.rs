//! Moving the end of a log while its store stays open: truncating it, or putting another log in its place.
//!
//! The state and the readers have seen only what is acknowledged, so a truncation leaves them alone. All that changes is
//! the writer's own: the offsets, the segments at the tail, and what is pending.
//!
//! Invariant: the epoch has ended and no append can go in, from before the first byte is erased until the writer has
//! worked out its new end. If any step fails, the store stops, and the next open recovers it as after a crash.

use std::sync::atomic::Ordering;

use super::{Phase, Writer};
use crate::io::Io;
use crate::log;
use crate::sync::{Stoppable, lock};
use crate::{Error, ErrorKind, Result};

impl Writer {
    /// Durably erases the log from `end` on. An append must end there, and nothing may be acknowledged meanwhile.
    pub fn truncate(&self, end: u64) -> Result<()> {
        let log = self.state.log();
        let mut io = Io::new(self.state.disk().clone(), self.backend)?;
        self.between_epochs(|| {
            self.move_end(end, || {
                log.ensure(
                    end >= log.offsets.acknowledged().get(),
                    "what is acknowledged is never taken back",
                )?;
                log::cut_off(&mut io, &log.segments, end)?;
                self.flusher.restart_at(end);
                Ok(())
            })
        })
    }

    /// Has `install` put another log in the directory, which is acknowledged to its end, and build the state of that.
    /// Nothing may be acknowledged meanwhile.
    #[cfg(feature = "replication")]
    pub fn replace_log(
        &self,
        install: impl FnOnce(&mut Io) -> Result<(log::Manifest, crate::state::Checkpointer)>,
    ) -> Result<()> {
        let offsets = &self.state.log().offsets;
        let mut io = Io::new(self.state.disk().clone(), self.backend)?;
        let acknowledged = offsets.acknowledged().get();
        self.state.catch_up(acknowledged)?;
        self.between_epochs(|| {
            self.with_maintenance(|maintenance| {
                self.move_end(acknowledged, || {
                    let (manifest, checkpointer) = install(&mut io)?;
                    maintenance.adopt(manifest, checkpointer)?;
                    let end = self.state.dispatched().get();
                    self.flusher.restart_at(end);
                    offsets.epochs().inspect(|epochs| epochs.acknowledged().set(end));
                    Ok(())
                })
            })
        })?;
        offsets.acknowledged().announce(offsets.acknowledged().get());
        self.state.notify_all();
        Ok(())
    }

    /// How many truncations have erased appends that this store had taken.
    pub fn losses(&self) -> u64 {
        self.losses.load(Ordering::Acquire)
    }

    /// Ends the epoch, and runs `work` while no other can begin and the store cannot close.
    fn between_epochs(&self, work: impl FnOnce() -> Result<()>) -> Result<()> {
        let offsets = &self.state.log().offsets;
        let epochs = offsets.epochs().ok_or_else(|| Error::invalid("all that is durable is acknowledged"))?;
        epochs.suspend();
        self.sequencer.back_pressure().wake();
        let outcome = match &*lock(&self.phase) {
            Phase::Open(..) => work(),
            Phase::Closed(_) => Err(Error::closed()),
        };
        epochs.resume();
        outcome.map_err(|cause| if cause.kind() == ErrorKind::Closed { cause } else { offsets.fail(cause) })
    }

    /// Runs `change` on a log that is durable and takes no append. That keeps the bytes before `kept`, and gives the
    /// flusher the new end.
    fn move_end(&self, kept: u64, change: impl FnOnce() -> Result<()>) -> Result<()> {
        let offsets = &self.state.log().offsets;
        // An append needs a segment from the allocator, so none goes in while that is held.
        let mut allocator = lock(&self.allocator);
        let allocator = allocator.as_mut().ok_or_else(|| offsets.stop_error())?;
        self.sequencer.release();
        offsets.sync()?;
        if self.sequencer.own_end() > kept {
            self.losses.fetch_add(1, Ordering::Release);
        }
        // The allocator must not go on at the old end, so the store stops before that is released.
        change().and_then(|()| self.appender.restart()).map_err(|cause| offsets.fail(cause))?;
        self.cut.cancel();
        allocator.restart();
        Ok(())
    }
}
