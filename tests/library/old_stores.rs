//! Stores of every format version that has been released must open, whole.
//!
//! `stores/v1` has what [`write`] leaves when it is copied while still open: rolled segments, one of them
//! expired, a batch, transactions, a consumer position, and a tail that no checkpoint has covered. `stores/v2` has what
//! [`add_state`] makes of that: every kind of state record, a snapshot, and a position in files. `stores/v3`
//! has the same. `stores/v1.txt` is what [`describe`] gives for the first. `stores/v3-thinned` is what [`write_thinned`] leaves.
//!
//! `stores/node-v2` is the only node of a cluster, in store format 2. It was killed after its server had taken
//! the messages `0` to `29` for queue 0 of topic `t`, and the position 7 of group `g`. `stores/cluster-v2` has three
//! such nodes after the messages `0` to `59`, the first of which have expired. One node lacks the last five.

use std::fs;
use std::path::Path;
use std::time::Duration;

use crate::common::*;
use uringlog::{Compression, TopicSettings};
use uringlog::{ErrorKind, LogOffset, Message, Options, Position, QueueOffset, Start, Store};

fn write(dir: &Path) -> Store {
    let options = Options::default().segment_size(4096).queue_file_size(200).index_slots(8).index_entries(16);
    let store = Store::open(dir, options.clone()).unwrap();
    let order = |store: &Store, at: u32| {
        put(
            store,
            Message::new("orders", &format!("{at:<200}"))
                .queue(at % 2)
                .tag("paid")
                .key(&format!("k{}", at % 3))
                .property("城市", "Zürich"),
        )
    };
    put(&store, Message::new("expired", "gone"));
    (0..25).for_each(|at| _ = order(&store, at));
    store.append_batch(&["a", "b", "c"].map(|body| Message::new("batch", body))).unwrap().wait().unwrap();
    let [kept, dropped, _] =
        ["kept", "dropped", "open"].map(|body| store.prepare(Message::new("tx", body)).unwrap().offset());
    store.commit(kept).unwrap().wait().unwrap();
    store.roll_back(dropped).unwrap().wait().unwrap();
    let beside = Store::open_read_only(dir, options.clone()).unwrap();
    beside.save_position("billing", "orders", 1, QueueOffset(9)).unwrap();
    store.trim_before(LogOffset(4096)).unwrap();
    drop(store);
    let store = Store::open(dir, options).unwrap();
    (25..30).for_each(|at| _ = order(&store, at));
    store
}

/// The time of the timed messages, in the year 2286.
const FAR_MS: i64 = 10_000_000_000_000;

fn add_state(dir: &Path, store: Store) -> Store {
    let timed =
        |store: &Store, body| put(store, Message::new("timed", body).key("k").deliver_at_ms(FAR_MS)).offset;
    timed(&store, "moved");
    put(&store, Message::new("numbered", "one").numbered("p", 1));
    store.save_position("gone", "orders", 0, QueueOffset(9)).unwrap();
    store.delete_group("gone").unwrap();
    store.delete_topic("batch").unwrap();
    store.roll_back(store.undecided().unwrap()[0].offset()).unwrap().wait().unwrap();
    drop(store);
    let store = Store::open(dir, Options::default().segment_age(std::time::Duration::from_nanos(1))).unwrap();
    store.trim().unwrap();
    store.trim_before(LogOffset(u64::MAX)).unwrap();
    drop(store);

    let store = Store::open(dir, Options::default()).unwrap();
    let messages =
        [Message::new("numbered", "two").numbered("q", 2), Message::new("batch", "again").key("k0")];
    store
        .append_atomic(&messages, &[Position::new("audit", "orders", 0, QueueOffset(15))])
        .unwrap()
        .wait()
        .unwrap();
    timed(&store, "kept");
    store.cancel(timed(&store, "cancelled")).unwrap().wait().unwrap();
    let beside = Store::open_read_only(dir, Options::default()).unwrap();
    beside.save_position("billing", "orders", 1, QueueOffset(15)).unwrap();
    store
}

fn table_settings() -> TopicSettings {
    TopicSettings::default().compact(true).compress(Compression::Lz4)
}

