//! `bench` and `compare`.

use std::fs;

use crate::common::*;
use hdrhistogram::Histogram;
use hdrhistogram::serialization::Deserializer;
use hdrhistogram::serialization::interval_log::{IntervalLogIterator, LogEntry};
use serde_json::{Value, json};
use tempfile::tempdir;

const QUICK: &str = "--json --segment-size 1MiB --duration 100ms --warmup 10ms";

#[test]
fn bench_and_compare_verify_their_runs_and_leave_no_scratch_store() {
    let dir = tempdir().unwrap();
    let flags = "--json --segment-size 1MiB --duration 300ms --warmup 20ms --rate 2000 --producers 2 --topics 2 --consumers 2";
    let compared = &lines(run(dir.path(), &format!("compare --rounds 1 {flags}"), ""))[0];
    let mut reports: Vec<Value> =
        compared["strategies"].as_array().unwrap().iter().map(|row| row["rounds"][0].clone()).collect();
    let skipped = compared["skipped"].as_array().unwrap().iter().filter(|it| it["name"] != "floor").count();
    assert_eq!(reports.len() + skipped, 8);
    reports.extend(lines(run(dir.path(), &format!("bench {flags}"), "")));
    for report in reports {
        assert_eq!((&report["verified"], &report["errors"]), (&json!(true), &json!(0)));
        assert!(report["end_to_end_us"]["p50"].as_f64().unwrap() > 0.0);
        let messages = report["messages"].as_u64().unwrap();
        assert!(
            (1..=600).contains(&messages) && report["log_bytes"].as_u64().unwrap() > messages * 1024,
            "{report}"
        );
        assert!(report["ack_us"]["max"].as_f64() >= report["append_us"]["p50"].as_f64());
    }
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn the_report_is_self_contained_keeps_text_as_text_and_its_logs_hold_every_message() {
    let dir = tempdir().unwrap();
    fs::write(dir.path().join("<script>.txt"), "one\ntwo\n").unwrap();
    let flags = "--strategies group-commit/msync --rounds 2 --sweep --slo p50=1h --arrivals poisson --bodies <script>.txt";
    let printed = &lines(run(dir.path(), &format!("compare {QUICK} --out report {flags}"), ""))[0];
    let read = |name: &str| fs::read_to_string(dir.path().join("report").join(name)).unwrap();
    assert_eq!(printed, &serde_json::from_str::<Value>(&read("compare.json")).unwrap());
    let row = &printed["strategies"][0];
    assert_eq!(
        (&printed["workload"]["size"], &row["flags"]),
        (&Value::Null, &json!("--flush group-commit --io msync"))
    );
    assert!((1..=6).contains(&row["sweep"].as_array().unwrap().len()));
    assert_eq!(printed["slo"]["recommended"].is_string(), row["slo_rate"].is_u64());

    let page = read("compare.html");
    assert!(
        page.contains("&lt;script&gt;.txt")
            && ["<script", "src=", "href=", "url("].iter().all(|it| !page.contains(it))
    );
    assert_eq!(page.matches("<svg").count(), 9);

    let log = read("group-commit-msync.hlog");
    let count = |entry| match entry {
        Ok(LogEntry::Interval(interval)) => {
            let bytes =
                base64::Engine::decode(&base64::prelude::BASE64_STANDARD, interval.encoded_histogram())
                    .unwrap();
            let histogram: Histogram<u64> = Deserializer::new().deserialize(&mut &bytes[..]).unwrap();
            histogram.len()
        }
        other => other.map(|_| 0).unwrap(),
    };
    let messages: u64 =
        row["rounds"].as_array().unwrap().iter().map(|round| round["messages"].as_u64().unwrap()).sum();
    assert_eq!(IntervalLogIterator::new(log.as_bytes()).map(count).sum::<u64>(), messages);
}

#[test]
fn an_objective_that_nothing_meets_leaves_the_reference_recommended() {
    let dir = tempdir().unwrap();
    let results = &lines(run(
        dir.path(),
        &format!("compare {QUICK} --strategies per-append --rounds 1 --slo p50=1ns"),
        "",
    ))[0];
    assert_eq!(results["slo"], json!({"objective": "p50=1ns", "recommended": null, "tied_with": []}));
    assert_eq!(results["recommendation"]["strategy"], "per-append");
}

#[test]
fn only_a_regression_against_a_like_baseline_fails() {
    let dir = tempdir().unwrap();
    let line = format!("compare {QUICK} --strategies group-commit --rounds 1");
    let mut earlier = lines(run(dir.path(), &line, "")).remove(0);
    let mut against = |rate: f64, p99: f64, flags: &str| {
        earlier["strategies"][0]["msgs_per_sec"] = json!({"median": rate, "min": rate, "max": rate});
        earlier["strategies"][0]["ack_p99_us"] = json!({"median": p99, "min": p99, "max": p99});
        fs::write(dir.path().join("earlier.json"), format!("\u{feff}{earlier}")).unwrap();
        run(dir.path(), &format!("{line} --baseline earlier.json{flags}"), "")
    };
    assert_eq!(lines(against(0.1, 1e12, ""))[0]["regressions"], json!([]));
    assert_fails(against(1e12, 1e12, ""), 1, "group-commit: throughput fell");
    assert_fails(against(0.1, 0.001, ""), 1, "group-commit: p99 rose");
    assert_fails(against(0.1, 1e12, " --in-flight 7"), 2, "--in-flight was 256, and is 7");
}

#[test]
fn an_interrupted_comparison_neither_passes_the_check_nor_replaces_the_baseline() {
    let dir = tempdir().unwrap();
    let line = format!("compare {QUICK} --strategies none --rate 100 --out report");
    lines(run(dir.path(), &format!("{line} --rounds 1"), ""));
    let baseline = || fs::read(dir.path().join("report/compare.json")).unwrap();
    let before = baseline();
    let child =
        command(dir.path(), &format!("{line} --rounds 100 --baseline report/compare.json")).spawn().unwrap();
    while !fs::read_dir(dir.path()).unwrap().flatten().any(|entry| entry.path().join("abort").exists()) {
        std::thread::yield_now();
    }
    signal(&child, "INT");
    assert_fails(child.wait_with_output().unwrap(), 1, "interrupted");
    assert_eq!(baseline(), before);
}

#[test]
fn bodies_come_from_a_file_as_people_save_it_or_from_a_range_of_sizes() {
    let dir = tempdir().unwrap();
    let utf16: Vec<u8> = "\u{feff}héllo\r\n\r\nworld".encode_utf16().flat_map(u16::to_le_bytes).collect();
    fs::write(dir.path().join("bodies"), utf16).unwrap();
    let bench = |flags: &str| {
        run(dir.path(), &format!("bench --json --segment-size 1MiB --warmup 0s --rate 50 {flags}"), "")
    };
    lines(bench("--dir own --bodies bodies --arrivals burst:10 --duration 2s"));
    let stored = lines(run(dir.path(), "dump own", ""));
    assert_eq!([&stored[0]["body"], &stored[1]["body"], &stored[2]["body"]], ["héllo", "world", "héllo"]);
    let report = &lines(bench("--size 100..200 --duration 500ms"))[0];
    assert!(
        (100.0..=200.0).contains(
            &(report["bytes_per_sec"].as_f64().unwrap() / report["msgs_per_sec"].as_f64().unwrap())
        )
    );
    assert_fails(bench("--bodies bodies --max-message-size 5"), 1, "line 1 is longer");
    assert_fails(run(dir.path(), "bench --arrivals poisson", ""), 2, "needs --rate");
}

#[test]
fn ctrl_c_still_reports() {
    let dir = tempdir().unwrap();
    let line = "bench --dir kept --json --segment-size 1MiB --rate 100 --warmup 0s --duration 60s";
    let child = command(dir.path(), line).spawn().unwrap();
    while !dir.path().join("kept/abort").exists() {
        std::thread::yield_now();
    }
    signal(&child, "INT");
    let report = &lines(child.wait_with_output().unwrap())[0];
    assert_eq!((&report["interrupted"], &report["verified"]), (&json!(true), &json!(true)));
}
