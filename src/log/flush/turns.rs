//! Who starts the next sync: the flusher thread, or a producer that is about to block on its ticket.
//!
//! Waking the flusher and being woken by it take as long as a fast disk's sync. So while producers block on their
//! tickets and spans are small, they sync for themselves, and the flusher stands back. The last producer to come
//! back from one sync starts the next, for all of them. The first to come back is the standby: it starts the sync
//! if the commit delay runs out first. Anyone who waits in another way calls the flusher back.
//!
//! Invariant: every blocked producer is covered by a sync under way, or has a standby or the flusher to start one.
//! This file knows nothing of files, and `tests/hand_off/` checks it under loom.

use std::ops::Range;
use std::sync::{Arc, PoisonError};
use std::time::Duration;

use super::commit_delay::{CommitDelay, Delay, Synced};
use crate::log::Offsets;
use crate::sync::primitives::{AtomicBool, Mutex, MutexGuard, Ordering, fence};
use crate::sync::{WaitGroup, Waited, Watermark, deadline_after, wait_any};

/// While producers sync for themselves, the flusher checks this often that they still do.
const CHECK_INTERVAL: Duration = Duration::from_millis(2);

/// The settings of [`Turns`].
#[derive(Clone, Copy, Debug)]
pub struct Policy {
    /// Producers take over after this many syncs in a row for which only blocked producers waited. With `None`
    /// they never do.
    pub streak: Option<u32>,
    /// With this many unsynced bytes, appending during a sync gains more than saving hand-offs does.
    pub large_bytes: u64,
    pub has_commit_delay: bool,
}

#[derive(Debug)]
pub struct Turns {
    offsets: Arc<Offsets>,
    policy: Policy,
    schedule: Mutex<Schedule>,
    /// Set under the lock, and cleared anywhere. `wakeups` publishes the clearing.
    producers_sync: AtomicBool,
    /// Whether anyone has waited without blocking since the last sync. It only steers.
    has_other_waiters: AtomicBool,
    /// Counts the times that the flusher was called back.
    wakeups: Watermark,
    waiters: WaitGroup,
}

#[derive(Debug)]
struct Schedule {
    /// The end of the last span that was started. A sync is under way while this is beyond the durable offset.
    started: u64,
    /// The end of the standby's append. There is a standby while this is beyond `started`.
    standby: u64,
    /// Whether a producer has blocked since the last sync.
    has_blocked: bool,
    streak: u32,
    delay: CommitDelay,
}

/// What a blocked producer does next.
enum Step {
    Sync(Range<u64>),
    /// Someone else sees to its sync.
    Sleep,
    /// As the standby, it waits for the sync that ends here.
    AwaitSync(u64),
    /// As the standby, it waits for the other producers.
    AwaitOthers(Delay),
}

impl Turns {
    pub fn new(offsets: Arc<Offsets>, policy: Policy) -> Self {
        let started = offsets.durable().get();
        let schedule =
            Schedule { started, standby: 0, has_blocked: false, streak: 0, delay: CommitDelay::default() };
        Self {
            offsets,
            policy,
            schedule: Mutex::new(schedule),
            producers_sync: AtomicBool::new(false),
            has_other_waiters: AtomicBool::new(false),
            wakeups: Watermark::new(0),
            waiters: WaitGroup::default(),
        }
    }

    /// Blocks a producer until the log is acknowledged up to `end`, or has stopped. If the turn is this
    /// producer's, `sync` is called with a span. It must call [`finish`](Self::finish), or fail the log.
    pub fn wait(&self, end: u64, sync: impl FnOnce(Range<u64>)) -> Waited {
        let acknowledged = self.offsets.acknowledged();
        let mut delay_is_over = false;
        loop {
            match self.next_step(end, delay_is_over) {
                Step::Sync(span) => {
                    sync(span);
                    break;
                }
                Step::Sleep => break,
                Step::AwaitSync(started) => {
                    self.offsets.durable().wait(started, None);
                    delay_is_over = false;
                }
                Step::AwaitOthers(delay) => {
                    acknowledged.wait(end, delay.deadline);
                    delay_is_over = true;
                }
            }
        }
        self.waiters.wait(acknowledged, end)
    }

    /// For a caller who waits without blocking, or not at all, and so will not sync for itself.
    pub fn call_flusher(&self) {
        if !self.has_other_waiters.load(Ordering::Relaxed) {
            self.has_other_waiters.store(true, Ordering::Relaxed);
        }
        if self.producers_sync.load(Ordering::Relaxed) && self.producers_sync.swap(false, Ordering::Relaxed) {
            self.wakeups.bump();
        }
    }

