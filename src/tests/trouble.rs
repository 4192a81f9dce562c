//! Trouble that lasts: a full disk, failing setup, a stuck thread, a panic.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::atomic::{AtomicU64, Ordering::SeqCst};
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};
use std::{io, thread};

use tempfile::tempdir;

use super::model::assert_sound;
use super::support::*;
use crate::io::Op;
use crate::{ErrorKind, LogOffset, Message, Options, Start, Store, Warm};

fn eager(options: Options) -> Options {
    Options { checkpoint_bytes: 1, ..options }
}

fn is_under(path: &std::path::Path, dir: &str) -> bool {
    path.components().any(|part| part.as_os_str() == dir)
}

fn keyed(store: &Store) -> crate::Result<crate::Receipt> {
    store.append(Message::new("t", &[1; 500]).key("k"))?.wait()
}

fn assert_serves(store: &Store, count: usize) {
    assert_eq!(
        store.reader("t", 0, Start::Earliest).unwrap().next_batch(usize::MAX, usize::MAX).unwrap().len(),
        count
    );
    assert_eq!(store.find("t", "k", .., usize::MAX).unwrap().len(), count);
}

#[test]
fn a_full_disk_at_a_queue_or_index_roll_refuses_appends_until_there_is_room() {
    let picks: [fn(&Op<'_>) -> bool; 2] = [
        |op| matches!(op, Op::Create(path) if is_under(path, "consumequeue")),
        |op| matches!(op, Op::Write(path, _) if is_under(path, "index")),
    ];
    for pick in picks {
        let dir = tempdir().unwrap();
        let (options, full) = failing(eager(tiny()), libc::ENOSPC, pick);
        let store = Store::open(dir.path(), options).unwrap();
        full.store(true, SeqCst);
        eventually("appends are refused", || {
            keyed(&store).is_err_and(|error| error.kind() == ErrorKind::NoSpace)
        });
        assert_serves(&store, store.stats().appended as usize);
        full.store(false, SeqCst);
        eventually("appends resume", || keyed(&store).is_ok());
        assert_serves(&store, store.stats().appended as usize);
        store.close().unwrap();
        assert_sound(dir.path());
    }
}

#[test]
fn after_a_crash_on_a_full_disk_the_store_can_be_read_and_trimmed() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    store.append(Message::new("early", "")).unwrap().wait().unwrap();
    let last = (0..100).fold(LogOffset(0), |_, _| keyed(&store).unwrap().offset);
    let crashed = restore(&snapshot(dir.path()));

    let needs_room = |op: &Op<'_>| {
        matches!(op, Op::Allocate(_) | Op::CreateDir(_)) || matches!(op, Op::Create(path) if !path.exists())
    };
    let (options, full) = failing(tiny(), libc::ENOSPC, needs_room);
    full.store(true, SeqCst);
    let store = Store::open(crashed.path(), options).unwrap();
    assert_serves(&store, 100);
    assert_eq!(store.trim_before(last).unwrap().segments, 3);
    assert_eq!(store.close().unwrap_err().kind(), ErrorKind::NoSpace);

    let store = Store::open(crashed.path(), tiny()).unwrap();
    assert_eq!(store.queues().unwrap().iter().map(|queue| queue.max_offset.0).collect::<Vec<_>>(), [1, 100]);
}

#[test]
fn failing_file_setup_backs_off_stays_visible_and_piles_up_no_files() {
    let dir = tempdir().unwrap();
    let attempts = Arc::new(AtomicU64::new(0));
    let counted = attempts.clone();
    let options = hooked(eager(tiny()), move |op| match op {
        Op::SetLen(path) if is_under(path, "index") => {
            Err(io::Error::other(format!("attempt {}", counted.fetch_add(1, SeqCst))))
        }
        _ => Ok(()),
    });
    let (store, began) = (Store::open(dir.path(), options).unwrap(), Instant::now());
    eventually("the error shows", || keyed(&store).is_err_and(|error| error.to_string().contains("attempt")));
    eventually("it is tried again", || attempts.load(SeqCst) >= 3);
    assert!(u128::from(attempts.load(SeqCst)) <= 2 + began.elapsed().as_millis() / 20);
    for _ in 0..1000 {
        store.checkpoint().unwrap_err();
    }
    assert!(std::fs::read_dir(dir.path().join("index")).unwrap().count() <= 1);
    assert_serves(&store, store.stats().appended as usize);
}

