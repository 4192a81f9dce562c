//! The promise of an acknowledgement.

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::Flusher;
use crate::log::Epoch;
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
    epoch: Epoch,
    watch: Watch,
}

impl Ticket {
    pub(crate) fn new(receipt: Receipt, epoch: Epoch, flusher: Option<Arc<Flusher>>) -> Self {
        Self { watch: Watch::new(receipt.end.0), receipt, flusher, epoch }
    }

    /// Where the record starts in the log, acknowledged or not.
    pub fn offset(&self) -> LogOffset {
        self.receipt.offset
    }

    /// The message's id, acknowledged or not.
    pub fn id(&self) -> MessageId {
        self.receipt.id
    }

    #[cfg(feature = "server")]
    pub(crate) fn receipt(&self) -> &Receipt {
        &self.receipt
    }

    /// The message's position in its queue, acknowledged or not. As [`Receipt::queue_offset`].
    pub fn queue_offset(&self) -> Option<QueueOffset> {
        self.receipt.queue_offset
    }

    /// Whether waiting would return at once, with the receipt or with an error.
    pub fn is_ready(&self) -> bool {
        if self.check_process().is_err() {
            return true;
        }
        self.pending().is_none_or(|flusher| flusher.offsets().is_stopped() || self.epoch.has_ended())
    }

    /// A forked child must neither sync nor wake anyone, and no thread there would end its wait.
    fn check_process(&self) -> Result<()> {
        self.flusher.as_ref().map_or(Ok(()), |flusher| flusher.offsets().process().check())
    }

    /// The flusher, while the sync is still to come.
    fn pending(&self) -> Option<&Flusher> {
        self.flusher
            .as_deref()
            .filter(|flusher| flusher.offsets().acknowledged_in(&self.epoch).get() < self.watch.target())
    }

    /// Blocks until the append is acknowledged.
    ///
    /// # Errors
    /// [`ErrorKind::Failed`] if the store stopped writing first. The message may still be there after a reopen.
    /// [`ErrorKind::OutcomeUnknown`] if the store is a replica, and lost the lead first.
    pub fn wait(self) -> Result<Receipt> {
        self.wait_until(None)
    }

    /// As [`wait`](Self::wait), for a limited time. The ticket can be waited on again.
    ///
    /// # Errors
    /// [`ErrorKind::OutcomeUnknown`], with the record's offset, when the time runs out. Otherwise as `wait`.
    pub fn wait_timeout(&self, timeout: Duration) -> Result<Receipt> {
        self.check_process()?;
        if let Some(flusher) = self.pending() {
            flusher.wake();
        }
        self.wait_until(deadline_after(timeout))
    }

    fn wait_until(&self, deadline: Option<Instant>) -> Result<Receipt> {
        let Some(flusher) = self.pending() else { return Ok(self.receipt) };
        self.check_process()?;
        let offsets = flusher.offsets();
        let target = self.watch.target();
        let offset = self.receipt.offset.0;
        let waited = if deadline.is_none() && !offsets.has_owner() {
            flusher.wait_for(target)
        } else {
            offsets.acknowledged_in(&self.epoch).wait(target, deadline)
        };
        match waited {
            Waited::Reached | Waited::Closed => outcome(flusher, &self.epoch, self.receipt),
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
        self.check_process()?;
        let Self { receipt, flusher, epoch, watch } = self.get_mut();
        let Some(flusher) = flusher else { return Poll::Ready(Ok(*receipt)) };
        flusher.wake();
        let watermark = flusher.offsets().acknowledged_in(epoch);
        watermark.poll(watch, context.waker()).map(|_| outcome(flusher, epoch, *receipt))
    }
}

/// For a wait that has ended, and not by a timeout.
fn outcome(flusher: &Flusher, epoch: &Epoch, receipt: Receipt) -> Result<Receipt> {
    flusher
        .offsets()
        .outcome(epoch, receipt.end.0)
        .map(|()| receipt)
        .map_err(|error| error.at(receipt.offset.0))
}

impl Drop for Ticket {
    #[inline]
    fn drop(&mut self) {
        if let Some(flusher) = self.flusher.as_ref().filter(|_| self.check_process().is_ok()) {
            self.pending().inspect(|flusher| flusher.wake());
            flusher.offsets().acknowledged_in(&self.epoch).cancel(&mut self.watch);
        }
    }
}
