//! Moving a broker's directory here and back. scripts/interop does it with real brokers.

use std::fs;
use std::io;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};
use std::time::Duration;

use serde_json::{Value, json};
use tempfile::{TempDir, tempdir};

use super::support::*;
use crate::server::{Config, Moved, Server, hand_back, take_over};
use crate::{ErrorKind, Message, Options, QueueOffset, Start, Store, Transaction};

const SCHEDULE: &str = "SCHEDULE_TOPIC_XXXX";
const TIMERS: &str = "rmq_sys_wheel_timer";
const HALF: &str = "RMQ_SYS_TRANS_HALF_TOPIC";
const DECISIONS: &str = "RMQ_SYS_TRANS_OP_HALF_TOPIC";
/// The queue of the two-hour delay level.
const LAST_LEVEL: u32 = 17;
const FAR_OFF_MS: &str = "4000000000000";

fn settings(store: &Store) -> Value {
    json!(crate::rocketmq::topics::storage::read(store).unwrap().settings)
}

fn options() -> Options {
    let sizes =
        Options::for_tests().segment_size(64 << 10).queue_file_size(2000).index_slots(7).index_entries(200);
    Options { deliver_timed: false, ..sizes }
}

fn open(dir: &TempDir) -> Store {
    Store::open(dir.path(), options()).unwrap()
}

fn write_config(root: &Path, name: &str, text: &str) {
    fs::create_dir_all(root.join("config")).unwrap();
    fs::write(root.join("config").join(name), text).unwrap();
}

fn read_json(path: &Path) -> Value {
    serde_json::from_slice(&fs::read(path).unwrap()).unwrap()
}

/// Appends a message to one of a broker's own queues.
fn park(store: &Store, topic: &str, body: &str, real_topic: &str) {
    let message = Message::new(topic, body).property("REAL_TOPIC", real_topic).property("REAL_QID", "1");
    let message = match topic {
        SCHEDULE => message.queue(LAST_LEVEL).property("DELAY", "18"),
        HALF => message.property("PGROUP", "p").property("TRAN_MSG", "true"),
        _ => message.property("TIMER_OUT_MS", FAR_OFF_MS),
    };
    drop(store.append(message.property("UNIQ_KEY", body)).unwrap());
}

/// A broker's directory, with work of each kind that is done and work that waits.
fn brokers_directory() -> TempDir {
    let dir = tempdir().unwrap();
    let store = open(&dir);
    (0..5).for_each(|_| _ = put(&store, "backlog"));
    park(&store, SCHEDULE, "delivered", "t");
    park(&store, SCHEDULE, "delayed", "t");
    park(&store, SCHEDULE, "retry", "%RETRY%g");
    park(&store, "rmq_sys_wheel_timer", "timer", "t");
    park(&store, HALF, "decided", "t");
    park(&store, HALF, "undecided", "t");
    drop(store.append(Message::new(DECISIONS, "0,")).unwrap());
    store.close().unwrap();
    write_config(dir.path(), "consumerOffset.json", "{\n\t\"offsetTable\":{\"t@g\":{0:3,1:9}}}");
    write_config(dir.path(), "delayOffset.json", r#"{"offsetTable":{18:1}}"#);
    let topic =
        json!({"readQueueNums": 2, "writeQueueNums": 2, "perm": 4, "attributes": {"message.type": "FIFO"}});
    write_config(dir.path(), "topics.json", &json!({"topicConfigTable": {"t": topic}}).to_string());
    dir
}

/// The topics and bodies of all that waits for its time or for a decision.
fn in_flight(store: &Store) -> Vec<String> {
    store.flush().unwrap();
    let mut found = Vec::new();
    for waiting in store.waiting().unwrap().map(Result::unwrap) {
        let message = waiting.message().unwrap();
        found.push(format!("{} {}", message.topic(), String::from_utf8_lossy(message.body())));
    }
    for record in store.undecided().unwrap() {
        found.push(format!("{} {}", record.topic(), String::from_utf8_lossy(record.body())));
    }
    found.sort();
    found
}

const ALL_WORK: [&str; 4] = ["%RETRY%g retry", "t delayed", "t timer", "t undecided"];

fn take(store: &Store) -> Moved {
    take_over(store, &Config::default()).unwrap().unwrap()
}

#[test]
fn all_comes_along_once_and_the_brokers_files_stay_as_they_are() {
    let dir = brokers_directory();
    let before = snapshot(&dir.path().join("config"));
    let store = open(&dir);
    let counts = Moved {
        positions: 2,
        topics: 1,
        delayed: 1,
        timers: 1,
        retries: 1,
        transactions: 1,
        ..Moved::default()
    };
    assert_eq!(take(&store), counts);
    assert_eq!(in_flight(&store), ALL_WORK);
    let positions = [0, 1].map(|queue| store.position("g", "t", queue).unwrap().unwrap().0);
    assert_eq!(positions, [3, 0]);
    let topic = &settings(&store)["topics"]["t"];
    assert_eq!((&topic["write_queues"], &topic["perm"]), (&json!(2), &json!(4)));

    store.save_position("g", "t", 0, QueueOffset(5)).unwrap();
    assert_eq!(take(&store), Moved::default());
    assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(5)));
    assert_eq!(in_flight(&store), ALL_WORK);
    assert_eq!(snapshot(&dir.path().join("config")), before);
}

