//! Letting go of what writing needed, behind the durable offset.

use std::collections::VecDeque;

use super::Segments;
use crate::io::Claim;

/// How far the durable offset moves between two updates of where readahead is allowed.
pub const READAHEAD_STEP: u64 = 64 << 20;

#[derive(Debug)]
pub struct Retirer {
    /// The segments before this offset have been retired.
    retired: u64,
    /// The durable offset at the last update of readahead.
    readahead: u64,
    /// The locks on the segments that are not retired, each with the segment's end.
    claims: VecDeque<(u64, Claim)>,
}

impl Retirer {
    /// For a log that is durable up to `end`.
    pub fn new(segments: &Segments, end: u64) -> Self {
        Self { retired: segments.floor(end), readahead: end, claims: VecDeque::new() }
    }

    /// Keeps the lock on a segment until that is retired. A copy of the store made of hard links shares the file.
    pub fn keep_claim(&mut self, segment_end: u64, claim: Claim) {
        self.claims.push_back((segment_end, claim));
    }

    /// Closes the segments that are wholly durable. Returns the durable offset at which there is more to do.
    pub fn step(&mut self, segments: &Segments, durable: u64) -> u64 {
        while self.retired + segments.size() <= durable {
            if let Some(file) = segments.get(self.retired) {
                file.retire();
            }
            self.retired += segments.size();
        }
        self.claims.retain(|(end, _)| *end > durable);
        if durable >= self.readahead + READAHEAD_STEP {
            segments.allow_readahead(durable, durable);
            self.readahead = durable;
        }
        (self.retired + segments.size()).min(self.readahead + READAHEAD_STEP)
    }
}
