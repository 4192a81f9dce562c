//! Nodes whose files have been damaged.

use std::fs;
use std::os::unix::fs::{FileExt, MetadataExt};
use std::path::Path;
use std::time::Duration;

use uringlog::{ErrorKind, Message, QueueOffset, Receipt, Replica, Start, Store, TopicSettings};

use crate::cluster::*;

fn flip(path: &Path, position: u64) {
    let file = fs::OpenOptions::new().read(true).write(true).open(path).unwrap();
    let mut byte = [0];
    file.read_exact_at(&mut byte, position).unwrap();
    file.write_all_at(&[byte[0] ^ 4], position).unwrap();
}

fn damage(cluster: &Cluster, id: u64, receipt: Receipt, at: u64) {
    let offset = receipt.offset.0 + at;
    flip(&cluster.dir(id).join(format!("commitlog/{:020}", offset - offset % SEGMENT)), offset % SEGMENT);
}

fn has_no_leader(cluster: &Cluster, id: u64) -> bool {
    cluster.nodes[&id]
        .wait_for_leader(Duration::from_secs(2))
        .is_err_and(|error| error.kind() == ErrorKind::NotLeader)
}

#[test]
fn each_node_has_damage_of_its_own_and_all_are_mended_while_they_run() {
    let cluster = Cluster::of_three();
    let receipts = ["first", "second", "third"].map(|body| cluster.put(body));
    cluster.fill(2);
    cluster.settle();
    // In its length, its magic number and its body.
    for ((id, receipt), at) in (1..).zip(receipts).zip([3, 5, 90]) {
        damage(&cluster, id, receipt, at);
    }
    cluster.close_and_verify();
}

#[test]
fn a_leader_mends_what_a_wiped_node_needs() {
    let mut cluster = Cluster::of_three();
    let receipt = cluster.put("to be damaged");
    cluster.fill(2);
    cluster.settle();
    let wiped = cluster.follower();
    cluster.kill(wiped);
    fs::remove_dir_all(cluster.dir(wiped)).unwrap();
    damage(&cluster, cluster.leader(), receipt, 90);
    cluster.start(wiped);
    cluster.close_and_verify();
}

#[test]
fn damage_that_every_node_has_is_reported_and_left_alone() {
    let cluster = Cluster::of_three();
    let receipt = cluster.put("lost");
    cluster.put("kept");
    cluster.settle();
    (1..=3).for_each(|id| damage(&cluster, id, receipt, 90));
    (1..=3).for_each(|id| cluster.await_problem(id, &format!("at log offset {}", receipt.offset)));
    let mut reader = cluster.nodes[&1].store().reader("t", 0, Start::Earliest).unwrap();
    assert_eq!(reader.try_next().unwrap_err().kind(), ErrorKind::Damaged);
    cluster.put("the cluster goes on");
}

/// Appends messages that stay, with others between them that expire at this age. Returns the receipts of both.
fn append_mixed(cluster: &Cluster, age: Duration) -> (Vec<Receipt>, Vec<Receipt>) {
    cluster.on_leader(|store| store.set_topic("clicks", TopicSettings::default().retention_age(age)));
    let click = || cluster.on_leader(|store| store.append(Message::new("clicks", &[b'x'; 9000]))?.wait());
    let round = |number| (cluster.put(&format!("kept {number}")), [click(), click(), click()]);
    let (kept, clicks): (Vec<_>, Vec<_>) = (0..12).map(round).unzip();
    (kept, clicks.concat())
}

fn await_thinned_and_sound(cluster: &Cluster) {
    for &id in cluster.nodes.keys() {
        let first = cluster.dir(id).join("commitlog/00000000000000000000");
        eventually("a node has thinned", || {
            (first.metadata().ok()?.blocks() * 512 < SEGMENT / 2).then_some(())
        });
        eventually("it is sound", || {
            let found = Store::verify(cluster.dir(id), cluster.options.clone(), |_, _| {}).ok()?;
            found.problems.is_empty().then_some(())
        });
        eventually("it has all that stays", || {
            let kept = bodies(cluster.nodes[&id].store()).into_iter().filter(|body| body.starts_with("kept"));
            (kept.count() == 12).then_some(())
        });
    }
}

