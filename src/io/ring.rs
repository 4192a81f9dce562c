//! An io_uring that holds its requests while they are in flight.
//!
//! Invariant: a request is not dropped before the kernel has completed it. So the memory and the descriptors that
//! it refers to stay valid, and dropping the ring waits for what is in flight.
#![allow(unsafe_code)]

use std::io;
use std::os::fd::{AsRawFd, OwnedFd};
use std::sync::Arc;
use std::task::{Wake, Waker};

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, Probe, opcode, squeue};
use rustix::event::{EventfdFlags, eventfd};

use super::{Populate, Request};

/// How many requests can be in flight.
pub const DEPTH: usize = 32;
/// The user data of the poll that an [`Interrupt`] ends. That of a request is its slot's number.
const INTERRUPT: u64 = u64::MAX;

/// A request that the kernel has completed, with the number that it was submitted under.
pub type Reaped = (u64, Request, io::Result<()>);

pub struct Ring {
    ring: IoUring,
    /// On the heap, because the kernel may read a write's `parts` after they are submitted.
    slots: Box<[Slot]>,
    in_flight: usize,
    interrupt: Option<Arc<Interrupt>>,
    /// Whether a poll of `interrupt` is in the ring.
    is_listening: bool,
}

struct Slot {
    request: Option<(u64, Request)>,
    parts: [libc::iovec; 2],
}

// SAFETY: the pointers in `parts` lead into memory that the slot's request owns, and a request can be sent.
unsafe impl Send for Slot {}

/// Ends a wait for completions from another thread.
struct Interrupt(OwnedFd);

impl Wake for Interrupt {
    fn wake(self: Arc<Self>) {
        // This fails only if the counter is full, and then the wait has been ended already.
        let _ = rustix::io::write(&self.0, &1_u64.to_ne_bytes());
    }
}

impl Ring {
    /// Sets up a ring, and checks that it runs requests and has the operations that we need.
    pub fn new() -> io::Result<Self> {
        let entries = 2 * DEPTH as u32;
        // The flag, from Linux 5.19, spares an interrupt for each completion.
        let mut ring =
            IoUring::builder().setup_coop_taskrun().build(entries).or_else(|_| IoUring::new(entries))?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        let needed =
            [opcode::Fsync::CODE, opcode::Fallocate::CODE, opcode::Madvise::CODE, opcode::Writev::CODE];
        if !needed.into_iter().all(|code| probe.is_supported(code)) {
            return Err(io::Error::other("the ring lacks fsync, fallocate, madvise or write"));
        }
        // SAFETY: this request refers to nothing.
        unsafe { ring.submission().push(&opcode::Nop::new().build()) }.map_err(io::Error::other)?;
        enter(&ring, 1)?;
        if let Some(error @ ..0) = ring.completion().next().map(|done| done.result()) {
            return Err(io::Error::from_raw_os_error(-error));
        }
        let nothing = libc::iovec { iov_base: std::ptr::null_mut(), iov_len: 0 };
        let slots = (0..DEPTH).map(|_| Slot { request: None, parts: [nothing; 2] }).collect();
        Ok(Self { ring, slots, in_flight: 0, interrupt: None, is_listening: false })
    }

    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// A waker that ends the current or the next call of [`wait`](Self::wait).
    pub fn waker(&mut self) -> io::Result<Waker> {
        let event = eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK)?;
        let interrupt = self.interrupt.get_or_insert_with(|| Arc::new(Interrupt(event)));
        Ok(Arc::clone(interrupt).into())
    }

    /// Queues a request, which the kernel gets with the next `submit` or `wait`. It is given back if the ring is
    /// full, or has no such operation.
    pub fn push(&mut self, number: u64, request: Request) -> Result<(), Request> {
        let Some((at, slot)) = self.slots.iter_mut().enumerate().find(|(_, slot)| slot.request.is_none())
        else {
            return Err(request);
        };
        let Some(entry) = entry(&request, &mut slot.parts) else { return Err(request) };
        // SAFETY: the entry refers only to what the request owns, and to the slot's `parts`. The slot keeps both
        // until the completion is reaped, and moving a request moves none of the memory that it owns.
        if unsafe { self.ring.submission().push(&entry.user_data(at as u64)) }.is_err() {
            return Err(request);
        }
        slot.request = Some((number, request));
        self.in_flight += 1;
        Ok(())
    }

    /// Hands the queued requests to the kernel, without waiting for them.
    pub fn submit(&mut self) -> io::Result<()> {
        enter(&self.ring, 0)
    }

    /// Submits, waits until a request is complete or the waker is called, and reports all that are complete.
    pub fn wait(&mut self, mut report: impl FnMut(Reaped)) -> io::Result<()> {
        if let Some(interrupt) = self.interrupt.as_ref().filter(|_| !self.is_listening) {
            let poll = opcode::PollAdd::new(Fd(interrupt.0.as_raw_fd()), libc::POLLIN as u32).build();
            // SAFETY: a poll refers to no memory, and the ring keeps the descriptor open.
            self.is_listening = unsafe { self.ring.submission().push(&poll.user_data(INTERRUPT)) }.is_ok();
        }
        enter(&self.ring, 1)?;
        for done in self.ring.completion() {
            let slot = self.slots.get_mut(done.user_data() as usize);
            if let Some((number, request)) = slot.and_then(|slot| slot.request.take()) {
                self.in_flight -= 1;
                let result = outcome(&request, done.result());
                report((number, request, result));
            } else if let Some(interrupt) = &self.interrupt {
                self.is_listening = false;
                let _ = rustix::io::read(&interrupt.0, &mut [0; 8]);
            }
        }
        Ok(())
    }
}

