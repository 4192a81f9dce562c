//! Damage beyond the last durable mark. A later record's stamp tells it from a torn tail, and what stays in doubt is
//! kept in the quarantine.

use std::fs;
use std::path::Path;
use std::sync::atomic::Ordering;

use fastrand::Rng;
use tempfile::{TempDir, tempdir};

use super::support::*;
use crate::format::{encode, sync_stamp};
use crate::io::{Disk, Op};
use crate::log::{Cursor, Manifest, RecoveryScan};
use crate::{ErrorKind, Flush, LogOffset, Message, Options, Receipt, Store, WritePath};

/// The files after a power cut that has kept the whole log, but no mark from after the store was opened.
fn without_marks<T>(options: Options, write: impl FnOnce(&Store) -> T) -> (Snapshot, T) {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options).unwrap();
    let mut files = snapshot(dir.path());
    files.retain(|path, _| !path.starts_with("commitlog") && path != Path::new("uringlog.durable"));
    let written = write(&store);
    let log = snapshot(dir.path()).into_iter().filter(|(path, _)| path.starts_with("commitlog"));
    files.extend(log);
    (files, written)
}

fn flipped(files: &Snapshot, offset: u64, bit: u8) -> TempDir {
    let dir = restore(files);
    let path = segment_path(dir.path(), offset);
    overwrite(&path, offset % SEGMENT, &[fs::read(&path).unwrap()[(offset % SEGMENT) as usize] ^ 1 << bit]);
    dir
}

/// Asserts that the quarantine has each byte of `log` between two offsets that is not zero.
fn assert_kept(quarantine: &Path, log: &Snapshot, from: u64, to: u64) {
    let kept = snapshot(quarantine);
    for start in (from - from % SEGMENT..to).step_by(SEGMENT as usize) {
        let part = from.max(start)..to.min(start + SEGMENT);
        let original = &log[Path::new(&format!("{start:020}"))]
            [(part.start - start) as usize..(part.end - start) as usize];
        let mut copy = kept.get(Path::new(&format!("log-{:020}", part.start))).cloned().unwrap_or_default();
        copy.resize(original.len(), 0);
        assert!(copy == original, "the quarantine lacks {part:?}");
    }
}

/// Flips one bit beyond the mark in the files that a power cut has left, and checks what opening makes of that.
/// Says whether that was an error, if there was a record to flip.
pub fn check_with_a_flipped_bit(files: &Snapshot, rng: &mut Rng) -> Option<bool> {
    let files: Snapshot = files
        .iter()
        .filter_map(|(path, bytes)| Some((path.strip_prefix("store").ok()?.into(), bytes.clone())))
        .collect();
    let sound = restore(&files);
    let disk = Disk::new(sound.path(), None).unwrap();
    let manifest = Manifest::read(&disk).unwrap();
    let scan = RecoveryScan::run(&disk, &manifest, SEGMENT).unwrap();
    // Each record beyond the mark, with the start of its append and its stamp.
    let mut records = Vec::new();
    let mut cursor = Cursor::new(manifest.mark()?.offset.max(scan.start));
    let mut append = None;
    while let Some(view) = cursor.next_checked(&scan.segments, scan.end).unwrap() {
        let start = append.unwrap_or(view.offset());
        append = view.continues_batch().then_some(start);
        records.push((view.offset()..view.end(), start, sync_stamp::durable_before(view)));
    }
    let victim = rng.choice(0..records.len())?;
    let (bytes, append, _) = records[victim].clone();
    let is_shown = records[victim + 1..].iter().any(|&(_, _, durable)| durable > Some(append));

    let dir = flipped(&files, rng.u64(bytes.clone()), rng.u8(..8));
    let log = snapshot(&dir.path().join("commitlog"));
    let options = inspecting().deliver_timed(false);
    match Store::open(dir.path(), options.clone()) {
        Ok(store) => {
            assert!(!is_shown, "the log was cut at {append}, although a record shows that it was synced");
            let recovery = store.recovery().unwrap();
            assert_eq!(recovery.end.0, append);
            assert_kept(recovery.quarantine.as_ref().unwrap(), &log, append, records.last().unwrap().0.end);
            Some(false)
        }
        Err(error) => {
            assert_eq!((error.kind(), error.offset()), (ErrorKind::Damaged, Some(LogOffset(bytes.start))));
            assert!(log == snapshot(&dir.path().join("commitlog")));
            Store::repair(dir.path(), options.clone()).unwrap();
            let end = Store::open(dir.path(), options).unwrap().recovery().unwrap().end.0;
            assert!(end >= scan.end || !is_shown, "the repair has cut the log at {end}");
            Some(true)
        }
    }
}

fn in_syncs(store: &Store, syncs: u8, each: usize) -> Vec<Receipt> {
    let mut receipts = Vec::new();
    for sync in 0..syncs {
        receipts.extend((0..each).map(|_| put(store, [sync; 300])));
        store.flush().unwrap();
    }
    receipts
}

