//! Blocking a thread on watermarks.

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

/// Blocks until one of the watermarks reaches its target or is closed, or until the deadline.
pub fn wait_any<const N: usize>(targets: [(&Watermark, u64); N], deadline: Option<Instant>) -> Waited {
    if targets.iter().any(|(mark, target)| mark.get() >= *target) {
        return Waited::Reached;
    }
    let waker = thread_waker();
    let mut watches = targets.map(|(mark, target)| (mark, Watch::new(target)));
    let waited = loop {
        let ready = watches.iter_mut().find_map(|(mark, watch)| match mark.poll(watch, &waker) {
            Poll::Ready(reached) => Some(if reached { Waited::Reached } else { Waited::Closed }),
            Poll::Pending => None,
        });
        match (ready, deadline.map(|deadline| deadline.saturating_duration_since(Instant::now()))) {
            (Some(waited), _) => break waited,
            (None, Some(Duration::ZERO)) => break Waited::TimedOut,
            (None, Some(left)) => thread::park_timeout(left),
            (None, None) => thread::park(),
        }
    };
    for (mark, watch) in &mut watches {
        mark.cancel(watch);
    }
    waited
}

impl Watermark {
    pub fn wait(&self, target: u64, deadline: Option<Instant>) -> Waited {
        wait_any([(self, target)], deadline)
    }
}
