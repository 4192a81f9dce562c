//! A replica that takes another's whole log, or mends its own with another's bytes.

use std::thread;
use std::time::Duration;

use tempfile::tempdir;

use super::model::assert_sound;
use super::replica::{copy_all, open};
use super::support::*;
use crate::format::record;
use crate::{ErrorKind, LogOffset, Message, Options, QueueOffset, Start, Store, TopicSettings};

#[test]
fn readers_go_on_in_a_log_that_has_replaced_theirs() {
    for has_gap in [false, true] {
        let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
        let other =
            Store::open(first.path(), Options { skips_syncs: true, ..tiny().queue_file_size(400) }).unwrap();
        let replica = open(second.path());
        let store = replica.store();
        put(&other, "first");
        copy_all(&other, &replica);
        let mut reader = store.reader("t", 0, Start::Earliest).unwrap();
        let mut log = store.subscribe_log(LogOffset(0)).unwrap();
        assert_eq!(reader.try_next().unwrap().unwrap().body(), b"first");
        assert_eq!(log.try_next().unwrap().unwrap().body(), b"first");
        let mut quiet = store.subscribe("quiet", Start::Earliest).unwrap();
        let waiter = thread::spawn(move || quiet.next_timeout(Duration::from_secs(60)));
        replica.lead(true);
        let taken_back = store.append(Message::new("t", "taken back")).unwrap();

        put(&other, "second");
        while other.stats().written.0 < 3 * SEGMENT {
            put(&other, "x".repeat(500));
        }
        other.append(Message::new("quiet", "at last").key("k")).unwrap().wait().unwrap();
        other.append(Message::new("gone", "")).unwrap().wait().unwrap();
        other.delete_topic("gone").unwrap();
        other.trim_before(LogOffset(if has_gap { 2 * SEGMENT } else { 0 })).unwrap();
        drop(other);
        let sender = open(first.path());
        let outgoing = sender.send_log().unwrap();
        let range = outgoing.extent;
        let mut incoming = replica.receive_log(range).unwrap();
        copy_part(&outgoing, &mut incoming, usize::MAX);
        incoming.finish(range.end).unwrap();
        replica.install_log(incoming, outgoing.seed.clone(), Vec::new()).unwrap();

        assert_eq!(taken_back.wait().unwrap_err().kind(), ErrorKind::OutcomeUnknown);
        assert_eq!(waiter.join().unwrap().unwrap().unwrap().body(), b"at last");
        for next in [reader.try_next(), log.try_next()] {
            let next = next.map(|record| record.unwrap().body().to_vec()).map_err(|error| error.kind());
            assert_eq!(next, if has_gap { Err(ErrorKind::OutOfRange) } else { Ok(b"second".to_vec()) });
        }
        assert_eq!(store.queues().unwrap(), sender.store().queues().unwrap());
        assert_eq!(store.find("quiet", "k", .., 9).unwrap().len(), 1);
        replica.lead(true);
        let next = store.append(Message::new("quiet", "next")).unwrap();
        replica.acknowledge(replica.sync().unwrap()).unwrap();
        assert_eq!(next.wait().unwrap().queue_offset, Some(QueueOffset(1)));
        store.close().unwrap();
        assert_sound(second.path());
    }
}

