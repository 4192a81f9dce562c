//! The bounds on the log's size, which take the oldest messages of any topic.

use std::sync::atomic::Ordering;

use super::backlog::Backlog;
use crate::mapped::{FIRST_STEP, FreeSpace};
use crate::state::State;
use crate::{Options, Result, log};

/// Under a bound on its size, the log may grow this many segments beyond the start of the one at which retention was
/// last applied. One more is kept ready.
const SEGMENTS_AHEAD: u64 = 3;

#[derive(Clone, Copy, Debug)]
pub struct SizeBounds {
    max_bytes: Option<u64>,
    /// Set if segments are deleted to keep this much free.
    keeps_free: Option<FreeSpace>,
}

impl SizeBounds {
    pub fn new(options: &Options) -> Self {
        Self {
            max_bytes: options.retention_bytes,
            keeps_free: options.delete_when_full.then(|| FreeSpace::new(options)),
        }
    }

    pub fn watches_free_space(self) -> bool {
        self.keeps_free.is_some()
    }

    /// How far the log may grow, once retention has been applied while it was acknowledged up to `end`.
    pub fn size_limit(self, state: &State, end: u64) -> u64 {
        let segments = &state.log().segments;
        self.max_bytes.map_or(u64::MAX, |_| segments.floor(end) + SEGMENTS_AHEAD * segments.size())
    }

    /// Whether the segments from `from` on take more than the bound allows.
    pub fn is_exceeded(self, state: &State, from: u64, end: u64) -> bool {
        self.max_bytes.is_some_and(|max_bytes| used_lens(state, from, end).sum::<u64>() > max_bytes)
    }

    /// The offset before which all messages must go. The segments before `kept_from` go anyway, and so does what has expired
    /// in those that are about to be thinned.
    pub fn forced_before(self, state: &State, backlog: &Backlog, kept_from: u64, end: u64) -> Result<u64> {
        let segments = &state.log().segments;
        let size = segments.size();
        // What is left before this must stay, so it does not count.
        let from = kept_from.max(state.thinning().forced_before);
        let max_bytes = self.max_bytes.filter(|&max_bytes| end.saturating_sub(from) > max_bytes);
        if max_bytes.is_none() && self.keeps_free.is_none() {
            return Ok(0);
        }
        let start = segments.start().min(kept_from);
        let index = |offset: u64| ((offset - start) / size) as usize;
        let mut lens: Vec<u64> = used_lens(state, start, end).collect();
        // There must be room for the next segment and the one after it. Those of a quiet store stay small.
        let expected_len = lens.iter().copied().fold(size.min(FIRST_STEP), u64::max);
        let mut coming: u64 = lens.iter().take(index(kept_from)).sum();
        let due = if backlog.is_stuck.load(Ordering::Relaxed) {
            Vec::new()
        } else {
            backlog.due(state, end, false)
        };
        for (segment, usage) in due.into_iter().filter(|(segment, _)| *segment >= kept_from) {
            let len = &mut lens[index(segment)];
            let freed = usage.dead.min(*len);
            coming += freed;
            *len -= freed;
        }
        let lens = lens.get(index(from)..).unwrap_or_default();
        let mut excess = max_bytes.map_or(0, |max_bytes| lens.iter().sum::<u64>().saturating_sub(max_bytes));
        if let Some(free_space) = self.keeps_free {
            let short = free_space.shortfall(state.disk(), segments.dir(), 2 * expected_len)?;
            // Deleted segments that readers still hold will be freed without deleting more.
            excess = excess.max(short.saturating_sub(segments.pinned_bytes() + coming));
        }
        let mut before = 0;
        for (len, segment_end) in lens.iter().zip((from + size..).step_by(size as usize)) {
            if excess == 0 {
                break;
            }
            excess = excess.saturating_sub(*len);
            before = segment_end;
        }
        Ok(before)
    }
}

/// The disk space of each segment from `from` up to `end`. One that was rolled by age, or thinned, takes only what it holds.
fn used_lens(state: &State, from: u64, end: u64) -> impl Iterator<Item = u64> {
    let segments = &state.log().segments;
    let starts = (from..end).step_by(segments.size() as usize);
    starts.map(move |start| log::used_len(segments, start, end).min(end - start))
}
