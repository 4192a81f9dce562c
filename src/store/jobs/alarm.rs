//! Wakes the tasks that wait for a lease or a back-off to end, since the library has no executor's timer.

use std::sync::{Arc, Mutex};
use std::thread;
use std::time::Duration;

use crate::clock::Clock;
use crate::log::Offsets;
use crate::sync::{Watermark, deadline_after, lock, wait_any};
use crate::{Error, ErrorKind, Result};

/// The wall clock is read at least this often, since it can be set.
const MAX_SLEEP_MS: i64 = 1000;

/// How long to sleep before looking whether `due_ms` has come.
pub fn sleep_until(due_ms: i64, clock: &Clock) -> Duration {
    Duration::from_millis(due_ms.saturating_sub(clock.now_ms()).clamp(0, MAX_SLEEP_MS) as u64)
}

#[derive(Debug)]
pub struct Alarm {
    /// Counts the times that it has gone off. That wakes all tasks, and each sets it again.
    pub rings: Watermark,
    /// Counts the times that it has been set earlier.
    settings: Watermark,
    /// It has a thread while this is set.
    due_ms: Mutex<Option<i64>>,
}

impl Default for Alarm {
    fn default() -> Self {
        Self { rings: Watermark::new(0), settings: Watermark::new(0), due_ms: Mutex::default() }
    }
}

impl Alarm {
    /// Has it go off by this time.
    pub fn set(self: &Arc<Self>, time_ms: i64, clock: &Clock, offsets: &Arc<Offsets>) -> Result<()> {
        let mut due_ms = lock(&self.due_ms);
        if due_ms.is_none() {
            let (this, clock, offsets) = (Arc::clone(self), clock.clone(), Arc::clone(offsets));
            thread::Builder::new()
                .name("ul-alarm".into())
                .spawn(move || this.run(&clock, &offsets))
                .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot start a thread: {cause}")))?;
        }
        if due_ms.is_none_or(|due_ms| time_ms < due_ms) {
            *due_ms = Some(time_ms);
            self.settings.bump();
        }
        Ok(())
    }

    fn run(&self, clock: &Clock, offsets: &Offsets) {
        loop {
            let next_setting = (&self.settings, self.settings.get() + 1);
            let mut due_ms = lock(&self.due_ms);
            let sleep = due_ms.map_or(Duration::ZERO, |due_ms| sleep_until(due_ms, clock));
            if sleep.is_zero() || offsets.is_stopped() {
                *due_ms = None;
                break;
            }
            drop(due_ms);
            wait_any([next_setting, (offsets.stopped(), 1)], deadline_after(sleep));
        }
        self.rings.bump();
    }
}
