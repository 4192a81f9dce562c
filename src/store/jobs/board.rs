//! One group's unfinished jobs in one topic, as far as the log is written, and what of that is still to be appended.
//!
//! There are two kinds of change. One that only notes what has been read, as [`Board::set`] does, is true whether or not it
//! is appended, and stays unsaved until it is. One that claims or ends a job is made with [`Board::put`], and is taken back
//! if its append is refused.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use super::chains::{Cached, Chains};
use crate::format::jobs::{HEADER_LEN, Phase, Progress, ROW_LEN, Row, digest};
use crate::format::state::Change;
use crate::state::State;
use crate::state::queue::Queue;
use crate::state::tables::QueueJobs;
use crate::store::read::{Scanner, live_offsets};
use crate::store::write::Watcher;
use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

/// A queue: the index of its topic among the watcher's, and its id.
pub type LaneId = (u8, u32);
/// With a queue offset.
pub type JobId = (LaneId, u64);

/// What a worker shows to prove that a job is still its own.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Lease {
    pub id: JobId,
    pub token: u32,
    pub until_ms: i64,
}

/// What becomes of a claimed job.
#[derive(Clone, Copy, Debug)]
pub enum Fate {
    Done,
    WaitsUntil(i64),
    HeldUntil(i64),
    /// It is as it was before the claim.
    Released,
}

/// The jobs of one queue.
#[derive(Debug)]
pub struct Lane {
    /// It stands at the first job that the group has not come to.
    pub scanner: Scanner,
    pub rows: BTreeMap<u64, Row>,
    pub chains: Chains,
    /// As [`Progress::behind`].
    pub behind: u64,
    pub has_position: bool,
    digest: u32,
    /// Whether the tables have rows that no longer hold.
    must_reset: bool,
}

impl Lane {
    pub fn position(&self) -> u64 {
        self.rows.keys().next().map_or(u64::MAX, |&first| first).min(self.scanner.position())
    }
}

#[derive(Debug)]
pub struct Board {
    pub names: Arc<Watcher>,
    pub lanes: BTreeMap<LaneId, Lane>,
    cached: Cached,
    /// How many queues of each topic have their lanes.
    known_queues: [usize; 3],
    /// The rows by when they need attention, and then by their log offsets. One that waits for its key's turn may be left out.
    pub due: BTreeSet<(i64, u64, JobId)>,
    /// The rows that have a key, by that and their log offsets.
    by_key: BTreeMap<(u32, u64), JobId>,
    pub row_count: usize,
    /// Whether a claim has found too many rows, and nothing has ended since.
    pub is_full: bool,
    /// The lanes that have changed, each with the offsets of its rows that have.
    unsaved: BTreeMap<LaneId, Vec<u64>>,
    /// The most that those take in a record.
    unsaved_len: usize,
    /// What they should not exceed.
    max_len: usize,
    /// Whether any of them must stay if the append is refused.
    has_notes: bool,
    /// The rows as they were before each `put`.
    undo: Vec<(JobId, Option<Row>)>,
}

impl Board {
    /// The tables must have all that the log says of these jobs. Changes are saved in records of about `max_len` bytes.
    pub fn load(state: &State, names: Arc<Watcher>, cached: Cached, max_len: usize) -> Result<Self> {
        let mut board = Self {
            names,
            cached,
            lanes: BTreeMap::new(),
            known_queues: [0; 3],
            due: BTreeSet::new(),
            by_key: BTreeMap::new(),
            row_count: 0,
            is_full: false,
            unsaved: BTreeMap::new(),
            unsaved_len: 0,
            max_len,
            has_notes: false,
            undo: Vec::new(),
        };
        // A position in this queue records that the group reads the topic, even before that has a message.
        state.queue_or_empty(&board.names.topics[0], 0);
        board.add_lanes(state).map(|()| board)
    }

    /// Adds a lane for each queue that has appeared.
    pub fn add_lanes(&mut self, state: &State) -> Result<()> {
        let names = Arc::clone(&self.names);
        for (index, topic) in names.topics.iter().enumerate() {
            let new_ids = lock(&state.topics().get_or_add(topic).queues)[self.known_queues[index]..].to_vec();
            for id in new_ids {
                self.add_lane(state, (index as u8, id), state.queue_or_empty(topic, id))?;
                self.known_queues[index] += 1;
            }
        }
        Ok(())
    }

