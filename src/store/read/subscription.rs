//! Following a whole topic or the whole log, as a blocking iterator or as a stream.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::topic_reader::{Step, TopicReader};
use super::{Filter, Scan, Source, Start};
use crate::sync::{Waited, Watch, Watermark, deadline_after, wait_any};
use crate::{Error, ErrorKind, Position, Record, Result};

/// After this many looks that find only unwanted messages, a wait checks its deadline and a stream lets other tasks run.
const MAX_SKIPS: usize = 32;

/// The messages of a topic or of the whole log, those that are there and those that come.
/// From [`Store::subscribe`](crate::Store::subscribe) and the calls beside it.
///
/// It is a [`Stream`](futures_core::Stream) on any executor, and `for` blocks on it. Both end when the store is
/// closed and all has been read, and after an error from which there is no going on. It keeps the store open.
///
/// A topic's queues take turns. If retention or a deletion overtakes one, the subscription gives
/// [`OutOfRange`](ErrorKind::OutOfRange) once, and then goes on at the first message left.
#[derive(Debug)]
pub struct Subscription {
    source: Arc<Source>,
    feed: Feed,
    filter: Filter,
    /// A stream's registrations with the feed's watermark, and with the store's stop.
    watches: [Watch; 2],
    has_ended: bool,
}

#[derive(Debug)]
enum Feed {
    Topic(Box<TopicReader>),
    Log(Scan),
}

impl Feed {
    /// It rises when there may be more to read.
    fn watermark<'a>(&'a self, source: &'a Source) -> &'a Watermark {
        match self {
            Self::Topic(reader) => reader.notifications(),
            Self::Log(_) => source.log().visible(),
        }
    }
}

/// The outcome of looking for a message, for a caller that is willing to wait.
enum Next {
    Ready(Record),
    /// Look again at once.
    Again,
    /// Look again when the feed's watermark gets here.
    Wait(u64),
}

impl Subscription {
    pub(crate) fn of_topic(
        source: &Arc<Source>,
        group: Option<&str>,
        topic: &str,
        start: Start,
    ) -> Result<Self> {
        Self::new(source, Feed::Topic(Box::new(TopicReader::new(source, group, topic, start)?)))
    }

    pub(crate) fn of_log(source: &Arc<Source>, from: u64) -> Result<Self> {
        Self::new(source, Feed::Log(Scan::new(source, Some(from)).checked()?))
    }

    fn new(source: &Arc<Source>, feed: Feed) -> Result<Self> {
        source.watch()?;
        let watches = [Watch::new(0), Watch::new(1)];
        Ok(Self { source: Arc::clone(source), feed, filter: Filter::default(), watches, has_ended: false })
    }

    /// Delivers only the messages that match, from here on.
    #[must_use]
    pub fn with_filter(mut self, filter: Filter) -> Self {
        if let Feed::Topic(reader) = &mut self.feed {
            reader.set_filter(&filter);
        }
        self.filter = filter;
        self
    }

    /// Where the subscription stands, to be saved for `group`: at first in each queue of its topic, and after a save in
    /// those where it has moved.
    ///
    /// The positions are conditional. If another consumer has moved the group since this one began or last saved, the
    /// save or the atomic append fails with [`Conflict`](ErrorKind::Conflict) and writes nothing. Subscribe again then.
    /// After any other refusal, the same positions can be given again. But never repeat an append that has given a
    /// ticket. If that fails, subscribe again too.
    ///
    /// One to the whole log has none. It resumes at the end of its last record.
    pub fn positions<'a>(&'a self, group: &'a str) -> Vec<Position<'a>> {
        match &self.feed {
            Feed::Topic(reader) => reader.positions(group),
            Feed::Log(_) => Vec::new(),
        }
    }

    /// The next message, or `None` if there is none now. It does not wait.
    ///
    /// # Errors
    /// As a [`Reader`](crate::Reader), or for the whole log, as a [`Scan`].
    pub fn try_next(&mut self) -> Result<Option<Record>> {
        self.source.log().offsets.process().check()?;
        loop {
            match self.step()? {
                Step::Found(record) => return Ok(Some(record)),
                Step::Skipped => {}
                Step::End => return Ok(None),
            }
        }
    }

