//! Retention as a bound: under load, after a wrong clock, and beside a broker's work.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use tempfile::tempdir;

use super::support::*;
use crate::format::broker_topics::{TAKE_OVER_GROUP, WORK_TOPICS};
use crate::io::Op;
use crate::{ErrorKind, Flush, LogOffset, Message, QueueOffset, Store};

const YEAR_MS: i64 = 365 * 86_400_000;

fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}

#[test]
fn the_log_stays_within_four_segments_of_its_size_however_slow_retention_is() {
    for (flush, recycle, is_timed) in [
        (Flush::GroupCommit, false, false),
        (Flush::GroupCommit, true, false),
        (Flush::None, false, false),
        (Flush::Interval, false, true),
    ] {
        let dir = tempdir().unwrap();
        let log = dir.path().join("commitlog");
        let peak = Arc::new(AtomicU64::new(0));
        let seen = Arc::clone(&peak);
        let options = small().flush(flush).recycle(recycle).retention_bytes(3 * SEGMENT);
        let options = hooked(options, move |op| {
            if matches!(op, Op::Remove(path) | Op::Rename(path, _) if is_segment(path)) {
                std::thread::sleep(Duration::from_millis(5));
                let files = fs::read_dir(&log).unwrap().filter_map(|entry| entry.ok()?.metadata().ok());
                seen.fetch_max(files.filter(|file| file.len() == SEGMENT).count() as u64, Ordering::SeqCst);
            }
            Ok(())
        });
        let store = Store::open(dir.path(), options).unwrap();
        for queue in 0..500 {
            let message = Message::new("t", &[1; 1000]).queue(queue % 20);
            if is_timed {
                let timed = store.append(message.deliver_at_ms(i64::MAX / 2)).unwrap();
                drop(store.cancel(timed.offset()).unwrap());
            } else {
                drop(store.append(message).unwrap());
            }
        }
        store.close().unwrap();
        let peak = peak.load(Ordering::SeqCst);
        assert!((4..=7).contains(&peak), "{peak} segments under {flush}");
    }
}

#[test]
fn what_must_stay_is_allowed_beyond_the_size() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small().retention_bytes(SEGMENT)).unwrap();
    let prepared = store.prepare(Message::new("t", "undecided")).unwrap().offset();
    for _ in 0..150 {
        drop(store.append(Message::new("t", &[1; 1000]).deliver_at_ms(i64::MAX / 2)).unwrap());
    }
    drop(store.roll_back(prepared).unwrap());
    for _ in 0..600 {
        drop(store.append(Message::new("t", &[1; 1000])).unwrap());
    }
    let timers = 150 * 1300;
    let bound = 5 * SEGMENT + 2 * timers;
    // A round in the background may be copying timers forward, and until it ends the log has those twice.
    eventually("the log is within its bound", || {
        store.trim().unwrap();
        let stats = store.stats();
        assert_eq!(stats.waiting, 150);
        let len = stats.written.0 - stats.min_offset.0;
        assert!(len <= bound + timers, "{stats:?}");
        len <= bound
    });
}

#[test]
fn an_append_that_may_not_wait_for_retention_would_block() {
    let dir = tempdir().unwrap();
    let removes = |op: &Op<'_>| matches!(op, Op::Remove(path) | Op::Rename(path, _) if is_segment(path));
    let (options, gate) = gated(small().retention_bytes(SEGMENT), removes);
    let store = Store::open(dir.path(), options).unwrap();
    gate.shut(true);
    eventually("an append is held back", || {
        let error = store.try_append(Message::new("t", &[1; 1000])).err();
        error.is_some_and(|error| {
            error.kind() == ErrorKind::WouldBlock && error.to_string().contains("retention")
        })
    });
    gate.shut(false);
    (0..100).for_each(|_| _ = put(&store, [1; 1000]));
}

#[test]
fn messages_expire_by_age_after_a_clock_that_was_a_year_ahead() {
    let age = Duration::from_secs(3600);
    for reopens in [false, true] {
        let dir = tempdir().unwrap();
        let (options, clock) = Clock::attach(small().retention_age(age).segment_age(age), now_ms() + YEAR_MS);
        let mut store = Store::open(dir.path(), options.clone()).unwrap();
        put(&store, "ahead");
        clock.set(now_ms() + 1000);
        if reopens {
            store.close().unwrap();
            store = Store::open(dir.path(), options).unwrap();
        }
        let [.., last] = [(); 60].map(|()| put(&store, [1; 1000]));
        // This is the file's time if the segment was closed under the wrong clock.
        let first = fs::File::options().write(true).open(segment_path(dir.path(), 0)).unwrap();
        first.set_modified(SystemTime::now() + Duration::from_millis(YEAR_MS as u64)).unwrap();
        clock.set(now_ms() + 60_000);
        assert_eq!(store.trim().unwrap().min_offset, LogOffset(0));

        clock.set(now_ms() + 2 * age.as_millis() as i64);
        assert!(store.trim().unwrap().min_offset > last.offset);
    }
}

#[test]
fn a_clock_that_falls_far_behind_expires_nothing() {
    let dir = tempdir().unwrap();
    let (options, clock) = Clock::attach(small().retention_age(Duration::from_secs(3600)), now_ms());
    let store = Store::open(dir.path(), options).unwrap();
    for time_ms in [now_ms(), 1000, now_ms() - YEAR_MS, now_ms()] {
        clock.set(time_ms);
        (0..30).for_each(|_| _ = put(&store, [1; 1000]));
        assert_eq!(store.trim().unwrap().min_offset, LogOffset(0));
    }
}

#[test]
fn a_brokers_waiting_work_stays_until_it_is_taken_over() {
    for topic in WORK_TOPICS {
        let dir = tempdir().unwrap();
        let store = Store::open(dir.path(), small().retention_bytes(SEGMENT)).unwrap();
        let fill = || (0..60).for_each(|_| _ = put(&store, [1; 1000]));
        let park = || store.append(Message::new(topic, "waits").queue(2)).unwrap().wait().unwrap().offset;
        let first = park();
        fill();
        let second = park();
        fill();
        for (taken, held_by) in [(0, Some(first)), (1, Some(second)), (2, None)] {
            store.save_position(TAKE_OVER_GROUP, topic, 2, QueueOffset(taken)).unwrap();
            let trimmed = store.trim().unwrap();
            assert_eq!(trimmed.held_by, held_by);
            assert!(held_by.map_or(trimmed.min_offset > second, |held| store.read(held).is_ok()));
        }
    }
}
