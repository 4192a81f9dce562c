//! Deciding transactions with `put`, and copying them with `dump`.

use std::io::{BufRead, BufReader, Write};
use std::path::Path;
use std::process::Output;

use crate::common::*;
use serde_json::{Value, json};
use tempfile::tempdir;

const PUT: &str = "--topic t --format jsonl --segment-size 4KiB --index-slots 10 --index-entries 100";
const COMMIT: u32 = 8;
const ROLL_BACK: u32 = 12;

fn put_json(dir: &Path, store: &str, input: &[Value]) -> Output {
    let text: String = input.iter().map(|line| format!("{line}\n")).collect();
    run(dir, &format!("put {store} {PUT}"), text)
}

/// Returns the offset in the receipt.
fn prepare(dir: &Path, store: &str, body: &str) -> Value {
    lines(put_json(dir, store, &[json!({"sys_flag": 4, "body": body})]))[0]["offset"].clone()
}

fn decision(sys_flag: u32, prepared: &Value, body: &str) -> Value {
    json!({"sys_flag": sys_flag, "prepared_offset": prepared, "body": body})
}

fn dump(dir: &Path, store: &str) -> Vec<Value> {
    lines(run(dir, &format!("dump {store}"), ""))
}

/// Checks the bodies that a consumer gets, and those of the undecided messages.
#[track_caller]
fn assert_holds(dir: &Path, store: &str, delivered: &[&str], undecided: &[&str]) {
    let messages = lines(run(dir, &format!("get {store} --topic t --queue 0"), ""));
    assert_eq!(
        messages.iter().map(|message| message["body"].as_str().unwrap()).collect::<Vec<_>>(),
        delivered
    );
    let store = uringlog::Store::open_read_only(dir.join(store), uringlog::Options::default()).unwrap();
    let records = store.undecided().unwrap();
    assert_eq!(
        records.iter().map(|record| str::from_utf8(record.body()).unwrap()).collect::<Vec<_>>(),
        undecided
    );
}

#[test]
fn a_later_put_decides_a_transaction_once() {
    for (first, delivered) in [(COMMIT, &["p"][..]), (ROLL_BACK, &[])] {
        let dir = tempdir().unwrap();
        let dir = dir.path();
        prepare(dir, "a", "other");
        let offset = prepare(dir, "a", "p");
        lines(put_json(dir, "a", &[decision(first, &offset, "p")]));
        for second in [COMMIT, ROLL_BACK] {
            assert_fails(put_json(dir, "a", &[decision(second, &offset, "p")]), 1, "decided already");
        }
        assert_holds(dir, "a", delivered, &["other"]);
    }
}

#[test]
fn a_decision_can_name_a_receipt_of_the_same_run_once() {
    let dir = tempdir().unwrap();
    let mut child = command(dir.path(), &format!("put a {PUT}")).spawn().unwrap();
    let mut input = child.stdin.take().unwrap();
    let mut receipts = BufReader::new(child.stdout.take().unwrap()).lines();
    writeln!(input, "{}", json!({"offset": 77, "sys_flag": 4, "body": "p"})).unwrap();
    let receipt: Value = serde_json::from_str(&receipts.next().unwrap().unwrap()).unwrap();
    let commit = decision(COMMIT, &receipt["offset"], "p");
    input.write_all(format!("{commit}\n{commit}\n").as_bytes()).unwrap();
    drop(input);
    assert_fails(child.wait_with_output().unwrap(), 1, "line 3");
    assert_holds(dir.path(), "a", &["p"], &[]);
}

#[test]
fn a_repeated_decision_of_an_earlier_line_leaves_the_stores_own_transaction_alone() {
    let dir = tempdir().unwrap();
    let offset = prepare(dir.path(), "a", "other");
    let commit = decision(COMMIT, &offset, "p");
    let input = [json!({"offset": offset, "sys_flag": 4, "body": "p"}), commit.clone(), commit];
    assert_fails(put_json(dir.path(), "a", &input), 1, "decided already");
    assert_holds(dir.path(), "a", &["p"], &["other"]);
}

