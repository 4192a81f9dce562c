//! Appending state records, alone or together with messages, and applying them to the tables.
//!
//! The tables' lock is held from the check of an append to its effect. So a number is used once, and a timer is
//! delivered or cancelled once. Like the sequencer, the `try_` calls here never wait.

use std::sync::{Arc, MutexGuard};

use super::Derived;
use super::numbered::{digest, producer_key};
use super::position_files::FilePosition;
use super::positions::later_position;
use super::tables::{FirstRecord, Place, Tables};
use crate::clock::Clock;
use crate::format::snapshot::Timer;
use crate::format::state::{self, Change, Content, NumberedAppend};
use crate::format::{encode, names};
use crate::log::{Attempt, Cursor, Record, Run, Sequencer, Stall};
use crate::sync::Watermark;
use crate::{
    Error, ErrorKind, LogOffset, Message, MessageId, Options, Position, QueueOffset, Receipt, Result,
    Transaction,
};

#[derive(Debug)]
pub struct TableWriter {
    derived: Arc<Derived>,
    sequencer: Arc<Sequencer>,
    clock: Clock,
    /// Whether a timed message whose time has passed goes straight to its queue.
    delivers: bool,
    /// Counts the times that the earliest timer has changed.
    timer_wakeups: Watermark,
}

/// What is known of a producer's number.
enum Number<'a> {
    /// It stays so while the tables are locked.
    New(MutexGuard<'a, Tables>),
    Used(NumberedAppend),
    /// The appends that could tell have not been dispatched.
    Unsure(Attempt),
}

impl TableWriter {
    pub fn new(derived: Arc<Derived>, sequencer: Arc<Sequencer>, options: &Options) -> Self {
        let clock = options.clock.clone();
        Self { derived, sequencer, clock, delivers: options.deliver_timed, timer_wakeups: Watermark::new(0) }
    }

    pub fn derived(&self) -> &Arc<Derived> {
        &self.derived
    }

    pub fn sequencer(&self) -> &Sequencer {
        &self.sequencer
    }

    pub fn timer_wakeups(&self) -> &Watermark {
        &self.timer_wakeups
    }

    /// Tries to append messages and positions as one. The messages that wait for a time follow the others, each in
    /// a state record. One more state record ends the append, if it has a number or positions.
    pub fn try_append(&self, messages: &[Message<'_>], positions: &[Position<'_>]) -> Result<Attempt> {
        self.derived.log().offsets.check_leads()?;
        let number = check_number(messages)?;
        let now_ms = self.clock.now_ms();
        let mut records = Vec::with_capacity(messages.len() + 1);
        let mut timers = Vec::new();
        for message in messages {
            check_combination(message)?;
            match message.deliver_at_ms.filter(|&due_ms| due_ms > now_ms || !self.delivers) {
                Some(due_ms) => timers.push(self.timer_body(message, due_ms, now_ms)?),
                None => records.push(message.clone()),
            }
        }
        records.extend(timers.iter().map(|body| state::message(body)));

        let mut body = Vec::new();
        for &position in positions {
            self.check_position(position)?;
            let Position { group, topic, queue, offset, .. } = position;
            Change::Position { group, topic, queue, position: offset.0, saved_at: None }.encode(&mut body);
        }
        let digest = number.map_or(0, |_| digest(messages));
        if let Some((producer, sequence)) = number {
            let back = records.iter().map(|record| self.sequencer.record_len(record, true)).sum();
            Change::Numbered { producer, sequence, back, content: Content::Digest(digest) }.encode(&mut body);
        }
        let key = number.map(|(producer, _)| producer_key(producer));
        if !body.is_empty() {
            records.push(key.iter().fold(state::message(&body), |record, key| record.key(key)));
        }
        if let Some(stalled) = self.sequencer.oversize() {
            return Ok(stalled);
        }

        let in_files = self.load_expected(positions)?;
        let tables = match number {
            None => self.derived.tables(),
            Some((producer, sequence)) => match self.look_up(producer, sequence)? {
                Number::New(tables) => tables,
                Number::Unsure(stalled) => return Ok(stalled),
                Number::Used(first) => {
                    self.derived.log().offsets.check()?;
                    self.derived.check_retry(messages, digest, first)?;
                    return Ok(Attempt::Appended(self.receipt(first)));
                }
            },
        };
        check_expected(&tables, &in_files, !messages.is_empty())?;
        let attempt = self.try_records(tables, &records)?;
        if matches!(attempt, Attempt::Appended(_)) {
            positions.iter().for_each(|position| position.note_accepted());
        }
        Ok(attempt)
    }

