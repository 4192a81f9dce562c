//! Listing dead letters, and putting them back. The group's own jobs in its dead-letter topic say which are still there.

use super::board::{Board, LaneId};
use super::copies;
use super::work_queue::WorkQueue;
use crate::format::jobs::{Phase, Row};
use crate::format::properties::RETRY_TOPIC;
use crate::state::State;
use crate::state::tables::QueueJobs;
use crate::{Error, ErrorKind, Message, QueueOffset, Record, Result, Start, Store, Ticket};

/// A job that has used up its attempts. From [`WorkQueue::dead_letters`].
#[derive(Clone, Debug)]
pub struct DeadLetter(Record);

impl DeadLetter {
    /// A copy of the job's message, in the topic `%DLQ%GROUP`.
    pub fn record(&self) -> &Record {
        &self.0
    }

    /// Why its last attempt failed. `None` if a network client has given up on it, since those do not say.
    pub fn error(&self) -> Option<&str> {
        self.0.property(copies::ERROR)
    }

    /// How often it was tried.
    pub fn attempts(&self) -> u32 {
        self.0.redeliveries().max(0) as u32
    }
}

impl Store {
    /// A group's jobs in a queue that has expired before `start`, as the tables have them.
    pub(super) fn jobs_in(&self, group: &str, topic: &str, queue: u32, start: u64) -> Result<QueueJobs> {
        let state = self.source().state();
        let position = state.position(group, topic, queue)?.unwrap_or(0);
        let stored =
            state.tables().jobs.get(group, topic, queue).filter(|jobs| jobs.holds(position, start)).cloned();
        Ok(stored.unwrap_or(QueueJobs::at(position)))
    }
}

impl WorkQueue {
    /// The dead letters of this group and topic that have been neither put back nor discarded, oldest first.
    ///
    /// # Errors
    /// As a [`Reader`](crate::Reader). The list ends after an error.
    pub fn dead_letters(&self) -> Result<impl Iterator<Item = Result<DeadLetter>> + use<>> {
        let group = &self.engine.names.group;
        let topic = copies::dead_letter_topic(group);
        let mut queues = Vec::new();
        for queue in self.store.queues()?.into_iter().filter(|queue| queue.topic == topic) {
            let jobs = self.store.jobs_in(group, &topic, queue.queue, queue.min_offset.0)?;
            let from = QueueOffset(jobs.progress.position).clamp(queue.min_offset, queue.max_offset);
            queues.push((self.store.reader(&topic, queue.queue, Start::At(from))?, jobs));
        }
        let this = self.clone();
        Ok(std::iter::from_fn(move || {
            loop {
                let (reader, jobs) = queues.first_mut()?;
                match reader.try_next() {
                    Ok(Some(record)) if this.owns(&record) && is_left(jobs, record.queue_offset().0) => {
                        return Some(Ok(DeadLetter(record)));
                    }
                    Ok(Some(_)) => {}
                    Ok(None) => drop(queues.remove(0)),
                    Err(error) => {
                        queues.clear();
                        return Some(Err(error));
                    }
                }
            }
        }))
    }

    /// Makes a dead letter a new job of this group, with all its attempts. Other groups do not get it again.
    ///
    /// # Errors
    /// [`Conflict`](ErrorKind::Conflict) if it has been put back or discarded already, and
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it is another work queue's. Otherwise as [`Store::append`].
    pub fn put_back(&self, letter: &DeadLetter) -> Result<Ticket> {
        let names = &self.engine.names;
        self.remove(letter, &[copies::retry(&letter.0, &names.topics[1], &names.topics[0], &names.group)])
    }

    /// Gives a dead letter up, so that it is no longer listed or counted, and retention by consumption can pass it.
    ///
    /// # Errors
    /// As [`put_back`](Self::put_back).
    pub fn discard(&self, letter: &DeadLetter) -> Result<Ticket> {
        self.remove(letter, &[])
    }

    fn owns(&self, letter: &Record) -> bool {
        let names = &self.engine.names;
        letter.property(RETRY_TOPIC).is_some_and(|topic| names.topics.iter().any(|own| own == topic))
    }

    fn remove(&self, DeadLetter(letter): &DeadLetter, output: &[Message<'_>]) -> Result<Ticket> {
        let group = &self.engine.names.group;
        let is_here =
            self.store.read(letter.offset()).is_ok_and(|found| found.as_bytes() == letter.as_bytes());
        if letter.topic() != copies::dead_letter_topic(group) || !self.owns(letter) || !is_here {
            return Err(Error::invalid(
                "the dead letter has expired, or is of another group, topic or store",
            ));
        }
        let engine = self.store.engine(group, letter.topic())?;
        let engine = self.of_dead_letters.get_or_init(|| engine);
        let state = self.store.source().state();
        let attempt = || engine.try_change(output, |board| mark_done(board, state, letter));
        let ((), ticket) = engine.back_pressure().retry(attempt)?;
        // The letter is dealt with even if this fails, and the next one goes on with it.
        let tidy = || engine.try_change(&[], |board| pass_done(board, state, (0, letter.queue())));
        while let Ok(((), Some(_))) = engine.back_pressure().retry(tidy) {}
        ticket.ok_or_else(Error::closed)
    }
}

fn is_left(jobs: &QueueJobs, offset: u64) -> bool {
    jobs.rows.get(&offset).map_or(offset >= jobs.progress.next, |row| row.phase != Phase::Done)
}

/// Marks a message as done without a claim.
fn mark_done(board: &mut Board, state: &State, record: &Record) -> Result<()> {
    board.add_lanes(state)?;
    let id @ (lane, offset) = ((0, record.queue()), record.queue_offset().0);
    pass_gone(board, state, lane)?;
    let next = board.lane(lane).scanner.position();
    let untouched = Row::new(record.offset().0, None);
    match board.row(id) {
        Some(row) if row.phase != Phase::Done => {
            let left = board.finished(id, row);
            board.put(id, left, Some(row));
        }
        None if offset > next => board.put(id, Some(Row { phase: Phase::Done, ..untouched }), None),
        None if offset == next => {
            board.lane(lane).scanner.jump_to(next + 1);
            board.touch(lane, None);
            board.put(id, None, Some(untouched));
        }
        _ => {
            return Err(Error::new(
                ErrorKind::Conflict,
                "the dead letter has been put back or discarded already",
            ));
        }
    }
    Ok(())
}

/// Moves the group past the messages that have expired or been erased.
fn pass_gone(board: &mut Board, state: &State, lane: LaneId) -> Result<()> {
    let scanner = &mut board.lane(lane).scanner;
    let position = scanner.position();
    scanner.skip_expired(state)?;
    // Entries that have been read ahead may have been marked since.
    scanner.jump_to(scanner.position());
    scanner.peek(state)?;
    if scanner.position() > position {
        board.touch(lane, None);
    }
    Ok(())
}

/// Removes the rows of the messages that were done out of turn, as far as the group has got to them and a record has room.
fn pass_done(board: &mut Board, state: &State, lane: LaneId) -> Result<()> {
    board.add_lanes(state)?;
    while board.has_room() {
        pass_gone(board, state, lane)?;
        let own = board.lane(lane);
        let next = own.scanner.position();
        let is_spent =
            |&(&first, row): &(&u64, &Row)| first <= next && row.phase == Phase::Done && row.key.is_none();
        let Some((&first, _)) = own.rows.first_key_value().filter(is_spent) else { break };
        own.scanner.jump_to(next.max(first + 1));
        board.set((lane, first), None);
    }
    Ok(())
}
