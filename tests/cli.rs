//! The command line, as scripts use it.
#![cfg(feature = "cli")]

mod common;

use std::fs;
use std::io::{BufRead, BufReader, Write};

use common::*;
use serde_json::{Value, json};
use tempfile::tempdir;

const PUT: &str = "put store --segment-size 64KiB --topic t";

#[test]
fn dump_prints_what_put_took_and_can_be_put_again() {
    let dir = tempdir().unwrap();
    let input = r#"{"topic":"orders","queue":2,"tag":"paid","keys":["a","b"],"properties":{"region":"eu"},"flag":-4,"born_ms":5,"body":"héllo"}

        {"body_base64":"/wA=","sys_flag":769}"#;
    let receipts = lines(run(dir.path(), &format!("{PUT} --format jsonl"), input));
    assert_eq!(
        receipts[0],
        json!({"offset": 0, "id": "7F00000100002A9F0000000000000000", "topic": "orders", "queue": 2, "queue_offset": 0})
    );

    let dump = run(dir.path(), "dump store", "");
    lines(run(dir.path(), "put copy --segment-size 64KiB --format jsonl", &dump.stdout));
    for mut messages in [lines(dump), lines(run(dir.path(), "dump copy", ""))] {
        assert!(messages[0].as_object_mut().unwrap().remove("store_ms").unwrap().as_i64().unwrap() > 0);
        let expected = json!({"offset": 0, "size": 152, "id": receipts[0]["id"], "topic": "orders", "queue": 2, "queue_offset": 0,
            "tag": "paid", "keys": ["a", "b"], "properties": {"region": "eu"}, "flag": -4, "sys_flag": 0, "born_ms": 5, "body": "héllo"});
        assert_eq!(messages[0], expected);
        assert_eq!(
            [&messages[1]["body_base64"], &messages[1]["tag"], &messages[1]["sys_flag"]],
            [&json!("/wA="), &Value::Null, &json!(769)]
        );
    }
}

#[test]
fn a_receipt_comes_while_input_is_awaited_and_a_second_writer_is_refused() {
    let dir = tempdir().unwrap();
    let mut child = command(dir.path(), PUT).spawn().unwrap();
    child.stdin.as_mut().unwrap().write_all(b"a\n").unwrap();
    let mut receipts = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(receipts.next().unwrap().unwrap().contains(r#""queue_offset":0"#));
    assert_fails(run(dir.path(), PUT, "b\n"), 1, "already open");
    assert_eq!(lines(run(dir.path(), "dump store", "")).len(), 1);
    assert!(child.wait().unwrap().success());
}

#[test]
fn every_receipt_survives_kill_9() {
    let dir = tempdir().unwrap();
    let mut acknowledged = Vec::new();
    let settings = [
        "--io auto",
        "--io syscall",
        "--io msync",
        "--write-path staged",
        "--flush none",
        "--flush per-append",
    ];
    for (round, setting) in settings.iter().enumerate() {
        let mut child = command(dir.path(), &format!("{PUT} {setting}")).spawn().unwrap();
        let mut stdin = child.stdin.take().unwrap();
        let body = move |at: usize| format!("{round}-{at}-{}", "x".repeat(at % 500));
        let feeder =
            std::thread::spawn(move || (0..200_000).try_for_each(|at| writeln!(stdin, "{}", body(at))));
        for (at, line) in BufReader::new(child.stdout.take().unwrap()).lines().enumerate() {
            if let Ok(receipt) = serde_json::from_str::<Value>(&line.unwrap()) {
                acknowledged.push((receipt, body(at)));
            }
            if at == 700 {
                child.kill().unwrap();
            }
        }
        assert!(!child.wait().unwrap().success() && feeder.join().unwrap().is_err());
    }

    let before_recovery = lines(run(dir.path(), "dump store", ""));
    assert!(
        String::from_utf8(run(dir.path(), "recover store", "").stdout).unwrap().contains("did not close")
    );
    let stored = lines(run(dir.path(), "dump store", ""));
    assert!(stored == before_recovery);
    assert!(stored.iter().enumerate().all(|(at, message)| message["queue_offset"] == at));
    for (receipt, body) in acknowledged {
        let message = &stored[receipt["queue_offset"].as_u64().unwrap() as usize];
        assert_eq!((&message["offset"], &message["body"]), (&receipt["offset"], &json!(body)));
    }
}

#[test]
fn exit_statuses_tell_failure_usage_and_damage_apart() {
    let dir = tempdir().unwrap();
    let fails =
        |line: &str, input: &str, status, text| assert_fails(run(dir.path(), line, input), status, text);
    fails("put store", "", 2, "--topic");
    fails("put store --topic a/b", "", 2, "a/b");
    fails("put store --topic t --segment-size 1", "", 2, "segment size");
    fails("put store --topic t --flush often", "", 2, "group-commit");
    fails("bench --size 1GiB", "", 2, "--size");
    fails("bench --producers 0", "", 2, "--producers");
    fails("dump store", "", 1, "no store");
    fails("recover store", "", 1, "no store");
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);

    fails(
        &format!("{PUT} --format jsonl"),
        "{\"body\":\"a\"}\n{\"body\":\"b\"}\nnonsense\n",
        1,
        "line 3 (the 2 messages",
    );
    fails(&format!("{PUT} --max-message-size 10"), &"x".repeat(5000), 1, "too long");
    fails("bench --dir store", "", 2, "not empty");
    let segment = dir.path().join("store/commitlog/00000000000000000000");
    let mut bytes = fs::read(&segment).unwrap();
    bytes[88] ^= 1;
    fs::write(&segment, bytes).unwrap();
    fails("dump store", "", 3, "00000000000000000000 is damaged: at log offset 0");
}

#[test]
fn a_closed_pipe_ends_dump_quietly() {
    let dir = tempdir().unwrap();
    lines(run(dir.path(), PUT, "line\n".repeat(3000)));
    let mut child = command(dir.path(), "dump store").spawn().unwrap();
    drop(child.stdout.take());
    let output = child.wait_with_output().unwrap();
    assert!(output.status.success() && !String::from_utf8_lossy(&output.stderr).contains("pipe"));
}
