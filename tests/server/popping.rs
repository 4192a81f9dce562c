//! Pops, their handles, and recalls. scripts/interop has the gRPC client judge them through the proxy.

use base64::prelude::{BASE64_STANDARD, BASE64_URL_SAFE, Engine};
use serde_json::json;
use tempfile::tempdir;

use crate::common::{lines, run};
use crate::frame::Frame;
use crate::harness::*;

const LONG: u32 = 600_000;

pub fn pop(topic: &str, count: u32, invisible_ms: u32, wait_ms: u32) -> Frame {
    let frame = Frame::new(200_050).with("consumerGroup", "g").with("topic", topic).with("queueId", -1);
    frame.with("maxMsgNums", count).with("invisibleTime", invisible_ms).with("pollTime", wait_ms)
}

fn number(frame: &Frame, name: &str) -> i64 {
    frame.text(name).unwrap().parse().unwrap()
}

/// The handle that a client makes from a response.
fn extra(response: &Frame) -> String {
    let [time, invisible, token] =
        ["popTime", "invisibleTime", "reviveQid"].map(|name| number(response, name));
    format!("0 {time} {invisible} {token} 0 broker 0")
}

fn about_job(code: i32, group: &str, offset: u64, extra: &str) -> Frame {
    let frame = Frame::new(code).with("consumerGroup", group).with("topic", "t").with("queueId", 0);
    frame.with("offset", offset).with("extraInfo", extra)
}

pub fn ack(offset: u64, response: &Frame) -> Frame {
    about_job(200_051, "g", offset, &extra(response))
}

/// Each message's queue offset, and how often it has been delivered before.
fn messages(response: &Frame) -> Vec<(u64, u32)> {
    let mut rest = &response.body[..];
    std::iter::from_fn(|| {
        let record = rest.split_off(..u32::from_be_bytes(*rest.first_chunk()?) as usize)?;
        Some((
            u64::from_be_bytes(*record[20..].first_chunk()?),
            u32::from_be_bytes(*record[72..].first_chunk()?),
        ))
    })
    .collect()
}

