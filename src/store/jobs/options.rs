//! How a work queue hands out its jobs.

use std::time::Duration;

use crate::{Error, Filter, Result};

/// The settings of a [`WorkQueue`](crate::WorkQueue). They are not stored, so give each handle of a group the same.
#[derive(Clone, Debug)]
#[must_use]
pub struct WorkOptions {
    pub(crate) lease: Duration,
    pub(crate) max_attempts: u32,
    pub(crate) back_off: (Duration, Duration),
    pub(crate) ordered: bool,
    pub(crate) filter: Filter,
    pub(crate) max_open: usize,
    pub(crate) skip_backlog: bool,
}

impl Default for WorkOptions {
    fn default() -> Self {
        Self {
            lease: Duration::from_secs(30),
            max_attempts: 16,
            back_off: (Duration::from_secs(1), Duration::from_secs(600)),
            ordered: false,
            filter: Filter::default(),
            max_open: 1 << 17,
            skip_backlog: false,
        }
    }
}

impl WorkOptions {
    /// How long a claim keeps a job from other workers. It is at least 1 ms. Default: 30 s.
    pub fn lease(self, lease: Duration) -> Self {
        Self { lease, ..self }
    }

    /// A job that has failed this often becomes a dead letter. `u32::MAX` sets no limit. Default: 16.
    pub fn max_attempts(self, max_attempts: u32) -> Self {
        Self { max_attempts, ..self }
    }

    /// How long a job waits after its first failure. That doubles with each further one, up to `longest`.
    /// Default: 1 s, and 10 minutes.
    pub fn back_off(self, first: Duration, longest: Duration) -> Self {
        Self { back_off: (first, longest), ..self }
    }

    /// Runs the jobs of one key one at a time, in the order of their appends and whatever their queues. A job's key is its
    /// RocketMQ message group, or else its first [key](crate::Message::key). Jobs without one have no order. Default: off.
    pub fn ordered(self, ordered: bool) -> Self {
        Self { ordered, ..self }
    }

    /// Counts the messages that do not match as done. Default: all match.
    pub fn filter(self, filter: Filter) -> Self {
        Self { filter, ..self }
    }

    /// No new job is handed out while this many are claimed or wait for another attempt. A key with jobs in several
    /// queues counts once for each. Each takes about 250 bytes
    /// of memory. Once all work queues of a store have 524,288, each may have only 32. Default: 131,072.
    pub fn max_open(self, max_open: usize) -> Self {
        Self { max_open, ..self }
    }

    /// Has a group that is new to the topic begin after the messages that are there. Default: off.
    pub fn skip_backlog(self, skip_backlog: bool) -> Self {
        Self { skip_backlog, ..self }
    }

    pub(super) fn validate(&self) -> Result<()> {
        check_lease(self.lease)?;
        if self.max_attempts == 0 || self.max_open == 0 {
            return Err(Error::invalid("max_attempts and max_open must be at least 1"));
        }
        if self.back_off.0 > self.back_off.1 {
            return Err(Error::invalid("the first back-off must not be longer than the longest"));
        }
        Ok(())
    }

    pub(super) fn delay_after(&self, attempts: u32) -> Duration {
        let (first, longest) = self.back_off;
        first.saturating_mul(2_u32.saturating_pow(attempts.saturating_sub(1))).min(longest)
    }
}

pub fn check_lease(lease: Duration) -> Result<()> {
    if lease < Duration::from_millis(1) {
        return Err(Error::invalid(format!("a lease must last at least 1 ms, not {lease:?}")));
    }
    Ok(())
}

/// The time that lies `duration` after `now_ms`.
pub fn later_ms(now_ms: i64, duration: Duration) -> i64 {
    now_ms.saturating_add(duration.as_millis().try_into().unwrap_or(i64::MAX))
}