impl Drop for Ring {
    fn drop(&mut self) {
        while self.in_flight > 0 {
            if self.wait(drop).is_err() {
                // The kernel may still read what the requests own, so that is never freed.
                std::mem::forget(std::mem::take(&mut self.slots));
                return;
            }
        }
    }
}

fn enter(ring: &IoUring, completions: usize) -> io::Result<()> {
    loop {
        match ring.submit_and_wait(completions) {
            Err(cause) if matches!(cause.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EBUSY)) => {}
            entered => return entered.map(drop),
        }
    }
}

/// The ring's form of a request. That of a write points to `parts`.
fn entry(request: &Request, parts: &mut [libc::iovec; 2]) -> Option<squeue::Entry> {
    let fd = Fd(request.file().raw().as_raw_fd());
    Some(match request {
        Request::Allocate { range, .. } => {
            opcode::Fallocate::new(fd, range.end - range.start).offset(range.start).build()
        }
        Request::Populate { map, range, how, .. } => {
            let advice =
                if *how == Populate::Write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
            let len = range.end.min(map.len()).saturating_sub(range.start);
            opcode::Madvise::new(map.as_ptr().wrapping_add(range.start).cast(), len as i64, advice).build()
        }
        Request::Write { offset, data, .. } => {
            *parts = data.parts();
            let count = if parts[1].iov_len == 0 { 1 } else { 2 };
            opcode::Writev::new(fd, parts.as_ptr(), count).offset(*offset).build()
        }
        Request::SyncData { span, .. } => {
            opcode::Fsync::new(fd).offset(span.offset).len(span.len).flags(FsyncFlags::DATASYNC).build()
        }
        Request::SyncDir { .. } => opcode::Fsync::new(fd).build(),
        Request::SyncMapping { .. } => return None,
    })
}

fn outcome(request: &Request, result: i32) -> io::Result<()> {
    match request {
        // We cancel and link nothing. So the kernel could not start a worker, and never ran the request.
        _ if result == -libc::ECANCELED => request.run_directly(),
        // These say that the request was not carried out, and not that the disk has failed.
        _ if result == -libc::EAGAIN || result == -libc::EINTR => request.run_directly(),
        _ if result < 0 => Err(io::Error::from_raw_os_error(-result)),
        // Writing the same bytes again does no harm, and the syscall goes on until all are written.
        Request::Write { data, .. } if (result as usize) < data.len() => request.run_directly(),
        _ => Ok(()),
    }
}

#[test]
fn a_request_that_the_kernel_did_not_carry_out_is_made_by_a_syscall() {
    let dir = tempfile::tempdir().unwrap();
    let disk = super::Disk::new(dir.path(), None).unwrap();
    let file = disk.open(&disk.path("file"), super::Access::Create).unwrap();
    let sync = Request::SyncData { file: file.clone(), span: super::Span::WHOLE_FILE };
    for (offset, errno) in (0..).zip([libc::EAGAIN, libc::EINTR, libc::ECANCELED]) {
        let write = Request::Write { file: file.clone(), offset, data: super::Data::Zeros(1) };
        outcome(&write, -errno).unwrap();
        assert_eq!(file.len().unwrap(), offset + 1);
        outcome(&sync, -errno).unwrap();
    }
    assert_eq!(outcome(&sync, -libc::EIO).unwrap_err().raw_os_error(), Some(libc::EIO));
}
