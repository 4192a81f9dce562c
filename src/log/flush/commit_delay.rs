//! The commit delay: a short pause after a sync, so that the producers it woke can join the next one.
//!
//! Take 16 producers that each wait for their acknowledgement. Without the delay they split into two groups:
//! one appends while the other's sync runs. Each append then waits for the sync under way and for its own. With
//! the delay, the woken group appends again before the next sync starts, and all 16 share it.
//!
//! The delay ends as soon as they are back, and lasts at most half as long as the sync did. A lone producer never
//! gets one. If the producers do not come back in time, the delay is skipped for more and more syncs.

use std::time::Duration;

use crate::log::Offsets;
use crate::sync::{Waited, deadline_after};

/// If the delay gathers no more appends, it is skipped for up to this many syncs.
const MAX_SKIPS: u32 = 256;
/// The penalty is counted in these fractions of a skipped sync, so that one miss skips none.
const PENALTY_PER_SKIP: u32 = 4;

/// A sync that has just succeeded.
#[derive(Clone, Copy, Debug)]
pub struct Synced {
    pub bytes: u64,
    /// The count of all appends when it began.
    pub appends: u64,
    /// The written offset just before its waiters were woken. What is appended beyond it comes from them.
    pub written: u64,
    pub took: Duration,
}

#[derive(Debug, Default)]
pub struct CommitDelay {
    /// The count of all appends when the previous sync began.
    appends: u64,
    skips_left: u32,
    /// Doubles with each delay that is in vain, and shrinks with each that is not.
    penalty: u32,
}

impl CommitDelay {
    /// Waits for the producers that a sync has woken. Returns whether they came back, which means that syncs
    /// are what limits them.
    pub fn wait(&mut self, offsets: &Offsets, synced: Synced) -> bool {
        let group = synced.appends - self.appends;
        self.appends = synced.appends;
        let is_lone_producer = group <= 1 && synced.written <= offsets.durable().get();
        if is_lone_producer {
            return false;
        }
        if self.skips_left > 0 {
            self.skips_left -= 1;
            return false;
        }
        // Messages differ in size, so half a message less than the sync covered counts as all of them.
        let half_a_message = synced.bytes / group.max(1) / 2;
        let all_back = synced.written + synced.bytes - half_a_message;
        let came_back = offsets.written().wait(all_back, deadline_after(synced.took / 2)) == Waited::Reached;
        if came_back {
            self.penalty /= PENALTY_PER_SKIP;
        } else {
            self.skips_left = self.penalty / PENALTY_PER_SKIP;
            self.penalty = (self.penalty * 2 + 1).min(PENALTY_PER_SKIP * MAX_SKIPS);
        }
        came_back
    }
}
