//! Choosing the jobs for one claim: first those whose rows are due, and then new ones in the order of the log.

use std::cmp::Reverse;
use std::collections::BinaryHeap;
use std::hash::{BuildHasher, RandomState};
use std::time::Duration;

use super::board::{Board, JobId, LaneId, Lease};
use super::chains::{Successor, key_of};
use super::copies::is_retry_for;
use super::options::{WorkOptions, later_ms};
use crate::format::jobs::{Phase, Row};
use crate::log::Cursor;
use crate::state::State;
use crate::store::read::{Scanner, live_offsets};
use crate::{Error, ErrorKind, Record, Result};

/// The most rows that all work queues of a store may have.
const MAX_STORE_ROWS: usize = 1 << 19;
/// Each may have this many all the same, so that the others cannot stop it.
const LEAST_ROWS: usize = 32;
/// The board's lock is released after this many messages that give no job.
const MAX_SKIPS: usize = 2048;
/// A worker that waits looks for jobs that have expired no more often than this.
const SHORTEST_PAUSE: Duration = Duration::from_millis(10);

/// A job with its lease.
#[derive(Debug)]
pub struct Claimed {
    pub record: Record,
    pub lease: Lease,
    pub attempts: u32,
}

#[derive(Debug)]
pub enum Picked {
    Jobs(Vec<Claimed>),
    /// The lease of this job's last attempt has ended.
    Exhausted(Claimed),
    /// There may be jobs, and it is worth looking again at once.
    Again,
    /// There is no job until a message comes or this time. `refusal` is set if that is because of a limit.
    None {
        due_ms: Option<i64>,
        refusal: Option<Error>,
    },
}

/// How much one claim may take. Its last job may exceed the bytes.
#[derive(Clone, Copy, Debug)]
pub struct Amount {
    pub count: usize,
    pub bytes: usize,
}

pub struct Picker<'a> {
    board: &'a mut Board,
    state: &'a State,
    options: &'a WorkOptions,
    now_ms: i64,
    token: u32,
    left: Amount,
    skips: usize,
    jobs: Vec<Claimed>,
}

impl<'a> Picker<'a> {
    pub fn new(
        board: &'a mut Board,
        state: &'a State,
        options: &'a WorkOptions,
        amount: Amount,
        now_ms: i64,
    ) -> Self {
        // RocketMQ's handles hold the token as a positive `int`, and give the small ones meanings of their own.
        let token = RandomState::new().hash_one(now_ms) as u32 >> 1 | 1 << 10;
        Self { board, state, options, now_ms, token, left: amount, skips: 0, jobs: Vec::new() }
    }

    /// An error that follows some jobs is left for the next claim.
    pub fn pick(mut self, skips_backlog: bool) -> Result<Picked> {
        let otherwise = self.fill(skips_backlog);
        if self.jobs.is_empty() { otherwise } else { Ok(Picked::Jobs(self.jobs)) }
    }

    /// Returns what to say if it has found no job.
    fn fill(&mut self, skips_backlog: bool) -> Result<Picked> {
        // Every queue has all its messages before this, so those can be merged in the order of the log.
        let end = self.state.dispatched().get();
        self.board.add_lanes(self.state)?;
        if self.begin(skips_backlog) {
            return Ok(Picked::Again);
        }
        if self.left.count == 0 {
            return Ok(Picked::None { due_ms: None, refusal: None });
        }
        let expiry_ms = self.end_waits_of_expired()?;
        while self.goes_on()
            && let Some(&(_, _, id)) = self.board.due.first().filter(|first| first.0 <= self.now_ms)
        {
            if let Some(exhausted) = self.take_due(id)? {
                return Ok(Picked::Exhausted(exhausted));
            }
        }
        let refusal = self.take_new(end)?;
        self.board.is_full = refusal.is_some();
        let due_ms = self.board.due.first().map(|first| first.0);
        let has_more = !self.goes_on() || due_ms.is_some_and(|due_ms| due_ms <= self.now_ms);
        // Only then can a job that expires let another go ahead.
        let may_block = self.board.is_full || self.board.has_keys();
        let due_ms = due_ms.into_iter().chain(expiry_ms.filter(|_| may_block)).min();
        Ok(if has_more { Picked::Again } else { Picked::None { due_ms, refusal } })
    }

    fn goes_on(&self) -> bool {
        self.left.count > 0 && self.left.bytes > 0 && self.skips < MAX_SKIPS && self.board.has_room()
    }

    /// Gives a group that is new to the topic its positions, which hold retention back. Says whether it was new.
    fn begin(&mut self, skips_backlog: bool) -> bool {
        if self.board.lanes.range(..(1, 0)).any(|(_, lane)| lane.has_position) {
            return false;
        }
        for id in Vec::from_iter(self.board.lanes.keys().copied()) {
            let lane = self.board.lane(id);
            lane.has_position = true;
            if skips_backlog {
                let end = lane.scanner.queue.contents().end();
                lane.scanner.jump_to(end);
            }
            self.board.touch(id, None);
        }
        true
    }

