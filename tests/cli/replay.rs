//! `--replay`: sending the traffic of an existing store.

use std::fs;
use std::os::unix::fs::FileExt;
use std::path::Path;
use std::time::Duration;

use crate::common::*;
use serde_json::{Value, json};
use tempfile::tempdir;
use uringlog::{Message, Store};

const SMALL: &str = "--json --segment-size 1MiB --index-slots 1000 --index-entries 10000 --warmup 0s";

type Sent = (String, u32, Vec<u8>);

/// Makes the store `source`, and returns the messages in its queues.
fn source(dir: &Path, pause: Duration) -> Vec<Sent> {
    let store = Store::open(dir.join("source"), small()).unwrap();
    let sent: Vec<Sent> = (0..20)
        .map(|n| (["orders", "%RETRY%g"][n % 2].into(), n as u32 % 3 * 5, vec![n as u8; 50 * n]))
        .collect();
    for (at, (topic, queue, body)) in sent.iter().enumerate() {
        std::thread::sleep(if at == 10 { pause } else { Duration::ZERO });
        // A wait for the sync would be a pause too.
        drop(store.append(Message::new(topic, body).queue(*queue)).unwrap());
    }
    store.prepare(Message::new("undecided", "x")).unwrap().wait().unwrap();
    store.close().unwrap();
    sent
}

fn bench(dir: &Path, flags: &str) -> Value {
    lines(run(dir, &format!("bench --replay source {SMALL} {flags}"), "")).remove(0)
}

#[test]
fn the_messages_come_in_their_order_and_again_after_the_last() {
    let dir = tempdir().unwrap();
    let sent = source(dir.path(), Duration::ZERO);
    let report = bench(dir.path(), "--dir copy --rate 500 --duration 2s --consumers 2");
    assert_eq!((&report["verified"], &report["workload"]["topics"]), (&json!(true), &json!(2)));
    let copied = records(&Store::open_read_only(dir.path().join("copy"), small()).unwrap());
    assert!((21..=1020).contains(&copied.len()), "{}", copied.len());
    for (record, (topic, queue, body)) in copied.iter().zip(sent.iter().cycle()) {
        assert_eq!((record.topic(), record.queue(), record.body()), (&topic[..], *queue, &body[..]));
    }
    assert_eq!(bench(dir.path(), "--rate 2k --duration 100ms --producers 3")["verified"], true);
}

#[test]
fn without_a_rate_a_pause_in_the_store_is_a_pause_in_the_load() {
    let dir = tempdir().unwrap();
    source(dir.path(), Duration::from_secs(2));
    let report = bench(dir.path(), "--duration 1500ms");
    assert_eq!((&report["messages"], &report["rate_missed"]), (&json!(10), &json!(false)));
    let line =
        format!("compare --replay source {SMALL} --rounds 2 --strategies group-commit,none --duration 100ms");
    let results = lines(run(dir.path(), &line, "")).remove(0);
    assert_eq!(
        (&results["workload"]["rate"], &results["strategies"][1]["verified"]),
        (&report["workload"]["rate"], &json!(true))
    );
}

#[test]
fn a_store_that_is_missing_empty_damaged_or_too_large_gets_a_clear_error() {
    let dir = tempdir().unwrap();
    let fails = |flags: &str, status: i32, text: &str| {
        for command in ["bench", "compare"] {
            assert_fails(
                run(dir.path(), format!("{command} --replay source {flags}").trim_end(), ""),
                status,
                text,
            );
        }
    };
    fails("", 1, "cannot replay source");
    Store::open(dir.path().join("source"), small()).unwrap().close().unwrap();
    fails("", 1, "holds no messages");
    source(dir.path(), Duration::ZERO);
    fails("--max-message-size 100", 2, "--replay has a body of 950 bytes");
    fails("--consumers 7", 2, "there are 6 queues");
    fails("--size 10", 2, "cannot be used with");
    let segment = dir.path().join("source/commitlog/00000000000000000000");
    fs::File::options().write(true).open(segment).unwrap().write_all_at(&[0xFF; 100], 3000).unwrap();
    fails("", 3, "cannot replay source");
    assert_eq!(fs::read_dir(dir.path()).unwrap().count(), 1);
}
