//! Appending, and rolling to the next segment.
//!
//! Invariant: an append either writes all its records and uses up their offsets, or changes nothing.
//! It never waits, and never creates, unmaps or deletes a file.

use std::net::SocketAddr;
use std::sync::atomic::Ordering;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::format::encode::{self, Placement, RecordEncoder};
use crate::format::record::BLANK_LEN;
use crate::io::Disk;
use crate::log::Offsets;
use crate::log::QueueMap;
use crate::log::{BackPressure, Staging, Stall};
use crate::mapped::{SegmentPool, Tail};
use crate::sync::lock;
use crate::{Error, ErrorKind, LogOffset, Message, MessageId, Options, QueueOffset, Result, WritePath};

/// How much a record or batch may exceed the largest body, as in RocketMQ.
const RECORD_ALLOWANCE: u64 = 64 << 10;

/// Where an append went. For a batch, the offsets are those of its first message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Receipt {
    /// Where the record starts in the log.
    pub offset: LogOffset,
    /// Where the last record ends.
    pub end: LogOffset,
    /// The position in the queue. A batch's messages take consecutive ones.
    pub queue_offset: QueueOffset,
    /// RocketMQ's offset message id.
    pub id: MessageId,
    /// The store time, in Unix milliseconds.
    pub store_ms: i64,
}

/// The outcome of one attempt to append.
#[derive(Clone, Copy, Debug)]
pub enum Attempt {
    Appended(Receipt),
    Stalled(Stall),
}

#[derive(Debug)]
pub struct Sequencer {
    state: Mutex<State>,
    offsets: Arc<Offsets>,
    pub pool: Arc<SegmentPool>,
    pub staging: Option<Arc<Staging>>,
    disk: Disk,
    store_host: SocketAddr,
    max_body: u64,
    max_append: usize,
    max_unsynced: u64,
    durable_reads: bool,
    pub back_pressure: BackPressure,
}

#[derive(Debug)]
struct State {
    tail: Option<Tail>,
    /// The segment after `tail`, once it has been collected.
    next: Option<Tail>,
    end: u64,
    next_offsets: QueueMap<u64>,
    last_store_ms: i64,
    appended: u64,
    closed: bool,
}

impl Sequencer {
    pub fn new(
        offsets: Arc<Offsets>,
        options: &Options,
        next_offsets: QueueMap<u64>,
        last_store_ms: i64,
    ) -> Self {
        let max_append = (options.max_message_size + RECORD_ALLOWANCE)
            .min(options.segment_size - BLANK_LEN as u64) as usize;
        let end = offsets.written.get();
        let pool = Arc::new(SegmentPool::new());
        Self {
            state: Mutex::new(State {
                tail: None,
                next: None,
                end,
                next_offsets,
                last_store_ms,
                appended: 0,
                closed: false,
            }),
            back_pressure: BackPressure::new(
                Arc::clone(&offsets),
                Arc::clone(&pool),
                options.segment_timeout,
            ),
            offsets,
            pool,
            staging: (options.write_path == WritePath::Staged).then(|| Arc::new(Staging::new(max_append))),
            disk: Disk::new(options.faults.clone()),
            store_host: options.store_host,
            max_body: options.max_message_size,
            max_append,
            max_unsynced: options.unsynced_limit(),
            durable_reads: options.flush.is_durable(),
        }
    }

    /// Appends messages of one queue as adjacent records, unless that would have to wait.
    pub fn try_append(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        let Some(first) = messages.first() else { return Err(Error::invalid("a batch must hold a message")) };
        let encoder = |at: usize| RecordEncoder::new(&messages[at], self.store_host, at + 1 < messages.len());
        let checked = |at: usize| {
            encode::validate(&messages[at], self.max_body)?;
            let encoder = encoder(at);
            encoder.check_properties_len().map(|()| encoder)
        };
        let head = checked(0)?;
        let mut size = head.size;
        for (at, message) in messages.iter().enumerate().skip(1) {
            size += checked(at)?.size;
            if (message.topic, message.queue) != (first.topic, first.queue) {
                return Err(Error::invalid("all messages of a batch must have the same topic and queue"));
            }
        }
        if size > self.max_append {
            let (what, limit) = (if messages.len() > 1 { "batch" } else { "record" }, self.max_append);
            return Err(Error::invalid(format!(
                "the {what} takes {size} bytes; the segment size and the maximum message size allow {limit}"
            )));
        }
        let head_crc = head.body_crc();

        let mut guard = self.lock()?;
        let state = &mut *guard;
        if let Some(stall) = self.find_stall(state, size)? {
            drop(guard);
            if let Stall::Unsynced(target) = stall {
                self.offsets.requested.advance(target);
            }
            return Ok(Attempt::Stalled(stall));
        }
        let store_ms = self.disk.now_ms().max(state.last_store_ms);
        let next_offset =
            state.next_offsets.get_mut(first.topic, first.queue).filter(|_| first.transaction.is_queued());
        let queue_offset = next_offset.as_deref().copied().unwrap_or(0);
        let offset = self.write(&mut state.tail, &mut state.next, size, |mut out, offset| {
            let mut place = Placement { offset, queue_offset, store_ms };
            head.write(out, place, head_crc);
            let mut last_size = head.size;
            for encoder in (1..messages.len()).map(encoder) {
                out = &mut out[last_size..];
                (place.offset, place.queue_offset) =
                    (place.offset + last_size as u64, place.queue_offset + 1);
                encoder.write(out, place, encoder.body_crc());
                last_size = encoder.size;
            }
        })?;
        let count = messages.len() as u64;
        match next_offset {
            Some(next_offset) => *next_offset += count,
            // The one allocation: the first append to a queue enters it in the table.
            None if first.transaction.is_queued() => {
                state.next_offsets.insert(first.topic, first.queue, count)
            }
            None => {}
        }
        let end = offset + size as u64;
        (state.end, state.last_store_ms, state.appended) = (end, store_ms, state.appended + count);
        self.offsets.appends.store(self.offsets.appends() + 1, Ordering::Relaxed);
        drop(guard);

        self.offsets.written.advance(end);
        Ok(Attempt::Appended(Receipt {
            offset: LogOffset(offset),
            end: LogOffset(end),
            queue_offset: QueueOffset(queue_offset),
            id: MessageId::new(self.store_host, offset),
            store_ms,
        }))
    }