    /// Makes the rows due that wait although their messages have expired, since they would hold up others until then. Returns
    /// when to look again, if a topic's own age may take more.
    fn end_waits_of_expired(&mut self) -> Result<Option<i64>> {
        let mut expired = Vec::new();
        let mut shortest_age = None;
        for (&id, lane) in self.board.lanes.iter().filter(|(_, lane)| !lane.rows.is_empty()) {
            let queue = &lane.scanner.queue;
            let rows = lane.rows.range(..live_offsets(self.state, queue)?.start);
            let waiting = rows.filter(|(_, row)| row.phase == Phase::Waiting && row.until_ms > self.now_ms);
            expired.extend(waiting.map(|(&offset, &row)| ((id, offset), row)).take(MAX_SKIPS));
            shortest_age = shortest_age.into_iter().chain(queue.shared.settings().retention_age).min();
        }
        for (id, row) in expired {
            if self.board.has_room() {
                self.board.set(id, Some(Row { until_ms: 0, ..row }));
            }
        }
        Ok(shortest_age.map(|age| later_ms(self.now_ms, (age / 8).max(SHORTEST_PAUSE))))
    }

    /// Deals with the first row that is due. Returns its job if that has used up its attempts.
    fn take_due(&mut self, id: JobId) -> Result<Option<Claimed>> {
        let row = self.board.row(id).expect("only rows are due");
        self.skips += 1;
        match (row.phase, row.key) {
            (Phase::Done, Some(key)) => self.pass_on(id, key)?,
            (Phase::Done, None) if id.1 < self.board.lane(id.0).scanner.position() => {
                self.board.set(id, None)
            }
            (Phase::Done, None) => _ = self.board.due.pop_first(),
            (_, Some(key)) if self.board.of_key(key).next() != Some(id) => _ = self.board.due.pop_first(),
            _ => match self.read(id, row)? {
                Some(record) if row.phase == Phase::Claimed && row.attempts >= self.options.max_attempts => {
                    let lease = Lease { id, token: row.token, until_ms: row.until_ms };
                    return Ok(Some(Claimed { record, lease, attempts: row.attempts }));
                }
                Some(record) if row.attempts > 0 || self.options.filter.matches(&record) => {
                    self.claim(id, row, record)
                }
                _ => {
                    let left = self.board.finished(id, row);
                    self.board.set(id, left);
                }
            },
        }
        Ok(None)
    }

    /// A row's message. `None` if retention, thinning or a repair has taken it, or its topic has been deleted.
    fn read(&mut self, (lane, offset): JobId, row: Row) -> Result<Option<Record>> {
        let segments = &self.state.log().segments;
        let mut cursor = Cursor::default();
        match cursor.at(segments, row.at) {
            Ok(found) if !found.view.is_filler() && !self.state.topics().is_hidden(found.view) => {
                return Ok(Some(found.record()?).filter(|record| !self.is_deleted(record)));
            }
            Err(error) if error.kind() != ErrorKind::NotFound => return Err(error),
            _ => self.warn_of_loss(lane, offset, 1),
        }
        Ok(None)
    }

    fn warn_of_loss(&mut self, lane: LaneId, offset: u64, count: u64) {
        let names = &self.board.names;
        let (group, topic, queue) = (&names.group, &names.topics[usize::from(lane.0)], lane.1);
        tracing::warn!(
            "group {group} had not finished {count} jobs from offset {offset} of queue {topic}/{queue}, which the log no longer has"
        );
    }

    /// Replaces the row of a job that is done with one for the next job of its key.
    fn pass_on(&mut self, id: JobId, key: u32) -> Result<()> {
        let lane = self.board.lane(id.0);
        match lane.chains.pop(key) {
            Successor::Unknown(from) => return self.read_again(id.0, from),
            Successor::Known((offset, at)) => {
                lane.behind = lane.behind.saturating_sub(1);
                self.board.set((id.0, offset), Some(Row::new(at, Some(key))));
            }
            // Those that have expired were never counted off.
            Successor::None if lane.rows.len() == 1 => lane.behind = 0,
            Successor::None => {}
        }
        self.board.set(id, None);
        Ok(())
    }

    /// Reads a stretch of what the group has passed, for the chains.
    fn read_again(&mut self, id: LaneId, from: u64) -> Result<()> {
        let own = &self.board.lane(id).scanner;
        let end = own.position();
        let mut scanner = Scanner::new(own.queue.clone(), from);
        scanner.skip_expired(self.state)?;
        let mut jobs = Vec::new();
        let stop = end.min(scanner.position() + MAX_SKIPS as u64 / 2);
        while scanner.position() < stop
            && let Some((offset, record)) = scanner.next(self.state)?
        {
            if offset < end && self.is_job(id, &record) {
                jobs.extend(key_of(&record).map(|key| (key, (offset, record.offset().0))));
            }
            self.skips += 1;
        }
        self.board.lane(id).chains.learn(from, scanner.position(), scanner.position() >= end, &jobs);
        Ok(())
    }

