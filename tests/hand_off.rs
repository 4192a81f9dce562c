//! A model check, with loom, of the hand-off between appenders, the flusher and waiters.
//!
//! The watermark is the library's own source, built on loom's primitives. A lost wake-up shows as a deadlock.

mod primitives {
    pub use loom::sync::Mutex;
    pub use loom::sync::atomic::{AtomicU64, Ordering, fence};
}
#[path = "../src/sync/watermark.rs"]
#[allow(dead_code)]
mod watermark;

use std::future::poll_fn;
use std::sync::Arc;
use std::task::Waker;

use loom::future::block_on;
use loom::thread;
use primitives::*;
use watermark::{Watch, Watermark};

struct Log {
    end: Mutex<u64>,
    /// Stand-ins for the mapped bytes and for the disk. Relaxed, so that only the watermarks order them.
    copied: AtomicU64,
    on_disk: AtomicU64,
    written: Watermark,
    durable: Watermark,
}

fn wait(mark: &Watermark, target: u64) -> bool {
    let mut watch = Watch::new(target);
    block_on(poll_fn(|context| mark.poll(&mut watch, context.waker())))
}

impl Log {
    fn new() -> Arc<Self> {
        let zero = || AtomicU64::new(0);
        Arc::new(Self {
            end: Mutex::new(0),
            copied: zero(),
            on_disk: zero(),
            written: Watermark::new(0),
            durable: Watermark::new(0),
        })
    }

    fn append(&self) -> u64 {
        let mut end = self.end.lock().unwrap();
        *end += 1;
        let mine = *end;
        self.copied.store(mine, Ordering::Relaxed);
        drop(end);
        self.written.advance(mine);
        mine
    }

    fn is_acknowledged(&self, end: u64) -> bool {
        let acknowledged = wait(&self.durable, end);
        assert!(!acknowledged || self.on_disk.load(Ordering::Relaxed) >= end, "acknowledged early");
        acknowledged
    }

    fn sync(&self) {
        assert!(wait(&self.written, self.durable.get() + 1));
        let target = self.written.get();
        self.on_disk.store(self.copied.load(Ordering::Relaxed), Ordering::Relaxed);
        self.durable.advance(target);
    }
}

fn check(model: fn(Arc<Log>)) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound.get_or_insert(2);
    builder.check(move || model(Log::new()));
}

fn producer(log: &Arc<Log>) -> thread::JoinHandle<bool> {
    let log = log.clone();
    thread::spawn(move || log.is_acknowledged(log.append()))
}

#[test]
fn every_waiter_is_woken_and_none_early() {
    check(|log| {
        let producers = [producer(&log), producer(&log)];
        while log.durable.get() < 2 {
            log.sync();
        }
        assert_eq!(producers.map(|thread| thread.join().unwrap()), [true; 2]);
    });
}

#[test]
fn a_failure_wakes_everyone_and_acknowledges_only_what_was_synced() {
    check(|log| {
        let producers = [producer(&log), producer(&log)];
        log.sync();
        log.durable.close();
        assert_eq!(
            producers.into_iter().map(|thread| u64::from(thread.join().unwrap())).sum::<u64>(),
            log.durable.get()
        );
    });
}

#[test]
fn a_cancelled_wait_costs_no_other_its_wake_up() {
    check(|log| {
        let (stays, leaver) = (producer(&log), log.clone());
        let leaves = thread::spawn(move || {
            let mut watch = Watch::new(1);
            let _ = leaver.durable.poll(&mut watch, Waker::noop());
            leaver.durable.cancel(&mut watch);
        });
        log.sync();
        leaves.join().unwrap();
        assert!(stays.join().unwrap());
    });
}
