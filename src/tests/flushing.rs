//! Syncs that fail, hang or are not due, and segments that are late.

use std::sync::atomic::Ordering::SeqCst;
use std::sync::{Arc, Mutex};
use std::thread;
use std::time::{Duration, Instant};

use futures_lite::future;
use tempfile::tempdir;

use super::support::*;
use crate::io::Op;
use crate::{ErrorKind, Flush, IoBackend, Message, Options, Store, Warm, WritePath};

#[test]
fn a_failed_sync_fails_every_waiter_and_stops_writing() {
    for (io, path) in [
        (IoBackend::Auto, WritePath::Mmap),
        (IoBackend::Syscall, WritePath::Staged),
        (IoBackend::Msync, WritePath::Mmap),
        (IoBackend::Auto, WritePath::Direct),
    ] {
        let dir = tempdir().unwrap();
        let (gate, once) = (Arc::new(Gate::default()), Arc::new(Mutex::new(None)));
        let (held, fault) = (gate.clone(), once.clone());
        let options = hooked(small().io(io).write_path(path), move |op| {
            if !is_log_sync(op) {
                return Ok(());
            }
            held.pass();
            fault.lock().unwrap().take().map_or(Ok(()), Err)
        });
        let store = Store::open(dir.path(), options).unwrap();
        assert_eq!(store.stats().io, Some(if io == IoBackend::Auto { IoBackend::Uring } else { io }));
        let kept = put(&store, "kept");

        gate.shut(true);
        *once.lock().unwrap() = Some(std::io::Error::from_raw_os_error(libc::EIO));
        let tickets: Vec<_> = (0..6).map(|_| store.append(Message::new("t", "doubtful")).unwrap()).collect();
        let waiters: Vec<_> = (tickets.into_iter().enumerate())
            .map(|(at, ticket)| {
                thread::spawn(move || if at % 2 == 0 { ticket.wait() } else { future::block_on(ticket) })
            })
            .collect();
        gate.shut(false);
        for waiter in waiters {
            let error = waiter.join().unwrap().unwrap_err();
            assert_eq!((error.kind(), error.raw_os_error()), (ErrorKind::Failed, Some(libc::EIO)));
        }

        // Only the first sync failed, so any of these would succeed if it were retried.
        assert_eq!(store.append(Message::new("t", "later")).unwrap_err().kind(), ErrorKind::Failed);
        assert_eq!(store.flush().unwrap_err().kind(), ErrorKind::Failed);
        assert_eq!(bodies(&store), [b"kept"]);
        assert_eq!(store.close().unwrap_err().kind(), ErrorKind::Failed);
        assert_eq!(store.stats().durable, kept.end);
        assert!(dir.path().join("abort").exists());

        let store = Store::open(dir.path(), small()).unwrap();
        assert!(!store.recovery().unwrap().clean);
        assert_eq!(bodies(&store)[0], b"kept");
    }
}

#[test]
fn a_timeout_means_outcome_unknown_and_the_record_is_invisible_until_durable() {
    for &path in WritePath::ALL {
        let dir = tempdir().unwrap();
        let (options, gate) = gated(small().write_path(path), is_log_sync);
        let store = Store::open(dir.path(), options).unwrap();
        let first = put(&store, "a");
        gate.shut(true);
        let ticket = store.append(Message::new("t", "b")).unwrap();
        let error = ticket.wait_timeout(Duration::from_millis(20)).unwrap_err();
        assert_eq!((error.kind(), error.offset()), (ErrorKind::OutcomeUnknown, Some(first.end)));
        assert!(!ticket.is_ready());
        assert_eq!(bodies(&store), [b"a"]);
        assert_eq!(store.read(first.end).unwrap_err().kind(), ErrorKind::NotFound);
        gate.shut(false);
        assert_eq!(ticket.wait().unwrap().offset, first.end);
        assert_eq!(bodies(&store), [b"a", b"b"]);
    }
}

