//! `compare`: its verdict, its strategies, the floor, and what it says of each run.

use std::fs;
use std::path::Path;

use crate::common::*;
use serde_json::{Value, json};
use tempfile::{TempDir, tempdir_in};

const COMPARE: &str = "compare --rounds 1 --warmup 0s --index-slots 1000 --index-entries 100000";
const QUICK: &str = "--segment-size 1MiB --duration 150ms";

/// These tests need a disk with `O_DIRECT`, and `/tmp` may be a tmpfs.
fn on_disk() -> TempDir {
    tempdir_in(env!("CARGO_TARGET_TMPDIR")).unwrap()
}

fn results(dir: &Path, flags: &str) -> Value {
    lines(run(dir, &format!("{COMPARE} {QUICK} --json {flags}"), "")).remove(0)
}

/// Runs with `--out`, and returns the text, the JSON and the page.
fn all_forms(dir: &Path, flags: &str) -> (String, Value, String) {
    let output = run(dir, &format!("{COMPARE} --out report {flags}"), "");
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    let read = |name: &str| fs::read_to_string(dir.join("report").join(name)).unwrap();
    let json = serde_json::from_str(&read("compare.json")).unwrap();
    (String::from_utf8(output.stdout).unwrap(), json, read("compare.html"))
}

fn names(results: &Value) -> Vec<&str> {
    results["strategies"].as_array().unwrap().iter().map(|row| row["strategy"].as_str().unwrap()).collect()
}

#[test]
fn the_direct_strategy_the_floor_and_processor_time_are_in_every_form() {
    let dir = on_disk();
    let flags = format!("{QUICK} --flush group-commit --producers 2 --in-flight 9 --batch 4");
    let (text, results, page) = all_forms(dir.path(), &flags);
    let direct = &results["strategies"][4];
    assert_eq!((names(&results).len(), &direct["strategy"]), (6, &json!("group-commit/direct")));
    assert_eq!((&direct["rounds"][0]["write_path"], &direct["verified"]), (&json!("direct"), &json!(true)));
    assert!(direct["cpu_us_per_message"]["median"].as_f64().unwrap() > 0.0);
    assert_eq!(direct["cpu_us_per_message"]["median"], direct["rounds"][0]["cpu_us_per_message"]);

    let floor = &results["floor"];
    let record_bytes = floor["record_bytes"].as_u64().unwrap();
    assert!((1100..1220).contains(&record_bytes), "{floor}");
    assert_eq!((&floor["window"], &floor["write_bytes"]), (&json!(16), &json!(16 * record_bytes)));
    assert_eq!(floor["prewritten"], false);
    let [rate, limit] = [direct, floor].map(|it| it["msgs_per_sec"]["median"].as_f64().unwrap());
    assert!((direct["share_of_floor"].as_f64().unwrap() - rate / limit).abs() < 1e-9);
    for form in [text, page] {
        for part in ["group-commit/direct", "of floor", "cpu/msg", "The floor: with 16 in flight"] {
            assert!(form.contains(part), "{part} is not in {form}");
        }
    }
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}

