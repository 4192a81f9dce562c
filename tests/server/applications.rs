//! Delays, retries and tracing, and the spellings of clients other than Java's.

use std::net::{SocketAddr, TcpStream};

use serde_json::json;
use tempfile::tempdir;

use crate::common::{lines, run};
use crate::frame::Frame;
use crate::harness::*;

#[test]
fn a_delayed_message_comes_at_its_time_and_survives_a_kill() {
    let dir = tempdir().unwrap();
    let flags = "--delay-levels 200ms,1h";
    let server = Server::start(dir.path(), flags);
    let mut client = server.connect();
    let asking = |property: &str| send("t", property).with("properties", property.replace('=', "\x01"));
    for property in ["DELAY=2", "DELAY=99", "TIMER_DELAY_SEC=3600", "DELAY=1", "TIMER_DELAY_MS=200"] {
        client.ok(asking(property));
    }
    client.refused(asking("DELAY=soon"), 13, "whole number");
    client.refused(asking("DELAY=1\x02TRAN_MSG=true\x02PGROUP=p"), 13, "cannot be delayed");
    drop(server);

    let server = Server::start(dir.path(), flags);
    server.connect().ok(pull("t", 0, 30_000));
    server.connect().ok(pull("t", 1, 30_000));
    let delivered = lines(run(dir.path(), "get store --topic t --queue 0", ""));
    assert_eq!(Vec::from_iter(delivered.iter().map(|it| &it["body"])), ["DELAY=1", "TIMER_DELAY_MS=200"]);
    let due_ms: i64 = delivered[1]["properties"]["TIMER_OUT_MS"].as_str().unwrap().parse().unwrap();
    assert!(delivered[1]["store_ms"].as_i64().unwrap() >= due_ms);
    assert_eq!(server.metric("waiting_messages"), 3);
}

#[test]
fn retries_in_a_queue_for_each_level_arrive_once_in_the_one_queue() {
    let dir = tempdir().unwrap();
    let put = |queue: u32, input: &str| {
        lines(run(
            dir.path(),
            &format!("put store --topic %RETRY%g --queue {queue} --segment-size 8MiB"),
            input,
        ))
    };
    put(2, "consumed\nthird level\n");
    put(4, "fifth level\n");
    lines(run(dir.path(), "get store --topic %RETRY%g --queue 2 --group g --count 1", ""));
    let topics = r#"{"version":1,"topics":{"%RETRY%g":{"read_queues":18,"write_queues":18,"perm":6}}}"#;
    std::fs::write(dir.path().join("store/uringlog.topics.json"), topics).unwrap();
    for _ in 0..2 {
        let server = Server::start(dir.path(), "--retry-delays 1ms,1ms,1ms,1ms,1h");
        let arrived = server.connect().ok(pull("%RETRY%g", 0, 30_000));
        assert!(holds(&arrived, "third level") && arrived.text("maxOffset") == Some("1"));
        assert_eq!(server.metric("waiting_messages"), 1);
    }
}

#[test]
fn the_cpp_clients_spellings_are_understood_and_a_send_is_ready_for_tracing() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    let sent =
        client.ok(send("t", "a").with("batch", 0).with("unitMode", 0).with("defaultTopicQueueNums", 4));
    assert_eq!((sent.text("TRACE_ON"), sent.text("MSG_REGION")), (Some("true"), Some("DefaultRegion")));
    let subscriptions = json!([{"topic": "t", "subString": "*", "subVersion": "17", "tagsSet": null}]);
    let group =
        json!({"groupName": "g", "consumeType": 1, "messageModel": 1, "subscriptionDataSet": subscriptions});
    let heartbeat = json!({"clientID": "c", "producerDataSet": null, "consumerDataSet": [group]});
    client.ok(Frame::new(34).with_body(format!("{heartbeat}\n")));
    let pulled = client.ok(pull("t", 0, 0).with("sysFlag", 0).with("subVersion", 17));
    assert!(holds(&pulled, "CLUSTER\x01DefaultCluster") && holds(&pulled, "TRACE_ON\x01true"));
    assert!(holds(&client.ok(Frame::new(105).with("topic", "t")), r#""writeQueueNums":4"#));
}

#[test]
fn a_query_by_key_gives_the_newest_matches() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    for body in ["first", "second", "third"] {
        client.ok(send("t", body).with("properties", "KEYS\x01k"));
    }
    let query = Frame::new(12).with("topic", "t").with("key", "k").with("maxNum", 2);
    let found = client.ok(query.with("beginTimestamp", 0).with("endTimestamp", i64::MAX));
    assert_eq!(["first", "second", "third"].map(|body| holds(&found, body)), [false, true, true]);
}

#[test]
fn old_clients_can_send_two_ports_lower() {
    // Another program may have that port, so several servers get their chance.
    let has_vip_port = (0..5).any(|_| {
        let dir = tempdir().unwrap();
        let server = Server::start(dir.path(), "");
        let mut address: SocketAddr = server.address.parse().unwrap();
        address.set_port(address.port() - 2);
        if !server.listens_on(address.port()) {
            return false;
        }
        Client::over(TcpStream::connect(address).unwrap()).ok(send("t", "a"));
        holds(&server.connect().ok(pull("t", 0, 0)), "a")
    });
    assert!(has_vip_port);
}