    /// Fails if one of these positions, saved alone, would not meet its condition now.
    pub fn check_expected(&self, positions: &[Position<'_>]) -> Result<()> {
        let in_files = self.load_expected(positions)?;
        check_expected(&self.derived.tables(), &in_files, false)
    }

    /// The conditional positions, each with what a read-only store has saved for it.
    fn load_expected<'a>(
        &self,
        positions: &[Position<'a>],
    ) -> Result<Vec<(Position<'a>, Option<FilePosition>)>> {
        let files = self.derived.position_files();
        let conditional = positions.iter().filter(|position| position.expected.is_some());
        conditional.map(|&it| Ok((it, files.load(it.group, it.topic, it.queue)?))).collect()
    }

    /// Finds out whether a producer has used a number. The index is searched outside the tables' lock.
    fn look_up(&self, producer: &str, sequence: u64) -> Result<Number<'_>> {
        let log = self.derived.log();
        let mut recalled = Vec::new();
        let mut searched_before = 0;
        loop {
            let tables = self.derived.tables();
            let forgotten_before = tables.producers.forgotten_before();
            if forgotten_before <= searched_before || tables.producers.last_sequence(producer).is_some() {
                let first = tables.producers.find(producer, sequence, &recalled)?;
                return Ok(first.map_or(Number::New(tables), Number::Used));
            }
            drop(tables);
            if log.visible().get() < forgotten_before {
                log.offsets.requested().advance(forgotten_before);
                return Ok(Number::Unsure(Attempt::Stalled(Stall::Unacknowledged(forgotten_before))));
            }
            self.derived.catch_up(forgotten_before)?;
            recalled = self.derived.recall(producer, sequence)?;
            searched_before = forgotten_before;
        }
    }

    /// Tries to append another log's records, and applies the state records among them.
    /// The caller must then advance `written`.
    pub fn try_copy(&self, run: &Run<'_>) -> Result<Attempt> {
        let mut tables = self.derived.tables();
        let attempt = self.sequencer.try_copy(run)?;
        if matches!(attempt, Attempt::Stalled(_)) {
            return Ok(attempt);
        }
        let next_due_ms = tables.timers.next_due_ms();
        let first_at = |offset: u64| {
            FirstRecord::of(
                run.records[run.records.binary_search_by_key(&offset, |view| view.offset()).ok()?],
            )
        };
        for &view in run.records.iter().filter(|&&view| state::is_state(view)) {
            tables.apply(view.body(), Place::of(view), first_at)?;
        }
        if tables.timers.next_due_ms() != next_due_ms {
            self.timer_wakeups.bump();
        }
        Ok(attempt)
    }

    /// Tries to append one change.
    pub fn try_change(&self, change: Change<'_>) -> Result<Attempt> {
        self.try_records(self.derived.tables(), &[state::message(&state::encode(&[change]))])
    }

    /// Tries to cancel the waiting message that was appended at this offset.
    pub fn try_cancel(&self, id: LogOffset) -> Result<Attempt> {
        self.derived.log().offsets.check_leads()?;
        let tables = self.derived.tables();
        let timer = tables.timers.by_id(id.0).ok_or_else(|| not_waiting(id.0))?;
        let body = state::encode(&[Change::TimerCancelled { at: timer.at }]);
        self.try_records(tables, &[state::message(&body)])
    }

    /// Ends a timer, in one append with its `delivery` if there is one. It does nothing if the timer has ended.
    pub fn end_timer(&self, timer: Timer, delivery: Option<Message<'_>>) -> Result<()> {
        let body = state::encode(&[Change::TimerDone { at: timer.at }]);
        let records: Vec<Message<'_>> = delivery.into_iter().chain([state::message(&body)]).collect();
        self.append_while_waiting(timer, &records)
    }

