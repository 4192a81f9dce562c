//! Reading one queue in order, and waiting at its end.

use std::ops::Range;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::ages::{live_offsets, store_ms_at};
use super::resolve::{Resolved, Resolver};
use super::{Filter, Source};
use crate::format::entry::Entry;
use crate::format::names;
use crate::state::TailingReader;
use crate::state::queue::{Queue, partition_point};
use crate::sync::{Waited, any_of, deadline_after, wait_any};
use crate::{Error, ErrorKind, QueueOffset, Record, Result};

/// How many entries are fetched at a time.
const READ_AHEAD: u64 = 512;
/// This many are a backlog, whose records are worth asking the disk for beforehand.
const BACKLOG: usize = 64;
/// A reader that has begun at the oldest message of a topic with its own age has this long to get ahead of the expiry.
const GRACE_MS: i64 = 100;

/// Where in a queue to begin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Start {
    /// At the first message that has not expired.
    Earliest,
    /// After the last message.
    Latest,
    /// At this offset, which must lie within the queue or at its end.
    At(QueueOffset),
    /// At the first message stored at or after this time, in Unix milliseconds.
    Time(i64),
}

/// A position in one queue. From [`Store::reader`](crate::Store::reader).
///
/// It keeps the store open, as a clone of the [`Store`](crate::Store) does. Every read can fail with
/// [`OutOfRange`](ErrorKind::OutOfRange), if retention or a deletion has overtaken the reader, and with
/// [`Damaged`](ErrorKind::Damaged). The reader then stays where it is; [`seek`](Self::seek) moves it on.
/// In a compacted topic it steps over whatever is gone instead.
#[derive(Debug)]
pub struct Reader {
    source: Arc<Source>,
    topic: String,
    id: u32,
    /// `None` until the queue has a message, or this reader waits for one.
    queue: Option<Arc<Queue>>,
    filter: Filter,
    position: u64,
    /// The entries that have been read ahead, from `position` on.
    buffered: std::vec::IntoIter<Entry>,
    resolver: Resolver,
    /// Set once this reader has waited at the queue's end.
    tailing: Option<TailingReader>,
}

/// The outcome of looking for a message, for a caller that is willing to wait.
enum Next {
    Ready(Record),
    /// There is none yet. Look again when the queue's `notifications` reach `target`.
    Wait {
        queue: Arc<Queue>,
        target: u64,
    },
}

impl Reader {
    pub(crate) fn new(source: &Arc<Source>, topic: &str, queue: u32, start: Start) -> Result<Self> {
        names::check_stored_queue(topic, queue)?;
        let mut reader = Self {
            source: Arc::clone(source),
            topic: topic.to_owned(),
            id: queue,
            queue: None,
            filter: Filter::default(),
            position: 0,
            buffered: Vec::new().into_iter(),
            resolver: Resolver::default(),
            tailing: None,
        };
        reader.seek(start)?;
        Ok(reader)
    }

    /// Delivers only the messages that match, from here on.
    #[must_use]
    pub fn with_filter(mut self, filter: Filter) -> Self {
        self.filter = filter;
        self
    }

    /// The offset of the next message to look at. This is what a consumer group saves.
    pub fn position(&self) -> QueueOffset {
        QueueOffset(self.position)
    }

    /// The offsets that the queue holds now.
    ///
    /// # Errors
    /// An I/O error from reading the queue's files.
    pub fn bounds(&mut self) -> Result<Range<QueueOffset>> {
        let bounds = self.current_bounds()?;
        Ok(QueueOffset(bounds.start)..QueueOffset(bounds.end))
    }

    /// Moves the reader.
    ///
    /// # Errors
    /// As [`Store::reader`](crate::Store::reader).
    pub fn seek(&mut self, to: Start) -> Result<()> {
        let bounds = self.current_bounds()?;
        self.position = match (to, &self.queue) {
            (Start::At(QueueOffset(at)), _) if (bounds.start..=bounds.end).contains(&at) => at,
            (Start::At(QueueOffset(at)), Some(queue))
                if at < bounds.start && queue.shared.settings().compact =>
            {
                bounds.start
            }
            (Start::At(QueueOffset(at)), Some(queue))
                if at < bounds.start && self.is_within_grace(queue, at)? =>
            {
                at
            }
            (Start::At(at), _) => return Err(self.out_of_range(at.0, bounds)),
            (Start::Latest, _) => bounds.end,
            (Start::Time(time), Some(queue)) => {
                partition_point(bounds, |at| Ok(store_ms_at(self.source.state(), queue, at)? < Some(time)))?
            }
            (Start::Earliest | Start::Time(_), _) => bounds.start,
        };
        self.buffered = Vec::new().into_iter();
        self.resolver = Resolver::default();
        Ok(())
    }

