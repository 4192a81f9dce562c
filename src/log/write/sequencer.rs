//! The sequencer: it gives each append its place in the log and in its queue, and rolls to the next segment.
//!
//! Invariant: an append either writes all its records and uses up their offsets, or changes nothing.
//! It never waits, and never creates, unmaps or deletes a file.

use std::net::SocketAddr;
use std::sync::{Arc, Mutex, MutexGuard};

use super::back_pressure::{BackPressure, Stall};
use super::{SegmentWriter, writer_for};
use crate::clock::Clock;
use crate::format::encode::{self, Placement, RecordEncoder};
use crate::format::record::BLANK_LEN;
use crate::log::{Log, QueueMap};
use crate::mapped::{Layout, SegmentPool, Tail};
use crate::sync::{Stoppable, lock};
use crate::{Error, ErrorKind, LogOffset, Message, MessageId, Options, QueueOffset, Result};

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

/// Puts all appends in one order.
#[derive(Debug)]
pub struct Sequencer {
    /// Its mutex is the append lock.
    state: Mutex<State>,
    log: Log,
    pool: Arc<SegmentPool>,
    writer: Arc<dyn SegmentWriter>,
    back_pressure: BackPressure,
    clock: Clock,
    store_host: SocketAddr,
    max_body: u64,
    max_append: usize,
    max_unsynced: u64,
}

#[derive(Debug)]
struct State {
    /// The segment that appends go to. `None` until the first has been taken from the pool.
    tail: Option<Tail>,
    /// The segment after `tail`, once it has been taken from the pool.
    next: Option<Tail>,
    /// The written offset. The watermark follows it as soon as the lock is released.
    end: u64,
    /// The offset that each queue's next message gets.
    next_offsets: QueueMap<u64>,
    last_store_ms: i64,
    appended: u64,
    closed: bool,
}

impl Sequencer {
    pub fn new(
        log: Log,
        pool: Arc<SegmentPool>,
        layout: Layout,
        options: &Options,
        next_offsets: QueueMap<u64>,
        last_store_ms: i64,
    ) -> Self {
        let fits_segment = options.segment_size - BLANK_LEN as u64;
        let max_append = (options.max_message_size + RECORD_ALLOWANCE).min(fits_segment) as usize;
        let end = log.offsets.written().get();
        let state =
            State { tail: None, next: None, end, next_offsets, last_store_ms, appended: 0, closed: false };
        Self {
            state: Mutex::new(state),
            writer: writer_for(options.write_path, &log, layout, max_append),
            back_pressure: BackPressure::new(
                Arc::clone(&log.offsets),
                Arc::clone(&pool),
                options.segment_timeout,
            ),
            log,
            pool,
            clock: options.clock.clone(),
            store_host: options.store_host,
            max_body: options.max_message_size,
            max_append,
            max_unsynced: options.unsynced_limit(),
        }
    }

    pub fn writer(&self) -> &Arc<dyn SegmentWriter> {
        &self.writer
    }

    pub fn back_pressure(&self) -> &BackPressure {
        &self.back_pressure
    }

    /// Appends messages of one queue as adjacent records, unless that would have to wait.
    pub fn try_append(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        // Checking, measuring and the first body's checksum need no lock.
        let (first_encoder, size) = self.measure(messages)?;
        let first_body_crc = first_encoder.body_crc();
        let first = &messages[0];
        let count = messages.len() as u64;

        let mut guard = self.lock()?;
        let state = &mut *guard;
        if let Some(stall) = self.find_stall(state, size)? {
            drop(guard);
            if let Stall::Unsynced(target) = stall {
                self.log.offsets.requested().advance(target);
            }
            return Ok(Attempt::Stalled(stall));
        }
        let store_ms = self.clock.now_ms().max(state.last_store_ms);
        if let Some(mut full) = state.tail.take_if(|tail| !fits(tail, size)) {
            let blank = encode::blank(full.room());
            let len = blank_len(&full);
            self.writer.close_segment(&mut full, len, &mut |out| {
                let (record, rest) = out.split_at_mut(BLANK_LEN);
                record.copy_from_slice(&blank);
                rest.fill(0);
            })?;
            state.tail = state.next.take();
        }
        let tail = state.tail.as_mut().ok_or_else(Error::closed)?;
        let offset = tail.offset();
        debug_assert!(offset == state.end || offset == tail.file().start(), "appends are adjacent");

        // Prepared and rolled-back records take no place in their queue.
        let is_queued = first.transaction.is_queued();
        let next_offset = state.next_offsets.get_mut(first.topic, first.queue).filter(|_| is_queued);
        let queue_offset = next_offset.as_deref().copied().unwrap_or(0);
        self.writer.append(tail, size, &mut |out| {
            let mut place = Placement { offset, queue_offset, store_ms };
            first_encoder.write(out, place, first_body_crc);
            let mut done = first_encoder.size;
            for at in 1..messages.len() {
                let encoder = self.encoder(messages, at);
                place.offset = offset + done as u64;
                place.queue_offset += 1;
                encoder.write(&mut out[done..], place, encoder.body_crc());
                done += encoder.size;
            }
        })?;
        match next_offset {
            Some(next_offset) => *next_offset += count,
            // This is the only allocation: the first append to a queue enters it in the table.
            None if is_queued => state.next_offsets.insert(first.topic, first.queue, count),
            None => {}
        }
        let end = offset + size as u64;
        state.end = end;
        state.last_store_ms = store_ms;
        state.appended += count;
        self.log.offsets.count_append();
        drop(guard);

        self.log.offsets.written().advance(end);
        Ok(Attempt::Appended(Receipt {
            offset: LogOffset(offset),
            end: LogOffset(end),
            queue_offset: QueueOffset(queue_offset),
            id: MessageId::new(self.store_host, offset),
            store_ms,
        }))
    }

