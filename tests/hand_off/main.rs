//! A model check, with loom, of the hand-off between producers, the flusher and other waiters.
//!
//! The watermark, the offsets, the turns and the commit delay are the library's own source, built on loom's
//! primitives. Only the append and the sync itself are stand-ins. A lost wake-up shows as a deadlock.
#![allow(dead_code, reason = "the library's files have more than the model needs")]

#[path = "../../src/log/flush/commit_delay.rs"]
mod commit_delay;
#[path = "../../src/log/epoch.rs"]
mod epoch;
#[path = "../../src/mapped/progress.rs"]
mod mapped;
#[path = "../../src/log/offsets.rs"]
mod offsets;
#[path = "../../src/log/flush/spacing.rs"]
mod spacing;
mod sync;
#[path = "../../src/log/flush/turns.rs"]
mod turns;
mod io {
    /// The model does not fork.
    #[derive(Clone, Copy, Debug)]
    pub struct Process;

    impl Process {
        pub fn current() -> Self {
            Self
        }

        pub fn check(self) -> crate::Result<()> {
            Ok(())
        }
    }
}
mod log {
    pub use crate::offsets::Offsets;
}

use std::ops::Range;
use std::sync::Arc;
use std::task::Waker;
use std::time::{Duration, Instant};

use commit_delay::Synced;
use loom::thread::{self, JoinHandle};
use offsets::Offsets;
use sync::primitives::*;
use sync::{Stoppable, Waited, Watch};
use turns::{Policy, Turns};

type Result<T> = std::result::Result<T, Error>;

/// Stands in for the library's error.
#[derive(Clone, Debug)]
pub struct Error;

enum ErrorKind {
    OutcomeUnknown,
}

impl Error {
    fn new(_: ErrorKind, _: String) -> Self {
        Self
    }

    fn closed() -> Self {
        Self
    }

    fn again(&self) -> Result<()> {
        Err(Self)
    }

    fn fatal(self) -> Self {
        self
    }
}

impl std::fmt::Display for Error {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("the log has stopped")
    }
}

struct Log {
    end: Mutex<u64>,
    /// Stand-ins for the mapped bytes and for the disk. Relaxed, so that only the library orders them.
    copied: AtomicU64,
    on_disk: AtomicU64,
    /// The sync that would make this offset durable fails.
    fails_at: u64,
    offsets: Arc<Offsets>,
    turns: Turns,
}

impl Log {
    /// Each append is one byte. Producers take over after `streak` syncs.
    fn new(streak: u32, fails_at: u64) -> Arc<Self> {
        let offsets = Arc::new(Offsets::new(0, false));
        let turns =
            Turns::new(offsets.clone(), Policy { streak, large_bytes: 100, spacing: Some(Duration::ZERO) });
        let zero = || AtomicU64::new(0);
        Arc::new(Self { end: Mutex::new(0), copied: zero(), on_disk: zero(), fails_at, offsets, turns })
    }

    /// A log whose producers already sync for themselves.
    fn taken_over(fails_at: u64) -> Arc<Self> {
        let log = Self::new(0, fails_at);
        log.append();
        log.sync(log.turns.start(|unsynced| unsynced.end).unwrap());
        log
    }

    fn append(&self) -> u64 {
        let mut end = self.end.lock().unwrap();
        *end += 1;
        let mine = *end;
        self.copied.store(mine, Ordering::Relaxed);
        self.offsets.count_append();
        self.offsets.written().set(mine);
        drop(end);
        self.offsets.written().announce(mine);
        mine
    }

    fn sync(&self, span: Range<u64>) {
        assert_eq!(span.start, self.offsets.durable().get(), "another sync is under way");
        if span.end >= self.fails_at {
            self.offsets.fail(Error);
            return;
        }
        let appends = self.offsets.appends();
        self.on_disk.store(self.copied.load(Ordering::Relaxed), Ordering::Relaxed);
        self.turns.finish(Synced {
            end: span.end,
            bytes: span.end - span.start,
            appends,
            began: Instant::now(),
            took: Duration::ZERO,
        });
    }

