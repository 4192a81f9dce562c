//! What the appends that have not been applied yet will do to the tables.
//!
//! Invariant: the tables with this overlay on top are what all state records in the log add up to. An item may stay
//! after it has been applied, since it then says what the tables say. But items leave in the order of the log, so that
//! none outlives the change that undoes it.

use std::collections::{BTreeMap, VecDeque};

use foldhash::HashMap;

use crate::Result;
use crate::format::jobs::Progress;
use crate::format::snapshot::Timer;
use crate::format::state::{Change, Content, NumberedAppend};
use crate::state::tables::{FirstRecord, Place, PositionTable, Saved, Tables};

/// The overlay is pruned when it has doubled, and this many changes more.
const PRUNE_SLACK: usize = 64;

/// Each `u64` that is not explained is the log offset of the state record that makes the change.
#[derive(Debug, Default)]
pub struct Pending {
    positions: PositionTable,
    deleted_groups: HashMap<Box<str>, u64>,
    deleted_topics: HashMap<Box<str>, u64>,
    /// The topics that are erased, or get settings.
    changed_topics: HashMap<Box<str>, u64>,
    settings: HashMap<Box<str>, u64>,
    /// Each producer's appends, oldest first.
    numbered: HashMap<Box<str>, VecDeque<NumberedAppend>>,
    /// By the log offset of their records.
    timers: BTreeMap<u64, Timer>,
    /// By the log offset of the timer's record.
    ended_timers: HashMap<u64, u64>,
    /// By the timer's id.
    cancelled_timers: BTreeMap<u64, u64>,
    /// The log offsets of the records, one for each change, in order.
    changes: VecDeque<u64>,
    /// How many changes the last pruning has left.
    pruned_len: usize,
}

impl Pending {
    /// Takes account of a state record that has been appended. Says whether it must be applied as soon as it is
    /// acknowledged, because someone depends on it who does not catch up first.
    pub fn note(
        &mut self,
        tables: &Tables,
        changes: Vec<Change<'_>>,
        place: Place,
        first_at: impl Fn(u64) -> Option<FirstRecord>,
    ) -> bool {
        let at = place.at;
        let mut is_urgent = false;
        for change in changes {
            is_urgent |= !matches!(
                change,
                Change::Position { .. } | Change::Jobs { .. } | Change::Numbered { .. } | Change::Note(_)
            );
            match change {
                Change::Position { group, topic, queue, position, saved_at: None }
                | Change::Jobs { group, topic, queue, progress: Progress { position, .. }, .. } => {
                    self.positions.set(group, topic, queue, Saved { position, saved_at: at, at });
                }
                Change::GroupDeleted { group } => {
                    self.positions.remove_group(group);
                    self.deleted_groups.insert(group.into(), at);
                }
                Change::TopicDeleted { topic, before: None } => {
                    self.positions.remove_topic(topic, at);
                    self.deleted_topics.insert(topic.into(), at);
                }
                Change::TopicErased { topic, ordered_at: None, .. } | Change::TopicSettings { topic, .. } => {
                    self.changed_topics.insert(topic.into(), at);
                }
                Change::Setting { key, .. } => _ = self.settings.insert(key.into(), at),
                Change::Numbered { producer, sequence, back, content } => {
                    let Some(first) = first_at(at.saturating_sub(back)) else { continue };
                    let append = place.numbered(sequence, back, content, first);
                    self.numbered.entry(producer.into()).or_default().push_back(append);
                }
                Change::Timer { due_ms, id, .. } => _ = self.timers.insert(at, place.timer(due_ms, id)),
                Change::TimerDone { at: timer } => _ = self.ended_timers.insert(timer, at),
                Change::TimerCancelled { at: timer } => {
                    self.cancelled_timers.extend(self.timer_at(tables, timer).map(|timer| (timer.id, at)));
                    self.ended_timers.insert(timer, at);
                }
                // A row that is written again stays as it is.
                _ => continue,
            }
            self.changes.push_back(at);
        }
        if self.changes.len() > 2 * self.pruned_len + PRUNE_SLACK {
            self.prune(tables);
        }
        is_urgent
    }

