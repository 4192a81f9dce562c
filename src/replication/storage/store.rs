//! openraft's interface to the log.
//!
//! `append` only queues its entries, so that no slow disk keeps a node from answering. One task writes them in order,
//! and another reports them once they are durable. Whoever needs them waits for those tasks.

use std::fmt::Debug;
use std::io;
use std::ops::{Bound, Range, RangeBounds};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use openraft::storage::{IOFlushed, RaftLogStorage};
use openraft::{LogState, RaftLogReader};
use tokio::sync::mpsc::{UnboundedReceiver, UnboundedSender, unbounded_channel};

use super::log::RaftLog;
use crate::replication::types::{Entry, LogId, Types, Vote};
use crate::sync::{Stoppable, Waited, Watermark, any_of};
use crate::{Error, Result};

/// A request to a follower takes no further entry once it has this many bytes.
const REQUEST_BYTES: u64 = 1 << 20;

#[derive(Clone, Debug)]
pub struct LogStore {
    log: Arc<RaftLog>,
    queue: UnboundedSender<(Vec<Entry>, IOFlushed<Types>)>,
    progress: Arc<Progress>,
}

/// Counts the calls of `append`. The watermarks are closed after a failure.
#[derive(Debug)]
struct Progress {
    queued: AtomicU64,
    written: Watermark,
    durable: Watermark,
}

impl LogStore {
    /// Starts its tasks on the current runtime. They end with the last clone.
    pub fn new(log: Arc<RaftLog>) -> Self {
        let progress =
            Progress { queued: AtomicU64::new(0), written: Watermark::new(0), durable: Watermark::new(0) };
        let progress = Arc::new(progress);
        let (queue, queued) = unbounded_channel();
        let (to_report, written) = unbounded_channel();
        tokio::spawn(write_all(Arc::clone(&log), Arc::clone(&progress), queued, to_report));
        tokio::spawn(report_all(Arc::clone(&log), Arc::clone(&progress), written));
        Self { log, queue, progress }
    }

    pub fn log(&self) -> &Arc<RaftLog> {
        &self.log
    }

    /// Waits until all that has been appended is durable.
    pub async fn settle(&self) -> io::Result<()> {
        self.reach(&self.progress.durable, self.progress.queued.load(Ordering::Acquire)).await
    }

    /// Waits until the entries before this index are written, as far as they have been appended.
    async fn await_written(&self, end: u64) -> io::Result<()> {
        let queued = self.progress.queued.load(Ordering::Acquire);
        loop {
            let written = self.progress.written.get();
            if written >= queued || self.log.last().0.is_some_and(|last| last.index + 1 >= end) {
                return Ok(());
            }
            self.reach(&self.progress.written, written + 1).await?;
        }
    }

    async fn reach(&self, watermark: &Watermark, count: u64) -> io::Result<()> {
        match any_of([(watermark, count)]).await {
            Waited::Reached => Ok(()),
            Waited::Closed | Waited::TimedOut => Err(io::Error::other("the log has stopped")),
        }
    }
}

async fn write_all(
    log: Arc<RaftLog>,
    progress: Arc<Progress>,
    mut queued: UnboundedReceiver<(Vec<Entry>, IOFlushed<Types>)>,
    to_report: UnboundedSender<(u64, IOFlushed<Types>)>,
) {
    while let Some((entries, callback)) = queued.recv().await {
        let mut end = 0;
        for entry in &entries {
            match log.write(entry).await {
                Ok(written) => end = written,
                Err(error) => return fail(&log, &progress, callback, error),
            }
        }
        progress.written.bump();
        // If the other task has ended, it has reported a failure.
        let _ = to_report.send((end, callback));
    }
}

async fn report_all(
    log: Arc<RaftLog>,
    progress: Arc<Progress>,
    mut written: UnboundedReceiver<(u64, IOFlushed<Types>)>,
) {
    while let Some((end, callback)) = written.recv().await {
        if let Err(error) = log.await_durable(end).await {
            return fail(&log, &progress, callback, error);
        }
        callback.io_completed(Ok(()));
        progress.durable.bump();
    }
}

fn fail(log: &RaftLog, progress: &Progress, callback: IOFlushed<Types>, error: Error) {
    let offsets = &log.replica().log().offsets;
    if !offsets.is_stopped() {
        offsets.fail(error.clone());
    }
    callback.io_completed(Err(io::Error::other(error)));
    progress.written.close();
    progress.durable.close();
}

pub fn to_io<T>(result: Result<T>) -> io::Result<T> {
    result.map_err(io::Error::other)
}

fn to_range(bounds: &impl RangeBounds<u64>) -> Range<u64> {
    let start = match bounds.start_bound() {
        Bound::Included(&start) => start,
        Bound::Excluded(&before) => before.saturating_add(1),
        Bound::Unbounded => 0,
    };
    match bounds.end_bound() {
        Bound::Included(&last) => start..last.saturating_add(1),
        Bound::Excluded(&end) => start..end,
        Bound::Unbounded => start..u64::MAX,
    }
}

impl RaftLogReader<Types> for LogStore {
    async fn try_get_log_entries<R>(&mut self, bounds: R) -> io::Result<Vec<Entry>>
    where
        R: RangeBounds<u64> + Clone + Debug + Send,
    {
        let indices = to_range(&bounds);
        self.await_written(indices.end).await?;
        to_io(self.log.entries(indices).await)
    }

    /// Only replication calls this, so only this reads the entries' bytes.
    async fn limited_get_log_entries(&mut self, start: u64, end: u64) -> io::Result<Vec<Entry>> {
        self.await_written(end).await?;
        to_io(self.log.raw_entries(start..end, REQUEST_BYTES).await)
    }

    async fn read_vote(&mut self) -> io::Result<Option<Vote>> {
        Ok(self.log.saved(|saved| saved.vote).map(Into::into))
    }
}

impl RaftLogStorage<Types> for LogStore {
    type LogReader = Self;

    async fn get_log_state(&mut self) -> io::Result<LogState<Types>> {
        self.await_written(u64::MAX).await?;
        let last_purged_log_id = self.log.saved(|saved| saved.purged).map(Into::into);
        Ok(LogState { last_purged_log_id, last_log_id: self.log.last().0.map(Into::into) })
    }

    async fn get_log_reader(&mut self) -> Self {
        self.clone()
    }

    async fn save_vote(&mut self, vote: &Vote) -> io::Result<()> {
        self.settle().await?;
        let ballot = (*vote).into();
        to_io(self.log.save(move |saved| saved.vote = Some(ballot)).await)
    }

    async fn append<I>(&mut self, entries: I, callback: IOFlushed<Types>) -> io::Result<()>
    where
        I: IntoIterator<Item = Entry> + Send,
    {
        self.progress.queued.fetch_add(1, Ordering::Release);
        let job = (entries.into_iter().collect(), callback);
        self.queue.send(job).map_err(|_| io::Error::other("the log has stopped"))
    }

    async fn truncate_after(&mut self, last: Option<LogId>) -> io::Result<()> {
        self.settle().await?;
        to_io(self.log.truncate(last.map_or(0, |last| last.index + 1)).await)
    }

    async fn purge(&mut self, id: LogId) -> io::Result<()> {
        self.await_written(id.index + 1).await?;
        to_io(self.log.purge(id.into()).await)
    }
}
