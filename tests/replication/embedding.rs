//! The calls by which a program follows the lead.

use std::collections::BTreeMap;
use std::time::Duration;

use futures_lite::future::block_on;
use uringlog::{ErrorKind, Message, Start};

use crate::cluster::*;

#[test]
fn after_a_barrier_every_node_reads_all_that_was_acknowledged() {
    let cluster = Cluster::of_three();
    for count in 1..=30 {
        let receipt = cluster.put(&count.to_string());
        let node = &cluster.nodes[&(count % 3 + 1)];
        let end = if count % 2 == 0 {
            node.read_barrier(PATIENCE)
        } else {
            block_on(node.read_barrier_async(PATIENCE))
        };
        assert!(end.unwrap() >= receipt.end);
        assert_eq!(bodies(node.store()).len(), count as usize);
    }
}

#[test]
fn a_leader_that_has_lost_its_majority_passes_no_barrier() {
    let mut cluster = Cluster::of_three();
    let leader = cluster.leader();
    (1..=3).filter(|&id| id != leader).for_each(|id| cluster.kill(id));
    let node = &cluster.nodes[&leader];
    assert_eq!(node.read_barrier(Duration::from_millis(500)).unwrap_err().kind(), ErrorKind::NotLeader);
    node.close().unwrap();
    assert_eq!(node.read_barrier(PATIENCE).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_change_of_the_lead_is_seen_even_if_it_has_changed_back() {
    let cluster = Cluster::steady();
    cluster.settle();
    let (leader, other) = (cluster.leader(), cluster.follower());
    let node = &cluster.nodes[&leader];
    let before = node.leadership();
    assert_eq!(
        (before.leader, node.wait_for_change(before, Duration::ZERO).unwrap()),
        (Some(leader), before)
    );
    std::thread::scope(|scope| {
        let waiting = scope.spawn(|| block_on(node.wait_for_change_async(before)).unwrap());
        eventually("the other leads", || cluster.operator().transfer(Some(other)).ok());
        assert_ne!(waiting.join().unwrap(), before);
    });
    eventually("the first leads", || cluster.operator().transfer(Some(leader)).ok());
    let mut now = node.wait_for_change(before, PATIENCE).unwrap();
    while now.leader != Some(leader) {
        now = node.wait_for_change(now, PATIENCE).unwrap();
    }
    assert!(now.term > before.term);
    node.close().unwrap();
    assert_eq!(node.wait_for_change(node.leadership(), PATIENCE).unwrap_err().kind(), ErrorKind::Closed);
}

#[test]
fn a_conditional_position_fences_a_worker_that_has_slept_through_a_change_of_the_lead() {
    let cluster = Cluster::steady();
    cluster.put("input");
    cluster.settle();
    let workers = cluster.nodes.iter().map(|(&id, node)| {
        let mut input = node.store().subscribe_group("workers", "t", Start::Earliest).unwrap();
        input.next_timeout(PATIENCE).unwrap().unwrap();
        (id, input)
    });
    let workers = BTreeMap::from_iter(workers);
    let process = |id: u64| {
        cluster.nodes[&id]
            .store()
            .append_atomic(&[Message::new("out", "output")], &workers[&id].positions("workers"))?
            .wait()
    };
    let (first, second) = (cluster.leader(), cluster.follower());
    for (leader, outcome) in [(second, Ok(())), (first, Err(ErrorKind::Conflict))] {
        eventually("the lead moves", || cluster.operator().transfer(Some(leader)).ok());
        assert_eq!(cluster.leader(), leader);
        assert_eq!(process(first + second - leader).unwrap_err().kind(), ErrorKind::NotLeader);
        assert_eq!(process(leader).map(drop).map_err(|error| error.kind()), outcome);
    }
    assert_eq!(bodies(cluster.nodes[&first].store()), ["input", "output"]);
}