/// Runs `step` on copies of a directory, with all I/O failing from its first, second and so on operation.
fn cut_short_at_every_operation(from: &TempDir, step: impl Fn(&Store) -> bool, check: impl Fn(&TempDir)) {
    let files = snapshot(from.path());
    for allowed in 0..1000 {
        let dir = restore(&files);
        let left = Arc::new(AtomicU64::new(u64::MAX));
        let counter = Arc::clone(&left);
        let hook = move |_: &crate::io::Op<'_>| {
            let counted =
                counter.fetch_update(Ordering::SeqCst, Ordering::SeqCst, |left| left.checked_sub(1));
            counted.map(drop).map_err(|_| io::Error::from_raw_os_error(libc::EIO))
        };
        let durable = Options { skips_syncs: false, ..options().flush(crate::Flush::PerAppend) };
        let store = Store::open(dir.path(), hooked(durable, hook)).unwrap();
        put(&store, "backlog");
        left.store(allowed, Ordering::SeqCst);
        let is_finished = step(&store);
        drop(store);
        check(&dir);
        if is_finished {
            assert!(allowed > 5);
            return;
        }
    }
    panic!("it never finished");
}

#[test]
fn a_move_that_is_cut_short_takes_nothing_twice() {
    let step = |store: &Store| take_over(store, &Config::default()).is_ok();
    cut_short_at_every_operation(&brokers_directory(), step, |dir| {
        let store = open(dir);
        take(&store);
        assert_eq!(in_flight(&store), ALL_WORK);
        assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(3)));
    });
}

#[test]
fn a_hand_back_that_is_cut_short_or_never_used_loses_and_repeats_nothing() {
    let taken = brokers_directory();
    take(&open(&taken));
    let step = |store: &Store| hand_back(store, &Config::default(), Some(true)).is_ok();
    cut_short_at_every_operation(&taken, step, |dir| {
        let store = open(dir);
        take(&store);
        assert_eq!(in_flight(&store), ALL_WORK);
    });
}

#[test]
fn work_that_is_overdue_waits_until_a_store_delivers() {
    let dir = brokers_directory();
    let store = open(&dir);
    let overdue = Message::new("rmq_sys_wheel_timer", "overdue").property("TIMER_OUT_MS", "1000");
    drop(store.append(overdue.property("REAL_TOPIC", "t").property("REAL_QID", "1")).unwrap());
    take(&store);
    assert!(in_flight(&store).contains(&"t overdue".to_owned()));
    drop(store);
    let store = Store::open(dir.path(), options().deliver_timed(true)).unwrap();
    assert_eq!(in_flight(&store), ALL_WORK);
    let delivered = store.reader("t", 1, Start::Earliest).unwrap().try_next().unwrap().unwrap();
    assert_eq!(delivered.body(), b"overdue");
}

