//! Appends that await room in the store. They hold no thread, and do not wait for ever.

use std::cell::Cell;
use std::pin::pin;
use std::time::Duration;

use futures::FutureExt;
use tokio::sync::Mutex;
use tokio::time::{Instant, timeout_at};
use uringlog::{Message, Store, Ticket};

use super::pacer::Pacer;

/// An append gives up when the store has taken no message from anyone for this long.
const MAX_STALL: Duration = Duration::from_secs(5);
/// While others do get in, the store is only slow, and an append waits for up to this long.
const MAX_WAIT: Duration = Duration::from_secs(30);

#[derive(Debug)]
pub struct Appender {
    store: Store,
    last_success: Cell<Instant>,
    /// Held by the first of the appends that wait for room.
    waiting: Mutex<()>,
}

/// In either case nothing was written.
#[derive(Debug)]
pub enum AppendError {
    Store(uringlog::Error),
    TimedOut { waited: Duration },
}

impl Appender {
    pub fn new(store: Store) -> Self {
        Self { store, last_success: Cell::new(Instant::now()), waiting: Mutex::new(()) }
    }

    pub async fn append(&self, messages: &[Message<'_>], pacer: &Pacer) -> Result<Ticket, AppendError> {
        let began = Instant::now();
        let mut append = pin!(self.append_in_turn(messages, pacer));
        loop {
            if let Ok(outcome) = timeout_at(self.deadline(began), &mut append).await {
                let ticket = outcome.map_err(AppendError::Store)?;
                self.last_success.set(Instant::now());
                return Ok(ticket);
            }
            if Instant::now() >= self.deadline(began) {
                return Err(AppendError::TimedOut { waited: began.elapsed() });
            }
        }
    }

    /// Appends that were held back go one by one. All at once, they would keep the thread from other clients.
    async fn append_in_turn(&self, messages: &[Message<'_>], pacer: &Pacer) -> uringlog::Result<Ticket> {
        let mut append = pin!(self.store.append_batch_async(messages));
        if let Some(outcome) = append.as_mut().now_or_never() {
            return outcome;
        }
        let _first = self.waiting.lock().await;
        pacer.yield_to_network().await;
        append.await
    }

    fn deadline(&self, began: Instant) -> Instant {
        let stalled_since = began.max(self.last_success.get());
        (stalled_since + MAX_STALL).min(began + MAX_WAIT)
    }
}
