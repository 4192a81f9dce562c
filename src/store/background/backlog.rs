//! What maintenance and thinning tell each other. Each number stands for itself, so `Relaxed` is enough.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};

use crate::format::thinning::Usage;
use crate::state::State;
use crate::sync::Watermark;

/// Lets the log's owner keep retention from removing what it still needs.
#[derive(Debug)]
pub struct Hold {
    /// Retention would delete the log before this offset.
    pub expired: Watermark,
    /// It would delete or thin the log before this offset.
    pub wanted: Watermark,
    /// The owner no longer needs the log before this offset.
    pub released: Watermark,
}

#[derive(Debug)]
pub struct Backlog {
    /// Counts the times that there may be more to do.
    pub requests: Watermark,
    /// The segments before this offset are about to be deleted whole.
    pub kept_from: AtomicU64,
    /// Whether thinning has failed on a segment, so that its space must not be counted on.
    pub is_stuck: AtomicBool,
    /// Whether appends may be waiting for thinning, under a bound on the log's size.
    pub is_awaited: AtomicBool,
    /// How many of the user's calls wait for the thinner, or are using it.
    pub callers: AtomicU64,
}

impl Backlog {
    pub fn new() -> Self {
        let kept_from = AtomicU64::new(u64::MAX);
        Self {
            requests: Watermark::new(0),
            kept_from,
            is_stuck: false.into(),
            is_awaited: false.into(),
            callers: 0.into(),
        }
    }

    /// The closed segments that are worth a survey, in a log that is acknowledged up to `end`. With `revisits`, those count
    /// too that have held anything but messages.
    pub fn due(&self, state: &State, end: u64, revisits: bool) -> Vec<(u64, Usage)> {
        let segments = &state.log().segments;
        let size = segments.size();
        let thinning = state.thinning();
        let passed = thinning.aged_before.max(thinning.forced_before);
        let is_due = |&(start, usage): &(u64, Usage)| {
            let Usage { surveyed_at, live, held, dead } = usage;
            if surveyed_at == 0 {
                return dead > 0 || start < passed;
            }
            // So a segment is surveyed only a few times, however long it stays.
            let has_aged = end - start >= 2 * surveyed_at.saturating_sub(start);
            let is_notable = |len: u64| len > 0 && 4 * len >= live;
            is_notable(dead) || (is_notable(held) && (has_aged || revisits))
        };
        let from = self.kept_from.load(Ordering::Relaxed).max(segments.start());
        let known_end = thinning.segments.last_key_value().map_or(0, |(start, _)| start + size).max(passed);
        let starts = (from..known_end.min(segments.floor(end.saturating_sub(1)))).step_by(size as usize);
        let mut due: Vec<(u64, Usage)> =
            starts.map(|start| (start, thinning.usage(start))).filter(is_due).collect();
        drop(thinning);
        due.retain(|(start, _)| !segments.lacks(*start..start + size));
        due
    }
}
