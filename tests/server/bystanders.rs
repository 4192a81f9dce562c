//! One client's trouble stays its own. scripts/bench-bystanders measures the waits.

use std::io::Write;

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::common::{lines, run};
use crate::frame::Frame;
use crate::harness::*;
use crate::slow_disk::SlowDisk;

/// More than the server has threads.
const MANY: usize = 24;
const PREPARED: &str = "TRAN_MSG\x01true\x02PGROUP\x01p\x02KEYS\x01k\x02";

fn query(key: &str, limit: usize) -> Frame {
    let frame = Frame::new(12).with("topic", "t").with("key", key).with("maxNum", limit);
    frame.with("beginTimestamp", 0).with("endTimestamp", i64::MAX)
}

/// Decides the transaction that `sent` is the response to.
fn decide(sent: &Frame, decision: u32) -> Frame {
    let id = sent.text("msgId").unwrap();
    let offset = u64::from_str_radix(&id[id.len() - 16..], 16).unwrap();
    Frame::new(37)
        .with("commitLogOffset", offset)
        .with("commitOrRollback", decision)
        .with("producerGroup", "p")
}

#[test]
fn pulls_and_scrapes_are_answered_while_key_queries_hang() {
    let dir = tempdir().unwrap();
    let message = r#"{"topic":"t","keys":["hot"],"body":"found"}"#;
    lines(run(dir.path(), "put store --format jsonl --segment-size 8MiB", message));
    let (server, disk) = SlowDisk::serve(dir.path(), "");
    disk.begin("hold-index-reads");
    let mut askers: Vec<Client> = (0..MANY).map(|_| server.connect()).collect();
    for asker in &mut askers {
        asker.post(query("hot", 1));
    }
    disk.wait_for("hold-index-reads");
    eventually(|| server.metric("server_requests_total") == MANY as u64);

    assert!(holds(&server.connect().ok(pull("t", 0, 0)), "found"));
    disk.end("hold-index-reads");
    for asker in &mut askers {
        assert!(holds(&asker.next().unwrap(), "found"));
    }
}

#[test]
fn a_key_query_fills_its_limit_with_the_newest_past_prepared_messages() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    for body in ["first", "second", "third"] {
        client.ok(send("t", body).with("properties", "KEYS\x01k\x02"));
    }
    for _ in 0..5 {
        client.ok(send("t", "undecided").with("properties", PREPARED));
    }
    let found = client.ok(query("k", 2));
    let bodies = ["undecided", "first", "second", "third"];
    assert_eq!(bodies.map(|body| holds(&found, body)), [false, false, true, true]);
}

#[test]
fn pulls_are_answered_while_a_slow_sync_holds_back_every_kind_of_append() {
    let dir = tempdir().unwrap();
    let (server, disk) = SlowDisk::serve(dir.path(), "--flush per-append");
    let mut bystander = server.connect();
    bystander.ok(send("old", "readable"));
    let mut requests = Vec::new();
    for _ in 0..MANY {
        for decision in [8, 12] {
            let sent = bystander.ok(send("t", "held").with("properties", PREPARED));
            requests.push(decide(&sent, decision));
        }
        requests.push(send("t", "sent"));
        requests.push(Frame::new(36).with("group", "g").with("offset", 0).with("delayLevel", 0));
    }

    disk.begin("hold-syncs");
    let mut ordered = server.connect();
    for number in 0..10 {
        ordered.post(Frame { opaque: number, ..send("ordered", "a") });
    }
    disk.wait_for("hold-syncs");
    let stalls = server.metric("append_stalls_total");
    let mut held_back = Vec::new();
    for request in requests {
        let mut client = server.connect();
        client.post(request);
        held_back.push(client);
    }
    eventually(|| server.metric("append_stalls_total") >= stalls + held_back.len() as u64);

    bystander.ok(about_queue(15, "old").with("commitOffset", 1));
    assert!(holds(&bystander.ok(pull("old", 0, 0)), "readable"));
    disk.end("hold-syncs");
    for client in &mut held_back {
        let response = client.next().unwrap();
        assert_eq!(response.code, 0, "{:?}", response.remark);
    }
    for _ in 0..10 {
        let response = ordered.next().unwrap();
        assert_eq!(response.text("queueOffset"), Some(&response.opaque.to_string()[..]));
    }
}

#[test]
fn a_send_that_finds_no_room_is_refused_in_the_end_and_stores_nothing() {
    let dir = tempdir().unwrap();
    let (server, disk) = SlowDisk::serve(dir.path(), "--flush per-append");
    let mut first = server.connect();
    first.ok(send("t", "a"));
    disk.begin("hold-syncs");
    first.post(send("t", "b"));
    disk.wait_for("hold-syncs");
    server.connect().refused(send("other", "c"), 2, "no room");
    disk.end("hold-syncs");
    assert_eq!(server.connect().ok(send("t", "d")).text("queueOffset"), Some("2"));
    assert_eq!(server.metric("server_topics"), 1);
}

fn join(client: &str, groups: &[&str]) -> Frame {
    let groups: Vec<Value> = groups.iter().map(|group| json!({ "groupName": group })).collect();
    Frame::new(34).with_body(json!({ "clientID": client, "consumerDataSet": groups }).to_string())
}

/// Lists a group's members after each notification, as a consumer does, until they are `expected`.
/// Returns how many notifications that took.
fn follow_group(member: &mut Client, expected: &[&str]) -> usize {
    let mut notifications = 0;
    loop {
        let frame = member.next().unwrap();
        if !frame.is_response() {
            assert_eq!((frame.code, frame.text("consumerGroup")), (40, Some("g")));
            notifications += 1;
            member.post(Frame::new(38).with("consumerGroup", "g"));
        } else if serde_json::from_slice(&frame.body).ok() == Some(json!({ "consumerIdList": expected })) {
            return notifications;
        }
    }
}

#[test]
fn changes_to_a_group_share_notifications_and_a_member_hears_of_the_last() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut member = server.connect();
    member.post(join("a", &["g"]));
    follow_group(&mut member, &["a"]);

    let mut restless = server.connect();
    let names: Vec<String> = (100..400).map(|number| format!("b{number}")).collect();
    let changes: Vec<u8> = names.iter().flat_map(|name| encoded(&join(name, &["g", "other"]))).collect();
    restless.stream.write_all(&changes).unwrap();
    assert!(follow_group(&mut member, &["a", "b399"]) < names.len() / 2);

    restless.post(Frame::new(35).with("consumerGroup", "g"));
    follow_group(&mut member, &["a"]);
    restless.post(join("c", &["g"]));
    follow_group(&mut member, &["a", "c"]);
    drop(restless);
    follow_group(&mut member, &["a"]);
}
