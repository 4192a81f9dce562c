//! The thread that keeps the next segment ready: RocketMQ's AllocateMappedFileService. Between segments it runs
//! the warmer ahead of the tail, and retires the segments behind it.
//!
//! Invariant: a segment enters the pool only once its first blocks are reserved and its name is durable.

use std::fmt::Debug;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::file::{Backing, Prepared};
use super::recycle::Origin;
use super::reserve::Reserver;
use super::retire::{READAHEAD_STEP, Retirer};
use super::warm::Warmer;
use super::{Folios, FreeSpace, Layout, LogProgress, Recycler, SegmentPool, Segments, Tail, read_marker};
use crate::io::{Access, Claim, File, Io, WriteLock};
use crate::sync::{lock, wait_any};
use crate::{ErrorKind, Options, Result};

/// After a failure, the pause before the next attempt doubles from the first of these to the second.
const FIRST_BACKOFF: Duration = Duration::from_millis(10);
const MAX_BACKOFF: Duration = Duration::from_secs(1);

/// What must be cleared away before the first segment is prepared.
pub trait Obstacle: Debug + Send {
    fn clear(&self, io: &mut Io) -> Result<()>;
}

#[derive(Debug)]
pub struct Allocator {
    io: Io,
    segments: Arc<Segments>,
    pool: Arc<SegmentPool>,
    log: Arc<dyn LogProgress>,
    recycler: Option<Arc<Recycler>>,
    obstacle: Option<Box<dyn Obstacle>>,
    warmer: Warmer,
    retirer: Retirer,
    reserver: Reserver,
    layout: Layout,
    locks_in_memory: bool,
    /// Where appends will start in the next segment to prepare. Only the first is not a segment's start.
    next: u64,
    /// The log's end when the store was opened, or last truncated.
    opened_at: u64,
    /// Whether the next segment's file may be a recycled one.
    next_is_recycled: bool,
    backoff: Duration,
    /// Set while the last attempt has failed.
    retry_at: Option<Instant>,
}

/// The next round is due when any of these is reached.
struct NextRound {
    written: u64,
    durable: u64,
    deadline: Option<Instant>,
}

/// Drops the allocator however its thread ends.
struct Emptied<'a>(&'a Mutex<Option<Allocator>>);

