//! A consumer sends a message again, with the properties that it got. Only those that it sets anew count.

use std::path::Path;
use std::time::{SystemTime, UNIX_EPOCH};

use serde_json::Value;
use tempfile::tempdir;

use crate::common::{lines, run};
use crate::frame::Frame;
use crate::harness::*;

/// `NAME=VALUE` pairs that spaces divide.
fn sending(topic: &str, properties: &str) -> Frame {
    send(topic, "a")
        .with("producerGroup", "p")
        .with("properties", properties.replace('=', "\x01").replace(' ', "\x02"))
}

/// Waits for a topic's first message, and returns it.
fn delivered(dir: &Path, client: &mut Client, topic: &str) -> Value {
    client.ok(pull(topic, 0, 30_000));
    lines(run(dir, &format!("get store --topic {topic} --queue 0"), "")).remove(0)
}

fn properties(message: &Value) -> String {
    let pairs = message["properties"].as_object().unwrap().iter();
    Vec::from_iter(pairs.map(|(name, value)| format!("{name}={}", value.as_str().unwrap()))).join(" ")
}

/// Whether a send with these properties is in its queue when it is answered.
fn arrives_at_once(client: &mut Client, properties: &str) -> bool {
    let end = |client: &mut Client| client.ok(about_queue(30, "next")).text("offset").unwrap().to_owned();
    let before = end(client);
    client.ok(sending("next", properties));
    end(client) != before
}

#[test]
fn an_old_timer_neither_delays_a_message_again_nor_overrides_a_new_one() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--delay-levels 100ms,1h");
    let mut client = server.connect();
    let now_ms = SystemTime::now().duration_since(UNIX_EPOCH).unwrap().as_millis();
    let soon = ["DELAY=1", "TIMER_DELAY_MS=100", "TIMER_DELAY_SEC=1"].map(str::to_owned);
    let at_a_time = ["TIMER_DELIVER_MS", "__STARTDELIVERTIME"].map(|name| format!("{name}={}", now_ms + 500));
    let mut olds = vec!["TIMER_DELAY_SEC=9999 TIMER_OUT_MS=1000 CLUSTER=a_brokers".to_owned()];
    for (number, asked) in at_a_time.iter().chain(&soon).enumerate() {
        let topic = format!("t{number}");
        client.ok(sending(&topic, asked));
        let message = delivered(dir.path(), &mut client, &topic);
        assert!(message["store_ms"].as_u64().unwrap() >= now_ms as u64 + 500, "{asked}");
        olds.push(properties(&message));
    }
    let far_off = now_ms + 3_600_000;
    let later = [
        "DELAY=2".to_owned(),
        format!("TIMER_DELIVER_MS={far_off}"),
        format!("__STARTDELIVERTIME={far_off}"),
    ];
    for old in &olds {
        assert!(arrives_at_once(&mut client, old), "{old}");
        client.ok(sending("transaction", &format!("{old} TRAN_MSG=true PGROUP=p")));
        for new in &later {
            assert!(!arrives_at_once(&mut client, &format!("{old} {new}")), "{old} {new}");
        }
    }
    for old in &olds[1..] {
        assert!(!arrives_at_once(&mut client, &format!("{old} TIMER_DELAY_MS=3600000")), "{old}");
    }
    assert_eq!(server.metric("waiting_messages"), 6 * 3 + 5);
}

#[test]
fn a_committed_message_begins_no_new_transaction_unless_its_sender_asks() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "");
    let mut client = server.connect();
    let prepared = offset_of(&client.ok(sending("t", "TRAN_MSG=true PGROUP=p")));
    client.ok(Frame::new(37)
        .with("commitLogOffset", prepared)
        .with("commitOrRollback", 8)
        .with("producerGroup", "p"));
    let old = properties(&delivered(dir.path(), &mut client, "t"));
    assert!(arrives_at_once(&mut client, &old));
    assert!(arrives_at_once(&mut client, &format!("{old} TRAN_MSG=true PGROUP=its_first_producer")));
    assert!(!arrives_at_once(&mut client, &format!("{old} TRAN_MSG=true PGROUP=p")));
}

#[test]
fn a_forwarded_retry_comes_back_as_a_message_of_its_new_topic() {
    let dir = tempdir().unwrap();
    let server = Server::start(dir.path(), "--retry-delays 1ms --transaction-check 10ms");
    let mut client = server.connect();
    let old = "RETRY_TOPIC=first ORIGIN_MESSAGE_ID=00 REAL_TOPIC=first RECONSUME_TIME=99";
    let sent = client.ok(sending("second", old));
    client.ok(send_back(offset_of(&sent), "g", 0));
    let retry = &delivered(dir.path(), &mut client, "%RETRY%g")["properties"];
    assert_eq!(
        (&retry["RETRY_TOPIC"], retry["ORIGIN_MESSAGE_ID"].as_str()),
        (&"second".into(), sent.text("msgId"))
    );

    client.ok(sending("third", &format!("{old} TRAN_MSG=true PGROUP=p")));
    let abandoned = delivered(dir.path(), &mut client, "TRANS_CHECK_MAX_TIME_TOPIC");
    assert_eq!(abandoned["properties"]["REAL_TOPIC"], "third");
}
