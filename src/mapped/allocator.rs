//! The thread that keeps the next segment ready: RocketMQ's AllocateMappedFileService. Between segments it runs
//! the warmer ahead of the tail, and retires the segments behind it.
//!
//! Invariant: a segment enters the pool only once its blocks are reserved and its name is durable.

use std::sync::Arc;
use std::time::{Duration, Instant};

use super::file::Prepared;
use super::retire::{READAHEAD_STEP, Retirer};
use super::warm::Warmer;
use super::{FreeSpace, Layout, LogProgress, Recycler, SegmentPool, Segments, Tail};
use crate::io::{Access, Claim, File, Io, WriteLock};
use crate::sync::wait_any;
use crate::{ErrorKind, Options, Result};

/// The next segment is prepared when the tail comes this near to it, or enters the segment before it.
const LEAD: u64 = 512 << 20;
/// After a failure, the pause before the next attempt doubles from the first of these to the second.
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

#[derive(Debug)]
pub struct Allocator {
    io: Io,
    segments: Arc<Segments>,
    pool: Arc<SegmentPool>,
    log: Arc<dyn LogProgress>,
    recycler: Option<Arc<Recycler>>,
    warmer: Warmer,
    retirer: Retirer,
    free_space: FreeSpace,
    layout: Layout,
    locks_in_memory: bool,
    /// Where appends will start in the next segment to prepare. Only the first is not a segment's start.
    next: u64,
    /// Whether that segment's file may be a recycled one.
    next_is_recycled: bool,
    backoff: Duration,
    /// Set while the last attempt has failed.
    retry_at: Option<Instant>,
}

impl Allocator {
    pub fn new(
        io: Io,
        segments: Arc<Segments>,
        pool: Arc<SegmentPool>,
        log: Arc<dyn LogProgress>,
        recycler: Option<Arc<Recycler>>,
        layout: Layout,
        options: &Options,
    ) -> Self {
        let end = log.written().get();
        Self {
            warmer: Warmer::new(options, layout, io.backend(), end),
            retirer: Retirer::new(&segments, layout, options, end),
            free_space: FreeSpace::new(options),
            layout,
            locks_in_memory: options.mlock,
            next: end,
            next_is_recycled: false,
            backoff: FIRST_BACKOFF,
            retry_at: None,
            io,
            segments,
            pool,
            log,
            recycler,
        }
    }

    pub fn run(mut self) -> Result<()> {
        let log = Arc::clone(&self.log);
        while log.stopped().get() == 0 {
            // A fast writer can keep this loop preparing segments, so descriptors are given back first.
            let retire_at = self.retirer.step(self.io.disk(), &self.segments, log.durable().get());
            let prepare_at = self.next.saturating_sub(LEAD.min(self.segments.size()));
            let may_try = self.retry_at.is_none_or(|at| at <= Instant::now());
            if log.written().get() >= prepare_at && may_try {
                self.prepare_next()?;
                continue;
            }
            let warm_at = self.warmer.step(&mut self.io, &self.segments, &self.pool, &*log, self.next)?;
            let wake_at = if self.retry_at.is_some() { warm_at } else { warm_at.min(prepare_at) };
            wait_any(
                [(log.written(), wake_at), (log.durable(), retire_at), (log.stopped(), 1)],
                self.retry_at,
            );
        }
        Ok(())
    }

    /// Adds a segment to the pool, or else tells the pool why not. It fails only if no retry can help.
    fn prepare_next(&mut self) -> Result<()> {
        match self.prepare() {
            Ok(tail) => {
                self.next = tail.file().end();
                self.next_is_recycled = false;
                self.backoff = FIRST_BACKOFF;
                self.retry_at = None;
                self.segments.put(Arc::clone(tail.file()));
                self.pool.add(tail);
            }
            // `NotFound` means that the log's directory has been deleted.
            Err(error) if matches!(error.kind(), ErrorKind::Failed | ErrorKind::NotFound) => {
                return Err(error);
            }
            Err(error) => {
                if self.retry_at.is_none() {
                    tracing::warn!("the next segment is not ready: {error}");
                }
                self.retry_at = Some(Instant::now() + self.backoff);
                self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
                self.pool.report(error);
            }
        }
        Ok(())
    }

    fn prepare(&mut self) -> Result<Tail> {
        let path = self.segments.path(self.next);
        let disk = self.io.disk();
        let is_new = disk.len(&path)?.is_none();
        let is_recycled =
            is_new && self.recycler.as_ref().is_some_and(|recycler| recycler.reuse_as(disk, &path));
        if is_new && !is_recycled {
            self.check_room(self.segments.size())?;
        } else if !is_new && self.next.is_multiple_of(self.segments.size()) {
            self.segments.check_unused(disk, self.next)?;
        }
        // If an attempt fails and cannot remove the file, the next finds it there.
        self.next_is_recycled |= is_recycled;
        let opened = disk.open(&path, Access::Create).and_then(|file| self.open_tail(file));
        // A segment that recovery kept stays whatever happens, since it has records or says where the log starts.
        if opened.is_err() && is_new {
            // If this fails too, the next attempt or the next recovery takes the file over.
            let _ = self.io.disk().remove(&path);
        }
        opened
    }

    fn open_tail(&mut self, file: File) -> Result<Tail> {
        let start = self.segments.floor(self.next);
        let position = self.next - start;
        let claim = Claim::of_file(self.io.disk(), file.path())?;
        self.reserve(&file, position)?;
        let lane = || self.io.disk().open(file.path(), self.layout.access());
        let lanes = [lane()?, lane()?];
        let is_direct = self.layout.is_direct();
        let write_locks = lanes.iter().filter(|_| is_direct).map(WriteLock::new).collect::<Result<_>>()?;
        let is_recycled = self.next_is_recycled;
        if is_recycled && is_direct {
            // A direct write must first remove the cached pages that it covers, which takes a kernel thread.
            file.drop_cache_from(0);
        }
        let prepared = Prepared { file, lanes, start, position: position as usize, is_recycled };
        let tail =
            Tail::open(prepared, self.layout.backing, self.layout.block, self.segments.mapping_count())?;
        self.retirer.keep_locks(tail.file().end(), claim, write_locks);
        tail.file().allow_readahead(self.next.saturating_sub(READAHEAD_STEP));
        if self.locks_in_memory
            && let Err(cause) = tail.file().lock_in_memory()
        {
            tracing::warn!("cannot lock segments in memory: {cause}; raise the memlock limit (ulimit -l)");
            self.locks_in_memory = false;
        }
        Ok(tail)
    }

    /// Gives a file its length, and its blocks from `position` on, and makes it durable.
    fn reserve(&mut self, file: &File, position: u64) -> Result<()> {
        let size = self.segments.size();
        // The length comes first, in one step: RocketMQ refuses a directory with a file of another length.
        file.set_len(size)?;
        let missing = size.saturating_sub(file.allocated()?);
        if missing > 0 || (position == 0 && !self.next_is_recycled) {
            self.check_room(missing)?;
            self.io.allocate(file, position..size)?;
        }
        self.io.sync_file(file)?;
        self.io.sync_dir(self.segments.dir())
    }

    fn check_room(&self, needed: u64) -> Result<()> {
        self.free_space.check(self.io.disk(), self.segments.dir(), needed)
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        self.pool.notifications().close();
    }
}