#[test]
fn a_flipped_bit_in_any_field_before_the_last_sync_is_damage() {
    let (files, receipts) = without_marks(small().flush(Flush::None), |store| in_syncs(store, 20, 4));
    let victim = receipts[5];
    for offset in (victim.offset.0..victim.offset.0 + 92).chain(victim.end.0 - 45..victim.end.0) {
        let dir = flipped(&files, offset, (offset % 8) as u8);
        let error = Store::open(dir.path(), small()).unwrap_err();
        assert_eq!((error.kind(), error.offset()), (ErrorKind::Damaged, Some(victim.offset)), "at {offset}");
    }
}

#[test]
fn damage_beyond_the_mark_is_reported_by_every_call_and_a_repair_keeps_the_rest() {
    for &path in WritePath::ALL {
        let (files, receipts) = without_marks(small().write_path(path), |store| in_syncs(store, 80, 1));
        let last_of_segment = receipts.iter().rfind(|receipt| receipt.offset.0 < SEGMENT).unwrap();
        // A body, the blank that closes a segment, and a sector that has become zeros.
        let zeroed = restore(&files);
        overwrite(&segment_path(zeroed.path(), 0), receipts[9].offset.0, &[0; 200]);
        for (dir, lost) in [
            (flipped(&files, receipts[9].offset.0 + 150, 0), 1),
            (flipped(&files, last_of_segment.end.0 + 5, 0), 0),
            (zeroed, 1),
        ] {
            assert_eq!(Store::open(dir.path(), small()).unwrap_err().kind(), ErrorKind::Damaged);
            let reader = Store::open_read_only(dir.path(), small()).unwrap();
            assert_eq!(reader.scan_all().last().unwrap().unwrap_err().kind(), ErrorKind::Damaged);
            assert!(!Store::verify(dir.path(), small(), |_, _| {}).unwrap().problems.is_empty());
            Store::repair(dir.path(), small()).unwrap();
            assert_eq!(bodies(&Store::open(dir.path(), small()).unwrap()).len(), 80 - lost);
        }
    }
}

#[test]
fn a_repair_mends_each_of_several_holes_beyond_the_mark() {
    let (files, receipts) = without_marks(small(), |store| in_syncs(store, 80, 1));
    let dir = restore(&files);
    for victim in [9, 30, 77].map(|at| receipts[at].offset.0) {
        overwrite(&segment_path(dir.path(), victim), victim % SEGMENT + 150, &[0xFF]);
    }
    assert_eq!(Store::repair(dir.path(), small()).unwrap().lost_log.len(), 3);
    assert_eq!(bodies(&Store::open(dir.path(), small()).unwrap()).len(), 77);
}

#[test]
fn damage_to_the_last_sync_is_cut_off_and_kept() {
    let (files, receipts) = without_marks(small().flush(Flush::None), |store| in_syncs(store, 2, 50));
    for victim in [receipts[50], receipts[99]] {
        let dir = flipped(&files, victim.offset.0 + 150, 3);
        let log = snapshot(&dir.path().join("commitlog"));
        let store = Store::open(dir.path(), small()).unwrap();
        let recovery = store.recovery().unwrap();
        assert_eq!(recovery.end, victim.offset);
        assert_kept(recovery.quarantine.as_ref().unwrap(), &log, victim.offset.0, receipts[99].end.0);
    }
    let whole = restore(&files);
    assert_eq!(Store::open(whole.path(), small()).unwrap().recovery().unwrap().quarantine, None);
    assert!(!whole.path().join("uringlog.quarantine").exists());
}

#[test]
fn the_stale_bytes_of_a_recycled_segment_are_not_taken_for_a_cut() {
    let dir = tempdir().unwrap();
    let (options, clock) =
        Clock::attach(small().warm(crate::Warm::Off).recycle(true).retention_bytes(SEGMENT), 1);
    let store = Store::open(dir.path(), options).unwrap();
    let has_stale_tail = |end: u64| {
        let segment = fs::read(segment_path(dir.path(), end)).unwrap();
        end % SEGMENT > 4096 && segment[(end % SEGMENT) as usize..].contains(&7)
    };
    let stale = (2..10_000).find(|&now_ms| {
        clock.set(now_ms);
        has_stale_tail(put(&store, [7; 300]).end.0)
    });
    assert!(stale.is_some(), "no segment was recycled");
    store.trim().unwrap();
    let crashed = restore(&snapshot(dir.path()));
    assert_eq!(Store::open(crashed.path(), small()).unwrap().recovery().unwrap().quarantine, None);
}

