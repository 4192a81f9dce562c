//! What fails over, and what happens without a majority.

use std::io::{Read, Write};
use std::net::{Shutdown, SocketAddr, TcpListener, TcpStream};
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::time::{Duration, Instant, SystemTime};

use uringlog::{ErrorKind, Message, QueueOffset, Start, Store};

use crate::cluster::*;

#[test]
fn a_follower_names_the_leader_and_its_readers_see_what_is_acknowledged() {
    let cluster = Cluster::steady();
    let (leader, follower) = (cluster.leader(), &cluster.nodes[&cluster.follower()]);
    let mut subscription = follower.store().subscribe("t", Start::Earliest).unwrap();
    let receipt = cluster.put("hello");
    let record = subscription.next_timeout(PATIENCE).unwrap().unwrap();
    assert_eq!((record.offset(), record.id(), record.body()), (receipt.offset, receipt.id, &b"hello"[..]));

    assert_eq!(follower.wait_for_leader(PATIENCE).unwrap(), leader);
    let error = follower.store().append(Message::new("t", "refused")).unwrap_err();
    assert_eq!((error.kind(), error.leader()), (ErrorKind::NotLeader, Some(leader)));
    assert!(error.to_string().contains(&cluster.address(leader)), "{error}");
    cluster.close_and_verify();
}

#[test]
fn positions_numbers_transactions_and_timers_fail_over() {
    let mut cluster = Cluster::steady();
    let numbered = cluster.put("numbered");
    cluster.on_leader(|store| store.save_position("g", "t", 0, QueueOffset(1)));
    let prepared = cluster.on_leader(|store| store.prepare(Message::new("t", "committed").key("k"))?.wait());
    let now_ms = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_millis() as i64;
    let timed = Message::new("later", "timed").deliver_at_ms(now_ms + 400).numbered("clock", 0);
    cluster.on_leader(|store| store.append(timed.clone())?.wait());

    let old = cluster.leader();
    cluster.kill(old);
    assert_eq!(cluster.put("numbered"), numbered);
    assert_eq!(cluster.on_leader(|store| store.position("g", "t", 0)), Some(QueueOffset(1)));
    assert_eq!(
        cluster.on_leader(|store| store.commit(prepared.offset)?.wait()).queue_offset,
        Some(QueueOffset(1))
    );
    cluster.start(old);
    let mut reader = cluster.nodes[&old].store().reader("later", 0, Start::Earliest).unwrap();
    assert_eq!(reader.next_timeout(PATIENCE).unwrap().unwrap().body(), b"timed");
    cluster.settle();
    assert!(reader.try_next().unwrap().is_none());
    cluster.close_and_verify();
}

#[test]
fn without_a_majority_appends_fail_and_what_the_leader_had_alone_is_taken_back() {
    let mut cluster = Cluster::of_three();
    cluster.put("kept");
    cluster.settle();
    let old = cluster.leader();
    let others: Vec<u64> = cluster.peers.iter().copied().filter(|&id| id != old).collect();
    others.iter().for_each(|&id| cluster.kill(id));
    let store = cluster.nodes[&old].store().clone();
    let error = match store.append(Message::new("t", "taken back")) {
        Ok(ticket) => ticket.wait_timeout(PATIENCE).unwrap_err(),
        Err(error) => error,
    };
    assert!(error.to_string().contains("majority"), "{error}");
    let refusal = store.append(Message::new("t", "refused")).unwrap_err();
    assert!(refusal.kind() == ErrorKind::NotLeader && refusal.to_string().contains("majority"), "{refusal}");
    assert_eq!(bodies(&store), ["kept"]);

    cluster.kill(old);
    others.iter().for_each(|&id| cluster.start(id));
    assert_eq!(cluster.put("in its place").queue_offset, Some(QueueOffset(1)));
    cluster.start(old);
    let mut reader = cluster.nodes[&old].store().reader("t", 0, Start::At(QueueOffset(1))).unwrap();
    assert_eq!(reader.next_timeout(PATIENCE).unwrap().unwrap().body(), b"in its place");
    cluster.close_and_verify();
}

