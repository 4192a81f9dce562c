//! An io_uring, driven one batch at a time.
//!
//! Invariant: no call returns while a request of its own is in flight. So what a request borrows stays
//! alive for it, and no thread can exit with requests queued, which would cancel them.
#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::FileExt;
use std::thread;
use std::time::{Duration, Instant};

use io_uring::types::{Fd, FsyncFlags};
use io_uring::{IoUring, Probe, opcode, squeue};
use memmap2::{Advice, MmapRaw};
use smallvec::SmallVec;

use super::sys;

pub const DEPTH: usize = 32;
const MAX_SPIN: Duration = Duration::from_millis(1);

pub enum Request<'a> {
    Nop,
    Allocate(&'a File, Range<u64>),
    /// Faults pages in, for writing if the flag is set.
    Populate(&'a MmapRaw, Range<usize>, bool),
    Write(&'a File, u64, &'a [u8]),
    /// `fdatasync` of a range that is not empty and is under 4 GiB, or of the whole file.
    SyncData(&'a File, Option<Range<u64>>),
    SyncAll(&'a File),
}

impl Request<'_> {
    /// Does the same work by a plain syscall.
    fn run_directly(&self) -> io::Result<usize> {
        match self {
            Self::Nop => {}
            Self::Allocate(file, range) => sys::fallocate(file, range.clone())?,
            Self::Populate(map, range, write) => {
                let advice = if *write { Advice::PopulateWrite } else { Advice::PopulateRead };
                map.advise_range(advice, range.start, range.len())?;
            }
            Self::Write(file, offset, bytes) => return file.write_at(bytes, *offset),
            Self::SyncData(file, _) => file.sync_data()?,
            Self::SyncAll(file) => file.sync_all()?,
        }
        Ok(0)
    }

    fn entry(&self) -> squeue::Entry {
        let fd = |file: &File| Fd(file.as_raw_fd());
        match self {
            Self::Nop => opcode::Nop::new().build(),
            Self::Allocate(file, range) => {
                opcode::Fallocate::new(fd(file), range.end - range.start).offset(range.start).build()
            }
            Self::Populate(map, range, write) => {
                let advice = if *write { libc::MADV_POPULATE_WRITE } else { libc::MADV_POPULATE_READ };
                let len = range.end.min(map.len()).saturating_sub(range.start);
                opcode::Madvise::new(map.as_ptr().wrapping_add(range.start).cast(), len as i64, advice)
                    .build()
            }
            Self::Write(file, offset, bytes) => {
                opcode::Write::new(fd(file), bytes.as_ptr(), bytes.len().min(1 << 30) as u32)
                    .offset(*offset)
                    .build()
            }
            Self::SyncData(file, range) => {
                // With an offset and a length of 0 the kernel syncs one page. Only 0 and 0 means the whole file.
                let exact =
                    |range: &Range<u64>| Some((range.start, u32::try_from(range.end - range.start).ok()?));
                let (offset, len) =
                    range.as_ref().and_then(exact).filter(|&(_, len)| len > 0).unwrap_or((0, 0));
                opcode::Fsync::new(fd(file)).offset(offset).len(len).flags(FsyncFlags::DATASYNC).build()
            }
            Self::SyncAll(file) => opcode::Fsync::new(fd(file)).build(),
        }
    }
}

pub struct Ring {
    /// `None` once the ring has failed in a way that leaves requests queued.
    ring: Option<IoUring>,
    /// Whether to look for completions for a while before sleeping. Waking an idle core is slow.
    pub spinning: bool,
}

impl Ring {
    /// Sets up a ring, and proves that it runs requests and has the operations that we need.
    pub fn new() -> io::Result<Self> {
        // The flag, from Linux 5.19, spares an interrupt for each completion.
        let ring = IoUring::builder()
            .setup_coop_taskrun()
            .build(DEPTH as u32)
            .or_else(|_| IoUring::new(DEPTH as u32))?;
        let mut probe = Probe::new();
        ring.submitter().register_probe(&mut probe)?;
        let needed =
            [opcode::Fsync::CODE, opcode::Fallocate::CODE, opcode::Madvise::CODE, opcode::Write::CODE];
        if !needed.into_iter().all(|code| probe.is_supported(code)) {
            return Err(io::Error::other("the ring lacks fsync, fallocate, madvise or write"));
        }
        let mut ring = Self { ring: Some(ring), spinning: false };
        ring.run(Request::Nop)?;
        Ok(ring)
    }

    pub fn run(&mut self, request: Request<'_>) -> io::Result<usize> {
        let mut result = Ok(0);
        self.run_all([request].into_iter(), |_, done| result = done)?;
        result
    }

    /// Runs up to [`DEPTH`] requests side by side, and reports each one's result with its position.
    pub fn run_all<'a>(
        &mut self,
        requests: impl Iterator<Item = Request<'a>>,
        mut report: impl FnMut(usize, io::Result<usize>),
    ) -> io::Result<()> {
        let ring = self.ring.as_mut().ok_or_else(|| io::Error::other("the ring failed earlier"))?;
        let (mut pending, mut overflowed) = (0, false);
        let requests: SmallVec<[Request<'a>; DEPTH]> = requests.collect();
        for (position, request) in requests.iter().enumerate() {
            let entry = request.entry().user_data(position as u64);
            // SAFETY: what the request borrows lives for 'a, and the loop below waits for its completion.
            // If the ring itself fails first, it is closed; no request writes to our memory in any case.
            match unsafe { ring.submission().push(&entry) } {
                Ok(()) => pending += 1,
                Err(_) => overflowed = true,
            }
        }
        if self.spinning && ring.submit().is_ok() {
            let began = Instant::now();
            while ring.completion().len() < pending && began.elapsed() < MAX_SPIN {
                thread::yield_now();
            }
        }
        while pending > 0 {
            if let Err(cause) = ring.submit_and_wait(pending)
                && !matches!(cause.raw_os_error(), Some(libc::EINTR | libc::EAGAIN | libc::EBUSY))
            {
                self.ring = None;
                return Err(cause);
            }
            for done in ring.completion() {
                pending -= 1;
                let position = done.user_data() as usize;
                let result = match done.result() {
                    // We cancel and link nothing. So the kernel could not start a worker, and never ran this.
                    error if error == -libc::ECANCELED => requests[position].run_directly(),
                    error @ ..0 => Err(io::Error::from_raw_os_error(-error)),
                    count => Ok(count as usize),
                };
                report(position, result);
            }
        }
        if overflowed { Err(io::Error::other("more requests than the ring holds")) } else { Ok(()) }
    }
}