    /// Lets go of all that has been applied.
    pub fn prune(&mut self, tables: &Tables) {
        let end = tables.end();
        self.positions.retain(|saved| saved.at >= end);
        for names in
            [&mut self.deleted_groups, &mut self.deleted_topics, &mut self.changed_topics, &mut self.settings]
        {
            names.retain(|_, at| *at >= end);
        }
        self.numbered.retain(|_, appends| {
            appends.retain(|append| append.offset + u64::from(append.len) > end);
            !appends.is_empty()
        });
        self.timers = self.timers.split_off(&end);
        self.ended_timers.retain(|_, at| *at >= end);
        self.cancelled_timers.retain(|_, at| *at >= end);
        self.changes.drain(..self.changes.partition_point(|&at| at < end));
        self.pruned_len = self.changes.len();
    }

    pub fn position(&self, tables: &Tables, group: &str, topic: &str, queue: u32) -> Option<Saved> {
        let deleted_at = self.deleted_groups.get(group).max(self.deleted_topics.get(topic));
        let applied =
            || tables.positions.get(group, topic, queue).filter(|saved| deleted_at <= Some(&saved.saved_at));
        self.positions.get(group, topic, queue).or_else(applied)
    }

    /// The log offset of the last record here that changes a group's positions.
    pub fn last_of_group(&self, group: &str) -> Option<u64> {
        self.positions
            .of_group(group)
            .map(|saved| saved.at)
            .chain(self.deleted_groups.get(group).copied())
            .max()
    }

    /// The same for its positions and jobs in one topic.
    pub fn last_in_topic(&self, group: &str, topic: &str) -> Option<u64> {
        let deletions = self.deleted_groups.get(group).into_iter().chain(self.deleted_topics.get(topic));
        self.positions.of_topic(group, topic).map(|(_, saved)| saved.at).chain(deletions.copied()).max()
    }

    /// Whether a change here deletes the topic's record at this log offset.
    pub fn deletes(&self, topic: &str, offset: u64) -> bool {
        self.deleted_topics.get(topic).is_some_and(|&at| offset < at)
    }

    /// The timer whose record is at this log offset, unless it has ended.
    pub fn timer_at(&self, tables: &Tables, at: u64) -> Option<Timer> {
        let timer = self.timers.get(&at).copied().or_else(|| tables.timers.at(at));
        timer.filter(|_| !self.ended_timers.contains_key(&at))
    }

    /// The timer that was first appended at this log offset, unless it has ended.
    pub fn timer_by_id(&self, tables: &Tables, id: u64) -> Option<Timer> {
        let moved = || self.timers.values().rev().find(|timer| timer.id == id).copied();
        let latest = self.timer_at(tables, id).filter(|timer| timer.id == id).or_else(moved);
        self.timer_at(tables, latest.or_else(|| tables.timers.by_id(id))?.at)
    }

    /// The append that has this number already. `None` if the number is new. `recalled` is what the log has of a
    /// producer that the tables have forgotten.
    pub fn numbered(
        &self,
        tables: &Tables,
        producer: &str,
        sequence: u64,
        recalled: &[NumberedAppend],
    ) -> Result<Option<NumberedAppend>> {
        let found = tables.producers.find(producer, sequence, recalled, self.numbered.get(producer))?;
        let cancelled = |append: NumberedAppend| NumberedAppend { content: Content::Cancelled, ..append };
        Ok(found.map(|append| if self.cancels_in(append) { cancelled(append) } else { append }))
    }

    /// Whether a change here alters the row that `row` states. Writing that again would then undo the change.
    /// Call [`prune`](Self::prune) first.
    pub fn alters(&self, row: &Change<'_>) -> bool {
        match *row {
            Change::Position { group, topic, queue, .. } => {
                self.positions.get(group, topic, queue).is_some()
                    || self.deleted_groups.contains_key(group)
                    || self.deleted_topics.contains_key(topic)
            }
            Change::TopicDeleted { topic, .. } => self.deleted_topics.contains_key(topic),
            Change::TopicErased { topic, .. } | Change::TopicSettings { topic, .. } => {
                self.changed_topics.contains_key(topic) || self.deleted_topics.contains_key(topic)
            }
            Change::Setting { key, .. } => self.settings.contains_key(key),
            Change::Producer { producer, ref appends } => {
                self.numbered.contains_key(producer) || appends.iter().any(|&append| self.cancels_in(append))
            }
            _ => false,
        }
    }

    fn cancels_in(&self, append: NumberedAppend) -> bool {
        self.cancelled_timers.range(append.offset..append.offset + u64::from(append.len)).next().is_some()
    }
}
