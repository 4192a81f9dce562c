//! What recovery makes of a tail that a power cut tore, and of damage that only looks like one.

use std::fs;

use tempfile::{TempDir, tempdir};

use super::support::*;
use crate::{ErrorKind, Flush, LogOffset, Message, Options, Receipt, Store};

/// The files of a store in which the message "synced" is durable, and what `write` appends is not.
fn unsynced<T>(write: impl FnOnce(&Store) -> T) -> (Snapshot, T) {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small().flush(Flush::None)).unwrap();
    put(&store, "synced");
    store.flush().unwrap();
    let written = write(&store);
    (snapshot(dir.path()), written)
}

fn zeroed(files: &Snapshot, from: u64, to: u64) -> TempDir {
    let dir = restore(files);
    overwrite(&segment_path(dir.path(), from), from % SEGMENT, &vec![0; (to - from) as usize]);
    dir
}

#[test]
fn a_tail_torn_at_any_sector_or_in_its_last_bytes_is_cut() {
    let value = "v".repeat(1100);
    let message = Message::new("t", &[9; 1200]).property("long", &value);
    let (files, torn) = unsynced(|store| store.append(message).unwrap().wait().unwrap());
    let (start, end) = (torn.offset.0, torn.end.0);
    let sectors = (0..end).step_by(512).map(|at| (at.max(start), end.min(at + 512)));
    for (from, to) in sectors.chain([1, 2, 11, 20, 21, 1126, 1128, 1130].map(|len| (end - len, end))) {
        let dir = zeroed(&files, from, to);
        let store = Store::open(dir.path(), small()).unwrap();
        assert_eq!(bodies(&store), [b"synced"], "zeros at {from}..{to}");
        assert!(store.recovery().unwrap().erased_bytes > 0);
        let next = put(&store, "next");
        assert_eq!((next.offset, next.queue_offset.unwrap().0), (torn.offset, 1));
    }
}

#[test]
fn a_discarded_record_never_returns() {
    // With the larger size, C is in the next segment.
    for size in [1000, 7000] {
        let (files, [_, b, _]) =
            unsynced(|store| [b'A', b'B', b'C'].map(|name| put(store, vec![name; size])));
        let dir = zeroed(&files, b.offset.0, b.offset.0 + 100);
        let store = Store::open(dir.path(), small()).unwrap();
        assert_eq!(put(&store, vec![b'D'; size]).offset, b.offset);
        let crashed = restore(&snapshot(dir.path()));
        let store = Store::open(crashed.path(), small()).unwrap();
        assert_eq!(bodies(&store).iter().map(|body| body[0]).collect::<Vec<_>>(), b"sAD");
    }
}

#[test]
fn a_batch_is_all_or_nothing() {
    let batch = ["one", "two", "three"].map(|body| Message::new("t", body));
    let (files, receipt) = unsynced(|store| store.append_batch(&batch).unwrap().wait().unwrap());
    for cut in (receipt.offset.0..=receipt.end.0).rev().step_by(17) {
        let dir = zeroed(&files, cut, receipt.end.0);
        let store = Store::open(dir.path(), small()).unwrap();
        assert_eq!(bodies(&store).len(), if cut == receipt.end.0 { 4 } else { 1 }, "cut at {cut}");
    }
}

#[test]
fn empty_short_and_all_zero_trailing_segments_do_not_block_opening() {
    let (files, last) = unsynced(|store| put(store, "last"));
    for lens in [&[0][..], &[100], &[SEGMENT, SEGMENT], &[SEGMENT, 0]] {
        let dir = restore(&files);
        for (at, &len) in lens.iter().enumerate() {
            fs::write(segment_path(dir.path(), (at as u64 + 1) * SEGMENT), vec![0; len as usize]).unwrap();
        }
        let store = Store::open(dir.path(), small()).unwrap();
        assert_eq!(put(&store, "next").offset, last.end);
        assert_eq!(
            [put(&store, [1; 16_100]), put(&store, [2; 16_100])].map(|receipt| receipt.offset.0),
            [SEGMENT, 2 * SEGMENT]
        );
    }
}

fn closed_store() -> (TempDir, Vec<Receipt>) {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let receipts = (0..40).map(|at| put(&store, [at; 1000])).collect();
    (dir, receipts)
}

#[test]
fn a_flipped_bit_in_durable_data_is_reported_and_nothing_is_cut() {
    // Without its own files, the store is judged as one that a broker wrote.
    for (victim, keep_state) in [(3, true), (39, true), (3, false), (39, false)] {
        let (dir, receipts) = closed_store();
        let offset = receipts[victim].offset.0;
        let mut files = snapshot(dir.path());
        files.retain(|path, _| keep_state || !path.to_string_lossy().starts_with("uringlog"));
        let dir = restore(&files);
        overwrite(&segment_path(dir.path(), offset), offset % SEGMENT + 500, &[0xFF]);
        let log = snapshot(&dir.path().join("commitlog"));

        let read = |store: Store| store.scan_all().try_for_each(|record| record.map(drop));
        for open in [Store::open, Store::open_read_only] {
            let error = open(dir.path(), small()).and_then(read).unwrap_err();
            assert_eq!((error.kind(), error.offset()), (ErrorKind::Damaged, Some(LogOffset(offset))));
            assert_eq!(error.path(), Some(&*segment_path(dir.path(), offset)));
        }
        assert!(log == snapshot(&dir.path().join("commitlog")));
    }
}

#[test]
fn a_missing_or_truncated_segment_is_damage() {
    for (segment, len) in [(1, None), (2, None), (1, Some(5000)), (2, Some(0))] {
        let (dir, _) = closed_store();
        let path = segment_path(dir.path(), segment * SEGMENT);
        match len {
            Some(len) => fs::File::options().write(true).open(&path).unwrap().set_len(len).unwrap(),
            None => fs::remove_file(&path).unwrap(),
        }
        let before = snapshot(dir.path());
        let error = Store::open(dir.path(), Options::default()).unwrap_err();
        assert_eq!((error.kind(), error.path()), (ErrorKind::Damaged, Some(&*path)));
        assert!(before == snapshot(dir.path()));
    }
}
