//! Telling a transfer that has stalled from one that is only slow.

use std::cell::Cell;
use std::time::{Duration, Instant};

/// A transfer has stalled if it has not moved this many bytes in this time.
const STEP: usize = 64 << 10;
const PATIENCE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// When the present step began. `None` between transfers.
    since: Cell<Option<Instant>>,
    moved: Cell<usize>,
}

impl Pace {
    pub fn start(&self) {
        self.since.set(Some(Instant::now()));
        self.moved.set(0);
    }

    pub fn advance(&self, bytes: usize) {
        self.moved.update(|moved| moved.saturating_add(bytes));
        if self.moved.get() >= STEP && self.since.get().is_some() {
            self.start();
        }
    }

    /// Leaves out a time in which the server itself has stood still.
    pub fn excuse(&self, pause: Duration) {
        self.since.update(|since| since.map(|since| Instant::now().min(since + pause)));
    }

    pub fn stop(&self) {
        self.since.set(None);
    }

    pub fn has_stalled(&self) -> bool {
        self.since.get().is_some_and(|since| since.elapsed() > PATIENCE)
    }
}
