//! The tables: state that is not a message. They hold positions, producers' numbers, topics, timers, jobs and settings.
//!
//! Every change is a state record in the log (`format/state.rs`), so it shares the log's syncs and can be part of an
//! atomic append. Dispatch applies it once it is acknowledged. A checkpoint saves a snapshot.
//!
//! Invariant: the tables are what the state records before `end` add up to. Each row knows the last record that
//! has it, and is written again before retention deletes that. So the log alone is enough to rebuild them.

mod jobs;
mod positions;
mod producers;
mod timers;
mod topics;

use std::collections::BTreeMap;
use std::sync::Arc;

pub use jobs::QueueJobs;
pub use positions::{PositionTable, Saved};
pub use topics::Erasure;

use self::jobs::JobTable;
use self::producers::Producers;
use self::timers::Timers;
use self::topics::TopicTable;
use super::topics::Topics;
use crate::format::record::View;
use crate::format::snapshot::{self, Snapshot, Timer};
use crate::format::state::{self, Change, Content, NumberedAppend};
use crate::log::Cursor;
use crate::mapped::Segments;
use crate::{Error, ErrorKind, Result, TopicSettings};

/// Stands for the log offset of a row's state record, if the log has lost that.
const LOST: u64 = u64::MAX;

#[derive(Debug)]
pub struct Tables {
    pub positions: PositionTable,
    pub producers: Producers,
    pub timers: Timers,
    pub jobs: JobTable,
    pub topics: TopicTable,
    settings: BTreeMap<Box<str>, Setting>,
    /// As the last [`Change::Restated`] has it.
    restated_before: u64,
    end: u64,
    /// Counts the changes since the snapshot that was loaded.
    version: u64,
}

#[derive(Debug)]
struct Setting {
    value: Box<[u8]>,
    /// The log offset of the last state record that has this row.
    at: u64,
}

/// Where a state record lies in the log.
#[derive(Clone, Copy, Debug)]
pub struct Place {
    pub at: u64,
    pub end: u64,
    pub store_ms: i64,
}

impl Place {
    pub fn of(view: View<'_>) -> Self {
        Self { at: view.offset(), end: view.end(), store_ms: view.store_ms() }
    }

    /// The timer that this record holds. It has an `id` if it is written again.
    pub fn timer(self, due_ms: i64, id: Option<u64>) -> Timer {
        Timer {
            at: self.at,
            id: id.unwrap_or(self.at).min(self.at),
            due_ms,
            len: (self.end - self.at) as u32,
        }
    }

    /// The numbered append that this record ends, which starts `back` bytes before it.
    pub fn numbered(self, sequence: u64, back: u64, content: Content, first: FirstRecord) -> NumberedAppend {
        let offset = self.at.saturating_sub(back);
        let len = (self.end - offset) as u32;
        NumberedAppend {
            sequence,
            offset,
            len,
            queue_offset: first.queue_offset,
            store_ms: self.store_ms,
            content,
        }
    }
}

/// What a receipt needs of an append's first record.
#[derive(Clone, Copy, Debug)]
pub struct FirstRecord {
    pub queue_offset: Option<u64>,
}

impl FirstRecord {
    /// `None` if a repair has removed the record. One that thinning has removed still counts as stored.
    pub fn of(view: View<'_>) -> Option<Self> {
        let queue_offset = (view.transaction().is_queued() && !view.is_filler()).then(|| view.queue_offset());
        (!view.is_lost()).then_some(Self { queue_offset })
    }

    pub fn at(segments: &Segments, offset: u64) -> Option<Self> {
        match Cursor::default().at(segments, offset) {
            Ok(found) => Self::of(found.view),
            Err(error) => (error.kind() == ErrorKind::NotFound).then_some(Self { queue_offset: None }),
        }
    }
}

impl Tables {
    pub fn new(topics: Arc<Topics>, snapshot: Snapshot<'_>) -> Self {
        let mut tables = Self {
            positions: PositionTable::default(),
            producers: Producers::default(),
            timers: Timers::new(snapshot.timers),
            jobs: JobTable::default(),
            topics: TopicTable::new(topics),
            settings: BTreeMap::new(),
            restated_before: 0,
            end: snapshot.end,
            version: 0,
        };
        for (at, change) in snapshot.rows {
            tables.restore(&change, at);
        }
        tables.producers.note_restored(tables.end);
        tables
    }

    /// Takes over the rows of `new`, and tells the readers of those about topics.
    #[cfg(feature = "replication")]
    pub fn adopt(&mut self, new: &mut Self) {
        std::mem::swap(self, new);
        self.topics.succeed(&new.topics);
    }

    /// Every row has a record at or after this log offset, and the log says so.
    pub fn restated_before(&self) -> u64 {
        self.restated_before
    }