    /// A timer's state record, which need not be acknowledged yet.
    pub fn timer_record(&self, timer: Timer) -> Result<Record> {
        let log = self.derived.log();
        log.await_readable(timer.at)?;
        Cursor::default().at(&log.segments, timer.at)?.record()
    }

    /// Writes again all entries whose records lie before a log offset, so that retention can delete those.
    pub fn rewrite_before(&self, offset: u64) -> Result<()> {
        let max_len = self.sequencer.max_append().saturating_sub(state::OVERHEAD).min(1 << 20);
        while !self.derived.tables().rewrite_before(offset, 0).is_empty() {
            self.sequencer.back_pressure().retry(|| {
                let tables = self.derived.tables();
                let body = tables.rewrite_before(offset, max_len);
                self.try_records(tables, &[state::message(&body)])
            })?;
        }
        let mut from = 0;
        while let Some(timer) = self.next_timer(from).filter(|timer| timer.at < offset) {
            self.rewrite_timer(timer)?;
            from = timer.at + 1;
        }
        Ok(())
    }

    /// The first timer whose record is at or after a log offset.
    pub fn next_timer(&self, from: u64) -> Option<Timer> {
        self.derived.tables().timers.iter_from(from).next()
    }

    /// Closes the segment that starts at `start` although it is not full, unless it has been closed meanwhile.
    pub fn roll(&self, start: u64) -> Result<()> {
        let log = self.derived.log();
        let end = start + log.segments.size();
        let max_append = self.sequencer.max_append();
        let is_recycled = log.segments.get(start).is_some_and(|file| file.is_recycled());
        // The rest of a recycled segment must be overwritten, and one append can do only so much of that.
        while is_recycled && log.offsets.written().get() + (max_append as u64) < end {
            let zeros = vec![0; max_append.saturating_sub(state::OVERHEAD)];
            self.sequencer.back_pressure().retry(|| self.try_change(Change::Padding(&zeros)))?;
        }
        let body = state::encode(&[Change::Rolled { last: log.offsets.written().get() }]);
        // This record changes no table, so it need not be applied.
        let attempt = || self.sequencer.try_append_from(&[state::message(&body)], end);
        self.sequencer.back_pressure().retry(attempt).map(drop)
    }

    fn rewrite_timer(&self, timer: Timer) -> Result<()> {
        self.derived.log().offsets.check_leads()?;
        let Timer { at, id, due_ms, .. } = timer;
        let record = self.timer_record(timer)?;
        let Some(waiting) = state::waiting_message(record.view()) else { return self.end_timer(timer, None) };
        let moved = Change::Timer { due_ms, id: Some(id), message: waiting.bytes() };
        let body = state::encode(&[Change::TimerDone { at }, moved]);
        self.append_while_waiting(timer, &[state::message(&body)])
    }

    fn append_while_waiting(&self, timer: Timer, records: &[Message<'_>]) -> Result<()> {
        let appended = self.sequencer.back_pressure().retry(|| {
            let tables = self.derived.tables();
            tables
                .timers
                .at(timer.at)
                .ok_or_else(|| Error::new(ErrorKind::Conflict, "the timer has ended"))?;
            self.try_records(tables, records)
        });
        match appended {
            Err(error) if error.kind() != ErrorKind::Conflict => Err(error),
            _ => Ok(()),
        }
    }

    /// Tries the sequencer, and applies the state records, which must be the last of `records`.
    fn try_records(&self, mut tables: MutexGuard<'_, Tables>, records: &[Message<'_>]) -> Result<Attempt> {
        let attempt = self.sequencer.try_append_without_waking(records)?;
        let Attempt::Appended(receipt) = attempt else { return Ok(attempt) };
        let applied = self.apply(&mut tables, records, receipt);
        // A reader's waker may call the store.
        drop(tables);
        self.derived.log().offsets.written().advance(receipt.end.0);
        applied.map(|()| attempt)
    }

