//! State is a function of the acknowledged log: no read sees more, and every way to the state ends at the same.

use std::fmt::Write;
use std::fs;

use futures_lite::future::block_on;
use tempfile::tempdir;

use super::model::{self, Model};
use super::state_model::{GROUPS, PRODUCERS};
use super::support::*;
use crate::{
    ErrorKind, Flush, LogOffset, Message, Options, Position, QueueOffset, Replica, Start, Store, Ticket,
    WritePath,
};

/// All that reads can tell of a store.
fn describe(store: &Store) -> String {
    let (scan, timed) = store.scan_with_timed();
    let mut text = format!("{:?}\n", Vec::from_iter(scan.map(Result::unwrap)));
    let timed = timed.map(Result::unwrap).map(|it| (it.offset, it.deliver_at_ms, it.body));
    writeln!(text, "{:?} {}", Vec::from_iter(timed), store.stats().waiting).unwrap();
    writeln!(text, "{:?}\n{:?}", store.positions().unwrap(), store.undecided().unwrap()).unwrap();
    writeln!(text, "{:?}", PRODUCERS.map(|producer| store.last_sequence(producer).unwrap())).unwrap();
    for queue in store.queues().unwrap() {
        let mut reader = store.reader(&queue.topic, queue.queue, Start::Earliest).unwrap();
        let positions = GROUPS.map(|group| store.position(group, &queue.topic, queue.queue).unwrap());
        writeln!(text, "{queue:?} {positions:?} {:?}", reader.next_batch(usize::MAX, usize::MAX).unwrap())
            .unwrap();
        for key in model::KEYS {
            let mut found = store.find(&queue.topic, key, .., usize::MAX).unwrap();
            found.reverse();
            let newest = store.find_newest(&queue.topic, key, .., usize::MAX).unwrap();
            assert_eq!(format!("{newest:?}"), format!("{found:?}"));
            writeln!(text, "{found:?}").unwrap();
        }
    }
    text
}

fn timed() -> Message<'static> {
    Message::new("Aa", "later").deliver_at_ms(i64::MAX / 2)
}

/// Makes a store with one of each thing, and returns the offsets of its timer and its transaction.
fn furnish(store: &Store) -> [LogOffset; 2] {
    let message = Message::new("BB", "old").key(model::KEYS[0]).numbered(PRODUCERS[0], 1);
    let positions = GROUPS.map(|group| Position::new(group, "BB", 0, QueueOffset(0)));
    drop(store.append_atomic(&[message], &positions).unwrap());
    [store.append(timed()), store.prepare(Message::new("Aa", "undecided"))].map(|it| it.unwrap().offset())
}

/// Appends one of each kind of change.
fn change_all(store: &Store, [timer, prepared]: [LogOffset; 2]) -> Vec<Ticket> {
    use crate::format::state::Change;
    let message = || Message::new("Aa", "new").key(model::KEYS[0]);
    let appends = [
        store.commit(prepared),
        store.append(message()),
        store.append(message().numbered(PRODUCERS[0], 2)),
        store.append(message().numbered(PRODUCERS[1], 1)),
        store.try_append_atomic(&[], &[Position::new(GROUPS[0], "Aa", 0, QueueOffset(1))]),
        store.append(timed()),
        store.append(timed()),
        store.cancel(timer),
        store.prepare(message()),
        store.append_change(Change::GroupDeleted { group: GROUPS[1] }),
        store.append_change(Change::TopicDeleted { topic: "BB", before: None }),
    ];
    appends.into_iter().map(Result::unwrap).collect()
}

#[test]
fn no_read_sees_an_append_whose_sync_has_not_ended() {
    for &path in WritePath::ALL {
        let dir = tempdir().unwrap();
        let (options, gate) = gated(tiny().write_path(path), is_log_sync);
        let store = Store::open(dir.path(), options).unwrap();
        let offsets = furnish(&store);
        store.flush().unwrap();
        let before = describe(&store);
        gate.shut(true);
        let tickets = change_all(&store, offsets);
        assert_eq!(describe(&store), before, "{path}");
        // The writer's own checks do see them.
        assert_eq!(store.cancel(offsets[0]).unwrap_err().kind(), ErrorKind::NotFound);
        assert_eq!(store.commit(offsets[1]).unwrap_err().kind(), ErrorKind::NotFound);
        let other = Message::new("Aa", "other").numbered(PRODUCERS[0], 2);
        assert_eq!(store.append(other).unwrap_err().kind(), ErrorKind::Conflict);
        assert!(tickets.iter().all(|ticket| !ticket.is_ready()));
        gate.shut(false);
        store.flush().unwrap();
        let after = describe(&store);
        assert!(
            before.lines().zip(after.lines()).take(5).all(|(before, after)| before != after),
            "{before}\n{after}"
        );
    }
}