    /// The log offsets of the rows' last records, without those of timers and jobs.
    pub fn row_offsets(&self) -> impl Iterator<Item = u64> {
        self.rows(0).map(|(at, _)| at)
    }

    /// The end of the last state record that has been applied.
    pub fn end(&self) -> u64 {
        self.end
    }

    pub fn version(&self) -> u64 {
        self.version
    }

    #[cfg(feature = "server")]
    pub fn settings(&self) -> impl Iterator<Item = (&str, &[u8])> {
        self.settings.iter().map(|(key, setting)| (&**key, &*setting.value))
    }

    pub fn snapshot(&self) -> Vec<u8> {
        let restated =
            (self.restated_before > 0).then_some(Change::Restated { before: self.restated_before });
        let rows = self.rows(usize::MAX).chain(self.jobs.changes().chain(restated).map(|change| (0, change)));
        snapshot::encode(self.end, self.timers.len(), self.timers.iter(), rows)
    }

    /// Applies a state record, unless it has been applied already.
    pub fn apply(&mut self, segments: &Segments, view: View<'_>) -> Result<()> {
        let place @ Place { at, end, .. } = Place::of(view);
        if at < self.end {
            return Ok(());
        }
        let changes = decode(view.body(), at)?;
        if matches!(changes[..], [Change::Note(_)]) {
            return Ok(());
        }
        for change in changes {
            match change {
                Change::Numbered { producer, sequence, back, content } => {
                    if let Some(first) = FirstRecord::at(segments, at.saturating_sub(back)) {
                        self.producers.add(producer, place.numbered(sequence, back, content, first), at);
                    }
                }
                Change::Timer { due_ms, id, .. } if self.timers.at(at).is_none() => {
                    self.timers.add(place.timer(due_ms, id))
                }
                Change::TimerDone { at } => self.timers.remove(at),
                Change::TimerCancelled { at } => {
                    if let Some(timer) = self.timers.at(at) {
                        self.producers.note_cancelled(timer.id);
                    }
                    self.timers.remove(at);
                }
                Change::GroupDeleted { group } => {
                    self.positions.remove_group(group);
                    self.jobs.retain(|found, _, _, _| found != group);
                }
                Change::TopicDeleted { topic, before: None } => {
                    self.topics.configure(topic, TopicSettings::default(), at);
                    self.restore(&change, at);
                }
                Change::Restated { before } => {
                    self.forget_rows_before(before);
                    self.restore(&change, at);
                }
                Change::Position { group, topic, queue, position, saved_at: None } => {
                    self.jobs.reset(group, topic, queue, position);
                    self.restore(&change, at);
                }
                Change::Jobs { group, topic, queue, progress, .. } => {
                    self.positions.set(
                        group,
                        topic,
                        queue,
                        Saved { position: progress.position, saved_at: at, at },
                    );
                    self.restore(&change, at);
                }
                other => self.restore(&other, at),
            }
        }
        self.end = end;
        self.version += 1;
        Ok(())
    }

