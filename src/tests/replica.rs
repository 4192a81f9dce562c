//! A replica's own calls: copying, acknowledging, leading and truncating.

use std::path::Path;
use std::thread;
use std::time::Duration;

use fastrand::Rng;
use tempfile::{TempDir, tempdir};

use super::model::{self, Model, assert_sound};
use super::support::*;
use crate::{
    ErrorKind, Flush, LogOffset, Message, Options, Position, QueueOffset, Replica, Start, Store, WritePath,
};

pub fn replica_options(rng: &mut Rng) -> Options {
    model::options(rng).flush(Flush::GroupCommit).deliver_timed(false)
}

/// A store with every kind of record, which is the log that replicas copy.
pub fn original(rng: &mut Rng, appends: usize) -> (TempDir, Store, Model) {
    let dir = tempdir().unwrap();
    let options = Options {
        skips_syncs: true,
        ..tiny().max_message_size(4000).deliver_timed(false).without_retention()
    };
    let (store, mut model) = (Store::open(dir.path(), options).unwrap(), Model::default());
    (0..appends).for_each(|_| drop(model.append_or_change(&store, rng).unwrap()));
    store.flush().unwrap();
    (dir, store, model)
}

pub fn model_before(model: &Model, end: LogOffset) -> Model {
    let log = model.log.iter().filter(|sent| sent.offset < end.0).cloned().collect();
    Model { log, state: model.state.before(end.0) }
}

/// Has a replica that leads make appends of every kind. It decides no transaction, since that awaits acknowledgement.
pub fn append_some(model: &mut Model, replica: &Replica, rng: &mut Rng) -> crate::Result<()> {
    for _ in 0..rng.usize(1..20) {
        model.log.iter_mut().for_each(|sent| sent.forget_transaction());
        drop(model.append_or_change(replica.store(), rng)?);
    }
    Ok(())
}

pub fn open(dir: &Path) -> Replica {
    Replica::open(dir, Options { skips_syncs: true, ..tiny() }).unwrap()
}

pub fn copy_all(from: &Store, to: &Replica) {
    to.append_raw(to.end(), &from.read_raw(to.end(), usize::MAX).unwrap().bytes).unwrap();
    to.acknowledge(to.sync().unwrap()).unwrap();
}

#[test]
fn a_replica_ends_as_its_original_whatever_it_appends_and_truncates_on_the_way() {
    for_seeds("URINGLOG_REPLICA_RUNS", 6, |rng| {
        let (_original, store, model) = original(rng, 150);
        let dir = tempdir().unwrap();
        let open = |rng: &mut Rng| {
            Replica::open(
                dir.path(),
                Options { skips_syncs: true, ..replica_options(rng).without_retention() },
            )
        };
        let mut replica = open(rng).unwrap();
        while replica.end() < store.stats().written {
            let raw = store.read_raw(replica.end(), rng.usize(..9000)).unwrap();
            assert_eq!(replica.append_raw(replica.end(), &raw.bytes).unwrap(), raw.end);
            match rng.u8(..6) {
                0 | 1 => {
                    replica.acknowledge(replica.sync().unwrap()).unwrap();
                    model_before(&model, raw.end).check(replica.store());
                }
                // Its own appends must fit what it has copied, and leave no trace.
                2 | 3 => {
                    let mut own = model_before(&model, raw.end);
                    replica.lead(true);
                    append_some(&mut own, &replica, rng).unwrap();
                    replica.truncate(raw.end).unwrap();
                }
                4 => {
                    drop(replica);
                    replica = open(rng).unwrap();
                    assert_eq!(replica.end(), raw.end);
                }
                _ => {}
            }
        }
        replica.acknowledge(replica.sync().unwrap()).unwrap();
        model.check(replica.store());
        let all = |store: &Store| store.read_raw(LogOffset(0), usize::MAX).unwrap();
        assert!(all(replica.store()) == all(&store));
        drop(replica);
        assert_sound(dir.path());
        Replica::detach(dir.path(), tiny()).unwrap();
        model.check(&Store::open(dir.path(), tiny().deliver_timed(false)).unwrap());
        model.state.check_later(dir.path());
    });
}