#[test]
fn every_form_opens_with_the_recommendation_and_the_series_has_every_run() {
    let dir = on_disk();
    let flags = format!("{QUICK} --strategies group-commit,group-commit/direct/sync,none");
    let (text, results, page) = all_forms(dir.path(), &flags);
    let advice = &results["recommendation"];
    let [reason, flags, rust] = ["reason", "flags", "rust"].map(|field| advice[field].as_str().unwrap());
    // One pair shows nothing, however far apart its runs are.
    assert_eq!(
        reason,
        "Use the default, group-commit: no other durable strategy was shown to be more than 10% faster, and a power cut loses nothing acknowledged."
    );
    assert_eq!((&advice["strategy"], flags), (&json!("group-commit"), "--flush group-commit"));
    assert!(text.starts_with(&format!("{reason}\n    {flags}\n    {rust}\n")), "{text}");
    assert!(page.find(reason).unwrap() < page.find("<table").unwrap());
    for form in [&text, &page] {
        for part in [
            "run again with --strategies group-commit,group-commit/direct/sync --budget",
            "The device: ",
            "O_DSYNC",
        ] {
            assert!(form.contains(part), "{part} is not in {form}");
        }
    }

    let rows = results["strategies"].as_array().unwrap();
    assert_eq!(rows[0]["against_default"], json!({"median": 1.0, "low": 1.0, "high": 1.0, "pairs": 0}));
    assert_eq!(rows[1]["flags"], "--flush group-commit --write-path direct --sync-after-write");
    let rate = |row: &Value| row["rounds"][0]["msgs_per_sec"].as_f64().unwrap();
    assert!(
        (rows[1]["against_default"]["median"].as_f64().unwrap() - rate(&rows[1]) / rate(&rows[0])).abs()
            < 1e-9
    );
    assert_eq!((&rows[1]["verdict"], &rows[1]["verified"]), (&json!("undecided"), &json!(true)));

    let csv = fs::read_to_string(dir.path().join("report/intervals.csv")).unwrap();
    let table: Vec<Vec<&str>> = csv.lines().map(|line| line.split(',').collect()).collect();
    assert_eq!((table.len(), table[0][4]), (4, "msgs_per_sec"));
    for (line, row) in table[1..].iter().zip(rows) {
        assert_eq!((line.len(), line[0], line[1]), (table[0].len(), row["strategy"].as_str().unwrap(), "1"));
        assert!((line[4].parse::<f64>().unwrap() - rate(row)).abs() < 0.01);
    }
}

#[test]
fn a_strategy_that_is_far_better_is_recommended_and_a_lossy_one_is_not() {
    let dir = on_disk();
    // Only group commit is held to one sync a second.
    let line = "compare --json --rounds 6 --in-flight 1 --min-sync-interval 1s --duration 100ms --warmup 0s \
        --index-slots 1000 --index-entries 100000 --strategies group-commit,per-append,none";
    let results = lines(run(dir.path(), line, "")).remove(0);
    let advice = &results["recommendation"];
    assert_eq!(advice["flags"], "--flush per-append", "{results}");
    assert!(
        advice["reason"].as_str().unwrap().contains(") that of the default, and a power cut loses nothing")
    );
    let row = &results["strategies"][1];
    assert_eq!(
        (&row["verdict"], &row["place"], &row["against_default"]["pairs"]),
        (&json!("better"), &json!(1), &json!(6))
    );
    assert_eq!(results["strategies"][0]["place"], 2);
}

#[test]
fn a_budget_ends_the_rounds_and_a_lone_strategy_stops_by_itself() {
    let dir = on_disk();
    let rounds = |flags: &str| -> Vec<usize> {
        let line =
            format!("compare --json --index-slots 1000 --rate 100 --duration 20ms --warmup 0s {flags}");
        let results = lines(run(dir.path(), &line, "")).remove(0);
        assert_eq!(results["recommendation"]["strategy"], names(&results)[0]);
        results["strategies"]
            .as_array()
            .unwrap()
            .iter()
            .map(|row| row["rounds"].as_array().unwrap().len())
            .collect()
    };
    // Two strategies share each run of the default.
    assert_eq!(rounds("--budget 1ms --strategies group-commit,per-append,interval,none"), [2, 1, 1, 1]);
    assert_eq!(rounds("--budget 1h --strategies none"), [12]);
    assert_fails(run(dir.path(), "compare --budget 5s --rounds 2", ""), 2, "cannot be used with");
}

