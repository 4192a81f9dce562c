//! Appends that await room in the store. They hold no thread, and do not wait for ever.

use std::cell::Cell;
use std::pin::pin;
use std::rc::Rc;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};

use super::error::{ServeError, ServeResult};
use super::line::Line;
use super::store::AsyncStore;
use super::topics::Topics;
use crate::rocketmq::OwnedBatch;
use crate::server::net::Pacer;
use crate::{Message, Result, Ticket};

/// An append gives up when the store has taken no message from anyone for this long.
const MAX_STALL: Duration = Duration::from_secs(5);
/// While other appends succeed, the store is only slow, and an append waits for up to this long.
const MAX_WAIT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Appender {
    store: Rc<AsyncStore>,
    topics: Rc<Topics>,
    pacer: Rc<Pacer>,
    last_success: Cell<Instant>,
    /// Held by the first of the appends that wait for room.
    waiting: Mutex<()>,
    pub line: Line,
    appended: Cell<u64>,
    timed: Cell<u64>,
}

impl Appender {
    pub fn new(store: Rc<AsyncStore>, topics: Rc<Topics>, pacer: Rc<Pacer>) -> Self {
        let last_success = Cell::new(Instant::now());
        Self {
            store,
            topics,
            pacer,
            last_success,
            waiting: Mutex::new(()),
            line: Line::default(),
            appended: Cell::new(0),
            timed: Cell::new(0),
        }
    }

    /// How many messages the server has appended.
    pub fn appended(&self) -> u64 {
        self.appended.get()
    }

    /// How many of those are in no queue at first, since they wait for their time.
    pub fn timed(&self) -> u64 {
        self.timed.get()
    }

    /// As [`append`](Self::append). If that succeeds, the topic is created or widened so that it has the queue.
    pub async fn append_batch(&self, batch: &OwnedBatch) -> ServeResult<Ticket> {
        let ticket = self.append(&batch.to_messages()).await?;
        self.topics.create_if_absent(&batch.topic, batch.queue, batch.proposed_queues);
        self.topics.uncover(&batch.topic, batch.queue);
        if batch.deliver_at_ms.is_some() {
            self.timed.update(|count| count + batch.messages.len() as u64);
        }
        Ok(ticket)
    }

    /// Gives the messages their place in the log. After an error, nothing was written.
    pub async fn append(&self, messages: &[Message<'_>]) -> ServeResult<Ticket> {
        let began = Instant::now();
        let mut append = pin!(self.append_when_there_is_room(messages));
        loop {
            if let Ok(outcome) = timeout_at(self.deadline(began), &mut append).await {
                let ticket = outcome.map_err(|error| self.store.report(error))?;
                self.last_success.set(Instant::now());
                self.appended.update(|count| count + messages.len() as u64);
                return Ok(ticket);
            }
            // Another append's success may have moved the deadline.
            if Instant::now() >= self.deadline(began) {
                let error = if self.store.direct().lacks_segment() {
                    ServeError::NoSegment
                } else {
                    ServeError::Busy
                };
                return Err(error(began.elapsed()));
            }
        }
    }

    /// Appends that had to wait resume one by one. All at once, they would keep the thread from other clients.
    async fn append_when_there_is_room(&self, messages: &[Message<'_>]) -> Result<Ticket> {
        let mut append = pin!(self.store.direct().append_batch_async(messages));
        if let Some(outcome) = append.as_mut().now_or_never() {
            return outcome;
        }
        let _place = self.line.join();
        let _first_in_line = self.waiting.lock().await;
        self.pacer.yield_to_network().await;
        append.await
    }

    fn deadline(&self, began: Instant) -> Instant {
        let stalled_since = began.max(self.last_success.get());
        (stalled_since + MAX_STALL).min(began + MAX_WAIT)
    }
}
