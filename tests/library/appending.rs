//! Appending, rolling and reopening, through the public API.

use std::{fs, thread};

use crate::common::*;
use tempfile::tempdir;
use uringlog::{ErrorKind, Flush, LogOffset, Message, Options, Store, Warm, WritePath};

#[test]
fn a_full_segment_gets_a_blank_record_and_the_log_rolls() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    // A record of this topic takes 134 bytes more than its body. The first leaves exactly room for a blank.
    let sizes = [SEGMENT - 8, SEGMENT - 207, 200, 134];
    let offsets = sizes.map(|size| put(&store, Message::new("t", &vec![1; size as usize - 134])).offset.0);
    assert_eq!(offsets, [0, SEGMENT, 2 * SEGMENT, 2 * SEGMENT + 200]);
    store.close().unwrap();

    let segment = |start: u64| fs::read(dir.path().join(format!("commitlog/{start:020}"))).unwrap();
    assert_eq!(segment(0)[SEGMENT as usize - 8..], [0, 0, 0, 8, 0xCB, 0xD4, 0x31, 0x94]);
    assert_eq!(segment(SEGMENT)[SEGMENT as usize - 207..][..8], [0, 0, 0, 207, 0xCB, 0xD4, 0x31, 0x94]);
    assert_eq!(fs::read_dir(dir.path().join("commitlog")).unwrap().count(), 3);
    assert!(!dir.path().join("abort").exists());

    let store = Store::open(dir.path(), Options::default()).unwrap();
    assert_eq!((store.stats().segment_size, store.recovery().unwrap().clean), (SEGMENT, true));
    assert_eq!(records(&store).iter().map(|record| record.offset().0).collect::<Vec<_>>(), offsets);
    assert_eq!(put(&store, Message::new("t", "")).queue_offset.unwrap().0, 4);
}

#[test]
fn concurrent_producers_lose_nothing_in_any_combination_of_settings() {
    let dir = tempdir().unwrap();
    let on_auto = Store::open(dir.path(), small()).unwrap().stats().io;
    assert_eq!(on_auto, Some(uringlog::IoBackend::Uring), "this test needs io_uring");
    for (io, &path) in BACKENDS.into_iter().flat_map(|io| WritePath::ALL.iter().map(move |path| (io, path))) {
        for (&flush, &warm) in
            Flush::ALL.iter().flat_map(|flush| Warm::ALL.iter().map(move |warm| (flush, warm)))
        {
            produce_concurrently(small().io(io).write_path(path).flush(flush).warm(warm), 16, 6000);
        }
    }
}

#[test]
fn warming_never_overwrites_records() {
    for (&path, &warm) in
        WritePath::ALL.iter().flat_map(|path| Warm::ALL.iter().map(move |warm| (path, warm)))
    {
        produce_concurrently(
            Options::default().segment_size(8 << 20).write_path(path).flush(Flush::None).warm(warm),
            1500,
            6000,
        );
    }
}

#[test]
fn large_messages_that_are_encoded_side_by_side_keep_their_places_among_small_ones() {
    for &path in WritePath::ALL {
        for flush in [Flush::GroupCommit, Flush::None] {
            produce_concurrently(
                Options::default().segment_size(2 << 20).write_path(path).flush(flush),
                200,
                60_000,
            );
        }
    }
}

fn produce_concurrently(options: Options, each: usize, max_body: usize) {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options.clone()).unwrap();
    let body = |producer: usize, at: usize| vec![1 + (producer * 16 + at % 16) as u8; at * 997 % max_body];
    let produce = |producer: usize| {
        let append = |at| store.append(Message::new("t", &body(producer, at)).queue(at as u32 % 3)).unwrap();
        (0..each)
            .map(append)
            .collect::<Vec<_>>()
            .into_iter()
            .map(|ticket| ticket.wait().unwrap())
            .collect::<Vec<_>>()
    };
    let receipts = thread::scope(|scope| {
        [0, 1, 2, 3].map(|id| scope.spawn(move || produce(id))).map(|thread| thread.join().unwrap())
    });
    assert_eq!(records(&store).len(), 4 * each, "{options:?}");
    drop(store);

    let store = Store::open_read_only(dir.path(), small()).unwrap();
    for (producer, receipts) in receipts.iter().enumerate() {
        for (at, receipt) in receipts.iter().enumerate() {
            let record = store.read(receipt.offset).unwrap();
            assert!(record.body() == body(producer, at), "{options:?}");
            assert_eq!((Some(record.queue_offset()), record.id()), (receipt.queue_offset, receipt.id));
        }
    }
    let mut next = [0; 3];
    for record in records(&store) {
        assert_eq!(record.queue_offset().0, next[record.queue() as usize], "{options:?}");
        next[record.queue() as usize] += 1;
    }
}