#[test]
fn what_a_broker_does_in_between_counts() {
    let dir = brokers_directory();
    let store = open(&dir);
    take(&store);
    write_config(dir.path(), "delayOffset.json", r#"{"offsetTable":{18:2}}"#);
    write_config(dir.path(), "consumerOffset.json", r#"{"offsetTable":{"t@g":{0:4,1:9}}}"#);
    drop(store.append(Message::new(DECISIONS, "1,")).unwrap());
    park(&store, SCHEDULE, "later", "t");
    assert_eq!(take(&store), Moved { positions: 1, delayed: 1, ..Moved::default() });
    assert_eq!(in_flight(&store), ["%RETRY%g retry", "t later", "t timer"]);
    assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(4)));
}

#[test]
fn a_store_that_was_served_before_keeps_its_later_positions_and_its_queue_counts() {
    let dir = brokers_directory();
    let topics = r#"{"version":1,"topics":{"t":{"read_queues":8,"write_queues":8,"perm":6}}}"#;
    fs::write(dir.path().join("uringlog.topics.json"), topics).unwrap();
    let store = open(&dir);
    store.save_position("g", "t", 0, QueueOffset(5)).unwrap();
    take(&store);
    assert_eq!(store.position("g", "t", 0).unwrap(), Some(QueueOffset(5)));
    assert_eq!(settings(&store)["topics"]["t"]["write_queues"], 8);
    assert_eq!(in_flight(&store), ALL_WORK);
}

#[test]
fn handing_back_writes_a_brokers_files_and_names_what_it_cannot_carry() {
    let dir = brokers_directory();
    let store = open(&dir);
    take(&store);
    store.save_position("g", "t", 0, QueueOffset(5)).unwrap();
    let moved = hand_back(&store, &Config::default(), Some(false)).unwrap();
    assert_eq!((moved.delayed, moved.retries, moved.transactions), (1, 1, 1));
    assert!(matches!(&moved.left_behind[..], [what] if what.starts_with("1 timed messages")));
    assert_eq!(in_flight(&store), ["t timer"]);

    let config = |name: &str| read_json(&dir.path().join("config").join(name));
    assert_eq!(config("consumerOffset.json")["offsetTable"]["t@g"]["0"], 5);
    assert_eq!(config("topics.json")["topicConfigTable"]["t"]["attributes"]["message.type"], "FIFO");
    let next = QueueOffset(config("delayOffset.json")["offsetTable"]["18"].as_u64().unwrap());
    let parked = store.reader(SCHEDULE, LAST_LEVEL, Start::At(next)).unwrap().next_batch(9, 1 << 20).unwrap();
    assert_eq!(Vec::from_iter(parked.iter().map(|it| it.body())), [&b"delayed"[..], b"retry"]);
}

#[test]
fn a_server_starts_without_what_is_left_behind_only_when_told_to() {
    let dir = brokers_directory();
    drop(open(&dir).append(Message::new("rmq_sys_REVIVE_LOG_DefaultCluster", "popped")).unwrap());
    let start = |leave_behind: bool| {
        let config = Config::default().listen(([127, 0, 0, 1], 0).into()).vip_port(false);
        let server = Server::bind(config.leave_behind(leave_behind)).unwrap();
        let store = Store::open(dir.path(), options().store_host(server.advertised_addr())).unwrap();
        server.start(store).map(drop)
    };
    for _ in 0..2 {
        let error = start(false).unwrap_err();
        assert!(error.to_string().contains("1 records of popped messages"), "{error}");
    }
    start(true).unwrap();
    start(false).unwrap();
}

#[test]
fn a_brokers_file_that_cannot_be_read_is_named_unless_its_copy_can() {
    let dir = brokers_directory();
    let config = dir.path().join("config");
    let whole = fs::read(config.join("consumerOffset.json")).unwrap();
    fs::write(config.join("consumerOffset.json"), &whole[..20]).unwrap();
    let store = open(&dir);
    let error = take_over(&store, &Config::default()).unwrap_err();
    assert!(error.kind() == ErrorKind::Unsupported && error.to_string().contains("consumerOffset.json"));
    assert!(in_flight(&store).is_empty());
    fs::write(config.join("consumerOffset.json.bak"), whole).unwrap();
    assert_eq!(take(&store).positions, 2);
}

