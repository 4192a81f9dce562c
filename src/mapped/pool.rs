//! The segments that are ready for appends. The allocator adds them, and the sequencer takes them.

use std::collections::VecDeque;
use std::sync::Mutex;
use std::sync::atomic::Ordering;

use super::{MappedFile, Tail};
use crate::sync::{Watermark, lock};
use crate::{Error, Result};

#[derive(Debug)]
pub struct SegmentPool {
    stock: Mutex<Stock>,
    notifications: Watermark,
    requests: Watermark,
    /// An append waits for the segment that holds this log offset.
    wanted: Watermark,
}

#[derive(Debug, Default)]
struct Stock {
    /// In the order of the log.
    ready: VecDeque<Tail>,
    /// Why the last attempt to prepare a segment, or to reserve more of one, failed.
    failure: Option<Error>,
    /// An append waits for its segment's stale bytes to be wiped from this log offset on.
    wipe_from: Option<u64>,
}

impl SegmentPool {
    pub fn new() -> Self {
        Self {
            stock: Mutex::default(),
            notifications: Watermark::new(0),
            requests: Watermark::new(0),
            wanted: Watermark::new(0),
        }
    }

    /// Grows whenever an append that waits for a segment, or for the warmer, should try again.
    pub fn notifications(&self) -> &Watermark {
        &self.notifications
    }

    /// The next segment if it is ready, or the error if the last attempt to prepare it failed.
    pub fn take(&self) -> Result<Option<Tail>> {
        let mut stock = lock(&self.stock);
        if let Some(tail) = stock.ready.pop_front() {
            return Ok(Some(tail));
        }
        stock.failure.clone().map_or(Ok(None), Err)
    }

    /// Asks for the segment after this one.
    pub fn want_next(&self, segment: &MappedFile) {
        self.wanted.advance(segment.end() + 1);
        self.requests.bump();
    }

    /// Asks for a segment's blocks up to a log offset.
    pub fn want_blocks(&self, segment: &MappedFile, end: u64) {
        segment.wanted.fetch_max(end, Ordering::Release);
        self.requests.bump();
    }

    /// Asks for a recycled segment to be wiped from a log offset on, so that it can be closed early.
    pub fn want_wiped(&self, from: u64) {
        lock(&self.stock).wipe_from = Some(from);
        self.requests.bump();
    }

    pub(super) fn take_wipe(&self) -> Option<u64> {
        lock(&self.stock).wipe_from.take()
    }

    /// Counts the times that an append has asked for something.
    pub(super) fn requests(&self) -> &Watermark {
        &self.requests
    }

    pub(super) fn wanted(&self) -> &Watermark {
        &self.wanted
    }

    /// Gives the error if the allocator's last attempt failed.
    pub fn check(&self) -> Result<()> {
        lock(&self.stock).failure.clone().map_or(Ok(()), Err)
    }

    pub(super) fn add(&self, tail: Tail) {
        let mut stock = lock(&self.stock);
        debug_assert!(stock.ready.back().is_none_or(|last| last.file().end() == tail.offset()));
        stock.failure = None;
        stock.ready.push_back(tail);
        drop(stock);
        self.notifications.bump();
    }

    /// Says how an attempt went that adds no segment.
    pub(super) fn report(&self, outcome: Result<()>) {
        lock(&self.stock).failure = outcome.err();
        self.notifications.bump();
    }
}