#[test]
fn a_ticket_is_acknowledged_only_by_its_own_bytes() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let (other, replica) = (Store::open(first.path(), tiny()).unwrap(), open(second.path()));
    let refused = replica.store().append(Message::new("t", "early")).unwrap_err();
    assert_eq!((refused.kind(), refused.leader()), (ErrorKind::NotLeader, None));

    replica.lead(true);
    let discarded = replica.store().append(Message::new("t", "mine")).unwrap();
    let awaited = replica.store().append(Message::new("t", "mine")).unwrap();
    replica.sync().unwrap();
    assert!(!discarded.is_ready());
    replica.truncate(LogOffset(0)).unwrap();
    (0..3).for_each(|_| _ = put(&other, "ours"));
    copy_all(&other, &replica);
    assert_eq!(discarded.wait().unwrap_err().kind(), ErrorKind::OutcomeUnknown);
    assert_eq!(futures_lite::future::block_on(awaited).unwrap_err().kind(), ErrorKind::OutcomeUnknown);

    replica.lead(true);
    let kept = replica.store().append(Message::new("t", "kept")).unwrap();
    replica.acknowledge(replica.sync().unwrap()).unwrap();
    let in_doubt = replica.store().append(Message::new("t", "in doubt")).unwrap();
    replica.lead(false);
    assert_eq!(kept.wait().unwrap().queue_offset, Some(QueueOffset(3)));
    assert!(in_doubt.is_ready());
    assert_eq!(in_doubt.wait().unwrap_err().kind(), ErrorKind::OutcomeUnknown);
}

#[test]
fn a_second_truncation_below_the_first_leaves_no_old_bytes_to_read() {
    for path in [WritePath::Mmap, WritePath::Staged, WritePath::Direct] {
        let dir = tempdir().unwrap();
        let replica =
            Replica::open(dir.path(), Options { skips_syncs: true, ..tiny().write_path(path) }).unwrap();
        let append = |body: &str| {
            replica.lead(true);
            drop(replica.store().append(Message::new("t", body)).unwrap());
            replica.sync().unwrap()
        };
        let first = append("first");
        replica.acknowledge(first).unwrap();
        let mut scan = replica.store().subscribe_log(LogOffset(0)).unwrap();
        assert_eq!(scan.try_next().unwrap().unwrap().body(), b"first");
        let second = append("old");
        replica.truncate(second).unwrap();
        append("more");
        replica.truncate(first).unwrap();
        replica.acknowledge(append("new, and longer")).unwrap();
        assert_eq!(scan.try_next().unwrap().unwrap().body(), b"new, and longer");
    }
}

#[test]
fn a_timed_message_is_delivered_again_after_its_delivery_was_erased() {
    let dir = tempdir().unwrap();
    let (options, clock) = Clock::attach(tiny(), 1000);
    let replica = Replica::open(dir.path(), Options { skips_syncs: true, ..options }).unwrap();
    replica.lead(true);
    drop(replica.store().append(Message::new("t", "due").deliver_at_ms(1001)).unwrap());
    let timed = replica.sync().unwrap();
    replica.acknowledge(timed).unwrap();
    clock.set(2000);
    eventually("it is delivered", || replica.end() > timed);
    replica.truncate(timed).unwrap();
    replica.lead(true);
    eventually("it is delivered again", || replica.end() > timed);
    replica.acknowledge(replica.sync().unwrap()).unwrap();
    assert_eq!(bodies(replica.store()), [b"due"]);
}

#[test]
fn a_flush_reports_erased_appends_once_through_each_handle() {
    let dir = tempdir().unwrap();
    let replica = open(dir.path());
    let (store, other) = (replica.store(), replica.store().clone());
    let kind = |flushed: crate::Result<()>| flushed.map_err(|error| error.kind());
    replica.lead(true);
    drop(store.append(Message::new("t", "kept")).unwrap());
    replica.acknowledge(replica.sync().unwrap()).unwrap();
    let kept = replica.end();
    replica.truncate(kept).unwrap();
    replica.lead(true);
    assert_eq!(kind(store.flush()), Ok(()));

    drop(store.append(Message::new("t", "erased")).unwrap());
    replica.truncate(kept).unwrap();
    assert_eq!(kind(store.flush()), Err(ErrorKind::NotLeader));
    replica.lead(true);
    drop(store.append(Message::new("t", "others")).unwrap());
    replica.acknowledge(replica.sync().unwrap()).unwrap();
    assert_eq!(kind(store.clone().flush()), Err(ErrorKind::OutcomeUnknown));
    assert_eq!(kind(store.flush()), Err(ErrorKind::OutcomeUnknown));
    assert_eq!(kind(futures_lite::future::block_on(other.flush_async())), Err(ErrorKind::OutcomeUnknown));
    for handle in [store, &other, &other.clone()] {
        assert_eq!(kind(handle.flush()), Ok(()));
    }
}

