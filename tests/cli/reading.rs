//! The commands that read a store, and `--config`.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::Command;

use crate::common::*;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

const PUT: &str = "put store --format jsonl --topic t --segment-size 4KiB";

fn filled() -> TempDir {
    let dir = tempdir().unwrap();
    let line = |at: usize| {
        json!({"tag": (["Aa", "BB", "c"][at % 3]), "keys": [(["Aa", "BB"][at % 2])], "body": format!("{at:500}")}).to_string() + "\n"
    };
    lines(run(dir.path(), PUT, (0..20).map(line).collect::<String>()));
    dir
}

fn offsets(dir: &Path, line: &str) -> Vec<u64> {
    lines(run(dir, line, "")).iter().map(|message| message["queue_offset"].as_u64().unwrap()).collect()
}

#[test]
fn get_and_find_select_exactly() {
    let dir = filled();
    let get = |flags: &str| offsets(dir.path(), format!("get store --topic t --queue 0 {flags}").trim());
    assert_eq!(get("").len(), 20);
    assert_eq!(get("--from 12 --tag Aa||c"), [12, 14, 15, 17, 18]);
    assert_eq!(get("--since 2001-01-01T00:00:00Z --count 2"), [0, 1]);
    assert_eq!([get("--since 2999-01-01"), get("--from 20")], [[0; 0]; 2]);
    assert_fails(
        run(dir.path(), "get store --topic t --queue 0 --from 21", ""),
        1,
        "min_offset is 0 and max_offset 20",
    );
    assert_eq!([get("--group g --count 2"), get("--group g --count 2")], [[0, 1], [2, 3]]);

    assert_eq!(offsets(dir.path(), "find store --topic t --key BB --count 3 --since 1h"), [1, 3, 5]);
    let id = lines(run(dir.path(), "dump store", ""))[7]["id"].as_str().unwrap().to_owned();
    assert_eq!(offsets(dir.path(), &format!("find store --id {id}")), [7]);
    assert_fails(
        run(dir.path(), "find store --id 7F00000100002A9F0000000000000001", ""),
        1,
        "no record starts",
    );
    assert_fails(run(dir.path(), "find store --id nonsense", ""), 2, "hex digits");

    let stat = &lines(run(dir.path(), "stat store --json", ""))[0];
    assert_eq!(stat["queues"], json!([{"topic": "t", "queue": 0, "min_offset": 0, "max_offset": 20}]));
    assert_eq!(stat["groups"], json!([{"group": "g", "topic": "t", "queue": 0, "position": 4, "lag": 16}]));
}

#[test]
fn get_follows_a_writer_in_another_process() {
    let dir = filled();
    let mut child =
        command(dir.path(), "get store --topic t --queue 0 --from 19 --follow --count 4").spawn().unwrap();
    let mut printed = BufReader::new(child.stdout.take().unwrap()).lines();
    for expected in 19..23 {
        assert_eq!(
            serde_json::from_str::<Value>(&printed.next().unwrap().unwrap()).unwrap()["queue_offset"],
            expected
        );
        lines(run(dir.path(), PUT, json!({"body": "x".repeat(3000)}).to_string()));
    }
    assert!(child.wait().unwrap().success());
}

#[test]
fn verify_names_the_damaged_file_and_recover_rebuilds_it() {
    let dir = filled();
    assert!(
        String::from_utf8(run(dir.path(), "verify store", "").stdout)
            .unwrap()
            .contains("20 records, 20 queue entries and 20 index")
    );
    fs::remove_dir_all(dir.path().join("store/consumequeue")).unwrap();
    assert_fails(run(dir.path(), "verify store", ""), 3, "consumequeue/t/0/00000000000000000000");
    assert!(String::from_utf8(run(dir.path(), "recover store", "").stdout).unwrap().contains("rebuilt"));
    assert!(run(dir.path(), "verify store", "").status.success());
}

#[test]
fn a_group_does_not_skip_expired_messages() {
    let dir = filled();
    let get = "get store --topic t --queue 0 --count 1";
    let grouped = format!("{get} --group g");
    assert_eq!(offsets(dir.path(), &grouped), [0]);
    assert!(run(dir.path(), "trim store --retention-size 8KiB", "").status.success());
    let first = offsets(dir.path(), get)[0];
    for _ in 0..2 {
        assert_fails(run(dir.path(), &grouped, ""), 1, &format!("min_offset is {first}"));
    }
    assert_fails(run(dir.path(), &grouped, ""), 1, &format!("messages 1 to {} were deleted", first - 1));
    assert_eq!(offsets(dir.path(), &format!("{grouped} --skip-expired")), [first]);
    assert_eq!(offsets(dir.path(), &grouped), [first + 1]);
}

#[test]
fn trim_has_a_dry_run() {
    let dir = filled();
    let min_offset = || lines(run(dir.path(), "stat store --json", ""))[0]["min_offset"].clone();
    assert_fails(run(dir.path(), "trim store", ""), 2, "--retention");
    for (flag, says, min) in [(" --dry-run", "would delete 2 segments", 0), ("", "deleted 2 segments", 8192)]
    {
        let output = run(dir.path(), &format!("trim store --retention-size 8KiB{flag}"), "");
        assert!(String::from_utf8(output.stdout).unwrap().contains(says));
        assert_eq!(min_offset(), min);
    }
}

