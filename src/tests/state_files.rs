//! Queue, index and catalog files that are lost, damaged, stale or a broker's.

use std::fs;
use std::path::PathBuf;

use fastrand::Rng;
use tempfile::tempdir;

use super::model::{Model, assert_sound};
use super::support::*;
use crate::format::encode::Placement;
use crate::format::tests::without_record_crc;
use crate::{ErrorKind, LogOffset, Message, Options, Start, Store};

fn filled(trim: bool) -> (Snapshot, Model) {
    let (dir, mut model, rng) = (tempdir().unwrap(), Model::default(), &mut Rng::with_seed(1));
    let store = Store::open(dir.path(), tiny()).unwrap();
    for _ in 0..70 {
        model.append(&store, rng).unwrap().wait().unwrap();
    }
    if trim {
        assert_eq!(store.trim_before(LogOffset(SEGMENT)).unwrap().segments, 1);
    }
    store.close().unwrap();
    (snapshot(dir.path()), model)
}

fn under(files: &Snapshot, dir: &str) -> Vec<PathBuf> {
    files.keys().filter(|path| path.to_string_lossy().starts_with(dir)).cloned().collect()
}

/// Readers must be right at once, and a writer must leave sound files.
fn check_heals(files: &Snapshot, model: &Model) {
    let dir = restore(files);
    model.check(&Store::open_read_only(dir.path(), tiny()).unwrap());
    assert!(snapshot(dir.path()) == *files);
    model.check(&Store::open(dir.path(), tiny()).unwrap());
    assert_sound(dir.path());
    model.check(&Store::open(dir.path(), Options::default()).unwrap());
}

#[test]
fn a_lost_or_damaged_queue_or_index_file_is_reported_and_rebuilt() {
    let (files, model) = filled(true);
    let victims = under(&files, "consumequeue")
        .into_iter()
        .step_by(2)
        .chain(under(&files, "index").into_iter().step_by(2));
    for (at, path) in victims.enumerate() {
        let mut files = files.clone();
        let bytes = files.get_mut(&path).unwrap();
        match at % 4 {
            0 => bytes.fill(0),
            1 => bytes.truncate(30),
            2 => bytes[if path.starts_with("index") { 95 } else { 19 }] ^= 1,
            _ => _ = files.remove(&path),
        }
        let dir = restore(&files);
        let problems = Store::verify(dir.path(), tiny(), |_, _| {}).unwrap().problems;
        assert!(
            problems.iter().any(|problem| problem.path() == Some(&dir.path().join(&path))),
            "{path:?}: {problems:?}"
        );
        check_heals(&files, &model);
    }
}

#[test]
fn everything_but_the_log_can_be_lost() {
    let (files, model) = filled(false);
    for lost in [
        &["consumequeue"][..],
        &["index"],
        &["uringlog.catalog"],
        &["uringlog.state"],
        &["consumequeue", "index", "uringlog", "checkpoint"],
    ] {
        let mut files = files.clone();
        files.retain(|path, _| !lost.iter().any(|lost| path.to_string_lossy().starts_with(lost)));
        check_heals(&files, &model);
    }
}

#[test]
fn a_rebuild_writes_the_same_queue_files() {
    let (mut files, _) = filled(false);
    let dir = restore(&files);
    fs::remove_dir_all(dir.path().join("consumequeue")).unwrap();
    assert!(Store::open(dir.path(), tiny()).unwrap().recovery().unwrap().rebuilt);
    let mut rebuilt = snapshot(dir.path());
    for files in [&mut files, &mut rebuilt] {
        files.retain(|path, _| path.starts_with("consumequeue"));
    }
    assert!(files == rebuilt);
}

#[test]
fn an_entry_damaged_while_the_store_is_open_is_read_from_the_log_and_rebuilt_next_time() {
    let (files, model) = filled(false);
    for dir_name in ["consumequeue", "index"] {
        let dir = restore(&files);
        let store = Store::open(dir.path(), tiny()).unwrap();
        let path = dir.path().join(&under(&files, dir_name)[0]);
        // In the index, this makes a chain's link point at itself.
        overwrite(&path, if dir_name == "index" { 104 } else { 24 }, &[0, 0, 0, 1]);
        model.check(&store);
        drop(store);
        assert!(Store::open(dir.path(), tiny()).unwrap().recovery().unwrap().rebuilt);
        assert_sound(dir.path());
    }
}