/// Topics that have expired, been compacted, been packed and been erased, and an undecided transaction among them.
fn write_thinned(dir: &Path) -> Store {
    let options =
        Options::default().segment_size(16 << 10).queue_file_size(200).index_slots(8).index_entries(64);
    let store = Store::open(dir, options).unwrap();
    store.set_topic("table", table_settings()).unwrap();
    store.prepare(Message::new("clicks", "undecided")).unwrap().wait().unwrap();
    for at in 0..12 {
        put(
            &store,
            Message::new("table", &at.to_string().repeat(100)).key(if at == 0 { "cold" } else { "hot" }),
        );
        put(&store, Message::new(["clicks", "people"][at % 2], &[b'x'; 3000]));
    }
    store.set_topic("clicks", TopicSettings::default().retention_age(Duration::from_millis(1))).unwrap();
    store.erase_topic("people").unwrap();
    std::thread::sleep(Duration::from_millis(200));
    store.trim().unwrap();
    store
}

fn copy(from: &Path, to: &Path) {
    fs::create_dir_all(to).unwrap();
    for entry in fs::read_dir(from).unwrap().map(Result::unwrap) {
        let to = to.join(entry.file_name());
        if entry.path().is_dir() {
            copy(&entry.path(), &to)
        } else {
            fs::write(to, fs::read(entry.path()).unwrap()).unwrap()
        }
    }
}

fn describe(store: &Store) -> String {
    let mut text = format!(
        "{:?} {:?} {:?}\n",
        store.queues().unwrap(),
        store.positions().unwrap(),
        store.undecided().unwrap()
    );
    for record in records(store) {
        let parts = (
            record.body(),
            record.tag(),
            record.keys().collect::<Vec<_>>(),
            record.property("城市"),
            record.transaction(),
        );
        text += &format!("{record:?} {parts:?}\n");
    }
    for queue in store.queues().unwrap() {
        text += &format!(
            "{:?}\n",
            store
                .reader(&queue.topic, queue.queue, Start::Earliest)
                .unwrap()
                .next_batch(99, usize::MAX)
                .unwrap()
        );
    }
    text + &format!("{:?}", ["k0", "k1", "k2"].map(|key| store.find("orders", key, .., 99).unwrap()))
}

#[test]
fn a_store_of_version_1_opens_whole() {
    let dir = tempfile::tempdir().unwrap();
    let (old, expected) = (dir.path().join("old"), include_str!("../stores/v1.txt").to_owned());
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stores/v1"), &old);
    assert!(Store::verify(&old, Options::default(), |_, _| {}).unwrap().problems.is_empty());
    assert_eq!(describe(&Store::open_read_only(&old, Options::default()).unwrap()), expected);

    let store = Store::open(&old, Options::default()).unwrap();
    assert!(!store.recovery().unwrap().rebuilt && !store.recovery().unwrap().clean);
    assert_eq!((records(&store).len(), describe(&store)), (27, expected));
    assert_eq!(put(&store, Message::new("expired", "")).queue_offset, Some(QueueOffset(1)));
}

#[test]
fn stores_of_versions_2_and_3_open_whole() {
    opens_with_its_state("v2");
    opens_with_its_state("v3");
}

#[test]
fn a_thinned_store_of_version_3_opens_whole() {
    let dir = tempfile::tempdir().unwrap();
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stores/v3-thinned"), dir.path());
    assert!(Store::verify(dir.path(), Options::default(), |_, _| {}).unwrap().problems.is_empty());
    let store = Store::open(dir.path(), Options::default()).unwrap();
    assert!(!store.recovery().unwrap().rebuilt && store.stats().pending_erasures == 0);
    assert_eq!(
        (store.topic_settings("table").unwrap(), store.undecided().unwrap().len()),
        (table_settings(), 1)
    );
    let table = store.reader("table", 0, Start::Earliest).unwrap().next_batch(99, usize::MAX).unwrap();
    let table = Vec::from_iter(table.iter().map(|record| (record.queue_offset().0, record.body().to_vec())));
    assert_eq!(table, [0, 11].map(|at| (at, at.to_string().repeat(100).into_bytes())));
    for topic in ["clicks", "people"] {
        assert_eq!(put(&store, Message::new(topic, "next")).queue_offset, Some(QueueOffset(6)));
    }
}

