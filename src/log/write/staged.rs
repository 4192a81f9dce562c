//! The staged write path: RocketMQ's transient pool.
//!
//! Appends are encoded into a few reusable buffers. Committing writes those to the files, in order.

use std::collections::VecDeque;
use std::sync::Mutex;

use crate::format::record::BLANK_LEN;
use crate::io::Io;
use crate::log::Offsets;
use crate::mapped::Segments;
use crate::sync::lock;
use crate::{Error, Result};

const BUFFERS: usize = 4;

#[derive(Debug)]
pub struct Staging {
    pool: Mutex<Pool>,
    /// Held while buffers are written, which keeps them in order.
    committing: Mutex<()>,
}

#[derive(Debug)]
struct Pool {
    free: Vec<Buffer>,
    /// Oldest first. The last is still being filled.
    filled: VecDeque<Buffer>,
}

/// Consecutive bytes of one segment.
#[derive(Debug)]
struct Buffer {
    bytes: Box<[u8]>,
    len: usize,
    start: u64,
    closes_segment: bool,
}

impl Staging {
    /// Each buffer holds the largest append. Memory is taken only as far as a buffer gets used.
    pub fn new(max_append: usize) -> Self {
        let buffer = |_| Buffer {
            bytes: vec![0; max_append + BLANK_LEN].into(),
            len: 0,
            start: 0,
            closes_segment: false,
        };
        let pool =
            Pool { free: (0..BUFFERS).map(buffer).collect(), filled: VecDeque::with_capacity(BUFFERS) };
        Self { pool: Mutex::new(pool), committing: Mutex::new(()) }
    }

    /// Whether one more append can be staged, after a blank record if the log `rolls`.
    pub fn has_room(&self, rolls: bool) -> bool {
        // Committing can take the last buffer away at any moment, so only free ones count.
        lock(&self.pool).free.len() > usize::from(rolls)
    }

    /// Has `write` fill `len` bytes that belong at the log offset `start`.
    pub fn stage(
        &self,
        start: u64,
        len: usize,
        closes_segment: bool,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        let mut pool = lock(&self.pool);
        let continues = |last: &Buffer| !last.closes_segment && last.len + len <= last.bytes.len();
        if !pool.filled.back().is_some_and(continues) {
            let buffer =
                pool.free.pop().ok_or_else(|| Error::invalid("no staging buffer is free").fatal())?;
            pool.filled.push_back(Buffer { len: 0, start, ..buffer });
        }
        if let Some(last) = pool.filled.back_mut() {
            write(&mut last.bytes[last.len..last.len + len]);
            (last.len, last.closes_segment) = (last.len + len, closes_segment);
        }
        Ok(())
    }

    /// Writes staged bytes to the files, until the log is committed up to `target`.
    pub fn commit(&self, io: &mut Io, segments: &Segments, offsets: &Offsets, target: u64) -> Result<()> {
        let _turn = lock(&self.committing);
        while offsets.in_file().get() < target {
            offsets.check()?;
            let Some(buffer) = lock(&self.pool).filled.pop_front() else { break };
            let file = segments.get(buffer.start).ok_or_else(Error::closed)?;
            // The store must have failed before the turn passes on, or later buffers would land on a hole.
            file.commit(io, &buffer.bytes[..buffer.len]).map_err(|cause| offsets.fail(cause))?;
            let end = if buffer.closes_segment { file.end() } else { buffer.start + buffer.len as u64 };
            lock(&self.pool).free.push(buffer);
            offsets.in_file().advance(end);
        }
        Ok(())
    }
}