#[test]
fn truncations_beside_producers_and_a_reader_lose_and_show_nothing_wrongly() {
    for_seeds("URINGLOG_RACING_TRUNCATION_RUNS", 6, |rng| {
        let dir = tempdir().unwrap();
        let options = Options { skips_syncs: true, ..replica_options(rng) };
        let replica = Replica::open(dir.path(), options).unwrap();
        let store = replica.store();
        let subscription = store.subscribe("t", Start::Earliest).unwrap();
        let produce = |producer: u32| {
            let mut acknowledged = Vec::new();
            for number in 0.. {
                let body = format!("{producer} {number:>0$}", number % 700);
                match store.append(Message::new("t", &body).key("k")).and_then(|ticket| ticket.wait()) {
                    Ok(receipt) => acknowledged.push((receipt, body)),
                    Err(error) if error.kind() == ErrorKind::Closed => break,
                    Err(error) => {
                        assert!(
                            matches!(error.kind(), ErrorKind::NotLeader | ErrorKind::OutcomeUnknown),
                            "{error}"
                        );
                        thread::yield_now();
                    }
                }
            }
            acknowledged
        };
        let (acknowledged, seen) = thread::scope(|scope| {
            let producers = [0, 1, 2].map(|producer| scope.spawn(move || produce(producer)));
            let reader = scope.spawn(|| Vec::from_iter(subscription.into_iter().map(Result::unwrap)));
            for _ in 0..60 {
                replica.lead(true);
                for _ in 0..rng.usize(1..6) {
                    let before = store.stats().acknowledged;
                    while replica.end() == before {
                        thread::yield_now();
                    }
                    replica.acknowledge(replica.sync().unwrap()).unwrap();
                }
                thread::sleep(Duration::from_micros(rng.u64(..300)));
                replica.truncate(store.stats().acknowledged).unwrap();
            }
            store.close().unwrap();
            (producers.map(|producer| producer.join().unwrap()).concat(), reader.join().unwrap())
        });
        drop(replica);
        assert_sound(dir.path());
        let reopened = Store::open_read_only(dir.path(), tiny()).unwrap();
        assert!(seen.iter().map(|record| record.body()).eq(bodies(&reopened).iter().map(Vec::as_slice)));
        assert_eq!(reopened.find("t", "k", .., usize::MAX).unwrap().len(), seen.len());
        assert!(acknowledged.len() >= 60);
        for (receipt, body) in acknowledged {
            let record = &seen[receipt.queue_offset.unwrap().0 as usize];
            assert_eq!((record.offset(), record.body()), (receipt.offset, body.as_bytes()));
        }
    });
}