    /// The next message, or `None` at the queue's end. It does not wait.
    ///
    /// # Errors
    /// See [`Reader`].
    pub fn try_next(&mut self) -> Result<Option<Record>> {
        self.next_within(u64::MAX, usize::MAX)
    }

    /// The messages that are there now, up to `max_count` of them and `max_bytes` of whole records.
    /// The first is returned whatever its size. It does not wait.
    ///
    /// # Errors
    /// See [`Reader`]. An error that follows some messages is left for the next call.
    pub fn next_batch(&mut self, max_count: usize, max_bytes: usize) -> Result<Vec<Record>> {
        self.next_batch_before(QueueOffset(u64::MAX), max_count, max_bytes)
    }

    /// As [`next_batch`](Self::next_batch), but it stops looking at `end`. That bounds the time which a filter
    /// can spend on messages that do not match.
    ///
    /// # Errors
    /// As `next_batch`.
    pub fn next_batch_before(
        &mut self,
        end: QueueOffset,
        max_count: usize,
        max_bytes: usize,
    ) -> Result<Vec<Record>> {
        let mut batch = Vec::with_capacity(max_count.min(READ_AHEAD as usize));
        let mut bytes = 0;
        while batch.len() < max_count {
            let room = if batch.is_empty() { usize::MAX } else { max_bytes.saturating_sub(bytes) };
            match self.next_within(end.0, room) {
                Ok(Some(record)) => {
                    bytes += record.as_bytes().len();
                    batch.push(record);
                }
                Err(error) if batch.is_empty() => return Err(error),
                Ok(None) | Err(_) => break,
            }
        }
        Ok(batch)
    }

    /// The next message, waiting as long as it takes.
    ///
    /// # Errors
    /// [`Closed`](ErrorKind::Closed) or [`Failed`](ErrorKind::Failed) when no more can come. Also see [`Reader`].
    pub fn next_blocking(&mut self) -> Result<Record> {
        self.next_until(None)?.ok_or_else(Error::closed)
    }

    /// The next message, or `None` if none comes in time.
    ///
    /// # Errors
    /// As [`next_blocking`](Self::next_blocking).
    pub fn next_timeout(&mut self, timeout: Duration) -> Result<Option<Record>> {
        self.next_until(deadline_after(timeout))
    }

    /// The next message, awaited on any executor. Dropping the future loses no message.
    ///
    /// # Errors
    /// As [`next_blocking`](Self::next_blocking).
    pub async fn next_async(&mut self) -> Result<Record> {
        loop {
            match self.next_or_wait_target()? {
                Next::Ready(record) => return Ok(record),
                Next::Wait { queue, target } => {
                    let ended = self.source.log().offsets.stopped();
                    any_of([(&queue.notifications, target), (ended, 1)]).await;
                }
            }
        }
    }

    /// Waits until the queue has a message at this reader's position, whether or not it matches the filter.
    /// Unlike [`next_async`](Self::next_async) it reads nothing, so a slow disk cannot hold up the executor.
    ///
    /// # Errors
    /// [`Closed`](ErrorKind::Closed) or [`Failed`](ErrorKind::Failed) when no more can come.
    pub async fn arrival(&mut self) -> Result<()> {
        loop {
            let queue = self.start_tailing()?;
            // These are read first, so that a message which comes after the check is not missed.
            let target = queue.notifications.get() + 1;
            let has_ended = self.source.has_ended();
            if queue.contents().end() > self.position {
                return Ok(());
            }
            if has_ended {
                return Err(self.source.end_error());
            }
            any_of([(&queue.notifications, target), (self.source.log().offsets.stopped(), 1)]).await;
        }
    }

    /// Moves the reader to an offset that may have expired.
    pub(super) fn jump_to(&mut self, position: QueueOffset) {
        self.position = position.0;
        self.buffered = Vec::new().into_iter();
    }

    pub(super) fn set_filter(&mut self, filter: Filter) {
        self.filter = filter;
    }

