//! Reads by offset and by key: what they say of bad offsets and of damage, and what they cost.

use std::fs;
use std::time::Duration;

use tempfile::tempdir;

use super::support::*;
use crate::{ErrorKind, Flush, LogOffset, Message, Options, QueueOffset, Receipt, Start, Store};

fn filled(store: &Store) -> Vec<Receipt> {
    // The first byte of the magic number is all over these bodies.
    (0..50).map(|_| put(store, [0xDA; 1000])).collect()
}

#[test]
fn an_offset_inside_a_healthy_record_or_a_blank_is_not_found() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    let receipts = filled(&store);
    let blank = receipts.iter().rfind(|receipt| receipt.end.0 < SEGMENT).unwrap().end;
    let inside = |receipt: Receipt| [receipt.offset.0 + 1, receipt.offset.0 + 500, receipt.end.0 - 1];
    let offsets =
        [0, 3, 49].into_iter().flat_map(|at| inside(receipts[at])).chain([blank.0 + 4, SEGMENT - 1]);
    for offset in offsets.map(LogOffset) {
        let errors = [
            store.read(offset).unwrap_err(),
            store.scan(offset).next().unwrap().unwrap_err(),
            store.subscribe_log(offset).unwrap_err(),
        ];
        assert!(errors.iter().all(|error| error.kind() == ErrorKind::NotFound), "{errors:?}");
    }
    assert_eq!(store.read(blank).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(store.scan(blank).next().unwrap().unwrap().offset().0, SEGMENT);
}

#[test]
fn a_damaged_record_is_reported_as_damaged_whichever_field_is_hit() {
    let dir = tempdir().unwrap();
    let receipts = filled(&Store::open(dir.path(), tiny()).unwrap());
    let files = snapshot(dir.path());
    let hits: [(u64, &[u8]); 6] =
        [(0, b"x"), (4, b"x"), (30, b"x"), (85, b"x"), (200, b"x"), (0, &[0; 1500])];
    for (victim, (at, bytes)) in
        [0, 3, 14].into_iter().flat_map(|victim| hits.map(|hit| (receipts[victim], hit)))
    {
        let dir = restore(&files);
        overwrite(&segment_path(dir.path(), victim.offset.0), victim.offset.0 % SEGMENT + at, bytes);
        let store = Store::open_read_only(dir.path(), tiny()).unwrap();
        for error in [store.read(victim.offset).unwrap_err(), store.find_id(victim.id).unwrap_err()] {
            assert_eq!((error.kind(), error.offset()), (ErrorKind::Damaged, Some(victim.offset)), "{error}");
        }
    }

    // Without our own files, a read-only store ends at the damage.
    let dir = restore(&files.into_iter().filter(|(path, _)| path.starts_with("commitlog")).collect());
    overwrite(&segment_path(dir.path(), 0), receipts[3].offset.0 + 4, b"x");
    let store = Store::open_read_only(dir.path(), tiny()).unwrap();
    assert_eq!(store.read(receipts[3].offset).unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn a_scan_or_group_never_skips_a_message() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    let receipts = filled(&store);
    let end = receipts[49].end;
    Store::open_read_only(dir.path(), tiny()).unwrap().save_position("g", "t", 0, QueueOffset(2)).unwrap();
    assert_eq!(store.group_reader("g", "t", 0, Start::Latest).unwrap().position().0, 2);
    assert_eq!(store.scan(LogOffset(0)).count(), 50);
    assert_eq!(store.scan(end).count(), 0);
    let all_that_is_left = store.scan_all();
    let overtaken = store.scan(LogOffset(0));

    let start = store.trim_before(LogOffset(2 * SEGMENT)).unwrap().min_offset;
    let outside = [LogOffset(0), receipts[20].offset, LogOffset(end.0 + 1), LogOffset(u64::MAX)];
    let errors = outside.into_iter().map(|offset| store.scan(offset).next().unwrap().unwrap_err());
    for error in errors.chain([overtaken.last().unwrap().unwrap_err()]) {
        assert_eq!((error.kind(), error.log_bounds()), (ErrorKind::OutOfRange, Some(start..end)));
    }
    let error = store.group_reader("g", "t", 0, Start::Earliest).unwrap_err();
    assert_eq!(
        (error.kind(), error.bounds()),
        (ErrorKind::OutOfRange, Some(QueueOffset(28)..QueueOffset(50)))
    );
    assert_eq!(store.group_reader("new", "t", 0, Start::Earliest).unwrap().position().0, 28);
    assert_eq!(all_that_is_left.map(Result::unwrap).count(), 22);
}

#[test]
fn a_position_beyond_the_end_is_refused_and_one_at_an_unacknowledged_end_is_not() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    let ticket = store.append(Message::new("t", "a")).unwrap();
    store.save_position("g", "t", 0, QueueOffset(ticket.queue_offset().unwrap().0 + 1)).unwrap();
    for store in [&store, &Store::open_read_only(dir.path(), tiny()).unwrap()] {
        for (topic, position) in [("t", 2), ("t", u64::MAX), ("unused", 1)] {
            let error = store.save_position("g", topic, 0, QueueOffset(position)).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::OutOfRange);
        }
    }
    assert_eq!(store.positions().unwrap().iter().map(|saved| saved.position.0).collect::<Vec<_>>(), [1]);
}

