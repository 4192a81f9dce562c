//! From a batch to its place in the log. An attempt never waits, and is made once or until it goes in.
//!
//! Invariant: the overlay's lock is held from the check of a batch until its effect is noted. So a number is used once,
//! a transaction is decided once, and a timer is delivered or cancelled once. Plain messages need no check, and skip it.

use std::sync::{Arc, Mutex, MutexGuard};

use super::Batch;
use super::checks::{Conditions, check_retry, receipt_of};
use super::overlay::Overlay;
use super::packed::Packed;
use super::pending::Pending;
use super::records::Records;
use super::undecided::Undecided;
use super::watchers::Watcher;
use crate::clock::Clock;
use crate::format::snapshot::Timer;
use crate::format::state::{self, Change, NumberedAppend};
use crate::log::{Attempt, Cursor, Epoch, Flusher, Log, QueueEnds, Run, Sequencer};
use crate::state::State;
use crate::state::tables::{FirstRecord, Place};
use crate::sync::lock;
use crate::{
    Error, ErrorKind, LogOffset, Message, Options, Position, Receipt, Record, Result, Ticket, Transaction,
};

/// Rows are written again in records of at most this size.
const MAX_ROWS_LEN: usize = 1 << 20;

/// Takes all appends of one store to the sequencer, and makes their tickets.
#[derive(Debug)]
pub struct Appender {
    state: Arc<State>,
    sequencer: Arc<Sequencer>,
    flusher: Arc<Flusher>,
    /// It is locked before the state's tables and the sequencer.
    overlay: Mutex<Overlay>,
    clock: Clock,
    /// Whether a timed message whose time has passed goes straight to its queue.
    delivers: bool,
}

impl Appender {
    pub fn new(
        state: Arc<State>,
        sequencer: Arc<Sequencer>,
        flusher: Arc<Flusher>,
        options: &Options,
    ) -> Result<Self> {
        let appender = Self {
            overlay: Mutex::default(),
            state,
            sequencer,
            flusher,
            clock: options.clock.clone(),
            delivers: options.deliver_timed,
        };
        appender.restart().map(|()| appender)
    }

    /// Works out all that the writer knows from the state, and from the log that is not acknowledged. No append may go
    /// in meanwhile.
    pub fn restart(&self) -> Result<()> {
        let Log { segments, offsets, .. } = self.log();
        let acknowledged = offsets.acknowledged().get();
        self.state.catch_up(acknowledged)?;
        self.state.clear_feed();
        let mut queue_ends = QueueEnds::default();
        for queue in self.state.queues() {
            queue_ends.set(&queue.topic, queue.id, queue.contents().end());
        }
        let undecided = Undecided(self.state.undecided_before(acknowledged));

        let mut overlay = lock(&self.overlay);
        overlay.pending = Pending::default();
        overlay.undecided = undecided;
        overlay.watchers.mark(None, None);
        self.sequencer.restart(queue_ends);
        let mut cursor = Cursor::new(acknowledged);
        while let Some(found) = cursor.next(segments, offsets.written().get())? {
            self.sequencer.take_in(found.view);
            overlay.note(&self.state, found.view, |at| FirstRecord::at(segments, at))?;
        }
        Ok(())
    }

    pub fn state(&self) -> &Arc<State> {
        &self.state
    }

    pub fn sequencer(&self) -> &Sequencer {
        &self.sequencer
    }

    /// A quicker first attempt for a lone message that needs no check, as most are. `otherwise` is called for any other,
    /// and for one that has to wait.
    #[inline(always)]
    pub fn append_or(
        &self,
        message: &Message<'_>,
        otherwise: impl FnOnce() -> Result<Ticket>,
    ) -> Result<Ticket> {
        if is_plain(message) && !self.state.topics().may_pack() {
            let epoch = self.epoch()?;
            if let Some(placed) = self.sequencer.try_append_one(message)? {
                return Ok(self.ticket(epoch, self.sequencer.receipt(placed)));
            }
        }
        otherwise()
    }