#[test]
fn a_topic_or_group_that_a_brokers_file_no_longer_lists_stays() {
    let dir = brokers_directory();
    let groups = r#"{"subscriptionGroupTable":{"g":{"consumeEnable":false}}}"#;
    write_config(dir.path(), "subscriptionGroup.json", groups);
    let store = open(&dir);
    take(&store);
    let other = r#"{"topicConfigTable":{"other":{"readQueueNums":1,"writeQueueNums":1,"perm":6}}}"#;
    write_config(dir.path(), "topics.json", other);
    fs::remove_file(dir.path().join("config/subscriptionGroup.json")).unwrap();
    take(&store);
    assert_eq!(store.reader("t", 0, Start::Earliest).unwrap().next_batch(9, 1 << 20).unwrap().len(), 5);
    let settings = settings(&store);
    assert_eq!(settings["topics"]["t"]["write_queues"], 2);
    assert_eq!(settings["groups"]["g"]["consumeEnable"], false);
}

#[test]
fn a_waiting_message_that_is_too_large_stops_the_move_until_the_limit_is_raised() {
    let dir = brokers_directory();
    let store = Store::open(dir.path(), options().max_message_size(6)).unwrap();
    let error = take_over(&store, &Config::default()).unwrap_err();
    assert!(error.to_string().contains("--max-message-size"), "{error}");
    drop(store);
    let store = open(&dir);
    take(&store);
    assert_eq!(in_flight(&store), ALL_WORK);
}

#[test]
fn a_broker_gets_back_the_queues_that_were_beyond_our_limit() {
    let dir = brokers_directory();
    let wide = r#"{"topicConfigTable":{"t":{"readQueueNums":2000,"writeQueueNums":1500,"perm":6}}}"#;
    write_config(dir.path(), "topics.json", wide);
    hand_back(&open(&dir), &Config::default(), Some(true)).unwrap();
    let topic = &read_json(&dir.path().join("config/topics.json"))["topicConfigTable"]["t"];
    assert_eq!((&topic["readQueueNums"], &topic["writeQueueNums"]), (&json!(2000), &json!(1500)));
}

/// Has a message wait in the first delay level, and returns when it was stored.
fn park_in_first_level(store: &Store) -> i64 {
    let message = Message::new(SCHEDULE, "x").property("DELAY", "1").property("REAL_TOPIC", "t");
    store.append(message).unwrap().wait().unwrap().store_ms
}

/// A broker's directory in which two messages wait in the first delay level, and their store times. Each queue entry
/// has the tag code that `code` makes of its index and store time, or is lost.
fn with_delayed(code: impl Fn(usize, i64) -> Option<i64>) -> (TempDir, [i64; 2]) {
    let dir = tempdir().unwrap();
    let store = open(&dir);
    let times = [park_in_first_level(&store), park_in_first_level(&store)];
    store.close().unwrap();
    let path = dir.path().join("consumequeue").join(SCHEDULE).join("0/00000000000000000000");
    let mut entries = fs::read(&path).unwrap();
    for (at, entry) in entries.chunks_mut(20).take(2).enumerate() {
        match code(at, times[at]) {
            Some(code) => entry[12..].copy_from_slice(&code.to_be_bytes()),
            None => entry.fill(0),
        }
    }
    fs::write(path, entries).unwrap();
    for own in fs::read_dir(dir.path()).unwrap().map(Result::unwrap) {
        if own.file_name().to_string_lossy().starts_with("uringlog.") {
            fs::remove_file(own.path()).unwrap();
        }
    }
    (dir, times)
}

fn due_times(store: &Store, config: &Config) -> Vec<i64> {
    take_over(store, config).unwrap();
    store.waiting().unwrap().map(|waiting| waiting.unwrap().due_ms()).collect()
}

const HOUR_MS: i64 = 3_600_000;

fn hourly() -> Config {
    Config::default().delay_levels([Duration::from_secs(3600)])
}

#[test]
fn a_delay_that_no_queue_entry_states_is_the_levels_own() {
    let lost = with_delayed(|_, _| None);
    let in_extension = with_delayed(|at, _| Some(i64::MIN + 20 * at as i64));
    for (dir, times) in [lost, in_extension] {
        assert_eq!(due_times(&open(&dir), &hourly()), times.map(|time| time + HOUR_MS));
    }
    // The broker has stored these under other levels than it has now.
    let (dir, times) = with_delayed(|_, time| Some(time + 77));
    assert_eq!(due_times(&open(&dir), &hourly()), times.map(|time| time + 77));
}