#[test]
fn runs_that_share_a_store_are_all_verified_and_leave_nothing() {
    let dir = on_disk();
    let line = "compare --json --strategies none --budget 1h --segment-size 256KiB --duration 20ms --index-slots 1000";
    let results = lines(run(dir.path(), line, "")).remove(0);
    let rounds = results["strategies"][0]["rounds"].as_array().unwrap();
    assert_eq!(rounds.iter().filter(|round| round["verified"] == true).count(), 12);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn retention_frees_segments_in_the_measured_time_with_no_flag() {
    let dir = on_disk();
    let line =
        "compare --json --rounds 1 --strategies none --segment-size 64KiB --duration 50ms --index-slots 1000";
    let row = &lines(run(dir.path(), line, ""))[0]["strategies"][0];
    assert_eq!((&row["steady_state"], &row["verified"]), (&json!(true), &json!(true)));
}

#[test]
fn syncs_that_reach_no_disk_get_a_warning() {
    let (text, results, page) =
        all_forms(tempdir_in("/dev/shm").unwrap().path(), &format!("{QUICK} --strategies group-commit"));
    assert_eq!(results["warnings"].as_array().unwrap().len(), 1);
    assert!([text, page].iter().all(|form| form.contains("too fast to have reached stable storage")));
}

#[test]
fn the_floor_of_one_message_is_prewritten_and_buffered_strategies_get_no_share() {
    let results = results(on_disk().path(), "--strategies none --in-flight 1");
    assert_eq!((&results["floor"]["window"], &results["floor"]["prewritten"]), (&json!(1), &json!(true)));
    assert_eq!(results["strategies"][0]["share_of_floor"], Value::Null);
}

#[test]
fn ctrl_c_during_the_floor_leaves_no_file() {
    let dir = on_disk();
    let line = "compare --json --strategies none --rounds 100 --segment-size 1MiB --rate 100 --in-flight 2 --warmup 0s --duration 500ms";
    let mut child = command(dir.path(), line).spawn().unwrap();
    while !fs::read_dir(dir.path()).unwrap().flatten().any(|entry| entry.path().join("floor").exists()) {
        assert!(child.try_wait().unwrap().is_none(), "the floor was never measured");
        std::thread::sleep(std::time::Duration::from_millis(1));
    }
    signal(&child, "INT");
    assert_eq!(lines(child.wait_with_output().unwrap())[0]["interrupted"], true);
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 0);
}

#[test]
fn a_direct_strategy_that_cannot_open_is_skipped_unless_it_is_the_only_one() {
    let dir = on_disk();
    // The direct write path refuses segments that are not whole blocks.
    let flags = "--segment-size 1000000 --duration 100ms --strategies group-commit/direct";
    let (text, results, page) = all_forms(dir.path(), &format!("{flags},none"));
    assert_eq!(
        (names(&results), &results["skipped"][0]["name"]),
        (vec!["none"], &json!("group-commit/direct"))
    );
    for form in [text, page] {
        assert!(form.contains("Skipped group-commit/direct: the direct write path needs"), "{form}");
    }
    assert_fails(
        run(dir.path(), &format!("{COMPARE} {flags}"), ""),
        2,
        "group-commit/direct cannot run here",
    );
}

#[test]
fn recycling_is_compared_unless_consumers_rule_out_retention() {
    let dir = on_disk();
    let results = results(dir.path(), "--flush group-commit");
    assert_eq!(names(&results)[5..], ["group-commit/no-recycle"]);
    let row = &results["strategies"][5];
    assert_eq!(row["flags"], "--flush group-commit --no-recycle");
    assert_eq!(row["verified"], true);
    for flags in ["--strategies none,group-commit/mmap/recycle", "--strategies group-commit/no-recycle"] {
        assert_fails(
            run(dir.path(), &format!("{COMPARE} {flags} --consumers 1"), ""),
            2,
            "needs --retention-size",
        );
    }
}

#[test]
fn the_loss_window_comes_from_the_settings() {
    let dir = on_disk();
    fs::write(dir.path().join("broker.conf"), "flushIntervalCommitLog=2000\n").unwrap();
    for (flags, window) in
        [("", "500 ms"), (" --flush-interval 20ms", "20 ms"), (" --config broker.conf", "2 s")]
    {
        let results = results(dir.path(), &format!("--strategies interval --rate 100 --in-flight 2{flags}"));
        let row = &results["strategies"][0];
        assert_eq!(row["power_cut_loses"], format!("the last {window} (more at a trickle)"));
        assert_eq!(row["flags"].as_str().unwrap().ends_with("--flush-interval 20ms"), window == "20 ms");
    }
}

