//! The thread that thins segments. It reads and writes outside the maintenance lock, so checkpoints go on beside it.

mod erasure;
mod rewrite;
mod routine;

use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

pub use self::routine::Effort;
use self::routine::Routine;
use super::compaction::Compactor;
use super::needs::{Needs, Scope};
use crate::clock::Clock;
use crate::mapped::{Allocator, FIRST_STEP, FreeSpace};
use crate::state::State;
use crate::store::background::{Backlog, Hold, SharedMaintenance};
use crate::store::write::Appender;
use crate::sync::{lock, wait_any};
use crate::{Error, ErrorKind, Options, Result};

/// Work that has failed is tried again after ten times as long as it took, and no sooner than this.
const MIN_PAUSE: Duration = Duration::from_secs(1);
const WARNING_PAUSE: Duration = Duration::from_secs(600);
/// The wall clock is read at least this often while something waits for it, since it can be set.
const MAX_SLEEP_MS: i64 = 10_000;

#[derive(Debug)]
pub struct Thinner {
    state: Arc<State>,
    appender: Arc<Appender>,
    maintenance: SharedMaintenance,
    allocator: Arc<Mutex<Option<Allocator>>>,
    backlog: Arc<Backlog>,
    hold: Option<Arc<Hold>>,
    compactor: Compactor,
    clock: Clock,
    free_space: FreeSpace,
    routine: Routine,
    /// When each may be tried again, if it has failed.
    erasure_retry: Option<Instant>,
    compaction_retry: Option<Instant>,
    warned: Option<Instant>,
}

impl Thinner {
    pub fn new(
        appender: Arc<Appender>,
        maintenance: SharedMaintenance,
        allocator: Arc<Mutex<Option<Allocator>>>,
        backlog: Arc<Backlog>,
        hold: Option<Arc<Hold>>,
        options: &Options,
    ) -> Self {
        let state = Arc::clone(appender.state());
        Self {
            compactor: Compactor::new(Arc::clone(&state), maintenance.clone(), options.clock.clone()),
            clock: options.clock.clone(),
            free_space: FreeSpace::new(options),
            routine: Routine::new(options),
            erasure_retry: None,
            compaction_retry: None,
            warned: None,
            state,
            appender,
            maintenance,
            allocator,
            backlog,
            hold,
        }
    }

    /// The thread. Callers take `shared` between its rounds.
    pub fn run(shared: &Mutex<Self>) -> Result<()> {
        let (state, backlog) = {
            let this = lock(shared);
            (Arc::clone(&this.state), Arc::clone(&this.backlog))
        };
        let offsets = &state.log().offsets;
        let mut deadline = None;
        let mut requests = 0;
        loop {
            wait_any([(&backlog.requests, requests + 1), (offsets.stopped(), 1)], deadline);
            if offsets.is_stopped() {
                return Ok(());
            }
            requests = backlog.requests.get();
            deadline = lock(shared).round()?;
        }
    }

    /// Compacts all that is acknowledged. Says whether any topic is compacted.
    pub fn compact_now(&mut self) -> Result<bool> {
        self.compactor.compact(self.dispatched_end()?, true)?;
        Ok(self.state.tables().topics.settings().any(|(_, settings)| settings.compact))
    }

    /// Returns when the next round is due, unless maintenance asks for one before.
    fn round(&mut self) -> Result<Option<Instant>> {
        self.erasure_retry = self.attempt(self.erasure_retry, |this| this.erase().map(drop))?;
        let mut ripe_ms = None;
        self.compaction_retry = self.attempt(self.compaction_retry, |this| {
            let last = this.state.log().segments.floor(this.dispatched_end()?.saturating_sub(1));
            ripe_ms = this.compactor.compact(last, false)?;
            Ok(())
        })?;
        if let Err(error) = self.thin_due(Effort::Routine) {
            self.survive(error)?;
        }
        let now = Instant::now();
        let sleep_ms =
            ripe_ms.map(|ripe_ms: i64| ripe_ms.saturating_sub(self.clock.now_ms()).clamp(100, MAX_SLEEP_MS));
        let ripe_at = sleep_ms.map(|ms| now + Duration::from_millis(ms as u64));
        let retries = [self.erasure_retry, self.compaction_retry, self.routine.next_retry()];
        Ok(retries.into_iter().flatten().map(|at| at.max(now + MIN_PAUSE / 10)).chain(ripe_at).min())
    }

    /// Does `work`, unless it has failed and must wait until `retry_at`. Returns how long it must wait now.
    fn attempt(
        &mut self,
        retry_at: Option<Instant>,
        work: impl FnOnce(&mut Self) -> Result<()>,
    ) -> Result<Option<Instant>> {
        let begun = Instant::now();
        if retry_at.is_some_and(|at| at > begun) {
            return Ok(retry_at);
        }
        let Err(error) = work(self) else { return Ok(None) };
        self.survive(error)?;
        Ok(Some(after_pause(begun)))
    }

    /// Warns of an error, unless the store has stopped, in which case it fails.
    fn survive(&mut self, error: Error) -> Result<()> {
        if error.is_final() {
            return Err(error);
        }
        // `NotFound` means that retention has come first.
        let is_harmless = error.is_passing() || error.kind() == ErrorKind::NotFound;
        if !is_harmless && self.warned.is_none_or(|at| at.elapsed() >= WARNING_PAUSE) {
            self.warned = Some(Instant::now());
            tracing::warn!("thinning is held up: {error}");
        }
        Ok(())
    }

    /// Asks the log's owner to let go of the log before an offset. Returns how far it has.
    fn claim(&self, before: u64) -> u64 {
        self.hold.as_ref().map_or(u64::MAX, |hold| {
            hold.wanted.advance(before);
            hold.released.get()
        })
    }

    fn needs<'a>(&self, state: &'a State, scope: Scope) -> Result<Needs<'a>> {
        let undecided = state.undecided_before(self.dispatched_end()?);
        let thinning = state.thinning().clone();
        Ok(Needs::new(state, scope, thinning, undecided))
    }

    /// The acknowledged offset, up to which all is then dispatched.
    fn dispatched_end(&self) -> Result<u64> {
        let end = self.state.log().offsets.acknowledged().get();
        self.state.catch_up(end).map(|()| end)
    }
}

/// Whether the log may soon have no room to grow.
fn is_short(state: &State, free_space: FreeSpace) -> bool {
    let segments = &state.log().segments;
    free_space.check(state.disk(), segments.dir(), 2 * segments.size().min(FIRST_STEP)).is_err()
}

/// When to try again what has failed.
fn after_pause(begun: Instant) -> Instant {
    Instant::now() + MIN_PAUSE.max(begun.elapsed() * 10)
}