#[test]
fn without_the_brokers_settings_its_files_tell_a_levels_delay() {
    let (dir, times) = with_delayed(|at, time| (at == 0).then_some(time + HOUR_MS));
    assert_eq!(due_times(&open(&dir), &Config::default()), times.map(|time| time + HOUR_MS));

    let (dir, times) = with_delayed(|at, _| Some(i64::MIN + 20 * at as i64));
    let unit =
        |time: i64| [&[0, 20][..], &(time + HOUR_MS).to_be_bytes(), &time.to_be_bytes(), &[0, 0]].concat();
    let extension = dir.path().join("consumequeue_ext").join(SCHEDULE).join("0");
    fs::create_dir_all(&extension).unwrap();
    fs::write(extension.join("00000000000000000000"), [unit(times[0]), unit(times[1]), vec![0; 99]].concat())
        .unwrap();
    assert_eq!(due_times(&open(&dir), &Config::default()), times.map(|time| time + HOUR_MS));
}

#[test]
fn a_level_whose_delay_nothing_tells_stops_the_move() {
    let dir = tempdir().unwrap();
    let store = open(&dir);
    let message = Message::new(SCHEDULE, "x").queue(19).property("DELAY", "20").property("REAL_TOPIC", "t");
    let stored_ms = store.append(message).unwrap().wait().unwrap().store_ms;
    let error = take_over(&store, &Config::default()).unwrap_err();
    assert!(error.to_string().contains("delay level 20"), "{error}");
    let levels = Config::default().delay_levels((1..=20).map(|hours| Duration::from_secs(hours * 3600)));
    assert_eq!(due_times(&store, &levels), [stored_ms + 20 * HOUR_MS]);
}

#[test]
fn a_message_that_was_handed_back_keeps_the_delay_that_it_got_then() {
    let dir = tempdir().unwrap();
    let store = open(&dir);
    drop(store.append(Message::new("t", "overdue").deliver_at_ms(1)).unwrap());
    hand_back(&store, &hourly(), Some(false)).unwrap();
    let parked = store.reader(SCHEDULE, 0, Start::Earliest).unwrap().try_next().unwrap().unwrap();
    assert_eq!(due_times(&store, &hourly()), [parked.store_ms() + 1000]);
}

fn append_with(store: &Store, topic: &str, body: &str, properties: &[(&str, &str)]) -> String {
    let message = Message::new(topic, body).property("UNIQ_KEY", body).property("REAL_TOPIC", "t");
    let message = properties.iter().fold(message, |message, (name, value)| message.property(name, value));
    store.append(message).unwrap().offset().to_string()
}

#[test]
fn timers_in_rocksdb_come_along_unless_the_log_shows_their_end() {
    let dir = tempdir().unwrap();
    let store = open(&dir);
    let (past, later) = (("TIMER_OUT_MS", "1000"), ("TIMER_OUT_MS", FAR_OFF_MS));
    for body in ["delivered", "overdue", "twin", "twin"] {
        append_with(&store, TIMERS, body, &[past]);
    }
    for body in ["delivered", "twin"] {
        append_with(&store, "t", body, &[past]);
    }
    append_with(&store, TIMERS, "recalled", &[later]);
    append_with(&store, TIMERS, "rolled", &[later]);
    append_with(&store, TIMERS, "recall", &[later, ("TIMER_DEL_UNIQKEY", "recalled")]);
    for body in ["recalled", "rolled", "rolled"] {
        append_with(&store, TIMERS, body, &[later, ("TIMER_ROLL_LABEL", "R")]);
    }
    // The wheel has moved on, although the timers were never its own.
    fs::create_dir_all(dir.path().join("config")).unwrap();
    fs::write(dir.path().join("config/timercheck"), [9000, 0, 10, 10].map(i64::to_be_bytes).concat())
        .unwrap();
    let database = dir.path().join("rocksdbstore");
    fs::create_dir(&database).unwrap();
    for name in ["CURRENT", "000007.sst"] {
        fs::write(database.join(name), "x").unwrap();
    }
    assert_eq!(take(&store), Moved { timers: 3, ..Moved::default() });
    assert_eq!(in_flight(&store), ["t overdue", "t rolled", "t twin"]);

    hand_back(&store, &Config::default(), None).unwrap();
    assert_eq!(fs::read_dir(database).unwrap().count(), 0);
    let parked = store.reader(TIMERS, 0, Start::At(QueueOffset(10))).unwrap().next_batch(9, 1 << 20).unwrap();
    assert!(parked.len() == 3 && parked.iter().all(|record| record.property("TIMER_ROLL_LABEL").is_none()));
}

