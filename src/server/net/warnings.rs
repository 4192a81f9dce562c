//! Rate-limited warnings, for events that clients can cause as often as they like.

use std::cell::Cell;
use std::fmt::Display;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// At most one warning is logged in this time. The others are dropped.
const INTERVAL: Duration = Duration::from_millis(200);

/// Clones share the limit.
#[derive(Clone, Debug, Default)]
pub struct Warnings {
    last: Rc<Cell<Option<Instant>>>,
}

impl Warnings {
    pub fn warn(&self, text: impl Display) {
        if self.last.get().is_none_or(|last| last.elapsed() >= INTERVAL) {
            self.last.set(Some(Instant::now()));
            tracing::warn!("{text}");
        }
    }
}
