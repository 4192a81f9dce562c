//! Backups, metrics and `doctor`.

use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;

use crate::common::*;
use tempfile::tempdir;
use uringlog::{ErrorKind, Message, Options, QueueOffset, Store};

#[test]
fn a_backup_beside_appends_and_retention_is_sound_and_has_all_that_was_acknowledged() {
    let dir = tempdir().unwrap();
    let live = dir.path().join("live");
    let store = Store::open(&live, small().retention_bytes(3 * SEGMENT).index_slots(100)).unwrap();
    put(&store, Message::new("expired", "gone"));
    store.save_position("g", "expired", 0, QueueOffset(1)).unwrap();
    let append = || put(&store, Message::new("t", &[1; 9000]).key("k"));
    (0..40).for_each(|_| _ = append());
    assert!(store.trim().unwrap().min_offset.0 > 0);

    let done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| (0..2000).take_while(|_| !done.load(Ordering::Relaxed)).for_each(|_| _ = append()));
        let (last, to) = (append(), dir.path().join("copy"));
        let end = store.backup(&to, |_, _| {}).unwrap();
        done.store(true, Ordering::Relaxed);
        assert!(
            end >= last.end && Store::verify(&to, Options::default(), |_, _| {}).unwrap().problems.is_empty()
        );
        assert_eq!(store.backup(&to, |_, _| {}).unwrap_err().kind(), ErrorKind::InvalidInput);

        let copy = Store::open(&to, Options::default()).unwrap();
        assert!(copy.recovery().unwrap().clean && copy.stats().written == end);
        assert_eq!(copy.find("t", "k", .., 999).unwrap().len(), records(&copy).len());
        assert_eq!(copy.position("g", "expired", 0).unwrap(), Some(QueueOffset(1)));
        assert_eq!(put(&copy, Message::new("expired", "")).queue_offset, Some(QueueOffset(1)));
    });
}

#[test]
fn a_backup_is_no_store_until_it_is_finished_and_has_a_brokers_tables() {
    let dir = tempdir().unwrap();
    let (live, to) = (dir.path().join("live"), dir.path().join("copy"));
    let store = Store::open(&live, small()).unwrap();
    put(&store, Message::new("t", "a"));
    std::fs::create_dir(live.join("config")).unwrap();
    std::fs::write(live.join("config/consumerOffset.json"), "{}").unwrap();
    let mut meanwhile = None;
    store.backup(&to, |_, _| meanwhile = Store::verify(&to, Options::default(), |_, _| {}).err()).unwrap();
    assert!(meanwhile.unwrap().to_string().contains("a backup that was not finished"));
    assert_eq!(std::fs::read(to.join("config/consumerOffset.json")).unwrap(), b"{}");
    assert_eq!(store.backup(live.join("inner"), |_, _| {}).unwrap_err().kind(), ErrorKind::InvalidInput);
}

#[test]
fn metrics_have_a_type_for_each_name_and_the_stores_values() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let end = put(&store, Message::new("t", "a")).end;
    let text = store.stats().to_prometheus(&[]);
    for line in [
        format!("durable_offset_bytes {end}"),
        "appended_messages_total 1".into(),
        "sync_seconds_count 1".into(),
    ] {
        assert!(text.contains(&format!("\nuringlog_{line}\n")), "{line} is not in {text}");
    }
    for (name, value) in
        text.lines().filter(|line| !line.starts_with('#')).map(|line| line.split_once(' ').unwrap())
    {
        let family = name
            .split('{')
            .next()
            .unwrap()
            .trim_end_matches("_bucket")
            .trim_end_matches("_sum")
            .trim_end_matches("_count");
        assert!(value.parse::<f64>().is_ok() && text.contains(&format!("# TYPE {family} ")), "{name}");
    }
    assert!(text.contains("sync_group_appends_bucket{le=\"1\"} 1\n"), "{text}");

    store.save_position("g", "t", 0, QueueOffset(0)).unwrap();
    let text = store.to_prometheus(&[("1 store", "a\"}\n\\"), ("topic", "x")]).unwrap();
    let lag = r#"uringlog_group_lag_messages{_1_store="a\"}\n\\",group="g",topic="t",queue="0"} 1"#;
    assert_eq!(text.lines().last(), Some(lag));
}

#[test]
#[cfg(feature = "cli")]
fn backup_and_doctor_run_from_the_command_line() {
    let dir = tempdir().unwrap();
    lines(run(dir.path(), "put store --topic t --segment-size 4KiB", "a line\n".repeat(100)));
    assert!(
        ["backup store copy", "verify copy"].iter().all(|line| run(dir.path(), line, "").status.success())
    );
    assert_eq!(lines(run(dir.path(), "dump copy", "")), lines(run(dir.path(), "dump store", "")));
    assert_fails(run(dir.path(), "backup store copy", ""), 2, "not empty");

    let report = String::from_utf8(run(dir.path(), "doctor", "").stdout).unwrap();
    assert!(
        ["io_uring", "filesystem", "for 1 KiB", "memlock", "descriptors"]
            .iter()
            .all(|part| report.contains(part)),
        "{report}"
    );
    assert_fails(run(dir.path(), "doctor no\x1b[2Jwhere", ""), 1, "no\\u{1b}[2Jwhere");
    assert!(String::from_utf8(run(dir.path(), "completions bash", "").stdout).unwrap().contains("--dry-run"));
}
