//! No message is out of its consumers' reach after a topic has changed, or under retention by consumption.

use serde_json::Value;
use tempfile::tempdir;

use crate::admin::create;
use crate::common::{assert_fails, lines, run};
use crate::frame::Frame;
use crate::harness::*;

fn read_queues(client: &mut Client, topic: &str) -> u64 {
    let route: Value = serde_json::from_slice(&client.ok(Frame::new(105).with("topic", topic)).body).unwrap();
    route["queueDatas"][0]["readQueueNums"].as_u64().unwrap()
}

fn position(client: &mut Client) -> i64 {
    client.ok(about_queue(14, "t")).text("offset").unwrap().parse().unwrap()
}

#[test]
fn a_new_group_gets_all_of_a_topic_that_was_made_anew() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    client.ok(send("t", "old"));
    client.ok(Frame::new(215).with("topic", "t"));
    client.ok(send("t", "first"));
    assert_eq!(position(&mut client), 1);
    drop(server);

    let server = Server::start(dir.path(), "");
    assert_eq!(position(&mut server.connect()), 1);
    assert!(holds(&server.connect().ok(pull("t", 1, 0)), "first"));
}

#[test]
fn queues_are_cut_only_when_every_group_has_read_them() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    let commit = |group: &str, queue: u32, offset: u32| {
        about_queue(15, "t").with("consumerGroup", group).with("queueId", queue).with("commitOffset", offset)
    };
    client.ok(send("t", "a").with("queueId", 7));
    client.refused(create("t", 4), 1, "queue 7 of topic t has messages that no group has read");
    client.ok(commit("fast", 7, 1));
    client.ok(commit("slow", 0, 0));
    client.refused(create("t", 4), 1, "group slow has not read");
    client.ok(commit("slow", 7, 1));
    client.ok(create("t", 4));
    server.terminate();
    assert!(server.ended_well());

    let server = Server::start(dir.path(), "");
    assert_eq!(read_queues(&mut server.connect(), "t"), 4);
}

#[test]
fn a_queue_that_gets_a_message_after_a_cut_is_read_again() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--retry-delays 2s");
    let mut client = server.connect();
    let to_queue_5 =
        |topic: &str, properties: &str| send(topic, "a").with("queueId", 5).with("properties", properties);
    client.ok(create("%RETRY%g", 8));
    let failed = offset_of(&client.ok(send("t", "failed")));
    let prepared = offset_of(&client.ok(to_queue_5("undecided", "TRAN_MSG\x01true\x02PGROUP\x01p")));
    client.ok(create("undecided", 2));
    (0..20).for_each(|_| drop(client.ok(send_back(failed, "g", 1))));
    // On a slow host the messages may arrive first, and the cut is then refused.
    client.call(create("%RETRY%g", 1));
    client.ok(to_queue_5("timed", "TIMER_DELAY_MS\x012000"));
    client.call(create("timed", 2));

    client.ok(Frame::new(37)
        .with("commitLogOffset", prepared)
        .with("commitOrRollback", 8)
        .with("producerGroup", "p"));
    assert_eq!(read_queues(&mut client, "undecided"), 6);
    eventually(|| read_queues(&mut client, "timed") >= 6);
    eventually(|| {
        let queues = 0..read_queues(&mut client, "%RETRY%g");
        let ends = queues.map(|queue| client.ok(about_queue(30, "%RETRY%g").with("queueId", queue)));
        ends.map(|end| end.text("offset").unwrap().parse::<u32>().unwrap()).sum::<u32>() == 20
    });

    client.ok(create("lopsided", 8).with("readQueueNums", 2));
    client.ok(to_queue_5("lopsided", ""));
    assert_eq!(read_queues(&mut client, "lopsided"), 6);
    drop(server);
    lines(run(dir.path(), "put store --topic t --queue 11", "from another writer\n"));
    let server = Server::start(dir.path(), "");
    assert_eq!(read_queues(&mut server.connect(), "t"), 12);
}

#[test]
fn retention_by_consumption_refuses_a_broadcaster_and_knows_a_group_from_its_first_pull() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--retention-consumed");
    let mut client = server.connect();
    client.ok(send("t", "a"));
    client.refused(subscribe("t", "BROADCASTING"), 16, "broadcasting");
    client.refused(pull("t", 0, 0), 16, "broadcasting");

    client.ok(subscribe("t", "CLUSTERING"));
    client.ok(pull("t", 0, 0));
    client.ok(pull("t", 0, 0).with("consumerGroup", "TOOLS_CONSUMER"));
    client.ok(pull("t", 0, 0).with("consumerGroup", "no_heartbeat"));
    let groups = &lines(run(dir.path(), "stat store --json", ""))[0]["groups"];
    assert_eq!(
        Vec::from_iter(groups.as_array().unwrap().iter().map(|it| &it["group"])),
        ["g", "no_heartbeat"]
    );
}

#[test]
fn an_overtaken_pull_is_logged_even_if_its_group_has_no_position() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--retention-size 16MiB --flush none");
    let mut client = server.connect();
    (0..16).for_each(|_| drop(client.ok(send("t", vec![7; 3 << 20]))));
    eventually(|| client.call(pull("t", 0, 0)).code == 21);
    server.says("group g was at 0, which queue t/0 no longer has");
}

#[test]
fn seek_is_refused_beside_a_server_and_a_position_from_another_process_is_served() {
    let dir = tempdir().unwrap();
    let seek = || run(dir.path(), "seek store --group g --topic t --to earliest", "");
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    (0..5).for_each(|_| drop(client.ok(send("t", "a"))));
    client.ok(about_queue(15, "t").with("commitOffset", 2));
    assert_fails(seek(), 1, "a server is running");
    eventually(|| lines(run(dir.path(), "stat store --json", ""))[0]["groups"][0]["position"] == 2);

    lines(run(dir.path(), "get store --topic t --queue 0 --group g --count 2", ""));
    eventually(|| position(&mut client) == 4);
    drop(server);
    eventually(|| seek().status.success());
    let server = Server::start(dir.path(), "");
    assert_eq!(position(&mut server.connect()), 0);
}
