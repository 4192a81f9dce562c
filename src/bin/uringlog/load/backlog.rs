//! `--backlog`: putting the consumers behind, and how they caught up.

use std::fmt;

use anyhow::{Context, Result, ensure};
use serde::Serialize;
use uringlog::Store;

use super::consumer::{Progress, Reading};
use super::producer::Producer;
use super::{Interrupt, Workload};
use crate::units::{show_count, show_micros};

/// How many appends go by between two checks that retention has left the backlog alone.
const CHECK_EVERY: usize = 1024;

/// Appends the backlog as fast as possible, and waits until it is durable and in its queues.
///
/// Returns the number of messages. That is `--backlog` rounded up to whole batches, or fewer after Ctrl-C.
pub fn append(
    store: &Store,
    producers: &mut [Producer],
    workload: &Workload,
    interrupt: &Interrupt,
) -> Result<u64> {
    let start = store.stats().written;
    let check_is_whole = |appended: u64| {
        ensure!(
            store.stats().min_offset <= start,
            "retention deleted a part of the backlog within {appended} messages; \
             give a smaller --backlog, or let the store keep more with --retention-size or --retention-age"
        );
        Ok(())
    };
    let mut appended = 0;
    for turn in 0.. {
        if appended >= workload.backlog || interrupt.happened() {
            break;
        }
        // The flush below waits for all appends at once.
        producers[turn % producers.len()].append(store, 0).map(drop).context("cannot append the backlog")?;
        appended += u64::from(workload.batch);
        if turn % CHECK_EVERY == 0 {
            check_is_whole(appended)?;
        }
    }
    store.flush()?;
    // `queues` waits until the dispatcher has caught up.
    store.queues()?;
    store.trim()?;
    check_is_whole(appended)?;
    Ok(appended)
}

/// How the consumers did against a backlog, while the producers went on.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct CatchUp {
    /// How far behind the consumers started.
    pub messages: u64,
    /// How fast they read until they caught up, or else until the producers stopped.
    pub read_msgs_per_sec: f64,
    /// Whether they reached the end of every queue before the producers stopped.
    pub caught_up: bool,
    pub caught_up_seconds: Option<f64>,
    /// The messages that they had not read when the producers stopped.
    pub unread: u64,
}

impl CatchUp {
    /// Call this when the producers stop. They have added `appended` messages to the `backlog`.
    pub fn new(backlog: u64, appended: u64, progress: &Progress) -> Self {
        let caught_up = progress.caught_up();
        let now = progress.now();
        let Reading { elapsed, consumed } = caught_up.unwrap_or(now);
        Self {
            messages: backlog,
            read_msgs_per_sec: consumed as f64 / elapsed.as_secs_f64(),
            caught_up: caught_up.is_some(),
            caught_up_seconds: caught_up.map(|reading| reading.elapsed.as_secs_f64()),
            unread: (backlog + appended).saturating_sub(now.consumed),
        }
    }
}

impl fmt::Display for CatchUp {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let messages = show_count(self.messages as f64);
        let rate = show_count(self.read_msgs_per_sec);
        write!(f, "{messages} messages; the consumers read {rate} per second, and ")?;
        match self.caught_up_seconds {
            Some(seconds) => write!(f, "caught up after {}", show_micros(seconds * 1e6)),
            None => write!(f, "did NOT catch up: {} were unread at the end", show_count(self.unread as f64)),
        }
    }
}

#[test]
fn consumers_that_reach_no_end_have_not_caught_up() {
    let catch_up = CatchUp::new(1000, 234, &Progress::new(std::time::Instant::now(), &[]));
    assert_eq!((catch_up.caught_up, catch_up.caught_up_seconds, catch_up.unread), (false, None, 1234));
    assert!(catch_up.to_string().ends_with("did NOT catch up: 1,234 were unread at the end"));
}
