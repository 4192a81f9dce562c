//! `bench`: batches, rates, processor time and backlogs.

use std::fs;
use std::path::Path;
use std::time::{Duration, Instant};

use crate::common::*;
use serde_json::{Value, json};
use tempfile::tempdir;

const BENCH: &str = "bench --segment-size 1MiB --size 100 --index-slots 1000 --index-entries 100000";

fn report(dir: &Path, flags: &str) -> Value {
    let report = lines(run(dir, &format!("{BENCH} --json {flags}"), "")).remove(0);
    assert_eq!((&report["verified"], &report["errors"]), (&json!(true), &json!(0)), "{report}");
    report
}

fn text(dir: &Path, flags: &str) -> String {
    let output = run(dir, &format!("{BENCH} {flags}"), "");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[test]
fn a_batch_is_adjacent_records_of_one_queue_and_counts_stay_in_messages() {
    let dir = tempdir().unwrap();
    let flags = "--dir kept --batch 10 --producers 2 --consumers 2 --rate 2k --warmup 0s --duration 500ms";
    let report = report(dir.path(), flags);
    assert_eq!((&report["workload"]["batch"], &report["workload"]["rate"]), (&json!(10), &json!(2000)));
    let stored = lines(run(dir.path(), "dump kept", ""));
    assert_eq!(report["messages"], stored.len());
    assert!((10..=1000).contains(&stored.len()) && stored.len().is_multiple_of(10), "{report}");
    let body_bytes = report["bytes_per_sec"].as_f64().unwrap() / report["msgs_per_sec"].as_f64().unwrap();
    assert_eq!(body_bytes.round(), 100.0);
    for batch in stored.chunks(10) {
        let first = batch[0]["queue_offset"].as_u64().unwrap();
        for (message, offset) in batch.iter().zip(first..) {
            assert_eq!((&message["queue"], &message["queue_offset"]), (&batch[0]["queue"], &json!(offset)));
        }
    }
}

#[test]
fn in_flight_counts_the_messages_of_batches() {
    let dir = tempdir().unwrap();
    // Only one batch fits in flight, so each needs a sync of its own.
    let report = report(dir.path(), "--batch 8 --in-flight 15 --warmup 0s --duration 200ms");
    assert!(report["syncs"].as_u64().unwrap() * 8 >= report["messages"].as_u64().unwrap(), "{report}");
}

#[test]
fn flags_that_cannot_apply_are_refused_before_a_store_is_made() {
    let dir = tempdir().unwrap();
    let fails = |line: &str, text: &str| assert_fails(run(dir.path(), line, ""), 2, text);
    for command in ["bench", "compare"] {
        fails(&format!("{command} --batch 0"), "from 1 to");
        fails(&format!("{command} --batch 1k"), "--batch is 1000, but --in-flight allows only 256");
        fails(&format!("{command} --batch 100 --size 64KiB"), "--max-message-size and --segment-size allow");
        fails(
            &format!("{command} --batch 100 --rate 10 --duration 1s"),
            "a batch of 100 is more than --rate",
        );
        fails(&format!("{command} --rate 10x"), "10k or 1.5M");
        fails(&format!("{command} --rate 1001M"), "from 1 to 1000000000");
        fails(&format!("{command} --backlog 1k"), "--backlog needs --consumers");
    }
    fails("bench --min-sync-interval 1m", "expected at most 1s");
    if cfg!(feature = "server") {
        let listener = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
        let connect = format!("bench --connect {}", listener.local_addr().unwrap());
        fails(&format!("{connect} --batch 2"), "--batch needs a local store");
        fails(&format!("{connect} --backlog 2 --consumers 1"), "--backlog needs a local store");
        for flag in ["--no-recycle", "--retention-consumed", "--segment-age 1s", "--min-sync-interval 1ms"] {
            fails(&format!("{connect} {flag}"), "cannot be used with");
        }
    }
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn a_rate_that_is_not_held_is_reported() {
    let dir = tempdir().unwrap();
    let impossible = "--rate 1000M --warmup 0s --duration 100ms";
    assert_eq!(report(dir.path(), impossible)["rate_missed"], true);
    let printed = text(dir.path(), impossible);
    assert!(printed.contains("RATE MISSED reached") && printed.contains("of the 1,000,000,000"), "{printed}");

    // The only message is due at the start, and has the whole run to be sent.
    let easy = "--rate 1 --flush none --warmup 0s --duration 1s";
    assert_eq!(report(dir.path(), easy)["rate_missed"], false);
    assert!(!text(dir.path(), "--warmup 0s --duration 50ms").contains("MISSED"));
}

#[test]
fn a_producer_that_starts_after_the_end_sends_its_first_message_if_that_was_due() {
    let dir = tempdir().unwrap();
    // Starting this many threads takes longer than the run.
    let flags = "--producers 1000 --warmup 0s --duration 10ms";
    let late = report(dir.path(), &format!("{flags} --rate 100k"));
    assert_eq!((&late["messages"], &late["rate_missed"]), (&json!(1000), &json!(true)));
    assert_eq!(report(dir.path(), &format!("{flags} --rate 1"))["messages"], 1);
}

#[test]
fn waking_late_with_nothing_in_flight_is_no_missed_rate() {
    let dir = tempdir().unwrap();
    let line = format!("{BENCH} --json --dir kept --rate 1 --flush none --warmup 0s --duration 1s");
    let bench = command(dir.path(), &line).spawn().unwrap();
    let began = Instant::now();
    while run(dir.path(), "dump kept", "").stdout.is_empty() {
        assert!(began.elapsed() < Duration::from_secs(60), "the only message was never sent");
    }
    signal(&bench, "STOP");
    std::thread::sleep(Duration::from_millis(1500));
    signal(&bench, "CONT");
    assert_eq!(lines(bench.wait_with_output().unwrap())[0]["rate_missed"], false);
}

#[test]
fn processor_time_is_of_the_measured_time_only() {
    let dir = tempdir().unwrap();
    let flags = "--flush none --warmup 1s --duration 100ms";
    let report = report(dir.path(), flags);
    let micros = report["cpu_us_per_message"].as_f64().unwrap() * report["messages"].as_f64().unwrap();
    // The cores cannot give more than this. With few of them, the warm-up would exceed it.
    let cores = fs::read_to_string("/proc/stat").unwrap().matches("\ncpu").count() as f64;
    let most = (report["seconds"].as_f64().unwrap() + 0.02) * cores * 1e6;
    assert!(micros > 0.0 && micros <= most, "{report}");
    assert!(text(dir.path(), "--warmup 0s --duration 200ms").contains("for each message"));
}

#[test]
fn consumers_start_behind_a_backlog_which_is_not_measured() {
    let dir = tempdir().unwrap();
    let flags = "--backlog 1k --batch 3 --consumers 2 --producers 2 --rate 90 --warmup 0s --duration 1s";
    let report = report(dir.path(), &format!("{flags} --dir kept"));
    let backlog = &report["backlog"];
    let messages = report["messages"].as_u64().unwrap();
    assert!(messages <= 90, "{report}");
    assert_eq!(backlog["messages"], 1002);
    assert_eq!(lines(run(dir.path(), "dump kept", "")).len() as u64, 1002 + messages);
    let rate = backlog["read_msgs_per_sec"].as_f64().unwrap();
    assert_eq!(backlog["caught_up"], backlog["caught_up_seconds"].is_f64());
    match backlog["caught_up_seconds"].as_f64() {
        Some(seconds) => {
            assert!((1002..=1002 + messages).contains(&((rate * seconds).round() as u64)), "{report}");
            assert!(backlog["unread"].as_u64().unwrap() <= messages, "{report}");
        }
        None => assert!(backlog["unread"].as_u64().unwrap() > 0, "{report}"),
    }
    // A stamp from before the measured time would show as a latency of over an hour.
    assert!(report["end_to_end_us"]["max"].as_f64().unwrap() <= report["seconds"].as_f64().unwrap() * 1e6);
    assert!(text(dir.path(), flags).contains("backlog     1,002 messages; the consumers read"));
}

#[test]
fn a_backlog_that_retention_deletes_is_an_error() {
    let dir = tempdir().unwrap();
    let line = "bench --segment-size 64KiB --retention-size 128KiB --backlog 2k --consumers 1 --warmup 0s";
    assert_fails(run(dir.path(), line, ""), 1, "retention deleted a part of the backlog");
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn the_intervals_are_the_seconds_of_the_run_and_add_up_to_it() {
    let dir = tempdir().unwrap();
    let report = report(dir.path(), "--rate 200 --warmup 0s --duration 2300ms");
    let intervals = report["intervals"].as_array().unwrap();
    let figure = |interval: &serde_json::Value, name: &str| interval[name].as_f64().unwrap();
    assert_eq!(
        (intervals.len(), figure(&intervals[0], "seconds"), figure(&intervals[1], "seconds")),
        (3, 1.0, 1.0)
    );
    let messages: f64 = intervals.iter().map(|it| figure(it, "msgs_per_sec") * figure(it, "seconds")).sum();
    assert_eq!(messages.round(), figure(&report, "messages"));
    for name in ["ack_p99_us", "sync_p99_us", "sync_mean_us", "stalls", "steal_ms", "throttled_ms"] {
        assert!(intervals.iter().any(|interval| interval[name].is_number()), "{name}");
    }
}