    /// As [`try_next`](Self::try_next), but it gives up after a few messages that do not match.
    pub(super) fn next_nearby(&mut self) -> Result<Option<Record>> {
        self.next_within(self.position.saturating_add(READ_AHEAD), usize::MAX)
    }

    /// Whether dispatch has added messages that this reader has not looked at.
    pub(super) fn has_backlog(&self) -> bool {
        !self.buffered.as_slice().is_empty()
            || self.queue.as_ref().is_some_and(|queue| queue.contents().end() > self.position)
    }

    /// Lets go of the segment, so that an idle reader does not keep a deleted one's disk space.
    pub(super) fn release(&mut self) {
        self.resolver.release();
    }

    fn next_until(&mut self, deadline: Option<Instant>) -> Result<Option<Record>> {
        loop {
            match self.next_or_wait_target()? {
                Next::Ready(record) => return Ok(Some(record)),
                Next::Wait { queue, target } => {
                    let ended = self.source.log().offsets.stopped();
                    let waited = wait_any([(&queue.notifications, target), (ended, 1)], deadline);
                    if waited == Waited::TimedOut {
                        return Ok(None);
                    }
                }
            }
        }
    }

    /// The next message, or else what to wait for.
    fn next_or_wait_target(&mut self) -> Result<Next> {
        loop {
            // The target is read first, so that a message which comes after the look is not missed.
            let wait = match &self.queue {
                Some(queue) if self.tailing.is_some() && self.buffered.as_slice().is_empty() => {
                    Some(Next::Wait { queue: Arc::clone(queue), target: queue.notifications.get() + 1 })
                }
                _ => None,
            };
            let has_ended = self.source.has_ended();
            if let Some(record) = self.try_next()? {
                return Ok(Next::Ready(record));
            }
            if has_ended {
                return Err(self.source.end_error());
            }
            if let Some(wait) = wait {
                return Ok(wait);
            }
            if self.tailing.is_none() {
                self.start_tailing()?;
            }
        }
    }

    /// From now on, has each new message dispatched at once, which notifies its queue. Returns this reader's queue.
    fn start_tailing(&mut self) -> Result<Arc<Queue>> {
        self.source.watch()?;
        let state = self.source.state();
        if self.tailing.is_none() {
            self.tailing = Some(TailingReader::new(state));
        }
        let queue = self.queue.get_or_insert_with(|| state.queue_or_empty(&self.topic, self.id));
        Ok(Arc::clone(queue))
    }

    /// The next matching message before the queue offset `end`, unless its record has more than `max_bytes`.
    #[inline(always)]
    fn next_within(&mut self, end: u64, max_bytes: usize) -> Result<Option<Record>> {
        loop {
            if self.position >= end || (self.buffered.as_slice().is_empty() && !self.refill()?) {
                return Ok(None);
            }
            let (Some(queue), Some(&entry)) = (&self.queue, self.buffered.as_slice().first()) else {
                return Ok(None);
            };
            if entry.is_gone() || (entry.is_present() && !self.filter.may_match(entry, &self.topic)) {
                self.advance();
                continue;
            }
            if entry.size as usize > max_bytes {
                return Ok(None);
            }
            // A queue's records lie far apart in the log, so the processor cannot predict which comes next.
            if let Some(&upcoming) = self.buffered.as_slice().get(2) {
                self.resolver.prefetch(upcoming);
            }
            let record = match self.resolver.at_its_place(self.source.state(), queue, self.position, entry)? {
                Some(record)
                    if entry.offset >= queue.shared.doubtful_before() || !self.is_too_old(queue, &record) =>
                {
                    self.advance();
                    record
                }
                _ => match self.step_otherwise(entry)? {
                    Some(record) => record,
                    None => continue,
                },
            };
            if self.filter.matches(&record) {
                return Ok(Some(record));
            }
        }
    }

    #[cold]
    fn step_otherwise(&mut self, entry: Entry) -> Result<Option<Record>> {
        let Some(queue) = &self.queue else { return Ok(None) };
        match self.resolver.resolve(self.source.state(), queue, self.position, entry)? {
            Resolved::Found(at, record) if self.is_too_old(queue, &record) => self.fall_behind(Some(at))?,
            Resolved::Found(at, record) => {
                if at == self.position {
                    self.advance()
                } else {
                    self.jump_to(QueueOffset(at + 1))
                }
                return Ok(Some(record));
            }
            Resolved::Gone => self.advance(),
            Resolved::Expired => self.fall_behind(None)?,
        }
        Ok(None)
    }