    fn add_lane(&mut self, state: &State, id: LaneId, queue: Arc<Queue>) -> Result<()> {
        let start = live_offsets(state, &queue)?.start;
        let saved = state.position(&self.names.group, &queue.topic, queue.id)?;
        let position = saved.unwrap_or(start);
        let stored = state.tables().jobs.get(&self.names.group, &queue.topic, queue.id).cloned();
        let must_reset = stored.as_ref().is_some_and(|stored| !stored.holds(position, start));
        let QueueJobs { progress, rows } = stored.filter(|_| !must_reset).unwrap_or(QueueJobs::at(position));
        let mut chains = Chains::new(&self.cached);
        for (&offset, row) in &rows {
            self.index((id, offset), *row);
            if let Some(key) = row.key.filter(|_| progress.behind > 0) {
                chains.add_unknown(key, offset + 1);
            }
        }
        let scanner = Scanner::new(queue, progress.next);
        let has_position = saved.is_some();
        self.lanes.insert(
            id,
            Lane {
                digest: digest(rows.keys().copied()),
                scanner,
                rows,
                chains,
                behind: progress.behind,
                has_position,
                must_reset,
            },
        );
        Ok(())
    }

    /// `id` must have come from this board.
    pub fn lane(&mut self, id: LaneId) -> &mut Lane {
        self.lanes.get_mut(&id).expect("a board keeps its lanes")
    }

    pub fn row(&self, (lane, offset): JobId) -> Option<Row> {
        self.lanes.get(&lane)?.rows.get(&offset).copied()
    }

    pub fn has_keys(&self) -> bool {
        !self.by_key.is_empty()
    }

    /// The rows of a key, oldest first. A lane has one at most.
    pub fn of_key(&self, key: u32) -> impl Iterator<Item = JobId> {
        self.by_key.range((key, 0)..=(key, u64::MAX)).map(|(_, &id)| id)
    }

    /// Notes that a lane's progress has changed, and perhaps one of its rows.
    pub fn touch(&mut self, lane: LaneId, offset: Option<u64>) {
        self.has_notes = true;
        self.mark_unsaved(lane, offset);
    }

    /// Changes a row for good.
    pub fn set(&mut self, id: JobId, row: Option<Row>) {
        self.has_notes = true;
        self.replace(id, row);
    }

    /// Changes a row, if the next append succeeds. Otherwise it becomes `before`.
    pub fn put(&mut self, id: JobId, row: Option<Row>, before: Option<Row>) {
        self.undo.push((id, before));
        self.replace(id, row);
    }

    /// What is left of a job's row once the job is done.
    pub fn finished(&mut self, id: JobId, row: Row) -> Option<Row> {
        let has_followers = row.key.is_some_and(|key| self.lane(id.0).chains.has(key));
        has_followers.then_some(Row { phase: Phase::Done, until_ms: 0, ..row })
    }

    /// Decides on a claimed job. Says whether that may give a waiting worker something to do.
    pub fn settle(&mut self, lease: Lease, fate: Fate) -> Result<bool> {
        let is_held =
            |row: &Row| (row.phase, row.token, row.until_ms) == (Phase::Claimed, lease.token, lease.until_ms);
        let Some(row) = self.row(lease.id).filter(is_held) else {
            let (((topic, queue), offset), names) = (lease.id, &self.names);
            let text = format!(
                "the job at offset {offset} of queue {}/{queue} is not held under this lease; that has ended and the job has been \
                 taken since, or group {} has been moved",
                names.topics[usize::from(topic)],
                names.group
            );
            return Err(Error::new(ErrorKind::Conflict, text));
        };
        let new = match fate {
            Fate::Done => self.finished(lease.id, row),
            Fate::WaitsUntil(until_ms) => Some(Row { phase: Phase::Waiting, until_ms, ..row }),
            Fate::HeldUntil(until_ms) => Some(Row { until_ms, ..row }),
            Fate::Released => {
                Some(Row { attempts: row.attempts.saturating_sub(1), ..Row::new(row.at, row.key) })
            }
        };
        self.put(lease.id, new, Some(row));
        let is_sooner = new.is_some_and(|new| new.until_ms < row.until_ms);
        Ok(is_sooner || row.key.is_some() || self.is_full)
    }