    /// Blocks under back-pressure.
    pub fn write(&self, batch: Batch<'_>) -> Result<Receipt> {
        self.sequencer.back_pressure().retry(|| self.attempt(batch))
    }

    /// Fails under back-pressure.
    pub fn try_write(&self, batch: Batch<'_>) -> Result<Receipt> {
        self.sequencer.back_pressure().without_retry(self.attempt(batch)?)
    }

    /// Awaits room under back-pressure.
    pub async fn write_async(&self, batch: Batch<'_>) -> Result<Receipt> {
        self.sequencer.back_pressure().retry_async(|| self.attempt(batch)).await
    }

    /// As [`write`](Self::write), for a batch that gives `Conflict` when nothing is left for it to do.
    pub fn write_if_due(&self, batch: Batch<'_>) -> Result<()> {
        match self.write(batch) {
            Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
            _ => Ok(()),
        }
    }

    /// The epoch that takes appends. Take it before the append, for its ticket.
    #[inline]
    pub fn epoch(&self) -> Result<Epoch> {
        let offsets = &self.log().offsets;
        offsets.check_epoch().map(|()| offsets.epoch())
    }

    #[inline(always)]
    pub fn ticket(&self, epoch: Epoch, receipt: Receipt) -> Ticket {
        let waits_for_sync = self.log().waits_for_sync || self.awaits_voucher(&receipt);
        Ticket::new(receipt, epoch, waits_for_sync.then(|| Arc::clone(&self.flusher)))
    }

    /// Blocks until all that has been appended is acknowledged and applied.
    pub fn settle(&self) -> Result<()> {
        let log = self.log();
        log.offsets.check()?;
        log.offsets.check_epoch()?;
        log.offsets.flush_to(u64::MAX)?;
        self.state.catch_up(log.visible().get())
    }

    /// Blocks until readers may see all that has been appended to change a group's positions.
    pub fn await_group(&self, group: &str) -> Result<()> {
        let last = lock(&self.overlay).pending.last_of_group(group);
        last.map_or(Ok(()), |at| self.log().await_visible(at + 1))
    }

    /// Has a watcher follow its jobs from now on, as the tables have them. If a record about them is still to be applied,
    /// it stays stale, and this gives that record's log offset.
    pub fn watch(&self, watcher: &Arc<Watcher>) -> Option<u64> {
        let mut overlay = lock(&self.overlay);
        let last =
            watcher.topics.iter().filter_map(|topic| overlay.pending.last_in_topic(&watcher.group, topic));
        let unapplied = last.max().filter(|&at| at >= self.state.tables().end());
        overlay.watchers.add(watcher);
        watcher.set_stale(unapplied.is_some());
        unapplied
    }

