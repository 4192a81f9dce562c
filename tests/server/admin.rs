//! What operators' tools ask for. scripts/interop runs `mqadmin` itself.

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::frame::Frame;
use crate::harness::*;

pub fn create(topic: &str, queues: u32) -> Frame {
    Frame::new(17)
        .with("topic", topic)
        .with("readQueueNums", queues)
        .with("writeQueueNums", queues)
        .with("perm", 6)
}

fn join(consume_type: &str) -> Frame {
    let subscriptions = json!([{"topic": "t", "subString": "*"}]);
    let group = json!({"groupName": "g", "consumeType": consume_type, "subscriptionDataSet": subscriptions});
    Frame::new(34).with_body(json!({"clientID": "c", "consumerDataSet": [group]}).to_string())
}

fn reset() -> Frame {
    Frame::new(222).with("group", "g").with("topic", "t").with("timestamp", 0).with("isForce", true)
}

fn with_lag_of_one(server: &Server) -> Client {
    let mut client = server.connect();
    client.ok(create("t", 1));
    (0..3).for_each(|_| _ = client.ok(send("t", "a")));
    client.ok(about_queue(15, "t").with("commitOffset", 2));
    client
}

#[test]
fn a_groups_lag_shows_and_a_live_push_consumer_is_told_of_a_reset() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut operator = with_lag_of_one(&server);
    let stats = operator.ok(Frame::new(208).with("consumerGroup", "g"));
    assert!(holds(&stats, r#""brokerOffset":3"#) && holds(&stats, r#""consumerOffset":2"#));

    let mut consumer = server.connect();
    consumer.ok(join("CONSUME_PASSIVELY"));
    operator.ok(reset());
    let order = std::iter::from_fn(|| consumer.next()).find(|frame| frame.code == 220).unwrap();
    assert!(holds(&order, r#""topic":"t"}:0"#));
    assert_eq!(operator.ok(about_queue(14, "t")).text("offset"), Some("0"));
    operator.refused(reset().with("group", "nobody"), 26, "nobody");
}

#[test]
fn a_pull_consumer_cannot_undo_a_reset_and_is_moved_by_its_next_pull() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = with_lag_of_one(&server);
    client.ok(join("CONSUME_ACTIVELY"));
    client.ok(reset());
    client.ok(about_queue(15, "t").with("commitOffset", 3));
    let moved = client.call(pull("t", 3, 0));
    assert_eq!((moved.code, moved.text("nextBeginOffset")), (21, Some("0")));
}

#[test]
fn deleting_frees_a_topics_share_of_the_limit_and_holds_after_a_kill() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--max-topics 1");
    let mut client = with_lag_of_one(&server);
    client.refused(send("second", "a"), 17, "--max-topics");
    client.ok(Frame::new(215).with("topic", "t"));
    client.ok(send("second", "a"));
    client.ok(about_queue(15, "second").with("commitOffset", 1));
    client.ok(Frame::new(207).with("groupName", "g").with("cleanOffset", true));
    drop(server);

    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    client.refused(pull("t", 0, 0), 17, "does not exist");
    let body = |frame: Frame| serde_json::from_slice::<Value>(&frame.body).unwrap();
    assert_eq!(body(client.ok(Frame::new(206)))["topicList"], json!(["second"]));
    assert_eq!(body(client.ok(Frame::new(201)))["subscriptionGroupTable"], json!({}));
}

#[test]
fn without_auto_create_only_an_operator_makes_a_topic() {
    let dir = tempdir().unwrap();
    std::fs::write(dir.path().join("broker.conf"), "autoCreateTopicEnable=false").unwrap();
    for (flags, topic) in [("--no-auto-create", "a"), ("--config broker.conf", "b")] {
        let server = Server::start(dir.path(), flags);
        let mut client = server.connect();
        let route = |topic: &str| Frame::new(105).with("topic", topic);
        for request in [send(topic, "x"), pull(topic, 0, 0), route(topic), route("TBW102")] {
            client.refused(request, 17, "does not exist");
        }
        client.ok(create(topic, 2));
        client.ok(send(topic, "x"));
    }
}

#[test]
fn a_groups_settings_bind_it() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = with_lag_of_one(&server);
    let offset = offset_of(&client.ok(send("t", "failed")));
    client.ok(Frame::new(200).with_body(r#"{"groupName":"g","consumeEnable":false,"retryMaxTimes":0}"#));
    client.refused(pull("t", 0, 0), 16, "forbid");
    client.ok(send_back(offset, "g", 0));
    client.ok(pull("%DLQ%g", 0, 0).with("consumerGroup", "other"));
}

#[test]
fn a_topic_that_is_forbidden_to_a_group_stays_so_until_an_operator_lifts_that() {
    let dir = tempdir().unwrap();
    let ask = || Frame::new(353).with("group", "g").with("topic", "t");
    let server = Server::start(dir.path(), "");
    let mut operator = with_lag_of_one(&server);
    let mut waiting = server.connect();
    waiting.post(pull("t", 3, 60_000));
    waiting.ok(about_queue(30, "t"));
    assert!(holds(&operator.ok(ask().with("readable", false)), r#""readable":false"#));
    operator.ok(send("t", "a"));
    assert_eq!(waiting.next().unwrap().code, 16);
    drop(server);

    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    client.refused(pull("t", 0, 0), 16, "group g is forbidden to read topic t");
    client.ok(pull("t", 0, 0).with("consumerGroup", "other"));
    assert!(holds(&client.ok(Frame::new(201)), r#""forbiddenTable":{"g":{"t":4}}"#));
    client.ok(ask().with("readable", true));
    client.ok(pull("t", 0, 0));
}

#[test]
fn a_topics_file_is_moved_to_the_log_whole() {
    let dir = tempdir().unwrap();
    drop(Server::start(dir.path(), ""));
    let topic = json!({"read_queues": 3, "write_queues": 2, "perm": 6, "sys_flag": 0, "order": true,
        "attributes": {"message.type": "FIFO"}, "may_grow": false});
    let saved = json!({"version": 2, "has_timed_retries": true, "topics": {"t": topic}, "forbidden": {"h": {"t": 4}},
        "groups": {"g": {"groupName": "g", "consumeEnable": false}}});
    let path = dir.path().join("store/uringlog.topics.json");
    std::fs::write(&path, saved.to_string()).unwrap();

    for _ in 0..2 {
        let server = Server::start(dir.path(), "");
        assert!(!path.exists());
        let mut client = server.connect();
        client.refused(pull("t", 0, 0), 16, "forbid");
        let mut body = |request: Frame| serde_json::from_slice::<Value>(&client.ok(request).body).unwrap();
        assert_eq!(body(Frame::new(353).with("group", "h").with("topic", "t"))["readable"], false);
        let expected = json!({"topicName": "t", "readQueueNums": 3, "writeQueueNums": 2, "perm": 6, "topicSysFlag": 0,
            "topicFilterType": "SINGLE_TAG", "order": true, "attributes": {"message.type": "FIFO"}});
        assert_eq!(body(Frame::new(351).with("topic", "t")), expected);
    }
}
