//! Recycled segments: what is held never changes, and what is stale is never read.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::sync::atomic::Ordering;
use std::time::Duration;

use tempfile::{TempDir, tempdir};

use super::model::assert_sound;
use super::support::*;
use crate::format::encode::{self, Placement};
use crate::format::record_crc;
use crate::format::sync_stamp::Salt;
use crate::format::tests::{encoded, without_record_crc};
use crate::io::Op;
use crate::{Flush, LogOffset, Message, Options, Receipt, Replica, Store, Warm, WritePath};

const MARKER: &str = "commitlog/NEEDS-URINGLOG-RECOVER";
const STALE: u8 = b's';

/// Nothing but the appends overwrites stale bytes.
fn recycling(path: WritePath) -> Options {
    small().write_path(path).warm(Warm::Off).cache_size(0)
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
    assert_ignored_at_the_end(|offset| encode::blank((6 * SEGMENT - offset) as usize).to_vec());
}

#[test]
fn a_record_that_a_body_has_forged_for_a_later_offset_is_none() {
    // Its stamp also claims that the log was durable up to there, which would make any gap before it damage.
    let forged = |offset: u64| {
        let place =
            Placement { durable: offset, salt: Salt::random(), ..Placement::apart(offset, i64::MAX / 2) };
        encoded(&Message::new("t", "forged"), small().store_host, place, false)
    };
    assert_ignored_at_the_end(forged);
    assert_ignored_at_the_end(|offset| [vec![STALE; 700], forged(offset + 700)].concat());
    assert_ignored_at_the_end(|offset| {
        without_record_crc(&Message::new("t", "forged"), Placement::apart(offset, 9), b"")
    });
}

/// Has a stale body hold the bytes that `forge` makes for the offset at which the log then ends.
fn assert_ignored_at_the_end(forge: impl Fn(u64) -> Vec<u8>) {
    const BODY_AT: u64 = 88;
    let probe = tempdir().unwrap();
    let position = 5 * put(&Store::open(probe.path(), small()).unwrap(), [1; 1000]).end.0;
    let forged = forge(5 * SEGMENT + position);
    let mut stale = [STALE; 9000];
    stale[(position - BODY_AT) as usize..][..forged.len()].copy_from_slice(&forged);

    let (dir, store, _) = with_recycled_tail(WritePath::Mmap, &stale);
    let [.., last] = [(); 4].map(|()| put(&store, [1; 1000]));
    let copy = crash_copy(dir.path());
    assert!(
        fs::read(segment_path(copy.path(), last.end.0)).unwrap()[(last.end.0 % SEGMENT) as usize..]
            .starts_with(&forged)
    );
    assert_eq!(Store::verify(copy.path(), small(), |_, _| {}).unwrap().problems.len(), 0);
    assert_ends_at(copy.path(), last.end);
}

#[test]
fn each_use_of_a_file_has_a_salt_of_its_own() {
    let (_dir, store, _) = with_recycled_tail(WritePath::Mmap, &[STALE; 1000]);
    let salted = |record: crate::Record| (record.offset().0 / SEGMENT, Salt::of(record.as_bytes()).unwrap());
    let mut salts: Vec<_> = store.scan_all().map(|record| salted(record.unwrap())).collect();
    salts.dedup();
    assert_eq!(Vec::from_iter(salts.iter().map(|&(segment, _)| segment)), [1, 2, 3, 4, 5]);
    assert!(salts.windows(2).all(|pair| pair[0].1 != pair[1].1));
}