#[test]
fn an_expired_queue_keeps_its_next_offset_whichever_files_are_lost() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    for _ in 0..250 {
        put(&store, "old");
    }
    let last = store.append(Message::new("other", &[0; 16_000])).unwrap().wait().unwrap();
    store.trim_before(last.offset).unwrap();
    store.close().unwrap();
    assert_eq!(under(&snapshot(dir.path()), "consumequeue/t/").len(), 1);

    for lost in ["nothing", "uringlog", "consumequeue"] {
        let mut files = snapshot(dir.path());
        files.retain(|path, _| !path.to_string_lossy().starts_with(lost));
        let dir = restore(&files);
        drop(Store::open(dir.path(), tiny()).unwrap());
        let store = Store::open(dir.path(), tiny()).unwrap();
        let bounds = store.reader("t", 0, Start::Earliest).unwrap().bounds().unwrap();
        assert_eq!(
            (bounds.start.0, bounds.end.0, put(&store, "new").queue_offset.unwrap().0),
            (250, 250, 250),
            "{lost}"
        );
    }
}

/// RocketMQ looks for a queue's first message only in its first file.
#[test]
fn closing_leaves_no_expired_queue_file_before_a_live_one() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    for _ in 0..20 {
        put(&store, "old");
    }
    let last = store.append(Message::new("other", &[0; 16_000])).unwrap().wait().unwrap();
    assert_eq!(store.trim_before(last.offset).unwrap().segments, 1);
    store.close().unwrap();
    let mut expired = snapshot(dir.path());
    expired.retain(|path, _| path.starts_with("consumequeue/t"));
    assert_eq!(expired.len(), 1);

    // Retention has kept the last file, which is full, so the next entry starts another.
    let store = Store::open(dir.path(), tiny()).unwrap();
    store.trim().unwrap();
    put(&store, "new");
    store.close().unwrap();
    let live = [PathBuf::from("consumequeue/t/0/00000000000000000400")];
    assert_eq!(under(&snapshot(dir.path()), "consumequeue/t/"), live);

    // A crash can leave expired files too, and the store may be closed before its first round of maintenance.
    let dir = restore(&expired.into_iter().chain(snapshot(dir.path())).collect());
    Store::open(dir.path(), tiny()).unwrap().close().unwrap();
    assert_eq!(under(&snapshot(dir.path()), "consumequeue/t/"), live);
}

/// A store with only a log, whose records have these queue offsets and properties, as a broker writes them.
fn foreign(records: &[(u64, u32, &[u8])]) -> tempfile::TempDir {
    let mut log = Vec::new();
    for &(queue_offset, sys_flag, properties) in records {
        let (body, at) = (format!("{:200}", log.len()), log.len());
        log.extend(without_record_crc(
            &Message::new("t", &body),
            Placement { queue_offset, ..Placement::apart(at as u64, 5) },
            properties,
        ));
        log[at + 36..at + 40].copy_from_slice(&sys_flag.to_be_bytes());
    }
    log.resize(SEGMENT as usize, 0);
    restore(&[(segment_path("".as_ref(), 0), log)].into())
}

#[test]
fn queue_offsets_that_a_broker_repeated_or_skipped_are_served_as_it_would() {
    for (written, served) in [
        (&[0, 1, 1, 2][..], &[0, 1, 2][..]),
        (&[0, 1, 2, 0], &[0]),
        (&[7, 8], &[7, 8]),
        (&[0, 2, 3], &[0, 2, 3]),
    ] {
        let dir = foreign(&written.iter().map(|&at| (at, 0, &b""[..])).collect::<Vec<_>>());
        for open in [Store::open_read_only, Store::open, Store::open_read_only] {
            let mut reader = open(dir.path(), tiny()).unwrap().reader("t", 0, Start::Earliest).unwrap();
            let found: Vec<u64> = reader
                .next_batch(9, usize::MAX)
                .unwrap()
                .iter()
                .map(|record| record.queue_offset().0)
                .collect();
            assert_eq!(found, served);
        }
    }
}

