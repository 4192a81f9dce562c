//! Deciding for each record whether it must stay.
//!
//! Invariant: a rebuild from the thinned log ends in the same state, whichever of its segments have been thinned. So a record
//! that ends another stays for as long as that is there: a decision, a timer's end, and the deletion of a key.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::Arc;

use foldhash::{HashMap, HashSet};

use crate::format::entry::Entry;
use crate::format::index::key_hash;
use crate::format::origin;
use crate::format::properties;
use crate::format::record::View;
use crate::format::state::{self, Change};
use crate::format::thinning::{Progress, Thinning};
use crate::log::{Cursor, QueueMap};
use crate::state::index::Query;
use crate::state::queue::Queue;
use crate::state::{State, tables};
use crate::{ErrorKind, Result, Transaction};

/// How many entries are read at a time.
const READ_AHEAD: u64 = 256;

/// What may go.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Scope {
    Everything,
    /// All state records stay, but those of erased messages. So a copy of the log that is a little behind can still follow.
    Messages,
    /// Likewise, for a copy that is made from the first segment to the last, while the store goes on.
    Backup,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fate {
    /// A message that stays, or a record that goes with one.
    Live,
    /// Another record that stays.
    Held,
    /// A stub takes its place.
    Stub,
    Dead,
}

/// What was needed at one moment. Whatever was needless then stays so.
pub struct Needs<'a> {
    state: &'a State,
    pub scope: Scope,
    pub thinning: Thinning,
    undecided: BTreeSet<u64>,
    /// For each topic, the log offset before which it is erased.
    erasures: HashMap<String, u64>,
    /// The log offsets of the rows' last records.
    rows: HashSet<u64>,
    restated_before: u64,
    /// For each group, the queues in which it has unfinished jobs, with the log offset of the first.
    first_jobs: HashMap<String, QueueMap<u64>>,
    queues: QueueMap<QueueNeeds>,
    /// The timers and prepared records that stay in the copy, in order. The log has those before `copy_start`.
    begun: Vec<u64>,
    copy_start: u64,
    /// The log offset of the last message or timer that stays.
    last_kept: Option<u64>,
    /// The copies of erased messages that have been met, whose queues still list them.
    erased_entries: Vec<(Arc<Queue>, u64)>,
}

struct QueueNeeds {
    queue: Option<Arc<Queue>>,
    progress: Progress,
    deleted_before: u64,
    /// The offset before which its records that no queue lists have expired.
    unlisted_before: u64,
    /// The queue's end, when its first record was met.
    end: u64,
    /// Some entries, and the queue offset of the first.
    entries: (u64, Vec<Entry>),
}

impl<'a> Needs<'a> {
    /// The segments to survey must have been dispatched, and `undecided` must be as of their end or later.
    pub fn new(state: &'a State, scope: Scope, thinning: Thinning, undecided: BTreeSet<u64>) -> Self {
        let tables = state.tables();
        let mut first_jobs: HashMap<String, QueueMap<u64>> = HashMap::default();
        for (group, topic, queue, jobs) in tables.jobs.iter() {
            // Even if its message has expired, since a rebuild takes every row after it for open until it meets its end.
            if let Some(first) = jobs.rows.values().next() {
                first_jobs.entry(group.to_owned()).or_default().insert(topic, queue, first.at);
            }
        }
        Self {
            erasures: tables
                .topics
                .erasures()
                .map(|(topic, erasure)| (topic.to_owned(), erasure.before))
                .collect(),
            rows: if scope == Scope::Everything {
                tables.row_offsets().collect()
            } else {
                HashSet::default()
            },
            restated_before: tables.restated_before(),
            first_jobs,
            queues: QueueMap::default(),
            begun: Vec::new(),
            copy_start: 0,
            last_kept: None,
            erased_entries: Vec::new(),
            state,
            scope,
            thinning,
            undecided,
        }
    }

