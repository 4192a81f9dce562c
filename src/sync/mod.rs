//! How threads wait for each other. Nothing here knows of files.

mod wait;
mod wait_group;
mod watermark;
mod worker;

use std::sync::{Mutex, MutexGuard, PoisonError};

pub use wait::{Waited, any_of, deadline_after, wait_any};
pub use wait_group::WaitGroup;
pub use watermark::{Watch, Watermark};
pub use worker::{Stoppable, Workers};

/// The primitives under [`Watermark`]. The model check builds that file on loom's instead.
pub mod primitives {
    pub use std::sync::atomic::{AtomicBool, AtomicU64, Ordering, fence};
    pub use std::sync::{Mutex, MutexGuard};
}

/// Locks a mutex even if it is poisoned. Its data must be valid at every step, so that a panic leaves it usable.
#[inline]
pub fn lock<T>(mutex: &Mutex<T>) -> MutexGuard<'_, T> {
    mutex.lock().unwrap_or_else(PoisonError::into_inner)
}
