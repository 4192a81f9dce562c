//! The thread that delivers timed messages.
//!
//! A delivery is one append: the message, and the state record that ends its timer. So no crash can repeat or lose it.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use crate::clock::Clock;
use crate::format::snapshot::Timer;
use crate::format::state;
use crate::store::write::{Appender, Batch};
use crate::sync::{deadline_after, wait_any};
use crate::{Error, ErrorKind, Result};

/// While messages wait, the wall clock is read at least this often, since it can be set.
const MAX_SLEEP_MS: i64 = 1000;
/// The pause after a failure that can pass, such as a full disk.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub struct Delivery {
    appender: Arc<Appender>,
    clock: Clock,
    /// The log offsets of the timers that have been taken from the schedule, in the order of delivery.
    due: VecDeque<u64>,
    /// How often the log's end had been moved at the last round.
    restarts: u64,
}

impl Delivery {
    pub fn new(appender: Arc<Appender>, clock: Clock) -> Self {
        Self { appender, clock, due: VecDeque::new(), restarts: 0 }
    }

    pub fn run(mut self) -> Result<()> {
        let appender = Arc::clone(&self.appender);
        let stopped = appender.state().log().offsets.stopped();
        let wakeups = appender.state().timer_wakeups();
        while stopped.get() == 0 {
            // The count is read first, so that a timer which is added after the look is not missed.
            let next_wakeup = (wakeups, wakeups.get() + 1);
            match self.round() {
                Err(error) if error.is_final() => return Err(error),
                Err(error) => {
                    tracing::debug!("timed messages wait: {error}");
                    stopped.wait(1, deadline_after(RETRY_PAUSE));
                }
                Ok(()) => {
                    let next_due_ms = appender.state().tables().timers.next_due_ms();
                    let sleep_ms = next_due_ms.map(|due_ms| due_ms.saturating_sub(self.clock.now_ms()));
                    let sleep = sleep_ms.map(|ms| Duration::from_millis(ms.clamp(0, MAX_SLEEP_MS) as u64));
                    let next_restart = (appender.state().log().offsets.restarts(), self.restarts + 1);
                    wait_any([next_wakeup, next_restart, (stopped, 1)], sleep.and_then(deadline_after));
                }
            }
        }
        Ok(())
    }

    /// Delivers the earliest of the messages that are due.
    pub fn round(&mut self) -> Result<()> {
        let state = Arc::clone(self.appender.state());
        let restarts = state.log().offsets.restarts().get();
        if std::mem::replace(&mut self.restarts, restarts) != restarts {
            // A truncation may have erased deliveries, or the cancellations that stood in their way.
            self.due.clear();
            state.tables().timers.reschedule();
        }
        if self.due.is_empty() && state.tables().timers.next_due_ms().is_some() {
            if !self.clock.is_trusted() {
                return Err(Error::new(ErrorKind::WouldBlock, "the time is not known yet"));
            }
            let now_ms = self.clock.now_ms();
            self.due = state.tables().timers.take_due(now_ms).into();
        }
        while let Some(&at) = self.due.front() {
            let timer = state.tables().timers.at(at);
            match timer.map_or(Ok(()), |timer| self.deliver(timer)) {
                // Retention has written it again meanwhile, and it is back in the schedule.
                Err(error) if error.kind() == ErrorKind::NotFound => {}
                // The message is damaged, or too large for today's options. It stays in the log.
                Err(error) if matches!(error.kind(), ErrorKind::Damaged | ErrorKind::InvalidInput) => {
                    tracing::warn!("the timed message at log offset {at} waits until the next open: {error}");
                }
                other => other?,
            }
            self.due.pop_front();
        }
        Ok(())
    }

    fn deliver(&self, timer: Timer) -> Result<()> {
        self.appender.state().log().offsets.check_epoch()?;
        let record = self.appender.state().timer_record(timer)?;
        let message = state::waiting_message(record.view()).map(|waiting| waiting.to_message());
        self.appender.write_if_due(Batch::EndTimer(timer, message.as_ref()))
    }
}
