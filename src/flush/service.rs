//! The service that syncs the log: RocketMQ's GroupCommitService and FlushRealTimeService in one.
//!
//! Invariant: the durable offset moves only to a target that was read before the sync began, and only
//! after that sync succeeded. The first failure ends the service, and with it all writing.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Instant;

use crate::io::Io;
use crate::log::{Log, Staging};
use crate::sync::{Waited, deadline_after, wait_any};
use crate::{Error, Flush, Options, Result};

#[derive(Debug)]
pub struct Flusher {
    log: Log,
    staging: Option<Arc<Staging>>,
    options: Options,
    /// Statistics only.
    syncs: AtomicU64,
}

impl Flusher {
    pub fn new(log: Log, staging: Option<Arc<Staging>>, options: &Options) -> Self {
        Self { log, staging, options: options.clone(), syncs: AtomicU64::new(0) }
    }

    pub fn syncs(&self) -> u64 {
        self.syncs.load(Ordering::Relaxed)
    }

    pub fn run(&self, mut io: Io) -> Result<()> {
        while self.wait_until_due() {
            self.sync(&mut io)?;
        }
        Ok(())
    }

    /// The service that moves staged bytes into the files between syncs, so that readers see them.
    pub fn run_commits(&self, mut io: Io) -> Result<()> {
        let progress = &self.log.progress;
        while !progress.is_stopped() {
            self.commit(&mut io, progress.written.get())?;
            progress.written.wait(progress.committed().get() + 1, None);
        }
        Ok(())
    }

    /// False when the store stops.
    fn wait_until_due(&self) -> bool {
        let (progress, options) = (&self.log.progress, &self.options);
        let durable = progress.durable.get();
        if progress.written.wait(durable + 1, None) != Waited::Reached {
            return false;
        }
        if !options.flush.is_durable() {
            // Starting at half the bound lets appends go on during the sync.
            let crowded = durable + options.max_unsynced_bytes.div_ceil(2);
            let dirty_since = Instant::now();
            loop {
                let tick =
                    deadline_after(options.flush_interval).filter(|_| options.flush == Flush::Interval);
                let waited =
                    wait_any([(&progress.written, crowded), (&progress.requested, durable + 1)], tick);
                if waited != Waited::TimedOut
                    || progress.written.get() - durable >= options.flush_min_bytes
                    || dirty_since.elapsed() >= options.flush_thorough_interval
                {
                    break;
                }
            }
        }
        !progress.is_stopped()
    }

    fn sync(&self, io: &mut Io) -> Result<()> {
        let Log { segments, progress, .. } = &self.log;
        let (from, target) = (progress.durable.get(), progress.written.get());
        self.commit(io, target)?;
        for start in (segments.floor(from)..target).step_by(segments.size() as usize) {
            segments.get(start).ok_or_else(Error::closed)?.sync(io, from..target)?;
            self.syncs.fetch_add(1, Ordering::Relaxed);
        }
        progress.check()?;
        progress.note_group(target - from);
        progress.durable.advance(target);
        Ok(())
    }

    fn commit(&self, io: &mut Io, target: u64) -> Result<()> {
        let Log { segments, progress, .. } = &self.log;
        self.staging.as_ref().map_or(Ok(()), |staging| staging.commit(io, segments, progress, target))
    }
}
