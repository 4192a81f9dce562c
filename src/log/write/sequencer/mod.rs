//! The sequencer: it gives each append its place in the log and in its queue, and rolls to the next segment.
//!
//! Invariant: an append either writes all its records and uses up their offsets, or changes nothing.
//! It waits only for other appends to be encoded, and never creates, unmaps or deletes a file.
//!
//! `measure` checks the messages, and `stalls` finds what they must wait for. `gaps` writes large records outside the lock,
//! and `copy` writes those of another log.

mod copy;
mod gaps;
mod measure;
mod stalls;

use std::net::SocketAddr;
use std::ops::Range;
use std::slice;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Condvar, Mutex};

use smallvec::SmallVec;

use self::gaps::LARGE_BODY;
#[cfg(feature = "replication")]
pub use self::stalls::MAX_UNACKNOWLEDGED;
use super::attempt::{Attempt, Placed, Receipt, Stall};
use super::back_pressure::BackPressure;
use super::needs::{Needs, Origin};
use super::queue_ends::TopicId;
use super::staged::StagedWriter;
use super::{QueueEnds, SegmentWriter, writer_for};
use crate::clock::Clock;
use crate::format::encode::{self, BodyCrc, Placement, RecordEncoder};
use crate::format::entry::{Entry, tag_code};
use crate::format::properties::UNIQ_KEY;
use crate::format::record::{BLANK_LEN, View};
use crate::format::state;
use crate::format::sync_stamp::Salt;
use crate::io::Disk;
use crate::log::{Item, Log, salt_before};
use crate::mapped::{Layout, SegmentPool, Tail};
use crate::sync::lock;
use crate::{Error, LogOffset, Message, MessageId, Options, QueueOffset, Result, Transaction};

/// How much a record or batch may exceed the largest body, as in RocketMQ.
const RECORD_ALLOWANCE: u64 = 64 << 10;
/// Messages leave this much reserved, or a sixteenth of a segment, for the state records that can free a full disk.
const STATE_ROOM: u64 = 1 << 20;
/// Where a ticket waits for no sync, an append checks this often that the log has not been deleted.
const CHECK_IN_PLACE_MS: u64 = 40;

/// Puts all appends in one order.
#[derive(Debug)]
pub struct Sequencer {
    /// Its mutex is the append lock.
    head: Mutex<Head>,
    /// Tells of a gap that has been closed, and of the end of the waiting for that.
    gaps_changed: Condvar,
    log: Log,
    pool: Arc<SegmentPool>,
    writer: Arc<dyn SegmentWriter>,
    overlap_unit: u64,
    staging: Option<Arc<StagedWriter>>,
    back_pressure: BackPressure,
    clock: Clock,
    disk: Disk,
    /// When an append last checked that the log is in its place. It guards no other data, so `Relaxed` is enough.
    checked_ms: AtomicI64,
    store_host: SocketAddr,
    first_id: MessageId,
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
    /// The written offset, once all gaps are closed.
    end: u64,
    /// How many threads wait for that. No gap is left meanwhile.
    waiting: usize,
    /// The end of the last append that is the store's own, and not its owner's.
    own_end: u64,
    queue_ends: QueueEnds,
    /// The salt of the last record, if it has one.
    salt: Option<Salt>,
    last_store_ms: i64,
    appended: u64,
    closed: bool,
}

impl Head {
    #[inline(always)]
    fn has_gaps(&self) -> bool {
        self.tail.as_ref().is_some_and(Tail::has_gaps)
    }