#[test]
fn a_record_within_a_body_is_no_evidence() {
    let (files, torn) = without_marks(small().flush(Flush::None), |store| {
        let torn = put(store, "torn");
        let offset = torn.end.0 + 88;
        let place = encode::Placement { durable: offset, ..encode::Placement::apart(offset, i64::MAX) };
        put(store, crate::format::tests::encoded(&Message::new("t", ""), ([0; 4], 0).into(), place, false));
        torn
    });
    let dir = flipped(&files, torn.offset.0 + 90, 0);
    assert_eq!(Store::open(dir.path(), small()).unwrap().recovery().unwrap().end, torn.offset);
}

#[test]
fn a_disk_too_full_for_the_quarantine_can_be_read_and_trimmed_and_nothing_is_erased() {
    let (files, receipts) = without_marks(small().flush(Flush::None), |store| in_syncs(store, 2, 50));
    let victim = receipts[60];
    let dir = flipped(&files, victim.offset.0 + 150, 3);
    let log = snapshot(&dir.path().join("commitlog"));
    let in_quarantine =
        |op: &Op<'_>| matches!(op, Op::Write(path, _) if path.to_string_lossy().contains("quarantine"));
    let (options, is_full) = failing(small(), libc::ENOSPC, in_quarantine);
    is_full.store(true, Ordering::SeqCst);

    let store = Store::open(dir.path(), options.clone()).unwrap();
    assert_eq!(bodies(&store).len(), 60);
    assert_eq!(store.append(Message::new("t", "refused")).unwrap_err().kind(), ErrorKind::NoSpace);
    store.save_position("g", "t", 0, crate::QueueOffset(60)).unwrap();
    assert_eq!(store.trim_before(victim.offset).unwrap().segments, 1);
    store.close().unwrap();
    let left = snapshot(&dir.path().join("commitlog"));
    assert!(log.iter().skip(1).all(|(name, bytes)| left[name] == *bytes));

    let store = Store::open(dir.path(), options).unwrap();
    is_full.store(false, Ordering::SeqCst);
    eventually("appends resume", || store.append(Message::new("t", "next")).is_ok());
    store.close().unwrap();
    let kept: Vec<_> = fs::read_dir(dir.path().join("uringlog.quarantine")).unwrap().collect();
    assert_eq!(kept.len(), 1);
    assert_kept(&kept[0].as_ref().unwrap().path(), &log, victim.offset.0, receipts[99].end.0);
    let store = Store::open(dir.path(), small()).unwrap();
    assert_eq!(store.read(victim.offset).unwrap().body(), b"next");
    assert_eq!(store.recovery().unwrap().quarantine, None);
}

#[test]
fn bytes_that_a_mapping_cannot_give_are_an_error_and_no_signal() {
    let dir = tempdir().unwrap();
    let size = 1 << 20;
    let store = Store::open(dir.path(), Options::default().segment_size(size)).unwrap();
    let receipts: Vec<_> = (0..30).map(|_| put(&store, [1; 50_000])).collect();
    store.close().unwrap();
    let store = Store::open_read_only(dir.path(), Options::default()).unwrap();
    // Beyond a file's end a load raises SIGBUS, as it does in a bad block.
    let path = dir.path().join(format!("commitlog/{:020}", 0));
    fs::File::options().write(true).open(&path).unwrap().set_len(receipts[9].offset.0 + 9000).unwrap();

    let scanned: Vec<_> = store.scan_all().collect();
    assert_eq!(scanned.len(), 10);
    let backup = store.backup(tempdir().unwrap().path(), |_, _| {}).map(drop);
    for result in [scanned[9].clone().map(drop), store.read(receipts[12].offset).map(drop), backup] {
        let error = result.unwrap_err();
        assert_eq!((error.kind(), error.path()), (ErrorKind::Damaged, Some(&*path)), "{error}");
    }
    assert_eq!(store.read(receipts[25].offset).unwrap().body().len(), 50_000);
}

#[test]
fn stamps_count_without_the_stores_own_files() {
    let (mut files, receipts) = without_marks(small(), |store| in_syncs(store, 20, 1));
    files.retain(|path, _| !path.to_string_lossy().starts_with("uringlog"));
    let dir = flipped(&files, receipts[1].offset.0 + 150, 0);
    assert_eq!(Store::open(dir.path(), small()).unwrap_err().kind(), ErrorKind::Damaged);
}

#[test]
fn another_nodes_stamps_do_not_make_a_torn_tail_damage() {
    let [original, copy] = [(); 2].map(|()| tempdir().unwrap());
    let store = Store::open(original.path(), small()).unwrap();
    let torn = in_syncs(&store, 20, 1)[5].offset;
    let replica = crate::Replica::open(copy.path(), small()).unwrap();
    replica.append_raw(LogOffset(0), &store.read_raw(LogOffset(0), usize::MAX).unwrap().bytes).unwrap();
    let dir = flipped(&snapshot(copy.path()), torn.0 + 150, 0);
    crate::Replica::detach(dir.path(), small()).unwrap();
    assert_eq!(Store::open(dir.path(), small()).unwrap().recovery().unwrap().end, torn);
}