    /// The next message, or `None` if none comes in time.
    ///
    /// # Errors
    /// [`Closed`](ErrorKind::Closed) or [`Failed`](ErrorKind::Failed) when no more can come. Otherwise as
    /// [`try_next`](Self::try_next).
    pub fn next_timeout(&mut self, timeout: Duration) -> Result<Option<Record>> {
        self.next_until(deadline_after(timeout))
    }

    fn next_until(&mut self, deadline: Option<Instant>) -> Result<Option<Record>> {
        loop {
            let target = match self.look()? {
                Next::Ready(record) => return Ok(Some(record)),
                Next::Again if deadline.is_some_and(|deadline| deadline <= Instant::now()) => {
                    return Ok(None);
                }
                Next::Again => continue,
                Next::Wait(target) => target,
            };
            let ended = self.source.log().offsets.stopped();
            let more = (self.feed.watermark(&self.source), target);
            if wait_any([more, (ended, 1)], deadline) == Waited::TimedOut {
                return Ok(None);
            }
        }
    }

    fn look(&mut self) -> Result<Next> {
        self.source.log().offsets.process().check()?;
        // These are read first, so that a message which comes after the look is not missed.
        let target = self.feed.watermark(&self.source).get() + 1;
        let has_ended = self.source.has_ended();
        for _ in 0..MAX_SKIPS {
            match self.step()? {
                Step::Found(record) => return Ok(Next::Ready(record)),
                Step::Skipped => {}
                Step::End if has_ended => return Err(self.source.end_error()),
                Step::End => return Ok(Next::Wait(target)),
            }
        }
        Ok(Next::Again)
    }

    fn step(&mut self) -> Result<Step> {
        match &mut self.feed {
            Feed::Topic(reader) => reader.step(),
            Feed::Log(scan) => Ok(match scan.next_or_later()? {
                Some(record) if self.filter.matches(&record) => Step::Found(record),
                Some(_) => Step::Skipped,
                None => Step::End,
            }),
        }
    }

    /// What an iterator or a stream gives for an error.
    fn item_for(&mut self, error: Error) -> Option<Result<Record>> {
        self.has_ended = error.kind() != ErrorKind::OutOfRange || matches!(self.feed, Feed::Log(_));
        (error.kind() != ErrorKind::Closed).then_some(Err(error))
    }

    fn next_blocking(&mut self) -> Option<Result<Record>> {
        if self.has_ended {
            return None;
        }
        self.next_until(None).map_or_else(|error| self.item_for(error), |record| record.map(Ok))
    }

    fn cancel_watches(&mut self) {
        if !self.source.log().offsets.process().is_current() {
            return;
        }
        let [more, stop] = &mut self.watches;
        self.feed.watermark(&self.source).cancel(more);
        self.source.log().offsets.stopped().cancel(stop);
    }
}

impl futures_core::Stream for Subscription {
    type Item = Result<Record>;

    fn poll_next(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        let this = self.get_mut();
        while !this.has_ended {
            this.cancel_watches();
            let [more, stop] = match this.look() {
                Ok(Next::Ready(record)) => return Poll::Ready(Some(Ok(record))),
                Err(error) => return Poll::Ready(this.item_for(error)),
                Ok(Next::Again) => {
                    context.waker().wake_by_ref();
                    return Poll::Pending;
                }
                Ok(Next::Wait(target)) => {
                    this.watches[0] = Watch::new(target);
                    &mut this.watches
                }
            };
            let has_more = this.feed.watermark(&this.source).poll(more, context.waker()).is_ready();
            if !has_more && this.source.log().offsets.stopped().poll(stop, context.waker()).is_pending() {
                return Poll::Pending;
            }
        }
        Poll::Ready(None)
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.cancel_watches();
    }
}

/// A [`Subscription`] as an iterator that blocks. `S` is the subscription, or a borrow of it.
// A subscription is no iterator itself, since `next` would then be ambiguous for a stream's user.
#[derive(Debug)]
pub struct BlockingIter<S>(S);

impl<S: std::borrow::BorrowMut<Subscription>> Iterator for BlockingIter<S> {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        self.0.borrow_mut().next_blocking()
    }
}

impl IntoIterator for Subscription {
    type Item = Result<Record>;
    type IntoIter = BlockingIter<Self>;

    fn into_iter(self) -> Self::IntoIter {
        BlockingIter(self)
    }
}

impl IntoIterator for &mut Subscription {
    type Item = Result<Record>;
    type IntoIter = BlockingIter<Self>;

    fn into_iter(self) -> Self::IntoIter {
        BlockingIter(self)
    }
}