#[test]
fn a_node_behind_retention_catches_up_even_if_the_majority_needs_it() {
    let mut cluster = Cluster::new(&[1, 2, 3]);
    cluster.options = cluster.options.retention_bytes(2 * SEGMENT);
    let mut cluster = cluster.started();
    let first =
        cluster.on_leader(|store| store.append(Message::new("quiet", "expires").numbered("p", 7))?.wait());
    cluster.on_leader(|store| store.save_position("g", "quiet", 0, QueueOffset(1)));
    let behind = cluster.follower();
    cluster.kill(behind);
    cluster.fill(8);
    let is_trimmed = |node: &uringlog::replication::Node| node.store().stats().min_offset.0 > 2 * SEGMENT;
    eventually("retention runs on every node", || cluster.nodes.values().all(is_trimmed).then_some(()));

    // The leader is left with a state record that only the node which is behind can acknowledge.
    let (leader, other) = (cluster.leader(), cluster.follower());
    cluster.kill(other);
    drop(cluster.nodes[&leader].store().append(Message::new("t", "pending").numbered("q", 1)));
    cluster.start(behind);
    cluster.put("with its help");
    cluster.settle();
    cluster.start(other);
    eventually("it leads", || cluster.operator().transfer(Some(behind)).ok());

    let store = cluster.nodes[&behind].store();
    assert_eq!(store.position("g", "quiet", 0).unwrap(), Some(QueueOffset(1)));
    assert_eq!(
        cluster.on_leader(|store| store.append(Message::new("quiet", "expires").numbered("p", 7))?.wait()),
        first
    );
    assert_eq!(
        cluster
            .on_leader(|store| store.append(Message::new("quiet", "next").numbered("p", 8))?.wait())
            .queue_offset
            .unwrap()
            .0,
        1
    );
    cluster.close_and_verify();
}

const STEP: u64 = 8192;
const LEAST_PAUSE_MS: u64 = 15;

/// Passes connections on to a node, and what the callers send only slowly: it pauses after each `STEP` bytes at most.
fn throttle(listener: TcpListener, node: SocketAddr, pause_ms: &Arc<AtomicU64>, is_over: &AtomicBool) {
    listener.set_nonblocking(true).unwrap();
    while !is_over.load(Ordering::Relaxed) {
        std::thread::sleep(Duration::from_millis(5));
        let Ok((mut caller, _)) = listener.accept() else { continue };
        let Ok(mut callee) = TcpStream::connect(node) else { continue };
        let (mut answers, mut back) = (callee.try_clone().unwrap(), caller.try_clone().unwrap());
        std::thread::spawn(move || std::io::copy(&mut answers, &mut back));
        let pause_ms = Arc::clone(pause_ms);
        std::thread::spawn(move || {
            let mut buffer = [0; STEP as usize];
            while let Ok(len @ 1..) = caller.read(&mut buffer)
                && callee.write_all(&buffer[..len]).is_ok()
            {
                std::thread::sleep(Duration::from_millis(pause_ms.load(Ordering::Relaxed)));
            }
            callee.shutdown(Shutdown::Both)
        });
    }
}