    fn find_stall(&self, state: &mut State, size: usize) -> Result<Option<Stall>> {
        self.offsets.check()?;
        if state.closed {
            return Err(Error::closed());
        }
        self.back_pressure.check_refusal()?;
        let durable = self.offsets.durable.get().min(state.end);
        if state.end - durable >= self.max_unsynced {
            return Ok(Some(Stall::Unsynced(state.end - self.max_unsynced + 1)));
        }
        // Dispatch can follow only what readers may see, so unsynced bytes do not count as its lag.
        let dispatchable = if self.durable_reads { durable } else { state.end };
        if dispatchable >= self.offsets.lag_limit.get() {
            return Ok(Some(Stall::Lagging(dispatchable + 1)));
        }
        // Read before looking, so that news which comes meanwhile is not missed.
        let notifications = self.pool.notifications.get() + 1;
        if state.tail.is_none() {
            state.tail = self.pool.take()?;
        }
        let Some(tail) = &mut state.tail else { return Ok(Some(Stall::Segment(notifications))) };
        let rolls = size + BLANK_LEN > tail.room();
        if rolls && state.next.is_none() {
            state.next = self.pool.take()?;
        }
        let claimed = match &mut state.next {
            _ if !rolls => tail.claim(size),
            Some(next) => tail.claim(BLANK_LEN) && next.claim(size),
            None => return Ok(Some(Stall::Segment(notifications))),
        };
        if !claimed {
            return Ok(Some(Stall::Warming(notifications)));
        }
        Ok(self.staging.as_ref().and_then(|staging| {
            let in_file = self.offsets.in_file().get();
            (!staging.has_room(rolls)).then_some(Stall::Staging(in_file + 1))
        }))
    }

    /// Rolls if need be, and has `encode` fill `size` bytes at the offset that it is given and that is returned.
    fn write(
        &self,
        tail: &mut Option<Tail>,
        next: &mut Option<Tail>,
        size: usize,
        encode: impl FnOnce(&mut [u8], u64),
    ) -> Result<u64> {
        if let Some(mut full) = tail.take_if(|tail| size + BLANK_LEN > tail.room()) {
            let blank = encode::blank(full.room());
            self.put(&mut full, BLANK_LEN, true, |out| out.copy_from_slice(&blank))?;
            *tail = next.take();
        }
        let tail = tail.as_mut().ok_or_else(Error::closed)?;
        let offset = tail.offset();
        self.put(tail, size, false, |out| encode(out, offset))?;
        Ok(offset)
    }

    fn put(
        &self,
        tail: &mut Tail,
        len: usize,
        closes_segment: bool,
        write: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        match &self.staging {
            None => tail.append(len, write),
            Some(staging) => {
                staging
                    .stage(tail.offset(), len, closes_segment, write)
                    .map_err(|cause| self.offsets.fail(cause))?;
                tail.skip(len);
            }
        }
        Ok(())
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.state.lock().map_err(|_| self.offsets.fail(Error::new(ErrorKind::Io, "an append panicked")))
    }

    /// Refuses all further appends, and returns the log's end.
    pub fn close(&self) -> Result<u64> {
        let mut state = self.lock()?;
        state.closed = true;
        let end = state.end;
        drop(state);
        self.offsets.written.advance(end);
        Ok(end)
    }

    /// Lets go of the segments held for writing. The allocator must have ended.
    pub fn release(&self) {
        let held = {
            let mut state = lock(&self.state);
            (state.tail.take(), state.next.take())
        };
        drop(held);
        while let Ok(Some(_)) = self.pool.take() {}
    }

    pub fn last_store_ms(&self) -> i64 {
        lock(&self.state).last_store_ms
    }

    /// Messages appended, and appends that had to wait, since the store was opened.
    pub fn counts(&self) -> (u64, u64) {
        (lock(&self.state).appended, self.back_pressure.stalls())
    }
}
