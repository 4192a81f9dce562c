//! Splits bulk work on the network thread into slices, so that other connections are served in between.

use tokio::sync::Mutex;

/// The work in one slice. A unit of work takes about a microsecond.
const SLICE: usize = 1000;

/// A budget of work. Its callers draw on the same slice, first come, first served.
#[derive(Debug)]
pub struct Pacer {
    /// The work that has been admitted in the present slice.
    spent: Mutex<usize>,
    on_ring: bool,
}

impl Pacer {
    pub fn new(on_ring: bool) -> Self {
        Self { spent: Mutex::new(0), on_ring }
    }

    /// Waits until the caller may do `cost` units of work.
    pub async fn admit(&self, cost: usize) {
        let mut spent = self.spent.lock().await;
        if *spent >= SLICE {
            self.yield_to_network().await;
            *spent = 0;
        }
        *spent += cost;
    }

    /// Returns after the thread has done the reads and writes that were waiting.
    pub async fn yield_to_network(&self) {
        if self.on_ring {
            // tokio-uring submits only when no task can run, so a task that merely yields would prevent it.
            let _ = tokio_uring::no_op().await;
        } else {
            tokio::task::yield_now().await;
        }
    }
}

#[cfg(test)]
#[tokio::test]
async fn work_beyond_one_slice_waits_for_the_next() {
    use futures::FutureExt;

    let pacer = Pacer::new(false);
    assert!(pacer.admit(SLICE - 1).now_or_never().is_some());
    assert!(pacer.admit(1).now_or_never().is_some());
    assert!(pacer.admit(1).now_or_never().is_none());
    pacer.admit(1).await;
    assert!(pacer.admit(1).now_or_never().is_some());
}
