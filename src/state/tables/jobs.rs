//! The groups' unfinished jobs. `format/jobs.rs` says what the rows mean.
//!
//! They are never written again. A row's last record follows all the messages that it stands for, so those have expired
//! by the time that retention deletes the record. Thinning keeps a queue's records from its first row's message on.

use std::collections::BTreeMap;

use crate::format::jobs::{Progress, Row, Rows, digest};
use crate::format::state::Change;

/// One group's jobs in one queue.
#[derive(Clone, Debug, Default)]
pub struct QueueJobs {
    pub progress: Progress,
    pub rows: BTreeMap<u64, Row>,
}

impl QueueJobs {
    /// For a group that has done all before a position, and looked at nothing after it.
    pub fn at(position: u64) -> Self {
        Self { progress: Progress { position, next: position, ..Progress::default() }, rows: BTreeMap::new() }
    }

    /// Whether this still holds for a group that has this position, in a queue that has expired before `start`. A position
    /// may have been saved in a file since, and a repair may have lost a change. The group must then go on from its position.
    pub fn holds(&self, position: u64, start: u64) -> bool {
        self.progress.position == position
            && (position < start || digest(self.rows.keys().copied()) == self.progress.digest)
    }
}

/// By topic and queue.
type ByQueue = BTreeMap<(Box<str>, u32), QueueJobs>;

/// By group, topic and queue.
#[derive(Debug, Default)]
pub struct JobTable {
    groups: BTreeMap<Box<str>, ByQueue>,
    rows: usize,
}

impl JobTable {
    /// How many rows all groups have.
    pub fn rows(&self) -> usize {
        self.rows
    }

    pub fn get(&self, group: &str, topic: &str, queue: u32) -> Option<&QueueJobs> {
        self.groups.get(group)?.get(&(topic.into(), queue))
    }

    pub fn iter(&self) -> impl Iterator<Item = (&str, &str, u32, &QueueJobs)> {
        self.groups.iter().flat_map(|(group, queues)| {
            queues.iter().map(move |((topic, queue), jobs)| (&**group, &**topic, *queue, jobs))
        })
    }

    pub fn apply(&mut self, group: &str, topic: &str, queue: u32, progress: Progress, rows: &Rows) {
        let jobs = self.groups.entry(group.into()).or_default().entry((topic.into(), queue)).or_default();
        self.rows -= jobs.rows.len();
        jobs.progress = progress;
        for &(offset, row) in rows {
            match row {
                Some(row) => jobs.rows.insert(offset, row),
                None => jobs.rows.remove(&offset),
            };
        }
        // A rebuild from a thinned log may have met a row's record, and not the one that ended it.
        while let Some(first) = jobs.rows.first_entry().filter(|first| *first.key() < progress.position) {
            first.remove();
        }
        self.rows += jobs.rows.len();
    }

    /// Forgets the jobs of a group that has been moved to a position.
    pub fn reset(&mut self, group: &str, topic: &str, queue: u32, position: u64) {
        self.edit(group, topic, queue, |jobs| *jobs = QueueJobs::at(position));
    }

    /// Forgets the jobs beyond a queue's end, which a repair or a broker has shortened. Says whether there were any.
    pub fn pull_back(&mut self, group: &str, topic: &str, queue: u32, end: u64) -> bool {
        let mut has_changed = false;
        self.edit(group, topic, queue, |QueueJobs { progress, rows }| {
            let lost = rows.split_off(&end);
            has_changed = !lost.is_empty() || progress.next > end;
            progress.digest ^= digest(lost.into_keys());
            progress.position = progress.position.min(end);
            progress.next = progress.next.min(end);
        });
        has_changed
    }

    /// Removes the queues that `is_kept` refuses. It may change the others.
    pub fn retain(&mut self, mut is_kept: impl FnMut(&str, &str, u32, &mut QueueJobs) -> bool) {
        self.groups.retain(|group, queues| {
            queues.retain(|(topic, queue), jobs| is_kept(group, topic, *queue, jobs));
            !queues.is_empty()
        });
        self.rows = self.iter().map(|(.., jobs)| jobs.rows.len()).sum();
    }

    /// The changes that make this table again.
    pub fn changes(&self) -> impl Iterator<Item = Change<'_>> {
        self.iter().map(|(group, topic, queue, jobs)| {
            let rows = jobs.rows.iter().map(|(&offset, &row)| (offset, Some(row))).collect();
            Change::Jobs { group, topic, queue, progress: jobs.progress, rows }
        })
    }

    fn edit(&mut self, group: &str, topic: &str, queue: u32, edit: impl FnOnce(&mut QueueJobs)) {
        if let Some(jobs) = self.groups.get_mut(group).and_then(|it| it.get_mut(&(topic.into(), queue))) {
            self.rows -= jobs.rows.len();
            edit(jobs);
            self.rows += jobs.rows.len();
        }
    }
}