#[test]
fn a_decision_for_another_topic_or_for_no_transaction_is_refused() {
    let dir = tempdir().unwrap();
    let mut commit = decision(COMMIT, &prepare(dir.path(), "a", "p"), "p");
    commit["topic"] = json!("u");
    assert_fails(put_json(dir.path(), "a", &[commit]), 1, "is for topic t, not u");
    assert_fails(
        put_json(dir.path(), "a", &[decision(COMMIT, &json!(5), "p")]),
        1,
        "no undecided transaction",
    );
    assert_holds(dir.path(), "a", &[], &["p"]);
}

#[test]
fn a_dump_split_anywhere_decides_its_own_transactions_once() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let offsets = ["p", "q", "r"].map(|body| prepare(dir, "a", body));
    lines(put_json(dir, "a", &[decision(ROLL_BACK, &offsets[1], ""), decision(COMMIT, &offsets[0], "P")]));
    let dumped = dump(dir, "a");
    for split in 0..=dumped.len() {
        // The store has other transactions at the same offsets, and with the same bodies.
        let store = &format!("b{split}");
        assert_eq!([prepare(dir, store, "p"), prepare(dir, store, "q")], offsets[..2]);
        lines(put_json(dir, store, &dumped[..split]));
        lines(put_json(dir, store, &dumped[split..]));
        assert_fails(put_json(dir, store, &dumped[4..]), 1, "decided already");
        assert_holds(dir, store, &["P"], &["p", "q", "r"]);
        let copied = dump(dir, store);
        assert_eq!(copied[5]["prepared_offset"], copied[3]["offset"]);
        assert_eq!(copied[6]["prepared_offset"], copied[2]["offset"]);
    }
}

#[test]
fn a_copied_commit_whose_prepared_record_has_expired_is_delivered_and_decides_no_other() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let offset = prepare(dir, "a", "p");
    let filler = json!({"topic": "u", "body": "x".repeat(3850)});
    lines(put_json(dir, "a", &[filler, decision(COMMIT, &offset, "p")]));
    assert!(run(dir, "trim a --retention-size 4KiB", "").status.success());
    let dumped = dump(dir, "a");
    let commit = dumped.last().unwrap();
    assert_eq!(commit.get("prepared"), Some(&Value::Null));

    prepare(dir, "b", "other");
    let joined = [dump(dir, "b"), dumped.clone(), vec![commit.clone()]].concat();
    lines(put_json(dir, "b", &dumped));
    assert_holds(dir, "b", &["p"], &["other"]);
    assert_fails(put_json(dir, "c", &joined), 1, "decided already");
    assert_holds(dir, "c", &["p"], &["other"]);
}

#[test]
fn a_copied_commit_without_a_fingerprint_finds_the_message_that_it_repeats() {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    prepare(dir, "b", "other");
    let mut line =
        json!({"offset": 0, "sys_flag": 4, "born_ms": 5, "store_ms": 6, "keys": ["k"], "body": "p"});
    lines(put_json(dir, "b", &[line.clone()]));
    line["offset"] = json!(200);
    line["sys_flag"] = json!(COMMIT);
    line["prepared_offset"] = json!(0);
    lines(put_json(dir, "b", &[line]));
    assert_holds(dir, "b", &["p"], &["other"]);
}

#[test]
fn the_fingerprint_in_a_dump_stays_the_same() {
    let dir = tempdir().unwrap();
    let message = json!({"sys_flag": 4, "born_ms": 5, "tag": "g", "keys": ["k", "l"], "properties": {"n": "v"}, "body": "p"});
    lines(put_json(dir.path(), "a", &[message, decision(ROLL_BACK, &json!(0), "")]));
    let crc32 = crc32fast::hash(b"\0\0\0\0t\x01g\x01k l\x01n\x01v\x01p");
    assert_eq!(dump(dir.path(), "a")[1]["prepared"], json!({"born_ms": 5, "crc32": crc32}));
}

#[test]
fn a_label_from_an_earlier_run_is_refused_and_delivers_nothing() {
    let dir = tempdir().unwrap();
    lines(put_json(dir.path(), "s", &[json!({"sys_flag": 4, "offset": 7, "body": "p"})]));
    let commit = json!({"sys_flag": COMMIT, "offset": 8, "prepared_offset": 7, "body": "p"});
    assert_fails(put_json(dir.path(), "s", &[commit]), 1, "offset in its receipt");
    assert_holds(dir.path(), "s", &[], &["p"]);
}
