//! Whatever depends on the wall clock.

use std::fs;
use std::path::Path;
use std::time::Duration;

use tempfile::tempdir;

use super::support::*;
use crate::format::encode;
use crate::{ErrorKind, LogOffset, Message, Options, Start, Store};

const HOUR: i64 = 3_600_000;

#[test]
fn seeking_and_finding_by_time_stay_well_defined_when_the_clock_steps() {
    let dir = tempdir().unwrap();
    let (options, clock) = Clock::attach(tiny(), 0);
    let append = |store: &Store, now: i64| {
        clock.set(now * HOUR);
        store
            .append(Message::new("t", "").key("k"))
            .unwrap()
            .wait_timeout(Duration::from_secs(30))
            .unwrap()
            .store_ms
            / HOUR
    };
    let store = Store::open(dir.path(), options.clone()).unwrap();
    assert_eq!([10, 11, 10, 12].map(|now| append(&store, now)), [10, 11, 11, 12]);

    let hinted = || crate::log::Manifest::read(store.disk()).unwrap().mark().map(|mark| mark.offset);
    eventually("the hint is at the end", || hinted() == Some(store.stats().written.0));
    let crashed = restore(&snapshot(dir.path()));
    let store = Store::open(crashed.path(), options).unwrap();
    assert_eq!([9, 14].map(|now| append(&store, now)), [12, 14]);
    let seek = |time: i64| store.reader("t", 0, Start::Time(time * HOUR)).unwrap().position().0;
    assert_eq!([0, 10, 11, 12, 13, 14, 15].map(seek), [0, 0, 1, 3, 5, 5, 6]);
    let found = store.find("t", "k", 11 * HOUR..14 * HOUR, 3).unwrap();
    assert_eq!(found.iter().map(|record| record.queue_offset().0).collect::<Vec<_>>(), [1, 2, 3]);
}

#[test]
fn retention_by_age_runs_by_itself_and_spares_what_is_younger() {
    let dir = tempdir().unwrap();
    let (options, clock) = Clock::attach(tiny().retention_age(Duration::from_millis(400)), 1000);
    let store = Store::open(dir.path(), options).unwrap();
    for now in [1000, 1100, 1200, 1300] {
        clock.set(now);
        put(&store, [0; 10_000]);
    }
    assert_eq!(store.trim().unwrap().segments, 0);
    // A segment is as old as its own last record, however late the next one came.
    clock.set(1450);
    eventually("the first segment goes", || store.stats().min_offset.0 == SEGMENT);
    assert_eq!(store.trim().unwrap().min_offset.0, SEGMENT);
    clock.set(HOUR);
    eventually("all but the last go", || store.stats().min_offset.0 == 3 * SEGMENT);
    assert_eq!(bodies(&store).len(), 1);
}

#[test]
fn a_damaged_old_record_stops_neither_retention_nor_appends() {
    let dir = tempdir().unwrap();
    let (options, clock) = Clock::attach(tiny().retention_age(Duration::from_secs(1)), 1000);
    let store = Store::open(dir.path(), options).unwrap();
    let [_, second, third] = [0; 3].map(|_| put(&store, [0; 10_000]));
    store.checkpoint().unwrap();
    overwrite(&segment_path(dir.path(), second.offset.0), 200, b"rot");
    clock.set(HOUR);
    assert_eq!(store.trim().unwrap().min_offset, third.offset);
    put(&store, "accepted");
}

#[test]
fn a_segment_expires_by_its_own_last_record_after_a_quiet_spell() {
    let dir = tempdir().unwrap();
    let (options, clock) = Clock::attach(small().segment_size(9 << 20), 1000);
    let store = Store::open(dir.path(), options.clone()).unwrap();
    for now in 1000..1035 {
        clock.set(now);
        put(&store, vec![0xDA; 256 << 10]);
    }
    clock.set(HOUR);
    assert_eq!(put(&store, vec![0; 1 << 20]).offset.0, 9 << 20);
    drop(store);
    for (last_to_go, segments) in [(1033, 0), (1034, 1)] {
        let age = Duration::from_millis((HOUR - last_to_go) as u64);
        let store = Store::open_read_only(dir.path(), options.clone().retention_age(age)).unwrap();
        assert_eq!(store.plan_trim().unwrap().segments, segments);
    }
}

const LARGE: u64 = 1 << 30;

/// Opens a store of large segments, and rolls it by age after each of `count` messages of 10,000 bytes.
fn quiet_store(root: &Path, options: Options, count: u64) -> Store {
    let (options, clock) = Clock::attach(options.segment_size(LARGE).segment_age(Duration::from_secs(1)), 0);
    let store = Store::open(root, options).unwrap();
    for number in 0..count {
        assert_eq!(put(&store, [0; 10_000]).offset.0 / LARGE, number);
        clock.set((number as i64 + 1) * HOUR);
        store.trim().unwrap();
    }
    store
}

#[test]
fn a_segment_that_is_rolled_by_age_counts_with_what_it_holds() {
    let dir = tempdir().unwrap();
    let store = quiet_store(dir.path(), small().retention_bytes(35_000).recycle(true), 5);
    assert_eq!((bodies(&store).len(), store.stats().min_offset.0), (3, 2 * LARGE));
    let names = fs::read_dir(dir.path().join("commitlog")).unwrap().map(|entry| entry.unwrap().file_name());
    assert_eq!(names.filter(|name| name.to_str().unwrap().parse::<u64>().is_err()).count(), 0);
}

#[test]
fn the_unused_rest_of_a_segment_is_never_read() {
    let dir = tempdir().unwrap();
    drop(quiet_store(dir.path(), small(), 1));
    // This would parse as a blank.
    let offset = LARGE / 2;
    overwrite(&dir.path().join("commitlog/00000000000000000000"), offset, &encode::blank(offset as usize));
    let store = Store::open_read_only(dir.path(), small().segment_size(LARGE)).unwrap();
    assert_eq!(store.read(LogOffset(offset)).unwrap_err().kind(), ErrorKind::NotFound);
    assert!(store.scan(LogOffset(offset)).next().is_none());
}

#[test]
fn a_store_that_has_filled_its_disk_within_one_segment_still_expires() {
    let dir = tempdir().unwrap();
    let (options, clock) = Clock::attach(small().segment_size(LARGE), 0);
    put(&Store::open(dir.path(), options.clone()).unwrap(), "old");
    clock.set(HOUR);
    let second = Duration::from_secs(1);
    let options = options.min_free_bytes(u64::MAX / 2).segment_age(second).retention_age(second);
    let store = Store::open(dir.path(), options).unwrap();
    eventually("the segment goes", || store.stats().min_offset.0 == LARGE);
}
