//! Positions, atomic and numbered appends, timed delivery and housekeeping, through the public API.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::sync::{Arc, mpsc};
use std::task::{Context, Wake, Waker};
use std::thread;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use crate::common::*;
use futures_lite::Stream;
use uringlog::{ErrorKind, Flush, LogOffset, Message, Options, Position, QueueOffset, Start, Store};

fn temporary(options: Options) -> (tempfile::TempDir, Store) {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), options).unwrap();
    (dir, store)
}

fn now_ms() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis() as i64
}

fn bodies(store: &Store) -> Vec<String> {
    records(store).iter().map(|record| String::from_utf8_lossy(record.body()).into_owned()).collect()
}

fn disk_bytes(path: &Path) -> u64 {
    let within = fs::read_dir(path).into_iter().flatten().map(|entry| disk_bytes(&entry.unwrap().path()));
    fs::metadata(path).unwrap().blocks() * 512 + within.sum::<u64>()
}

#[test]
fn many_positions_share_syncs_and_are_no_messages() {
    for options in [Options::default().flush(Flush::None), small()] {
        let (dir, store) = temporary(options.clone());
        put(&store, Message::new("t", "x"));
        let groups: Vec<String> = (0..20_000).map(|number| format!("g{number}")).collect();
        let positions: Vec<_> =
            groups.iter().map(|group| Position::new(group, "t", 0, QueueOffset(1))).collect();
        store.save_positions(&positions).unwrap();
        let stats = store.stats();
        assert!(stats.syncs < 30 && stats.appended == 1 && stats.durable == stats.written);
        let beside = Store::open_read_only(dir.path(), options).unwrap();
        assert_eq!((beside.positions().unwrap().len(), records(&beside).len()), (20_000, 1));
        assert_eq!((beside.queues().unwrap().len(), dir.path().join("uringlog.groups").exists()), (1, false));
    }
}

