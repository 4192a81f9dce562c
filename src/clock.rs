//! The wall clock, which gives store times, the age of segments and the names of index files.

use std::fmt::Debug;
use std::sync::Arc;
use std::time::{SystemTime, UNIX_EPOCH};

use rustix::time::{ClockId, clock_gettime};

use crate::io::local_time;

/// The monotonic clock in milliseconds. It is a tick behind at most, and takes a few nanoseconds to read.
#[inline]
pub fn coarse_ms() -> i64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec * 1000 + now.tv_nsec / 1_000_000
}

/// A clock that a test sets.
pub trait TimeSource: Debug + Send + Sync {
    fn now_ms(&self) -> i64;
}

/// The system's clock by default.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<dyn TimeSource>>);

impl Clock {
    #[cfg(test)]
    pub fn new(source: Arc<dyn TimeSource>) -> Self {
        Self(Some(source))
    }

    /// The time in Unix milliseconds.
    pub fn now_ms(&self) -> i64 {
        match &self.0 {
            Some(source) => source.now_ms(),
            None => SystemTime::now().duration_since(UNIX_EPOCH).map_or(0, |since| since.as_millis() as i64),
        }
    }

    /// The time as the digits `yyyyMMddHHmmssSSS` in the local zone, which is how RocketMQ names index files.
    pub fn now_as_digits(&self) -> u64 {
        let unix_ms = self.now_ms();
        let time = local_time(unix_ms.div_euclid(1000));
        let mut digits = time.tm_year.clamp(0, 8000) as u64 + 1900;
        for part in [time.tm_mon + 1, time.tm_mday, time.tm_hour, time.tm_min, time.tm_sec] {
            digits = digits * 100 + part as u64;
        }
        digits * 1000 + unix_ms.rem_euclid(1000) as u64
    }
}
