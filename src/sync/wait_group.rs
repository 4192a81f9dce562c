//! Waking many blocked threads with one syscall.

use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Poll, Wake, Waker};

use super::{Waited, Watch, Watermark, lock};

/// Threads that wait for about the same value. They share one waker, whose first call wakes them all.
/// A thread whose own target is not reached yet goes back to sleep.
#[derive(Debug, Default)]
pub struct WaitGroup(Mutex<Arc<Latch>>);

/// A one-time signal that threads block on. A condition variable would have the woken threads queue for its
/// mutex, whereas these need no lock.
#[derive(Debug, Default)]
struct Latch(OnceLock<()>);

impl Wake for Latch {
    fn wake(self: Arc<Self>) {
        let _ = self.0.set(());
    }
}

impl WaitGroup {
    /// Blocks until `mark` reaches `target` or is closed.
    pub fn wait(&self, mark: &Watermark, target: u64) -> Waited {
        let mut watch = Watch::new(target);
        while mark.get() < target {
            let latch = self.unset_latch();
            match mark.poll(&mut watch, &Waker::from(Arc::clone(&latch))) {
                // This may leave our waker registered. The watermark's next advance removes it.
                Poll::Ready(true) => break,
                Poll::Ready(false) => return Waited::Closed,
                Poll::Pending => latch.0.wait(),
            };
        }
        Waited::Reached
    }

    /// The latch to block on. One that has been set is replaced first.
    fn unset_latch(&self) -> Arc<Latch> {
        let mut latch = lock(&self.0);
        if latch.0.get().is_some() {
            *latch = Arc::default();
        }
        Arc::clone(&latch)
    }
}