#[test]
fn a_record_that_has_no_room_for_the_salt_survives_with_those_after_it() {
    const LARGE: u64 = 128 << 10;
    for flush in [Flush::GroupCommit, Flush::None] {
        let dir = tempdir().unwrap();
        let options = recycling(WritePath::Mmap).segment_size(LARGE).flush(flush);
        let store = Store::open(dir.path(), options.clone().retention_bytes(LARGE)).unwrap();
        let is_guarded = || {
            let marker = fs::read(dir.path().join(MARKER)).unwrap_or_default();
            marker
                .first_chunk()
                .is_some_and(|&from| (1..store.stats().written.0).contains(&u64::from_be_bytes(from)))
        };
        eventually("a segment is reused", || {
            put(&store, [STALE; 20_000]);
            store.flush().and_then(|()| store.trim()).unwrap();
            is_guarded()
        });
        let value = "v".repeat(32_735);
        let crowded = store.append(Message::new("t", "").property("p", &value)).unwrap().wait().unwrap();
        assert_eq!(Salt::of(store.read(crowded.offset).unwrap().as_bytes()), None);
        let last = [(); 2].map(|()| put(&store, "after"))[1];
        store.trim().unwrap();
        assert_eq!(Store::open(crash_copy(dir.path()).path(), options).unwrap().stats().written, last.end);
    }
}

#[test]
fn a_replica_recycles_whether_it_copies_our_records_or_a_brokers() {
    for is_brokers in [false, true] {
        let dir = tempdir().unwrap();
        let replica = Replica::open(dir.path(), recycling(WritePath::Mmap)).unwrap();
        let inode = |segment: u64| fs::metadata(segment_path(dir.path(), segment * SEGMENT)).unwrap().ino();
        let mut number = 0;
        let mut copy_until = |end: u64| {
            while replica.end().0 < end {
                let mut offset = replica.end().0;
                let room = SEGMENT - offset % SEGMENT;
                let mut bytes = Vec::new();
                if room < 1200 {
                    bytes.extend(encode::blank(room as usize));
                    offset += room;
                }
                let place = Placement { queue_offset: number, ..Placement::apart(offset, 9) };
                let message = Message::new("t", &[STALE; 1000]);
                bytes.extend(match is_brokers {
                    true => without_record_crc(&message, place, b""),
                    false => encoded(&message, small().store_host, place, false),
                });
                replica.append_raw(replica.end(), &bytes).unwrap();
                replica.acknowledge(replica.sync().unwrap()).unwrap();
                number += 1;
            }
        };
        copy_until(3 * SEGMENT + 1);
        let first = inode(0);
        assert!(free_first(replica.store(), dir.path()));
        copy_until(5 * SEGMENT + 4000);
        assert_eq!(inode(5), first);
        assert_eq!(Replica::open(crash_copy(dir.path()).path(), small()).unwrap().end(), replica.end());
    }
}