    fn is_acknowledged(&self, end: u64, waited: Waited) -> bool {
        let acknowledged = waited == Waited::Reached;
        assert!(!acknowledged || self.on_disk.load(Ordering::Relaxed) >= end, "acknowledged early");
        acknowledged
    }

    /// As `Ticket::wait`.
    fn append_and_block(&self) -> bool {
        let end = self.append();
        self.is_acknowledged(end, self.turns.wait(end, |span| self.sync(span)))
    }

    /// As awaiting a ticket.
    fn append_and_await(&self) -> bool {
        let end = self.append();
        self.turns.call_flusher();
        self.is_acknowledged(end, self.offsets.acknowledged().wait(end, None))
    }

    /// As `Flusher::run`.
    fn flush_until_stopped(&self) {
        loop {
            self.turns.stand_back();
            let written = self.offsets.written().wait(self.offsets.durable().get() + 1, None);
            if written != Waited::Reached || self.offsets.is_stopped() {
                return;
            }
            if let Some(span) = self.turns.start(|unsynced| unsynced.end) {
                self.sync(span);
            }
        }
    }
}

fn spawn<T: 'static>(log: &Arc<Log>, work: fn(&Log) -> T) -> JoinHandle<T> {
    let log = log.clone();
    thread::spawn(move || work(&log))
}

/// Runs the flusher and two others in every order. `verdict` gets the log and what the two returned.
fn check(new: fn() -> Arc<Log>, others: [fn(&Log) -> bool; 2], verdict: fn(&Log, [bool; 2])) {
    let mut builder = loom::model::Builder::new();
    // `LOOM_MAX_PREEMPTIONS=2` tries more, and takes minutes.
    builder.preemption_bound.get_or_insert(1);
    builder.check(move || {
        let log = new();
        let flusher = spawn(&log, Log::flush_until_stopped);
        let second = spawn(&log, others[1]);
        let outcomes = [others[0](&log), second.join().unwrap()];
        log.offsets.stop();
        flusher.join().unwrap();
        verdict(&log, outcomes);
    });
}

fn both_are_acknowledged(_: &Log, outcomes: [bool; 2]) {
    assert_eq!(outcomes, [true; 2]);
}

#[test]
fn every_waiter_is_woken_and_none_early() {
    check(|| Log::new(9, u64::MAX), [Log::append_and_block, Log::append_and_await], both_are_acknowledged);
}

#[test]
fn nobody_is_left_waiting_when_the_producers_take_over() {
    check(|| Log::new(1, u64::MAX), [Log::append_and_block; 2], both_are_acknowledged);
}

#[test]
fn producers_that_sync_for_themselves_take_turns() {
    check(|| Log::taken_over(u64::MAX), [Log::append_and_block; 2], both_are_acknowledged);
}

#[test]
fn a_task_calls_the_flusher_back() {
    check(
        || Log::taken_over(u64::MAX),
        [Log::append_and_block, Log::append_and_await],
        both_are_acknowledged,
    );
}

#[test]
fn a_failure_wakes_everyone_and_acknowledges_only_what_was_synced() {
    check(
        || Log::taken_over(3),
        [Log::append_and_block; 2],
        |log, outcomes| {
            assert_eq!(1 + outcomes.map(u64::from).iter().sum::<u64>(), log.offsets.durable().get())
        },
    );
}

#[test]
fn a_cancelled_wait_costs_no_other_its_wake_up() {
    let leave = |log: &Log| {
        let mut watch = Watch::new(1);
        let _ = log.offsets.acknowledged().poll(&mut watch, Waker::noop());
        log.offsets.acknowledged().cancel(&mut watch);
        true
    };
    check(|| Log::new(9, u64::MAX), [Log::append_and_block, leave], both_are_acknowledged);
}
