//! The library's `sync` module on loom: its own watermark, and loom's way to block.

pub mod primitives {
    pub use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
    pub use loom::sync::{Mutex, MutexGuard};
}
#[path = "../../src/sync/watermark.rs"]
mod watermark;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Poll, Wake};
use std::time::{Duration, Instant};

use loom::future::block_on;
pub use watermark::{Watch, Watermark};

use crate::Error;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waited {
    Reached,
    Closed,
    TimedOut,
}

pub trait Stoppable {
    fn stop(&self);
    fn fail(&self, cause: Error) -> Error;
}

/// This deadline never comes, so a wake-up that only the flusher's periodic check would make up for is a deadlock.
pub fn deadline_after(_: Duration) -> Option<Instant> {
    None
}

/// Any other deadline comes at once. Loom tries the other threads before that, too.
pub fn wait_any<const N: usize>(targets: [(&Watermark, u64); N], deadline: Option<Instant>) -> Waited {
    if deadline.is_some() && targets.iter().all(|(mark, target)| mark.get() < *target) {
        return Waited::TimedOut;
    }
    let mut watches = targets.map(|(mark, target)| (mark, Watch::new(target)));
    let is_reached = block_on(poll_fn(|context| {
        let mut polls = watches.iter_mut().map(|(mark, watch)| mark.poll(watch, context.waker()));
        polls.find(Poll::is_ready).unwrap_or(Poll::Pending)
    }));
    for (mark, watch) in &mut watches {
        mark.cancel(watch);
    }
    if is_reached { Waited::Reached } else { Waited::Closed }
}

impl Watermark {
    pub fn wait(&self, target: u64, deadline: Option<Instant>) -> Waited {
        wait_any([(self, target)], deadline)
    }
}

#[derive(Debug)]
pub struct WaitGroup(Watermark);

impl Wake for WaitGroup {
    fn wake(self: Arc<Self>) {
        self.0.close();
    }
}

impl WaitGroup {
    pub fn new(mark: &Watermark, target: u64) -> Arc<Self> {
        let group = Arc::new(Self(Watermark::new(0)));
        if mark.poll(&mut Watch::new(target), &Arc::clone(&group).into()).is_ready() {
            group.0.close();
        }
        group
    }

    pub fn is_over(&self) -> bool {
        self.0.is_closed()
    }

    pub fn wait(&self) {
        self.0.wait(1, None);
    }
}

/// Only a replica uses this and `lock`, and the model has none.
pub async fn any_of<const N: usize>(targets: [(&Watermark, u64); N]) -> Waited {
    wait_any(targets, None)
}

pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap()
}