    pub(super) fn state(&self) -> &'a State {
        self.state
    }

    pub(super) fn begin_segment(&mut self, start: u64) {
        self.erased_entries.clear();
        self.begun.clear();
        self.copy_start = start;
    }

    /// Call it for each record of a segment, in order.
    pub(super) fn fate(&mut self, view: View<'_>) -> Result<Fate> {
        if view.is_lost() {
            let has_expired = view.offset() < self.thinning.aged_before.max(self.thinning.forced_before);
            return Ok(if has_expired { Fate::Dead } else { Fate::Live });
        }
        if state::is_state(view) {
            return self.fate_of_state(view);
        }
        let fate = self.fate_of_message(view)?;
        if matches!(fate, Fate::Live | Fate::Held) && !view.is_stub() {
            self.last_kept = Some(view.offset());
            self.begun.extend((view.transaction() == Transaction::Prepared).then_some(view.offset()));
        }
        Ok(fate)
    }

    /// Judges one record by itself, on the assumption that all which the log has before it stays.
    #[cfg(feature = "replication")]
    pub fn is_needless(&mut self, view: View<'_>) -> Result<bool> {
        self.begun.clear();
        self.copy_start = view.offset();
        self.last_kept = view.offset().checked_sub(1);
        Ok(matches!(self.fate(view)?, Fate::Dead | Fate::Stub))
    }

    /// Has `mark` mark the entries of the erased messages that have been met, one queue at a time.
    pub fn mark_erased(&mut self, mut mark: impl FnMut(&Queue, &[u64]) -> Result<()>) -> Result<()> {
        self.erased_entries.sort_by_key(|(queue, at)| (Arc::as_ptr(queue), *at));
        for of_queue in self.erased_entries.chunk_by(|a, b| Arc::ptr_eq(&a.0, &b.0)) {
            let queue_offsets = Vec::from_iter(of_queue.iter().map(|(_, at)| *at));
            mark(&of_queue[0].0, &queue_offsets)?;
        }
        Ok(())
    }

    /// Whether a record holds anything of an erased topic's message.
    pub(super) fn is_erased(&self, view: View<'_>) -> bool {
        if self.erasures.is_empty() || view.is_filler() {
            return false;
        }
        let (message, offset) = timed_message(view).unwrap_or((view, view.offset()));
        origin::topics_of(message)
            .any(|topic| self.erasures.get(topic).is_some_and(|&before| offset < before))
    }

    fn fate_of_message(&mut self, view: View<'_>) -> Result<Fate> {
        let offset = view.offset();
        let transaction = view.transaction();
        if transaction == Transaction::Prepared && self.undecided.contains(&offset) {
            return Ok(Fate::Held);
        }
        let is_erased = self.is_erased(view);
        let scope = self.scope;
        let queue = queue_needs(&mut self.queues, self.state, &self.thinning, view);
        let is_listed = transaction.is_queued();
        let has_expired =
            offset < if is_listed { queue.progress.expired_before } else { queue.unlisted_before };
        let may_be_superseded =
            is_listed && offset < queue.progress.compacted_before && scope != Scope::Backup;
        if !(has_expired || is_erased || view.is_stub() || (may_be_superseded && queue.is_gone(view)?)) {
            return Ok(if is_listed { Fate::Live } else { Fate::Held });
        }
        let is_deleted = offset < queue.deleted_before;
        // A backup ends before the store does, and its catalog has the end only of a queue that has expired.
        let ends_queue =
            view.queue_end().is_some_and(|end| end >= queue.end || (scope == Scope::Backup && !has_expired));
        if is_listed && is_erased && !has_expired {
            self.erased_entries.extend(queue.queue.clone().map(|queue| (queue, view.queue_offset())));
        }
        if may_be_superseded
            && !is_deleted
            && !is_erased
            && view.body().is_empty()
            && self.hides_older_value(view)?
        {
            return Ok(Fate::Held);
        }
        let decides = transaction.decides().is_some_and(|prepared| self.is_there(prepared.0));
        Ok(match (ends_queue && !is_deleted) || decides {
            true if view.is_stub() => Fate::Held,
            true => Fate::Stub,
            false => Fate::Dead,
        })
    }

    fn fate_of_state(&mut self, view: View<'_>) -> Result<Fate> {
        let at = view.offset();
        let timed = timed_message(view);
        let is_waiting = timed.is_some() && self.state.tables().timers.at(at).is_some();
        let is_deleted = |(message, id): (View<'_>, u64)| self.state.topics().is_deleted(message.topic(), id);
        let fate = match self.scope {
            Scope::Backup if self.is_erased(view) || timed.is_some_and(is_deleted) => Fate::Dead,
            _ if is_waiting => Fate::Held,
            _ if self.is_erased(view) => Fate::Dead,
            Scope::Backup | Scope::Messages => Fate::Held,
            Scope::Everything if self.rows.contains(&at) => Fate::Held,
            Scope::Everything => {
                let changes = tables::decode(view.body(), at)?;
                let fates = changes.iter().map(|change| self.fate_of_change(change, at));
                fates.min_by_key(|&fate| fate as u8).unwrap_or(Fate::Dead)
            }
        };
        if timed.is_some() && fate != Fate::Dead {
            self.last_kept = Some(at);
            self.begun.push(at);
        }
        Ok(fate)
    }

    /// For a change that is no row's last.
    fn fate_of_change(&self, change: &Change<'_>, at: u64) -> Fate {
        let is_needed = match *change {
            // The index finds a producer by this, for as long as its append is there.
            Change::Numbered { back, .. } if self.last_kept >= Some(at.saturating_sub(back)) => {
                return Fate::Live;
            }
            Change::TimerDone { at: timer } | Change::TimerCancelled { at: timer } => self.is_there(timer),
            // A position that was only written again counts too. Without it, a rebuild would drop the jobs at `Restated`.
            Change::Jobs { group, topic, queue, .. } | Change::Position { group, topic, queue, .. } => self
                .first_jobs
                .get(group)
                .and_then(|queues| queues.get(topic, queue))
                .is_some_and(|&first| first < at),
            Change::GroupDeleted { .. }
            | Change::TopicDeleted { before: None, .. }
            | Change::TopicSettings { .. }
            | Change::Setting { value: [], .. } => at >= self.restated_before,
            Change::Restated { before } => before >= self.restated_before,
            _ => false,
        };
        if is_needed { Fate::Held } else { Fate::Dead }
    }

    /// Whether the timer or the prepared record at an earlier offset stays.
    fn is_there(&self, offset: u64) -> bool {
        if offset >= self.copy_start {
            return self.begun.binary_search(&offset).is_ok();
        }
        match Cursor::default().at(&self.state.log().segments, offset) {
            // It may have been copied before the store removed it.
            _ if self.scope == Scope::Backup => true,
            Ok(found) => !found.view.is_filler(),
            Err(error) => error.kind() != ErrorKind::NotFound,
        }
    }

    /// Whether an earlier segment still has a value for the key that this record deletes.
    fn hides_older_value(&self, tombstone: View<'_>) -> Result<bool> {
        let Some(key) = properties::first_key(tombstone.properties()) else { return Ok(false) };
        let query = Query { hash: key_hash(tombstone.topic(), key), from: 0, store_ms: i64::MIN..=i64::MAX };
        let mut cursor = Cursor::default();
        let mut is_found = false;
        self.state.candidates(query, |offset| {
            if offset >= self.copy_start {
                return ControlFlow::Break(());
            }
            is_found = match cursor.at(&self.state.log().segments, offset) {
                Ok(found) => {
                    let view = found.view;
                    view.topic() == tombstone.topic() && properties::first_key(view.properties()) == Some(key)
                }
                Err(error) => error.kind() != ErrorKind::NotFound,
            };
            if is_found { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        })?;
        Ok(is_found)
    }
}

impl QueueNeeds {
    /// Whether compaction has marked this record's entry.
    fn is_gone(&mut self, view: View<'_>) -> Result<bool> {
        let Some(queue) = &self.queue else { return Ok(false) };
        let at = view.queue_offset();
        let (first, entries) = &mut self.entries;
        if !(*first..*first + entries.len() as u64).contains(&at) {
            (*first, *entries) = (at, queue.entries(at, READ_AHEAD)?);
        }
        Ok(entries
            .get((at - *first) as usize)
            .is_some_and(|entry| entry.is_gone() && entry.offset == view.offset()))
    }
}

fn queue_needs<'a>(
    known: &'a mut QueueMap<QueueNeeds>,
    state: &State,
    thinning: &Thinning,
    view: View<'_>,
) -> &'a mut QueueNeeds {
    let (topic, id) = (view.topic(), view.queue());
    known.get_or_insert_with(topic, id, || {
        let queue = state.queue(topic, id);
        let progress = thinning.topics.get(topic).copied().unwrap_or_default();
        let aged_before =
            if state.topics().settings(topic).has_own_retention() { 0 } else { thinning.aged_before };
        QueueNeeds {
            end: queue.as_ref().map_or(0, |queue| queue.contents().end()),
            queue,
            progress,
            deleted_before: state.topics().deleted_before(topic).min(progress.expired_before),
            unlisted_before: progress.expired_before.max(thinning.forced_before).max(aged_before),
            entries: (0, Vec::new()),
        }
    })
}

/// The message in a timer's record, and the log offset at which that was first appended.
fn timed_message(view: View<'_>) -> Option<(View<'_>, u64)> {
    let message = Some(view).filter(|&view| state::is_state(view)).and_then(state::waiting_message)?;
    let Change::Timer { id, .. } = state::decode(view.body())?.pop()? else { return None };
    Some((message, id.unwrap_or(view.offset())))
}
