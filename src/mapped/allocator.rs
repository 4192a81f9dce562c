//! The service that keeps the next segment ready: RocketMQ's AllocateMappedFileService.
//!
//! Invariant: a segment is handed to appenders only once its blocks are reserved and its name is durable.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use super::warm::Warmer;
use super::{Segments, Tail};
use crate::io::{Access, Claim, File, Io};
use crate::sync::{Progress, Watermark, lock, wait_any};
use crate::{Error, ErrorKind, Options, Result, WritePath};

/// The next segment is prepared when the tail comes this near to it, or enters the one before.
const LEAD: u64 = 512 << 20;
/// How far the durable offset moves between two updates of where readahead is allowed.
const READAHEAD_STEP: u64 = 64 << 20;
const RETRY_FIRST: Duration = Duration::from_millis(10);
const RETRY_LAST: Duration = Duration::from_secs(1);

/// Where appenders collect what the allocator has made.
#[derive(Debug)]
pub struct Supply {
    shelf: Mutex<Shelf>,
    /// Grows whenever a waiting appender should look again.
    pub news: Watermark,
}

#[derive(Debug, Default)]
struct Shelf {
    /// Nearest offset first.
    ready: VecDeque<Tail>,
    trouble: Option<Error>,
}

impl Supply {
    pub fn new() -> Self {
        Self { shelf: Mutex::default(), news: Watermark::new(0) }
    }

    /// The next segment if it is ready, or the error if the last attempt at it failed.
    pub fn take(&self) -> Result<Option<Tail>> {
        let mut shelf = lock(&self.shelf);
        match shelf.ready.pop_front() {
            Some(tail) => Ok(Some(tail)),
            None => shelf.trouble.clone().map_or(Ok(None), Err),
        }
    }
}

#[derive(Debug)]
pub struct Allocator {
    io: Io,
    segments: Arc<Segments>,
    supply: Arc<Supply>,
    progress: Arc<Progress>,
    options: Options,
    warmer: Warmer,
    /// Where appends will start in the next segment to prepare. Only the first is not a segment's start.
    next: u64,
    /// The segments that are still to be written, each with its end. A copy made of hard links shares them.
    claims: VecDeque<(u64, Claim)>,
    /// Segments below this offset have been retired.
    retired: u64,
    readahead: u64,
    backoff: Duration,
    retry_at: Option<Instant>,
}

impl Allocator {
    pub fn new(
        io: Io,
        segments: Arc<Segments>,
        supply: Arc<Supply>,
        progress: Arc<Progress>,
        options: &Options,
    ) -> Self {
        let end = progress.written.get();
        Self {
            warmer: Warmer::new(options, io.backend(), end),
            retired: segments.floor(end),
            readahead: end,
            next: end,
            claims: VecDeque::new(),
            backoff: RETRY_FIRST,
            retry_at: None,
            options: options.clone(),
            io,
            segments,
            supply,
            progress,
        }
    }

    pub fn run(mut self) -> Result<()> {
        let progress = Arc::clone(&self.progress);
        while !progress.is_stopped() {
            // A fast writer can keep this loop preparing, so descriptors are given back first.
            let retire_at = self.retire();
            let due_at = self.next.saturating_sub(LEAD.min(self.segments.size()));
            if progress.written.get() >= due_at && self.retry_at.is_none_or(|at| at <= Instant::now()) {
                self.supply_next()?;
                continue;
            }
            let warm_at =
                self.warmer.step(&mut self.io, &self.segments, &self.supply, &progress, self.next)?;
            let wake_at = if self.retry_at.is_some() { warm_at } else { warm_at.min(due_at) };
            wait_any(
                [(&progress.written, wake_at), (&progress.durable, retire_at), (&progress.stop, 1)],
                self.retry_at,
            );
        }
        Ok(())
    }