#[test]
fn a_damaged_record_that_the_others_have_thinned_away_is_given_up() {
    let mut cluster = Cluster::of_three();
    let (_, clicks) = append_mixed(&cluster, Duration::from_secs(3600));
    cluster.settle();
    let away = cluster.follower();
    cluster.kill(away);
    // In the middle of what becomes a filler, and at the end of a segment.
    let last = clicks.iter().rfind(|click| click.end.0 < SEGMENT).unwrap();
    [clicks[1], *last].into_iter().for_each(|click| damage(&cluster, away, click, 300));
    let brief = TopicSettings::default().retention_age(Duration::from_millis(1));
    cluster.on_leader(|store| store.set_topic("clicks", brief));
    await_thinned_and_sound(&cluster);
    cluster.start(away);
    await_thinned_and_sound(&cluster);
    cluster.close_and_verify_each();
}

#[test]
fn a_lost_block_of_a_thinned_segment_is_mended() {
    let cluster = Cluster::of_three();
    let (kept, _) = append_mixed(&cluster, Duration::from_millis(200));
    await_thinned_and_sound(&cluster);
    let id = cluster.follower();
    let first = cluster.dir(id).join("commitlog/00000000000000000000");
    let block = kept[1].offset.0 / 4096 * 4096;
    fs::OpenOptions::new().write(true).open(first).unwrap().write_all_at(&[0xAA; 4096], block).unwrap();
    eventually("it is mended", || {
        let found = Store::verify(cluster.dir(id), cluster.options.clone(), |_, _| {}).ok()?;
        found.problems.is_empty().then_some(())
    });
    assert_eq!(cluster.nodes[&id].store().read(kept[1].offset).unwrap().body(), b"kept 1");
    cluster.close_and_verify_each();
}

/// Two nodes have a message, and one of them is spoiled while all are down.
fn check_waits_for_the_sound_copy(spoil: impl Fn(&Cluster, u64, Receipt)) {
    let mut cluster = Cluster::of_three();
    cluster.fill(2);
    cluster.settle();
    let stale = cluster.follower();
    cluster.kill(stale);
    let receipt = cluster.put("on two nodes");
    let (sound, spoiled) = (cluster.leader(), cluster.follower());
    cluster.kill(sound);
    cluster.kill(spoiled);
    spoil(&cluster, spoiled, receipt);
    cluster.start(spoiled);
    cluster.start(stale);
    assert!(has_no_leader(&cluster, stale));

    // What it has lost is remembered.
    cluster.kill(spoiled);
    cluster.start(spoiled);
    assert!(has_no_leader(&cluster, stale));
    cluster.start(sound);
    cluster.settle();
    assert_eq!(bodies(cluster.nodes[&spoiled].store()).last().unwrap(), "on two nodes");
    eventually("what was set aside is deleted", || {
        let mut names =
            fs::read_dir(cluster.dir(spoiled).join("commitlog")).unwrap().map(|it| it.unwrap().file_name());
        names.all(|name| name.len() == 20).then_some(())
    });
    cluster.close_and_verify();
}

#[test]
fn a_node_whose_last_seal_is_damaged_waits_for_the_sound_copy() {
    check_waits_for_the_sound_copy(|cluster, id, receipt| {
        damage(cluster, id, receipt, receipt.end.0 - receipt.offset.0 + 100);
    });
}

#[test]
fn a_node_that_has_lost_its_last_segment_waits_for_the_sound_copy() {
    check_waits_for_the_sound_copy(|cluster, id, receipt| {
        let start = receipt.offset.0 / SEGMENT * SEGMENT;
        fs::remove_file(cluster.dir(id).join(format!("commitlog/{start:020}"))).unwrap();
    });
}