#[test]
fn a_copy_of_a_thinned_log_has_only_its_records_and_none_from_before_the_thinning() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let store = Store::open(first.path(), tiny()).unwrap();
    let fill =
        |topic| (0..3 * SEGMENT / 1000).for_each(|_| drop(store.append(Message::new(topic, &[7; 1000]))));
    store.append(Message::new("table", "stays").key("a")).unwrap().wait().unwrap();
    store.append(Message::new("table", &[1; 5000]).key("b")).unwrap().wait().unwrap();
    fill("clicks");
    store.flush().unwrap();
    let earlier = tempdir().unwrap();
    store.backup(earlier.path(), |_, _| {}).unwrap();
    let receiver = open(second.path());
    let outgoing = open(earlier.path()).send_log().unwrap();
    let mut incoming = receiver.receive_log(outgoing.extent).unwrap();
    copy_part(&outgoing, &mut incoming, 2 * SEGMENT as usize);
    drop(incoming);
    assert!(receiver.receive_log(outgoing.extent).unwrap().end() > SEGMENT);

    let moment = Duration::from_millis(1);
    store.append(Message::new("table", "").key("b")).unwrap().wait().unwrap();
    (0..12).for_each(|_| fill("clicks"));
    store.set_topic("table", TopicSettings::default().compact(true).tombstone_age(moment)).unwrap();
    store.set_topic("clicks", TopicSettings::default().retention_age(moment)).unwrap();
    let table = |store: &Store| store.scan_all().filter(|it| it.as_ref().unwrap().topic() == "table").count();
    eventually("the key is gone", || store.trim().is_ok() && table(&store) == 1);
    drop(store);
    let outgoing = open(first.path()).send_log().unwrap();
    let mut incoming = receiver.receive_log(outgoing.extent).unwrap();
    let mut parts = Vec::new();
    while incoming.end() < outgoing.extent.end {
        parts.push(copy_part(&outgoing, &mut incoming, usize::MAX));
    }
    assert!(parts.len() > 2 && parts.iter().sum::<usize>() < 2 * SEGMENT as usize, "{parts:?}");
    incoming.finish(outgoing.extent.end).unwrap();
    receiver.install_log(incoming, outgoing.seed.clone(), Vec::new()).unwrap();
    assert_eq!(table(receiver.store()), 1);
    receiver.store().close().unwrap();
    assert_sound(second.path());
}

#[test]
fn no_filler_goes_into_an_intact_record_that_another_replica_has_thinned_away() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let store = Store::open(first.path(), tiny()).unwrap();
    put(&store, "before");
    let gone = store.append(Message::new("gone", &[1; 9000])).unwrap().wait().unwrap();
    put(&store, "after");
    store.backup(second.path(), |_, _| {}).unwrap();
    store.erase_topic("gone").unwrap();
    drop(store);
    let (thinned, whole) = (open(first.path()), open(second.path()));
    for offset in [gone.offset.0 + 500, gone.end.0 - 92, gone.end.0 - 91] {
        let theirs = thinned.read_for_mending(offset, 1000).unwrap();
        assert!(whole.mend(offset, &theirs, u64::MAX).is_err());
    }
    assert_eq!(whole.store().read(gone.offset).unwrap().body(), [1; 9000]);
}

#[test]
fn a_damaged_message_is_given_up_only_once_this_replica_has_no_use_for_it_either() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let store = Store::open(first.path(), tiny()).unwrap();
    let append = |body: &[u8]| store.append(Message::new("table", body).key("k")).unwrap().wait().unwrap();
    append(&[1; 9000]);
    let tombstone = append(b"").offset.0;
    (0..2 * SEGMENT / 1000).for_each(|_| _ = put(&store, [2; 1000]));
    store.backup(second.path(), |_, _| {}).unwrap();
    store.erase_topic("table").unwrap();
    drop(store);
    let (thinned, damaged) = (open(first.path()), open(second.path()));
    overwrite(&segment_path(second.path(), 0), tombstone + 45, b"??");
    let theirs = thinned.read_for_mending(tombstone, 1000).unwrap();
    assert!(damaged.mend(tombstone, &theirs, u64::MAX).is_err());

    damaged.store().source().state().expire_topic("table", SEGMENT, 0).unwrap();
    assert_eq!(damaged.mend(tombstone, &theirs, 0).unwrap_err().kind(), ErrorKind::WouldBlock);
    assert!(damaged.mend(tombstone, &theirs, u64::MAX).unwrap() > tombstone);
    damaged.store().close().unwrap();
    assert_sound(second.path());
}