#[test]
fn no_handle_sees_what_a_replica_has_not_acknowledged() {
    let dir = tempdir().unwrap();
    let mut replica = Replica::open(dir.path(), tiny()).unwrap();
    replica.lead(true);
    let offsets = furnish(replica.store());
    replica.acknowledge(replica.sync().unwrap()).unwrap();
    let before = describe(replica.store());
    drop(change_all(replica.store(), offsets));
    let end = replica.sync().unwrap();
    for _ in 0..2 {
        assert_eq!(describe(replica.store()), before);
        drop(replica);
        assert_eq!(describe(&Store::open_read_only(dir.path(), tiny()).unwrap()), before);
        replica = Replica::open(dir.path(), tiny()).unwrap();
    }
    replica.lead(true);
    assert_eq!(replica.store().cancel(offsets[0]).unwrap_err().kind(), ErrorKind::NotFound);
    replica.acknowledge(end).unwrap();
    assert_ne!(describe(replica.store()), before);
}

#[test]
fn without_a_durable_strategy_reads_see_all_that_is_written() {
    let states = [Flush::GroupCommit, Flush::Interval, Flush::None].map(|flush| {
        let dir = tempdir().unwrap();
        let store = Store::open(dir.path(), tiny().flush(flush).write_path(WritePath::Staged)).unwrap();
        let offsets = furnish(&store);
        change_all(&store, offsets).pop().unwrap().wait().unwrap();
        describe(&store)
    });
    assert!(states.iter().all(|state| *state == states[0]));
}

#[test]
fn positions_are_saved_without_blocking() {
    let dir = tempdir().unwrap();
    let (options, gate) = gated(tiny().flush(Flush::None), is_log_sync);
    let store = Store::open(dir.path(), options).unwrap();
    let end = put(&store, "x").end;
    gate.shut(true);
    let positions = [Position::new("g", "t", 0, QueueOffset(1))];
    let mut saving = std::pin::pin!(store.save_positions_async(&positions));
    assert!(block_on(futures_lite::future::poll_once(&mut saving)).is_none());
    gate.shut(false);
    block_on(saving).unwrap();
    assert!(store.stats().durable > end);
    assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(1)));
}

#[test]
fn the_live_state_equals_a_followers_a_recovered_one_and_a_rebuilt_one() {
    for_seeds("URINGLOG_STATE_RUNS", 8, |rng| {
        let [dir, followers_dir] = [(); 2].map(|()| tempdir().unwrap());
        let quiet = |options: Options| Options { skips_syncs: true, ..options.deliver_timed(false) };
        let store = Store::open(dir.path(), quiet(model::options(rng))).unwrap();
        let follower = Replica::open(followers_dir.path(), quiet(tiny())).unwrap();
        let mut model = Model::default();
        for _ in 0..4 {
            for _ in 0..rng.usize(1..60) {
                drop(model.append_or_change(&store, rng).unwrap());
            }
            let follow = || {
                store.flush().unwrap();
                let raw = store.read_raw(follower.end(), usize::MAX).unwrap();
                follower.append_raw(follower.end(), &raw.bytes).unwrap();
                follower.acknowledge(follower.sync().unwrap()).unwrap();
            };
            follow();
            let undecided = store.undecided().unwrap().first().map(|record| record.offset());
            let wanted = LogOffset(rng.u64(..=undecided.unwrap_or(follower.end()).0));
            let start = store.trim_before(wanted).unwrap().min_offset;
            follow();
            follower.store().trim_before(start).unwrap();
            let live = describe(&store);
            assert_eq!(describe(follower.store()), live, "a follower");
            assert_eq!(
                describe(&Store::open_read_only(dir.path(), tiny()).unwrap()),
                live,
                "a read-only store"
            );

            let files = store.between_checkpoints(|| snapshot(dir.path()));
            let [recovered, rebuilt] = [(); 2].map(|()| restore(&files));
            assert_eq!(
                describe(&Store::open(recovered.path(), quiet(tiny())).unwrap()),
                live,
                "a recovered store"
            );
            for name in ["uringlog.catalog.0", "uringlog.catalog.1", "uringlog.tables.0", "uringlog.tables.1"]
            {
                let _ = fs::remove_file(rebuilt.path().join(name));
            }
            let _ = fs::remove_dir_all(rebuilt.path().join("index"));
            let rebuilt = Store::open(rebuilt.path(), quiet(tiny())).unwrap();
            assert!(rebuilt.recovery().unwrap().rebuilt);
            assert_eq!(describe(&rebuilt), live, "a rebuilt store");
        }
    });
}