#[test]
fn a_node_that_has_lost_its_vote_waits_for_the_sound_copy() {
    check_waits_for_the_sound_copy(|cluster, id, _| {
        (0..2).for_each(|copy| flip(&cluster.dir(id).join(format!("uringlog.replica.{copy}")), 30));
    });
}

#[test]
fn a_node_whose_vote_has_been_deleted_waits_for_the_sound_copy() {
    check_waits_for_the_sound_copy(|cluster, id, _| {
        (0..2).for_each(|copy| {
            fs::remove_file(cluster.dir(id).join(format!("uringlog.replica.{copy}"))).unwrap()
        });
    });
}

#[test]
fn a_crash_at_the_first_start_leaves_a_node_that_can_found_its_cluster() {
    let cluster = Cluster::new(&[1, 2, 3]);
    Store::open(cluster.dir(1), cluster.options.clone())
        .unwrap()
        .append(Message::new("t", "old"))
        .unwrap()
        .wait()
        .unwrap();
    drop(Replica::open(cluster.dir(1), cluster.options.clone()).unwrap());
    fs::remove_file(cluster.dir(1).join("uringlog.replica.0")).unwrap();
    let cluster = cluster.started();
    cluster.settle();
    assert_eq!(bodies(cluster.nodes[&3].store()), ["old"]);
}

#[test]
fn one_damaged_copy_of_the_vote_loses_nothing() {
    let mut cluster = Cluster::of_three();
    cluster.put("kept");
    for copy in 0..2 {
        let term = cluster.nodes[&1].status().term;
        (1..=3).for_each(|id| cluster.kill(id));
        flip(&cluster.dir(1).join(format!("uringlog.replica.{copy}")), 30);
        cluster.start(1);
        eventually("it has its term", || (cluster.nodes[&1].status().term >= term).then_some(()));
        cluster.start(2);
        cluster.put(&format!("with two nodes, {copy}"));
        cluster.start(3);
        cluster.settle();
    }
}

#[test]
fn a_log_that_was_set_aside_is_not_lost_if_the_cluster_is() {
    let mut cluster = Cluster::new(&[1, 2, 3]);
    cluster.options = cluster.options.retention_bytes(2 * SEGMENT);
    let mut cluster = cluster.started();
    let append_quiet =
        |store: &Store, number| store.append(Message::new("quiet", "expires").numbered("p", number))?.wait();
    cluster.on_leader(|store| append_quiet(store, 0));
    cluster.fill(4);
    eventually("the first expires", || (cluster.nodes[&1].store().stats().min_offset.0 > 0).then_some(()));
    cluster.put("survives");
    cluster.settle();
    (1..=3).for_each(|id| cluster.kill(id));
    (0..2).for_each(|copy| flip(&cluster.dir(1).join(format!("uringlog.replica.{copy}")), 30));
    (2..=3).for_each(|id| fs::remove_dir_all(cluster.dir(id)).unwrap());
    (1..=3).for_each(|id| cluster.start(id));
    assert!((1..=2).all(|id| has_no_leader(&cluster, id)));
    cluster.nodes.clear();
    Replica::detach(cluster.dir(1), cluster.options.clone()).unwrap();
    let store = Store::open(cluster.dir(1), cluster.options.clone()).unwrap();
    assert_eq!(bodies(&store).last().unwrap(), "survives");
    assert_eq!(append_quiet(&store, 1).unwrap().queue_offset, Some(QueueOffset(1)));
}

#[test]
fn a_damaged_node_without_others_keeps_its_files_and_says_why() {
    let mut cluster = Cluster::new(&[1]).started();
    let receipt = cluster.put("damaged");
    cluster.kill(1);
    damage(&cluster, 1, receipt, receipt.end.0 - receipt.offset.0 + 100);
    let error =
        uringlog::replication::Node::start(cluster.dir(1), cluster.options.clone(), cluster.config(1));
    assert_eq!(error.unwrap_err().kind(), ErrorKind::Damaged);
    assert!(cluster.dir(1).join(format!("commitlog/{:020}", 0)).exists());
}
