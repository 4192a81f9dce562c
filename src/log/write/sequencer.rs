//! The sequencer: it gives each append its place in the log and in its queue, and rolls to the next segment.
//!
//! Invariant: an append either writes all its records and uses up their offsets, or changes nothing.
//! It waits only for other appends to be encoded, and never creates, unmaps or deletes a file.

use std::net::SocketAddr;
use std::slice;
use std::sync::atomic::{AtomicI64, Ordering};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};

use smallvec::SmallVec;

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
use crate::format::sync_stamp::Salt;
use crate::format::{record_crc, state, validate};
use crate::io::Disk;
use crate::log::{Item, Log, Run, salt_before};
use crate::mapped::{Layout, SegmentPool, Tail};
use crate::sync::{Stoppable, lock};
use crate::{
    Error, ErrorKind, LogOffset, Message, MessageId, Options, QueueOffset, Result, Transaction, WritePath,
};

/// How much a record or batch may exceed the largest body, as in RocketMQ.
const RECORD_ALLOWANCE: u64 = 64 << 10;
/// The store's appends wait while the log's owner has not acknowledged this much. That bounds what the owner must send
/// at once, and what it may have to discard.
pub const MAX_UNACKNOWLEDGED: u64 = 8 << 20;
/// Messages leave this much reserved, or a sixteenth of a segment, for the state records that can free a full disk.
const STATE_ROOM: u64 = 1 << 20;
/// The record of a body of this size is encoded outside the lock. A smaller copy is quicker than taking the lock again.
const LARGE_BODY: usize = 8 << 10;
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
    /// Only the direct path needs to know where appends end.
    tells_writer: bool,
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
        let (writer, staging) = writer_for(&log, layout, max_append);
        Self {
            head: Mutex::new(Head { last_store_ms, ..Head::default() }),
            gaps_changed: Condvar::new(),
            staging,
            writer,
            tells_writer: layout.write_path() == WritePath::Direct,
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

    /// The most bytes that the records of one append may take.
    pub fn max_append(&self) -> usize {
        self.max_append
    }

    /// The length of a valid message's record.
    pub fn record_len(&self, message: &Message<'_>, continues_batch: bool) -> u64 {
        RecordEncoder::new(message, &self.store_host, continues_batch).size as u64
    }

    /// Checks a message, and encodes it as a record that has no place in the log.
    pub fn encode_apart(&self, message: &Message<'_>, store_ms: i64) -> Result<Vec<u8>> {
        message.validate()?;
        let (encoder, size) = self.measure(slice::from_ref(message))?;
        // It is delivered as part of a batch, whose mark takes room among the properties.
        RecordEncoder::new(message, &self.store_host, true).check_properties_len()?;
        let mut record = vec![0; size];
        encoder.write(&mut record, Placement::apart(0, store_ms), BodyCrc::of(message.body));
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
        let (segment_start, is_guarded) = (tail.file().start(), tail.file().is_guarded());
        self.fill(tail, size, false, |out| out.copy_from_slice(run.bytes))?;
        let mut is_salted = true;
        for &view in &run.records {
            let salt =
                Salt::of(view.properties()).filter(|_| !record_crc::may_be_inherited(view.properties()));
            is_salted &= salt.is_some() && (salt == head.salt || view.offset() == segment_start);
            head.salt = salt;
            head.take_in(view);
        }
        let end = run.offset + size as u64;
        if is_guarded && !is_salted {
            self.log.offsets.note_unsalted(end);
        }
        head.end = end;
        head.appended += count;
        self.log.offsets.count_append();
        self.log.offsets.written().set(end);
        let placed = Placed { offset: run.offset, end, queue_offset: None, store_ms: head.last_store_ms };
        Ok(Attempt::Appended(self.receipt(placed)))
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
        let starts_segment = offset == tail.file().start();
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
        head.end = end;
        if origin == Origin::Store {
            head.own_end = end;
        }
        head.last_store_ms = store_ms;
        head.appended += count;
        self.log.offsets.count_append();
        self.log.offsets.written().set(end);
        drop(guard);

        let queue_offset = first.transaction.is_queued().then_some(QueueOffset(queue_offset));
        Ok(Ok(Placed { offset, end, queue_offset, store_ms }))
    }

    /// Leaves a gap for the record, and fills that outside the lock, beside other threads that do the same. `None` leaves
    /// a case that is out of the ordinary to [`try_write`](Self::try_write).
    #[inline(never)]
    fn try_write_large(&self, message: &Message<'_>) -> Result<Option<Placed>> {
        let (encoder, size) = self.measure(slice::from_ref(message))?;
        if self.staging.is_some()
            || message.expected_offset.is_some()
            || message.is_state
            || !encoder.has_stamp
        {
            return Ok(None);
        }
        let body_crc = BodyCrc::of(message.body);
        let needs = Needs { size, from: 0, has_messages: true, leaves_room: true, origin: Origin::Store };
        let now_ms = self.now_ms()?;
        let offsets = &self.log.offsets;

        let mut guard = self.wait_while(self.lock_with_gaps()?, |head| head.waiting > 0);
        let head = &mut *guard;
        let topic = head.queue_ends.checked_topic(message)?;
        if self.find_stall(head, needs)?.is_some() {
            return Ok(None);
        }
        let offset = head.end;
        let goes_on =
            |tail: &&mut Tail| !needs.rolls(tail) && tail.offset() == offset && offset > tail.file().start();
        let (Some(salt), Some(tail)) = (head.salt, head.tail.as_mut().filter(goes_on)) else {
            return Ok(None);
        };
        let mut gap = tail.leave_gap(size);
        let (end, store_ms) = (offset + size as u64, now_ms.max(head.last_store_ms));
        let place = Placement { offset, queue_offset: 0, store_ms, durable: offsets.durable().get(), salt };
        let place = self.enqueue(place, &mut head.queue_ends, topic, &encoder);
        head.end = end;
        head.own_end = end;
        head.last_store_ms = store_ms;
        head.appended += 1;
        drop(guard);

        encoder.write(gap.bytes(), place, body_crc);

        let mut head = self.wait_while(lock(&self.head), |_| offsets.written().get() < offset);
        let tail = head.tail.as_mut().ok_or_else(Error::closed)?;
        tail.close_gap(gap);
        self.writer.appended(tail.file(), offset..end);
        offsets.count_append();
        offsets.written().set(end);
        let is_awaited = head.has_gaps() || head.waiting > 0;
        drop(head);
        if is_awaited {
            self.gaps_changed.notify_all();
        }
        Ok(Some(Placed { offset, end, queue_offset: Some(QueueOffset(place.queue_offset)), store_ms }))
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
        let start = tail.offset();
        let mut lent = self.staging.as_ref().map(|staging| staging.lend(tail, len, is_blank)).transpose()?;
        encode(match &mut lent {
            Some(lent) => lent.bytes(),
            None => tail.next_bytes(len),
        });
        if let Some(lent) = lent {
            lent.give_back();
        }
        tail.advance(len);
        if !is_blank && self.tells_writer {
            self.writer.appended(tail.file(), start..tail.offset());
        }
        Ok(())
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
            let item = Item { entry, queue: slot.queue, queue_offset: slot.offset, store_ms: place.store_ms };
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

    /// Call it outside the lock.
    #[cold]
    fn stalled(&self, stall: Stall) -> Attempt {
        // Retention, too, follows only what is durable.
        if let Stall::Unsynced(target) | Stall::Oversize(target) = stall {
            self.log.offsets.requested().advance(target);
        }
        Attempt::Stalled(stall)
    }

    #[inline(always)]
    pub fn receipt(&self, placed: Placed) -> Receipt {
        let Placed { offset, end, queue_offset, store_ms } = placed;
        let id = self.first_id.with_offset(offset);
        Receipt { offset: LogOffset(offset), end: LogOffset(end), queue_offset, id, store_ms }
    }

    /// Checks all but the first message's topic. Returns its encoder, and the size of all the records.
    #[inline(always)]
    fn measure<'a>(&'a self, messages: &'a [Message<'a>]) -> Result<(RecordEncoder<'a>, usize)> {
        let Some(first) = messages.first() else { return Err(Error::invalid("a batch must hold a message")) };
        let first_encoder = self.encoder(messages, 0);
        validate::check_content(first, first_encoder.keys, first_encoder.properties, self.max_body)?;
        first_encoder.check_properties_len()?;
        let size = first_encoder.size + if messages.len() > 1 { self.measure_others(messages)? } else { 0 };
        let limit = self.max_append;
        if size > limit {
            let what = if messages.len() > 1 { "batch" } else { "record" };
            return Err(Error::invalid(format!(
                "the {what} takes {size} bytes; the segment size and the maximum message size allow {limit}"
            )));
        }
        Ok((first_encoder, size))
    }

    fn measure_others(&self, messages: &[Message<'_>]) -> Result<usize> {
        let mut size = 0;
        for (at, message) in messages.iter().enumerate().skip(1) {
            let before = &messages[at - 1];
            if !message.is_state && (message.topic != before.topic || before.is_state) {
                validate::check_topic(message.topic)?;
            }
            validate::check_content(message, &message.keys, &message.properties, self.max_body)?;
            let encoder = self.encoder(messages, at);
            encoder.check_properties_len()?;
            size += encoder.size;
        }
        Ok(size)
    }

    #[inline(always)]
    fn encoder<'a>(&'a self, messages: &'a [Message<'a>], at: usize) -> RecordEncoder<'a> {
        let continues_batch = at + 1 < messages.len();
        RecordEncoder::new(&messages[at], &self.store_host, continues_batch)
    }

    /// Says what an append has to wait for. If that is nothing, its bytes are claimed for it.
    #[inline(always)]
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
        if rolls && blank_len(tail) > self.max_append + BLANK_LEN {
            // One append can overwrite only so much of a recycled segment that is closed early.
            tail.give_up_claim();
            let position = tail.offset() - tail.file().start() + BLANK_LEN as u64;
            self.pool.want_wiped(tail.file().start() + position.next_multiple_of(RECORD_ALLOWANCE));
            return self.pool.check().map(|()| Some(Stall::Segment(next_notification)));
        }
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
        let Some(staging) = &self.staging else { return Ok(None) };
        // The offset is read before the buffers are, so that a buffer which is freed in between is not missed.
        let in_file = offsets.in_file().get();
        Ok((!staging.has_room(rolls)).then_some(Stall::Staging(in_file + 1)))
    }

    /// Whether the next `size` bytes of a segment have their blocks. If not, the allocator is asked for them.
    #[inline(always)]
    fn is_reserved(&self, tail: &Tail, size: usize) -> Result<bool> {
        let end = tail.offset() + size.min(tail.room()) as u64;
        if tail.file().is_reserved(end) {
            return Ok(true);
        }
        self.pool.want_blocks(tail.file(), end);
        self.pool.check().map(|()| false)
    }

    /// Takes the append lock, once no record is being encoded outside it.
    #[inline(always)]
    fn lock(&self) -> Result<MutexGuard<'_, Head>> {
        let head = self.lock_with_gaps()?;
        Ok(if head.has_gaps() { self.await_gaps(head) } else { head })
    }

    #[inline(always)]
    fn lock_with_gaps(&self) -> Result<MutexGuard<'_, Head>> {
        self.head.lock().map_err(|_| self.log.offsets.fail(Error::new(ErrorKind::Io, "an append panicked")))
    }

    #[cold]
    fn await_gaps<'a>(&self, mut head: MutexGuard<'a, Head>) -> MutexGuard<'a, Head> {
        head.waiting += 1;
        head = self.wait_while(head, |head| head.has_gaps());
        head.waiting -= 1;
        self.gaps_changed.notify_all();
        head
    }

    fn wait_while<'a>(
        &self,
        head: MutexGuard<'a, Head>,
        holds: impl FnMut(&mut Head) -> bool,
    ) -> MutexGuard<'a, Head> {
        self.gaps_changed.wait_while(head, holds).unwrap_or_else(PoisonError::into_inner)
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

/// Readies the next `len` bytes of a segment for an append. False means that the warmer is filling them just now.
#[inline(always)]
fn claim(tail: &mut Tail, len: usize) -> Result<bool> {
    tail.unshare(len)?;
    Ok(tail.claim(len))
}

/// How many bytes closing a segment writes. In a recycled one, zeros replace the stale bytes after the blank.
fn blank_len(tail: &Tail) -> usize {
    tail.stale_len().max(BLANK_LEN)
}