#[test]
fn running_out_of_mappings_names_the_limit_and_loses_nothing() {
    let dir = tempdir().unwrap();
    let (options, out) = failing(tiny(), libc::ENOMEM, |op| matches!(op, Op::Map(_)));
    let store = Store::open(dir.path(), options).unwrap();
    keyed(&store).unwrap();
    out.store(true, SeqCst);
    eventually("the limit is named", || {
        keyed(&store).is_err_and(|error| error.to_string().contains("vm.max_map_count"))
    });
    store.close().unwrap();
    assert_serves(&Store::open(dir.path(), tiny()).unwrap(), store.stats().appended as usize);
}

#[test]
fn a_stuck_checkpoint_holds_appends_back_and_a_kill_then_leaves_no_gap() {
    let dir = tempdir().unwrap();
    let options = Options { pending_limit: 4, ..tiny().segment_size(4 << 20) };
    let (options, gate) =
        gated(options, |op| matches!(op, Op::CreateDir(path) if is_under(path, "consumequeue")));
    let store = Store::open(dir.path(), options).unwrap();
    gate.shut(true);
    let message = Message::new("t", &[1; 100_000]).key("k");
    let attempt = || store.try_append(message.clone()).and_then(|ticket| ticket.wait());
    eventually("back-pressure", || attempt().is_err_and(|error| error.to_string().contains("dispatch")));
    assert!(store.stats().written.0 < 20 << 20);
    let (crashed, count) = (restore(&snapshot(dir.path())), store.stats().appended as usize);
    gate.shut(false);
    eventually("appends resume", || attempt().is_ok());
    assert_serves(&Store::open(crashed.path(), tiny()).unwrap(), count);
}

#[test]
fn a_panic_in_a_background_thread_is_an_error_for_callers() {
    for name in ["ul-flush", "ul-allocate", "ul-maintain", "ul-publish"] {
        let dir = tempdir().unwrap();
        let options = hooked(eager(tiny()), move |_| {
            if thread::current().name() == Some(name) { panic!("told to") } else { Ok(()) }
        });
        let store = Store::open(dir.path(), options).unwrap();
        let mut reader = store.reader("quiet", 0, Start::Latest).unwrap();
        let attempt = || store.append(Message::new("t", "").key("k"))?.wait_timeout(Duration::from_secs(30));
        eventually(name, || {
            attempt().is_err_and(|error| {
                error.kind() == ErrorKind::Failed && error.to_string().contains("panicked")
            })
        });
        assert_eq!(reader.next_blocking().unwrap_err().kind(), ErrorKind::Failed);
        assert_eq!(store.close().unwrap_err().kind(), ErrorKind::Failed);
    }
}

#[test]
fn a_clock_that_panics_harms_no_other_append() {
    let dir = tempdir().unwrap();
    let (options, clock) = Clock::attach(tiny(), 1);
    let store = Store::open(dir.path(), options).unwrap();
    keyed(&store).unwrap();
    clock.set(-1);
    assert!(catch_unwind(AssertUnwindSafe(|| keyed(&store))).is_err());
    clock.set(2);
    keyed(&store).unwrap();
    drop(store);
    assert_serves(&Store::open(dir.path(), tiny()).unwrap(), 2);
}

#[test]
fn an_appender_touches_no_file_and_is_not_held_up_by_a_deletion() {
    let dir = tempdir().unwrap();
    let (threads, gate) = (Arc::new(Mutex::new(Vec::new())), Arc::new(Gate::default()));
    let (seen, held) = (threads.clone(), gate.clone());
    let options = hooked(tiny().retention_consumed(true), move |op| {
        // Waiting for a ticket may make its sync.
        if !is_log_sync(op) {
            seen.lock().unwrap().push(thread::current().id());
        }
        if matches!(op, Op::Remove(path) | Op::Rename(path, _) if is_segment(path)) {
            held.pass();
        }
        Ok(())
    });
    let store = Store::open(dir.path(), options).unwrap();
    gate.shut(true);
    // Under a bound on the log's size, appends would have to wait for the deletion.
    (0..100).for_each(|_| _ = put(&store, [1; 200]));
    store.move_group("g", "t", crate::Start::Latest).unwrap();
    let appender = thread::scope(|scope| {
        scope
            .spawn(|| (0..200).try_for_each(|_| keyed(&store).map(drop)).map(|()| thread::current().id()))
            .join()
    });
    assert_eq!(store.stats().min_offset.0, 0);
    gate.shut(false);
    assert!(!threads.lock().unwrap().contains(&appender.unwrap().unwrap()));
    eventually("retention catches up", || store.stats().min_offset.0 > 0);
}

