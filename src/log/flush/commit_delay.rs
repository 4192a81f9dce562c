//! Letting the producers that a sync has woken join the next one.
//!
//! Producers that wait for each acknowledgement split into two groups that take turns, and each then waits
//! for two syncs. A short pause for the woken group to come back makes them one. The pause ends as soon as
//! they are back, is never made for a lone producer, and is given up where it does not pay.

use std::time::Duration;

use crate::log::Offsets;
use crate::sync::{Waited, deadline_after};

/// After pauses in vain, up to this many syncs go without one.
const MAX_REST: u32 = 256;

#[derive(Debug, Default)]
pub struct CommitDelay {
    /// The count of appends when the sync before began.
    appends: u64,
    rest: u32,
    next_rest: u32,
}

impl CommitDelay {
    /// Call after a sync of `bytes` that `took` so long, began at the count `appends`, and ended at `written`.
    /// Returns whether they came back, which means that syncs are what limits them.
    pub fn wait(
        &mut self,
        offsets: &Offsets,
        written: u64,
        bytes: u64,
        appends: u64,
        took: Duration,
    ) -> bool {
        let group = appends - std::mem::replace(&mut self.appends, appends);
        if group <= 1 && written <= offsets.durable.get() {
            return false;
        }
        if self.rest > 0 {
            self.rest -= 1;
            return false;
        }
        // Messages differ in size, so a little less counts as all of them.
        let back = written + bytes - bytes / group.max(1) / 2;
        let came_back = offsets.written.wait(back, deadline_after(took / 2)) == Waited::Reached;
        if !came_back {
            (self.rest, self.next_rest) = (self.next_rest / 4, (4 * MAX_REST).min(self.next_rest * 2 + 1));
        } else {
            self.next_rest /= 4;
        }
        came_back
    }
}