#[test]
fn stores_and_records_that_we_would_mishandle_are_refused_by_name() {
    let mut cases = vec![
        (foreign(&[(0, 0x80, b"")]), "inner batch"),
        (foreign(&[(0, 0, b"INNER_MULTI_DISPATCH\x01%LMQ%a")]), "light message"),
    ];
    for (file, name) in [
        ("dledger-n0/data", "DLedger"),
        ("consumequeue/CURRENT", "RocksDB"),
        ("batchconsumequeue/t", "batch consume"),
    ] {
        let mut files = snapshot(foreign(&[(0, 0, b"")]).path());
        files.insert(file.into(), vec![1]);
        cases.push((restore(&files), name));
    }
    for (dir, name) in cases {
        let before = snapshot(dir.path());
        for open in [Store::open_read_only, Store::open] {
            let error = open(dir.path(), tiny()).unwrap_err();
            assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains(name), "{error}");
        }
        assert!(
            snapshot(dir.path()).iter().all(|(path, bytes)| path.ends_with("lock") || before[path] == *bytes)
        );
    }
}

#[test]
fn a_foreign_index_of_unknown_shape_names_the_settings_and_unknown_files_stay() {
    let (mut files, model) = filled(false);
    files.retain(|path, _| !path.to_string_lossy().starts_with("uringlog"));
    let strangers = [
        "config/topics.json",
        "consumequeue/%LMQ%a/0/00000000000000000000",
        "consumequeue/a.b/0/x",
        "consumequeue/Aa/0/notes",
        "index/README",
    ];
    files.extend(strangers.map(|path| (path.into(), vec![7; 33])));
    let dir = restore(&files);
    model.check(&Store::open_read_only(dir.path(), Options::default()).unwrap());
    assert!(Store::open(dir.path(), Options::default()).unwrap_err().to_string().contains("maxHashSlotNum"));
    model.check(&Store::open(dir.path(), Options::default().index_slots(7).index_entries(20)).unwrap());
    let after = snapshot(dir.path());
    assert!(strangers.iter().all(|path| after[&PathBuf::from(path)] == [7; 33]));
    assert_eq!(under(&after, "consumequeue"), under(&files, "consumequeue"));
}

#[test]
fn a_damaged_queue_offset_in_a_brokers_record_hides_no_message() {
    for wrong in [1, 4, 1 << 40] {
        let dir = foreign(&[0, 1, 2, 3, 4].map(|at| (at, 0, &b""[..])));
        drop(Store::open(dir.path(), tiny()).unwrap());
        let mut files = snapshot(dir.path());
        files.retain(|path, _| !path.to_string_lossy().starts_with("uringlog"));
        let dir = restore(&files);
        overwrite(&segment_path(dir.path(), 0), 3 * 292 + 20, &u64::to_be_bytes(wrong));
        let mut reader = Store::open(dir.path(), tiny()).unwrap().reader("t", 0, Start::Earliest).unwrap();
        let found = reader.next_batch(9, usize::MAX).unwrap();
        assert_eq!(found.iter().map(|record| record.offset().0 / 292).collect::<Vec<_>>(), [0, 1, 2, 3, 4]);
    }
}

#[test]
fn damage_in_a_brokers_log_is_reported_although_its_clock_once_stepped_back() {
    let dir = foreign(&[0, 1, 2, 3].map(|at| (at, 0, &b""[..])));
    overwrite(&segment_path(dir.path(), 0), 56, &9_i64.to_be_bytes());
    overwrite(&segment_path(dir.path(), 0), 2 * 292 + 100, b"rot");
    assert_eq!(Store::open(dir.path(), tiny()).unwrap_err().offset(), Some(LogOffset(2 * 292)));
}

#[test]
fn zeroed_entries_are_not_taken_for_expired_ones() {
    let (files, model) = filled(true);
    let dir = restore(&files);
    let store = Store::open(dir.path(), tiny()).unwrap();
    let last_files = under(&files, "consumequeue/Aa/0").into_iter().skip(1);
    last_files.for_each(|path| overwrite(&dir.path().join(path), 0, &[0; 100]));
    model.check(&store);
}
