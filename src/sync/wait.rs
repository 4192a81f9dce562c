//! Waiting for watermarks, as a thread or as a task.

use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{Watch, Watermark};

/// How a wait ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waited {
    Reached,
    /// The watermark was closed before it reached the target.
    Closed,
    TimedOut,
}

/// A waker that unparks a thread.
struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// The current thread's waker, which is cached so that a wait need not allocate one.
fn thread_waker() -> Waker {
    fn make() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }
    thread_local!(static WAKER: Waker = make());
    WAKER.try_with(Waker::clone).unwrap_or_else(|_| make())
}

/// The time at which `timeout` ends. `None`, which means no deadline, if the clock cannot count that far.
pub fn deadline_after(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}

/// One waiter's registrations with several watermarks. Dropping it cancels them.
struct Watches<'a, const N: usize>([(&'a Watermark, Watch); N]);

impl<'a, const N: usize> Watches<'a, N> {
    fn new(targets: [(&'a Watermark, u64); N]) -> Self {
        Self(targets.map(|(mark, target)| (mark, Watch::new(target))))
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Waited> {
        for (mark, watch) in &mut self.0 {
            match mark.poll(watch, waker) {
                Poll::Ready(true) => return Poll::Ready(Waited::Reached),
                Poll::Ready(false) => return Poll::Ready(Waited::Closed),
                Poll::Pending => {}
            }
        }
        Poll::Pending
    }
}

impl<const N: usize> Drop for Watches<'_, N> {
    fn drop(&mut self) {
        for (mark, watch) in &mut self.0 {
            mark.cancel(watch);
        }
    }
}

/// Blocks until one of the watermarks reaches its target or is closed, or until the deadline.
pub fn wait_any<const N: usize>(targets: [(&Watermark, u64); N], deadline: Option<Instant>) -> Waited {
    if targets.iter().any(|(mark, target)| mark.get() >= *target) {
        return Waited::Reached;
    }
    let mut watches = Watches::new(targets);
    let waker = thread_waker();
    loop {
        if let Poll::Ready(waited) = watches.poll(&waker) {
            return waited;
        }
        let time_left = deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()));
        match time_left {
            Some(Duration::ZERO) => return Waited::TimedOut,
            Some(left) => thread::park_timeout(left),
            None => thread::park(),
        }
    }
}

/// As [`wait_any`], for a task.
pub async fn any_of<const N: usize>(targets: [(&Watermark, u64); N]) -> Waited {
    let mut watches = Watches::new(targets);
    std::future::poll_fn(|context| watches.poll(context.waker())).await
}

impl Watermark {
    /// Blocks until this watermark reaches `target` or is closed, or until the deadline.
    pub fn wait(&self, target: u64, deadline: Option<Instant>) -> Waited {
        wait_any([(self, target)], deadline)
    }
}
