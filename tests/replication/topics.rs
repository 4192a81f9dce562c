//! Thinning and erasure, which each node does for itself.

use std::time::Duration;

use uringlog::{Message, TopicSettings};

use crate::cluster::*;
use crate::common::{files_with, log_space};

fn await_bodies(cluster: &Cluster, expected: &[&str]) {
    for node in cluster.nodes.values() {
        eventually("a node has just what is live", || (bodies(node.store()) == expected).then_some(()));
    }
}

#[test]
fn every_node_thins_and_one_that_was_away_or_is_new_gets_what_is_left() {
    let mut cluster = Cluster::of_three();
    let brief = TopicSettings::default().retention_age(Duration::from_millis(200));
    cluster.on_leader(|store| store.set_topic("clicks", brief));
    let [away, emptied] = [cluster.follower(), cluster.leader()];
    let kept = ["a", "b", "c", "d"];
    for body in kept {
        cluster.put(body);
        for _ in 0..40 {
            cluster.on_leader(|store| store.append(Message::new("clicks", &[b'x'; 9000]))?.wait());
        }
        if body == "a" {
            cluster.kill(away);
        }
    }
    let await_thinning = |cluster: &Cluster| {
        for &id in cluster.nodes.keys() {
            eventually("a node thins", || (log_space(&cluster.dir(id)) < 10 * SEGMENT).then_some(()));
        }
        await_bodies(cluster, &kept);
    };
    await_thinning(&cluster);
    cluster.start(away);
    await_thinning(&cluster);

    cluster.kill(emptied);
    std::fs::remove_dir_all(cluster.dir(emptied)).unwrap();
    cluster.start(emptied);
    await_thinning(&cluster);
    assert!(cluster.nodes.values().all(|node| node.store().topic_settings("clicks").unwrap() == brief));
    cluster.put("e");
    await_bodies(&cluster, &["a", "b", "c", "d", "e"]);
    cluster.close_and_verify_each();
}

#[test]
fn every_node_erases_and_the_status_shows_which_have_yet_to() {
    let mut cluster = Cluster::of_three();
    cluster.put("a");
    cluster.on_leader(|store| store.append(Message::new("people", "SECRET"))?.wait());
    cluster.settle();
    let away = cluster.follower();
    cluster.kill(away);
    cluster.on_leader(|store| store.erase_topic("people"));
    let pending = |cluster: &Cluster| -> Vec<u64> {
        let members = cluster.nodes[&cluster.leader()].status().members;
        members.iter().filter(|member| member.pending_erasures > 0).map(|member| member.id).collect()
    };
    let keepers = |cluster: &Cluster| -> Vec<u64> {
        (1..=3).filter(|&id| !files_with(&cluster.dir(id), "SECRET").is_empty()).collect()
    };
    eventually("only the absent node has yet to", || (pending(&cluster) == [away]).then_some(()));
    assert_eq!(keepers(&cluster), [away]);

    cluster.start(away);
    eventually("all have erased", || pending(&cluster).is_empty().then_some(()));
    assert_eq!(keepers(&cluster), [0; 0]);
    cluster.put("b");
    await_bodies(&cluster, &["a", "b"]);
    cluster.close_and_verify_each();
}