    fn apply(&self, tables: &mut Tables, records: &[Message<'_>], receipt: Receipt) -> Result<()> {
        let state_records = &records[records.partition_point(|record| !record.is_state)..];
        let len_of =
            |index: usize| self.sequencer.record_len(&state_records[index], index + 1 < state_records.len());
        let next_due_ms = tables.timers.next_due_ms();
        let first = FirstRecord { queue_offset: receipt.queue_offset.map(|offset| offset.0) };
        let mut at = receipt.end.0 - (0..state_records.len()).map(len_of).sum::<u64>();
        for (index, record) in state_records.iter().enumerate() {
            let place = Place { at, end: at + len_of(index), store_ms: receipt.store_ms };
            tables.apply(record.body, place, |_| Some(first))?;
            at = place.end;
        }
        if tables.timers.next_due_ms() != next_due_ms {
            self.timer_wakeups.bump();
        }
        Ok(())
    }

    /// The body of the state record in which a message waits.
    fn timer_body(&self, message: &Message<'_>, due_ms: i64, now_ms: i64) -> Result<Vec<u8>> {
        let record = self.sequencer.encode_apart(message, now_ms)?;
        let limit = self.sequencer.max_append().saturating_sub(state::OVERHEAD);
        if record.len() > limit {
            return Err(Error::invalid(format!(
                "the timed message takes {} bytes; the segment size and the maximum message size allow {limit}",
                record.len()
            )));
        }
        Ok(state::encode(&[Change::Timer { due_ms, id: None, message: &record }]))
    }

    /// Fails unless a position has legal names, and is not past its queue's end.
    pub fn check_position(&self, position: Position<'_>) -> Result<()> {
        let Position { group, topic, queue, offset: QueueOffset(position), .. } = position;
        names::check_position(group, topic, queue)?;
        // A queue's end only grows, so this still holds when the position is appended.
        let end = self.sequencer.queue_end(topic, queue);
        if position <= end {
            return Ok(());
        }
        let log_start = self.derived.log().segments.start();
        let bounds = self.derived.queue(topic, queue).map(|queue| queue.bounds(log_start)).transpose()?;
        Err(Error::out_of_range(topic, queue, position, bounds.map_or(0, |bounds| bounds.start)..end))
    }

    fn receipt(&self, append: NumberedAppend) -> Receipt {
        // Another node may have led when it was stored, and an id names that one.
        let log = self.derived.log();
        let mut cursor = Cursor::default();
        let is_visible = append.offset < log.visible().get();
        let stored = is_visible.then(|| cursor.at(&log.segments, append.offset).ok()).flatten();
        let store_host = stored.map_or(self.sequencer.store_host(), |found| found.view.store_host());
        // Format 2 has the queue offset 0 for a timed message.
        let is_timed = stored.is_some_and(|found| state::is_state(found.view));
        Receipt {
            offset: LogOffset(append.offset),
            end: LogOffset(append.offset + u64::from(append.len)),
            queue_offset: append.queue_offset.filter(|_| !is_timed).map(QueueOffset),
            id: MessageId::new(store_host, append.offset),
            store_ms: append.store_ms,
        }
    }
}

/// The producer and the sequence number of an append, which only its first message may have.
fn check_number<'a>(messages: &[Message<'a>]) -> Result<Option<(&'a str, u64)>> {
    if messages.iter().skip(1).any(|message| message.number.is_some()) {
        return Err(Error::invalid(
            "only the first message may be numbered, and its number stands for the whole append",
        ));
    }
    // A retry must be refused for the same faults as a first attempt, although it is not written.
    let Some(first) = messages.first().filter(|first| first.number.is_some()) else { return Ok(None) };
    encode::validate(first, u64::MAX)?;
    Ok(first.number)
}

fn check_expected(
    tables: &Tables,
    positions: &[(Position<'_>, Option<FilePosition>)],
    has_output: bool,
) -> Result<()> {
    positions.iter().try_for_each(|&(position, in_file)| {
        let in_log = tables.positions.get(position.group, position.topic, position.queue);
        position.check_expected(later_position(in_log, in_file), has_output)
    })
}

fn check_combination(message: &Message<'_>) -> Result<()> {
    if message.transaction != Transaction::None {
        return Err(Error::invalid(
            "a message of a transaction cannot be numbered or timed, or be appended with other messages or positions",
        ));
    }
    Ok(())
}

fn not_waiting(offset: u64) -> Error {
    let text = format!(
        "no message that was appended at log offset {offset} is waiting; it may have been delivered or cancelled"
    );
    Error::new(ErrorKind::NotFound, text).at(offset)
}
