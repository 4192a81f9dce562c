//! The syncs that one thread has under way.
//!
//! A span is the range of the log that one sync covers. It takes one request for each segment that it touches. Requests complete in any
//! order. Invariant: spans leave the pipeline in order, and only when all their requests have succeeded.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::commit_delay::Synced;
use crate::io::{Completion, Io};
use crate::log::Log;
use crate::log::write::SegmentWriter;
use crate::mapped::{LANES, write_marker};
use crate::{Error, IoBackend, Result};

#[derive(Debug)]
pub struct Pipeline {
    io: Io,
    log: Log,
    writer: Arc<dyn SegmentWriter>,
    /// Oldest first.
    spans: VecDeque<Span>,
}

#[derive(Debug)]
struct Span {
    /// What it will have done. Its end is the tag of its requests.
    synced: Synced,
    lane: usize,
    open_requests: usize,
}

impl Pipeline {
    pub fn new(io: Io, log: Log, writer: Arc<dyn SegmentWriter>) -> Self {
        Self { io, log, writer, spans: VecDeque::with_capacity(LANES) }
    }

    /// Whether this backend can have several spans under way.
    pub fn can_overlap(&self) -> bool {
        self.io.backend() == IoBackend::Uring
    }

    /// The end of the last span that is under way, if there is one.
    pub fn end(&self) -> Option<u64> {
        self.spans.back().map(|span| span.synced.end)
    }

    /// Whether another span can start before those under way have finished.
    pub fn has_room(&self) -> bool {
        self.can_overlap() && self.spans.len() < LANES && self.writer.may_overlap()
    }

    /// Submits the requests for a span, which follows the last one.
    pub fn start(&mut self, range: Range<u64>) -> Result<()> {
        let Log { segments, offsets, .. } = &self.log;
        offsets.check()?;
        self.log
            .ensure(range.start == self.end().unwrap_or(offsets.durable().get()), "syncs leave no gap")?;
        self.log.ensure(range.end <= offsets.written().get(), "a sync covers only what is written")?;
        let lane = self.spans.back().map_or(0, |last| (last.lane + 1) % LANES);
        let (end, bytes, appends) = (range.end, range.end - range.start, offsets.appends());
        let synced = Synced { end, bytes, appends, began: Instant::now(), took: Duration::ZERO };
        let mut span = Span { synced, lane, open_requests: 0 };
        self.writer.drain(&mut self.io, range.end)?;
        for start in (segments.floor(range.start)..range.end).step_by(segments.size() as usize) {
            let file = segments.get(start).ok_or_else(Error::closed)?;
            if let Some(request) = self.writer.persist(&self.io, &file, range.clone(), lane)? {
                self.io.submit(range.end, request);
                span.open_requests += 1;
            }
        }
        self.spans.push_back(span);
        Ok(())
    }

    /// Waits for one completion, and returns the oldest span if that is now durable. The waker of the `Io`
    /// ends the wait early.
    pub fn poll(&mut self) -> Result<Option<Synced>> {
        let is_complete = |span: &mut Span| span.open_requests == 0;
        if !self.spans.front_mut().is_some_and(is_complete)
            && let Some(Completion { tag, request, result }) = self.io.complete()?
        {
            result?;
            if let Some(next) = self.writer.take_back(&self.io, request) {
                self.io.submit(tag, next);
            } else if let Some(span) = self.spans.iter_mut().find(|span| span.synced.end == tag) {
                span.open_requests -= 1;
            }
        }
        if !self.spans.front_mut().is_some_and(is_complete) {
            return Ok(None);
        }
        self.spans.pop_front().map(|span| self.conclude(span.synced)).transpose()
    }

    /// Syncs one span, while no other is under way.
    pub fn run(&mut self, range: Range<u64>) -> Result<Synced> {
        self.start(range)?;
        loop {
            if let Some(synced) = self.poll()? {
                return Ok(synced);
            }
        }
    }

    /// After a failure, waits for the requests that are still under way. No thread may end with any.
    pub fn abandon(&mut self) {
        self.spans.clear();
        self.io.complete_all();
    }

    fn conclude(&mut self, synced: Synced) -> Result<Synced> {
        let Log { segments, offsets, .. } = &self.log;
        let (start, end) = (synced.end - synced.bytes, synced.end);
        let mut is_guarded = false;
        for start in (segments.floor(start)..end).step_by(segments.size() as usize) {
            let file = segments.get(start).ok_or_else(Error::closed)?;
            // The sync of a file that has been deleted succeeds too.
            file.check_in_place(self.io.disk())?;
            is_guarded = file.is_guarded();
        }
        if is_guarded && offsets.unsalted_end() > start {
            write_marker(&mut self.io, segments.dir(), end)?;
        }
        offsets.check()?;
        self.log.ensure(start == offsets.durable().get(), "syncs finish in order")?;
        self.log.ensure(end <= offsets.in_file().get(), "only what is in the file becomes durable")?;
        Ok(Synced { took: synced.began.elapsed(), ..synced })
    }
}
