//! Readers, groups, transactions and retention, through the public API.

use std::fs;
use std::os::unix::fs::MetadataExt;
use std::thread;
use std::time::Duration;

use crate::common::*;
use futures_lite::future;
use tempfile::tempdir;
use uringlog::{ErrorKind, Flush, LogOffset, Message, QueueOffset, Start, Store, WritePath};

const PATIENCE: Duration = Duration::from_secs(30);

#[test]
fn a_message_is_readable_as_soon_as_it_is_acknowledged() {
    for (&flush, &path) in
        Flush::ALL.iter().flat_map(|flush| WritePath::ALL.iter().map(move |path| (flush, path)))
    {
        let dir = tempdir().unwrap();
        let store = Store::open(dir.path(), small().flush(flush).write_path(path)).unwrap();
        let mut reader = store.reader("t", 0, Start::Latest).unwrap();
        for key in (0..100).map(|at| at.to_string()) {
            let receipt = put(&store, Message::new("t", &[0; 2000]).key(&key));
            assert_eq!(reader.try_next().unwrap().unwrap().offset(), receipt.offset);
            assert_eq!(store.find("t", &key, .., 9).unwrap().len(), 1);
            assert_eq!(store.find_id(receipt.id).unwrap().offset(), receipt.offset);
        }
    }
}

#[test]
fn batches_are_bounded_by_count_and_bytes_but_never_withhold_their_first() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    store.append_batch(&vec![Message::new("t", &[0; 55]); 10]).unwrap().wait().unwrap();
    let mut reader = store.reader("t", 0, Start::Earliest).unwrap();
    // Each takes 200 bytes, and the last 189.
    let sizes = [(2, 9999), (9, 599), (9, 600), (9, 1), (0, 9999), (9, 9999), (9, 9999)]
        .map(|(count, bytes)| reader.next_batch(count, bytes).unwrap().len());
    assert_eq!(sizes, [2, 2, 3, 1, 0, 2, 0]);
}

#[test]
fn tailing_blocks_times_out_is_awaited_and_ends_at_close() {
    for follows_from_outside in [false, true] {
        let dir = tempdir().unwrap();
        let writer = Store::open(dir.path(), small()).unwrap();
        let store = if follows_from_outside {
            Store::open_read_only(dir.path(), small()).unwrap()
        } else {
            writer.clone()
        };
        let reader =
            |queue| store.reader("t", queue, Start::Earliest).unwrap().with_filter("yes".parse().unwrap());
        assert!(reader(0).next_timeout(Duration::from_millis(10)).unwrap().is_none());
        let (done, all_done) = std::sync::mpsc::channel();
        thread::scope(|scope| {
            for queue in 0..3 {
                let (mut reader, done) = (reader(queue), done.clone());
                scope.spawn(move || {
                    let mut next = || match queue {
                        0 => reader.next_blocking(),
                        1 => reader.next_timeout(PATIENCE).map(Option::unwrap),
                        _ => future::block_on(reader.next_async()),
                    };
                    let all =
                        (0..100).all(|at| next().is_ok_and(|record| record.queue_offset().0 == 2 * at + 1));
                    done.send(all).unwrap();
                    assert_eq!(next().unwrap_err().kind(), ErrorKind::Closed);
                });
            }
            for at in 0..600 {
                put(
                    &writer,
                    Message::new("t", &[0; 500]).queue(at / 2 % 3).tag(["no", "yes"][at as usize % 2]),
                );
            }
            let outcomes = [(); 3].map(|()| all_done.recv_timeout(PATIENCE));
            store.close().unwrap();
            assert_eq!(outcomes, [Ok(true); 3]);
        });
    }
}

#[test]
fn a_follower_keeps_up_through_the_writers_restarts_and_retention() {
    let dir = tempdir().unwrap();
    drop(Store::open(dir.path(), small().queue_file_size(200)).unwrap());
    let follower = Store::open_read_only(dir.path(), small()).unwrap();
    assert_eq!(follower.append(Message::new("t", "")).unwrap_err().kind(), ErrorKind::ReadOnly);
    let mut reader = follower.reader("t", 0, Start::Earliest).unwrap();
    for _ in 0..4 {
        let writer = Store::open(dir.path(), small()).unwrap();
        for _ in 0..30 {
            let receipt = put(&writer, Message::new("t", &[1; 5000]).key("k"));
            assert_eq!(reader.try_next().unwrap().unwrap().offset(), receipt.offset);
        }
        writer.trim_before(LogOffset(u64::MAX)).unwrap();
        assert_eq!(follower.queues().unwrap(), writer.queues().unwrap());
        assert_eq!(follower.find("t", "k", .., 999).unwrap().len(), records(&writer).len());
    }
}

