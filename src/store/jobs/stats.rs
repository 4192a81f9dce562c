//! Counting the jobs of each work queue, from the tables.

use std::time::Duration;

use super::copies;
use crate::format::jobs::Phase;
use crate::state::tables::QueueJobs;
use crate::{ErrorKind, QueueInfo, QueueOffset, Result, Start, Store};

/// The jobs of one group in one topic, from [`Store::work_queues`].
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct WorkStats {
    /// The group's name.
    pub group: String,
    /// The topic.
    pub topic: String,
    /// Jobs that wait for a worker, or for an earlier job of their key. Messages that a filter has yet to skip count too.
    pub ready: u64,
    /// Jobs whose leases are running.
    pub claimed: u64,
    /// Jobs that have failed, and wait for their back-off to end.
    pub delayed: u64,
    /// The group's dead letters, from all its topics, that have been neither put back nor discarded.
    pub dead: u64,
    /// How long ago the oldest unfinished job was appended. `None` if there is none.
    pub oldest_age: Option<Duration>,
}

impl Store {
    /// Each work queue that has been opened, in order of group and topic, as far as the log is acknowledged. It also works
    /// on a read-only store.
    ///
    /// # Errors
    /// As [`queues`](Self::queues).
    pub fn work_queues(&self) -> Result<Vec<WorkStats>> {
        self.source().catch_up()?;
        let names = copies::work_queues(self.source().state());
        let queues = if names.is_empty() { Vec::new() } else { self.queues()? };
        let mut all = Vec::new();
        for (group, topic) in names {
            let mut dead = WorkStats { group: group.clone(), ..WorkStats::default() };
            self.count_jobs(&mut dead, &copies::dead_letter_topic(&group), &queues)?;
            let topics = copies::job_topics(&group, &topic);
            let dead = dead.ready + dead.claimed + dead.delayed;
            let mut stats = WorkStats { group, topic, dead, ..WorkStats::default() };
            topics.iter().try_for_each(|topic| self.count_jobs(&mut stats, topic, &queues))?;
            all.push(stats);
        }
        Ok(all)
    }

    /// Adds the group's unfinished jobs in one topic.
    fn count_jobs(&self, stats: &mut WorkStats, topic: &str, queues: &[QueueInfo]) -> Result<()> {
        let now_ms = self.options().clock.now_ms();
        let state = self.source().state();
        let deleted_before = state.topics().deleted_before(&stats.topic);
        let from_topic = &queues[queues.partition_point(|queue| queue.topic.as_str() < topic)..];
        for queue in from_topic.iter().take_while(|queue| queue.topic == topic) {
            let jobs = self.jobs_in(&stats.group, topic, queue.queue, queue.min_offset.0)?;
            // The jobs that were put back are deleted with their topic.
            let stored = state.queue(topic, queue.queue).filter(|_| deleted_before > 0);
            let first_kept = stored.map_or(Ok(0), |stored| stored.first_from(deleted_before))?;
            let (start, end) = (queue.min_offset.0.max(first_kept), queue.max_offset.0);
            let next = jobs.progress.next.max(start);
            let behind = if jobs.rows.is_empty() { 0 } else { jobs.progress.behind.min(next - start) };
            let mut ready = end.saturating_sub(next) + behind;
            let mut oldest = if behind > 0 { jobs.progress.position.max(start) } else { next };
            for (&offset, row) in jobs.rows.range(start..) {
                match row.phase {
                    Phase::Done => {
                        ready = ready.saturating_sub(u64::from(offset >= next));
                        continue;
                    }
                    _ if row.until_ms <= now_ms => ready += 1,
                    Phase::Claimed => stats.claimed += 1,
                    Phase::Waiting => stats.delayed += 1,
                }
                oldest = oldest.min(offset);
            }
            if topic == copies::dead_letter_topic(&stats.group) {
                ready = ready.saturating_sub(self.count_erased(queue, next, &jobs)?);
            }
            stats.ready += ready;
            if oldest < end {
                stats.oldest_age = stats.oldest_age.max(self.age_of(queue, oldest, now_ms)?);
            }
        }
        Ok(())
    }

    /// How many dead letters from a queue offset on have been erased with their topic before anyone dealt with them.
    fn count_erased(&self, queue: &QueueInfo, mut at: u64, jobs: &QueueJobs) -> Result<u64> {
        let state = self.source().state();
        let has_erasures = state.tables().topics.erasures().next().is_some();
        let Some(queue) = state.queue(&queue.topic, queue.queue).filter(|_| has_erasures) else {
            return Ok(0);
        };
        let mut count = 0;
        while let entries @ [_, ..] = &queue.entries(at, 4096)?[..] {
            count += (at..)
                .zip(entries)
                .filter(|(at, entry)| entry.is_gone() && !jobs.rows.contains_key(at))
                .count();
            at += entries.len() as u64;
        }
        Ok(count as u64)
    }

    /// `None` if retention has just taken the message.
    fn age_of(&self, queue: &QueueInfo, offset: u64, now_ms: i64) -> Result<Option<Duration>> {
        let reader = self.reader(&queue.topic, queue.queue, Start::At(QueueOffset(offset)));
        match reader.and_then(|mut reader| reader.try_next()) {
            Err(error) if error.kind() == ErrorKind::OutOfRange => Ok(None),
            found => {
                Ok(found?
                    .map(|job| Duration::from_millis(now_ms.saturating_sub(job.store_ms()).max(0) as u64)))
            }
        }
    }
}