    #[cold]
    fn is_too_old(&self, queue: &Queue, record: &Record) -> bool {
        let cutoff_ms = self.source.state().topics().cutoff_ms(&queue.shared);
        record.offset().0 < queue.shared.hidden_before()
            || Some(record.store_ms().saturating_add(GRACE_MS)) <= cutoff_ms
    }

    /// Whether the message at a queue offset has only just reached its topic's age.
    fn is_within_grace(&self, queue: &Queue, at: u64) -> Result<bool> {
        let state = self.source.state();
        let Some(cutoff_ms) = state.topics().cutoff_ms(&queue.shared) else { return Ok(false) };
        let is_kept = at >= queue.bounds(state.log().segments.start())?.start;
        Ok(is_kept && store_ms_at(state, queue, at)? > Some(cutoff_ms - GRACE_MS))
    }

    /// For a reader whose next message has expired or been deleted. That is an error, unless the topic is compacted.
    /// `too_old` is the message's queue offset, if the reader has seen its record.
    #[cold]
    fn fall_behind(&mut self, too_old: Option<u64>) -> Result<()> {
        let bounds = self.current_bounds()?;
        let is_compacted = self.queue.as_ref().is_some_and(|queue| queue.shared.settings().compact);
        let next = match too_old {
            _ if self.position < bounds.start && is_compacted => bounds.start,
            // Damage has kept the search for the queue's start from getting this far.
            Some(at) if self.position >= bounds.start => at + 1,
            _ => return Err(self.out_of_range(self.position, bounds)),
        };
        self.jump_to(QueueOffset(next));
        Ok(())
    }

    fn advance(&mut self) {
        self.buffered.next();
        self.position += 1;
    }

    /// Fills `buffered`, and says whether it got any entries. At the queue's end it first catches dispatch up.
    #[cold]
    fn refill(&mut self) -> Result<bool> {
        self.check_process()?;
        let mut failure = None;
        if self.queue.as_ref().is_none_or(|queue| queue.contents().end() <= self.position) {
            failure = self.catch_up().err().or_else(|| self.source.damage());
        }
        if let Some(queue) = &self.queue
            && self.position < queue.bounds(self.source.log().segments.start())?.start
        {
            self.fall_behind(None)?;
        }
        if let Some(queue) = &self.queue {
            let entries = queue.entries(self.position, READ_AHEAD)?;
            if entries.len() >= BACKLOG {
                let wanted = entries.iter().filter(|&&entry| {
                    entry.is_present() && !entry.is_gone() && self.filter.may_match(entry, &self.topic)
                });
                let records = wanted.map(|entry| entry.offset..entry.offset + u64::from(entry.size));
                self.source.state().prefetcher().expect(
                    &self.source.log().segments,
                    records,
                    self.resolver.has_read(),
                );
            }
            self.buffered = entries.into_iter();
        }
        if self.buffered.as_slice().is_empty() {
            self.resolver.release();
            if let Some(failure) = failure {
                return Err(failure);
            }
        }
        Ok(!self.buffered.as_slice().is_empty())
    }

    /// Catches dispatch up, and returns the offsets that the queue then holds.
    fn current_bounds(&mut self) -> Result<Range<u64>> {
        self.check_process()?;
        // What lies before damage can still be read. The read that gets there reports it.
        if let Err(error) = self.catch_up()
            && error.kind() != ErrorKind::Damaged
        {
            return Err(error);
        }
        match &self.queue {
            Some(queue) => live_offsets(self.source.state(), queue),
            None => Ok(0..0),
        }
    }

    /// Catches dispatch up, and looks for the queue if it did not exist before.
    fn catch_up(&mut self) -> Result<()> {
        let result = self.source.catch_up();
        if self.queue.is_none() {
            self.queue = self.source.state().queue(&self.topic, self.id);
        }
        result.map(drop)
    }

    /// In a forked child, a lock that another thread held is never released. So this comes before any is taken.
    fn check_process(&self) -> Result<()> {
        self.source.log().offsets.process().check()
    }

    fn out_of_range(&self, offset: u64, bounds: Range<u64>) -> Error {
        Error::out_of_range(&self.topic, self.id, offset, bounds)
    }
}
