//! The commit delay: a short pause after a sync, so that more appends share the next.
//!
//! Producers that each wait for their acknowledgement would split in two without it: one half appends while the other's
//! sync runs, and each append waits for two syncs. So the pause lasts until as many appends have come as the sync covered.
//!
//! Under a steady load that waits for nothing, that many never come in time. But they keep coming, and the pause then
//! spaces the syncs, which shortens the tail, unless `spacing.rs` finds that it slows them. After any other pause
//! that runs out, more and more syncs go without one.

use std::time::{Duration, Instant};

use super::spacing::Spacing;
use crate::log::Offsets;

/// A pause lasts as long as the sync did, or twice that for threads that must each be woken. But it ends this long after
/// that sync's start. On a slow disk, or with spacing off, it lasts half as long as the sync, and spaces no steady load.
const MAX_CYCLE: Duration = Duration::from_millis(1);
/// Fewer appends than this in one pause are no steady load.
const MIN_STEADY: u64 = 4;
const MAX_SKIPS: u32 = 256;
/// The penalty is counted in these fractions of a skipped pause, so that one miss skips none.
const PENALTY_PER_SKIP: u32 = 4;

/// A sync that has just succeeded.
#[derive(Clone, Copy, Debug)]
pub struct Synced {
    /// The log is now durable up to here.
    pub end: u64,
    pub bytes: u64,
    /// The count of all appends when it began.
    pub appends: u64,
    pub began: Instant,
    pub took: Duration,
}

/// A pause that is running. It ends when the written offset or the count of appends gets here, or at the deadline.
#[derive(Clone, Copy, Debug)]
pub struct Delay {
    pub written: u64,
    pub appends: u64,
    pub deadline: Option<Instant>,
    /// With this count of appends by then, it has not been in vain.
    steady_appends: u64,
}

#[derive(Debug, Default)]
pub struct CommitDelay {
    current: Option<Delay>,
    /// The count of all appends when the previous sync began.
    appends: u64,
    skips_left: u32,
    /// Doubles with each pause that is in vain, and shrinks with each that is not.
    penalty: u32,
    spacing: Spacing,
}

impl CommitDelay {
    /// Starts a pause after a sync, if one may pay. Call it before the producers are woken.
    pub fn start(&mut self, offsets: &Offsets, synced: Synced, has_blocked: bool) {
        let covered = synced.appends.saturating_sub(std::mem::replace(&mut self.appends, synced.appends));
        let (written, appends) = (offsets.written().get(), offsets.appends());
        let was_spacing = self.spacing.is_on();
        self.spacing.count(synced.began, synced.appends);
        if self.spacing.is_on() && !was_spacing && !has_blocked {
            (self.skips_left, self.penalty) = (0, 0);
        }
        let is_lone_producer = covered <= 1 && written <= synced.end;
        if is_lone_producer || self.skips_left > 0 {
            self.skips_left = self.skips_left.saturating_sub(1);
            return;
        }
        let syncs = if has_blocked { 3 } else { 1 + u32::from(self.spacing.is_on()) };
        let cycle = (synced.took * syncs).min(MAX_CYCLE).max(synced.took * 3 / 2);
        let may_space = cycle <= MAX_CYCLE && !has_blocked && self.spacing.is_on();
        self.current = Some(Delay {
            // Messages differ in size, so half a message less than the sync covered counts as all of them.
            written: written + synced.bytes - synced.bytes / covered.max(1) / 2,
            appends: appends + covered,
            deadline: synced.began.checked_add(cycle),
            steady_appends: appends + if may_space { MIN_STEADY.max(covered / 3) } else { u64::MAX / 2 },
        });
    }

    /// Starts a pause that only the deadline ends, or the log's reaching `written`.
    pub fn start_fixed(&mut self, written: u64, deadline: Option<Instant>) {
        self.current = Some(Delay { written, appends: u64::MAX, deadline, steady_appends: 0 });
    }

    /// The pause that the next sync should wait for, if appends are still missing.
    pub fn pending(&self, offsets: &Offsets) -> Option<Delay> {
        self.current
            .filter(|delay| offsets.written().get() < delay.written && offsets.appends() < delay.appends)
    }

    /// Call it when the next sync begins.
    pub fn end(&mut self, offsets: &Offsets) {
        if self.pending(offsets).is_some_and(|delay| offsets.appends() < delay.steady_appends) {
            self.skips_left = self.penalty / PENALTY_PER_SKIP;
            self.penalty = (self.penalty * 2 + 1).min(PENALTY_PER_SKIP * MAX_SKIPS);
        } else if self.current.is_some() {
            self.penalty /= PENALTY_PER_SKIP;
        }
        self.current = None;
    }
}
