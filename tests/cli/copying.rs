//! Putting again what `dump` and `get` have printed.

use std::path::Path;

use crate::common::*;
use serde_json::{Value, json};
use tempfile::tempdir;
use uringlog::{Message, Store};

const FAR_OFF_MS: i64 = 4_000_000_000_000;

fn put_all(dir: &Path, store: &str, input: &[Value]) -> Vec<Value> {
    let text: String = input.iter().map(|line| format!("{line}\n")).collect();
    lines(run(dir, &format!("put {store} --format jsonl --segment-size 64KiB"), text))
}

fn dump(dir: &Path, store: &str) -> Vec<Value> {
    lines(run(dir, &format!("dump {store}"), ""))
}

fn fields(lines: &[Value], names: &[&str]) -> Value {
    lines.iter().map(|line| Value::from_iter(names.iter().map(|name| line[name].clone()))).collect()
}

#[test]
fn a_copy_has_each_timed_message_once_and_none_that_has_ended() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let store = Store::open(dir.join("a"), small().deliver_timed(false)).unwrap();
    let timed = |topic, body, time_ms| put(&store, Message::new(topic, body).deliver_at_ms(time_ms));
    timed("t", "delivered", 1);
    let waiting = Message::new("t", "waiting").queue(2).tag("g").key("k").property("n", "v").redeliveries(3);
    put(&store, waiting.deliver_at_ms(FAR_OFF_MS));
    store.cancel(timed("t", "cancelled", FAR_OFF_MS).offset).unwrap().wait().unwrap();
    timed("doomed", "deleted", FAR_OFF_MS);
    put(&store, Message::new("doomed", "x"));
    store.delete_topic("doomed").unwrap();
    store.close().unwrap();
    let store = Store::open(dir.join("a"), small()).unwrap();
    store.reader("t", 0, uringlog::Start::Earliest).unwrap().next_blocking().unwrap();

    put_all(dir, "b", &dump(dir, "a"));
    let names =
        ["body", "queue", "queue_offset", "deliver_at_ms", "tag", "keys", "properties", "redeliveries"];
    let expected = json!([
        ["delivered", 0, 0, null, null, [], {}, null],
        ["waiting", 2, null, FAR_OFF_MS, "g", ["k"], {"n": "v"}, 3],
    ]);
    assert_eq!(fields(&dump(dir, "a"), &names), expected);
    assert_eq!(fields(&dump(dir, "b"), &names), expected);
}

#[test]
fn a_delivered_message_is_put_again_as_a_plain_one_whatever_its_past() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let properties =
        json!({"DELAY": "18", "TIMER_DELIVER_MS": "4000000000000", "REAL_TOPIC": "u", "__MOVED#": "0"});
    let prepared = json!({"topic": "t", "sys_flag": 4, "born_ms": 5, "properties": properties, "body": "p"});
    let mut commit = prepared.clone();
    commit["sys_flag"] = json!(8);
    commit["prepared_offset"] = json!(0);
    put_all(dir, "a", &[prepared, commit]);
    let got = lines(run(dir, "get a --topic t --queue 0", "")).remove(0);
    let mut timed = got.clone();
    timed["deliver_at_ms"] = json!(FAR_OFF_MS);
    let receipts = put_all(dir, "a", &[got.clone(), got, timed]);
    assert_eq!(fields(&receipts, &["topic", "queue_offset"]), json!([["t", 1], ["t", 2], ["t", null]]));
    let store = Store::open_read_only(dir.join("a"), small()).unwrap();
    assert!(records(&store).iter().all(|record| record.property("__MOVED#").is_none()));
}

#[cfg(feature = "server")]
#[test]
fn a_copy_of_a_brokers_store_repeats_none_of_its_work_and_loses_none() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let parked = |topic: &str, queue: u32, body: &str| {
        let properties = json!({"REAL_TOPIC": "t", "DELAY": "18", "UNIQ_KEY": body});
        json!({"topic": topic, "queue": queue, "properties": properties, "body": body})
    };
    let delayed = ["delivered", "delayed"].map(|body| parked("SCHEDULE_TOPIC_XXXX", 17, body));
    let halves = ["rolled back", "undecided"].map(|body| parked("RMQ_SYS_TRANS_HALF_TOPIC", 0, body));
    let decision = json!({"topic": "RMQ_SYS_TRANS_OP_HALF_TOPIC", "body": "0"});
    put_all(dir, "a", &[&delayed[..], &halves, &[decision]].concat());
    std::fs::create_dir(dir.join("a/config")).unwrap();
    std::fs::write(dir.join("a/config/delayOffset.json"), r#"{"offsetTable":{18:1}}"#).unwrap();
    let counts = |store: &str| {
        let page = String::from_utf8(run(dir, &format!("stat {store} --prometheus"), "").stdout).unwrap();
        assert!(page.contains(&format!("uringlog_waiting_messages{{store=\"{store}\"}} 1\n")), "{page}");
        let stat = lines(run(dir, &format!("stat {store} --json"), ""));
        fields(&stat, &["waiting_messages", "undecided_transactions"])
    };

    // The first copy is made before the take-over, and the second after it.
    for copy in ["b", "c"] {
        assert_eq!(counts("a"), json!([[1, 1]]));
        put_all(dir, copy, &dump(dir, "a"));
        for store in ["a", copy] {
            assert!(run(dir, &format!("recover {store}"), "").status.success());
        }
        assert_eq!(counts(copy), json!([[1, 1]]));
    }
    let field = |store: &str, name: &str| {
        Vec::from_iter(dump(dir, store).iter().filter_map(|line| line.get(name).cloned()))
    };
    let due_ms = field("a", "store_ms")[1].as_i64().unwrap() + 7_200_000;
    assert_eq!([field("a", "forward_at_ms"), field("c", "deliver_at_ms")], [[due_ms]; 2]);
    assert!(field("a", "deliver_at_ms").is_empty());
    let ours = Vec::from_iter(dump(dir, "c").into_iter().filter(|line| line["topic"] == "t"));
    assert_eq!(fields(&ours, &["body"]), json!([["undecided"], ["delayed"]]));
}