    /// Comes to the messages before the log offset `end`. Returns the limit that has stopped it, if one has.
    fn take_new(&mut self, end: u64) -> Result<Option<Error>> {
        let mut heads = BinaryHeap::new();
        for id in Vec::from_iter(self.board.lanes.keys().copied()) {
            if !self.goes_on() {
                return Ok(None);
            }
            heads.extend(self.head(id, end)?);
        }
        let others = self.state.tables().jobs.rows().saturating_sub(self.board.row_count);
        let limit = self.options.max_open.min(MAX_STORE_ROWS.saturating_sub(others).max(LEAST_ROWS));
        while self.goes_on()
            && let Some(Reverse((_, lane))) = heads.pop()
        {
            if self.board.row_count >= limit {
                return Ok(Some(self.refusal()));
            }
            self.skips += 1;
            let found = self.board.lane(lane).scanner.next(self.state)?;
            self.board.touch(lane, None);
            if let Some((offset, record)) = found {
                self.come_to((lane, offset), record);
            }
            let next = self.board.lane(lane).scanner.peek(self.state)?;
            heads.extend(next.filter(|&at| at < end).map(|at| Reverse((at, lane))));
        }
        Ok(None)
    }

    /// The log offset of a lane's next message, if that lies before `end`.
    fn head(&mut self, id: LaneId, end: u64) -> Result<Option<Reverse<(u64, LaneId)>>> {
        let scanner = &mut self.board.lane(id).scanner;
        let position = scanner.position();
        let expired = scanner.skip_expired(self.state)?;
        let next = scanner.peek(self.state)?;
        let is_loss = expired > 0 && !scanner.queue.shared.settings().compact;
        if scanner.position() > position {
            self.board.touch(id, None);
        }
        if is_loss {
            self.warn_of_loss(id, position, expired);
        }
        Ok(next.filter(|&at| at < end).map(|at| Reverse((at, id))))
    }

    /// Deals with a message that a lane's scanner has just passed.
    fn come_to(&mut self, id: JobId, record: Record) {
        if self.board.row(id).is_some() {
            // It was marked as done beforehand.
            return self.board.set(id, None);
        }
        if !self.is_job(id.0, &record) {
            return;
        }
        let at = record.offset().0;
        let key = if self.options.ordered || self.board.has_keys() { key_of(&record) } else { None };
        let in_lane = key.and_then(|key| self.board.of_key(key).find(|other| other.0 == id.0));
        if let Some((key, first)) = key.zip(in_lane) {
            let lane = self.board.lane(id.0);
            lane.chains.push(key, (id.1, at));
            lane.behind += 1;
            // The row is stated again, so that its last record follows every job that it stands for.
            return self.board.touch(id.0, Some(first.1));
        }
        if !self.options.filter.matches(&record) {
            return;
        }
        let row = Row::new(at, key.filter(|_| self.options.ordered));
        if row.key.is_some_and(|key| self.board.of_key(key).next().is_some()) {
            self.board.set(id, Some(row));
        } else {
            self.claim(id, row, record);
        }
    }

    fn is_job(&self, (topic, _): LaneId, record: &Record) -> bool {
        topic == 0 || (is_retry_for(record, &self.board.names.group) && !self.is_deleted(record))
    }

    /// A job that was put back is deleted with the topic that it came from.
    fn is_deleted(&self, record: &Record) -> bool {
        self.state.topics().is_deleted(&self.board.names.topics[0], record.offset().0)
    }

    fn claim(&mut self, id: JobId, row: Row, record: Record) {
        let lease = Lease { id, token: self.token, until_ms: later_ms(self.now_ms, self.options.lease) };
        let attempts = row.attempts.saturating_add(1);
        let claimed =
            Row { phase: Phase::Claimed, until_ms: lease.until_ms, attempts, token: lease.token, ..row };
        self.board.put(id, Some(claimed), Some(row));
        self.skips -= 1;
        self.left.count -= 1;
        self.left.bytes = self.left.bytes.saturating_sub(record.as_bytes().len());
        self.jobs.push(Claimed { record, lease, attempts });
    }

    fn refusal(&self) -> Error {
        let text = if self.board.row_count >= self.options.max_open {
            let (names, count) = (&self.board.names, self.board.row_count);
            format!("group {} has {count} unfinished jobs of topic {}", names.group, names.topics[0])
        } else {
            format!("the store's work queues have {MAX_STORE_ROWS} unfinished jobs")
        };
        Error::new(
            ErrorKind::WouldBlock,
            text + ", which is the limit; no new one is handed out until some are done",
        )
    }
}
