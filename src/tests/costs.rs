//! Work that is put off or done ahead: a checkpoint costs as much as the change does, and a backlog is read in bulk.

use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use tempfile::tempdir;

use super::model::assert_sound;
use super::support::*;
use crate::format::index::Header;
use crate::io::{Access, Op};
use crate::{Flush, LogOffset, Message, Options, Position, QueueOffset, Start, Store};

/// Options under which only the test takes checkpoints, and a count of the bytes written to paths that have `part`.
fn counting(options: Options, part: &'static str) -> (Options, Arc<AtomicU64>) {
    let written = Arc::new(AtomicU64::new(0));
    let count = written.clone();
    let options = Options { checkpoint_interval: Duration::MAX / 4, skips_syncs: true, ..options };
    let hook = move |op: &Op<'_>| {
        if let Op::Write(path, range) = op
            && path.to_string_lossy().contains(part)
        {
            count.fetch_add(range.end - range.start, Ordering::SeqCst);
        }
        Ok(())
    };
    (hooked(options, hook), written)
}

#[test]
fn a_checkpoint_writes_only_its_keys_and_lookups_find_them_chained_or_not() {
    let dir = tempdir().unwrap();
    let shape = small().segment_size(1 << 20).index_slots(10_000).index_entries(40_000).flush(Flush::None);
    let (options, written) = counting(shape.clone(), "/index/");
    let store = Store::open(dir.path(), options).unwrap();
    let key_of = |number: u64| format!("{:x}", (number % 700).wrapping_mul(0x9E37_79B9_7F4A_7C15));
    let append = |numbers: std::ops::Range<u64>| {
        numbers.for_each(|number| drop(store.append(Message::new("t", "").key(&key_of(number))).unwrap()));
        store.flush().unwrap();
    };
    // The first 2,500 are enough to be chained. The next are only in the file, and the last only in memory.
    for numbers in [0..2500, 2500..3000, 3000..3900] {
        append(numbers);
        written.store(0, Ordering::SeqCst);
        store.checkpoint().unwrap();
    }
    assert_eq!(written.load(Ordering::SeqCst), 900 * 20);
    append(3900..4300);

    let check = |store: &Store| {
        for first in [0, 99, 450, 699] {
            let mut expected: Vec<u64> = (first..4300).step_by(700).collect();
            let numbers =
                |found: Vec<crate::Record>| Vec::from_iter(found.iter().map(|it| it.queue_offset().0));
            assert_eq!(numbers(store.find("t", &key_of(first), .., 99).unwrap()), expected);
            expected.reverse();
            assert_eq!(numbers(store.find_newest("t", &key_of(first), .., 99).unwrap()), expected);
        }
    };
    check(&store);
    let crashed = restore(&snapshot(dir.path()));
    assert_sound(crashed.path());
    check(&Store::open_read_only(crashed.path(), shape.clone()).unwrap());
    let recovered = Store::open(crashed.path(), shape).unwrap();
    check(&recovered);

    // A broker knows only the chains.
    recovered.close().unwrap();
    let (_, file) = snapshot(&crashed.path().join("index")).pop_first().unwrap();
    assert_eq!(Header::decode(&mut &file[..]).unwrap().next, 4301);
    assert_sound(crashed.path());
}

#[test]
fn large_tables_are_not_saved_for_a_small_change_and_lose_none_to_a_crash_or_to_retention() {
    let dir = tempdir().unwrap();
    let (options, written) = counting(small().segment_size(256 << 10), "uringlog.tables");
    let store = Store::open(dir.path(), options).unwrap();
    let save = |group: &str, offset: u64| {
        store
            .append_atomic(&[], &[Position::new(group, "t", 0, QueueOffset(offset))])
            .unwrap()
            .wait()
            .unwrap()
    };
    let recovered_position = || {
        let crashed = restore(&snapshot(dir.path()));
        assert_sound(crashed.path());
        let [seen, kept] = [Store::open_read_only, Store::open].map(|open| {
            let store = open(crashed.path(), Options::default().segment_size(256 << 10)).unwrap();
            assert_eq!(store.positions().unwrap().len(), 2000);
            store.position("group-7", "t", 0).unwrap().unwrap().0
        });
        assert_eq!(seen, kept);
        kept
    };
    (0..3).for_each(|_| _ = put(&store, ""));
    (0..2000).for_each(|number| _ = save(&format!("group-{number}"), 1));
    store.checkpoint().unwrap();
    assert!(written.swap(0, Ordering::SeqCst) > 20_000);

    let changed = save("group-7", 2);
    put(&store, "");
    store.checkpoint().unwrap();
    assert_eq!(written.load(Ordering::SeqCst), 0);
    assert_eq!(recovered_position(), 2);

    let damaged = restore(&snapshot(dir.path()));
    overwrite(
        &damaged.path().join(format!("commitlog/{:020}", changed.offset.0 >> 18 << 18)),
        changed.offset.0 % (256 << 10) + 90,
        b"x",
    );
    assert_eq!(Store::repair(damaged.path(), small()).unwrap().lost_log.len(), 1);
    assert_eq!(Store::open(damaged.path(), small()).unwrap().positions().unwrap().len(), 2000);

    (0..3).for_each(|_| _ = put(&store, [0; 100_000]));
    assert!(store.trim_before(LogOffset(u64::MAX)).unwrap().min_offset > changed.offset);
    assert_eq!(recovered_position(), 2);
}

#[test]
fn a_cold_backlog_is_read_ahead_whether_its_records_are_dense_or_sparse() {
    let dir = tempdir().unwrap();
    let options = small().segment_size(32 << 20).flush(Flush::None);
    let store = Store::open(dir.path(), options.clone()).unwrap();
    let offsets: Vec<[u64; 2]> = (0..100)
        .map(|_| [("dense", &[1; 100_000][..]), ("sparse", &[2; 100])])
        .map(|pair| pair.map(|(topic, body)| store.append(Message::new(topic, body)).unwrap().offset().0))
        .collect();
    store.close().unwrap();
    drop(store);
    for (at, topic) in ["sparse", "dense"].into_iter().enumerate() {
        let store = Store::open_read_only(dir.path(), options.clone()).unwrap();
        let segment = store.source().log().segments.get(0).unwrap();
        store.disk().open(segment.path(), Access::Read).unwrap().drop_cache_from(0);
        let later = offsets[70][1 - at];
        assert!(!segment.is_cached(later), "the temporary directory must be on a disk");

        let mut reader = store.reader(topic, 0, Start::Earliest).unwrap();
        reader.try_next().unwrap().unwrap();
        eventually("a later record is cached", || segment.is_cached(later));
        assert_eq!(segment.is_cached(offsets[70][0] + 50_000), topic == "dense");
        assert_eq!(reader.next_batch(usize::MAX, usize::MAX).unwrap().len(), 99);
    }
}