#[test]
fn a_group_resumes_where_it_saved_and_is_told_of_what_has_expired() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small().flush(Flush::None)).unwrap();
    let last = [0; 4].map(|_| put(&store, Message::new("t", &[0; 30_000])))[3];
    let mut reader = store.group_reader("billing", "t", 0, Start::Earliest).unwrap();
    reader.try_next().unwrap().unwrap();
    store.save_position("billing", "t", 0, reader.position()).unwrap();
    assert!(store.stats().durable > last.end);
    assert_eq!(
        store.save_position("../x", "t", 0, QueueOffset(0)).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );

    let outside = Store::open_read_only(dir.path(), small()).unwrap();
    let position = |group| outside.group_reader(group, "t", 0, Start::Latest).unwrap().position().0;
    assert_eq!([position("billing"), position("other")], [1, 4]);
    store.trim_before(last.offset).unwrap();
    let overtaken = outside.group_reader("billing", "t", 0, Start::Latest).unwrap_err();
    assert_eq!(overtaken.bounds(), Some(QueueOffset(2)..QueueOffset(4)));
    assert_eq!(
        store
            .positions()
            .unwrap()
            .iter()
            .map(|saved| (&saved.group[..], saved.position.0))
            .collect::<Vec<_>>(),
        [("billing", 1)]
    );
}

#[test]
fn a_transaction_is_decided_once_and_holds_retention_until_then() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let message = Message::new("t", "half").tag("paid").key("k").property("a", "b");
    let [kept, dropped] = [0; 2].map(|_| store.prepare(message.clone()).unwrap().wait().unwrap().offset);
    let last = [0; 3].map(|_| put(&store, Message::new("filler", &[0; 60_000])))[2];
    drop(store);

    let store = Store::open(dir.path(), small()).unwrap();
    let mut reader = store.reader("t", 0, Start::Earliest).unwrap();
    assert!(reader.try_next().unwrap().is_none());
    assert_eq!(
        store.undecided().unwrap().iter().map(|record| record.offset()).collect::<Vec<_>>(),
        [kept, dropped]
    );
    let trimmed = store.trim_before(last.offset).unwrap();
    assert_eq!((trimmed.segments, trimmed.held_by), (0, Some(kept)));

    let commits = thread::scope(|scope| {
        [0; 4].map(|_| scope.spawn(|| store.commit(kept)?.wait())).map(|thread| thread.join().unwrap())
    });
    assert_eq!(commits.iter().filter(|commit| commit.is_ok()).count(), 1);
    store.roll_back(dropped).unwrap().wait().unwrap();
    for again in [store.commit(dropped), store.roll_back(kept), store.commit(last.offset)] {
        assert_eq!(again.unwrap_err().kind(), ErrorKind::NotFound);
    }
    let delivered = reader.next_batch(9, usize::MAX).unwrap();
    assert_eq!(
        delivered.iter().map(|it| (it.body(), it.tag(), it.property("a"))).collect::<Vec<_>>(),
        [(&b"half"[..], Some("paid"), Some("b"))]
    );
    assert_eq!(store.trim_before(last.offset).unwrap().segments, 2);
}

#[test]
fn a_held_record_outlives_retention_and_its_space_returns_afterwards() {
    let dir = tempdir().unwrap();
    let store = Store::open(
        dir.path(),
        small().retention_bytes(3 * SEGMENT).queue_file_size(40).index_slots(4).index_entries(3),
    )
    .unwrap();
    let append = |byte: u8| put(&store, Message::new("t", &[byte; 40_000]).key("k"));
    let held = store.read(append(7).offset).unwrap();
    let mut overtaken = store.reader("t", 0, Start::Earliest).unwrap();
    for _ in 0..20 {
        append(1);
    }
    assert_eq!(store.trim().unwrap().min_offset.0, 18 * SEGMENT);
    assert!(held.body() == [7; 40_000]);
    assert_eq!(overtaken.try_next().unwrap_err().bounds(), Some(QueueOffset(18)..QueueOffset(21)));
    overtaken.seek(Start::Earliest).unwrap();
    assert_eq!(overtaken.try_next().unwrap().unwrap().queue_offset().0, 18);

    store.close().unwrap();
    assert_eq!(store.stats().mapped_files, 4);
    drop(held);
    assert_eq!(store.stats().mapped_files, 3);
    assert_eq!(
        ["commitlog", "consumequeue/t/0", "index"]
            .map(|name| fs::read_dir(dir.path().join(name)).unwrap().count()),
        [3, 2, 2]
    );
}

#[test]
fn nothing_is_deleted_unless_asked_and_a_nearly_full_disk_refuses_appends() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let last = [0; 4].map(|_| put(&store, Message::new("t", &[0; 40_000])))[3];
    assert_eq!(store.trim().unwrap().segments, 0);
    drop(store);

    let full = small().min_free_bytes(u64::MAX);
    let store = Store::open(dir.path(), full.clone()).unwrap();
    assert_eq!(store.append(Message::new("t", &[0; 40_000])).unwrap_err().kind(), ErrorKind::NoSpace);
    assert_eq!((store.trim().unwrap().segments, records(&store).len()), (0, 4));
    drop(store);
    assert_eq!(
        Store::open(dir.path(), full.delete_when_full(true)).unwrap().trim().unwrap().min_offset,
        last.offset
    );
}

#[test]
fn queue_and_index_files_have_rocketmqs_lengths_but_occupy_only_their_entries() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    put(&store, Message::new("t", "").key("a").key("b"));
    store.close().unwrap();
    for (name, len) in [("consumequeue/t/0", 6_000_000), ("index", 420_000_040)] {
        let meta = fs::read_dir(dir.path().join(name)).unwrap().next().unwrap().unwrap().metadata().unwrap();
        assert!(meta.len() == len && meta.blocks() * 512 <= 512 << 10, "{name}: {meta:?}");
    }
}
