//! Waking a group of blocked threads with one syscall.

use std::sync::{Arc, OnceLock};
use std::task::{Wake, Waker};

use super::{Watch, Watermark};

/// Threads that wait together until a watermark reaches one target, or is closed.
///
/// A condition variable would have the woken threads queue for its mutex, whereas these need no lock.
#[derive(Debug, Default)]
pub struct WaitGroup(OnceLock<()>);

impl Wake for WaitGroup {
    fn wake(self: Arc<Self>) {
        let _ = self.0.set(());
    }
}

impl WaitGroup {
    pub fn new(mark: &Watermark, target: u64) -> Arc<Self> {
        let group = Arc::new(Self::default());
        let waker = Waker::from(Arc::clone(&group));
        // The watermark forgets the waker when it calls it.
        if mark.poll(&mut Watch::new(target), &waker).is_ready() {
            waker.wake();
        }
        group
    }

    pub fn is_over(&self) -> bool {
        self.0.get().is_some()
    }

    pub fn wait(&self) {
        self.0.wait();
    }
}