#[test]
fn one_group_spans_three_segments_with_exact_ranges() {
    for &path in WritePath::ALL {
        let dir = tempdir().unwrap();
        let synced = Arc::new(Mutex::new(Vec::new()));
        let seen = synced.clone();
        let options = hooked(small().flush(Flush::None).write_path(path), move |op| {
            if let (true, Op::Sync(_, range) | Op::WriteDurably(_, range)) = (is_log_sync(op), op) {
                seen.lock().unwrap().push(range.clone());
            }
            Ok(())
        });
        let store = Store::open(dir.path(), options).unwrap();
        let first = put(&store, "a");
        store.flush().unwrap();
        let [_, _, last] = [7; 3].map(|byte| put(&store, [byte; 10_000]));
        assert_eq!(store.stats().durable, first.end);
        store.flush().unwrap();
        let expected = match path {
            // Whole blocks are written, and none that holds only the zeros after a blank.
            WritePath::Direct => [0..4096, 0..12_288, 0..12_288, 0..12_288],
            _ => [0..first.end.0, first.end.0..SEGMENT, 0..SEGMENT, 0..last.end.0 % SEGMENT],
        };
        assert_eq!(*synced.lock().unwrap(), expected);
    }
}

#[test]
fn unsynced_bytes_are_bounded() {
    for &flush in Flush::ALL {
        let dir = tempdir().unwrap();
        let (options, gate) =
            gated(small().flush(flush).warm(Warm::Off).max_unsynced_bytes(2000), is_log_sync);
        let store = Store::open(dir.path(), options).unwrap();
        put(&store, "first");
        store.flush().unwrap();
        gate.shut(true);
        let message = Message::new("t", &[1; 400]);
        let accepted = (0..20).map_while(|_| store.try_append(message.clone()).ok()).count();
        assert_eq!(accepted, if flush == Flush::PerAppend { 1 } else { 4 });
        assert_eq!(store.try_append(message.clone()).unwrap_err().kind(), ErrorKind::WouldBlock);
        thread::scope(|scope| {
            let blocked = scope.spawn(|| put(&store, "waits"));
            eventually("the append stalls", || store.stats().stalls >= 3);
            assert!(!blocked.is_finished());
            gate.shut(false);
            assert_eq!(blocked.join().unwrap().queue_offset.unwrap().0, accepted as u64 + 1);
        });
    }
}

#[test]
fn interval_syncs_many_bytes_on_the_timer_and_few_after_the_thorough_interval() {
    let options =
        small().flush(Flush::Interval).flush_interval(Duration::from_millis(1)).flush_min_bytes(4096);
    let dir = tempdir().unwrap();
    let store =
        Store::open(dir.path(), options.clone().flush_thorough_interval(Duration::from_secs(3600))).unwrap();
    put(&store, "few");
    thread::sleep(Duration::from_millis(30));
    assert_eq!(store.stats().syncs, 0);
    let many = put(&store, [0; 5000]);
    eventually("the timer syncs", || store.stats().durable == many.end);
    drop(store);

    let store = Store::open(dir.path(), options.flush_thorough_interval(Duration::from_millis(5))).unwrap();
    let few = put(&store, "few");
    eventually("the thorough interval syncs", || store.stats().durable == few.end);
}

#[test]
fn spaced_syncs_keep_their_distance_even_for_a_blocking_producer() {
    let interval = Duration::from_millis(10);
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small().min_sync_interval(interval)).unwrap();
    let began = Instant::now();
    // After eight of these, a producer would otherwise sync for itself.
    for _ in 0..30 {
        let receipt = put(&store, "a");
        assert_eq!(store.stats().durable, receipt.end);
    }
    assert!(began.elapsed() >= interval * 29);
}