    /// Checks the messages. Returns the first one's encoder, and the size of all their records.
    #[inline]
    fn measure<'a>(&self, messages: &'a [Message<'a>]) -> Result<(RecordEncoder<'a>, usize)> {
        let Some(first) = messages.first() else { return Err(Error::invalid("a batch must hold a message")) };
        let checked = |at: usize| {
            encode::validate(&messages[at], self.max_body)?;
            let encoder = self.encoder(messages, at);
            encoder.check_properties_len().map(|()| encoder)
        };
        let first_encoder = checked(0)?;
        let mut size = first_encoder.size;
        for (at, message) in messages.iter().enumerate().skip(1) {
            size += checked(at)?.size;
            if message.topic != first.topic || message.queue != first.queue {
                return Err(Error::invalid("all messages of a batch must have the same topic and queue"));
            }
        }
        let limit = self.max_append;
        if size > limit {
            let what = if messages.len() > 1 { "batch" } else { "record" };
            return Err(Error::invalid(format!(
                "the {what} takes {size} bytes; the segment size and the maximum message size allow {limit}"
            )));
        }
        Ok((first_encoder, size))
    }

    fn encoder<'a>(&self, messages: &'a [Message<'a>], at: usize) -> RecordEncoder<'a> {
        let continues_batch = at + 1 < messages.len();
        RecordEncoder::new(&messages[at], self.store_host, continues_batch)
    }

    /// Says what an append of `size` bytes has to wait for. If that is nothing, the bytes are claimed for it.
    fn find_stall(&self, state: &mut State, size: usize) -> Result<Option<Stall>> {
        let offsets = &self.log.offsets;
        offsets.check()?;
        if state.closed {
            return Err(Error::closed());
        }
        self.back_pressure.check_refusal()?;
        if state.end.saturating_sub(offsets.durable().get()) >= self.max_unsynced {
            return Ok(Some(Stall::Unsynced(state.end - self.max_unsynced + 1)));
        }
        // Dispatch can follow only what readers may see, so unsynced bytes do not count as its lag.
        let dispatchable = if self.log.waits_for_sync { offsets.acknowledged().get() } else { state.end };
        if dispatchable >= offsets.lag_limit().get() {
            return Ok(Some(Stall::Lagging(dispatchable + 1)));
        }

        // The count is read before the pool is, so that a notification which comes in between is not missed.
        let next_notification = self.pool.notifications().get() + 1;
        if state.tail.is_none() {
            state.tail = self.pool.take()?;
        }
        let Some(tail) = &mut state.tail else { return Ok(Some(Stall::Segment(next_notification))) };
        let rolls = !fits(tail, size);
        if rolls && state.next.is_none() {
            state.next = self.pool.take()?;
        }
        let is_claimed = match &mut state.next {
            _ if !rolls => tail.claim(size),
            Some(next) => tail.claim(blank_len(tail)) && next.claim(size),
            None => return Ok(Some(Stall::Segment(next_notification))),
        };
        if !is_claimed {
            return Ok(Some(Stall::Warming(next_notification)));
        }
        // The offset is read before the buffers are, so that a buffer which is freed in between is not missed.
        let in_file = offsets.in_file().get();
        if !self.writer.has_room(rolls) {
            return Ok(Some(Stall::Staging(in_file + 1)));
        }
        Ok(None)
    }

    fn lock(&self) -> Result<MutexGuard<'_, State>> {
        self.state.lock().map_err(|_| self.log.offsets.fail(Error::new(ErrorKind::Io, "an append panicked")))
    }

    /// Refuses all further appends, and returns the log's end.
    pub fn close(&self) -> Result<u64> {
        let mut state = self.lock()?;
        state.closed = true;
        let end = state.end;
        drop(state);
        self.log.offsets.written().advance(end);
        Ok(end)
    }

    /// Lets go of the segments that are held for writing. The allocator must have ended.
    pub fn release(&self) {
        let mut state = lock(&self.state);
        let held = [state.tail.take(), state.next.take()];
        // They are unmapped outside the lock.
        drop(state);
        drop(held);
        while let Ok(Some(_)) = self.pool.take() {}
    }

    pub fn last_store_ms(&self) -> i64 {
        lock(&self.state).last_store_ms
    }

    /// How many messages have been appended since the store was opened.
    pub fn appended(&self) -> u64 {
        lock(&self.state).appended
    }
}

/// Whether an append fits a segment, and leaves room for the blank record that closes it.
fn fits(tail: &Tail, size: usize) -> bool {
    size + BLANK_LEN <= tail.room()
}

/// How many bytes closing a segment writes. In a recycled one, zeros replace the stale bytes after the blank.
fn blank_len(tail: &Tail) -> usize {
    if tail.file().is_recycled() { tail.room() } else { BLANK_LEN }
}