#[test]
fn verify_says_how_a_queue_file_is_wrong_and_progress_reaches_the_end() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    let end = filled(&store)[49].end.0;
    store.close().unwrap();
    let mut reports = Vec::new();
    store.backup(tempdir().unwrap().path(), |done, total| reports.push((done, total))).unwrap();
    assert!(reports.is_sorted() && reports.last() == Some(&(end, end)));

    let file = |number: u64| dir.path().join(format!("consumequeue/t/0/{:020}", number * 100));
    fs::remove_file(file(0)).unwrap();
    fs::write(file(1), [0; 30]).unwrap();
    fs::write(file(2), [0; 100]).unwrap();
    fs::write(file(3), [1; 100]).unwrap();
    let mut last = None;
    let problems =
        Store::verify(dir.path(), tiny(), |done, total| last = Some((done, total))).unwrap().problems;
    assert_eq!((problems.len(), last), (4, Some((end, end))));
    for (problem, text) in problems.iter().zip(["is missing", "has 30 bytes", "is empty", "does not match"]) {
        assert!(problem.to_string().contains(text), "{problem}");
    }
}

#[test]
fn lookups_of_hot_and_rare_keys_are_exact_for_every_limit_and_time_range() {
    let dir = tempdir().unwrap();
    let options = small().segment_size(256 << 10).index_slots(3).index_entries(25_000).flush(Flush::None);
    let (options, clock) = Clock::attach(Options { checkpoint_interval: Duration::MAX / 4, ..options }, 0);
    let store = Store::open(dir.path(), options).unwrap();
    let key_of = |number: i64| match number {
        _ if number % 1000 == 7 => "rare",
        20_000..21_000 => "burst",
        _ => "hot",
    };
    for number in 0..32_000 {
        clock.set(1 + number * 7);
        drop(store.append(Message::new("t", "").key(key_of(number))).unwrap());
        if number == 31_000 {
            store.flush().unwrap();
            store.checkpoint().unwrap();
        }
    }
    store.trim_before(LogOffset(256 << 10)).unwrap();
    let first = store.reader("t", 0, Start::Earliest).unwrap().position().0 as i64;
    assert!(first > 0);
    for key in ["hot", "rare", "burst"] {
        for (numbers, limit) in
            [(0..32_000, 1), (0..32_000, 40_000), (9000..9500, 64), (24_900..32_000, 7000)]
        {
            let found = store.find("t", key, 1 + numbers.start * 7..1 + numbers.end * 7, limit).unwrap();
            let found: Vec<i64> = found.iter().map(|record| record.queue_offset().0 as i64).collect();
            let expected: Vec<i64> =
                numbers.filter(|&at| at >= first && key_of(at) == key).take(limit).collect();
            assert!(found == expected, "{key}, limit {limit}");
        }
    }

    // The search ends with its last match: it never gets to a break in the middle of the hot key's chain.
    let index =
        dir.path().join(snapshot(dir.path()).into_keys().find(|path| path.starts_with("index")).unwrap());
    overwrite(&index, 40 + 3 * 4 + 15_000 * 20, &[0xFF; 20]);
    assert_eq!(store.find("t", "hot", .., 5).unwrap().len(), 5);
    store.close().unwrap();
    let catalog =
        crate::state::read_catalog(&crate::io::Disk::new(dir.path(), None).unwrap()).unwrap().1.unwrap();
    assert!(catalog.complete, "the lookup met the break");
}