#[test]
fn a_record_whose_end_is_still_stale_is_torn_and_not_a_brokers() {
    let (dir, store, _) = with_recycled_tail(WritePath::Mmap, &[STALE; 1000]);
    let torn = put(&store, [1; 1000]);
    let copy = crash_copy(dir.path());
    fs::remove_file(copy.path().join("uringlog.durable")).unwrap();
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

#[test]
fn a_crashed_store_that_an_earlier_release_has_recycled_keeps_its_records_without_salts() {
    let mut log = Vec::new();
    for queue_offset in 0..3 {
        let place = Placement { queue_offset, ..Placement::apart(log.len() as u64, 5) };
        let mut record = without_record_crc(&Message::new("t", "kept"), place, &[0; record_crc::LEN]);
        let (covered, crc) = record.split_last_chunk_mut().unwrap();
        *crc = record_crc::encode(crc32fast::hash(covered));
        log.extend(record);
    }
    let end = LogOffset(log.len() as u64);
    log.resize(SEGMENT as usize, STALE);
    let files = [
        (segment_path("".as_ref(), 0), log),
        (MARKER.into(), 1_u64.to_be_bytes().into()),
        ("abort".into(), vec![]),
    ];
    assert_ends_at(restore(&files.into()).path(), end);
}

#[test]
fn no_repair_keeps_a_forged_record_behind_a_torn_first_one() {
    let offset = 5 * SEGMENT + 7000;
    let place = Placement { durable: offset, salt: Salt::random(), ..Placement::apart(offset, i64::MAX / 2) };
    let forged = encoded(&Message::new("t", "forged"), small().store_host, place, false);
    let mut stale = [STALE; 9000];
    stale[7000 - 88..][..forged.len()].copy_from_slice(&forged);
    let (dir, _store, first) = with_recycled_tail(WritePath::Mmap, &stale);
    let copy = crash_copy(dir.path());
    fs::remove_file(copy.path().join("uringlog.durable")).unwrap();
    overwrite(&segment_path(copy.path(), offset), 512, &[0; 1024]);

    Store::repair(copy.path(), small()).unwrap();
    let store = Store::open(copy.path(), small()).unwrap();
    assert!(store.scan_all().all(|record| record.unwrap().offset() < first.offset));
}

#[test]
fn a_recycled_segment_that_is_closed_early_has_nothing_stale_and_gives_its_blocks_back() {
    const LARGE: u64 = 512 << 10;
    for &path in WritePath::ALL {
        let [dir, followers_dir] = [(); 2].map(|()| tempdir().unwrap());
        let options = recycling(path).segment_size(LARGE).max_message_size(20_000);
        let (aging, clock) = Clock::attach(options.clone().segment_age(Duration::from_secs(60)), 1000);
        let store = Store::open(dir.path(), aging).unwrap();
        let follower = Replica::open(followers_dir.path(), options.clone()).unwrap();
        let follow = || {
            follower
                .append_raw(follower.end(), &store.read_raw(follower.end(), usize::MAX).unwrap().bytes)
                .unwrap();
            follower.acknowledge(follower.sync().unwrap()).unwrap();
        };
        let fill_until = |segment: u64| {
            while put(&store, [STALE; 20_000]).offset.0 < segment * LARGE {}
            follow();
        };
        let file =
            |dir: &TempDir, segment: u64| dir.path().join(format!("commitlog/{:020}", segment * LARGE));
        fill_until(3);
        let inodes = [(&dir, &store), (&followers_dir, follower.store())].map(|(dir, store)| {
            eventually("the next segment is ready", || file(dir, 4).exists());
            let inode = fs::metadata(file(dir, 0)).unwrap().ino();
            store.trim_before(LogOffset(LARGE)).unwrap();
            inode
        });
        fill_until(5);
        clock.set(100_000);
        store.trim().unwrap();
        let last = put(&store, "after");
        assert_eq!(last.offset.0 / LARGE, 6);
        follow();

        for (dir, inode) in [&dir, &followers_dir].into_iter().zip(inodes) {
            assert_eq!(fs::metadata(file(dir, 5)).unwrap().ino(), inode);
            assert!(fs::read(file(dir, 5)).unwrap()[21_000..].iter().all(|&byte| byte == 0), "{path}");
            eventually("the blocks go", || fs::metadata(file(dir, 5)).unwrap().blocks() * 512 < LARGE / 4);
        }
        assert_eq!(Store::open(crash_copy(dir.path()).path(), options).unwrap().stats().written, last.end);
    }
}

#[test]
fn a_repair_keeps_the_records_behind_a_first_one_that_has_a_flipped_bit() {
    let (dir, store, _) = with_recycled_tail(WritePath::Mmap, &[STALE; 1000]);
    let first = fill_until(&store, 6, &[1; 5000]);
    let last = [(); 2].map(|()| put(&store, "after"))[1];
    let mut files = snapshot(dir.path());
    files.retain(|path, _| !path.to_string_lossy().starts_with("uringlog."));
    let len = (first.end.0 - first.offset.0) as usize;
    for at in [1, 2, 3, 5, 86, 3000, len - 40, len - 25, len - 21, len - 15, len - 5] {
        let mut files = files.clone();
        files.get_mut(&segment_path("".as_ref(), first.offset.0)).unwrap()[at] ^= 1 << (at % 8);
        let copy = restore(&files);
        Store::repair(copy.path(), small()).unwrap();
        assert_eq!(Store::open(copy.path(), small()).unwrap().stats().written, last.end, "byte {at}");
    }
}