impl Drop for Emptied<'_> {
    fn drop(&mut self) {
        let allocator = lock(self.0).take();
        drop(allocator);
    }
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
            reserver: Reserver::new(FreeSpace::new(options)),
            layout,
            locks_in_memory: options.mlock,
            next: end,
            opened_at: end,
            next_is_recycled: false,
            backoff: FIRST_BACKOFF,
            retry_at: None,
            obstacle: None,
            io,
            segments,
            pool,
            log,
            recycler,
        }
    }

    pub fn after(mut self, obstacle: impl Obstacle + 'static) -> Self {
        self.obstacle = Some(Box::new(obstacle));
        self
    }

    /// The thread. Whoever holds `shared` keeps it from working, and it is emptied when the thread ends.
    pub fn run(shared: &Mutex<Option<Self>>) -> Result<()> {
        let _emptied = Emptied(shared);
        let parts = lock(shared).as_ref().map(|it| (Arc::clone(&it.log), Arc::clone(&it.pool)));
        let Some((log, pool)) = parts else { return Ok(()) };
        while log.stopped().get() == 0 {
            let next_restart = (log.restarts(), log.restarts().get() + 1);
            let next_request = (pool.requests(), pool.requests().get() + 1);
            let next = lock(shared).as_mut().map_or(Ok(None), Self::round)?;
            if let Some(NextRound { written, durable, deadline }) = next {
                let has_grown = (log.written(), written);
                let has_synced = (log.durable(), durable);
                wait_any([has_grown, next_request, has_synced, next_restart, (log.stopped(), 1)], deadline);
            }
        }
        Ok(())
    }

    /// Goes on at the log's new end. The segments that were prepared for the old one must have been dropped.
    pub fn restart(&mut self) {
        let end = self.log.written().get();
        self.warmer.restart_at(end);
        self.retirer.restart_at(&self.segments, end);
        self.reserver.restart_at(end);
        self.next = end;
        self.next_is_recycled = false;
        self.opened_at = end;
        self.retry_at = None;
        self.pool.wanted().set(0);
        self.pool.report(Ok(()));
        self.pool.requests().bump();
    }

    /// Does one piece of work. `None` if there may be more.
    fn round(&mut self) -> Result<Option<NextRound>> {
        let log = Arc::clone(&self.log);
        // A fast writer can keep the rounds preparing segments, so descriptors are given back first.
        let retire_at = self.retirer.step(self.io.disk(), &self.segments, log.durable().get());
        self.reserver.release(log.durable().get());
        let written = log.written().get();
        let wanted = self.pool.wanted().get();
        let may_try = self.retry_at.is_none_or(|at| at <= Instant::now());
        if may_try && self.make_room(written, wanted)? {
            return Ok(None);
        }
        let limit = self.reserver.reserved_end(written).unwrap_or(self.next);
        let mut wake_at = self.warmer.step(&mut self.io, &self.segments, &self.pool, &*log, limit)?;
        if self.retry_at.is_none() {
            wake_at = wake_at.min(self.prepare_at()).min(self.reserver.due_at(written));
        }
        Ok(Some(NextRound { written: wake_at, durable: retire_at, deadline: self.retry_at }))
    }

    /// The written offset at which the next segment is prepared: near to it, and at most one segment before.
    fn prepare_at(&self) -> u64 {
        self.next.saturating_sub(self.reserver.lead().min(self.segments.size()))
    }

    /// Reserves more blocks or adds a segment to the pool, if either is due, and says whether it tried.
    /// The pool learns of any error. This fails only if no retry can help.
    fn make_room(&mut self, written: u64, wanted: u64) -> Result<bool> {
        let outcome =
            match self.wipe().and_then(|wiped| Ok(wiped || self.reserver.step(&mut self.io, written)?)) {
                Ok(false) if written >= self.prepare_at() || wanted > self.next => self.prepare_next(written),
                Ok(false) => {
                    // Whatever failed is not needed any more.
                    if self.retry_at.take().is_some() {
                        self.pool.report(Ok(()));
                    }
                    return Ok(false);
                }
                reserved => reserved.map(drop),
            };
        match &outcome {
            Ok(()) => {
                self.backoff = FIRST_BACKOFF;
                if self.retry_at.take().is_some() {
                    tracing::info!("the log can grow again");
                }
            }
            // `NotFound` means that the log's directory has been deleted.
            Err(error) if matches!(error.kind(), ErrorKind::Failed | ErrorKind::NotFound) => {
                return Err(error.clone());
            }
            Err(error) => {
                if self.retry_at.is_none() {
                    tracing::warn!("the log cannot grow for now: {error}");
                }
                self.retry_at = Some(Instant::now() + self.backoff);
                self.backoff = (self.backoff * 2).min(MAX_BACKOFF);
            }
        }
        self.pool.report(outcome);
        Ok(true)
    }

    /// Says whether an append had asked for that.
    fn wipe(&mut self) -> Result<bool> {
        let Some(from) = self.pool.take_wipe() else { return Ok(false) };
        if let Some(segment) = self.segments.get(from)
            && let Some(file) = segment.wipe_from(&mut self.io, from)?
        {
            self.reserver.release_later(segment, file);
        }
        Ok(true)
    }

    fn prepare_next(&mut self, written: u64) -> Result<()> {
        if let Some(obstacle) = &self.obstacle {
            obstacle.clear(&mut self.io)?;
            self.obstacle = None;
        }
        let is_filling = (self.prepare_at()..self.next).contains(&written) && written > self.opened_at;
        let tail = self.prepare()?;
        if is_filling {
            self.reserver.grow();
        }
        self.next = tail.file().end();
        self.next_is_recycled = false;
        self.segments.put(Arc::clone(tail.file()));
        self.pool.add(tail);
        Ok(())
    }

    fn prepare(&mut self) -> Result<Tail> {
        let path = self.segments.path(self.next);
        let is_new = self.io.disk().len(&path)?.is_none();
        let origin = match &self.recycler {
            Some(recycler) if is_new => recycler.reuse_as(&mut self.io, &path, self.next)?,
            _ => Origin::New,
        };
        let is_recycled = matches!(origin, Origin::Recycled(_));
        let kept_folios = if let Origin::Recycled(folios) = origin { folios } else { None };
        let disk = self.io.disk();
        if is_new && !is_recycled {
            self.reserver.check_room(disk, self.segments.dir(), self.segments.size())?;
        } else if !is_new && self.next.is_multiple_of(self.segments.size()) {
            self.segments.check_unused(disk, self.next)?;
        }
        // If an attempt fails and cannot remove the file, the next finds it there.
        self.next_is_recycled |= is_recycled;
        let opened = disk.open(&path, Access::Create).and_then(|file| self.open_tail(file, kept_folios));
        // A segment that recovery kept stays whatever happens, since it has records or says where the log starts.
        if opened.is_err() && is_new {
            // If this fails too, the next attempt or the next recovery takes the file over.
            let _ = self.io.disk().remove(&path);
        }
        opened
    }

    fn open_tail(&mut self, file: File, kept_folios: Option<Folios>) -> Result<Tail> {
        let start = self.segments.floor(self.next);
        let position = self.next - start;
        let claim = Claim::of_file(self.io.disk(), file.path())?;
        let reserved = self.reserve(&file, position)? as usize;
        let lane = || self.io.disk().open(file.path(), self.layout.access);
        let lanes = [lane()?, lane()?];
        let is_direct = self.layout.is_direct();
        let write_locks = lanes.iter().filter(|_| is_direct).map(WriteLock::new).collect::<Result<_>>()?;
        let is_recycled = self.next_is_recycled;
        let knows_folios = self.layout.backing == Backing::File && position == 0;
        let prepared = Prepared {
            file: file.clone(),
            lanes,
            start,
            position: position as usize,
            reserved,
            is_recycled,
            is_guarded: read_marker(self.io.disk(), self.segments.dir())?.is_some(),
            folios: knows_folios
                .then(|| kept_folios.unwrap_or_else(|| Folios::unknown(self.segments.size()))),
            may_share: self.layout.may_share,
        };
        let tail = Tail::open(prepared, self.layout.backing, self.layout.block, self.segments.mappings())?;
        self.reserver.add(tail.file(), file);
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

    /// Gives a file its length, and its first blocks from `position` on, and makes it durable. Returns their end.
    fn reserve(&mut self, file: &File, position: u64) -> Result<u64> {
        let size = self.segments.size();
        // The length comes first, in one step: RocketMQ refuses a directory with a file of another length.
        file.set_len(size)?;
        let is_whole = file.allocated()? >= size && (position > 0 || self.next_is_recycled);
        // A recycled file is reserved whole, since closing it overwrites all that is left.
        let needed = if self.next_is_recycled { size } else { 0 };
        let reserved =
            if is_whole { size } else { self.reserver.begin(&mut self.io, file, size, position, needed)? };
        self.io.sync_file(file)?;
        self.io.sync_dir(self.segments.dir())?;
        Ok(reserved)
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        self.pool.notifications().close();
    }
}