#[test]
fn retention_goes_on_beside_a_node_that_is_too_slow() {
    let mut cluster = Cluster::new(&[1, 2, 3]);
    cluster.options = cluster.options.retention_bytes(2 * SEGMENT);
    let behind_proxy: SocketAddr = format!("{}:10921", cluster.host(3)).parse().unwrap();
    let listener = TcpListener::bind(cluster.address(3)).unwrap();
    let is_over = Arc::new(AtomicBool::new(false));
    let pause_ms = Arc::new(AtomicU64::new(LEAST_PAUSE_MS));
    let proxy = std::thread::spawn({
        let (pause_ms, is_over) = (Arc::clone(&pause_ms), Arc::clone(&is_over));
        move || throttle(listener, behind_proxy, &pause_ms, &is_over)
    });
    cluster.start_with(3, cluster.config(3).listen(behind_proxy));
    (1..=2).for_each(|id| cluster.start(id));
    cluster.settle();

    eventually("retention leaves the slow node behind", || {
        // What the node itself sends is not throttled, so it must not lead.
        if cluster.leader() == 3 {
            cluster.operator().transfer(Some(1)).ok()?;
        }
        let began = Instant::now();
        cluster.fill(4);
        // However slow the others are on this machine, it gets a third of their rate at most.
        let step_ms = began.elapsed().as_millis() as u64 * STEP / (4 * SEGMENT);
        pause_ms.store(LEAST_PAUSE_MS.max(3 * step_ms), Ordering::Relaxed);
        let [leader, slow] = [cluster.leader(), 3].map(|id| cluster.nodes[&id].store().stats());
        (leader.min_offset.0 > slow.written.0 + 10 * SEGMENT).then_some(())
    });
    pause_ms.store(LEAST_PAUSE_MS, Ordering::Relaxed);
    cluster.close_and_verify();
    is_over.store(true, Ordering::Relaxed);
    proxy.join().unwrap();
}

#[test]
fn a_node_whose_disk_is_full_stops_and_no_ticket_waits_for_it() {
    let mut cluster = Cluster::of_three();
    cluster.settle();
    let (leader, full) = (cluster.leader(), cluster.follower());
    let other = 6 - leader - full;
    cluster.kill(full);
    let roomy = cluster.options.clone();
    cluster.options = roomy.clone().min_free_bytes(u64::MAX);
    cluster.start(full);
    cluster.options = roomy;
    cluster.kill(other);

    let store = cluster.nodes[&leader].store();
    let refused =
        (0..100).find_map(|_| store.append(Message::new("t", &[b'x'; 9000])).and_then(|it| it.wait()).err());
    assert!(matches!(refused.unwrap().kind(), ErrorKind::NotLeader | ErrorKind::OutcomeUnknown));
    let stopped = eventually("it stops", || {
        cluster.nodes[&full]
            .wait_for_leader(Duration::ZERO)
            .err()
            .filter(|it| it.kind() != ErrorKind::NotLeader)
    });
    assert!(stopped.to_string().contains("no space left"), "{stopped}");
    assert!(cluster.nodes.remove(&full).unwrap().close().is_err());

    cluster.start(full);
    cluster.start(other);
    cluster.put("there is room again");
    cluster.close_and_verify();
}

#[test]
fn no_position_is_saved_in_one_nodes_directory_alone() {
    let cluster = Cluster::of_three();
    cluster.put("read");
    let copy = Store::open_read_only(cluster.dir(cluster.leader()), cluster.options.clone()).unwrap();
    assert_eq!(copy.save_position("g", "t", 0, QueueOffset(0)).unwrap_err().kind(), ErrorKind::Unsupported);
    assert_eq!(copy.position("g", "t", 0).unwrap(), None);
}

#[test]
fn closing_the_leader_hands_over_and_fails_no_ticket() {
    let mut cluster = Cluster::steady();
    cluster.settle();
    let leader = cluster.nodes.remove(&cluster.leader()).unwrap();
    let tickets: Vec<_> =
        (0..50).map(|_| leader.store().append(Message::new("t", "sent")).unwrap()).collect();
    leader.close().unwrap();
    assert!(cluster.nodes.values().any(|node| node.wait_for_leader(Duration::ZERO).is_ok()));
    tickets.into_iter().for_each(|ticket| _ = ticket.wait().unwrap());
    assert_eq!(leader.store().append(Message::new("t", "late")).unwrap_err().kind(), ErrorKind::Closed);
    assert_eq!(cluster.put("after").queue_offset, Some(QueueOffset(50)));
}
