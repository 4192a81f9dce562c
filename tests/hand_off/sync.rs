//! The library's `sync` module on loom: its own watermark, and loom's way to block.

pub mod primitives {
    pub use loom::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
    pub use loom::sync::{Mutex, MutexGuard};
}
#[path = "../../src/sync/watermark.rs"]
mod watermark;

use std::future::poll_fn;
use std::task::Poll;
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

pub fn deadline_after(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}

/// The deadline never comes, so a wake-up that only the flusher's periodic check would make up for is a deadlock.
pub fn wait_any<const N: usize>(targets: [(&Watermark, u64); N], _deadline: Option<Instant>) -> Waited {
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
    /// A deadline comes at once. Loom tries the other threads before that, too.
    pub fn wait(&self, target: u64, deadline: Option<Instant>) -> Waited {
        match deadline {
            None => wait_any([(self, target)], None),
            Some(_) if self.get() >= target => Waited::Reached,
            Some(_) => Waited::TimedOut,
        }
    }
}

#[derive(Debug, Default)]
pub struct WaitGroup(());

impl WaitGroup {
    pub fn wait(&self, mark: &Watermark, target: u64) -> Waited {
        mark.wait(target, None)
    }
}

/// Only a replica uses this and `lock`, and the model has none.
pub async fn any_of<const N: usize>(targets: [(&Watermark, u64); N]) -> Waited {
    wait_any(targets, None)
}

pub fn lock<T>(mutex: &std::sync::Mutex<T>) -> std::sync::MutexGuard<'_, T> {
    mutex.lock().unwrap()
}
