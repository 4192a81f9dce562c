//! Submitting requests and collecting their completions, on the ring or by syscall.
//!
//! Each thread has an [`Io`] of its own. The kernel gives each submitting thread its own pool of workers, so one
//! thread's allocation never queues ahead of another's sync. A thread must collect its completions before it ends.

use std::collections::VecDeque;
use std::sync::Once;
use std::task::Waker;
use std::{fmt, io};

use super::ring::{Reaped, Ring};
use super::{Disk, Request};
use crate::{Error, ErrorKind, IoBackend, Result};

/// A request that is over, with the tag that it was submitted under.
#[derive(Debug)]
pub struct Completion {
    pub tag: u64,
    pub request: Request,
    pub result: Result<()>,
}

pub struct Io {
    disk: Disk,
    /// Never `Auto`.
    backend: IoBackend,
    ring: Option<Ring>,
    /// The requests that have been submitted and not collected: each one's number at the seam, and its tag.
    open: Vec<(u64, u64)>,
    /// Those of them that the kernel has completed.
    reaped: VecDeque<Reaped>,
}

impl fmt::Debug for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Io({})", self.backend)
    }
}

impl Io {
    pub fn new(disk: Disk, wanted: IoBackend) -> Result<Self> {
        let ring = match wanted {
            IoBackend::Syscall | IoBackend::Msync => None,
            IoBackend::Auto => Ring::new().inspect_err(warn_of_fallback).ok(),
            IoBackend::Uring => Some(Ring::new().map_err(|cause| {
                let text = format!(
                    "io_uring is unavailable ({cause}); the auto and syscall backends work without it"
                );
                Error::new(ErrorKind::Unsupported, text)
            })?),
        };
        let backend = match wanted {
            _ if ring.is_some() => IoBackend::Uring,
            IoBackend::Auto => IoBackend::Syscall,
            plain => plain,
        };
        Ok(Self { disk, backend, ring, open: Vec::new(), reaped: VecDeque::new() })
    }

    /// One more for another thread. `wanted` is what this one was made with.
    pub fn another(&self, wanted: IoBackend) -> Result<Self> {
        Self::new(self.disk.clone(), if self.ring.is_some() { wanted } else { self.backend })
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    pub fn backend(&self) -> IoBackend {
        self.backend
    }

    /// A waker that makes [`complete`](Self::complete) return early. Without a ring, that never waits.
    pub fn waker(&mut self) -> Result<Waker> {
        let waker = self.ring.as_mut().map_or(Ok(Waker::noop().clone()), Ring::waker);
        waker.map_err(|cause| Error::io("watch", self.disk.root(), &cause))
    }

    /// Submits a request. The kernel gets it with the next `complete`; without a ring, it is run here.
    pub fn submit(&mut self, tag: u64, request: Request) {
        // Where no test numbers the requests, any number that is not in use will do.
        let unused = self.open.iter().map(|(number, _)| number + 1).max().unwrap_or(0);
        let (number, allowed) = self.disk.seam().submit(request.op(), unused);
        self.open.push((number, tag));
        if allowed.is_err() || (self.disk.skips_syncs() && request.is_sync()) {
            return self.reaped.push_back((number, request, allowed));
        }
        let queued = match &mut self.ring {
            Some(ring) => ring.push(number, request),
            None => Err(request),
        };
        if let Err(request) = queued {
            let result = request.run_directly();
            self.reaped.push_back((number, request, result));
        }
    }

    /// Waits for any request to complete. `None` if none is under way, or if the waker was called first.
    /// An error means that the ring itself has failed.
    pub fn complete(&mut self) -> Result<Option<Completion>> {
        self.complete_where(|_| true)
    }

    /// Waits for all requests, and ignores their results.
    pub fn complete_all(&mut self) {
        while !self.open.is_empty() && self.complete().is_ok() {}
    }

    /// As [`complete`](Self::complete), for the requests with this tag. Others are kept for later.
    pub(super) fn complete_tagged(&mut self, tag: u64) -> Result<Completion> {
        debug_assert!(self.open.iter().any(|open| open.1 == tag), "there is something to wait for");
        loop {
            if let Some(completion) = self.complete_where(|found| found == tag)? {
                return Ok(completion);
            }
        }
    }

    fn complete_where(&mut self, is_wanted: impl Fn(u64) -> bool) -> Result<Option<Completion>> {
        let Self { disk, ring, open, reaped, .. } = self;
        let place_of = |open: &[(u64, u64)], number: u64| open.iter().position(|open| open.0 == number);
        let is_wanted = |done: &Reaped| place_of(open, done.0).is_some_and(|at| is_wanted(open[at].1));
        if let Some(ring) = ring.as_mut().filter(|ring| ring.in_flight() > 0) {
            let entered = match reaped.iter().any(is_wanted) {
                true => ring.submit(),
                false => ring.wait(|done| reaped.push_back(done)),
            };
            entered.map_err(ring_failed)?;
        }
        let ready = reaped.iter().filter(|done| is_wanted(done)).count();
        let Some(choice) = disk.seam().choose(ready) else { return Ok(None) };
        let at = reaped.iter().enumerate().filter(|(_, done)| is_wanted(done)).nth(choice).map(|(at, _)| at);
        let Some((number, request, result)) = at.and_then(|at| reaped.remove(at)) else { return Ok(None) };
        let tag = place_of(open, number).map_or(0, |at| open.swap_remove(at).1);
        let result = disk.seam().complete(request.op(), number, result);
        Ok(Some(Completion { tag, request, result }))
    }
}

fn warn_of_fallback(cause: &io::Error) {
    static WARNING: Once = Once::new();
    WARNING.call_once(|| tracing::warn!("io_uring is unavailable ({cause}); falling back to syscalls"));
}

/// Nothing can be known of the requests that were in flight, so the store must stop.
fn ring_failed(cause: io::Error) -> Error {
    Error::new(ErrorKind::Io, format!("io_uring has failed: {cause}")).fatal()
}
