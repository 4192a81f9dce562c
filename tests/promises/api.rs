//! A program that calls every function of the library, and checks what it does.

use std::fmt::{Debug, Display};
use std::fs::File;
use std::net::SocketAddr;
use std::os::unix::fs::FileExt;
use std::str::FromStr;
use std::time::Duration;

use futures_lite::future::block_on;
use tempfile::{NamedTempFile, tempdir};
use uringlog::{
    Error, ErrorKind, Filter, Flush, IoBackend, LogOffset, Message, MessageId, Options, QueueOffset, Receipt,
    Record, Start, Store, Transaction, Warm, WritePath,
};

use crate::common::{SEGMENT, put, records, small};

const TIMEOUT: Duration = Duration::from_secs(30);

fn bodies(records: &[Record]) -> Vec<&str> {
    records.iter().map(|record| str::from_utf8(record.body()).unwrap()).collect()
}

/// Appends enough to fill three segments and begin a fourth.
fn fill(store: &Store) -> Vec<Receipt> {
    (0..20).map(|_| put(store, Message::new("bulk", &[7; 10_000]).key("k"))).collect()
}

#[test]
fn strategies_keep_their_names_and_defaults() {
    /// `named` begins with the default.
    fn check<T>(all: &[T], name_of: fn(T) -> &'static str, named: &[(T, &str)])
    where
        T: Copy + Debug + Default + Display + Eq + FromStr<Err = Error>,
    {
        assert_eq!([T::default(), all[0]], [named[0].0; 2]);
        for &(value, name) in named {
            assert!(all.contains(&value));
            assert_eq!(name_of(value), name);
            assert_eq!(value.to_string(), name);
            assert_eq!(name.parse::<T>().unwrap(), value);
        }
        assert_eq!("unknown".parse::<T>().unwrap_err().kind(), ErrorKind::InvalidInput);
    }

    let flushes = [
        (Flush::GroupCommit, "group-commit"),
        (Flush::PerAppend, "per-append"),
        (Flush::Interval, "interval"),
        (Flush::None, "none"),
    ];
    check(Flush::ALL, Flush::name, &flushes);
    assert_eq!(flushes.map(|(flush, _)| flush.is_durable()), [true, true, false, false]);
    let backends = [
        (IoBackend::Auto, "auto"),
        (IoBackend::Uring, "uring"),
        (IoBackend::Syscall, "syscall"),
        (IoBackend::Msync, "msync"),
    ];
    check(IoBackend::ALL, IoBackend::name, &backends);
    check(WritePath::ALL, WritePath::name, &[(WritePath::Mmap, "mmap"), (WritePath::Staged, "staged")]);
    let methods = [
        (Warm::Auto, "auto"),
        (Warm::Off, "off"),
        (Warm::Read, "read"),
        (Warm::Write, "write"),
        (Warm::Zero, "zero"),
    ];
    check(Warm::ALL, Warm::name, &methods);
}

#[test]
fn options_keep_their_defaults_and_can_all_be_set() {
    let default = Options::default();
    assert_eq!(default.flush, Flush::GroupCommit);
    assert_eq!(default.write_path, WritePath::Mmap);
    assert_eq!(default.warm, Warm::Auto);
    assert_eq!(default.segment_size, 1 << 30);
    assert_eq!(default.max_message_size, 4 << 20);
    assert!(!default.has_retention());

    let host: SocketAddr = "127.0.0.1:7".parse().unwrap();
    let options = default
        .flush(Flush::Interval)
        .io(IoBackend::Syscall)
        .write_path(WritePath::Staged)
        .warm(Warm::Off)
        .create(true)
        .segment_size(SEGMENT)
        .queue_file_size(2000)
        .index_slots(16)
        .index_entries(64)
        .retention_age(Duration::from_secs(3600))
        .retention_bytes(1 << 20)
        .delete_when_full(false)
        .min_free_percent(0)
        .min_free_bytes(4096)
        .max_message_size(100)
        .max_unsynced_bytes(1 << 20)
        .segment_timeout(TIMEOUT)
        .flush_interval(Duration::from_millis(10))
        .flush_min_bytes(1)
        .flush_thorough_interval(Duration::from_secs(1))
        .mlock(false)
        .store_host(host);
    assert_eq!(options.flush, Flush::Interval);
    assert_eq!(options.write_path, WritePath::Staged);
    assert_eq!(options.warm, Warm::Off);
    assert_eq!(options.segment_size, SEGMENT);
    assert_eq!(options.max_message_size, 100);
    assert!(options.has_retention());

    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options).unwrap();
    let receipt = put(&store, Message::new("t", "fits"));
    store.flush().unwrap();
    assert_eq!(store.stats().io, Some(IoBackend::Syscall));
    assert_eq!(store.read(receipt.offset).unwrap().store_host(), host);
    assert_eq!(store.append(Message::new("t", &[0; 101])).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn a_record_has_all_that_its_message_had() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let producer: SocketAddr = "127.0.0.1:9".parse().unwrap();
    let message = Message::new("orders", "coffee")
        .queue(3)
        .tag("paid")
        .key("a")
        .key("b")
        .property("region", "eu")
        .flag(-4)
        .sys_flag(1)
        .born_ms(5)
        .born_host(producer)
        .redeliveries(2)
        .transaction(Transaction::None);
    message.validate().unwrap();
    let receipt = put(&store, message);

    let original = store.read(receipt.offset).unwrap();
    assert_eq!((original.offset(), original.queue_offset()), (LogOffset(0), QueueOffset(0)));
    assert_eq!((original.id(), original.store_ms()), (receipt.id, receipt.store_ms));
    assert_eq!(original.as_bytes().len() as u64, receipt.end.0);

    let copy = store.read(put(&store, original.to_message()).offset).unwrap();
    for record in [&original, &copy] {
        assert_eq!((record.topic(), record.queue(), record.tag()), ("orders", 3, Some("paid")));
        assert_eq!(record.body(), b"coffee");
        assert_eq!(record.keys().collect::<Vec<_>>(), ["a", "b"]);
        assert_eq!(record.properties().collect::<Vec<_>>(), [("region", "eu")]);
        assert_eq!(record.property("region"), Some("eu"));
        assert_eq!((record.flag(), record.sys_flag(), record.redeliveries()), (-4, 1, 2));
        assert_eq!((record.born_ms(), record.born_host()), (5, producer));
        assert_eq!(record.transaction(), Transaction::default());
    }

    assert_eq!(receipt.id.to_string(), "7F00000100002A9F0000000000000000");
    let id: MessageId = copy.id().to_string().parse().unwrap();
    assert_eq!(id.offset(), receipt.end);
    assert_eq!(store.find_id(id).unwrap().queue_offset(), QueueOffset(1));
    assert_eq!(store.find("orders", "b", .., 10).unwrap().len(), 2);
    assert_eq!(store.find("orders", "b", receipt.store_ms.., 1).unwrap()[0].id(), receipt.id);
    assert!(store.find("orders", "b", ..receipt.store_ms, 10).unwrap().is_empty());
    assert_eq!(format!("{} {}", LogOffset(1), QueueOffset(2)), "1 2");
}

#[test]
fn every_way_to_append_and_to_wait_gives_a_receipt() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let message = |body: &'static str| Message::new("t", body);

    let ticket = store.append(message("a")).unwrap();
    let receipt = ticket.wait_timeout(TIMEOUT).unwrap();
    assert!(ticket.is_ready());
    assert_eq!((ticket.offset(), ticket.id()), (receipt.offset, receipt.id));
    assert_eq!(ticket.queue_offset(), receipt.queue_offset);
    assert_eq!(ticket.wait().unwrap(), receipt);

    let tickets = [
        store.try_append(message("b")).unwrap(),
        store.append_batch(&[message("c"), message("d")]).unwrap(),
        store.try_append_batch(&[message("e"), message("f")]).unwrap(),
    ];
    assert_eq!(tickets.map(|ticket| block_on(ticket).unwrap().queue_offset.unwrap().0), [1, 2, 4]);
    assert_eq!(bodies(&records(&store)), ["a", "b", "c", "d", "e", "f"]);
}