#[test]
fn a_spaced_sync_starts_early_for_a_flush_a_large_group_the_bound_and_closing() {
    for &path in WritePath::ALL {
        for options in [Options { overlap_bytes: 3000, ..small() }, small().max_unsynced_bytes(6000)] {
            let dir = tempdir().unwrap();
            let store =
                Store::open(dir.path(), options.write_path(path).min_sync_interval(Duration::MAX)).unwrap();
            put(&store, "the first waits for nothing");
            let append_held = || {
                let ticket = store.append(Message::new("t", "held")).unwrap();
                let error = ticket.wait_timeout(Duration::from_millis(20)).unwrap_err();
                assert_eq!(error.kind(), ErrorKind::OutcomeUnknown);
                ticket
            };

            let held = append_held();
            store.flush().unwrap();
            assert!(held.is_ready());

            let held = append_held();
            let large = store.append(Message::new("t", &[1; 3000])).unwrap();
            eventually("a large group is synced", || held.is_ready());
            store.flush().unwrap();
            large.wait().unwrap();

            let held = append_held();
            store.close().unwrap();
            held.wait().unwrap();
        }
    }
}

#[test]
fn a_large_span_ends_in_a_folio_that_is_full() {
    const FOLIO: u64 = 256 << 10;
    // The longer record is encoded outside the lock.
    for len in [1000, 10_000] {
        let dir = tempdir().unwrap();
        let ends = Arc::new(Mutex::new(Vec::new()));
        let seen = ends.clone();
        let options = small().segment_size(4 << 20).min_sync_interval(Duration::MAX);
        let options = hooked(options, move |op| {
            if let Op::Sync(_, range) = op
                && is_log_sync(op)
            {
                seen.lock().unwrap().push(range.end);
            }
            Ok(())
        });
        let store = Store::open(dir.path(), options).unwrap();
        let first = put(&store, "the first waits for nothing").end.0;
        let mut tickets = Vec::new();
        while store.stats().written.0 < first + 4 * FOLIO {
            tickets.push(store.append(Message::new("t", &vec![1; len])).unwrap());
        }
        eventually("a large span is synced", || store.stats().durable.0 > first);
        let end = *ends.lock().unwrap().iter().find(|&&end| end > first).unwrap();
        let last_start = tickets.iter().map(|ticket| ticket.offset().0).rfind(|&start| start < 4 * FOLIO);
        let has_ring = store.stats().io == Some(IoBackend::Uring);
        assert_eq!(Some(end), if has_ring { last_start } else { Some(store.stats().written.0) });
        store.flush().unwrap();
        assert!(tickets.iter().all(|ticket| ticket.is_ready()));
    }
}

#[test]
fn a_large_span_that_nothing_will_overlap_takes_one_sync() {
    for &path in WritePath::ALL {
        let dir = tempdir().unwrap();
        let options = small().segment_size(4 << 20).flush(Flush::None).write_path(path);
        let store = Store::open(dir.path(), options).unwrap();
        (0..1200).for_each(|_| _ = put(&store, [1; 1000]));
        let before = store.stats().syncs;
        store.flush().unwrap();
        assert_eq!(store.stats().syncs, before + 1, "{path}");
    }
}

#[test]
fn per_append_ignores_the_spacing_of_syncs() {
    let dir = tempdir().unwrap();
    let store =
        Store::open(dir.path(), small().flush(Flush::PerAppend).min_sync_interval(Duration::MAX)).unwrap();
    let tickets = ["a", "b", "c"].map(|body| store.append(Message::new("t", body)).unwrap());
    eventually("all are acknowledged", || tickets.iter().all(|ticket| ticket.is_ready()));
}

#[test]
fn a_late_segment_gives_an_error_uses_no_offset_and_delays_no_sync() {
    let dir = tempdir().unwrap();
    let is_second = |op: &Op<'_>| matches!(op, Op::Allocate(path) if path.ends_with("00000000000000016384"));
    let (options, gate) = gated(small().segment_timeout(Duration::from_millis(30)), is_second);
    gate.shut(true);
    let store = Store::open(dir.path(), options).unwrap();
    let append = |len: usize| store.append(Message::new("t", &vec![1; len])).and_then(|ticket| ticket.wait());
    eventually("the first segment is ready", || append(10_000).is_ok());
    assert_eq!(append(10_000).unwrap_err().kind(), ErrorKind::SegmentTimeout);
    assert_eq!(append(10).unwrap().queue_offset.unwrap().0, 1);
    gate.shut(false);
    eventually("the second is", || {
        append(10_000)
            .is_ok_and(|receipt| (receipt.offset.0, receipt.queue_offset.unwrap().0) == (SEGMENT, 2))
    });
}

