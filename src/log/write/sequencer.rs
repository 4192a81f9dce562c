//! The sequencer: it gives each append its place in the log and in its queue, and rolls to the next segment.
//!
//! Invariant: an append either writes all its records and uses up their offsets, or changes nothing.
//! It never waits, and never creates, unmaps or deletes a file.

use std::net::SocketAddr;
use std::ops::Range;
use std::slice;
use std::sync::{Arc, Mutex, MutexGuard};

use super::attempt::{Attempt, Receipt, Stall};
use super::back_pressure::BackPressure;
use super::needs::{Needs, Origin};
use super::{QueueEnds, SegmentWriter, writer_for};
use crate::clock::Clock;
use crate::format::encode::{self, Placement, RecordEncoder};
use crate::format::entry::Entry;
use crate::format::record::{BLANK_LEN, View};
use crate::format::state;
use crate::log::{Item, Log, Run};
use crate::mapped::{Layout, SegmentPool, Tail};
use crate::sync::{Stoppable, lock};
use crate::{Error, ErrorKind, LogOffset, Message, MessageId, Options, QueueOffset, Result};

/// How much a record or batch may exceed the largest body, as in RocketMQ.
const RECORD_ALLOWANCE: u64 = 64 << 10;
/// The store's appends wait while the log's owner has not acknowledged this much. That bounds what the owner must send
/// at once, and what it may have to discard.
pub const MAX_UNACKNOWLEDGED: u64 = 8 << 20;
/// Messages leave this much reserved, or a sixteenth of a segment, for the state records that can free a full disk.
const STATE_ROOM: u64 = 1 << 20;

/// Puts all appends in one order.
#[derive(Debug)]
pub struct Sequencer {
    /// Its mutex is the append lock.
    head: Mutex<Head>,
    log: Log,
    pool: Arc<SegmentPool>,
    writer: Arc<dyn SegmentWriter>,
    back_pressure: BackPressure,
    clock: Clock,
    store_host: SocketAddr,
    max_body: u64,
    max_append: usize,
    max_unsynced: u64,
    state_room: usize,
}

#[derive(Debug, Default)]
struct Head {
    /// The segment that appends go to. `None` until the first has been taken from the pool.
    tail: Option<Tail>,
    /// The segment after `tail`, once it has been taken from the pool.
    next: Option<Tail>,
    /// The written offset.
    end: u64,
    /// The end of the last append that is the store's own, and not its owner's.
    own_end: u64,
    queue_ends: QueueEnds,
    last_store_ms: i64,
    appended: u64,
    closed: bool,
}

impl Head {
    /// Takes account of a record whose offsets were given out by another sequencer.
    fn take_in(&mut self, view: View<'_>) {
        self.last_store_ms = self.last_store_ms.max(view.store_ms());
        self.queue_ends.note(view);
    }
}

impl Sequencer {
    /// Call [`restart`](Self::restart) before the first append.
    pub fn new(
        log: Log,
        pool: Arc<SegmentPool>,
        layout: Layout,
        options: &Options,
        last_store_ms: i64,
    ) -> Self {
        let fits_segment = options.segment_size - BLANK_LEN as u64;
        let max_append = (options.max_message_size + RECORD_ALLOWANCE).min(fits_segment) as usize;
        log.feed.reserve();
        Self {
            head: Mutex::new(Head { last_store_ms, ..Head::default() }),
            writer: writer_for(layout.write_path(), &log, layout, max_append),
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
            state_room: STATE_ROOM.min(options.segment_size / 16) as usize,
        }
    }

    pub fn writer(&self) -> &Arc<dyn SegmentWriter> {
        &self.writer
    }

    pub fn back_pressure(&self) -> &BackPressure {
        &self.back_pressure
    }

    pub fn store_host(&self) -> SocketAddr {
        self.store_host
    }

    /// The most bytes that the records of one append may take.
    pub fn max_append(&self) -> usize {
        self.max_append
    }

    /// The length of a valid message's record.
    pub fn record_len(&self, message: &Message<'_>, continues_batch: bool) -> u64 {
        RecordEncoder::new(message, self.store_host, continues_batch).size as u64
    }

    /// Checks a message, and encodes it as a record that has no place in the log.
    pub fn encode_apart(&self, message: &Message<'_>, store_ms: i64) -> Result<Vec<u8>> {
        let (encoder, size) = self.measure(slice::from_ref(message))?;
        // It is delivered as part of a batch, whose mark takes room among the properties.
        RecordEncoder::new(message, self.store_host, true).check_properties_len()?;
        let mut record = vec![0; size];
        encoder.write(
            &mut record,
            Placement { offset: 0, queue_offset: 0, store_ms, durable: 0 },
            encoder.body_crc(),
        );
        Ok(record)
    }

