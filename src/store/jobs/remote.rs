//! Jobs whose leases are held by clients of the server, or were given out by a broker.

use super::board::{Fate, Lease};
use super::work_queue::WorkQueue;
use crate::format::jobs::{HEADER_LEN, Phase, Progress, ROW_LEN, Row, digest};
use crate::format::state::Change;
use crate::store::write::Batch;
use crate::{Error, ErrorKind, Job, Position, QueueOffset, Result, Start, Store, Ticket};

/// A lease as a client names it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Handle {
    /// The topic of the job's record, which may be a retry topic.
    pub topic: String,
    pub queue: u32,
    pub offset: u64,
    pub token: u32,
    pub until_ms: i64,
}

impl Job {
    pub(crate) fn token(&self) -> u32 {
        self.lease().token
    }
}

impl WorkQueue {
    /// Acknowledges a job, or with a time, has its lease end then.
    pub(crate) fn settle(&self, handle: &Handle, until_ms: Option<i64>) -> Result<Ticket> {
        let topic =
            self.engine.names.topics.iter().position(|own| *own == handle.topic).ok_or_else(no_such_job)?;
        let id = ((topic as u8, handle.queue), handle.offset);
        let lease = Lease { id, token: handle.token, until_ms: handle.until_ms };
        let fate = until_ms.map_or(Fate::Done, Fate::HeldUntil);
        self.engine.back_pressure().retry(|| self.engine.try_settle(&[lease], fate, &[]))
    }
}

impl Store {
    /// Fails unless the group has had jobs in the queue that a handle names.
    pub(crate) fn check_has_jobs(&self, group: &str, handle: &Handle) -> Result<()> {
        self.source().catch_up()?;
        self.source()
            .state()
            .tables()
            .jobs
            .get(group, &handle.topic, handle.queue)
            .map(drop)
            .ok_or_else(no_such_job)
    }

    /// Has a group go on at a position, apart from the jobs before it that these handles hold. They must be of that queue, in
    /// its order, and within its bounds.
    pub(crate) fn adopt_leases(&self, position: Position<'_>, handles: &[Handle]) -> Result<()> {
        let Position { group, topic, queue, offset: QueueOffset(next), .. } = position;
        let mut rows = Vec::new();
        for &Handle { offset, token, until_ms, .. } in handles {
            let record = self.reader(topic, queue, Start::At(QueueOffset(offset)))?.try_next()?;
            let Some(record) = record.filter(|record| record.queue_offset().0 == offset) else { continue };
            let row = Row {
                phase: Phase::Claimed,
                until_ms,
                attempts: 1,
                token,
                ..Row::new(record.offset().0, None)
            };
            rows.push((offset, Some(row)));
        }
        let Some(&(position, _)) = rows.first() else { return Ok(()) };
        // If a crash keeps only some parts, the digest shows that, and the group goes on from its position.
        let progress = Progress { position, next, digest: digest(rows.iter().map(|row| row.0)), behind: 0 };
        let header_len = HEADER_LEN + group.len() + topic.len();
        let room = self
            .writer()?
            .sequencer()
            .max_append()
            .saturating_sub(crate::format::state::OVERHEAD + header_len);
        for part in rows.chunks((room / ROW_LEN).max(1)) {
            drop(self.write(Batch::Changes(&[Change::Jobs {
                group,
                topic,
                queue,
                progress,
                rows: part.to_vec(),
            }]))?);
        }
        Ok(())
    }
}

fn no_such_job() -> Error {
    Error::new(ErrorKind::Conflict, "the group has claimed no job in that queue")
}
