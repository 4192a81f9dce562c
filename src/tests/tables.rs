//! State that is not a message, under damage, full disks and a clock that the test sets.

use std::fs;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::model::assert_sound;
use super::support::*;
use crate::io::Op;
use crate::{ErrorKind, LogOffset, Message, Options, Position, QueueOffset, Start, Store, WritePath};

const FAR_MS: i64 = i64::MAX / 2;

fn fill(store: &Store, segments: u64) {
    for _ in 0..segments * SEGMENT / 1000 {
        put(store, [0; 1000]);
    }
}

fn schedule(store: &Store, body: &str, due_ms: i64) -> LogOffset {
    store.append(Message::new("timed", body).deliver_at_ms(due_ms)).unwrap().wait().unwrap().offset
}

fn delivered(store: &Store) -> Vec<String> {
    let records =
        store.reader("timed", 0, Start::Earliest).unwrap().next_batch(usize::MAX, usize::MAX).unwrap();
    records.iter().map(|record| String::from_utf8_lossy(record.body()).into_owned()).collect()
}

#[test]
fn timers_of_one_time_keep_their_order_and_their_names_when_retention_moves_them() {
    let dir = tempfile::tempdir().unwrap();
    let (options, clock) = Clock::attach(tiny(), 1000);
    let store = Store::open(dir.path(), options).unwrap();
    schedule(&store, "first", 9000);
    let cancelled = schedule(&store, "cancelled", 9000);
    fill(&store, 3);
    let second = schedule(&store, "second", 9000);
    schedule(&store, "earlier", 8999);
    assert!(store.trim_before(second).unwrap().min_offset > cancelled);
    store.cancel(cancelled).unwrap().wait().unwrap();
    assert_eq!(store.cancel(cancelled).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!((store.stats().waiting, delivered(&store).len()), (3, 0));

    clock.set(9000);
    eventually("delivery", || delivered(&store).len() == 3);
    assert_eq!(delivered(&store), ["earlier", "first", "second"]);
    assert_eq!(store.cancel(second).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn more_timers_than_retention_allows_are_kept_and_not_rewritten_for_ever() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), tiny().retention_bytes(SEGMENT)).unwrap();
    for _ in 0..100 {
        schedule(&store, &"x".repeat(1000), FAR_MS);
    }
    fill(&store, 30);
    let ends = [(); 20].map(|()| store.trim().map(|_| store.stats().written).unwrap());
    assert_eq!(ends[15], ends[19]);
    let stats = store.stats();
    assert!(stats.waiting == 100 && stats.written.0 - stats.min_offset.0 < 20 * SEGMENT);
}

#[test]
fn a_full_disk_keeps_timers_and_still_takes_positions() {
    let dir = tempfile::tempdir().unwrap();
    let (options, clock) = Clock::attach(tiny(), 1000);
    let (options, full) = failing(options, libc::ENOSPC, |op| matches!(op, Op::Allocate(_)));
    let store = Store::open(dir.path(), options).unwrap();
    store.save_position("early", "t", 0, QueueOffset(0)).unwrap();
    fill(&store, 2);
    let timer = schedule(&store, &"x".repeat(2000), 2000);
    full.store(true, Ordering::SeqCst);
    while store.append(Message::new("t", "")).is_ok() {}
    store.save_position("g", "t", 0, QueueOffset(7)).unwrap();

    let trimmed = store.trim_before(LogOffset(u64::MAX)).unwrap();
    assert_eq!(trimmed.min_offset.0, timer.0 - timer.0 % SEGMENT);
    clock.set(2000);
    full.store(false, Ordering::SeqCst);
    eventually("delivery", || delivered(&store).len() == 1);
    store.trim().unwrap();
    store.close().unwrap();
    // The position whose record went while the disk was full has been written again since.
    for name in ["uringlog.tables.0", "uringlog.tables.1"] {
        fs::remove_file(dir.path().join(name)).unwrap();
    }
    let store = Store::open(dir.path(), tiny()).unwrap();
    let positions = store.positions().unwrap().into_iter().map(|saved| (saved.group, saved.position.0));
    assert_eq!(Vec::from_iter(positions), [("early".into(), 0), ("g".into(), 7)]);
}

#[test]
fn a_lost_snapshot_is_damage_that_opening_mends() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    put(&store, "one");
    store.save_position("g", "t", 0, QueueOffset(1)).unwrap();
    store.close().unwrap();
    for name in ["uringlog.tables.0", "uringlog.tables.1"] {
        overwrite(&dir.path().join(name), 30, b"junk");
    }
    let found = Store::verify(dir.path(), tiny(), |_, _| {}).unwrap();
    assert!(found.records == 1 && found.problems[0].to_string().contains("uringlog.tables"));
    let store = Store::open(dir.path(), tiny()).unwrap();
    assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(1)));
    store.close().unwrap();
    assert_sound(dir.path());
}