    /// The offset that a queue's next message gets.
    pub fn queue_end(&self, topic: &str, queue: u32) -> u64 {
        lock(&self.head).queue_ends.get(topic, queue)
    }

    /// What a user's append of state records has to wait for, if the log has outgrown its size. Retention's own
    /// records must not wait for retention, so the other calls hold back only messages.
    pub fn oversize(&self) -> Option<Attempt> {
        let reach = self.log.offsets.written().get() + (self.max_append + BLANK_LEN) as u64;
        (reach > self.log.offsets.size_limit().get()).then(|| self.stalled(Stall::Oversize(reach)))
    }

    /// Appends messages as adjacent records, unless that would have to wait.
    pub fn try_append(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        self.try_append_from(messages, 0)
    }

    /// As [`try_append`](Self::try_append), but not before `from`, which is at most the next segment's start.
    pub fn try_append_from(&self, messages: &[Message<'_>], from: u64) -> Result<Attempt> {
        self.try_write(messages, from, Origin::Store).inspect(|attempt| self.announce(attempt))
    }

    /// As [`try_append`](Self::try_append), for a caller that holds a lock. It must then [announce](Self::announce) it.
    pub fn try_append_without_waking(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        self.try_write(messages, 0, Origin::Store)
    }

    /// As [`try_append`](Self::try_append), in an epoch or between two.
    #[cfg(feature = "replication")]
    pub fn try_append_for_owner(&self, message: &Message<'_>) -> Result<Attempt> {
        self.try_write(slice::from_ref(message), 0, Origin::Owner).inspect(|attempt| self.announce(attempt))
    }

    /// Wakes those who wait for the log to grow.
    #[inline]
    pub fn announce(&self, attempt: &Attempt) {
        if let Attempt::Appended(receipt) = attempt {
            self.log.offsets.written().announce(receipt.end.0);
        }
    }

    /// Appends another log's records as they are. The caller must then [announce](Self::announce) it.
    pub fn try_copy(&self, run: &Run<'_>) -> Result<Attempt> {
        let size = run.bytes.len();
        let count = run.records.iter().filter(|&&view| !state::is_state(view)).count() as u64;
        let needs = Needs {
            size,
            from: run.offset,
            has_messages: count > 0,
            leaves_room: false,
            origin: Origin::Owner,
        };
        let mut guard = self.lock()?;
        let head = &mut *guard;
        if head.end != run.after {
            return Err(Error::not_at_end(run.after, head.end));
        }
        if let Some(stall) = self.find_stall(head, needs)? {
            drop(guard);
            return Ok(self.stalled(stall));
        }
        let tail = self.tail_for(&mut head.tail, &mut head.next, needs)?;
        self.log.ensure(tail.offset() == run.offset, "copied records keep their offsets")?;
        self.writer.append(tail, size, &mut |out| out.copy_from_slice(run.bytes))?;
        for &view in &run.records {
            head.take_in(view);
        }
        let end = run.offset + size as u64;
        head.end = end;
        head.appended += count;
        self.log.offsets.count_append();
        self.log.offsets.written().set(end);
        Ok(Attempt::Appended(self.receipt(run.offset..end, None, head.last_store_ms)))
    }

    /// Goes on at the written offset. `queue_ends` are as of the acknowledged one, and the records in between must be
    /// [taken in](Self::take_in).
    pub fn restart(&self, queue_ends: QueueEnds) {
        let mut head = lock(&self.head);
        head.end = self.log.offsets.written().get();
        head.own_end = head.own_end.min(head.end);
        head.queue_ends = queue_ends;
    }

    pub fn take_in(&self, view: View<'_>) {
        lock(&self.head).take_in(view);
    }

    /// The end of the last append that is the store's own, and not its owner's.
    pub fn own_end(&self) -> u64 {
        lock(&self.head).own_end
    }

    fn try_write(&self, messages: &[Message<'_>], from: u64, origin: Origin) -> Result<Attempt> {
        // Checking, measuring and the first body's checksum need no lock.
        let (first_encoder, size) = self.measure(messages)?;
        let first_body_crc = first_encoder.body_crc();
        let count = messages.iter().filter(|message| !message.is_state).count() as u64;
        let leaves_room = count > 0 || state::holds_message(&messages[0]);
        let needs = Needs { size, from, has_messages: count > 0, leaves_room, origin };

        let mut guard = self.lock()?;
        let head = &mut *guard;
        if let Some(stall) = self.find_stall(head, needs)? {
            drop(guard);
            return Ok(self.stalled(stall));
        }
        if messages.iter().any(|message| message.expected_offset.is_some()) {
            head.queue_ends.check_expected(messages)?;
        }
        let store_ms = self.clock.now_ms().max(head.last_store_ms);
        let tail = self.tail_for(&mut head.tail, &mut head.next, needs)?;
        let offset = tail.offset();
        self.log.ensure(offset == head.end || offset == tail.file().start(), "appends are adjacent")?;

        let durable = self.log.offsets.durable().get();
        let queue_ends = &mut head.queue_ends;
        let mut queue_offset = 0;
        self.writer.append(tail, size, &mut |out| {
            let mut done = 0;
            let mut write = |message: &Message<'_>, encoder: &RecordEncoder<'_>, body_crc: u32| {
                let slot = queue_ends.take(message);
                let place =
                    Placement { offset: offset + done as u64, queue_offset: slot.offset, store_ms, durable };
                encoder.write(&mut out[done..], place, body_crc);
                done += encoder.size;
                let entry = Entry { offset: place.offset, size: encoder.size as u32, code: 0 };
                let item = Item { entry, queue: slot.queue, queue_offset: slot.offset };
                self.log.feed.lock().add(message, item, store_ms);
                slot.offset
            };
            queue_offset = write(&messages[0], &first_encoder, first_body_crc);
            for (at, message) in messages.iter().enumerate().skip(1) {
                let encoder = self.encoder(messages, at);
                write(message, &encoder, encoder.body_crc());
            }
        })?;
        let end = offset + size as u64;
        head.end = end;
        if origin == Origin::Store {
            head.own_end = end;
        }
        head.last_store_ms = store_ms;
        head.appended += count;
        self.log.offsets.count_append();
        self.log.offsets.written().set(end);
        drop(guard);

        let queue_offset = messages[0].transaction.is_queued().then_some(QueueOffset(queue_offset));
        Ok(Attempt::Appended(self.receipt(offset..end, queue_offset, store_ms)))
    }

    /// The segment that an append goes to, once the last has been closed if need be.
    #[inline]
    fn tail_for<'a>(
        &self,
        tail: &'a mut Option<Tail>,
        next: &mut Option<Tail>,
        needs: Needs,
    ) -> Result<&'a mut Tail> {
        if let Some(mut full) = tail.take_if(|tail| needs.rolls(tail)) {
            let blank = encode::blank(full.room());
            let len = blank_len(&full);
            self.writer.close_segment(&mut full, len, &mut |out| {
                let (record, rest) = out.split_at_mut(BLANK_LEN);
                record.copy_from_slice(&blank);
                rest.fill(0);
            })?;
            *tail = next.take();
        }
        tail.as_mut().ok_or_else(Error::closed)
    }

