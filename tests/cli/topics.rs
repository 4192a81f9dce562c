//! `topic`, `delete --erase`, and packed bodies.

use serde_json::json;
use tempfile::tempdir;
use uringlog::{Message, Store, TopicSettings};

use crate::common::*;

#[test]
fn a_change_keeps_the_other_settings_and_a_bad_one_changes_nothing() {
    let dir = tempdir().unwrap();
    let run = |line: &str| run(dir.path(), line, "");
    assert_fails(run("topic s t --compact"), 1, "no store");
    put(&Store::open(dir.path().join("s"), small()).unwrap(), Message::new("plain", "a"));
    lines(run("topic s t --retention-age 1h --compress lz4 --json"));
    lines(run("topic s t --compact --tombstone-age 2s --json"));
    for (flags, cause) in [
        ("t --retention-age 0s", "retention-age"),
        ("t --compress gzip", "lz4"),
        ("plain --tombstone-age 1s", "only a compacted topic"),
        ("a/b --compact", "topic"),
        ("--compact", "NAME"),
    ] {
        assert_fails(run(&format!("topic s {flags}")), 2, cause);
    }
    let plain = json!({
        "topic": "plain", "retention_age_ms": null, "compact": false, "tombstone_age_ms": null, "compress": "none"
    });
    let set = json!({
        "topic": "t", "retention_age_ms": 3_600_000, "compact": true, "tombstone_age_ms": 2000, "compress": "lz4"
    });
    assert_eq!(lines(run("topic s --json")), [plain.clone(), set]);
    lines(run("topic s t --no-retention-age --no-compact --compress none --json"));
    assert_eq!(lines(run("topic s --json")), [plain]);
}

#[test]
fn get_gives_the_plain_body_and_erasure_leaves_none() {
    let dir = tempdir().unwrap();
    let run = |line: &str| run(dir.path(), line, "");
    let text = "SECRET ".repeat(50);
    let store = Store::open(dir.path().join("s"), small().index_slots(8).index_entries(64)).unwrap();
    let packed = miniz_oxide::deflate::compress_to_vec_zlib(text.as_bytes(), 5);
    put(&store, Message::new("t", &packed).sys_flag(0x301));
    put(&store, Message::new("t", &text));
    put(&store, Message::new("bad", "not packed").sys_flag(0x301));
    let bomb = miniz_oxide::deflate::compress_to_vec_zlib(&vec![0; 9 << 20], 5);
    put(&store, Message::new("bomb", &bomb).sys_flag(0x301));
    store.close().unwrap();

    let plain = lines(run("get s --topic t --queue 0"));
    assert!(plain.len() == 2 && plain.iter().all(|line| line["body"] == text));
    assert_ne!(lines(run("get s --topic t --queue 0 --packed"))[0]["body"], text);
    assert_fails(run("get s --topic bomb --queue 0"), 1, "--packed");
    let mislabelled = run("get s --topic bad --queue 0");
    assert!(String::from_utf8_lossy(&mislabelled.stderr).contains("cannot be unpacked"));
    assert_eq!(lines(mislabelled)[0]["body"], "not packed");

    assert!(run("delete s --topic t --erase").status.success());
    assert!(files_with(dir.path(), "SECRET").is_empty());
    assert_fails(run("delete s --topic never --erase"), 1, "never");
}

#[test]
fn a_topic_that_is_appended_again_for_a_broker_keeps_its_order_across_queues() {
    let dir = tempdir().unwrap();
    let run = |line: &str| run(dir.path(), line, "");
    let store = Store::open(dir.path().join("s"), small().index_slots(8).index_entries(64)).unwrap();
    store.set_topic("t", TopicSettings::default().compact(true)).unwrap();
    for (key, body) in [("a", "first"), ("b", "superseded"), ("b", "last")] {
        put(&store, Message::new("t", body).key(key));
    }
    store.trim().unwrap();
    store.set_topic("t", TopicSettings::default()).unwrap();
    put(&store, Message::new("t", "older").key("c").queue(1));
    put(&store, Message::new("t", "newer").key("c"));
    store.close().unwrap();

    assert!(String::from_utf8_lossy(&run("hand-back s").stdout).contains("4 messages of topics with gaps"));
    let found = lines(run("find s --topic t --key c"));
    assert_eq!(Vec::from_iter(found.iter().map(|line| &line["body"])), ["older", "newer"]);
}