fn opens_with_its_state(version: &str) {
    let dir = tempfile::tempdir().unwrap();
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stores").join(version), dir.path());
    assert!(Store::verify(dir.path(), Options::default(), |_, _| {}).unwrap().problems.is_empty());
    let check = |store: &Store| {
        let positions =
            store.positions().unwrap().into_iter().map(|saved| (saved.group, saved.queue, saved.position.0));
        assert_eq!(Vec::from_iter(positions), [("audit".into(), 0, 15), ("billing".into(), 1, 15)]);
        let found =
            records(store).into_iter().map(|record| (record.body().to_vec(), record.queue_offset().0));
        assert_eq!(Vec::from_iter(found), [(b"two".to_vec(), 1), (b"again".to_vec(), 3)]);
        assert_eq!(
            (["p", "q"].map(|name| store.last_sequence(name).unwrap()), store.stats().waiting),
            ([Some(1), Some(2)], 2)
        );
    };
    check(&Store::open_read_only(dir.path(), Options::default()).unwrap());
    let store = Store::open(dir.path(), Options::default()).unwrap();
    assert!(!store.recovery().unwrap().rebuilt);
    assert_eq!(
        put(&store, Message::new("numbered", "one").numbered("p", 1)).queue_offset,
        Some(QueueOffset(0))
    );
    let retry =
        |body| [Message::new("numbered", body).numbered("q", 2), Message::new("batch", "again").key("k0")];
    assert_eq!(store.append_atomic(&retry("two"), &[]).unwrap().queue_offset(), Some(QueueOffset(1)));
    assert_eq!(store.append_atomic(&retry("other"), &[]).unwrap_err().kind(), ErrorKind::Conflict);
    check(&store);
    store.close().unwrap();
    check(&Store::open(dir.path(), Options::default()).unwrap());
}

#[cfg(feature = "replication")]
#[test]
fn a_node_of_version_2_goes_on() {
    use uringlog::replication::{Config, Node};

    let dir = tempfile::tempdir().unwrap();
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stores/node-v2"), dir.path());
    for next in 30..32 {
        let address = format!("{}.1:10920", crate::common::loopback_network());
        let node = Node::start(dir.path(), Options::default(), Config::new(1, [(1, address)])).unwrap();
        node.wait_for_leader(std::time::Duration::from_secs(30)).unwrap();
        put(node.store(), Message::new("t", &next.to_string()));
        let bodies = records(node.store()).into_iter().map(|record| record.body().to_vec());
        assert!(bodies.eq((0..=next).map(|number: u32| number.to_string().into_bytes())));
        assert_eq!(node.store().position("g", "t", 0).unwrap(), Some(QueueOffset(7)));
        node.close().unwrap();
    }
}

#[cfg(feature = "replication")]
#[test]
fn a_cluster_of_version_2_goes_on() {
    use uringlog::replication::{Config, Node};

    let dir = tempfile::tempdir().unwrap();
    copy(&Path::new(env!("CARGO_MANIFEST_DIR")).join("tests/stores/cluster-v2"), dir.path());
    // The nodes have these addresses in their logs.
    let peers = [1, 2, 3].map(|id| (id, format!("127.85.91.{id}:10920")));
    let start = |id: u64| {
        Node::start(dir.path().join(id.to_string()), Options::default(), Config::new(id, peers.clone()))
    };
    let patience = std::time::Duration::from_secs(60);
    for next in 60..62_u32 {
        let nodes = [1, 2, 3].map(|id| start(id).unwrap());
        let body = next.to_string();
        let append = |_| {
            let leader = &nodes[nodes[0].wait_for_leader(patience).unwrap() as usize - 1];
            std::thread::sleep(std::time::Duration::from_millis(100));
            leader.store().append(Message::new("t", &body).numbered(&body, 0)).ok()?.wait().ok()
        };
        (0..100).find_map(append).unwrap();
        for node in &nodes {
            node.read_barrier(patience).unwrap();
            let last = records(node.store()).into_iter().rev().take(15).map(|record| record.body().to_vec());
            assert!(last.eq((next - 14..=next).rev().map(|number| number.to_string().into_bytes())));
        }
    }
}

#[test]
#[ignore = "writes the store of a new format version, to be committed"]
fn write_the_current_version() {
    let (dir, to) =
        (tempfile::tempdir().unwrap(), Path::new(env!("CARGO_TARGET_TMPDIR")).join("current-store"));
    let _open = add_state(dir.path(), write(dir.path()));
    copy(dir.path(), &to);
    let thinned = tempfile::tempdir().unwrap();
    write_thinned(thinned.path()).close().unwrap();
    copy(thinned.path(), &to.with_file_name("current-thinned-store"));
    assert!(Store::verify(to, Options::default(), |_, _| {}).unwrap().problems.is_empty());
}