#[test]
fn a_repair_keeps_what_was_saved_and_deleted_and_lets_lost_appends_be_sent_again() {
    for loses_the_end in [false, true] {
        let dir = tempfile::tempdir().unwrap();
        let store = Store::open(dir.path(), tiny()).unwrap();
        let numbered = |sequence| Message::new("t", "numbered").numbered("p", sequence);
        store.append(Message::new("doomed", "x")).unwrap().wait().unwrap();
        schedule(&store, "kept", FAR_MS);
        let from = store.append(numbered(1)).unwrap().wait().unwrap().end.0;
        store.save_position("g", "t", 0, QueueOffset(1)).unwrap();
        store.delete_topic("doomed").unwrap();
        schedule(&store, "lost", FAR_MS);
        let to = store.append(numbered(2)).unwrap().wait().unwrap().end.0;
        if !loses_the_end {
            put(&store, "after");
        }
        store.close().unwrap();
        overwrite(&segment_path(dir.path(), 0), from, &vec![0xFF; (to - from) as usize]);

        assert_eq!(Store::repair(dir.path(), tiny()).unwrap().lost_log.len(), 1);
        assert_sound(dir.path());
        // The second pass has only the log, into which the first has written the entries again.
        for _ in 0..2 {
            let store = Store::open(dir.path(), tiny()).unwrap();
            assert_eq!((store.stats().waiting, store.last_sequence("p").unwrap()), (1, Some(1)));
            assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(1)));
            assert!(store.queues().unwrap().iter().all(|queue| queue.topic == "t"));
            store.trim().unwrap();
            store.close().unwrap();
            for name in ["uringlog.tables.0", "uringlog.tables.1"] {
                fs::remove_file(dir.path().join(name)).unwrap();
            }
        }
    }
}

#[test]
fn a_quiet_store_rolls_by_age_once_and_expires() {
    for (path, recycle) in WritePath::ALL.iter().flat_map(|&path| [(path, false), (path, true)]) {
        let dir = tempfile::tempdir().unwrap();
        let minute = Duration::from_secs(60);
        let options = tiny().segment_size(256 << 10).max_message_size(1000).write_path(path).recycle(recycle);
        let (options, clock) = Clock::attach(options.segment_age(minute).retention_age(minute), 1000);
        let store = Store::open(dir.path(), options).unwrap();
        schedule(&store, "far", FAR_MS);
        for round in 1..=5 {
            put(&store, "secret");
            assert_eq!((store.trim().unwrap().segments, bodies(&store).len()), (0, 1));
            for step in [0, 1] {
                clock.set(round * 1_000_000 + step * 100_000);
                store.trim().unwrap();
                assert_eq!(store.stats().written.0 >> 18, round as u64);
            }
            assert_eq!((bodies(&store).len(), store.stats().waiting), (0, 1));
        }
        store.close().unwrap();
        assert_sound(dir.path());
    }
}

#[test]
fn a_full_disk_stops_appends_within_a_segment_until_there_is_room() {
    let dir = tempfile::tempdir().unwrap();
    let (options, full) = failing(Options::default(), libc::ENOSPC, |op| matches!(op, Op::Allocate(_)));
    let store = Store::open(dir.path(), options).unwrap();
    put(&store, "first");
    full.store(true, Ordering::SeqCst);
    let body = vec![1; 1 << 20];
    let error = (0..40).find_map(|_| store.append(Message::new("t", &body)).err()).unwrap();
    assert_eq!(error.kind(), ErrorKind::NoSpace);
    assert!(store.stats().written.0 < 32 << 20);
    full.store(false, Ordering::SeqCst);
    eventually("there is room", || store.append(Message::new("t", &body)).is_ok());
    store.close().unwrap();
}

#[test]
fn the_log_keeps_room_for_positions_and_deletions_on_a_full_disk() {
    for segment_size in [1 << 18, 1 << 30] {
        let dir = tempfile::tempdir().unwrap();
        let options = Options { skips_syncs: true, ..Options::default().segment_size(segment_size) };
        let (options, full) = failing(options, libc::ENOSPC, |op| matches!(op, Op::Allocate(_)));
        let store = Store::open(dir.path(), options).unwrap();
        store.append(Message::new("old", "")).unwrap().wait().unwrap();
        full.store(true, Ordering::SeqCst);
        for len in [100_000, 1000, 0] {
            let body = vec![1; len];
            let error =
                std::iter::repeat_with(|| store.append(Message::new("t", &body))).find_map(Result::err);
            assert_eq!(error.unwrap().kind(), ErrorKind::NoSpace);
        }
        let timed = store.append(Message::new("t", "later").deliver_at_ms(FAR_MS));
        assert_eq!(timed.unwrap_err().kind(), ErrorKind::NoSpace);
        for offset in 0..50 {
            let position = Position::new("g", "t", 0, QueueOffset(offset % 2));
            store.append_atomic(&[], &[position]).unwrap().wait().unwrap();
        }
        store.delete_topic("old").unwrap();
        store.delete_group("g").unwrap();
        assert!(!dir.path().join("uringlog.groups").exists());
    }
}
