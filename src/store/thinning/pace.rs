//! Spreading thinning out, so that appends hardly notice it.

use std::cell::Cell;
use std::sync::atomic::Ordering;
use std::time::{Duration, Instant};

use crate::Result;
use crate::state::State;
use crate::store::background::Backlog;
use crate::sync::wait_any;

/// While appends go on, the thinner rests this many times as long as it has worked.
const REST_FACTOR: u32 = 24;
/// Shorter stretches of work are added up.
const MIN_WORK: Duration = Duration::from_millis(1);
/// Whether it may go on resting is checked at least this often.
const MAX_NAP: Duration = Duration::from_millis(250);

/// The pace of one round.
pub struct Pace<'a> {
    state: &'a State,
    backlog: &'a Backlog,
    /// Says whether the space is needed now.
    is_pressed: &'a dyn Fn() -> bool,
    /// It rests only while fewer segments are due than this. So the backlog never grows because of that.
    limit: usize,
    /// The count of requests at which the backlog was last compared with that, and whether it was lower.
    compared: Cell<Option<(u64, bool)>>,
    working_since: Cell<Instant>,
    /// The written offset when the last rest began.
    written: Cell<u64>,
}

impl<'a> Pace<'a> {
    /// For a round that has this many segments to thin.
    pub fn new(state: &'a State, backlog: &'a Backlog, due: usize, is_pressed: &'a dyn Fn() -> bool) -> Self {
        Self {
            limit: due.max(2),
            compared: Cell::new(None),
            working_since: Cell::new(Instant::now()),
            written: Cell::new(state.log().offsets.written().get()),
            state,
            backlog,
            is_pressed,
        }
    }

    /// Call it between two short steps, with no lock but the thinner's. It fails if the store has stopped.
    pub fn rest(&self) -> Result<()> {
        let offsets = &self.state.log().offsets;
        let worked = self.working_since.get().elapsed();
        if worked >= MIN_WORK {
            let written = offsets.written().get();
            let is_busy = self.written.replace(written) != written;
            let until = Instant::now() + worked * REST_FACTOR;
            while is_busy && !offsets.is_stopped() && Instant::now() < until {
                let requests = self.backlog.requests.get();
                if !self.may_rest(requests) {
                    break;
                }
                let deadline = until.min(Instant::now() + MAX_NAP);
                wait_any([(&self.backlog.requests, requests + 1), (offsets.stopped(), 1)], Some(deadline));
            }
            self.working_since.set(Instant::now());
        }
        offsets.check_running()
    }

    /// Call it when a segment is no longer due.
    pub fn note_progress(&self) {
        self.compared.set(None);
    }

    fn may_rest(&self, requests: u64) -> bool {
        let Self { state, backlog, .. } = *self;
        if backlog.callers.load(Ordering::Relaxed) > 0 || state.pending_erasures() > 0 {
            return false;
        }
        let keeps_up = match self.compared.get() {
            Some((known, keeps_up)) if known == requests => keeps_up,
            _ => backlog.due(state, state.dispatched().get(), false).len() < self.limit,
        };
        self.compared.set(Some((requests, keeps_up)));
        keeps_up && !(self.is_pressed)()
    }
}
