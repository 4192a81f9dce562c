//! The wall clock, which gives store times, the age of segments and the names of index files.

use std::fmt::Debug;
use std::sync::Arc;

use jiff::Timestamp;
use jiff::tz::TimeZone;
use rustix::time::{ClockId, clock_gettime};

/// The monotonic clock in milliseconds. It is a tick behind at most, and takes a few nanoseconds to read.
#[inline]
pub fn coarse_ms() -> i64 {
    let now = clock_gettime(ClockId::MonotonicCoarse);
    now.tv_sec * 1000 + now.tv_nsec / 1_000_000
}

/// The system's time in Unix milliseconds. `SystemTime` takes four times the instructions, and rustix goes past the C
/// library, where tools such as `faketime` step in.
#[inline]
#[allow(unsafe_code)]
fn system_ms() -> i64 {
    let mut now = libc::timespec { tv_sec: 0, tv_nsec: 0 };
    // SAFETY: the call writes only to `now`.
    unsafe { libc::clock_gettime(libc::CLOCK_REALTIME, &raw mut now) };
    (now.tv_sec * 1000 + now.tv_nsec / 1_000_000).max(0)
}

/// A clock other than the system's: a cluster's, or one that a test sets.
pub trait TimeSource: Debug + Send + Sync {
    fn now_ms(&self) -> i64;

    fn is_trusted(&self) -> bool {
        true
    }
}

/// The system's clock by default.
#[derive(Clone, Debug, Default)]
pub struct Clock(Option<Arc<dyn TimeSource>>);

impl Clock {
    #[cfg(any(test, feature = "replication"))]
    pub fn new(source: Arc<dyn TimeSource>) -> Self {
        Self(Some(source))
    }

    /// The time in Unix milliseconds.
    #[inline(always)]
    pub fn now_ms(&self) -> i64 {
        match &self.0 {
            Some(source) => source.now_ms(),
            None => system_ms(),
        }
    }

    /// Nothing expires or falls due by a clock that is not trusted yet.
    pub fn is_trusted(&self) -> bool {
        self.0.as_ref().is_none_or(|source| source.is_trusted())
    }

    /// The time as the digits `yyyyMMddHHmmssSSS` in the local zone, which is how RocketMQ names index files.
    pub fn now_as_digits(&self) -> u64 {
        digits(self.now_ms(), &TimeZone::system())
    }
}

/// A time outside the years 1970 to 9999 counts as the nearest one within them, so there are always 17 digits.
fn digits(unix_ms: i64, zone: &TimeZone) -> u64 {
    let instant = Timestamp::from_millisecond(unix_ms.max(0)).unwrap_or(Timestamp::MAX);
    let time = zone.to_datetime(instant);
    let mut digits = time.year() as u64;
    for part in [time.month(), time.day(), time.hour(), time.minute(), time.second()] {
        digits = digits * 100 + part as u64;
    }
    digits * 1000 + time.millisecond() as u64
}

#[test]
fn a_time_has_17_digits_in_its_zone() {
    let shanghai = TimeZone::fixed(jiff::tz::offset(8));
    assert_eq!(digits(1_700_000_000_123, &shanghai), 20231115061320123);
    assert_eq!(digits(i64::MIN, &TimeZone::UTC), 19700101000000000);
    assert_eq!(digits(i64::MAX, &shanghai).to_string().len(), 17);
}
