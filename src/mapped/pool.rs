//! The segments that are ready for appends. The allocator adds them, and the sequencer takes them.

use std::collections::VecDeque;
use std::sync::Mutex;

use super::Tail;
use crate::sync::{Watermark, lock};
use crate::{Error, Result};

#[derive(Debug)]
pub struct SegmentPool {
    state: Mutex<State>,
    notifications: Watermark,
}

#[derive(Debug, Default)]
struct State {
    /// In the order of the log.
    ready: VecDeque<Tail>,
    /// Why the last attempt to prepare a segment failed.
    failure: Option<Error>,
}

impl SegmentPool {
    pub fn new() -> Self {
        Self { state: Mutex::default(), notifications: Watermark::new(0) }
    }

    /// Grows whenever an append that waits for a segment, or for the warmer, should try again.
    pub fn notifications(&self) -> &Watermark {
        &self.notifications
    }

    /// The next segment if it is ready, or the error if the last attempt to prepare it failed.
    pub fn take(&self) -> Result<Option<Tail>> {
        let mut state = lock(&self.state);
        if let Some(tail) = state.ready.pop_front() {
            return Ok(Some(tail));
        }
        state.failure.clone().map_or(Ok(None), Err)
    }

    pub(super) fn add(&self, tail: Tail) {
        let mut state = lock(&self.state);
        debug_assert!(state.ready.back().is_none_or(|last| last.file().end() == tail.offset()));
        state.failure = None;
        state.ready.push_back(tail);
        drop(state);
        self.notifications.bump();
    }

    pub(super) fn report(&self, failure: Error) {
        lock(&self.state).failure = Some(failure);
        self.notifications.bump();
    }
}
