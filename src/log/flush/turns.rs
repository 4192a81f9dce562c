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
    /// Producers take over after this many syncs in a row for which only blocked producers waited.
    pub streak: u32,
    /// With this many unsynced bytes, appending during a sync gains more than saving hand-offs does.
    pub large_bytes: u64,
    /// The least time between the starts of two syncs. Zero leaves it to the commit delay, and `None` has no pause at all.
    pub spacing: Option<Duration>,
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
    /// The count of all appends when someone last began to wait. It ends a pause that their bytes would not.
    awaited: Watermark,
}

#[derive(Debug, Default)]
struct Schedule {
    /// The end of the last span that was started. A sync is under way while this is beyond the durable offset.
    started: u64,
    /// The end of the standby's append. There is a standby while this is beyond `started`.
    standby: u64,
    /// Whether a producer has blocked since the last sync.
    has_blocked: bool,
    streak: u32,
    delay: CommitDelay,
    /// The producers that sleep until the syncs under way have ended, and those that wait for the next.
    sleepers: [Option<Arc<WaitGroup>>; 2],
}

/// What a blocked producer does next.
enum Step {
    Sync(Range<u64>),
    Sleep(Arc<WaitGroup>),
    /// As the standby, it waits for the other producers.
    Pause(Delay),
}

impl Turns {
    pub fn new(offsets: Arc<Offsets>, policy: Policy) -> Self {
        let schedule = Mutex::new(Schedule { started: offsets.durable().get(), ..Schedule::default() });
        let [producers_sync, has_other_waiters] = [false; 2].map(AtomicBool::new);
        let [wakeups, awaited] = [0; 2].map(Watermark::new);
        Self { offsets, policy, schedule, producers_sync, has_other_waiters, wakeups, awaited }
    }

    /// Blocks a producer until the log is durable up to `end`, or has stopped. If the turn is this producer's, `sync` is
    /// called with a span. It must call [`finish`](Self::finish), or fail the log.
    pub fn wait(&self, end: u64, sync: impl Fn(Range<u64>)) -> Waited {
        let durable = self.offsets.durable();
        self.awaited.advance(self.offsets.appends());
        let mut has_paused = false;
        while durable.get() < end && !self.offsets.is_stopped() {
            let step = self.next_step(end, has_paused);
            has_paused = matches!(step, Step::Pause(_));
            match step {
                Step::Sync(span) => sync(span),
                Step::Sleep(group) => group.wait(),
                Step::Pause(delay) => _ = durable.wait(end, delay.deadline),
            }
        }
        durable.wait(end, None)
    }

    /// For a caller who waits without blocking, or not at all, and so will not sync for itself.
    pub fn call_flusher(&self) {
        self.awaited.advance(self.offsets.appends());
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
            let (durable, wakeups) = (offsets.durable().get(), self.wakeups.get());
            let calls =
                [(&self.wakeups, wakeups + 1), (offsets.requested(), durable + 1), (offsets.stopped(), 1)];
            if !self.producers_sync.load(Ordering::Relaxed)
                || wait_any(calls, deadline_after(CHECK_INTERVAL)) != Waited::TimedOut
            {
                return;
            }
            let mut schedule = self.schedule();
            if schedule.started == durable && offsets.durable().get() == durable {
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
            let is_asked_for = (offsets.requested(), schedule.started + 1);
            drop(schedule);
            wait_any(
                [(offsets.written(), delay.written), (&self.awaited, delay.appends), is_asked_for],
                delay.deadline,
            );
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
        let (offsets, Policy { streak, large_bytes, spacing }) = (&*self.offsets, self.policy);
        let mut schedule = self.schedule();
        debug_assert_eq!(synced.end - synced.bytes, offsets.durable().get(), "syncs finish in order");
        let unsynced = offsets.written().get() - offsets.durable().get();
        let is_small = unsynced < large_bytes && schedule.started == synced.end;
        let has_blocked = std::mem::take(&mut schedule.has_blocked);
        match spacing {
            Some(Duration::ZERO) if is_small => schedule.delay.start(offsets, synced, has_blocked),
            Some(Duration::ZERO) | None => {}
            Some(spacing) => {
                schedule.delay.start_fixed(synced.end + large_bytes, synced.began.checked_add(spacing))
            }
        }

        let has_other_waiters = self.has_other_waiters.swap(false, Ordering::Relaxed);
        let producers_synced = self.producers_sync.load(Ordering::Relaxed);
        let suits_producers = is_small && !has_other_waiters && (has_blocked || producers_synced);
        schedule.streak = if suits_producers { schedule.streak.saturating_add(1) } else { 0 };
        if !producers_synced && schedule.streak >= streak {
            self.producers_sync.store(true, Ordering::Relaxed);
            drop(schedule);
            // Those who wait already count on the flusher. This pairs with the fence that follows each append:
            // either we see the append here, or its `call_flusher` sees that the producers have taken over.
            fence(Ordering::SeqCst);
            offsets.requested().advance(offsets.written().get());
        } else {
            drop(schedule);
        }
        if producers_synced && !suits_producers {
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

    fn next_step(&self, end: u64, has_paused: bool) -> Step {
        let offsets = &*self.offsets;
        let mut schedule = self.schedule();
        schedule.has_blocked = true;
        let mut target = end;
        if end > schedule.started && self.producers_sync.load(Ordering::Relaxed) && !offsets.is_stopped() {
            let is_syncing = schedule.started > offsets.durable().get();
            let delay = schedule.delay.pending(offsets).filter(|_| !is_syncing && !has_paused);
            if !is_syncing
                && delay.is_none()
                && let Some(span) = self.start_span(&mut schedule, |unsynced| unsynced.end)
            {
                return Step::Sync(span);
            }
            if schedule.standby <= schedule.started || schedule.standby == end {
                schedule.standby = end;
                if let Some(delay) = delay {
                    return Step::Pause(delay);
                }
                target = schedule.started;
            }
        }
        // A group is woken at its first member's target. Any other for whom that is too soon joins the next.
        let is_for_next = target > schedule.started;
        let group = &mut schedule.sleepers[usize::from(is_for_next)];
        group.take_if(|group| group.is_over());
        Step::Sleep(Arc::clone(group.get_or_insert_with(|| WaitGroup::new(offsets.durable(), target))))
    }

    fn start_span(
        &self,
        schedule: &mut Schedule,
        choose_end: impl FnOnce(Range<u64>) -> u64,
    ) -> Option<Range<u64>> {
        let unsynced = Some(schedule.started..self.offsets.written().get()).filter(|it| !it.is_empty())?;
        schedule.delay.end(&self.offsets);
        schedule.sleepers = [schedule.sleepers[1].take(), None];
        schedule.started = choose_end(unsynced.clone());
        if schedule.started < unsynced.end {
            // A standby that is covered stands down, although some who counted on it may not be.
            self.offsets.requested().advance(unsynced.end);
        }
        Some(unsynced.start..schedule.started)
    }

    fn schedule(&self) -> MutexGuard<'_, Schedule> {
        self.schedule.lock().unwrap_or_else(PoisonError::into_inner)
    }
}
