//! The direct write path: its syncs, and writes that are still under way when their writer has gone.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::time::Duration;
use std::{io, thread};

use tempfile::tempdir;

use super::support::*;
use crate::io::{Access, Disk, Op, WriteLock};
use crate::{ErrorKind, IoBackend, LogOffset, Message, Store, WritePath};

#[test]
fn opening_waits_for_the_writes_of_a_writer_that_was_killed() {
    let dir = tempdir().unwrap();
    put(&Store::open(dir.path(), small()).unwrap(), "a");
    // This is what a write in flight leaves of its process.
    let disk = Disk::new(dir.path(), None).unwrap();
    let orphan = WriteLock::new(&disk.open(&segment_path(dir.path(), 0), Access::Read).unwrap()).unwrap();
    thread::scope(|scope| {
        let opening = scope.spawn(|| Store::open(dir.path(), small()).unwrap());
        thread::sleep(Duration::from_millis(200));
        assert!(!opening.is_finished());
        drop(orphan);
        assert_eq!(bodies(&opening.join().unwrap()), [b"a"]);
    });
}

#[test]
fn a_record_that_outlives_its_store_keeps_its_bytes_and_no_lock() {
    let dir = tempdir().unwrap();
    let options = small().write_path(WritePath::Direct).cache_size(0);
    let store = Store::open(dir.path(), options.clone()).unwrap();
    put(&store, "held");
    let held = store.read(LogOffset(0)).unwrap();
    for _ in 0..5 {
        put(&store, [1; 10_000]);
    }
    store.close().unwrap();
    assert_eq!(bodies(&Store::open(dir.path(), options).unwrap()).len(), 6);
    assert_eq!(held.body(), b"held");
}

#[test]
fn with_a_sync_after_each_write_nothing_is_acknowledged_without_that_sync() {
    for io in [IoBackend::Auto, IoBackend::Syscall] {
        let dir = tempdir().unwrap();
        let options = small().io(io).write_path(WritePath::Direct).sync_after_write(true);
        let (options, fails) =
            failing(options, libc::EIO, |op| matches!(op, Op::Sync(..)) && is_log_sync(op));
        fails.store(false, SeqCst);
        let store = Store::open(dir.path(), options).unwrap();
        put(&store, "a");
        assert_eq!(bodies(&store), [b"a"]);
        fails.store(true, SeqCst);
        let outcome = store.append(Message::new("t", "b")).and_then(|ticket| ticket.wait());
        assert_eq!(outcome.unwrap_err().kind(), ErrorKind::Failed);
    }
}

#[test]
fn closing_a_failed_store_waits_for_a_producers_own_write() {
    let dir = tempdir().unwrap();
    let gate = Arc::new(Gate::default());
    let [is_writing, fails] = [(); 2].map(|()| Arc::new(AtomicBool::new(false)));
    let (held, writing, failing) = (gate.clone(), is_writing.clone(), fails.clone());
    let options = hooked(small().write_path(WritePath::Direct), move |op| {
        if is_log_sync(op) && thread::current().name() == Some("producer") {
            writing.store(true, SeqCst);
            held.pass();
        } else if matches!(op, Op::Sync(..)) && failing.load(SeqCst) {
            return Err(io::Error::from_raw_os_error(libc::EIO));
        }
        Ok(())
    });
    let store = Store::open(dir.path(), options).unwrap();
    put(&store, "a");
    gate.shut(true);
    thread::scope(|scope| {
        let produce =
            || while store.append(Message::new("t", "b")).and_then(|ticket| ticket.wait()).is_ok() {};
        thread::Builder::new().name("producer".into()).spawn_scoped(scope, produce).unwrap();
        eventually("the producer writes for itself", || is_writing.load(SeqCst));
        fails.store(true, SeqCst);
        eventually("a checkpoint fails the store", || store.check_writable().is_err());
        let closing = scope.spawn(|| store.close());
        thread::sleep(Duration::from_millis(200));
        let has_closed_early = closing.is_finished();
        gate.shut(false);
        assert!(!has_closed_early);
        assert_eq!(closing.join().unwrap().unwrap_err().kind(), ErrorKind::Failed);
    });
}