#[test]
fn spaced_syncs_are_measured_and_named_for_group_commit_alone() {
    let dir = on_disk();
    let flags = "--strategies group-commit,none --in-flight 1 --min-sync-interval 2500us";
    let results = results(dir.path(), flags);
    for row in results["strategies"].as_array().unwrap() {
        let flags = row["flags"].as_str().unwrap();
        let is_spaced = flags.starts_with("--flush group-commit");
        assert_eq!(flags.ends_with("--min-sync-interval 2500us"), is_spaced, "{flags}");
        if is_spaced {
            let round = &row["rounds"][0];
            let most = round["seconds"].as_f64().unwrap() * 400.0 + 2.0;
            assert!(round["messages"].as_f64().unwrap() <= most, "{round}");
        }
    }
}

#[test]
fn a_missed_rate_and_a_backlog_are_in_every_form() {
    let dir = on_disk();
    let flags = format!("{QUICK} --strategies group-commit --rate 1000M --consumers 1 --backlog 500");
    let (text, results, page) = all_forms(dir.path(), &flags);
    let row = &results["strategies"][0];
    assert_eq!((&row["rate_missed"], &row["share_of_floor"]), (&json!(true), &Value::Null));
    let round = &row["rounds"][0]["backlog"];
    assert_eq!(round["messages"], 500);
    assert_eq!(row["backlog"]["read_msgs_per_sec"]["median"], round["read_msgs_per_sec"]);
    assert_eq!(row["backlog"]["rounds_caught_up"] == 1, round["caught_up"]);
    for form in [text, page] {
        assert!(form.contains("RATE MISSED: in 1 of 1 rounds") && form.contains("backlog read/s"), "{form}");
    }
}

#[test]
fn a_baseline_without_the_newer_fields_is_of_single_messages() {
    let dir = on_disk();
    let spread = |value: f64| json!({"median": value, "min": value, "max": value});
    let baseline = json!({
        "workload": {"producers": 1, "in_flight": 256, "size": "1024", "bodies": null, "rate": null,
                     "arrivals": "steady", "topics": 1, "queues": 8, "consumers": 0},
        "seconds_per_round": 0.15, "segment_size": 1 << 20, "interrupted": false,
        "strategies": [{"strategy": "group-commit", "msgs_per_sec": spread(0.1), "ack_p99_us": spread(1e12)}],
    });
    fs::write(dir.path().join("old.json"), baseline.to_string()).unwrap();
    let flags = "--baseline old.json --strategies group-commit,group-commit/direct";
    assert_eq!(results(dir.path(), flags)["regressions"], json!([]));
    assert_fails(run(dir.path(), &format!("{COMPARE} {flags} --batch 2"), ""), 2, "--batch was 1, and is 2");
}

#[test]
fn a_baseline_may_spell_numbers_otherwise_but_not_names() {
    let dir = on_disk();
    let baseline = r#"{"seconds_per_round": 0.15, "segment_size": 1048576.0, "interrupted": false,
        "workload": {"producers": 1.0, "in_flight": 2.56e2, "size": "1024", "arrivals": "steady",
                     "topics": 1, "queues": 8, "consumers": 0},
        "strategies": [{"strategy": "group-commit", "msgs_per_sec": {"median": 0, "min": 0, "max": 0},
                        "ack_p99_us": {"median": 1e12, "min": 1e12, "max": 1e12}}]}"#;
    let flags = "--baseline old.json --strategies group-commit";
    fs::write(dir.path().join("old.json"), baseline).unwrap();
    assert_eq!(results(dir.path(), flags)["regressions"], json!([]));
    assert_fails(run(dir.path(), &format!("{COMPARE} {flags} --rate 5"), ""), 2, "--rate was null");
    for (right, wrong, line) in [("topics", "topic", 3), ("group-commit", "groupcommit", 4)] {
        fs::write(dir.path().join("old.json"), baseline.replace(right, wrong)).unwrap();
        assert_fails(
            run(dir.path(), &format!("{COMPARE} {flags}"), ""),
            1,
            &format!("line {line}: \"{wrong}\""),
        );
    }
}