#[test]
fn the_later_position_counts_whichever_handle_saved_it() {
    let (dir, writer) = temporary(small());
    (0..9).for_each(|_| _ = put(&writer, Message::new("t", "x")));
    let reader = Store::open_read_only(dir.path(), small()).unwrap();
    let turns = [(&writer, 5), (&reader, 2), (&reader, 7), (&writer, 1), (&writer, 3), (&reader, 4)];
    for (saver, position) in turns {
        saver.save_position("g", "t", 0, QueueOffset(position)).unwrap();
        // Retention writes the writer's position again, which must not make it the later one.
        (0..70).for_each(|_| _ = put(&writer, Message::new("filler", &[0; 1000])));
        reader.queues().unwrap();
        if position == 4 {
            writer.trim_before(LogOffset(u64::MAX)).unwrap();
        }
        for store in [&writer, &reader] {
            assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(position)));
            assert_eq!(store.positions().unwrap()[0].position, QueueOffset(position));
        }
    }
    writer.delete_group("g").unwrap();
    assert!(reader.positions().unwrap().is_empty());
    assert_eq!(writer.delete_group("g").unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn bad_input_is_named_and_writes_nothing() {
    let (_dir, store) = temporary(small());
    put(&store, Message::new("t", "x").numbered("p", 5));
    put(&store, Message::new("t", "x").numbered("p", 7));
    let written = store.stats().written;
    let good = || Message::new("t", "x");
    let at = |group, offset| Position::new(group, "t", 0, QueueOffset(offset));
    let later = now_ms() + 60_000;
    let large = vec![0; SEGMENT as usize - 300];
    let long = "p".repeat(256);
    let atomic = |messages: &[Message<'_>], positions: &[Position<'_>]| {
        store.append_atomic(messages, positions).map(drop)
    };
    let one = |message| atomic(&[message], &[]);
    use ErrorKind::*;
    for (outcome, kind, text) in [
        (atomic(&[], &[]), InvalidInput, "must hold a message"),
        (atomic(&[good()], &[at("g", 3)]), OutOfRange, "max_offset 2"),
        (atomic(&[good()], &[at("a/b", 1)]), InvalidInput, "the group"),
        (atomic(&[good(), Message::new("a b", "")], &[at("g", 1)]), InvalidInput, "the topic"),
        (atomic(&[good(), good().numbered("q", 1)], &[]), InvalidInput, "only the first"),
        (atomic(&[good(), good().expect_offset(QueueOffset(2))], &[]), Conflict, "is 3, and 2 was expected"),
        (store.save_positions(&[at("g", 1), at("h", 9)]), OutOfRange, "offset 9"),
        (one(Message::new("%URINGLOG%", "")), InvalidInput, "reserved"),
        (one(good().numbered("", 1)), InvalidInput, "producer's name"),
        (one(good().numbered(&long, 1)), InvalidInput, "producer's name"),
        (one(good().numbered("p", 6)), Conflict, "6 was skipped"),
        (one(good().numbered("p", 1)), Conflict, "reached sequence number 7"),
        (one(good().numbered("p", 8).expect_offset(QueueOffset(0))), Conflict, "is 2, and 0 was expected"),
        (one(good().deliver_at_ms(later).expect_offset(QueueOffset(2))), InvalidInput, "cannot expect"),
        (one(Message::new("a b", "").deliver_at_ms(later)), InvalidInput, "the topic"),
        (one(Message::new("t", &large).deliver_at_ms(later)), InvalidInput, "the timed message takes"),
        (store.prepare(good().deliver_at_ms(later)).map(drop), InvalidInput, "transaction"),
        (store.cancel(LogOffset(0)).map(drop), NotFound, "is waiting"),
        (store.delete_topic("none"), NotFound, "no topic none"),
        (store.delete_topic("../t"), InvalidInput, "the topic"),
        (store.move_group("g", "none", Start::Latest).map(drop), NotFound, "no topic none"),
        (store.subscribe("t", Start::At(QueueOffset(0))).map(drop), InvalidInput, "no one offset"),
    ] {
        let error = outcome.unwrap_err();
        assert!(error.kind() == kind && error.to_string().contains(text), "{text}: {error}");
    }
    assert_eq!((store.stats().written, store.last_sequence("p").unwrap()), (written, Some(7)));
}

#[test]
fn racing_retries_are_stored_once_and_racing_writers_of_one_offset_have_one_winner() {
    let (_dir, store) = temporary(Options::for_tests());
    let race = || {
        let mut receipts = Vec::new();
        let mut wins = 0;
        for number in 0..200 {
            receipts.push(put(&store, Message::new("numbered", "x").numbered("p", number)));
            match store.append(Message::new("events", "x").expect_offset(QueueOffset(number))) {
                Ok(_) => wins += 1,
                Err(error) => assert!(error.bounds().unwrap().end > QueueOffset(number)),
            }
        }
        (receipts, wins)
    };
    let outcomes =
        std::thread::scope(|scope| [(); 4].map(|()| scope.spawn(race)).map(|it| it.join().unwrap()));
    assert!(outcomes.iter().all(|(receipts, _)| *receipts == outcomes[0].0));
    store.flush().unwrap();
    assert_eq!((outcomes.iter().map(|(_, wins)| wins).sum::<u32>(), records(&store).len()), (200, 400));
}

#[test]
fn the_table_of_producers_keeps_to_its_bounds() {
    let (_dir, store) = temporary(Options::for_tests());
    let send = |producer: &str, sequence| store.append(Message::new("t", "").numbered(producer, sequence));
    let offsets: Vec<_> = (0..150_000).map(|sequence| send("busy", sequence).unwrap().offset()).collect();
    assert_eq!(send("busy", 0).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!(send("busy", 150_000 - 131_072).unwrap().offset(), offsets[150_000 - 131_072]);
    (0..75_000).for_each(|number| _ = send(&format!("p{number}"), 1).unwrap());
    let last = |producer: &str| store.last_sequence(producer).unwrap();
    assert_eq!(last("busy"), Some(149_999));
    store.trim_before(LogOffset(u64::MAX)).unwrap();
    assert_eq!((last("busy"), last(&format!("p{}", 75_000 - 65_536))), (None, Some(1)));
}

#[test]
fn a_timed_message_arrives_whole_and_not_early() {
    let (_dir, store) = temporary(small());
    let due_ms = now_ms() + 300;
    let message = Message::new("t", "later").queue(2).tag("paid").key("k").property("a", "b").flag(7);
    let first = put(&store, message.clone().deliver_at_ms(due_ms).numbered("p", 1));
    assert_eq!(put(&store, message.deliver_at_ms(due_ms).numbered("p", 1)), first);
    put(&store, Message::new("t", "past").deliver_at_ms(1));
    let record = store
        .reader("t", 2, Start::Earliest)
        .unwrap()
        .next_timeout(Duration::from_secs(30))
        .unwrap()
        .unwrap();
    assert!(now_ms() >= due_ms && record.store_ms() >= due_ms);
    assert_eq!(
        (record.tag(), record.flag(), record.properties().collect()),
        (Some("paid"), 7, vec![("a", "b")])
    );
    assert_eq!((bodies(&store).len(), store.find("t", "k", .., 9).unwrap().len()), (2, 1));
    assert_eq!(store.read(first.offset).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_deleted_topic_is_gone_from_every_read_and_can_be_used_again() {
    let (dir, store) = temporary(small());
    let old = [0, 0, 1].map(|queue| put(&store, Message::new("t", "old").queue(queue).key("k")));
    put(&store, Message::new("kept", "kept"));
    put(&store, Message::new("t", "timed").deliver_at_ms(now_ms() + 3_600_000));
    store.prepare(Message::new("t", "prepared")).unwrap().wait().unwrap();
    store.save_position("g", "t", 0, QueueOffset(1)).unwrap();
    let beside = Store::open_read_only(dir.path(), small()).unwrap();
    beside.save_position("h", "t", 0, QueueOffset(1)).unwrap();
    let mut reader = store.reader("t", 0, Start::Earliest).unwrap();
    reader.try_next().unwrap().unwrap();

    store.delete_topic("t").unwrap();
    assert_eq!(reader.try_next().unwrap_err().kind(), ErrorKind::OutOfRange);
    for store in [&store, &beside, &Store::open_read_only(dir.path(), small()).unwrap()] {
        assert_eq!(bodies(store), ["kept"]);
        assert_eq!(store.read(old[0].offset).unwrap_err().kind(), ErrorKind::NotFound);
        assert!(store.find("t", "k", .., 9).unwrap().is_empty() && store.undecided().unwrap().is_empty());
        assert_eq!((store.queues().unwrap().len(), store.positions().unwrap().len()), (1, 0));
        assert_eq!(store.stats().waiting, 0);
    }
    assert_eq!(store.delete_topic("t").unwrap_err().kind(), ErrorKind::NotFound);
    assert_eq!(put(&store, Message::new("t", "new").key("k")).queue_offset, Some(QueueOffset(2)));
    assert_eq!(
        (bodies(&beside), beside.find("t", "k", .., 9).unwrap().len()),
        (vec!["kept".into(), "new".into()], 1)
    );
}

#[test]
fn retention_by_consumption_waits_for_every_group_and_queue() {
    let (dir, store) = temporary(small().retention_consumed(true));
    (0..300).for_each(|number| _ = put(&store, Message::new("t", &[0; 1000]).queue(number % 2)));
    let first_segment = || store.trim().unwrap().min_offset.0 / SEGMENT;
    assert_eq!(first_segment(), 0);
    store.save_position("slow", "t", 0, QueueOffset(100)).unwrap();
    store.move_group("fast", "t", Start::Latest).unwrap();
    assert_eq!(first_segment(), 0);
    let beside = Store::open_read_only(dir.path(), small()).unwrap();
    beside.save_position("slow", "t", 1, QueueOffset(70)).unwrap();
    assert_eq!(first_segment(), 2);
    assert!(store.group_reader("slow", "t", 1, Start::Latest).unwrap().try_next().unwrap().is_some());
    store.delete_group("slow").unwrap();
    assert_eq!(first_segment(), store.stats().written.0 / SEGMENT);
}

#[test]
fn a_default_store_takes_little_of_the_disk_and_grows_ahead_of_its_appends() {
    let (dir, store) = temporary(Options::default().max_message_size(64 << 20));
    let segment = dir.path().join("commitlog/00000000000000000000");
    put(&store, Message::new("t", "x").key("k"));
    assert!(disk_bytes(dir.path()) < 64 << 20);
    store.close().unwrap();
    assert!(disk_bytes(dir.path()) < 4 << 20 && fs::metadata(&segment).unwrap().len() == 1 << 30);

    let store = Store::open(dir.path(), Options::default().max_message_size(64 << 20)).unwrap();
    let end = put(&store, Message::new("t", &vec![1; 50 << 20])).end.0;
    assert!((end..256 << 20).contains(&disk_bytes(&segment)));
    store.close().unwrap();
    assert!(disk_bytes(&segment) < end + (1 << 20));
}

#[cfg(feature = "cli")]
#[test]
fn the_command_line_numbers_times_moves_and_deletes() {
    let dir = tempfile::tempdir().unwrap();
    let run = |line: &str, input: &str| run(dir.path(), line, input);
    let put = |input: &str| run("put s --format jsonl --topic t --segment-size 64KiB", input);
    let stat = || lines(run("stat s --json", "")).remove(0);
    let numbered = r#"{"producer":"p","sequence":1,"body":"a"}
        {"producer":"p","sequence":2,"body":"b","queue":1}
        {"producer":"p","sequence":3,"body":"c","deliver_at_ms":99999999999999}"#;
    assert_eq!(lines(put(numbered)), lines(put(numbered)));
    assert_eq!((lines(run("dump s", "")).len(), &stat()["waiting_messages"]), (3, &1.into()));
    assert_fails(put(r#"{"producer":"p","body":"a"}"#), 1, "must be given together");

    for (to, position) in [("latest", 1), ("1h", 0), ("2999-01-01T00:00:00Z", 1), ("earliest", 0)] {
        assert!(run(&format!("seek s --group g --topic t --to {to}"), "").status.success());
        assert_eq!(stat()["groups"][1]["position"], position);
    }
    assert_fails(run("seek s --group g --topic t --to soon", ""), 2, "earliest or latest");
    assert_fails(run("delete s --group h", ""), 1, "no group h");
    assert_fails(run("delete s --group g --topic t", ""), 2, "cannot be used with");
    assert_fails(run("delete none --topic t", ""), 1, "none");
    assert!(run("delete s --group g", "").status.success() && run("delete s --topic t", "").status.success());
    assert!(stat()["groups"] == serde_json::json!([]) && stat()["queues"] == serde_json::json!([]));
}

const YEAR_MS: i64 = 365 * 86_400_000;

fn small_segments() -> Options {
    Options::for_tests().segment_size(SEGMENT)
}

#[test]
fn every_timed_message_that_is_accepted_can_be_delivered() {
    let (_dir, store) = temporary(Options::for_tests());
    let accepted = (32_725..32_750).filter(|&len| {
        let value = "v".repeat(len);
        store.append(Message::new("t", "x").property("p", &value).deliver_at_ms(now_ms() + 200)).is_ok()
    });
    let accepted = accepted.count();
    assert!((1..25).contains(&accepted));
    let mut reader = store.reader("t", 0, Start::Earliest).unwrap();
    for _ in 0..accepted {
        assert!(reader.next_timeout(Duration::from_secs(30)).unwrap().is_some());
    }
}

#[test]
fn retention_by_age_comes_to_rest_in_a_log_of_timed_messages() {
    let (_dir, store) = temporary(small_segments().retention_age(Duration::ZERO));
    for _ in 0..200 {
        put(&store, Message::new("t", &[0; 1000]).deliver_at_ms(now_ms() + YEAR_MS));
    }
    for _ in 0..20 {
        store.trim().unwrap();
    }
    assert!(store.stats().written.0 < 2_000_000, "{}", store.stats().written);
    assert_eq!(store.stats().waiting, 200);
}

#[test]
fn a_waker_may_call_the_store_during_a_numbered_append() {
    struct Inline(Store, mpsc::Sender<u64>);
    impl Wake for Inline {
        fn wake(self: Arc<Self>) {
            self.1.send(self.0.stats().waiting).unwrap();
        }
    }
    let (_dir, store) = temporary(small_segments().flush(Flush::None));
    let mut subscription = Box::pin(store.subscribe_log(LogOffset(0)).unwrap());
    let (sender, woken) = mpsc::channel();
    let waker = Waker::from(Arc::new(Inline(store.clone(), sender)));
    assert!(subscription.as_mut().poll_next(&mut Context::from_waker(&waker)).is_pending());
    thread::spawn(move || store.append(Message::new("t", "x").numbered("p", 1)).map(drop));
    assert_eq!(woken.recv_timeout(Duration::from_secs(30)), Ok(0));
}

#[test]
fn copies_beside_retention_keep_the_timed_messages() {
    let dir = tempfile::tempdir().unwrap();
    let live = dir.path().join("live");
    let store = Store::open(&live, small_segments().retention_bytes(SEGMENT)).unwrap();
    put(&store, Message::new("t", "x").deliver_at_ms(now_ms() + YEAR_MS));
    thread::scope(|scope| {
        let copying = scope.spawn(|| {
            for round in 0..40 {
                let to = dir.path().join("copy");
                let source = match round % 2 {
                    0 => store.clone(),
                    _ => Store::open_read_only(&live, small_segments()).unwrap(),
                };
                match source.backup(&to, |_, _| {}) {
                    Ok(_) => assert_eq!(Store::open(&to, small_segments()).unwrap().stats().waiting, 1),
                    // Retention can overtake a read-only handle.
                    Err(error) => assert_eq!((round % 2, error.kind()), (1, ErrorKind::NotFound), "{error}"),
                }
                let _ = fs::remove_dir_all(&to);
            }
        });
        while !copying.is_finished() {
            put(&store, Message::new("filler", &[0; 30_000]));
            thread::sleep(Duration::from_millis(1));
        }
    });
}

#[test]
fn a_damaged_timed_message_does_not_keep_a_topic_from_being_deleted() {
    let (dir, store) = temporary(small_segments());
    let timed = put(&store, Message::new("t", &[7; 10_000]).deliver_at_ms(now_ms() + YEAR_MS));
    for _ in 0..400 {
        put(&store, Message::new("other", &[0; 1000]));
    }
    store.close().unwrap();
    let segment = fs::OpenOptions::new().write(true).open(dir.path().join("commitlog/00000000000000000000"));
    segment.unwrap().write_all_at(b"zz", timed.offset.0 + 5000).unwrap();
    let store = Store::open(dir.path(), small_segments()).unwrap();
    store.delete_topic("other").unwrap();
    assert_eq!(store.trim_before(LogOffset(2 * SEGMENT)).unwrap().segments, 0);
    store.cancel(timed.offset).unwrap().wait().unwrap();
    // The store may already have deleted the rest of that topic by itself.
    assert!(store.trim_before(LogOffset(2 * SEGMENT)).unwrap().min_offset >= LogOffset(2 * SEGMENT));
}