    /// Takes account of an append with `count` messages, which ends at `end`.
    #[inline(always)]
    fn advance(&mut self, end: u64, count: u64, origin: Origin) {
        self.end = end;
        self.appended += count;
        if origin == Origin::Store {
            self.own_end = end;
        }
    }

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
        disk: Disk,
        pool: Arc<SegmentPool>,
        layout: Layout,
        options: &Options,
        last_store_ms: i64,
    ) -> Self {
        let fits_segment = options.segment_size - BLANK_LEN as u64;
        let max_append = (options.max_message_size + RECORD_ALLOWANCE).min(fits_segment) as usize;
        log.feed.reserve();
        let (writer, staging) = writer_for(&log, layout, max_append, options.overlap_bytes);
        Self {
            head: Mutex::new(Head { last_store_ms, ..Head::default() }),
            gaps_changed: Condvar::new(),
            staging,
            overlap_unit: writer.overlap_unit(),
            writer,
            back_pressure: BackPressure::new(
                Arc::clone(&log.offsets),
                Arc::clone(&pool),
                options.segment_timeout,
            ),
            log,
            pool,
            clock: options.clock.clone(),
            disk,
            checked_ms: AtomicI64::new(0),
            store_host: options.store_host,
            first_id: MessageId::new(options.store_host, 0),
            max_body: options.max_message_size,
            max_append,
            max_unsynced: options.unsynced_limit(),
            state_room: STATE_ROOM.min(options.segment_size / 16) as usize,
        }
    }

    pub fn staging(&self) -> Option<Arc<StagedWriter>> {
        self.staging.clone()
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

    /// Gives the reason why appends are refused, or will be once the blocks that are ready have been used.
    pub fn check_room(&self) -> Result<()> {
        self.back_pressure().check_refusal().and_then(|()| self.pool.check())
    }

    pub fn max_body(&self) -> u64 {
        self.max_body
    }

    /// The most bytes that the records of one append may take.
    pub fn max_append(&self) -> usize {
        self.max_append
    }

    /// The offset that a queue's next message gets.
    pub fn queue_end(&self, topic: &str, queue: u32) -> u64 {
        lock(&self.head).queue_ends.get(topic, queue)
    }

    /// Appends messages as adjacent records, unless that would have to wait.
    pub fn try_append(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        self.try_append_from(messages, 0)
    }

    /// A quicker first attempt for one message. In this copy of the code, the compiler leaves out what a batch needs.
    #[inline(always)]
    pub fn try_append_one(&self, message: &Message<'_>) -> Result<Option<Placed>> {
        let placed = if message.body.len() >= LARGE_BODY {
            self.try_write_large(message)?
        } else {
            self.try_write(slice::from_ref(message), 0, Origin::Store)?.ok()
        };
        Ok(placed.inspect(|placed| self.log.offsets.written().announce(placed.end)))
    }

    /// As [`try_append`](Self::try_append), but not before `from`, which is at most the next segment's start.
    pub fn try_append_from(&self, messages: &[Message<'_>], from: u64) -> Result<Attempt> {
        self.try_write_any(messages, from, Origin::Store).inspect(|attempt| self.announce(attempt))
    }

    /// As [`try_append`](Self::try_append), for a caller that holds a lock. It must then [announce](Self::announce) it.
    pub fn try_append_without_waking(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        self.try_write_any(messages, 0, Origin::Store)
    }

    /// As [`try_append`](Self::try_append), in an epoch or between two.
    #[cfg(feature = "replication")]
    pub fn try_append_for_owner(&self, message: &Message<'_>) -> Result<Attempt> {
        self.try_write_any(slice::from_ref(message), 0, Origin::Owner)
            .inspect(|attempt| self.announce(attempt))
    }

    /// Wakes those who wait for the log to grow.
    #[inline]
    pub fn announce(&self, attempt: &Attempt) {
        if let Attempt::Appended(receipt) = attempt {
            self.log.offsets.written().announce(receipt.end.0);
        }
    }

    /// Goes on at the written offset. `queue_ends` are as of the acknowledged one, and the records in between must be
    /// [taken in](Self::take_in).
    pub fn restart(&self, queue_ends: QueueEnds) {
        let mut head = self.await_gaps(lock(&self.head));
        head.end = self.log.offsets.written().get();
        head.own_end = head.own_end.min(head.end);
        head.queue_ends = queue_ends;
        head.salt = self.log.segments.get(head.end).and_then(|file| salt_before(&file, head.end));
    }

    pub fn take_in(&self, view: View<'_>) {
        lock(&self.head).take_in(view);
    }

    /// The end of the last append that is the store's own, and not its owner's.
    pub fn own_end(&self) -> u64 {
        lock(&self.head).own_end
    }

    fn try_write_any(&self, messages: &[Message<'_>], from: u64, origin: Origin) -> Result<Attempt> {
        Ok(self
            .try_write(messages, from, origin)?
            .map_or_else(|stall| self.stalled(stall), |placed| Attempt::Appended(self.receipt(placed))))
    }

    #[inline(always)]
    fn try_write(
        &self,
        messages: &[Message<'_>],
        from: u64,
        origin: Origin,
    ) -> Result<Result<Placed, Stall>> {
        // Checking, measuring, the clock and the bodies' checksums need no lock.
        let (first_encoder, size) = self.measure(messages)?;
        let (first, others) = (&messages[0], &messages[1..]);
        let first_crc = BodyCrc::of(first.body);
        let other_crcs: Option<SmallVec<[BodyCrc; 32]>> =
            (!others.is_empty()).then(|| others.iter().map(|message| BodyCrc::of(message.body)).collect());
        let count = messages.iter().filter(|message| !message.is_state).count() as u64;
        let leaves_room = count > 0 || state::holds_message(first);
        let needs = Needs { size, from, has_messages: count > 0, leaves_room, origin };
        let now_ms = self.now_ms()?;

        let mut guard = self.lock()?;
        let head = &mut *guard;
        let topic = head.queue_ends.checked_topic(first)?;
        if let Some(stall) = self.find_stall(head, needs)? {
            return Ok(Err(stall));
        }
        if messages.iter().any(|message| message.expected_offset.is_some()) {
            head.queue_ends.check_expected(messages)?;
        }
        let store_ms = now_ms.max(head.last_store_ms);
        let tail = self.tail_for(&mut head.tail, &mut head.next, needs)?;
        let offset = tail.offset();
        let starts_segment = tail.position() == 0;
        self.log.ensure(offset == head.end || starts_segment, "appends are adjacent")?;

        let salt = head.salt.filter(|_| !starts_segment).unwrap_or_else(Salt::random);
        let mut is_salted = starts_segment || head.salt.is_some();
        let mut has_stamp = first_encoder.has_stamp;
        let place =
            Placement { offset, queue_offset: 0, store_ms, durable: self.log.offsets.durable().get(), salt };
        let queue_ends = &mut head.queue_ends;
        let mut queue_offset = 0;
        self.fill(
            tail,
            size,
            false,
            #[inline(always)]
            |out| {
                let place = self.enqueue(place, queue_ends, topic, &first_encoder);
                queue_offset = place.queue_offset;
                first_encoder.write(out, place, first_crc);
                let mut done = first_encoder.size;
                for (at, &crc) in (1..).zip(other_crcs.as_deref().unwrap_or_default()) {
                    let encoder = self.encoder(messages, at);
                    let topic = queue_ends.find_or_add(messages[at].topic);
                    let place = Placement { offset: offset + done as u64, ..place };
                    encoder.write(&mut out[done..], self.enqueue(place, queue_ends, topic, &encoder), crc);
                    done += encoder.size;
                    is_salted &= has_stamp;
                    has_stamp = encoder.has_stamp;
                }
            },
        )?;
        let end = offset + size as u64;
        if !(is_salted && has_stamp) && tail.file().is_guarded() {
            self.log.offsets.note_unsalted(end);
        }
        head.salt = has_stamp.then_some(salt);
        head.last_store_ms = store_ms;
        head.advance(end, count, origin);
        self.publish(end);
        drop(guard);

        let queue_offset = first.transaction.is_queued().then_some(QueueOffset(queue_offset));
        Ok(Ok(Placed { offset, end, queue_offset, store_ms }))
    }

    /// Moves the written offset past an append. The lock must be held.
    #[inline(always)]
    fn publish(&self, end: u64) {
        self.log.offsets.count_append();
        self.log.offsets.written().set(end);
    }

    /// The time for an append. Now and then it also checks that the log is in its place, if no sync will.
    #[inline(always)]
    fn now_ms(&self) -> Result<i64> {
        let now_ms = self.clock.now_ms();
        if !self.log.waits_for_sync
            && now_ms.abs_diff(self.checked_ms.load(Ordering::Relaxed)) >= CHECK_IN_PLACE_MS
        {
            self.check_in_place(now_ms)?;
        }
        Ok(now_ms)
    }

    /// Stops the store if the segment at the tail has been deleted or replaced.
    #[cold]
    fn check_in_place(&self, now_ms: i64) -> Result<()> {
        self.log.offsets.check()?;
        self.log.check_in_place(&self.disk, self.log.offsets.written().get())?;
        self.checked_ms.store(now_ms, Ordering::Relaxed);
        Ok(())
    }

    /// Has `encode` fill the next `len` bytes of a segment, which are claimed, and moves the tail past them.
    #[inline(always)]
    fn fill(
        &self,
        tail: &mut Tail,
        len: usize,
        is_blank: bool,
        encode: impl FnOnce(&mut [u8]),
    ) -> Result<()> {
        match &self.staging {
            Some(staging) => encode(staging.lend(tail, len, is_blank)?.bytes()),
            None => encode(tail.next_bytes(len)),
        }
        let start = tail.position();
        tail.advance(len);
        if !is_blank {
            self.note_filled(tail, start..start + len);
        }
        Ok(())
    }

    /// Notes where an append starts, if it has filled the block or folio there. It lies at these positions of the segment.
    #[inline(always)]
    fn note_filled(&self, tail: &Tail, Range { start, end }: Range<usize>) {
        // The start of a segment is no append's end, since a blank comes before it.
        if (start ^ end) as u64 >= self.overlap_unit && start > 0 {
            self.log.offsets.note_overlap_end(tail.file().start() + start as u64);
        }
    }

    /// Gives a message its place in its queue, and hands that to dispatch, which takes it once the record is written.
    #[inline(always)]
    fn enqueue(
        &self,
        place: Placement,
        queue_ends: &mut QueueEnds,
        topic: TopicId,
        encoder: &RecordEncoder<'_>,
    ) -> Placement {
        let &RecordEncoder { message, keys, properties, size, .. } = encoder;
        let slot = queue_ends.take(topic, message);
        if let Some(hasher) =
            queue_ends.key_hasher(topic).filter(|_| message.transaction == Transaction::None)
        {
            let entry = Entry { offset: place.offset, size: size as u32, code: tag_code(message.tag) };
            let item = Item { entry, queue: slot.queue, store_ms: place.store_ms };
            let mut unique = None;
            for &(name, value) in properties {
                if name == UNIQ_KEY {
                    unique = Some(value);
                }
            }
            self.log.feed.add(item, hasher, unique, keys);
        }
        Placement { queue_offset: slot.offset, ..place }
    }

    /// The segment that an append goes to, once the last has been closed if need be.
    #[inline(always)]
    fn tail_for<'a>(
        &self,
        tail: &'a mut Option<Tail>,
        next: &mut Option<Tail>,
        needs: Needs,
    ) -> Result<&'a mut Tail> {
        if let Some(full) = tail.take_if(|tail| needs.rolls(tail)) {
            self.close_segment(full)?;
            *tail = next.take();
        }
        tail.as_mut().ok_or_else(Error::closed)
    }

    #[cold]
    fn close_segment(&self, mut full: Tail) -> Result<()> {
        let blank = encode::blank(full.room());
        let len = blank_len(&full);
        self.fill(&mut full, len, true, |out| {
            let (record, rest) = out.split_at_mut(BLANK_LEN);
            record.copy_from_slice(&blank);
            rest.fill(0);
        })
    }

    #[inline(always)]
    pub fn receipt(&self, placed: Placed) -> Receipt {
        let Placed { offset, end, queue_offset, store_ms } = placed;
        let id = self.first_id.with_offset(offset);
        Receipt { offset: LogOffset(offset), end: LogOffset(end), queue_offset, id, store_ms }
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
        let mut head = self.await_gaps(lock(&self.head));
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

/// How many bytes closing a segment writes. In a recycled one, zeros replace the stale bytes after the blank.
fn blank_len(tail: &Tail) -> usize {
    tail.stale_len().max(BLANK_LEN)
}
