//! The staged write path: RocketMQ's transient pool.
//!
//! Records are encoded into a few reusable buffers. Draining writes those to the files, in order, through the
//! page cache. Nothing is stored through a mapping, so a full or failing disk gives an error and not SIGBUS.

use std::collections::VecDeque;
use std::sync::{Mutex, MutexGuard};

use super::SegmentWriter;
use crate::format::record::BLANK_LEN;
use crate::io::Io;
use crate::log::Log;
use crate::mapped::Tail;
use crate::sync::{Stoppable, lock, wait_any};
use crate::{Error, Result};

const BUFFERS: usize = 4;

#[derive(Debug)]
pub struct StagedWriter {
    log: Log,
    buffers: Mutex<Buffers>,
    /// Held while buffers are written to the files, which keeps them in order.
    draining: Mutex<()>,
}

#[derive(Debug)]
struct Buffers {
    free: Vec<Buffer>,
    /// Oldest first. The last is still being filled.
    filled: VecDeque<Buffer>,
}

/// Consecutive bytes of one segment.
#[derive(Debug)]
struct Buffer {
    bytes: Box<[u8]>,
    len: usize,
    /// The log offset of the first byte.
    start: u64,
    closes_segment: bool,
}

impl StagedWriter {
    /// Each buffer holds the largest append. Memory is taken only as far as a buffer gets used.
    pub fn new(log: Log, max_append: usize) -> Self {
        let buffer = |_| Buffer {
            bytes: vec![0; max_append + BLANK_LEN].into(),
            len: 0,
            start: 0,
            closes_segment: false,
        };
        let buffers =
            Buffers { free: (0..BUFFERS).map(buffer).collect(), filled: VecDeque::with_capacity(BUFFERS) };
        Self { log, buffers: Mutex::new(buffers), draining: Mutex::new(()) }
    }

    /// The thread that drains the buffers between syncs, so that readers need not wait for one.
    pub fn run(&self, mut io: Io) -> Result<()> {
        let offsets = &self.log.offsets;
        while !offsets.is_stopped() {
            let next_restart = (offsets.restarts(), offsets.restarts().get() + 1);
            self.drain(&mut io, offsets.written().get())?;
            wait_any([(offsets.written(), offsets.in_file().get() + 1), next_restart], None);
        }
        Ok(())
    }

    /// Whether one more append can be taken now, after a blank record if the log `rolls` to a new segment.
    pub fn has_room(&self, rolls: bool) -> bool {
        // Draining can take the buffer that is being filled at any moment, so only free ones count.
        lock(&self.buffers).free.len() > usize::from(rolls)
    }

    /// Lends the place of the next `len` bytes of a segment. Nothing is drained until that is dropped.
    pub fn lend(&self, tail: &Tail, len: usize, closes_segment: bool) -> Result<Lent<'_>> {
        let mut buffers = lock(&self.buffers);
        let continues = |last: &Buffer| !last.closes_segment && last.len + len <= last.bytes.len();
        if !buffers.filled.back().is_some_and(continues) {
            let Some(buffer) = buffers.free.pop() else {
                return Err(self.log.offsets.fail(Error::invalid("no staging buffer is free")));
            };
            buffers.filled.push_back(Buffer { len: 0, start: tail.offset(), ..buffer });
        }
        if let Some(last) = buffers.filled.back_mut() {
            debug_assert_eq!(last.start + last.len as u64, tail.offset(), "a buffer's bytes are consecutive");
            last.len += len;
            last.closes_segment = closes_segment;
        }
        Ok(Lent { buffers, len })
    }
}

/// The last `len` bytes of the buffer that is being filled.
pub struct Lent<'a> {
    buffers: MutexGuard<'a, Buffers>,
    len: usize,
}

impl Lent<'_> {
    pub fn bytes(&mut self) -> &mut [u8] {
        self.buffers.filled.back_mut().map_or(&mut [], |last| &mut last.bytes[last.len - self.len..last.len])
    }
}

impl SegmentWriter for StagedWriter {
    /// Appends go to the buffers, so a span may end anywhere. No append fills a unit of this size.
    fn overlap_unit(&self) -> u64 {
        1 << 63
    }

    fn drain(&self, io: &mut Io, target: u64) -> Result<()> {
        let Log { segments, offsets, .. } = &self.log;
        let _draining = lock(&self.draining);
        while offsets.in_file().get() < target {
            offsets.check()?;
            let Some(mut buffer) = lock(&self.buffers).filled.pop_front() else { break };
            let file = segments.get(buffer.start).ok_or_else(Error::closed)?;
            // The store must fail before the lock is released, or later buffers would be written after a hole.
            buffer.bytes = file.write(io, buffer.bytes, buffer.len).map_err(|cause| offsets.fail(cause))?;
            let end = if buffer.closes_segment { file.end() } else { buffer.start + buffer.len as u64 };
            lock(&self.buffers).free.push(buffer);
            offsets.in_file().advance(end);
        }
        Ok(())
    }
}