#[test]
fn no_reader_sees_what_is_not_acknowledged_and_all_go_on_after_a_truncation() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let (other, replica) = (Store::open(first.path(), tiny()).unwrap(), open(second.path()));
    put(&other, "first");
    copy_all(&other, &replica);
    let store = replica.store().clone();
    let read_only = Store::open_read_only(second.path(), tiny()).unwrap();
    let mut reader = store.reader("t", 0, Start::Earliest).unwrap();
    let subscriptions = [
        store.subscribe("t", Start::Earliest),
        store.subscribe_log(LogOffset(0)),
        read_only.subscribe("t", Start::Earliest),
    ];
    let mut readers = vec![thread::spawn(move || [(); 2].map(|()| reader.next_blocking().unwrap()).to_vec())];
    for subscription in subscriptions {
        readers.push(thread::spawn(move || {
            subscription.unwrap().into_iter().take(2).map(Result::unwrap).collect()
        }));
    }

    for _ in 0..2 {
        let acknowledged = replica.end();
        replica.lead(true);
        drop(store.append(Message::new("t", "taken back")).unwrap());
        replica.sync().unwrap();
        thread::sleep(Duration::from_millis(20));
        assert_eq!(bodies(&store), [b"first"]);
        assert_eq!(bodies(&Store::open_read_only(second.path(), tiny()).unwrap()), [b"first"]);
        replica.truncate(acknowledged).unwrap();
    }
    put(&other, "second");
    copy_all(&other, &replica);
    for reader in readers {
        let records = reader.join().unwrap();
        assert_eq!(Vec::from_iter(records.iter().map(|record| record.body())), [&b"first"[..], b"second"]);
    }
    let mut last = store.subscribe("t", Start::Latest).unwrap();
    store.close().unwrap();
    assert_eq!(last.next_timeout(Duration::from_secs(30)).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(replica.truncate(replica.end()).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn bad_bytes_and_offsets_are_refused_and_change_nothing() {
    let (first, second) = (tempdir().unwrap(), tempdir().unwrap());
    let (other, replica) = (Store::open(first.path(), tiny()).unwrap(), open(second.path()));
    let acknowledged = put(&other, "acknowledged").end;
    copy_all(&other, &replica);
    other.append_batch(&[Message::new("t", "a"), Message::new("t", "b")]).unwrap().wait().unwrap();
    let batch = other.read_raw(acknowledged, 1).unwrap();
    let within = other.scan(acknowledged).nth(1).unwrap().unwrap().offset();
    let kind = |error: crate::Error| error.kind();

    assert_eq!(replica.append_raw(LogOffset(0), &batch.bytes).map_err(kind), Err(ErrorKind::Conflict));
    for at in 0..batch.bytes.len() {
        let mut flipped = batch.bytes.clone();
        flipped[at] ^= 4;
        assert!(replica.append_raw(acknowledged, &flipped).is_err(), "byte {at}");
        assert!(at == 0 || replica.append_raw(acknowledged, &batch.bytes[..at]).is_err(), "{at} bytes");
    }
    assert_eq!(replica.end(), acknowledged);
    assert_eq!(other.read_raw(LogOffset(5), 1).map_err(kind), Err(ErrorKind::NotFound));
    assert_eq!(other.read_raw(LogOffset(u64::MAX), 1).map_err(kind), Err(ErrorKind::OutOfRange));

    replica.append_raw(acknowledged, &batch.bytes).unwrap();
    assert_eq!(replica.acknowledge(batch.end).map_err(kind), Err(ErrorKind::InvalidInput));
    replica.sync().unwrap();
    for offset in [within, LogOffset(within.0 + 1), LogOffset(batch.end.0 + 1)] {
        assert_eq!(replica.acknowledge(offset).map_err(kind), Err(ErrorKind::InvalidInput));
        assert_eq!(replica.truncate(offset).map_err(kind), Err(ErrorKind::InvalidInput));
    }
    assert_eq!(replica.truncate(LogOffset(0)).map_err(kind), Err(ErrorKind::InvalidInput));
    assert_eq!((replica.end(), replica.store().stats().acknowledged), (batch.end, acknowledged));
}

#[test]
fn a_replica_is_written_only_as_one_until_it_is_detached() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    put(&store, "old");
    store.close().unwrap();
    Store::open_read_only(dir.path(), tiny()).unwrap().save_position("g", "t", 0, QueueOffset(1)).unwrap();

    let replica = open(dir.path());
    assert!(!snapshot(dir.path()).keys().any(|path| path.starts_with("uringlog.groups")));
    assert_eq!(replica.store().position("g", "t", 0).unwrap(), Some(QueueOffset(1)));
    let position = [Position::new("g", "t", 0, QueueOffset(0))];
    assert_eq!(replica.store().save_positions(&position).unwrap_err().kind(), ErrorKind::NotLeader);
    replica.lead(true);
    drop(replica.store().append(Message::new("t", "in doubt")).unwrap());
    assert_eq!(Replica::detach(dir.path(), tiny()).unwrap_err().kind(), ErrorKind::Locked);
    drop(replica);

    let before = snapshot(dir.path());
    for error in
        [Store::open(dir.path(), tiny()).unwrap_err(), Store::repair(dir.path(), tiny()).unwrap_err()]
    {
        assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("cluster detach"));
    }
    assert!(snapshot(dir.path()) == before);
    Replica::detach(dir.path(), tiny()).unwrap();
    assert_eq!(bodies(&Store::open(dir.path(), tiny()).unwrap()), [&b"old"[..], b"in doubt"]);
    assert_eq!(Replica::detach(dir.path(), tiny()).unwrap_err().kind(), ErrorKind::NotFound);
}

#[test]
fn a_replica_that_a_broker_has_opened_is_refused() {
    let dir = tempdir().unwrap();
    drop(open(dir.path()));
    overwrite(&dir.path().join("checkpoint"), 0, &7_i64.to_be_bytes());
    let error = Replica::open(dir.path(), tiny()).unwrap_err();
    assert!(error.kind() == ErrorKind::Damaged && error.to_string().contains("another program"), "{error}");
}