    /// Blocks the flusher while producers sync for themselves, and nobody asks for a sync.
    pub fn stand_back(&self) {
        let offsets = &*self.offsets;
        loop {
            let durable = offsets.durable().get();
            let wakeups = self.wakeups.get();
            if !self.producers_sync.load(Ordering::Relaxed) {
                return;
            }
            let calls =
                [(&self.wakeups, wakeups + 1), (offsets.requested(), durable + 1), (offsets.stopped(), 1)];
            if wait_any(calls, deadline_after(CHECK_INTERVAL)) != Waited::TimedOut {
                return;
            }
            let mut schedule = self.schedule();
            let is_idle = schedule.started == durable && offsets.durable().get() == durable;
            if is_idle {
                schedule.streak = 0;
                self.producers_sync.store(false, Ordering::Relaxed);
            }
        }
    }

    /// Takes the turn for the flusher, after the commit delay. `choose_end` is given all that is unsynced, and says
    /// where the span ends. `None` if there is nothing to sync, or a producer's sync had to be waited for.
    pub fn start(&self, choose_end: impl FnOnce(Range<u64>) -> u64) -> Option<Range<u64>> {
        let offsets = &*self.offsets;
        let mut schedule = self.schedule();
        if let Some(delay) = schedule.delay.pending(offsets) {
            drop(schedule);
            offsets.written().wait(delay.written, delay.deadline);
            schedule = self.schedule();
        }
        let started = schedule.started;
        if started > offsets.durable().get() {
            drop(schedule);
            offsets.durable().wait(started, None);
            return None;
        }
        self.start_span(&mut schedule, choose_end)
    }

    /// As [`start`](Self::start), while the flusher has a sync under way.
    pub fn start_another(&self, choose_end: impl FnOnce(Range<u64>) -> u64) -> Option<Range<u64>> {
        self.start_span(&mut self.schedule(), choose_end)
    }

    /// Ends the oldest sync that is under way, and wakes those who wait for it.
    pub fn finish(&self, synced: Synced) {
        let offsets = &*self.offsets;
        let mut schedule = self.schedule();
        debug_assert_eq!(synced.end - synced.bytes, offsets.durable().get(), "syncs finish in order");
        let unsynced = offsets.written().get() - offsets.durable().get();
        let is_small = unsynced < self.policy.large_bytes && schedule.started == synced.end;
        schedule.delay.start(offsets, synced, is_small && self.policy.has_commit_delay);

        let has_blocked = std::mem::take(&mut schedule.has_blocked);
        let has_other_waiters = self.has_other_waiters.swap(false, Ordering::Relaxed);
        let producers_synced = self.producers_sync.load(Ordering::Relaxed);
        let suits_producers = is_small && !has_other_waiters && (has_blocked || producers_synced);
        schedule.streak = if suits_producers { schedule.streak.saturating_add(1) } else { 0 };
        let is_long_streak = self.policy.streak.is_some_and(|streak| schedule.streak >= streak);
        let producers_take_over = !producers_synced && is_long_streak;
        if producers_take_over {
            self.producers_sync.store(true, Ordering::Relaxed);
        }
        drop(schedule);

        if producers_take_over {
            // Those who wait already count on the flusher. This pairs with the fence that follows each append:
            // either we see the append here, or its `call_flusher` sees that the producers have taken over.
            fence(Ordering::SeqCst);
            offsets.requested().advance(offsets.written().get());
        } else if producers_synced && !suits_producers {
            self.call_flusher();
        }
        offsets.set_durable(synced.end);
    }

    /// Moves the offsets to a new end, while no sync is under way.
    pub fn restart_at(&self, end: u64) {
        let mut schedule = self.schedule();
        schedule.started = end;
        self.offsets.restart_at(end);
    }

    fn next_step(&self, end: u64, delay_is_over: bool) -> Step {
        let offsets = &*self.offsets;
        let mut schedule = self.schedule();
        schedule.has_blocked = true;
        if end <= schedule.started || offsets.is_stopped() || !self.producers_sync.load(Ordering::Relaxed) {
            return Step::Sleep;
        }
        let step = if schedule.started > offsets.durable().get() {
            Step::AwaitSync(schedule.started)
        } else if let Some(delay) = schedule.delay.pending(offsets).filter(|_| !delay_is_over) {
            Step::AwaitOthers(delay)
        } else {
            return self.start_span(&mut schedule, |unsynced| unsynced.end).map_or(Step::Sleep, Step::Sync);
        };
        let has_another_standby = schedule.standby > schedule.started && schedule.standby != end;
        if has_another_standby {
            return Step::Sleep;
        }
        schedule.standby = end;
        step
    }

    fn start_span(
        &self,
        schedule: &mut Schedule,
        choose_end: impl FnOnce(Range<u64>) -> u64,
    ) -> Option<Range<u64>> {
        let unsynced = schedule.started..self.offsets.written().get();
        if unsynced.is_empty() {
            return None;
        }
        schedule.delay.end(&self.offsets);
        let start = unsynced.start;
        schedule.started = choose_end(unsynced.clone());
        if schedule.started < unsynced.end {
            // A standby that is covered stands down, although some who counted on it may not be.
            self.offsets.requested().advance(unsynced.end);
        }
        Some(start..schedule.started)
    }

    fn schedule(&self) -> MutexGuard<'_, Schedule> {
        self.schedule.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
