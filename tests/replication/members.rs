//! Forming a cluster, and changing who is in it.

use std::fs;
use std::time::Duration;

use uringlog::replication::{Config, Node, Role};
use uringlog::{ErrorKind, Message, QueueOffset, Replica, Start, Store};

use crate::cluster::*;

fn lone_store(cluster: &Cluster, id: u64) {
    let store = Store::open(cluster.dir(id), cluster.options.clone()).unwrap();
    for _ in 0..20 {
        drop(store.append(Message::new("t", &[b'o'; 9000]).key("old")).unwrap());
    }
    store.save_position("g", "t", 0, QueueOffset(5)).unwrap();
}

fn failure(node: &Node) -> String {
    let failed = |error: &uringlog::Error| error.kind() == ErrorKind::Failed;
    eventually("the node fails", || node.wait_for_leader(Duration::ZERO).err().filter(failed)).to_string()
}

#[test]
fn a_cluster_forms_only_once_every_node_has_said_that_it_has_none() {
    let mut cluster = Cluster::new(&[1, 2, 3]);
    cluster.start(1);
    cluster.start(2);
    let error = cluster.nodes[&1].wait_for_leader(Duration::from_secs(1)).unwrap_err();
    assert!(error.to_string().contains(&cluster.address(3)), "{error}");
    assert_eq!(cluster.nodes[&1].status().role, Role::Joining);
    cluster.start(3);
    cluster.put("first");
    assert!(cluster.operator().status().unwrap().members.iter().all(|member| member.is_voter));
    cluster.close_and_verify();
}

#[test]
fn each_node_in_turn_is_wiped_and_catches_up() {
    let mut cluster = Cluster::of_three();
    for id in 1..=3 {
        cluster.put(&format!("before {id}"));
        cluster.kill(id);
        fs::remove_dir_all(cluster.dir(id)).unwrap();
        cluster.start(id);
        cluster.put(&format!("after {id}"));
        cluster.settle();
    }
    assert_eq!(bodies(cluster.nodes[&1].store()).len(), 6);
    cluster.close_and_verify();
}

#[test]
fn a_wiped_node_helps_elect_no_node_that_lacks_a_message() {
    let mut cluster = Cluster::of_three();
    let stale = cluster.follower();
    cluster.kill(stale);
    cluster.put("on two nodes");
    let (leader, wiped) = (cluster.leader(), cluster.follower());
    cluster.kill(leader);
    cluster.kill(wiped);
    fs::remove_dir_all(cluster.dir(wiped)).unwrap();
    cluster.start(wiped);
    cluster.start(stale);
    assert_eq!(
        cluster.nodes[&stale].wait_for_leader(Duration::from_secs(3)).unwrap_err().kind(),
        ErrorKind::NotLeader
    );
    cluster.start(leader);
    cluster.settle();
    assert_eq!(bodies(cluster.nodes[&wiped].store()), ["on two nodes"]);
}

#[test]
fn a_wiped_node_whose_peers_name_only_itself_is_called_back_to_its_cluster() {
    let mut cluster = Cluster::of_three();
    cluster.put("before");
    cluster.settle();
    cluster.kill(1);
    fs::remove_dir_all(cluster.dir(1)).unwrap();
    // It founds a cluster if nobody has called within one election timeout, and this machine may be slow.
    cluster
        .start_with(1, Config::new(1, [(1, cluster.address(1))]).election_timeout(Duration::from_secs(10)));
    cluster.settle();
    assert_eq!(bodies(cluster.nodes[&1].store()), ["before"]);
    cluster.await_problem(1, "--peers name too few");
}

#[test]
fn the_status_names_settings_that_differ() {
    let mut cluster = Cluster::steady();
    let odd = cluster.follower();
    cluster.kill(odd);
    cluster.options = cluster.options.retention_bytes(99 * SEGMENT);
    cluster.start(odd);
    // The lead can be handed to a node that has only just started.
    cluster.operator().transfer(Some(odd)).unwrap();
    cluster.await_problem(cluster.follower(), &format!("differs from node {odd} in --retention-size"));
}

#[test]
fn a_lone_store_becomes_the_first_node() {
    let cluster = Cluster::new(&[1, 2, 3]);
    lone_store(&cluster, 2);
    let mut cluster = cluster.started();
    cluster.settle();
    cluster.kill(2);
    assert_eq!(cluster.put("new").queue_offset, Some(QueueOffset(20)));
    let store = cluster.nodes[&cluster.leader()].store();
    assert_eq!(store.find("t", "old", .., 99).unwrap().len(), 20);
    assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(5)));
    cluster.close_and_verify();
}