#[test]
fn copying_a_dump_keeps_transactions_undelivered_or_decided() {
    let dir = tempdir().unwrap();
    let input = [
        json!({"offset": 50, "sys_flag": 4, "body": "a"}),
        json!({"offset": 60, "sys_flag": 4, "body": "b"}),
        json!({"sys_flag": 8, "prepared_offset": 60, "body": "b"}),
    ];
    lines(run(dir.path(), PUT, input.map(|line| line.to_string()).join("\n")));
    assert_eq!(offsets(dir.path(), "get store --topic t --queue 0"), [0]);
    assert_eq!(lines(run(dir.path(), "stat store --json", ""))[0]["undecided_transactions"], 1);
}

#[test]
fn a_config_is_read_as_people_save_it_and_flags_win() {
    let plain = "# sizes\nbrokerName=a\ndeleteWhen=04\nmappedFileSizeCommitLog=8192\n";
    let utf16 = |text: &str| format!("\u{feff}{text}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let odd = "! Zürich\r\n\r\n deleteWhen 04\r\n  mappedFileSizeCommitLog : 81\\\r\n   92";
    let saved: [Vec<u8>; 4] = [
        plain.into(),
        utf16(plain),
        format!("\u{feff}{odd}").into(),
        [&b"#\xfc\n"[..], plain.as_bytes()].concat(),
    ];
    for (bytes, (flag, size)) in
        saved.iter().flat_map(|bytes| [(bytes, ("", 8192)), (bytes, (" --segment-size 4KiB", 4096))])
    {
        let dir = tempdir().unwrap();
        fs::write(dir.path().join("conf"), bytes).unwrap();
        let warning = String::from_utf8(
            run(dir.path(), &format!("put store --topic t --config conf{flag}"), "a\n").stderr,
        )
        .unwrap();
        assert!(warning.contains("no effect: deleteWhen\n") && !warning.contains("brokerName"), "{warning}");
        assert_eq!(lines(run(dir.path(), "stat store --json", ""))[0]["segment_size"], size);
    }
    let dir = tempdir().unwrap();
    for (text, says) in
        [("\nmaxIndexNum=many", "line 2: maxIndexNum"), ("enableDLegerCommitLog=true", "DLedger")]
    {
        fs::write(dir.path().join("conf"), text).unwrap();
        assert_fails(run(dir.path(), "stat store --config conf", ""), 1, says);
    }
}

#[test]
fn ten_thousand_queues_need_few_descriptors() {
    let dir = tempdir().unwrap();
    let line = |at: usize| {
        json!({"topic": format!("t{}", at / 100), "queue": at % 100, "body": ""}).to_string() + "\n"
    };
    fs::write(dir.path().join("input"), (0..10_000).map(line).collect::<String>()).unwrap();
    let script = "ulimit -n 128 && $0 put store input --format jsonl --segment-size 64KiB >/dev/null && $0 verify store >&2 && $0 stat store --json";
    let output = Command::new("sh")
        .current_dir(dir.path())
        .args(["-c", script, env!("CARGO_BIN_EXE_uringlog")])
        .output();
    let stat = &lines(output.unwrap())[0];
    assert_eq!(
        (stat["queues"].as_array().unwrap().len(), &stat["files"][1]["count"]),
        (10_000, &json!(10_000))
    );
    assert!(stat["files"][1]["disk_bytes"].as_u64().unwrap() <= 10_000 * (64 << 10));
}

#[test]
fn repair_only_shows_until_it_is_applied() {
    let dir = filled();
    let segment = dir.path().join("store/commitlog/00000000000000000000");
    let mut bytes = fs::read(&segment).unwrap();
    bytes[900] ^= 1;
    fs::write(&segment, &bytes).unwrap();
    let shown = run(dir.path(), "repair store", "");
    assert!(String::from_utf8_lossy(&shown.stdout).contains("lost: topic t, queue 0, offsets 1 to 1"));
    assert_fails(shown, 3, "--apply");
    assert!(fs::read(&segment).unwrap() == bytes);
    assert!(
        ["repair store --apply", "verify store"]
            .iter()
            .all(|line| run(dir.path(), line, "").status.success())
    );
    assert_eq!(offsets(dir.path(), "get store --topic t --queue 0 --count 3"), [0, 2, 3]);
}

#[test]
fn stat_leaves_out_what_only_the_writer_knows() {
    let dir = filled();
    let page = String::from_utf8(run(dir.path(), "stat store --prometheus", "").stdout).unwrap();
    assert!(page.contains("uringlog_waiting_messages{store=\"store\"} 0\n"), "{page}");
    for unknown in ["_total", "sync_seconds", "sync_group", "unsynced", "dispatch_lag", "mapped"] {
        assert!(!page.contains(unknown), "{page}");
    }
}