    /// The body of a state record of up to `max_len` bytes, which writes again rows that lie before a log offset
    /// or are lost. It is empty if there are none. Timers are left out, since each needs a record of its own.
    pub fn rewrite_before(
        &self,
        offset: u64,
        max_len: usize,
        is_wanted: impl Fn(&Change<'_>) -> bool,
    ) -> Vec<u8> {
        let mut body = Vec::new();
        for (_, change) in self.rows(1).filter(|(at, row)| (*at < offset || *at == LOST) && is_wanted(row)) {
            let len = body.len();
            change.encode(&mut body);
            if body.len() > max_len && len > 0 {
                body.truncate(len);
                break;
            }
        }
        body
    }

    /// About how much log it takes to write all rows again.
    pub fn live_bytes(&self) -> u64 {
        self.timers.bytes() + self.rewrite_before(LOST, usize::MAX, |_| true).len() as u64
    }

    /// For a log that ends before these tables do, which a repair can cause. What was saved and deleted stays so.
    /// The appends that are lost are forgotten, so that their producers can send them again.
    pub fn truncate(&mut self, end: u64) {
        self.timers.retain(|timer| timer.at < end);
        self.producers.truncate(end);
        for saved in self.positions.values_mut() {
            saved.saved_at = saved.saved_at.min(end);
        }
        self.topics.truncate(end);
        self.restated_before = self.restated_before.min(end);
        self.mark_lost(|at| at >= end);
        self.end = end;
        self.version += 1;
    }

    /// After a repair or a broker's visit, deals with the rows whose records the log no longer has.
    pub fn check_records(&mut self, segments: &Segments) {
        let mut cursor = Cursor::default();
        let mut is_there = |at: u64| cursor.at(segments, at).is_ok_and(|found| state::is_state(found.view));
        let lost = self.timers.retain(|timer| is_there(timer.at));
        if lost > 0 {
            tracing::warn!("{lost} messages that waited for their time are no longer in the log");
        }
        self.mark_lost(|at| !is_there(at));
        let mut is_intact = |offset: u64| match cursor.at(segments, offset) {
            Ok(found) => !found.view.is_lost(),
            // It has expired.
            Err(error) => error.kind() == ErrorKind::NotFound,
        };
        self.producers.retain(|append| is_intact(append.offset));
        self.version += u64::from(self.end > 0);
    }

    /// Moves a position back to its queue's end, which a repair or a broker has shortened.
    pub fn pull_back(&mut self, group: &str, topic: &str, queue: u32, end: u64) {
        self.version += u64::from(self.jobs.pull_back(group, topic, queue, end));
        if let Some(saved) = self.positions.get(group, topic, queue).filter(|saved| saved.position > end) {
            self.positions.set(group, topic, queue, Saved { position: end, at: LOST, ..saved });
            self.version += 1;
        }
    }

    /// Frees the rows of the groups that have done nothing since before the log's start. Their jobs have all expired.
    pub fn expire_jobs(&mut self, log_start: u64) {
        self.jobs.retain(|group, topic, queue, jobs| {
            if self.positions.get(group, topic, queue).is_some_and(|saved| saved.saved_at < log_start) {
                *jobs = QueueJobs::at(jobs.progress.position);
            }
            true
        });
    }

    /// Only a rebuild from a thinned log has such rows. It has met their records, and not those that removed them.
    fn forget_rows_before(&mut self, offset: u64) {
        self.positions.retain(|saved| saved.at >= offset);
        self.jobs.retain(|group, topic, queue, _| self.positions.get(group, topic, queue).is_some());
        self.settings.retain(|_, setting| setting.at >= offset);
        self.topics.forget_settings_before(offset);
    }

    /// Applies a change that states a whole row.
    fn restore(&mut self, change: &Change<'_>, at: u64) {
        match *change {
            Change::Position { group, topic, queue, position, saved_at } => {
                let saved = Saved { position, saved_at: saved_at.unwrap_or(at), at };
                self.positions.set(group, topic, queue, saved);
            }
            Change::TopicDeleted { topic, before } => {
                let before = before.unwrap_or(at);
                self.positions.remove_topic(topic, before);
                self.jobs.retain(|group, topic, queue, _| self.positions.get(group, topic, queue).is_some());
                self.topics.delete(topic, before, at);
            }
            Change::TopicErased { topic, before, ordered_at } => {
                self.topics.erase(topic, Erasure { before, ordered_at: ordered_at.unwrap_or(at) }, at)
            }
            Change::TopicSettings { topic, settings } => self.topics.configure(topic, settings, at),
            Change::Restated { before } => self.restated_before = self.restated_before.max(before),
            Change::Jobs { group, topic, queue, progress, ref rows } => {
                self.jobs.apply(group, topic, queue, progress, rows)
            }
            Change::Producer { producer, ref appends } => {
                for &append in appends {
                    self.producers.add(producer, append, at);
                }
            }
            Change::Setting { key, value: [] } => _ = self.settings.remove(key),
            Change::Setting { key, value } => {
                _ = self.settings.insert(key.into(), Setting { value: value.into(), at })
            }
            _ => {}
        }
    }

    /// Each row but the timers and the jobs: the log offset of its record, and the change that makes it again.
    fn rows(&self, appends_per_producer: usize) -> impl Iterator<Item = (u64, Change<'_>)> {
        let positions = self.positions.iter().map(|(group, topic, queue, saved)| {
            let Saved { position, saved_at, at } = saved;
            (at, Change::Position { group, topic, queue, position, saved_at: Some(saved_at) })
        });
        let settings =
            self.settings.iter().map(|(key, Setting { value, at })| (*at, Change::Setting { key, value }));
        self.topics.rows().chain(positions).chain(settings).chain(self.producers.rows(appends_per_producer))
    }

    fn mark_lost(&mut self, mut is_lost: impl FnMut(u64) -> bool) {
        let positions = self.positions.values_mut().map(|saved| &mut saved.at);
        let settings = self.settings.values_mut().map(|setting| &mut setting.at);
        for at in positions
            .chain(self.topics.record_offsets())
            .chain(settings)
            .chain(self.producers.record_offsets())
        {
            if *at != LOST && is_lost(*at) {
                *at = LOST;
            }
        }
    }
}

/// The changes in the body of the state record at `at`.
pub fn decode(body: &[u8], at: u64) -> Result<Vec<Change<'_>>> {
    state::decode(body).ok_or_else(|| {
        let text =
            format!("the state record at log offset {at} holds a change that this uringlog does not know");
        Error::new(ErrorKind::Unsupported, text).at(at)
    })
}