#[test]
fn a_cluster_grows_from_one_node_and_shrinks_again() {
    let cluster = Cluster::patient(&[1]);
    lone_store(&cluster, 1);
    let mut cluster = cluster.started();
    let refusal = cluster.operator().add(2, &cluster.address(2)).unwrap_err();
    assert!(
        refusal.kind() == ErrorKind::InvalidInput && refusal.to_string().contains("--peers"),
        "{refusal}"
    );
    cluster.peers.push(2);
    cluster.kill(1);
    cluster.start(1);
    for id in [2, 3] {
        cluster.peers = (1..=id).collect();
        cluster.start(id);
        let hint = format!("cluster add {id}=");
        eventually("it asks to be added", || {
            cluster.nodes[&id].status().problem.filter(|it| it.contains(&hint))
        });
        eventually("it is added", || cluster.operator().add(id, &cluster.address(id)).ok());
        cluster.put(&format!("with {id}"));
        cluster.settle();
    }
    let operator = cluster.operator();
    for error in [
        operator.add(3, "127.0.0.1:1"),
        operator.add(0, "a:1"),
        operator.remove(9),
        operator.transfer(Some(9)),
    ] {
        assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let leader = cluster.leader();
    operator.remove(leader).unwrap();
    cluster.nodes.remove(&leader);
    assert_eq!(cluster.put("without the first").queue_offset, Some(QueueOffset(22)));
    assert_eq!(cluster.operator().status().unwrap().members.len(), 2);
    cluster.close_and_verify();
}

#[test]
fn a_survivor_is_detached_and_founds_a_new_cluster() {
    let mut cluster = Cluster::of_three();
    cluster.put("survives");
    cluster.settle();
    cluster.nodes.clear();
    [1, 3].into_iter().for_each(|id| fs::remove_dir_all(cluster.dir(id)).unwrap());
    Replica::detach(cluster.dir(2), cluster.options.clone()).unwrap();
    let cluster = cluster.started();
    cluster.put("goes on");
    cluster.settle();
    assert_eq!(bodies(cluster.nodes[&3].store()), ["survives", "goes on"]);
    cluster.close_and_verify();
}

#[test]
fn a_directory_that_does_not_fit_the_cluster_is_refused_and_kept() {
    let mut cluster = Cluster::of_three();
    cluster.kill(3);
    let error =
        Node::start(cluster.dir(3), cluster.options.clone(), Config::new(4, [(4, cluster.address(4))]))
            .unwrap_err();
    assert!(error.to_string().contains("belongs to node 3"), "{error}");

    fs::remove_dir_all(cluster.dir(3)).unwrap();
    let node =
        Node::start(cluster.dir(3), cluster.options.clone().segment_size(2 * SEGMENT), cluster.config(3))
            .unwrap();
    assert!(failure(&node).contains("the same size"));
    assert!(node.close().is_err());

    fs::remove_dir_all(cluster.dir(3)).unwrap();
    lone_store(&cluster, 3);
    cluster.start(3);
    assert!(failure(&cluster.nodes[&3]).contains("only an empty directory"));
    assert_eq!(bodies(cluster.nodes.remove(&3).unwrap().store()).len(), 20);
    cluster.put("the others go on");
}

#[test]
fn bad_settings_are_named_before_anything_is_made() {
    let cluster = Cluster::new(&[]);
    let cases = [
        (Config::new(1, [(2, "a:1")]), "include this node"),
        (Config::new(1, [(1, "a:1"), (1, "b:1")]), "twice"),
        (Config::new(1, [(1, "a:1"), (2, "a:1")]), "twice"),
        (Config::new(0, [(0, "a:1")]), "above 0"),
        (Config::new(1, [(1, "a")]), "HOST:PORT"),
        (Config::new(1, [(1, "0.0.0.0:1")]), "others can reach"),
        (Config::new(1, [(1, "a:1")]).election_timeout(Duration::ZERO), "election timeout"),
    ];
    for (config, text) in cases {
        let error = Node::start(cluster.dir(1), cluster.options.clone(), config).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(text), "{error}");
    }
    let config = Config::new(1, [(1, cluster.address(1))]);
    let error = Node::start(cluster.dir(1), cluster.options.clone().flush(uringlog::Flush::None), config)
        .unwrap_err();
    assert!(error.to_string().contains("group-commit") && !cluster.dir(1).exists());
}

#[test]
fn a_lone_store_founds_the_cluster_although_its_first_start_as_a_node_was_cut_short() {
    let cluster = Cluster::new(&[1, 2, 3]);
    lone_store(&cluster, 2);
    fs::write(cluster.dir(2).join("uringlog.replica.1"), []).unwrap();
    let cluster = cluster.started();
    let store = cluster.nodes[&cluster.leader()].store();
    assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(5)));
    assert_eq!(store.reader("t", 0, Start::Earliest).unwrap().bounds().unwrap().end, QueueOffset(20));
}

fn lag(cluster: &Cluster, leader: u64, id: u64) -> Option<u64> {
    cluster.nodes[&leader].status().members.into_iter().find(|member| member.id == id)?.lag_bytes
}

#[test]
fn a_node_that_is_joining_lacks_the_whole_log() {
    let mut cluster = Cluster::steady();
    cluster.fill(2);
    cluster.peers.push(4);
    // Once refused, it waits long before it asks again. Until then it answers nothing but reports.
    cluster.start_with(4, cluster.config(4).election_timeout(Duration::from_secs(60)));
    eventually("it asks to be added", || {
        cluster.nodes[&4].status().problem.filter(|it| it.contains("cluster add 4="))
    });
    eventually("it is added", || cluster.operator().add(4, &cluster.address(4)).ok());
    let lacks = eventually("its lag shows", || lag(&cluster, cluster.leader(), 4));
    assert_eq!(cluster.nodes[&4].status().role, Role::Joining);
    assert!(lacks >= 2 * SEGMENT, "{lacks}");
}

#[test]
fn a_wiped_node_lacks_the_whole_log_while_it_waits_to_be_admitted() {
    let mut cluster = Cluster::steady();
    cluster.fill(2);
    cluster.settle();
    let (leader, wiped) = (cluster.leader(), cluster.follower());
    eventually("it is level", || lag(&cluster, leader, wiped).filter(|&lacks| lacks == 0));
    // Without the third node, no majority can admit it.
    cluster.kill(6 - leader - wiped);
    cluster.kill(wiped);
    fs::remove_dir_all(cluster.dir(wiped)).unwrap();
    cluster.start(wiped);
    eventually("its lag shows", || lag(&cluster, leader, wiped).filter(|&lacks| lacks >= 2 * SEGMENT));
    assert_eq!(cluster.nodes[&wiped].status().role, Role::Joining);
}
