//! The promise of an acknowledgement.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::Flusher;
use crate::sync::{Waited, Watch, deadline_after};
use crate::{Error, ErrorKind, LogOffset, MessageId, QueueOffset, Receipt, Result};

/// An append that has its place in the log, and may not be acknowledged yet.
///
/// Call [`wait`](Self::wait), or `.await` it on any executor. Dropping it cancels nothing: the message is
/// synced all the same. Under a strategy that acknowledges at once, it is ready from the start.
#[derive(Debug)]
#[must_use = "the message is not acknowledged until the ticket says so"]
pub struct Ticket {
    receipt: Receipt,
    /// `None` when no sync is waited for.
    flusher: Option<Arc<Flusher>>,
    watch: Watch,
}

impl Ticket {
    pub(crate) fn new(receipt: Receipt, flusher: Option<Arc<Flusher>>) -> Self {
        Self { watch: Watch::new(receipt.end.0), receipt, flusher }
    }

    /// Where the record starts in the log, acknowledged or not.
    pub fn offset(&self) -> LogOffset {
        self.receipt.offset
    }

    /// The message's id, acknowledged or not.
    pub fn id(&self) -> MessageId {
        self.receipt.id
    }

    /// The message's position in its queue, acknowledged or not.
    pub fn queue_offset(&self) -> QueueOffset {
        self.receipt.queue_offset
    }

    /// Whether waiting would return at once, with the receipt or with an error.
    pub fn is_ready(&self) -> bool {
        self.pending().is_none_or(|flusher| flusher.offsets().is_stopped())
    }

    /// The flusher, while the sync is still to come.
    fn pending(&self) -> Option<&Flusher> {
        self.flusher.as_deref().filter(|flusher| flusher.offsets().acknowledged().get() < self.watch.target())
    }

    /// Blocks until the append is acknowledged.
    ///
    /// # Errors
    /// [`ErrorKind::Failed`] if the store stopped writing first. The message may still be there after a reopen.
    pub fn wait(self) -> Result<Receipt> {
        self.wait_until(None)
    }

    /// As [`wait`](Self::wait), for a limited time. The ticket can be waited on again.
    ///
    /// # Errors
    /// [`ErrorKind::OutcomeUnknown`], with the record's offset, when the time runs out. Otherwise as `wait`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Receipt> {
        if let Some(flusher) = self.pending() {
            flusher.wake();
        }
        self.wait_until(deadline_after(timeout))
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Result<Receipt> {
        let Some(flusher) = self.pending() else { return Ok(self.receipt) };
        let offsets = flusher.offsets();
        let target = self.watch.target();
        let offset = self.receipt.offset.0;
        let waited = match deadline {
            None => flusher.wait_for(target),
            Some(_) => offsets.acknowledged().wait(target, deadline),
        };
        match waited {
            Waited::Reached => Ok(self.receipt),
            Waited::Closed => Err(offsets.stop_error().at(offset)),
            Waited::TimedOut => {
                let text = format!(
                    "the sync of the record at log offset {offset} has not finished; it may yet succeed"
                );
                Err(Error::new(ErrorKind::OutcomeUnknown, text).at(offset))
            }
        }
    }
}

impl Future for Ticket {
    type Output = Result<Receipt>;

    fn poll(self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Self::Output> {
        let Self { receipt, flusher, watch } = self.get_mut();
        let Some(flusher) = flusher else { return Poll::Ready(Ok(*receipt)) };
        flusher.wake();
        let offsets = flusher.offsets();
        let outcome = |is_acknowledged: bool| {
            if is_acknowledged { Ok(*receipt) } else { Err(offsets.stop_error().at(receipt.offset.0)) }
        };
        offsets.acknowledged().poll(watch, context.waker()).map(outcome)
    }
}

impl Drop for Ticket {
    fn drop(&mut self) {
        if let Some(flusher) = self.pending() {
            flusher.wake();
        }
        if let Some(flusher) = &self.flusher {
            flusher.offsets().acknowledged().cancel(&mut self.watch);
        }
    }
}