#[test]
fn a_reader_goes_through_its_queue() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    for (body, tag) in [("a", "paid"), ("b", "new"), ("c", "new"), ("d", "shipped")] {
        put(&store, Message::new("t", body).tag(tag));
    }

    let mut reader = store.reader("t", 0, Start::Earliest).unwrap();
    assert_eq!(reader.bounds().unwrap(), QueueOffset(0)..QueueOffset(4));
    block_on(reader.arrival()).unwrap();
    assert_eq!(reader.try_next().unwrap().unwrap().body(), b"a");
    assert_eq!(reader.next_blocking().unwrap().body(), b"b");
    assert_eq!(reader.next_timeout(TIMEOUT).unwrap().unwrap().body(), b"c");
    assert_eq!(block_on(reader.next_async()).unwrap().body(), b"d");
    assert!(reader.next_timeout(Duration::from_millis(1)).unwrap().is_none());

    reader.seek(Start::At(QueueOffset(1))).unwrap();
    assert_eq!(bodies(&reader.next_batch_before(QueueOffset(3), 10, 1 << 20).unwrap()), ["b", "c"]);
    reader.seek(Start::Latest).unwrap();
    assert_eq!(reader.position(), QueueOffset(4));
    reader.seek(Start::Time(0)).unwrap();
    let mut reader = reader.with_filter("paid || shipped".parse().unwrap());
    assert_eq!(bodies(&reader.next_batch(10, 1 << 20).unwrap()), ["a", "d"]);
    assert_eq!("*".parse::<Filter>().unwrap(), Filter::default());
}

