//! One consumer thread, which tails its share of the queues.

use std::cell::RefCell;
use std::sync::atomic::{AtomicU64, Ordering};
use std::task::Poll;
use std::time::{Duration, Instant};

use futures::channel::oneshot;
use futures::stream::FuturesUnordered;
use futures::{StreamExt, executor, future};
use uringlog::{Reader, Start, Store};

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

#[derive(Debug)]
pub struct Consumer(Vec<Reader>);

impl Consumer {
    pub fn new(store: &Store, messages: &Messages, id: u32, consumers: u32) -> uringlog::Result<Self> {
        let addresses = (u64::from(id)..messages.queue_count())
            .step_by(consumers as usize)
            .map(|slot| messages.address(slot));
        addresses
            .map(|(topic, queue)| store.reader(topic, queue, Start::Earliest))
            .collect::<Result<_, _>>()
            .map(Self)
    }

    /// Consumes until the sender of `done` is dropped, and counts each message in `consumed`.
    pub fn run(
        &mut self,
        epoch: Instant,
        consumed: &AtomicU64,
        done: oneshot::Receiver<()>,
    ) -> uringlog::Result<Latencies> {
        let latencies = RefCell::new(Latencies::default());
        let tail = async |reader: &mut Reader| -> uringlog::Result<()> {
            loop {
                for _ in 0..BATCH {
                    let due = reader.next_async().await?.flag();
                    latencies.borrow_mut().record(since_stamp(epoch, due));
                    consumed.fetch_add(1, Ordering::Relaxed);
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
