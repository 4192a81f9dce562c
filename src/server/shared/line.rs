//! Who waits for something, for operators' tools.

use std::collections::VecDeque;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::sync::lock;

/// When each of those began who are waiting, oldest first.
#[derive(Clone, Debug, Default)]
pub struct Line(Arc<Mutex<VecDeque<Instant>>>);

/// Dropping it leaves the line.
#[derive(Debug)]
pub struct Place(Line, Instant);

impl Line {
    pub fn join(&self) -> Place {
        let now = Instant::now();
        lock(&self.0).push_back(now);
        Place(self.clone(), now)
    }

    /// How many wait, and how long the first has.
    pub fn look(&self) -> (usize, Duration) {
        let line = lock(&self.0);
        (line.len(), line.front().map(Instant::elapsed).unwrap_or_default())
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut line = lock(&self.0.0);
        let at = line.partition_point(|&joined| joined < self.1);
        line.remove(at);
    }
}