#[test]
fn another_replicas_stub_does_not_replace_a_message_that_is_live_here() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let store = Store::open(first.path(), tiny()).unwrap();
    let last = store.append(Message::new("brief", &[1; 9000])).unwrap().wait().unwrap().offset.0;
    put(&store, "stays");
    (0..2 * SEGMENT / 1000).for_each(|_| _ = put(&store, [2; 1000]));
    store.backup(second.path(), |_, _| {}).unwrap();
    store.set_topic("brief", TopicSettings::default().retention_age(Duration::from_millis(1))).unwrap();
    let has_stub = || contains(&std::fs::read(segment_path(first.path(), 0)).unwrap()[..9000], &[0; 8000]);
    eventually("it is thinned", || store.trim().is_ok() && has_stub());
    drop(store);
    let (thinned, damaged) = (open(first.path()), open(second.path()));
    overwrite(&segment_path(second.path(), 0), last + 45, b"??");
    let theirs = thinned.read_for_mending(last, 1000).unwrap();
    assert!(record::parse(&theirs, last, usize::MAX).unwrap().unwrap().is_stub());
    assert!(damaged.mend(last, &theirs, u64::MAX).is_err());

    damaged.store().source().state().expire_topic("brief", SEGMENT, 0).unwrap();
    assert!(damaged.mend(last, &theirs, u64::MAX).unwrap() > last);
    damaged.store().close().unwrap();
    assert_sound(second.path());
}

/// Has a store remove what `append` has added, and mends the filler from a copy that was made before.
fn check_nothing_comes_back(append: impl Fn(&Store), remove: impl Fn(&Store)) {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let store = Store::open(first.path(), tiny()).unwrap();
    let before = store.append(Message::new("table", "stays").key("a")).unwrap().wait().unwrap();
    append(&store);
    let after = put(&store, "after");
    (0..2 * SEGMENT / 1000).for_each(|_| _ = put(&store, [2; 1000]));
    store.backup(second.path(), |_, _| {}).unwrap();
    remove(&store);
    let has_secret = || contains(&std::fs::read(segment_path(first.path(), 0)).unwrap(), b"SECRET");
    eventually("it is thinned", || store.trim().is_ok() && !has_secret());
    drop(store);

    let (thinned, whole) = (open(first.path()), open(second.path()));
    let from = before.end.0;
    overwrite(&segment_path(first.path(), 0), from, &vec![0xAA; (after.offset.0 - from) as usize]);
    let theirs = whole.read_for_mending(from, SEGMENT as usize).unwrap();
    assert!(contains(&theirs, b"SECRET"));
    assert_eq!(thinned.mend(from, &theirs, u64::MAX).unwrap(), after.offset.0);
    assert!(!has_secret());
    assert_eq!(thinned.store().stats().pending_erasures, 0);
    thinned.store().close().unwrap();
    assert_sound(first.path());
}

fn contains(bytes: &[u8], part: &[u8]) -> bool {
    memchr::memmem::find(bytes, part).is_some()
}

#[test]
fn mending_brings_back_no_erased_message() {
    let append = |store: &Store| {
        store.append(Message::new("people", "SECRET")).unwrap().wait().unwrap();
        store.append(Message::new("people", "SECRET").deliver_at_ms(i64::MAX / 2)).unwrap().wait().unwrap();
    };
    check_nothing_comes_back(append, |store| store.erase_topic("people").unwrap());
}

#[test]
fn mending_brings_back_no_value_of_a_deleted_key() {
    let value = "SECRET".repeat(1500);
    let append = |store: &Store| drop(store.append(Message::new("table", &value).key("b")).unwrap());
    check_nothing_comes_back(append, |store| {
        store.append(Message::new("table", "").key("b")).unwrap().wait().unwrap();
        store.set_topic("table", TopicSettings::default().compact(true)).unwrap();
    });
}

#[test]
fn mending_brings_back_no_cancelled_timer() {
    let body = "SECRET".repeat(1500);
    let append = |store: &Store| {
        store
            .append(Message::new("brief", "makes the segment due".repeat(200).as_str()))
            .unwrap()
            .wait()
            .unwrap();
        let timed = Message::new("later", &body).deliver_at_ms(i64::MAX / 2);
        store.cancel(store.append(timed).unwrap().wait().unwrap().offset).unwrap().wait().unwrap();
    };
    check_nothing_comes_back(append, |store| {
        store.set_topic("brief", TopicSettings::default().retention_age(Duration::from_millis(1))).unwrap();
    });
}
