//! The command line, as scripts use it.

use std::fs;
use std::io::{BufRead, BufReader, Write};

use crate::common::*;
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
        let expected = json!({"offset": 0, "size": 174, "id": receipts[0]["id"], "topic": "orders", "queue": 2, "queue_offset": 0,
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

#[test]
fn put_stores_all_its_input_although_nobody_reads_the_receipts() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("input"), "line\n".repeat(10_000)).unwrap();
    let mut child = command(dir.path(), &format!("{PUT} input")).spawn().unwrap();
    drop(child.stdout.take());
    assert!(child.wait().unwrap().success());
    assert_eq!(lines(run(dir.path(), "stat store --json", ""))[0]["queues"][0]["max_offset"], 10_000);
}

#[test]
fn a_json_line_may_spell_values_otherwise_but_not_names() {
    let dir = tempdir().unwrap();
    let put = |line: &str| run(dir.path(), &format!("{PUT} --format jsonl"), format!("\n{line}"));
    lines(put(
        "\u{feff}{\"queue\":1.0,\"flag\":-2e0,\"born_ms\":1.700000000001E12,\"body_base64\":\"/w\\nA\"}",
    ));
    for (field, says) in [
        (r#""queue":1.5"#, "1.5"),
        (r#""queue":-1.0"#, "-1"),
        (r#""producer":"p","sequence":9007199254740993.0"#, "floating point"),
        (r#""deliver_at":1"#, "unknown field `deliver_at`"),
        (r#""Queue":1"#, "unknown field `Queue`"),
        (r#""sys_flag":8,"prepared":{"crc":1}"#, "unknown field `crc`"),
        (r#""prepared_offset":97"#, "needs the sys_flag 8"),
    ] {
        let output = put(&format!(r#"{{"body":"x",{field}}}"#));
        assert_fails(output.clone(), 1, "line 2");
        assert_fails(output, 1, says);
    }
    let [stored] = &lines(run(dir.path(), "dump store", ""))[..] else { panic!("one message was stored") };
    let fields = ["queue", "flag", "born_ms", "body_base64"].map(|name| stored[name].clone());
    assert_eq!(fields, [json!(1), json!(-2), json!(1_700_000_000_001_i64), json!("/wA=")]);
}

#[test]
fn a_receipt_has_no_queue_offset_for_a_message_that_is_in_no_queue() {
    let dir = tempdir().unwrap();
    let input = r#"{"sys_flag":4,"body":"prepared"}
        {"sys_flag":12,"prepared_offset":0,"body":""}
        {"deliver_at_ms":4e12,"body":"timed"}
        {"deliver_at_ms":1,"body":"overdue"}"#;
    let receipts = lines(run(dir.path(), &format!("{PUT} --format jsonl"), input));
    assert_eq!(
        Value::from_iter(receipts.iter().map(|it| it["queue_offset"].clone())),
        json!([null, null, null, 0])
    );
}