#[test]
fn a_group_resumes_at_its_saved_position() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    for body in ["a", "b", "c"] {
        put(&store, Message::new("t", body).queue(5));
    }
    assert_eq!(store.position("billing", "t", 5).unwrap(), None);
    store.save_position("billing", "t", 5, QueueOffset(1)).unwrap();
    assert_eq!(store.position("billing", "t", 5).unwrap(), Some(QueueOffset(1)));
    assert_eq!(store.group_reader("billing", "t", 5, Start::Latest).unwrap().position(), QueueOffset(1));

    let saved = store.positions().unwrap().remove(0);
    assert_eq!((saved.group.as_str(), saved.topic.as_str(), saved.queue), ("billing", "t", 5));
    assert_eq!((saved.position, saved.lag), (QueueOffset(1), 2));
    let queue = store.queues().unwrap().remove(0);
    assert_eq!((queue.topic.as_str(), queue.queue), ("t", 5));
    assert_eq!(queue.min_offset..queue.max_offset, QueueOffset(0)..QueueOffset(3));
}

#[test]
fn only_committed_transactions_are_delivered() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let prepare = |body: &str| store.prepare(Message::new("t", body)).unwrap().wait().unwrap().offset;
    let kept = prepare("kept");
    let dropped = prepare("dropped");
    assert_eq!(bodies(&store.undecided().unwrap()), ["kept", "dropped"]);

    store.commit(kept).unwrap().wait().unwrap();
    store.roll_back(dropped).unwrap().wait().unwrap();
    put(&store, Message::new("t", "copied").transaction(Transaction::Committed(Transaction::ELSEWHERE)));
    assert!(store.undecided().unwrap().is_empty());
    let states = [
        Transaction::Prepared,
        Transaction::Prepared,
        Transaction::Committed(kept),
        Transaction::RolledBack(dropped),
        Transaction::Committed(LogOffset(u64::MAX)),
    ];
    assert_eq!(records(&store).iter().map(Record::transaction).collect::<Vec<_>>(), states);
    let delivered = store.reader("t", 0, Start::Earliest).unwrap().next_batch(10, 1 << 20).unwrap();
    assert_eq!(bodies(&delivered), ["kept", "copied"]);
}

#[test]
fn statistics_count_appends_and_syncs() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let end = put(&store, Message::new("t", "a")).end;
    assert!(
        store.to_prometheus(&[]).unwrap().contains("uringlog_queue_max_offset{topic=\"t\",queue=\"0\"} 1")
    );
    assert!(store.stats().mapped_files >= 1 && store.stats().mapped_bytes >= SEGMENT);
    // The counters are final once the store is closed.
    store.close().unwrap();

    let stats = store.stats();
    assert_eq!((stats.min_offset, stats.segment_size), (LogOffset(0), SEGMENT));
    assert_eq!([stats.written, stats.durable, stats.dispatched], [end; 3]);
    assert_eq!((stats.appended, stats.synced_bytes), (1, end.0));
    assert!(stats.syncs >= 1 && stats.direct_syncs <= stats.syncs && stats.stalls <= 1);
    assert_eq!((stats.sync_micros.count(), stats.group_sizes.sum()), (stats.syncs, 1));
    assert_eq!(stats.group_sizes.buckets().next(), Some((1, stats.syncs)));
    assert_eq!(stats.group_sizes.buckets().last(), Some((u64::MAX, 0)));
    assert!(stats.to_prometheus(&[("a", "b")]).contains("uringlog_appended_messages_total{a=\"b\"} 1"));
}