#[test]
fn a_lease_outlives_a_kill_and_only_its_own_handle_counts() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    (0..3).for_each(|_| drop(client.ok(send("t", "job"))));
    let held = client.ok(pop("t", 2, LONG, 0));
    assert_eq!(messages(&held), [(0, 0), (1, 0)]);
    let others = client.ok(pop("t", 2, LONG, 0).with("consumerGroup", "other"));
    drop(server);

    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    let written = server.metric("written_offset_bytes");
    let (time, token) = (number(&held, "popTime"), number(&held, "reviveQid"));
    for (group, offset, extra) in [
        ("g", 0, format!("0 {time} {LONG} {} 0 b 0", token ^ 1)),
        ("g", 0, format!("0 {} {LONG} {token} 0 b 0", time + 1)),
        ("g", 2, extra(&held)),
        ("g", 0, extra(&others)),
        ("other", 0, extra(&held)),
        ("nobody", 0, extra(&held)),
    ] {
        assert_eq!(client.call(about_job(200_051, group, offset, &extra)).code, 208, "{group} {extra}");
        assert_eq!(client.call(about_job(200_053, group, offset, &extra).with("invisibleTime", 0)).code, 208);
    }
    client.refused(about_job(200_051, "g", 0, "0 9223372036854775807 9 9"), 1, "no handle");
    assert_eq!(server.metric("written_offset_bytes"), written);

    client.ok(ack(1, &held));
    client.refused(ack(1, &held), 208, "not held under this lease");
    assert_eq!(messages(&client.ok(pop("t", 9, LONG, 0))), [(2, 0)]);
    let changed = client.ok(about_job(200_053, "g", 0, &extra(&held)).with("invisibleTime", 100));
    client.refused(ack(0, &held), 208, "not held");
    let again = client.ok(pop("t", 9, LONG, 20_000));
    assert!(messages(&again) == [(0, 1)] && number(&again, "popTime") >= number(&changed, "popTime") + 100);
    client.refused(ack(0, &changed), 208, "not held");
    client.ok(ack(0, &again));
    assert_eq!(server.metric(r#"jobs_claimed{group="g",topic="t"}"#), 1);
    eventually(|| holds(&client.ok(about_queue(208, "t")), r#""consumerOffset":2"#));
    let stat = &lines(run(dir.path(), "stat store --json", ""))[0]["work_queues"];
    assert_eq!(
        (&stat[0]["claimed"], &stat[1]["claimed"], &stat[1]["ready"]),
        (&json!(1), &json!(2), &json!(1))
    );
}

#[test]
fn each_waiting_pop_gets_its_own_message() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    assert_eq!(server.connect().call(pop("t", 1, LONG, 10)).code, 210);
    let mut gone = server.connect();
    gone.post(pop("t", 1, LONG, 20_000));
    let mut clients = Vec::from_iter((0..20).map(|_| server.connect()));
    clients.iter_mut().for_each(|client| client.post(pop("t", 1, LONG, 20_000)));
    drop(gone);
    eventually(|| server.metric("server_connections") == 20);
    let mut producer = server.connect();
    (0..20).for_each(|_| drop(producer.ok(send("t", "job"))));
    let mut given = Vec::from_iter(clients.iter_mut().flat_map(|client| messages(&client.next().unwrap())));
    given.sort_unstable();
    assert_eq!(given, Vec::from_iter((0..20).map(|offset| (offset, 0))));
}

#[test]
fn an_ordered_pop_gives_one_of_each_message_group_and_a_batch_acknowledges_them() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    for group in ["a", "a", "b", "a", "b"] {
        client.ok(send("t", "job").with("properties", format!("__SHARDINGKEY\x01{group}\x02")));
    }
    for (expected, bits) in [(&[0, 2][..], 0b101), (&[1, 4], 0b10010), (&[3], 0b1000)] {
        let held = client.ok(pop("t", 9, LONG, 0).with("order", true));
        assert_eq!(Vec::from_iter(messages(&held).iter().map(|it| it.0)), expected);
        assert_eq!(client.call(pop("t", 9, LONG, 0).with("order", true)).code, 210);
        let (time, token) = (number(&held, "popTime"), number(&held, "reviveQid"));
        let bits = BASE64_STANDARD.encode([bits]);
        let entry = json!({"c": "g", "t": "t", "r": "0", "so": 0, "q": 0, "rq": token, "pt": time, "it": LONG, "b": bits});
        let batch = || Frame::new(200_151).with_body(json!({"acks": [entry]}).to_string());
        client.ok(batch());
        client.refused(batch(), 208, "not held");
    }
}

#[test]
fn a_pop_that_makes_no_sense_is_refused() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    client.refused(pop("t", 1, 0, 0), 1, "invisible time");
    client.refused(pop("t", 1, LONG, 0).with("expType", "SQL92"), 23, "SQL92");
    client.refused(pop("t", 1, LONG, 0).with("consumerGroup", "no name"), 1, "no legal name");
    client.refused(Frame::new(200_151).with_body(r#"{"acks":[{"c":"g"}]}"#), 1, "malformed");
    client
        .ok(Frame::new(200)
            .with_body(r#"{"groupName":"g","consumeEnable":false,"consumeMessageOrderly":true}"#));
    client.refused(pop("t", 1, LONG, 0), 16, "forbid");
    assert!(holds(&client.ok(Frame::new(352).with("group", "g")), r#""consumeMessageOrderly":true"#));
    assert!(lines(run(dir.path(), "stat store --json", ""))[0]["work_queues"].as_array().unwrap().is_empty());
}

#[test]
fn a_delayed_message_is_recalled_only_by_its_own_handle() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    let delayed =
        |topic: &str| send(topic, "later").with("properties", "UNIQ_KEY\x01K1\x02TIMER_DELAY_SEC\x01600\x02");
    let recall =
        |topic: &str, handle: &str| Frame::new(370).with("topic", topic).with("recallHandle", handle);
    let sent = client.ok(delayed("t"));
    let handle = sent.text("recallHandle").unwrap();
    assert_eq!(client.ok(send("t", "now")).text("recallHandle"), None);
    let words = String::from_utf8(BASE64_URL_SAFE.decode(handle).unwrap()).unwrap();
    client.refused(recall("u", handle), 604, "no such handle");
    client.refused(recall("t", "rubbish"), 604, "no such handle");
    client.refused(
        recall("u", &BASE64_URL_SAFE.encode(words.replace("v1 t ", "v1 u "))),
        604,
        "no such message",
    );
    client.refused(recall("t", &BASE64_URL_SAFE.encode(words.replace("K1", "K2"))), 604, "no such message");
    assert_eq!(server.metric("waiting_messages"), 1);
    assert_eq!(client.ok(recall("t", handle)).text("msgId"), Some("K1"));
    assert_eq!(server.metric("waiting_messages"), 0);
    client.refused(recall("t", handle), 604, "no such message");
}