#[test]
fn bad_input_names_its_cause_and_uses_no_offset() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small().max_message_size(100_000)).unwrap();
    let (long, big) = ("x".repeat(65_536), vec![0; 100_001]);
    let good = Message::new("t", "good");
    let mut cases = vec![
        (Message::new("t", &big), "maximum message size"),
        (Message::new("t", &big[..70_000]), "segment size"),
        (good.clone().queue(1 << 31), "queue id"),
        (good.clone().property("a", "b\x02c"), "separator"),
        (good.clone().property("a\x01", "b"), "separator"),
        (good.clone().tag("\x01"), "separator"),
        (good.clone().key("two words"), "space"),
        (good.clone().property("a", ""), "empty"),
        (good.clone().property("__CRC32#", "1"), "reserved"),
        (good.clone().property("__SYNC#", "1"), "reserved"),
        (good.clone().sys_flag(0x80), "inner batch"),
    ];
    // The checksum takes 20 bytes, and this pair 3 more than its value.
    cases.extend([32_745, 32_768, 65_536].map(|len| (good.clone().property("p", &long[..len]), "32767")));
    cases.extend(
        ["a/1", "..", ".", "", "a\0", "ü", &long[..128], &long[..256]]
            .map(|topic| (Message::new(topic, ""), "topic")),
    );

    put(&store, good.clone());
    for (message, cause) in cases {
        for result in [store.append(message.clone()), store.append_batch(&[good.clone(), message])] {
            let error = result.unwrap_err();
            assert!(
                error.kind() == ErrorKind::InvalidInput && error.to_string().contains(cause),
                "{cause}: {error}"
            );
        }
    }
    assert_eq!(store.append_batch(&[]).unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(
        store.append_batch(&[good.clone(), good.clone().queue(1)]).unwrap_err().kind(),
        ErrorKind::InvalidInput
    );

    let at_limit = put(&store, good.property("p", &long[..32_744]));
    assert_eq!((at_limit.offset.0, at_limit.queue_offset.unwrap().0), (138, 1));
    assert_eq!(store.read(at_limit.offset).unwrap().property("p"), Some(&long[..32_744]));
    assert_eq!(store.read(put(&store, Message::new(&long[..127], "")).offset).unwrap().topic().len(), 127);
}

#[test]
fn nonsense_options_create_nothing() {
    let dir = tempdir().unwrap();
    for options in [
        small().segment_size(10),
        small().segment_size(1 << 31),
        small().max_unsynced_bytes(0),
        small().flush_interval(Default::default()),
    ] {
        assert_eq!(
            Store::open(dir.path().join("store"), options).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
    assert_eq!(
        Store::open_read_only(dir.path().join("store"), small()).unwrap_err().kind(),
        ErrorKind::NotFound
    );
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn a_second_writer_is_refused_until_the_first_closes() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    assert_eq!(Store::open(dir.path(), small()).unwrap_err().kind(), ErrorKind::Locked);
    put(&store, Message::new("t", "still works"));
    store.close().unwrap();
    assert_eq!(store.append(Message::new("t", "")).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(records(&Store::open(dir.path(), small()).unwrap()).len(), 1);
}

#[test]
fn a_record_keeps_its_mapping_through_close_and_deletion() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small().mlock(true)).unwrap();
    let record = store.read(put(&store, Message::new("t", "held")).offset).unwrap();
    store.close().unwrap();
    assert_eq!((store.stats().mapped_files, store.stats().mapped_bytes), (1, SEGMENT));
    drop(store);
    dir.close().unwrap();
    assert_eq!(record.body(), b"held");
}

#[test]
fn a_log_may_start_at_any_segment_and_strangers_are_left_alone() {
    let dir = tempdir().unwrap();
    let log = dir.path().join("commitlog");
    let store = Store::open(dir.path(), small()).unwrap();
    for _ in 0..3 {
        put(&store, Message::new("t", &[0; 40_000]));
    }
    drop(store);
    fs::rename(log.join("00000000000000000000"), log.join("00000000000000000000.bak")).unwrap();
    fs::create_dir(log.join("lost+found")).unwrap();
    fs::write(log.join(".DS_Store"), "x").unwrap();

    let store = Store::open(dir.path(), small()).unwrap();
    assert_eq!((store.stats().min_offset.0, records(&store).len()), (SEGMENT, 2));
    assert_eq!(store.read(LogOffset(0)).unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(put(&store, Message::new("t", "")).queue_offset.unwrap().0, 3);
    drop(store);
    assert_eq!(fs::read_dir(log).unwrap().count(), 5);
}