    /// As [`settle`](Self::settle), for good. Says whether the lease held, and there was room.
    pub fn settle_unsaved(&mut self, lease: Lease, fate: Fate) -> bool {
        let is_settled = self.has_room() && self.settle(lease, fate).is_ok();
        self.undo.clear();
        self.has_notes |= is_settled;
        is_settled
    }

    /// Whether one more job surely fits the record.
    pub fn has_room(&self) -> bool {
        self.unsaved.is_empty() || self.unsaved_len + self.header_len() + 2 * ROW_LEN <= self.max_len
    }

    pub fn is_saved(&self) -> bool {
        self.unsaved.is_empty()
    }

    /// Has `append` try the unsaved changes. Without a `put` among them, those may take several calls.
    pub fn save<T>(&mut self, append: impl FnOnce(&[u8]) -> T, is_in: impl FnOnce(&T) -> bool) -> T {
        let mut body = Vec::new();
        let mut count = 0;
        for (id, offsets) in &self.unsaved {
            let len = body.len();
            self.encode(&self.lanes[id], offsets, &mut body);
            if body.len() > self.max_len && count > 0 && self.undo.is_empty() {
                body.truncate(len);
                break;
            }
            count += 1;
        }
        let outcome = append(&body);
        if !is_in(&outcome) {
            self.roll_back();
            return outcome;
        }
        self.undo.clear();
        for id in Vec::from_iter(self.unsaved.keys().copied().take(count)) {
            self.unsaved.remove(&id);
            self.lane(id).must_reset = false;
        }
        if self.unsaved.is_empty() {
            self.forget_unsaved();
        }
        outcome
    }

    /// Takes back each `put`.
    pub fn roll_back(&mut self) {
        while let Some((id, row)) = self.undo.pop() {
            self.replace(id, row);
        }
        if !self.has_notes {
            self.forget_unsaved();
        }
    }

    fn forget_unsaved(&mut self) {
        self.unsaved.clear();
        self.unsaved_len = 0;
        self.has_notes = false;
    }

    fn encode(&self, lane: &Lane, offsets: &[u64], out: &mut Vec<u8>) {
        let (group, topic, queue) = (&*self.names.group, &*lane.scanner.queue.topic, lane.scanner.queue.id);
        let position = lane.position();
        if lane.must_reset {
            Change::Position { group, topic, queue, position, saved_at: None }.encode(out);
        }
        let progress =
            Progress { position, next: lane.scanner.position(), digest: lane.digest, behind: lane.behind };
        let mut offsets = offsets.to_vec();
        offsets.sort_unstable();
        offsets.dedup();
        let rows = offsets.into_iter().map(|offset| (offset, lane.rows.get(&offset).copied())).collect();
        Change::Jobs { group, topic, queue, progress, rows }.encode(out);
    }

    /// The most that a lane takes in a record besides its rows. It may have to be reset first.
    fn header_len(&self) -> usize {
        2 * (HEADER_LEN + self.names.group.len() + self.names.topics[1].len())
    }

    fn mark_unsaved(&mut self, lane: LaneId, offset: Option<u64>) {
        if !self.unsaved.contains_key(&lane) {
            self.unsaved_len += self.header_len();
        }
        let offsets = self.unsaved.entry(lane).or_default();
        if let Some(offset) = offset.filter(|offset| offsets.last() != Some(offset)) {
            offsets.push(offset);
            self.unsaved_len += ROW_LEN;
        }
    }

    fn replace(&mut self, id: JobId, row: Option<Row>) {
        self.mark_unsaved(id.0, Some(id.1));
        let rows = &mut self.lane(id.0).rows;
        let old = match row {
            Some(row) => rows.insert(id.1, row),
            None => rows.remove(&id.1),
        };
        if old.is_some() != row.is_some() {
            self.lane(id.0).digest ^= digest([id.1]);
        }
        if let Some(old) = old {
            self.row_count -= 1;
            self.due.remove(&(old.until_ms, old.at, id));
            if let Some(key) = old.key {
                self.by_key.remove(&(key, old.at));
                let next = self.of_key(key).next().and_then(|next| Some((next, self.row(next)?)));
                self.due.extend(next.map(|(next, row)| (row.until_ms, row.at, next)));
            }
        }
        if let Some(row) = row {
            self.index(id, row);
        }
    }

    fn index(&mut self, id: JobId, row: Row) {
        self.row_count += 1;
        self.due.insert((row.until_ms, row.at, id));
        if let Some(key) = row.key {
            self.by_key.insert((key, row.at), id);
        }
    }
}
