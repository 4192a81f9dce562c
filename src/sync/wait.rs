//! Waiting for watermarks, as a thread or as a task.

use std::sync::Arc;
use std::task::{Poll, Wake, Waker};
use std::thread::{self, Thread};
use std::time::{Duration, Instant};

use super::{Watch, Watermark};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Waited {
    Reached,
    Closed,
    TimedOut,
}

struct Unpark(Thread);

impl Wake for Unpark {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

fn thread_waker() -> Waker {
    fn make() -> Waker {
        Arc::new(Unpark(thread::current())).into()
    }
    thread_local!(static WAKER: Waker = make());
    WAKER.try_with(Waker::clone).unwrap_or_else(|_| make())
}

/// A timeout too long for the clock is no deadline.
pub fn deadline_after(timeout: Duration) -> Option<Instant> {
    Instant::now().checked_add(timeout)
}

/// Places in line at several watermarks, which are given up when it is dropped.
struct Watches<'a, const N: usize>([(&'a Watermark, Watch); N]);

impl<'a, const N: usize> Watches<'a, N> {
    fn new(targets: [(&'a Watermark, u64); N]) -> Self {
        Self(targets.map(|(mark, target)| (mark, Watch::new(target))))
    }

    fn poll(&mut self, waker: &Waker) -> Poll<Waited> {
        let ready = self.0.iter_mut().map(|(mark, watch)| mark.poll(watch, waker)).find(Poll::is_ready);
        ready.unwrap_or(Poll::Pending).map(|reached| if reached { Waited::Reached } else { Waited::Closed })
    }
}

impl<const N: usize> Drop for Watches<'_, N> {
    fn drop(&mut self) {
        self.0.iter_mut().for_each(|(mark, watch)| mark.cancel(watch));
    }
}

/// Blocks until one of the watermarks reaches its target or is closed, or until the deadline.
pub fn wait_any<const N: usize>(targets: [(&Watermark, u64); N], deadline: Option<Instant>) -> Waited {
    if targets.iter().any(|(mark, target)| mark.get() >= *target) {
        return Waited::Reached;
    }
    let (mut watches, waker) = (Watches::new(targets), thread_waker());
    loop {
        match (
            watches.poll(&waker),
            deadline.map(|deadline| deadline.saturating_duration_since(Instant::now())),
        ) {
            (Poll::Ready(waited), _) => return waited,
            (Poll::Pending, Some(Duration::ZERO)) => return Waited::TimedOut,
            (Poll::Pending, Some(left)) => thread::park_timeout(left),
            (Poll::Pending, None) => thread::park(),
        }
    }
}

/// As [`wait_any`], for a task.
pub async fn any_of<const N: usize>(targets: [(&Watermark, u64); N]) -> Waited {
    let mut watches = Watches::new(targets);
    std::future::poll_fn(|context| watches.poll(context.waker())).await
}

impl Watermark {
    pub fn wait(&self, target: u64, deadline: Option<Instant>) -> Waited {
        wait_any([(self, target)], deadline)
    }
}