#[test]
fn a_full_disk_at_a_roll_refuses_appends_until_there_is_room() {
    let dir = tempdir().unwrap();
    let (options, full) = failing(small(), libc::ENOSPC, |op| matches!(op, Op::Allocate(_)));
    let store = Store::open(dir.path(), options).unwrap();
    put(&store, "first");
    full.store(true, SeqCst);
    let message = Message::new("t", &[1; 5000]);
    let stored = 1 + (0..20).map_while(|_| store.append(message.clone()).ok()?.wait().ok()).count();
    assert_eq!(store.append(message.clone()).unwrap_err().kind(), ErrorKind::NoSpace);
    assert_eq!(bodies(&store).len(), stored);
    full.store(false, SeqCst);
    eventually("appends resume", || store.append(message.clone()).is_ok());
    assert_eq!(put(&store, "last").queue_offset.unwrap().0, stored as u64 + 1);
}

#[test]
fn a_dropped_ticket_is_synced_all_the_same() {
    let dir = tempdir().unwrap();
    let (options, gate) = gated(small(), is_log_sync);
    let store = Store::open(dir.path(), options).unwrap();
    gate.shut(true);
    assert!(future::block_on(future::poll_once(store.append(Message::new("t", "a")).unwrap())).is_none());
    gate.shut(false);
    eventually("the sync", || bodies(&store) == [b"a"]);
}

#[test]
fn the_last_handle_may_be_dropped_by_a_waker() {
    struct Owner(Store);
    impl std::task::Wake for Owner {
        fn wake(self: Arc<Self>) {
            drop(self.0.append(Message::new("t", "unsynced")));
        }
    }
    let dir = tempdir().unwrap();
    let (options, gate) = gated(small(), is_log_sync);
    let store = Store::open(dir.path(), options).unwrap();
    gate.shut(true);
    let mut ticket = std::pin::pin!(store.append(Message::new("t", "a")).unwrap());
    assert!(
        ticket
            .as_mut()
            .poll(&mut std::task::Context::from_waker(&Arc::new(Owner(store)).into()))
            .is_pending()
    );
    gate.shut(false);
    eventually("the store closes", || {
        Store::open(dir.path(), small()).is_ok_and(|store| bodies(&store).len() == 2)
    });
}

#[test]
fn a_lone_producer_syncs_for_itself_and_any_other_pattern_is_served_too() {
    let dir = tempdir().unwrap();
    let (options, fail) =
        failing(small(), libc::EIO, |op| is_log_sync(op) && thread::current().name() != Some("ul-flush"));
    let store = Store::open(dir.path(), options).unwrap();
    let become_lone = || {
        let before = store.stats().direct_syncs;
        eventually("a direct sync", || {
            put(&store, "a").end == store.stats().durable && store.stats().direct_syncs > before
        });
    };
    let append = || store.append(Message::new("t", "b")).unwrap();
    become_lone();
    future::block_on(append()).unwrap();
    become_lone();
    append().wait_timeout(Duration::from_secs(30)).unwrap();
    become_lone();
    let held = append();
    eventually("a ticket that nobody looks at is synced", || store.stats().durable > held.offset());

    fail.store(true, SeqCst);
    eventually("the caller's own sync fails", || {
        append().wait().is_err_and(|error| error.kind() == ErrorKind::Failed)
    });
    assert!(store.stats().durable < store.stats().written);
    assert_eq!(store.close().unwrap_err().kind(), ErrorKind::Failed);
}

#[test]
fn under_group_commit_appends_stop_at_the_bound_on_unsynced_bytes_and_say_so() {
    const BOUND: u64 = 24 << 20;
    let dir = tempdir().unwrap();
    let options = small().segment_size(32 << 20).warm(Warm::Off).max_unsynced_bytes(BOUND);
    let (options, gate) = gated(options, is_log_sync);
    let store = Store::open(dir.path(), options).unwrap();
    put(&store, "first");
    gate.shut(true);
    let body = vec![1; 1 << 20];
    let error = (0..40).find_map(|_| store.try_append(Message::new("t", &body)).err()).unwrap();
    let stats = store.stats();
    gate.shut(false);
    assert!(error.kind() == ErrorKind::WouldBlock && error.to_string().contains("unsynced"), "{error}");
    assert!((BOUND..BOUND + (1 << 20)).contains(&(stats.written.0 - stats.durable.0)));
}

