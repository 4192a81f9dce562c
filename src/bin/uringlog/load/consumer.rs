//! One consumer thread, which tails its share of the queues.

use std::cell::RefCell;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, executor, future};
use uringlog::{QueueOffset, Reader, Record, Start, Store};

use super::latencies::Latencies;
use super::messages::Messages;

/// How many messages one queue may deliver before the thread yields to its other queues.
const BATCH: usize = 64;

/// Encodes a time for a message's `flag` field, from which a consumer works out the end-to-end latency.
/// It is in microseconds since `epoch`, and wraps after 71 minutes.
pub fn stamp(epoch: Instant, time: Instant) -> i32 {
    time.saturating_duration_since(epoch).as_micros() as i32
}

/// The time that has passed since a [`stamp`].
pub fn since_stamp(epoch: Instant, then: i32) -> Duration {
    Duration::from_micros((stamp(epoch, Instant::now()).wrapping_sub(then) as u32).into())
}

/// How far all consumers together have come in one phase. The counts publish no other data.
#[derive(Debug)]
pub struct Progress {
    start: Instant,
    consumed: AtomicU64,
    /// The queues that start with a backlog, and have not been read to their end yet.
    queues_behind: AtomicU64,
    caught_up: OnceLock<Reading>,
}

/// How many messages the consumers had read at some time after the start of a phase.
#[derive(Clone, Copy, Debug)]
pub struct Reading {
    pub elapsed: Duration,
    pub consumed: u64,
}

impl Progress {
    pub fn new(start: Instant, consumers: &[Consumer]) -> Self {
        let queues = consumers.iter().flat_map(|consumer| &consumer.0);
        let behind = queues.filter(|queue| queue.backlog_end.is_some()).count() as u64;
        Self { start, consumed: AtomicU64::new(0), queues_behind: behind.into(), caught_up: OnceLock::new() }
    }

    pub fn now(&self) -> Reading {
        Reading { elapsed: self.start.elapsed(), consumed: self.consumed.load(Ordering::Relaxed) }
    }

    /// When the last queue with a backlog was first read to its end, if that has happened.
    pub fn caught_up(&self) -> Option<Reading> {
        self.caught_up.get().copied()
    }

    fn queue_caught_up(&self) {
        // `AcqRel` lets the last queue's thread see what the others had counted in `consumed`.
        if self.queues_behind.fetch_sub(1, Ordering::AcqRel) == 1 {
            self.caught_up.get_or_init(|| self.now());
        }
    }
}

#[derive(Debug)]
struct Queue {
    reader: Reader,
    /// With a backlog, the offset of the first message after it.
    backlog_end: Option<QueueOffset>,
}

#[derive(Debug)]
pub struct Consumer(Vec<Queue>);

impl Consumer {
    pub fn new(store: &Store, messages: &Messages, id: u32, consumers: u32) -> uringlog::Result<Self> {
        let mut queues = Vec::new();
        for slot in (u64::from(id)..messages.queue_count()).step_by(consumers as usize) {
            let (topic, queue) = messages.address(slot);
            queues.push(Queue { reader: store.reader(topic, queue, Start::Earliest)?, backlog_end: None });
        }
        Ok(Self(queues))
    }

    /// Takes all that the queues hold now as the backlog of the next run.
    pub fn mark_backlog(&mut self) -> uringlog::Result<()> {
        for queue in &mut self.0 {
            queue.backlog_end = Some(queue.reader.bounds()?.end);
        }
        Ok(())
    }

    /// Consumes until the sender of `done` is dropped. Returns the end-to-end latencies of the messages
    /// that were sent in this phase.
    pub fn run(&mut self, progress: &Progress, done: oneshot::Receiver<()>) -> uringlog::Result<Latencies> {
        let latencies = RefCell::new(Latencies::default());
        let tail = async |Queue { reader, backlog_end }: &mut Queue| -> uringlog::Result<()> {
            let consume = |record: Record| {
                if backlog_end.is_none_or(|end| record.queue_offset() >= end) {
                    latencies.borrow_mut().record(since_stamp(progress.start, record.flag()));
                }
                progress.consumed.fetch_add(1, Ordering::Relaxed);
            };
            if backlog_end.is_some() {
                let mut read = 0;
                while let Some(record) = reader.try_next()? {
                    consume(record);
                    read += 1;
                    if read % BATCH == 0 {
                        yield_now().await;
                    }
                }
                progress.queue_caught_up();
            }
            loop {
                for _ in 0..BATCH {
                    consume(reader.next_async().await?);
                }
                yield_now().await;
            }
        };
        let mut tails: FuturesUnordered<_> = self.0.iter_mut().map(&tail).collect();
        if let future::Either::Right((Some(failed), _)) =
            executor::block_on(future::select(done, tails.next()))
        {
            failed?;
        }
        Ok(latencies.take())
    }
}

async fn yield_now() {
    let mut yielded = false;
    future::poll_fn(|context| {
        if std::mem::replace(&mut yielded, true) {
            return Poll::Ready(());
        }
        context.waker().wake_by_ref();
        Poll::Pending
    })
    .await;
}
