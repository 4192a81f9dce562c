//! A number that only grows, and wakes those who wait for it to reach theirs.
//!
//! Every hand-off in the store goes through one. Invariant: a waiter is told "reached" only if the value
//! is at its target, and is always woken once it is, or once the watermark is closed.

use std::collections::BTreeMap;
use std::sync::PoisonError;
use std::task::{Poll, Waker};

use smallvec::SmallVec;

use super::primitives::{AtomicU64, Mutex, Ordering, fence};

/// A number that only grows. Threads and tasks can wait for it to reach a target.
// Aligned so that two watermarks with different owners do not share a cache line.
#[derive(Debug)]
#[repr(align(64))]
pub struct Watermark {
    /// Raised with `Release`, which publishes whatever the new value stands for.
    value: AtomicU64,
    /// The lowest target in `waiters`, written under its lock. It lets `advance` skip the lock.
    lowest_target: AtomicU64,
    waiters: Mutex<Waiters>,
}

#[derive(Debug, Default)]
struct Waiters {
    /// Keyed by target, then by a number that tells waiters apart.
    wakers: BTreeMap<(u64, u64), Waker>,
    last_id: u64,
    closed: bool,
}

/// One waiter's registration with a watermark. Pass it to [`Watermark::cancel`] if the wait is given up.
#[derive(Debug)]
pub struct Watch {
    target: u64,
    id: Option<u64>,
}

impl Watch {
    pub fn new(target: u64) -> Self {
        Self { target, id: None }
    }

    pub fn target(&self) -> u64 {
        self.target
    }
}

impl Watermark {
    pub fn new(value: u64) -> Self {
        Self {
            value: AtomicU64::new(value),
            lowest_target: AtomicU64::new(u64::MAX),
            waiters: Mutex::new(Waiters::default()),
        }
    }

    pub fn get(&self) -> u64 {
        self.value.load(Ordering::Acquire)
    }

    /// Raises the value to at least `value`, and wakes everyone it covers.
    pub fn advance(&self, value: u64) {
        self.value.fetch_max(value, Ordering::AcqRel);
        self.announce(value);
    }

    /// Wakes everyone whom a value covers that has been set.
    pub fn announce(&self, value: u64) {
        // Pairs with the fence in `poll`: either we see their target, or they see our value.
        fence(Ordering::SeqCst);
        if value >= self.lowest_target.load(Ordering::Relaxed) {
            self.wake(value, false);
        }
    }

    /// Sets the value and wakes nobody, for a caller whose lock keeps others from changing it. The caller
    /// [announces](Self::announce) it once it holds no lock. If the value falls, the waiters need telling otherwise.
    pub fn set(&self, value: u64) {
        self.value.store(value, Ordering::Release);
    }

    /// Raises the value by one, for a watermark that counts events.
    pub fn bump(&self) {
        self.advance(self.value.fetch_add(1, Ordering::AcqRel) + 1);
    }

    /// Says that the value will grow no more, and wakes everyone.
    pub fn close(&self) {
        self.wake(u64::MAX, true);
    }

    pub fn is_closed(&self) -> bool {
        self.with_waiters(|waiters| waiters.closed)
    }

    /// Ready with `true` once the target is reached, and with `false` if it never will be.
    pub fn poll(&self, watch: &mut Watch, waker: &Waker) -> Poll<bool> {
        if self.get() >= watch.target {
            return Poll::Ready(true);
        }
        let closed = self.with_waiters(|waiters| {
            if !waiters.closed {
                waiters.last_id += 1;
                let id = *watch.id.get_or_insert(waiters.last_id);
                waiters.wakers.insert((watch.target, id), waker.clone());
            }
            waiters.closed
        });
        fence(Ordering::SeqCst);
        let reached = self.get() >= watch.target;
        if reached || closed { Poll::Ready(reached) } else { Poll::Pending }
    }

    /// Forgets a waiter, so that abandoned waits hold no memory.
    pub fn cancel(&self, watch: &mut Watch) {
        if let Some(id) = watch.id.take() {
            // The waker is dropped outside the lock: its drop may run an executor's code.
            drop(self.with_waiters(|waiters| waiters.wakers.remove(&(watch.target, id))));
        }
    }

    /// Wakes the waiters whose targets are at most `up_to`. Their wakers run outside the lock.
    fn wake(&self, up_to: u64, close: bool) {
        let mut due: SmallVec<[Waker; 16]> = SmallVec::new();
        self.with_waiters(|waiters| {
            waiters.closed |= close;
            while let Some(first) = waiters.wakers.first_entry().filter(|first| first.key().0 <= up_to) {
                due.push(first.remove());
            }
        });
        for waker in due {
            waker.wake();
        }
    }

    /// Changes the waiters under their lock, and brings `lowest_target` up to date.
    fn with_waiters<T>(&self, change: impl FnOnce(&mut Waiters) -> T) -> T {
        let mut waiters = self.waiters.lock().unwrap_or_else(PoisonError::into_inner);
        let result = change(&mut waiters);
        let lowest = waiters.wakers.first_key_value().map_or(u64::MAX, |(key, _)| key.0);
        self.lowest_target.store(lowest, Ordering::Relaxed);
        result
    }
}