    /// Call it outside the lock.
    fn stalled(&self, stall: Stall) -> Attempt {
        // Retention, too, follows only what is durable.
        if let Stall::Unsynced(target) | Stall::Oversize(target) = stall {
            self.log.offsets.requested().advance(target);
        }
        Attempt::Stalled(stall)
    }

    #[inline]
    fn receipt(&self, offsets: Range<u64>, queue_offset: Option<QueueOffset>, store_ms: i64) -> Receipt {
        Receipt {
            offset: LogOffset(offsets.start),
            end: LogOffset(offsets.end),
            queue_offset,
            id: MessageId::new(self.store_host, offsets.start),
            store_ms,
        }
    }

    /// Checks the messages. Returns the first one's encoder, and the size of all their records.
    #[inline]
    fn measure<'a>(&self, messages: &'a [Message<'a>]) -> Result<(RecordEncoder<'a>, usize)> {
        if messages.is_empty() {
            return Err(Error::invalid("a batch must hold a message"));
        }
        let checked = |at: usize| {
            encode::validate(&messages[at], self.max_body)?;
            let encoder = self.encoder(messages, at);
            encoder.check_properties_len().map(|()| encoder)
        };
        let first_encoder = checked(0)?;
        let mut size = first_encoder.size;
        for at in 1..messages.len() {
            size += checked(at)?.size;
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

    /// Says what an append has to wait for. If that is nothing, its bytes are claimed for it.
    fn find_stall(&self, head: &mut Head, needs: Needs) -> Result<Option<Stall>> {
        let offsets = &self.log.offsets;
        offsets.check()?;
        let awaits_owner = needs.origin == Origin::Store && offsets.has_owner();
        if awaits_owner {
            offsets.check_epoch()?;
        }
        if head.closed {
            return Err(Error::closed());
        }
        if awaits_owner && head.end.saturating_sub(offsets.acknowledged().get()) >= MAX_UNACKNOWLEDGED {
            return Ok(Some(Stall::Unacknowledged(head.end - MAX_UNACKNOWLEDGED + 1)));
        }
        // State records alone add nothing to the queues. Retention needs them in order to make room.
        if needs.has_messages {
            self.back_pressure.check_refusal()?;
        }
        if head.end.saturating_sub(offsets.durable().get()) >= self.max_unsynced {
            return Ok(Some(Stall::Unsynced(head.end - self.max_unsynced + 1)));
        }
        // Dispatch can follow only what readers may see, so unsynced bytes do not count as its lag.
        let dispatchable = if self.log.waits_for_sync { offsets.acknowledged().get() } else { head.end };
        if needs.has_messages && dispatchable >= offsets.lag_limit().get() {
            return Ok(Some(Stall::Lagging(dispatchable + 1)));
        }

        let reach = head.end + (needs.size + BLANK_LEN) as u64;
        if needs.has_messages && needs.origin == Origin::Store && reach > offsets.size_limit().get() {
            return Ok(Some(Stall::Oversize(reach)));
        }

        // The count is read before the pool is, so that a notification which comes in between is not missed.
        let next_notification = self.pool.notifications().get() + 1;
        if head.tail.is_none() {
            head.tail = self.pool.take()?;
        }
        let Some(tail) = &mut head.tail else { return Ok(Some(Stall::Segment(next_notification))) };
        let rolls = needs.rolls(tail);
        let size = needs.size;
        let reserved = if needs.leaves_room { size + self.state_room } else { size };
        let needs_next = rolls || reserved + BLANK_LEN > tail.room();
        if needs_next && head.next.is_none() {
            self.pool.want_next(tail.file());
            head.next = self.pool.take()?;
        }
        let is_ready = match &head.next {
            Some(next) if rolls => self.is_reserved(next, reserved)?,
            None if needs_next => false,
            _ => self.is_reserved(tail, reserved)?,
        };
        if !is_ready {
            return Ok(Some(Stall::Segment(next_notification)));
        }
        let is_claimed = match &mut head.next {
            // The page after the last append is always reserved, so the blank has its blocks.
            Some(next) if rolls => claim(tail, blank_len(tail))? && claim(next, size)?,
            _ => claim(tail, size)?,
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

    /// Whether the next `size` bytes of a segment have their blocks. If not, the allocator is asked for them.
    fn is_reserved(&self, tail: &Tail, size: usize) -> Result<bool> {
        let end = tail.offset() + size.min(tail.room()) as u64;
        if tail.file().is_reserved(end) {
            return Ok(true);
        }
        self.pool.want_blocks(tail.file(), end);
        self.pool.check().map(|()| false)
    }

    fn lock(&self) -> Result<MutexGuard<'_, Head>> {
        self.head.lock().map_err(|_| self.log.offsets.fail(Error::new(ErrorKind::Io, "an append panicked")))
    }

    /// Refuses all further appends.
    pub fn close(&self) -> Result<()> {
        self.lock()?.closed = true;
        Ok(())
    }

    /// Lets go of the segments that are held for writing. Appends then stall until the allocator prepares another,
    /// which it must not do meanwhile.
    pub fn release(&self) {
        while let Ok(Some(_)) = self.pool.take() {}
        let mut head = lock(&self.head);
        let held = [head.tail.take(), head.next.take()];
        // They are unmapped outside the lock.
        drop(head);
        drop(held);
    }

    pub fn last_store_ms(&self) -> i64 {
        lock(&self.head).last_store_ms
    }

    /// How many messages have been appended since the store was opened.
    pub fn appended(&self) -> u64 {
        lock(&self.head).appended
    }
}

/// Readies the next `len` bytes of a segment for an append. False means that the warmer is filling them just now.
#[inline]
fn claim(tail: &mut Tail, len: usize) -> Result<bool> {
    tail.unshare(len)?;
    Ok(tail.claim(len))
}

/// How many bytes closing a segment writes. In a recycled one, zeros replace the stale bytes after the blank.
fn blank_len(tail: &Tail) -> usize {
    if tail.file().is_recycled() { tail.room() } else { BLANK_LEN }
}
