//! Recycled segments: what is held never changes, and what is stale is never read.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering;

use tempfile::{TempDir, tempdir};

use super::model::assert_sound;
use super::support::*;
use crate::format::encode;
use crate::io::Op;
use crate::{LogOffset, Options, Receipt, Store, Warm, WritePath};

const MARKER: &str = "commitlog/NEEDS-URINGLOG-RECOVER";
const STALE: u8 = b's';

/// Nothing but the appends overwrites stale bytes.
fn recycling(path: WritePath) -> Options {
    small().write_path(path).warm(Warm::Off).recycle(true).cache_size(0)
}

/// Appends until a record lands in the segment with this number, and returns that record's receipt.
fn fill_until(store: &Store, segment: u64, body: &[u8]) -> Receipt {
    std::iter::repeat_with(|| put(store, body)).find(|receipt| receipt.offset.0 >= segment * SEGMENT).unwrap()
}

/// Frees the first segment, once the writer has finished with it. Returns whether it is kept for reuse.
fn free_first(store: &Store, root: &Path) -> bool {
    eventually("the next segment is ready", || segment_path(root, 4 * SEGMENT).exists());
    assert_eq!(store.trim_before(LogOffset(SEGMENT)).unwrap().segments, 1);
    root.join("commitlog/recycled-00000000000000000000").exists()
}

/// A store whose tail has just entered segment 5, which was segment 0 and held these bodies.
fn with_recycled_tail(path: WritePath, stale: &[u8]) -> (TempDir, Store, Receipt) {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), recycling(path)).unwrap();
    let size = put(&store, stale).end.0;
    for _ in 1..SEGMENT / size {
        put(&store, stale);
    }
    // This fits in no room that is left.
    put(&store, vec![1; stale.len()]);
    let inode = fs::metadata(segment_path(dir.path(), 0)).unwrap().ino();
    fill_until(&store, 3, &[1; 1000]);
    assert!(free_first(&store, dir.path()), "{path}");
    let last = fill_until(&store, 5, &[1; 1000]);
    assert_eq!(fs::metadata(segment_path(dir.path(), 5 * SEGMENT)).unwrap().ino(), inode);
    (dir, store, last)
}

/// What a crash would leave, if it left the page cache.
fn crash_copy(root: &Path) -> TempDir {
    let copy = restore(&snapshot(root));
    assert!(copy.path().join(MARKER).exists());
    copy
}

fn assert_ends_at(root: &Path, end: LogOffset) {
    assert_eq!(Store::open_read_only(root, small()).unwrap().stats().written, end);
    let store = Store::open(root, small()).unwrap();
    assert_eq!(store.stats().written, end);
    store.close().unwrap();
    assert_nothing_stale(root);
}

fn assert_nothing_stale(root: &Path) {
    for (path, bytes) in snapshot(&root.join("commitlog")) {
        assert!(is_segment(&path), "{path:?}");
        assert!(!bytes.windows(16).any(|bytes| bytes == [STALE; 16]), "{path:?}");
    }
    assert_sound(root);
}

#[test]
fn a_tail_that_lands_on_a_stale_record_or_the_stale_blank_ends_the_log() {
    for &path in WritePath::ALL {
        let (dir, store, mut last) = with_recycled_tail(path, &[STALE; 1000]);
        // The records have one size, so each ends where a stale one, and at last the stale blank, began.
        while last.offset.0 < 6 * SEGMENT {
            assert_ends_at(crash_copy(dir.path()).path(), last.end);
            last = put(&store, [1; 1000]);
        }
    }
}

#[test]
fn stale_bytes_that_look_like_a_blank_are_none() {
    // The stale body says "blank" exactly where the new log ends.
    let probe = tempdir().unwrap();
    let end = put(&Store::open(probe.path(), small()).unwrap(), [1; 1000]).end.0 as usize;
    let body_at = snapshot(probe.path())[Path::new("commitlog/00000000000000000000")]
        .windows(1000)
        .position(|bytes| bytes == [1; 1000])
        .unwrap();
    let mut stale = [STALE; 9000];
    stale[5 * end - body_at..][..8].copy_from_slice(&encode::blank(SEGMENT as usize - 5 * end));

    let (dir, store, _) = with_recycled_tail(WritePath::Mmap, &stale);
    let [.., last] = [(); 4].map(|()| put(&store, [1; 1000]));
    assert_ends_at(crash_copy(dir.path()).path(), last.end);
}