#[test]
fn a_store_is_backed_up_reopened_and_trimmed() {
    let dir = tempdir().unwrap();
    let path = dir.path().join("store");
    let store = Store::open(&path, small()).unwrap();
    let end = fill(&store).last().unwrap().end;

    let copy = dir.path().join("copy");
    let mut progress_calls = 0;
    assert_eq!(store.backup(&copy, |_, _| progress_calls += 1).unwrap(), end);
    assert!(progress_calls > 0);
    let copy = Store::open_read_only(&copy, small()).unwrap();
    assert_eq!(records(&copy).len(), 20);
    assert!(copy.recovery().is_none());
    store.close().unwrap();

    let store = Store::open(&path, small()).unwrap();
    let recovery = store.recovery().unwrap();
    assert!(recovery.clean && !recovery.rebuilt && recovery.checked_bytes <= end.0);
    assert_eq!(recovery.end, end);
    assert_eq!([recovery.erased_bytes, recovery.removed_segments, recovery.dispatched_bytes], [0; 3]);

    assert_eq!(store.plan_trim().unwrap().segments, 0);
    assert_eq!(store.trim().unwrap().segments, 0);
    let trimmed = store.trim_before(LogOffset(2 * SEGMENT)).unwrap();
    assert_eq!((trimmed.segments, trimmed.min_offset, trimmed.held_by), (2, LogOffset(2 * SEGMENT), None));
    assert_eq!(store.scan_all().next().unwrap().unwrap().offset(), trimmed.min_offset);
}

#[test]
fn damage_is_found_and_repaired() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let victim = fill(&store)[1];
    store.close().unwrap();
    let verify = || Store::verify(dir.path(), small(), |done, total| assert!(done <= total)).unwrap();
    let sound = verify();
    assert_eq!([sound.records, sound.queue_entries, sound.index_entries], [20; 3]);
    assert!(sound.problems.is_empty());

    let segment = dir.path().join("commitlog/00000000000000000000");
    File::options().write(true).open(&segment).unwrap().write_all_at(b"x", victim.offset.0 + 500).unwrap();
    let problem = verify().problems.remove(0);
    assert_eq!((problem.kind(), problem.offset()), (ErrorKind::Damaged, Some(victim.offset)));
    assert_eq!(problem.path().unwrap().file_name(), segment.file_name());

    let plan = Store::plan_repair(dir.path(), small()).unwrap();
    assert!(!plan.problems.is_empty() && plan.quarantine.is_none());
    assert_eq!(plan.lost_log, [victim.offset..victim.end]);
    assert_eq!(plan.lost_messages, [("bulk".to_owned(), 0, QueueOffset(1)..QueueOffset(2))]);
    assert!(Store::repair(dir.path(), small()).unwrap().quarantine.unwrap().exists());
    assert!(verify().problems.is_empty());
}

#[test]
fn errors_say_what_went_wrong() {
    let dir = tempdir().unwrap();
    assert_eq!(Store::open(dir.path(), small().create(false)).unwrap_err().kind(), ErrorKind::NotFound);
    let store = Store::open(dir.path(), small()).unwrap();
    let message = Message::new("t", "a");
    put(&store, message.clone());

    assert_eq!(Message::new("no spaces", "").validate().unwrap_err().kind(), ErrorKind::InvalidInput);
    assert_eq!(Store::open(dir.path(), small()).unwrap_err().kind(), ErrorKind::Locked);
    let outside = store.reader("t", 0, Start::At(QueueOffset(9))).unwrap_err();
    assert_eq!(outside.kind(), ErrorKind::OutOfRange);
    assert_eq!(outside.bounds(), Some(QueueOffset(0)..QueueOffset(1)));
    assert!(outside.to_string().contains("t/0"));
    let file = NamedTempFile::new().unwrap();
    let under_a_file = Store::open(file.path().join("store"), small()).unwrap_err();
    assert_eq!(under_a_file.kind(), ErrorKind::Io);
    assert!(under_a_file.raw_os_error().is_some());

    let read_only = Store::open_read_only(dir.path(), small()).unwrap();
    assert_eq!(read_only.append(message.clone()).unwrap_err().kind(), ErrorKind::ReadOnly);
    store.close().unwrap();
    assert_eq!(store.append(message).unwrap_err().kind(), ErrorKind::Closed);

    // These take a slow, full or failing disk, or a broker's store. The library's own tests provoke them.
    let _: [ErrorKind; 6] = [
        ErrorKind::Unsupported,
        ErrorKind::NoSpace,
        ErrorKind::WouldBlock,
        ErrorKind::SegmentTimeout,
        ErrorKind::OutcomeUnknown,
        ErrorKind::Failed,
    ];
}