#[test]
fn a_mapping_outlives_a_madvise_that_is_in_flight_during_retention_and_close() {
    let dir = tempdir().unwrap();
    let (options, gate) = gated(tiny().warm(Warm::Write), |op| matches!(op, Op::Warm(_)));
    gate.shut(true);
    let store = Store::open(dir.path(), options).unwrap();
    let [_, last] = [0; 2].map(|_| put(&store, [1; 10_000]));
    assert_eq!(store.trim_before(last.offset).unwrap().segments, 1);
    thread::scope(|scope| {
        let closing = scope.spawn(|| store.close());
        gate.shut(false);
        closing.join().unwrap().unwrap();
    });
    assert_eq!((store.stats().mapped_files, bodies(&store).len()), (1, 1));
}

#[test]
fn a_record_whose_checksums_are_zero_survives_recovery() {
    let dir = tempdir().unwrap();
    let (options, _) = Clock::attach(tiny(), 5);
    let store = Store::open(dir.path(), options.clone()).unwrap();
    let offset = put(&store, "").end.0;
    let salt = crate::format::sync_stamp::Salt::of(store.read(LogOffset(0)).unwrap().as_bytes()).unwrap();
    // CRC-32 is linear, so each bit of the flag changes the record's in a fixed way. Solve for zero.
    let crc = |flag: u32| {
        let place =
            crate::format::encode::Placement { offset, queue_offset: 1, store_ms: 5, durable: offset, salt };
        let bytes = crate::format::tests::encoded(
            &Message::new("t", "").flag(flag as i32),
            options.store_host,
            place,
            false,
        );
        crc32fast::hash(&bytes[..bytes.len() - 20])
    };
    let mut basis: Vec<(u32, u32)> = Vec::new();
    let reduce = |basis: &[(u32, u32)], start: (u32, u32)| {
        basis
            .iter()
            .fold(start, |(crc, flag), (c, f)| if crc ^ c < crc { (crc ^ c, flag ^ f) } else { (crc, flag) })
    };
    for bit in (0..32).map(|at| 1 << at) {
        basis.push(reduce(&basis, (crc(bit) ^ crc(0), bit)));
    }
    let flag = reduce(&basis, (crc(0), 0)).1 as i32;

    store.append(Message::new("t", "").flag(flag)).unwrap().wait().unwrap();
    let crashed = restore(&snapshot(dir.path()));
    let record = Store::open(crashed.path(), tiny()).unwrap().read(LogOffset(offset)).unwrap();
    assert!(record.as_bytes().ends_with(b"0000000000\x02") && record.as_bytes()[8..12] == [0; 4]);
}

#[test]
fn a_slow_checkpoint_lets_appends_go_on_as_it_frees_memory() {
    let dir = tempdir().unwrap();
    let options = Options { pending_limit: 600, ..small().segment_size(64 << 20).flush(crate::Flush::None) };
    // Each checkpoint stops at its first queue, and the first one also at its last.
    let gates = [Arc::new(Gate::default()), Arc::new(Gate::default())];
    let held = gates.clone();
    let options = hooked(options, move |op| {
        for (gate, queue) in held.iter().zip(["t/0", "t/299"]) {
            if matches!(op, Op::CreateDir(path) if path.ends_with(queue)) {
                gate.pass();
            }
        }
        Ok(())
    });
    gates.iter().for_each(|gate| gate.shut(true));
    let store = Store::open(dir.path(), options).unwrap();
    let attempt = || {
        let queue = store.stats().appended as u32 % 300;
        let appended = store.try_append(Message::new("t", &[1; 28_000]).queue(queue));
        store.queues().unwrap();
        appended
    };
    eventually("back-pressure", || attempt().is_err_and(|error| error.to_string().contains("checkpoint")));
    let stalled_at = store.stats().appended;
    gates[0].shut(false);
    eventually("appends resume before the checkpoint ends", || attempt().is_ok());
    assert!(!dir.path().join("consumequeue/t/299").exists() && stalled_at >= 1400);
    gates[1].shut(false);
}