#[test]
fn unsynced_segments_are_few_whatever_the_bound_on_bytes() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small().flush(Flush::None)).unwrap();
    for _ in 0..100 {
        let end = put(&store, [1; 10_000]).end;
        assert!(end.0 - store.stats().durable.0 <= 17 * SEGMENT);
    }
}

#[test]
fn an_async_append_awaits_room_and_writes_nothing_if_it_is_dropped() {
    let dir = tempdir().unwrap();
    let (options, gate) = gated(small().warm(Warm::Off).max_unsynced_bytes(1), is_log_sync);
    let store = Store::open(dir.path(), options).unwrap();
    put(&store, "a");
    gate.shut(true);
    drop(store.append(Message::new("t", "b")).unwrap());
    assert!(future::block_on(future::poll_once(store.append_async(Message::new("t", "dropped")))).is_none());
    let mut waiting = Box::pin(store.append_async(Message::new("t", "c")));
    assert!(future::block_on(future::poll_once(&mut waiting)).is_none());
    gate.shut(false);
    thread::scope(|scope| scope.spawn(|| future::block_on(waiting)?.wait()).join()).unwrap().unwrap();
    assert_eq!(bodies(&store), [b"a", b"b", b"c"]);
}

/// How many of 160 syncs are followed by a pause, if each covers `covered` appends and `arriving` of those come in time.
fn pauses(covered: u64, arriving: u64, has_blocked: bool, took_us: u64) -> usize {
    pauses_costing(0, 160, covered, arriving, has_blocked, took_us)
}

/// As [`pauses`], in so many syncs, for producers that each pause holds up by `cost_us`.
fn pauses_costing(
    cost_us: u64,
    syncs: u32,
    covered: u64,
    arriving: u64,
    has_blocked: bool,
    took_us: u64,
) -> usize {
    use crate::log::{CommitDelay, Offsets, Synced};

    let (offsets, mut delay) = (Offsets::new(0, false), CommitDelay::default());
    let append = |count: u64| {
        offsets.written().set(offsets.written().get() + 100 * count);
        (0..count).for_each(|_| offsets.count_append());
    };
    append(covered);
    let mut began = Instant::now();
    let cycle = |_: &u32| {
        let (end, appends, took) =
            (offsets.written().get(), offsets.appends(), Duration::from_micros(took_us));
        delay.start(&offsets, Synced { end, bytes: 100 * covered, appends, began, took }, has_blocked);
        let is_pausing = delay.pending(&offsets).is_some();
        append(arriving);
        delay.end(&offsets);
        append(covered - arriving);
        began += 2 * took + Duration::from_micros(cost_us * u64::from(is_pausing));
        is_pausing
    };
    (0..syncs).filter(cycle).count()
}

#[test]
fn syncs_pause_for_a_group_and_for_a_steady_load_and_hardly_ever_in_vain() {
    assert_eq!(pauses(16, 16, true, 200), 160, "producers that all come back");
    assert_eq!(pauses(60, 40, false, 200), 160, "a steady load");
    assert_eq!(pauses(1, 1, true, 200) + pauses(1, 1, false, 200), 0, "a lone producer");
    assert!(pauses(16, 10, true, 200) < 12, "producers that take their time");
    assert!(pauses(3, 2, false, 200) < 12, "a trickle");
    assert!(pauses(60, 40, false, 5000) < 12, "a slow disk");
}

#[test]
fn spacing_goes_on_for_a_steady_load_and_stops_for_clients_that_it_slows() {
    let [steady, slowed] = [0, 120].map(|cost_us| pauses_costing(cost_us, 10_000, 16, 8, false, 200));
    assert!(steady > 9000 && slowed < 2500, "{steady} and {slowed} of 10,000");
}
