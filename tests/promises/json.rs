//! The JSON that the commands print and that `put` reads, against `json.txt`.

use std::fs;
use std::path::Path;

use serde_json::{Value, json};
use tempfile::tempdir;

use crate::common::{lines, run};
use crate::list::Observed;

const PROMISES: &str = include_str!("json.txt");
const SMALL_STORE: &str =
    "--segment-size 64KiB --queue-file-size 20000 --index-slots 100 --index-entries 1000";
const SHORT_RUN: &str = "--json --duration 30ms --warmup 0s --queues 1 --in-flight 16";
/// Objects whose keys are data. Their members are all listed as `*`.
const MAPS: [&str; 2] = [".properties", ".group_sizes"];

#[test]
fn every_json_field_keeps_its_name_and_type() {
    let mut observed = Observed::default();
    put_and_read(&mut observed);
    bench(&mut observed);
    #[cfg(feature = "server")]
    bench_over_the_network(&mut observed);
    // On a busy machine a short run may acknowledge nothing, which leaves some of the arrays empty.
    for _ in 0..5 {
        compare(&mut observed);
        if observed.missing(PROMISES).iter().all(|promise| !promise.starts_with("compare")) {
            break;
        }
    }
    observed.assert_keeps(PROMISES, "json.txt");
}

/// Notes the type of `value` and of everything in it.
fn note(observed: &mut Observed, name: &str, value: &Value) {
    let kind = match value {
        Value::Null => "null",
        Value::Bool(_) => "boolean",
        Value::Number(number) if number.is_f64() => "float",
        Value::Number(_) => "integer",
        Value::String(_) => "string",
        Value::Array(items) => {
            for item in items {
                note(observed, &format!("{name}[]"), item);
            }
            "array"
        }
        Value::Object(members) => {
            let is_map = MAPS.iter().any(|map| name.ends_with(map));
            for (key, member) in members {
                note(observed, &format!("{name}.{}", if is_map { "*" } else { key }), member);
            }
            "object"
        }
    };
    observed.add(name, kind);
}

/// Notes the fields of an object that `source` printed.
fn note_fields(observed: &mut Observed, source: &str, object: &Value) {
    for (field, value) in object.as_object().unwrap() {
        note(observed, &format!("{source} .{field}"), value);
    }
}

/// Runs a command that must succeed, notes the fields of each line that it prints, and returns the lines.
fn note_output(observed: &mut Observed, source: &str, dir: &Path, line: &str, input: &str) -> Vec<Value> {
    let printed = lines(run(dir, line, input));
    for object in &printed {
        note_fields(observed, source, object);
    }
    printed
}

/// As [`note_output`], for a command that prints its report and then fails.
fn note_failure(observed: &mut Observed, source: &str, dir: &Path, line: &str) {
    let output = run(dir, line, "");
    assert_eq!(output.status.code(), Some(1), "{}", String::from_utf8_lossy(&output.stderr));
    note_fields(observed, source, &serde_json::from_slice(&output.stdout).unwrap());
}

fn put_and_read(observed: &mut Observed) {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let messages = [
        json!({"topic": "t", "queue": 2, "tag": "paid", "keys": ["k"], "properties": {"region": "eu"},
               "flag": -4, "sys_flag": 1, "born_ms": 5, "body": "text"}),
        json!({"topic": "t", "queue": 2, "tag": null, "keys": ["k"], "body_base64": "/wA="}),
        json!({"topic": "t", "queue": 2, "sys_flag": 4, "offset": 9000, "body": "paid"}),
        json!({"topic": "t", "queue": 2, "keys": ["k"], "sys_flag": 8, "prepared_offset": 9000, "body": "paid"}),
    ];
    let input: String = messages.iter().map(|message| format!("{message}\n")).collect();
    note_output(observed, "receipt", dir, &format!("put store --format jsonl {SMALL_STORE}"), &input);
    let dumped = note_output(observed, "dump", dir, "dump store", "");
    note_output(observed, "get", dir, "get store --topic t --queue 2 --group g", "");
    note_output(observed, "find", dir, "find store --topic t --key k", "");
    note_output(observed, "stat", dir, "stat store --json", "");

    // A field counts only if it had its effect.
    for (message, record) in messages.iter().zip(&dumped) {
        for (field, value) in message.as_object().unwrap() {
            let had_effect = match field.as_str() {
                // The decision names the prepared line's `offset`, and must be stored with the real one.
                "offset" | "prepared_offset" => dumped[3]["prepared_offset"] == dumped[2]["offset"],
                _ => record.get(field) == Some(value),
            };
            if had_effect {
                note(observed, &format!("put .{field}"), value);
            }
        }
    }
}

/// Two workloads that between them set, and leave unset, each flag that may be null in a report.
fn workloads(dir: &Path) -> [String; 2] {
    fs::write(dir.join("bodies"), "a body\n").unwrap();
    [format!("{SHORT_RUN} --size 100"), format!("{SHORT_RUN} --bodies bodies --rate 1000 --consumers 1")]
}

fn bench(observed: &mut Observed) {
    let dir = tempdir().unwrap();
    for workload in workloads(dir.path()) {
        note_output(observed, "bench", dir.path(), &format!("bench {workload} {SMALL_STORE}"), "");
    }
}

#[cfg(feature = "server")]
fn bench_over_the_network(observed: &mut Observed) {
    let dir = tempdir().unwrap();
    let server = crate::server::Server::start(dir.path(), &format!("{SMALL_STORE} --max-message-size 1KiB"));
    let bench = format!("bench --connect {}", server.address);
    for workload in workloads(dir.path()) {
        note_output(observed, "bench --connect", dir.path(), &format!("{bench} {workload}"), "");
    }
    // The server refuses bodies of this size, so the report has a `failure`.
    let refused = format!("{bench} --json --duration 300ms --warmup 0s --rate 100 --size 2KiB");
    note_failure(observed, "bench --connect", dir.path(), &refused);
}

fn compare(observed: &mut Observed) {
    let dir = tempdir().unwrap();
    let dir = dir.path();
    let compare = format!("compare --strategies none --rounds 1 {SMALL_STORE}");
    let [full_speed, fixed_rate] = workloads(dir);
    note_output(observed, "compare", dir, &format!("{compare} {fixed_rate}"), "");
    // No rate meets this bound, so there is no recommendation.
    note_output(observed, "compare", dir, &format!("{compare} {full_speed} --slo p99=1ns"), "");
    // With bodies of this size, the log soon rolls to a new segment.
    let large_bodies = format!("{compare} {SHORT_RUN} --size 16KiB");
    let searched = format!("{large_bodies} --sweep --slo p99=10s");
    let mut baseline = note_output(observed, "compare", dir, &searched, "").remove(0);

    // Nothing is as fast as this baseline, so there is a regression.
    baseline["strategies"][0]["msgs_per_sec"] = json!({"median": 1e12, "min": 1e12, "max": 1e12});
    fs::write(dir.join("baseline.json"), baseline.to_string()).unwrap();
    note_failure(observed, "compare", dir, &format!("{large_bodies} --baseline baseline.json"));
}
