//! The commit delay: a short pause after a sync, so that the producers it woke can join the next one.
//!
//! Take 16 producers that each wait for their acknowledgement. Without the delay they split in two:
//! one half appends while the other's sync runs. Each append then waits for the sync under way and for its own. With
//! the delay, the woken half appends again before the next sync starts, and all 16 share it.
//!
//! The delay ends as soon as they are back, and lasts at most half as long as the sync did. A lone producer never
//! gets one. If the producers do not come back in time, the delay is skipped for more and more syncs.

use std::time::{Duration, Instant};

use crate::log::Offsets;
use crate::sync::deadline_after;

/// If the delay gathers no more appends, it is skipped for up to this many syncs.
const MAX_SKIPS: u32 = 256;
/// The penalty is counted in these fractions of a skipped sync, so that one miss skips none.
const PENALTY_PER_SKIP: u32 = 4;

/// A sync that has just succeeded.
#[derive(Clone, Copy, Debug)]
pub struct Synced {
    /// The log is now durable up to here.
    pub end: u64,
    pub bytes: u64,
    /// The count of all appends when it began.
    pub appends: u64,
    pub took: Duration,
}

/// A delay that is running.
#[derive(Clone, Copy, Debug)]
pub struct Delay {
    /// The producers are back when the written offset gets here,
    pub written: u64,
    /// or when the count of appends does.
    appends: u64,
    pub deadline: Option<Instant>,
}

impl Delay {
    fn are_back(&self, offsets: &Offsets) -> bool {
        offsets.written().get() >= self.written || offsets.appends() >= self.appends
    }
}

#[derive(Debug, Default)]
pub struct CommitDelay {
    current: Option<Delay>,
    /// The count of all appends when the previous sync began.
    appends: u64,
    skips_left: u32,
    /// Doubles with each delay that is in vain, and shrinks with each that is not.
    penalty: u32,
}

impl CommitDelay {
    /// Starts a delay after a sync, if one is `wanted` and may pay. Call it before the producers are woken.
    pub fn start(&mut self, offsets: &Offsets, synced: Synced, wanted: bool) {
        let covered = synced.appends.saturating_sub(self.appends);
        self.appends = synced.appends;
        let written = offsets.written().get();
        let is_lone_producer = covered <= 1 && written <= synced.end;
        if !wanted || is_lone_producer {
            return;
        }
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return;
        }
        // Messages differ in size, so half a message less than the sync covered counts as all of them.
        let half_a_message = synced.bytes / covered.max(1) / 2;
        self.current = Some(Delay {
            written: written + synced.bytes - half_a_message,
            appends: offsets.appends() + covered,
            deadline: deadline_after(synced.took / 2),
        });
    }

    /// The delay that the next sync should wait for, if producers are still missing.
    pub fn pending(&self, offsets: &Offsets) -> Option<Delay> {
        self.current.filter(|delay| !delay.are_back(offsets))
    }

    /// Call it when the next sync begins.
    pub fn end(&mut self, offsets: &Offsets) {
        let Some(delay) = self.current.take() else { return };
        if delay.are_back(offsets) {
            self.penalty /= PENALTY_PER_SKIP;
        } else {
            self.skips_left = self.penalty / PENALTY_PER_SKIP;
            self.penalty = (self.penalty * 2 + 1).min(PENALTY_PER_SKIP * MAX_SKIPS);
        }
    }
}