    fn supply_next(&mut self) -> Result<()> {
        match self.prepare() {
            Ok(tail) => {
                self.next = tail.file().end();
                (self.backoff, self.retry_at) = (RETRY_FIRST, None);
                self.segments.put(Arc::clone(tail.file()));
                let mut shelf = lock(&self.supply.shelf);
                shelf.trouble = None;
                shelf.ready.push_back(tail);
            }
            Err(error) if error.kind() == ErrorKind::Failed => return Err(error),
            // The log's directory has been deleted.
            Err(error) if error.kind() == ErrorKind::NotFound => return Err(error),
            Err(error) => {
                if self.retry_at.is_none() {
                    tracing::warn!("the next segment is not ready: {error}");
                }
                self.retry_at = Some(Instant::now() + self.backoff);
                self.backoff = (self.backoff * 2).min(RETRY_LAST);
                lock(&self.supply.shelf).trouble = Some(error);
            }
        }
        self.supply.news.bump();
        Ok(())
    }

    fn prepare(&mut self) -> Result<Tail> {
        let start = self.segments.floor(self.next);
        let position = self.next - start;
        let path = self.segments.path(start);
        // A segment that recovery kept stays, whatever happens: it has records, or says where the log starts.
        let is_new = self.io.disk().len(&path)?.is_none();
        if is_new {
            self.check_room(self.segments.size())?;
        } else if position == 0 {
            self.segments.check_unused(self.io.disk(), start)?;
        }
        let file = self.io.disk().open(&path, Access::Create)?;
        let tail = self.open_tail(file, start, position);
        match &tail {
            Ok(tail) => {
                tail.file().allow_readahead(self.next.saturating_sub(READAHEAD_STEP));
                if self.options.mlock
                    && let Err(cause) = tail.file().lock_in_memory()
                {
                    tracing::warn!(
                        "cannot lock segments in memory: {cause}; raise the memlock limit (ulimit -l)"
                    );
                    self.options.mlock = false;
                }
            }
            // If this fails too, the next attempt or the next recovery takes the file over.
            Err(_) if is_new => drop(self.io.disk().remove(&path)),
            Err(_) => {}
        }
        tail
    }

    fn open_tail(&mut self, file: File, start: u64, position: u64) -> Result<Tail> {
        let root = self.segments.dir().parent().unwrap_or(self.segments.dir());
        let claim = Claim::of_file(self.io.disk(), root, file.path())?;
        self.reserve(&file, position)?;
        let writable = self.options.write_path == WritePath::Mmap;
        let tail = Tail::open(file, start, position as usize, writable, self.segments.census())?;
        self.claims.push_back((tail.file().end(), claim));
        Ok(tail)
    }

    /// Gives a file its length and its blocks from `position` on, and makes it durable.
    fn reserve(&mut self, file: &File, position: u64) -> Result<()> {
        let size = self.segments.size();
        // The length comes first, in one step: RocketMQ refuses a directory with a file of another length.
        file.set_len(size)?;
        let missing = size.saturating_sub(file.allocated()?);
        if missing > 0 || position == 0 {
            self.check_room(missing)?;
            self.io.allocate(file, position..size)?;
        }
        self.io.sync_file(file)?;
        self.io.sync_dir(self.segments.dir())
    }

    fn check_room(&self, needed: u64) -> Result<()> {
        self.io.disk().check_room(self.segments.dir(), needed, self.options.reserve())
    }

    /// Closes segments that are wholly durable. Returns the durable offset at which there is more to do.
    fn retire(&mut self) -> u64 {
        let (durable, size) = (self.progress.durable.get(), self.segments.size());
        while self.retired + size <= durable {
            self.segments.get(self.retired).inspect(|file| file.retire());
            self.retired += size;
        }
        let committed = self.progress.committed().get();
        self.claims.retain(|(end, _)| *end > committed);
        if durable >= self.readahead + READAHEAD_STEP {
            self.segments.allow_readahead(durable, durable);
            self.readahead = durable;
        }
        (self.retired + size).min(self.readahead + READAHEAD_STEP)
    }
}

impl Drop for Allocator {
    fn drop(&mut self) {
        self.supply.news.close();
    }
}
