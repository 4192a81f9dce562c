//! A child that `fork` makes shares the parent's files, mappings, rings and locks, and must leave them alone.
#![allow(unsafe_code, reason = "the standard library has no fork")]

mod common;

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::time::Duration;

use uringlog::{
    ErrorKind, IoBackend, LogOffset, Message, Options, QueueOffset, Replica, Result, Start, Store, WritePath,
};

/// Gives a copy of `handles` to `work` in a child, and waits for that to end.
fn in_child<T>(handles: T, work: impl FnOnce(T)) -> T {
    // SAFETY: the child runs `work` and exits, and never returns into the test harness.
    let child = unsafe { libc::fork() };
    assert!(child >= 0);
    if child == 0 {
        // SAFETY: it takes no pointer. It ends a child that hangs.
        unsafe { libc::alarm(30) };
        let failed = catch_unwind(AssertUnwindSafe(|| work(handles))).is_err();
        // SAFETY: it takes no pointer.
        unsafe { libc::_exit(failed.into()) };
    }
    let mut status = 0;
    // SAFETY: `status` outlives the call.
    assert_eq!(unsafe { libc::waitpid(child, &mut status, 0) }, child);
    assert_eq!(status, 0, "the child failed");
    handles
}

#[track_caller]
fn assert_refused<T>(result: Result<T>) {
    let error = result.map(drop).unwrap_err();
    assert_eq!(error.kind(), ErrorKind::Failed);
    assert!(error.to_string().contains("fork"), "{error}");
}

fn options() -> Options {
    Options::default().segment_size(64 << 10)
}

#[test]
fn a_child_can_write_nothing_and_dropping_its_handles_changes_nothing() {
    for &path in WritePath::ALL {
        for io in [IoBackend::Auto, IoBackend::Syscall] {
            let dir = tempfile::tempdir().unwrap();
            let store = Store::open(dir.path(), options().write_path(path).io(io)).unwrap();
            let message = || Message::new("t", "parent");
            let prepared = store.prepare(message()).unwrap().wait().unwrap().offset;
            let timed = store.append(message().deliver_at_ms(i64::MAX / 2)).unwrap().wait().unwrap().offset;
            let subscription = store.subscribe("t", Start::Earliest).unwrap();
            let ticket = store.append(message()).unwrap();

            let (store, _, ticket) =
                in_child((store, subscription, ticket), |(store, mut subscription, ticket)| {
                    let message = Message::new("t", "child");
                    assert_refused(store.append(message.clone()));
                    assert_refused(store.try_append(message.clone()));
                    assert_refused(futures_lite::future::block_on(store.append_async(message.clone())));
                    assert_refused(store.append_atomic(&[message.clone().numbered("p", 1)], &[]));
                    assert_refused(store.prepare(message));
                    assert_refused(store.commit(prepared));
                    assert_refused(store.cancel(timed));
                    assert_refused(store.save_position("g", "t", 0, QueueOffset(0)));
                    assert_refused(store.delete_topic("t"));
                    assert_refused(store.trim_before(LogOffset(u64::MAX)));
                    assert_refused(store.flush());
                    assert_refused(ticket.wait_timeout(Duration::from_secs(1)));
                    assert_refused(store.reader("t", 0, Start::Earliest));
                    let mut items = (&mut subscription).into_iter();
                    assert_refused(items.next().unwrap());
                    assert_refused(store.close());
                    assert_refused(futures_lite::future::block_on(store.close_async()));
                });

            assert_eq!(Store::open(dir.path(), options()).unwrap_err().kind(), ErrorKind::Locked);
            assert!(dir.path().join("abort").exists());
            ticket.wait().unwrap();
            store.append(message()).unwrap().wait().unwrap();
            store.close().unwrap();
            let store = Store::open(dir.path(), options()).unwrap();
            assert!(store.recovery().unwrap().clean);
            assert_eq!(
                common::records(&store).iter().map(|it| it.body()).collect::<Vec<_>>(),
                [b"parent"; 3]
            );
        }
    }
}

#[test]
fn a_child_leaves_a_read_only_store_and_a_replica_alone_and_can_open_its_own() {
    let [dir, other, own] = [(); 3].map(|()| tempfile::tempdir().unwrap());
    let writer = Store::open(dir.path(), options()).unwrap();
    let reader = Store::open_read_only(dir.path(), options()).unwrap();
    let subscription = reader.subscribe("t", Start::Earliest).unwrap();
    let replica = Replica::open(other.path(), options()).unwrap();

    let (_, mut subscription, replica) = in_child((reader, subscription, replica), |(reader, _, replica)| {
        assert_refused(reader.save_position("g", "t", 0, QueueOffset(0)));
        assert_refused(replica.append_raw(LogOffset(0), &[]));
        assert_refused(replica.truncate(LogOffset(0)));
        assert_refused(replica.acknowledge(LogOffset(0)));
        assert_refused(replica.sync());
        let store = Store::open(own.path(), options()).unwrap();
        store.append(Message::new("t", "own")).unwrap().wait().unwrap();
        store.close().unwrap();
    });

    writer.append(Message::new("t", "later")).unwrap().wait().unwrap();
    assert_eq!(subscription.next_timeout(Duration::from_secs(30)).unwrap().unwrap().body(), b"later");
    assert!(writer.positions().unwrap().is_empty());
    replica.truncate(LogOffset(0)).unwrap();
    assert_eq!(common::records(&Store::open(own.path(), options()).unwrap()).len(), 1);
}

#[cfg(all(feature = "server", feature = "replication"))]
#[test]
fn a_child_stops_neither_a_server_nor_a_node() {
    use uringlog::{replication, server};

    let [dir, other] = [(); 2].map(|()| tempfile::tempdir().unwrap());
    let server = server::Server::bind(server::Config::default().listen(([127, 0, 0, 1], 0).into())).unwrap();
    let address = server.advertised_addr();
    let store = Store::open(dir.path(), options().store_host(address)).unwrap();
    let running = server.start(store).unwrap();
    let peer = format!("{}.1:10920", common::loopback_network());
    let node =
        replication::Node::start(other.path(), options(), replication::Config::new(1, [(1, peer)])).unwrap();
    node.wait_for_leader(Duration::from_secs(30)).unwrap();

    let (running, node) = in_child((running, node), |(_running, node)| {
        assert_refused(node.store().append(Message::new("t", "child")));
        assert_refused(node.close());
    });

    node.store().append(Message::new("t", "parent")).unwrap().wait().unwrap();
    std::net::TcpStream::connect(address).unwrap();
    running.stop().unwrap();
    node.close().unwrap();
}