#[test]
fn transactions_in_rocksdb_come_along_once_and_a_broker_is_told_so() {
    let (halves, decisions) = ("RMQ_SYS_ROCKSDB_TRANS_HALF_TOPIC", "RMQ_SYS_ROCKSDB_TRANS_OP_HALF_TOPIC");
    let dir = tempdir().unwrap();
    let store = open(&dir);
    let [decided, open] =
        ["decided", "open"].map(|body| append_with(&store, halves, body, &[("PGROUP", "p")]));
    append_with(&store, decisions, "0", &[("TRANS_OFFSET", &decided)]);
    assert_eq!(take(&store).transactions, 1);
    assert_eq!(take(&store), Moved::default());
    assert_eq!(in_flight(&store), ["t open"]);

    hand_back(&store, &Config::default(), None).unwrap();
    let told = store.reader(decisions, 0, Start::At(QueueOffset(1))).unwrap().try_next().unwrap().unwrap();
    assert_eq!(told.property("TRANS_OFFSET"), Some(&*open));
    take(&store);
    assert_eq!(in_flight(&store), ["t open"]);
}

#[test]
fn a_message_that_is_sent_again_is_not_judged_by_its_old_properties() {
    let dir = brokers_directory();
    let store = open(&dir);
    let commit = Message::new("t", "decided").property("UNIQ_KEY", "decided").born_ms(5);
    drop(store.append(commit.transaction(Transaction::Committed(Transaction::ELSEWHERE))).unwrap());
    park(&store, HALF, "decided", "t");
    let overruled = [("TIMER_OUT_MS", "1000"), ("TIMER_DELAY_MS", "1"), ("TIMER_DELIVER_MS", FAR_OFF_MS)];
    append_with(&store, TIMERS, "overruled", &overruled);
    // The mark is from another store. Here, a record that is no broker's work lies at that offset.
    drop(store.append(Message::new("t", "marked").property("__MOVED#", "0").deliver_at_ms(2000)).unwrap());
    assert!(due_times(&store, &Config::default()).contains(&1000));
    let found = in_flight(&store);
    assert!(found.contains(&"t decided".to_owned()) && found.contains(&"t marked".to_owned()), "{found:?}");
}

#[test]
fn messages_in_tiered_storage_are_named_as_left_behind() {
    let dir = brokers_directory();
    write_config(dir.path(), "tieredStoreMetadata.json", r#"{"topicMetadataTable":{"t":{"topicId":1}}}"#);
    assert!(matches!(&take(&open(&dir)).left_behind[..], [what] if what.contains("tiered storage")));
}

#[test]
fn what_a_group_is_forbidden_comes_along_and_goes_back() {
    let dir = brokers_directory();
    let forbid = |table: Value| {
        let groups =
            json!({ "subscriptionGroupTable": { "g": { "groupName": "g" } }, "forbiddenTable": table });
        write_config(dir.path(), "subscriptionGroup.json", &groups.to_string());
    };
    let store = open(&dir);
    let file = dir.path().join("config/subscriptionGroup.json");
    for table in [json!({ "g": { "a": 4, "b": 4 } }), json!({ "g": { "b": 4 }, "h": { "a": 6 } })] {
        forbid(table.clone());
        take(&store);
        fs::remove_file(&file).unwrap();
        hand_back(&store, &Config::default(), None).unwrap();
        assert_eq!(read_json(&file)["forbiddenTable"], table);
    }
}
