//! Forming a group, and changing who is in it.

use std::fs;
use std::time::Duration;

use uringlog::replication::{Config, Node, Role};
use uringlog::{ErrorKind, Message, QueueOffset, Replica, Store};

use crate::group::*;

fn lone_store(group: &Group, id: u64) {
    let store = Store::open(group.dir(id), group.options.clone()).unwrap();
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
fn a_group_forms_only_once_every_node_has_said_that_it_has_none() {
    let mut group = Group::new(&[1, 2, 3]);
    group.start(1);
    group.start(2);
    let error = group.nodes[&1].wait_for_leader(Duration::from_secs(1)).unwrap_err();
    assert!(error.to_string().contains(&group.address(3)), "{error}");
    assert_eq!(group.nodes[&1].status().role, Role::Joining);
    group.start(3);
    group.put("first");
    assert!(group.operator().status().unwrap().members.iter().all(|member| member.is_voter));
    group.close_and_verify();
}

#[test]
fn each_node_in_turn_is_wiped_and_catches_up() {
    let mut group = Group::of_three();
    for id in 1..=3 {
        group.put(&format!("before {id}"));
        group.kill(id);
        fs::remove_dir_all(group.dir(id)).unwrap();
        group.start(id);
        group.put(&format!("after {id}"));
        group.settle();
    }
    assert_eq!(bodies(group.nodes[&1].store()).len(), 6);
    group.close_and_verify();
}

#[test]
fn a_wiped_node_helps_elect_no_node_that_lacks_a_message() {
    let mut group = Group::of_three();
    let stale = group.follower();
    group.kill(stale);
    group.put("on two nodes");
    let (leader, wiped) = (group.leader(), group.follower());
    group.kill(leader);
    group.kill(wiped);
    fs::remove_dir_all(group.dir(wiped)).unwrap();
    group.start(wiped);
    group.start(stale);
    assert_eq!(
        group.nodes[&stale].wait_for_leader(Duration::from_secs(3)).unwrap_err().kind(),
        ErrorKind::NotLeader
    );
    group.start(leader);
    group.settle();
    assert_eq!(bodies(group.nodes[&wiped].store()), ["on two nodes"]);
}

#[test]
fn a_lone_store_becomes_the_first_node() {
    let group = Group::new(&[1, 2, 3]);
    lone_store(&group, 2);
    let mut group = group.started();
    group.settle();
    group.kill(2);
    assert_eq!(group.put("new").queue_offset, Some(QueueOffset(20)));
    let store = group.nodes[&group.leader()].store();
    assert_eq!(store.find("t", "old", .., 99).unwrap().len(), 20);
    assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(5)));
    group.close_and_verify();
}

#[test]
fn a_group_grows_from_one_node_and_shrinks_again() {
    let group = Group::new(&[1]);
    lone_store(&group, 1);
    let mut group = group.started();
    for id in [2, 3] {
        group.peers.push(id);
        group.start(id);
        let hint = format!("cluster add {id}=");
        eventually("it asks to be added", || {
            group.nodes[&id].status().problem.filter(|it| it.contains(&hint))
        });
        eventually("it is added", || group.operator().add(id, &group.address(id)).ok());
        group.put(&format!("with {id}"));
        group.settle();
    }
    let operator = group.operator();
    for error in [
        operator.add(3, "127.0.0.1:1"),
        operator.add(0, "a:1"),
        operator.remove(9),
        operator.transfer(Some(9)),
    ] {
        assert_eq!(error.unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    let leader = group.leader();
    operator.remove(leader).unwrap();
    group.nodes.remove(&leader);
    assert_eq!(group.put("without the first").queue_offset, Some(QueueOffset(22)));
    assert_eq!(group.operator().status().unwrap().members.len(), 2);
    group.close_and_verify();
}

#[test]
fn a_survivor_is_detached_and_founds_a_new_group() {
    let mut group = Group::of_three();
    group.put("survives");
    group.settle();
    group.nodes.clear();
    [1, 3].into_iter().for_each(|id| fs::remove_dir_all(group.dir(id)).unwrap());
    Replica::detach(group.dir(2), group.options.clone()).unwrap();
    let group = group.started();
    group.put("goes on");
    group.settle();
    assert_eq!(bodies(group.nodes[&3].store()), ["survives", "goes on"]);
    group.close_and_verify();
}

#[test]
fn a_directory_that_does_not_fit_the_group_is_refused_and_kept() {
    let mut group = Group::of_three();
    group.kill(3);
    let error = Node::start(group.dir(3), group.options.clone(), Config::new(4, [(4, group.address(4))]))
        .unwrap_err();
    assert!(error.to_string().contains("belongs to node 3"), "{error}");

    fs::remove_dir_all(group.dir(3)).unwrap();
    let node =
        Node::start(group.dir(3), group.options.clone().segment_size(2 * SEGMENT), group.config(3)).unwrap();
    assert!(failure(&node).contains("the same size"));
    assert!(node.close().is_err());

    fs::remove_dir_all(group.dir(3)).unwrap();
    lone_store(&group, 3);
    group.start(3);
    assert!(failure(&group.nodes[&3]).contains("only an empty directory"));
    assert_eq!(bodies(group.nodes.remove(&3).unwrap().store()).len(), 20);
    group.put("the others go on");
}

#[test]
fn bad_settings_are_named_before_anything_is_made() {
    let group = Group::new(&[]);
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
        let error = Node::start(group.dir(1), group.options.clone(), config).unwrap_err();
        assert!(error.kind() == ErrorKind::InvalidInput && error.to_string().contains(text), "{error}");
    }
    let config = Config::new(1, [(1, group.address(1))]);
    let error = Node::start(group.dir(1), group.options.clone().recycle(true), config).unwrap_err();
    assert!(error.to_string().contains("cannot recycle") && !group.dir(1).exists());
}
