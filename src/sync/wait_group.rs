//! Waking many blocked threads with one syscall.

use std::sync::{Arc, Mutex, OnceLock};
use std::task::{Poll, Wake, Waker};

use super::{Waited, Watch, Watermark, lock};

/// Threads that wait for about the same value. They share one waker, whose first call wakes them all.
/// One whose own target is not reached yet goes back to sleep.
#[derive(Debug, Default)]
pub struct WaitGroup(Mutex<Arc<Gate>>);

/// Opens once. Unlike with a condition variable, those who wake need no lock, so they form no convoy.
#[derive(Debug, Default)]
struct Gate(OnceLock<()>);

impl Wake for Gate {
    fn wake(self: Arc<Self>) {
        let _ = self.0.set(());
    }
}

impl WaitGroup {
    pub fn wait(&self, mark: &Watermark, target: u64) -> Waited {
        let mut watch = Watch::new(target);
        while mark.get() < target {
            let gate = self.shut_gate();
            match mark.poll(&mut watch, &Waker::from(Arc::clone(&gate))) {
                // An entry that this leaves at the watermark goes with its next advance.
                Poll::Ready(true) => break,
                Poll::Ready(false) => return Waited::Closed,
                Poll::Pending => gate.0.wait(),
            };
        }
        Waited::Reached
    }

    fn shut_gate(&self) -> Arc<Gate> {
        let mut gate = lock(&self.0);
        if gate.0.get().is_some() {
            *gate = Arc::default();
        }
        Arc::clone(&gate)
    }
}