#[test]
fn a_record_whose_end_is_still_stale_is_torn_and_not_a_brokers() {
    let (dir, store, _) = with_recycled_tail(WritePath::Mmap, &[STALE; 1000]);
    let torn = put(&store, [1; 1000]);
    let copy = crash_copy(dir.path());
    // The body is whole, and the properties are text without a record CRC.
    overwrite(&segment_path(copy.path(), torn.end.0), torn.end.0 % SEGMENT - 20, &[STALE; 20]);
    assert_ends_at(copy.path(), torn.offset);
}

#[test]
fn closing_leaves_nothing_stale() {
    for &path in WritePath::ALL {
        for last_segment in [5, 6] {
            let (dir, store, _) = with_recycled_tail(path, &[STALE; 1000]);
            fill_until(&store, last_segment, &[1; 6000]);
            store.trim_before(LogOffset(3 * SEGMENT)).unwrap();
            let held = bodies(&store);
            store.close().unwrap();
            assert_nothing_stale(dir.path());
            assert_eq!(bodies(&Store::open(dir.path(), small()).unwrap()), held);
        }
    }
}

#[test]
fn a_record_that_is_held_keeps_its_segment_from_being_recycled() {
    for &path in WritePath::ALL {
        // A read-only store shares nothing with the writer but the files, as one in another process would.
        for is_separate in [false, true] {
            let dir = tempdir().unwrap();
            let store = Store::open(dir.path(), recycling(path)).unwrap();
            fill_until(&store, 3, &[STALE; 1000]);
            let reader =
                if is_separate { Store::open_read_only(dir.path(), small()).unwrap() } else { store.clone() };
            let held = reader.read(LogOffset(0)).unwrap();
            drop(reader);
            let is_recycled = free_first(&store, dir.path());
            fill_until(&store, 7, &[1; 1000]);
            assert_eq!(held.body(), [STALE; 1000]);
            assert!(!is_recycled);
        }
    }
}

#[test]
fn a_segment_with_another_name_is_left_as_it_is() {
    for is_symbolic in [false, true] {
        let dir = tempdir().unwrap();
        let root = dir.path().join("store");
        let (first, archived) = (segment_path(&root, 0), dir.path().join("archived"));
        fill_until(&Store::open(&root, small()).unwrap(), 3, &[STALE; 1000]);
        fs::hard_link(&first, &archived).unwrap();
        if is_symbolic {
            fs::remove_file(&first).unwrap();
            std::os::unix::fs::symlink(&archived, &first).unwrap();
        }
        let before = fs::read(&archived).unwrap();
        let store = Store::open(&root, recycling(WritePath::Mmap)).unwrap();
        assert!(!free_first(&store, &root));
        fill_until(&store, 7, &[1; 1000]);
        assert!(fs::read(&archived).unwrap() == before);
    }
}

#[test]
fn a_segment_from_before_the_store_was_opened_is_recycled_too() {
    let dir = tempdir().unwrap();
    fill_until(&Store::open(dir.path(), small()).unwrap(), 3, &[STALE; 1000]);
    let store = Store::open(dir.path(), recycling(WritePath::Mmap)).unwrap();
    assert!(free_first(&store, dir.path()));
    let last = std::iter::repeat_with(|| put(&store, [1; 1000]))
        .find(|receipt| receipt.end.0 + 1100 > 6 * SEGMENT)
        .unwrap();
    assert_eq!(Store::open(crash_copy(dir.path()).path(), small()).unwrap().stats().written, last.end);
}

#[test]
fn freed_segments_are_given_up_when_the_disk_is_full() {
    let dir = tempdir().unwrap();
    let is_queue_write =
        |op: &Op<'_>| matches!(op, Op::Write(path, _) if path.iter().any(|name| name == "consumequeue"));
    let options = Options { checkpoint_bytes: 1, ..recycling(WritePath::Mmap) };
    let (options, full) = failing(options, libc::ENOSPC, is_queue_write);
    let store = Store::open(dir.path(), options).unwrap();
    fill_until(&store, 3, &[1; 1000]);
    assert!(free_first(&store, dir.path()));
    full.store(true, Ordering::SeqCst);
    put(&store, "needs a queue entry");
    eventually("the file goes", || !dir.path().join("commitlog/recycled-00000000000000000000").exists());
    full.store(false, Ordering::SeqCst);
}