    /// Tries to append messages and encoded changes to a watcher's jobs, as one. `None` if the watcher is stale.
    /// It wakes nobody, so the caller must [announce](Sequencer::announce) the append once it holds no lock.
    pub fn try_jobs(
        &self,
        watcher: &Watcher,
        output: &[Message<'_>],
        changes: &[u8],
    ) -> Result<Option<Attempt>> {
        if output.iter().any(|message| message.number.is_some()) {
            return Err(Error::invalid(
                "a job's output cannot be numbered; its acknowledgement stores it just once",
            ));
        }
        let now_ms = self.clock.now_ms();
        let packed = self.pack(output);
        let stored = packed.apply(output);
        let records =
            Records::new(&self.sequencer, output, &stored, &[], now_ms, self.delivers.then_some(now_ms))?;
        if let Some(stalled) = self.sequencer.oversize() {
            return Ok(Some(stalled));
        }
        let mut overlay = self.lock()?;
        if watcher.is_stale() {
            return Ok(None);
        }
        let attempt = self.place(&mut overlay, &records.with_changes(changes).to_messages())?;
        watcher.set_stale(false);
        overlay.watchers.to_wake.retain(|other| !std::ptr::eq(&**other, watcher));
        Ok(Some(attempt))
    }

    /// Divides changes among as few state records as they fit.
    pub fn split_to_fit<'a, T>(&self, mut changes: &'a [T], len_of: impl Fn(&T) -> usize) -> Vec<&'a [T]> {
        let max_len = self.sequencer.max_append().saturating_sub(state::OVERHEAD);
        let mut parts = Vec::new();
        while !changes.is_empty() {
            let mut len = 0;
            let fitting = changes.iter().take_while(|change| {
                len += len_of(change);
                len <= max_len
            });
            let (now, later) = changes.split_at(fitting.count().max(1));
            parts.push(now);
            changes = later;
        }
        parts
    }

    /// Fails if one of these positions, saved alone, would be refused now.
    pub fn check_positions(&self, positions: &[Position<'_>]) -> Result<()> {
        let conditions = Conditions::of(&self.state, positions)?;
        conditions.check(&self.state, &self.sequencer, &lock(&self.overlay).pending, false)
    }

    /// The record of an undecided transaction, which need not be acknowledged yet.
    pub fn prepared(&self, offset: LogOffset) -> Result<Record> {
        let log = self.log();
        log.offsets.check_epoch()?;
        lock(&self.overlay).undecided.check(offset)?;
        log.await_readable(offset.0)?;
        Cursor::default().at(&log.segments, offset.0)?.record()
    }

    /// As [`prepared`](Self::prepared), for a task.
    pub async fn prepared_async(&self, offset: LogOffset) -> Result<Record> {
        let offsets = &self.log().offsets;
        offsets.check_epoch()?;
        lock(&self.overlay).undecided.check(offset)?;
        self.log().await_readable_async(offset.0).await?;
        self.prepared(offset)
    }

    fn log(&self) -> &Log {
        self.state.log()
    }

    fn attempt(&self, batch: Batch<'_>) -> Result<Attempt> {
        match batch {
            Batch::Messages(messages, []) if messages.iter().all(is_plain) => {
                self.sequencer.try_append(&self.pack(messages).apply(messages))
            }
            _ => self.attempt_checked(batch),
        }
    }

    fn pack(&self, messages: &[Message<'_>]) -> Packed {
        Packed::new(self.state.topics(), messages, self.sequencer.max_body())
    }

    fn attempt_checked(&self, batch: Batch<'_>) -> Result<Attempt> {
        match batch {
            Batch::Messages(messages, []) if !messages.iter().any(has_state) => {
                self.try_transaction(messages)
            }
            Batch::Messages(messages, positions) => self.try_messages(messages, positions),
            Batch::Changes(changes) => self.try_changes(self.lock()?, None, changes),
            Batch::Cancel(id) => {
                let overlay = self.lock()?;
                let timer =
                    overlay.pending.timer_by_id(&self.state.tables(), id.0).ok_or_else(|| not_waiting(id))?;
                self.try_changes(overlay, None, &[Change::TimerCancelled { at: timer.at }])
            }
            Batch::EndTimer(timer, message) => {
                let overlay = self.lock_while_waiting(timer)?;
                let is_deleted = |topic: &str| {
                    overlay.pending.deletes(topic, timer.id)
                        || self.state.topics().is_deleted(topic, timer.id)
                };
                let message = message.filter(|message| !is_deleted(message.topic));
                self.try_changes(overlay, message, &[Change::TimerDone { at: timer.at }])
            }
            Batch::MoveTimer(timer, message) => {
                let moved = Change::Timer { due_ms: timer.due_ms, id: Some(timer.id), message };
                self.try_changes(
                    self.lock_while_waiting(timer)?,
                    None,
                    &[Change::TimerDone { at: timer.at }, moved],
                )
            }
            Batch::MoveRows(before) => self.try_moving_rows(before),
            Batch::Roll(end) => {
                let body = state::encode(&[Change::Rolled { last: self.log().offsets.written().get() }]);
                self.sequencer.try_append_from(&[state::message(&body)], end)
            }
            #[cfg(feature = "replication")]
            Batch::Note(note) => {
                self.sequencer.try_append_for_owner(&state::message(&state::encode(&[Change::Note(note)])))
            }
            Batch::Copy(run) => self.try_copy(run),
        }
    }

    fn try_transaction(&self, messages: &[Message<'_>]) -> Result<Attempt> {
        let [message] = messages else {
            return Err(Error::invalid("a batch cannot hold a message of a transaction"));
        };
        let packed = self.pack(messages);
        let overlay = self.lock()?;
        overlay.undecided.check_decision(message.transaction)?;
        self.try_records(overlay, &packed.apply(messages))
    }

    fn try_messages(&self, messages: &[Message<'_>], positions: &[Position<'_>]) -> Result<Attempt> {
        self.log().offsets.check_epoch()?;
        let now_ms = self.clock.now_ms();
        let packed = self.pack(messages);
        let stored = packed.apply(messages);
        let records = Records::new(
            &self.sequencer,
            messages,
            &stored,
            positions,
            now_ms,
            self.delivers.then_some(now_ms),
        )?;
        let conditions = Conditions::of(&self.state, positions)?;
        if let Some(stalled) = self.sequencer.oversize() {
            return Ok(stalled);
        }
        let overlay = match records.number {
            None => self.lock()?,
            Some((producer, sequence, digest)) => match self.lock_with_number(producer, sequence)? {
                (overlay, None) => overlay,
                (overlay, Some(first)) => {
                    self.log().offsets.check()?;
                    check_retry(&self.state, &overlay.pending, messages, digest, first)?;
                    return Ok(Attempt::Appended(receipt_of(&self.state, &self.sequencer, first)));
                }
            },
        };
        conditions.check(&self.state, &self.sequencer, &overlay.pending, !messages.is_empty())?;
        let attempt = self.try_records(overlay, &records.to_messages())?;
        if matches!(attempt, Attempt::Appended(_)) {
            positions.iter().for_each(|position| position.note_accepted());
        }
        Ok(attempt)
    }

    fn try_moving_rows(&self, before: u64) -> Result<Attempt> {
        let max_len = self.sequencer.max_append().saturating_sub(state::OVERHEAD).min(MAX_ROWS_LEN);
        let mut overlay = self.lock()?;
        let tables = self.state.tables();
        overlay.pending.prune(&tables);
        let body = tables.rewrite_before(before, max_len, |row| !overlay.pending.alters(row));
        drop(tables);
        if body.is_empty() {
            return Err(Error::new(ErrorKind::Conflict, "each row has a change pending"));
        }
        self.try_records(overlay, &[state::message(&body)])
    }

    fn try_copy(&self, run: &Run<'_>) -> Result<Attempt> {
        let mut overlay = lock(&self.overlay);
        let attempt = self.sequencer.try_copy(run)?;
        if matches!(attempt, Attempt::Stalled(_)) {
            return Ok(attempt);
        }
        let first_at = |offset: u64| {
            FirstRecord::of(
                run.records[run.records.binary_search_by_key(&offset, |view| view.offset()).ok()?],
            )
        };
        let noted = run.records.iter().try_for_each(|&view| overlay.note(&self.state, view, first_at));
        self.announce(overlay, &attempt);
        noted.map(|()| attempt)
    }

    /// Tries to append a state record with these changes, after a message if there is one.
    fn try_changes(
        &self,
        overlay: MutexGuard<'_, Overlay>,
        message: Option<&Message<'_>>,
        changes: &[Change<'_>],
    ) -> Result<Attempt> {
        let body = state::encode(changes);
        let records: Vec<Message<'_>> = message.cloned().into_iter().chain([state::message(&body)]).collect();
        self.try_records(overlay, &records)
    }

    fn try_records(&self, mut overlay: MutexGuard<'_, Overlay>, records: &[Message<'_>]) -> Result<Attempt> {
        self.place(&mut overlay, records).inspect(|attempt| self.announce(overlay, attempt))
    }

    /// Tries the sequencer, and notes what the records will do. The state records must be the last of them.
    fn place(&self, overlay: &mut Overlay, records: &[Message<'_>]) -> Result<Attempt> {
        let attempt = self.sequencer.try_append_without_waking(records)?;
        let Attempt::Appended(receipt) = attempt else { return Ok(attempt) };
        overlay.undecided.note(receipt.offset.0, records[0].transaction);
        let state_records = &records[records.partition_point(|record| !record.is_state)..];
        let len_of =
            |index: usize| self.sequencer.record_len(&state_records[index], index + 1 < state_records.len());
        let first = FirstRecord { queue_offset: receipt.queue_offset.map(|offset| offset.0) };
        let mut at = receipt.end.0 - (0..state_records.len()).map(len_of).sum::<u64>();
        for (index, record) in state_records.iter().enumerate() {
            let place = Place { at, end: at + len_of(index), store_ms: receipt.store_ms };
            at = place.end;
            overlay.note_changes(&self.state, record.body, place, |_| Some(first))?;
        }
        Ok(attempt)
    }

    /// Wakes those who wait for an append. A reader's waker may call the store, so the lock is released first.
    fn announce(&self, mut overlay: MutexGuard<'_, Overlay>, attempt: &Attempt) {
        let stale = std::mem::take(&mut overlay.watchers.to_wake);
        drop(overlay);
        stale.iter().for_each(|watcher| watcher.changes.bump());
        self.sequencer.announce(attempt);
    }

    fn lock(&self) -> Result<MutexGuard<'_, Overlay>> {
        self.log().offsets.check_epoch()?;
        Ok(lock(&self.overlay))
    }

    fn lock_while_waiting(&self, timer: Timer) -> Result<MutexGuard<'_, Overlay>> {
        let overlay = self.lock()?;
        let waiting = overlay.pending.timer_at(&self.state.tables(), timer.at);
        waiting.map(|_| overlay).ok_or_else(|| Error::new(ErrorKind::Conflict, "the timer has ended"))
    }

    /// Also gives the append that has this number already. The index is searched outside the lock.
    fn lock_with_number(
        &self,
        producer: &str,
        sequence: u64,
    ) -> Result<(MutexGuard<'_, Overlay>, Option<NumberedAppend>)> {
        let mut recalled = Vec::new();
        let mut searched_before = 0;
        loop {
            let overlay = self.lock()?;
            let tables = self.state.tables();
            let forgotten_before = tables.producers.forgotten_before();
            if forgotten_before <= searched_before || tables.producers.last_sequence(producer).is_some() {
                let first = overlay.pending.numbered(&tables, producer, sequence, &recalled)?;
                return Ok((overlay, first));
            }
            drop((tables, overlay));
            recalled = self.state.recall(producer, sequence)?;
            searched_before = forgotten_before;
        }
    }

    /// Whether recovery could not get as far as this append yet. If so, it asks for the sync that will change that.
    #[inline(always)]
    fn awaits_voucher(&self, receipt: &Receipt) -> bool {
        let offsets = &self.log().offsets;
        let awaits = offsets.unsalted_end() > offsets.durable().get();
        if awaits {
            offsets.requested().advance(receipt.end.0);
        }
        awaits
    }
}

#[inline]
fn is_plain(message: &Message<'_>) -> bool {
    !has_state(message) && message.transaction == Transaction::None
}

fn has_state(message: &Message<'_>) -> bool {
    message.number.is_some() || message.deliver_at_ms.is_some()
}

fn not_waiting(offset: LogOffset) -> Error {
    let text = format!(
        "no message that was appended at log offset {offset} is waiting; it may have been delivered or cancelled"
    );
    Error::new(ErrorKind::NotFound, text).at(offset.0)
}
