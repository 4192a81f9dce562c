//! Rate-limited warnings, for events that clients can cause as often as they like.

use std::cell::RefCell;
use std::collections::HashMap;
use std::fmt::Display;
use std::panic::Location;
use std::rc::Rc;
use std::time::{Duration, Instant};

/// Each place in the code may log this many warnings at once, and then one in each `INTERVAL`.
const BURST: u32 = 10;
const INTERVAL: Duration = Duration::from_secs(30);
/// A client chooses some of the text, so it is cut to this many characters.
const MAX_LEN: usize = 1000;

/// Clones share the limits.
#[derive(Clone, Debug, Default)]
pub struct Warnings(Rc<RefCell<HashMap<&'static Location<'static>, Budget>>>);

#[derive(Debug)]
struct Budget {
    /// When it has its whole burst again.
    full_at: Instant,
    left_out: u64,
}

impl Budget {
    /// If a warning may be logged now, how many have been left out before it.
    fn spend(&mut self, now: Instant) -> Option<u64> {
        if self.full_at >= now + INTERVAL * BURST - INTERVAL / 2 {
            self.left_out += 1;
            return None;
        }
        self.full_at = self.full_at.max(now) + INTERVAL;
        Some(std::mem::take(&mut self.left_out))
    }
}

impl Warnings {
    #[track_caller]
    pub fn warn(&self, text: impl Display) {
        self.try_warn(text);
    }

    /// Says whether it has been logged.
    #[track_caller]
    pub fn try_warn(&self, text: impl Display) -> bool {
        let now = Instant::now();
        let spent = self
            .0
            .borrow_mut()
            .entry(Location::caller())
            .or_insert(Budget { full_at: now, left_out: 0 })
            .spend(now);
        match spent {
            Some(0) => tracing::warn!("{:.MAX_LEN$}", text.to_string()),
            Some(left_out) => {
                tracing::warn!("{:.MAX_LEN$} ({left_out} more of this kind were left out)", text.to_string())
            }
            None => {}
        }
        spent.is_some()
    }
}

#[test]
fn a_flood_gives_a_burst_and_then_one_warning_in_each_interval_with_a_count() {
    let start = Instant::now();
    let mut budget = Budget { full_at: start, left_out: 0 };
    let logged = Vec::from_iter((0..60_000).filter_map(|ms| budget.spend(start + Duration::from_millis(ms))));
    assert_eq!(logged.len(), BURST as usize + 2);
    assert_eq!(logged.iter().map(|left_out| left_out + 1).sum::<u64>() + budget.left_out, 60_000);
}
