//! Each topic's own lifetime: settings, expiry, erasure and compaction.

use std::collections::BTreeMap;
use std::os::unix::fs::FileExt;
use std::thread::sleep;
use std::time::{Duration, Instant};

use tempfile::tempdir;
use uringlog::{
    Compression, ErrorKind, LogOffset, Message, Options, QueueOffset, Receipt, Record, Replica, Start, Store,
    TopicSettings, Transaction, WorkOptions,
};

use crate::common::*;

const MOMENT: Duration = Duration::from_millis(1);
/// By then a message with an age of one moment has left every read.
const SOON: Duration = Duration::from_millis(150);
const YEAR: Duration = Duration::from_secs(365 * 24 * 3600);

fn options() -> Options {
    small().index_slots(64).index_entries(4096).queue_file_size(2000)
}

fn aged(age: Duration) -> TopicSettings {
    TopicSettings::default().retention_age(age)
}

/// Appends enough to a topic to fill this many segments. Returns how many messages that took.
fn fill(store: &Store, topic: &str, segments: u64) -> u64 {
    let count = segments * SEGMENT / 2000;
    (0..count).for_each(|_| _ = store.append(Message::new(topic, &[b'x'; 2000])).unwrap());
    store.flush().unwrap();
    count
}

fn read_all(store: &Store, topic: &str) -> Vec<Record> {
    let mut reader = store.reader(topic, 0, Start::Earliest).unwrap();
    std::iter::from_fn(|| reader.try_next().unwrap()).collect()
}

fn eventually(what: &str, holds: impl Fn() -> bool) {
    let begun = Instant::now();
    while !holds() {
        assert!(begun.elapsed() < Duration::from_secs(60), "never happened: {what}");
        sleep(Duration::from_millis(10));
    }
}

fn assert_sound(dir: &std::path::Path) {
    let problems = Store::verify(dir, options(), |_, _| {}).unwrap().problems;
    assert!(problems.is_empty(), "{problems:?}");
}

#[test]
fn settings_outlive_the_log_that_held_them_and_bad_ones_change_nothing() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    let settings = aged(YEAR).compact(true).tombstone_age(SOON).compress(Compression::Lz4);
    store.set_topic("t", settings).unwrap();
    let compacted = TopicSettings::default().compact(true);
    for (topic, bad) in [
        ("t", aged(Duration::ZERO)),
        ("t", aged(Duration::MAX)),
        ("t", TopicSettings::default().tombstone_age(SOON)),
        ("no topic", settings),
        ("%DLQ%g", compacted),
        ("SCHEDULE_TOPIC_XXXX", settings),
    ] {
        assert_eq!(
            store.set_topic(topic, bad).unwrap_err().kind(),
            ErrorKind::InvalidInput,
            "{topic} {bad:?}"
        );
    }
    fill(&store, "other", 3);
    assert!(store.trim_before(store.stats().written).unwrap().segments > 1);
    store.close().unwrap();
    let store = Store::open_read_only(dir.path(), options()).unwrap();
    assert_eq!(store.topics().unwrap(), [("other".into(), TopicSettings::default()), ("t".into(), settings)]);
}

#[test]
fn space_comes_back_by_itself_and_what_stays_keeps_its_place() {
    // First the topic's age is shorter than the store's, and then longer.
    for (store_age, topic, age) in [(None, "clicks", SOON), (Some(SOON), "audit", YEAR)] {
        let dir = tempdir().unwrap();
        let options = store_age.into_iter().fold(options(), Options::retention_age);
        let store = Store::open(dir.path(), options).unwrap();
        store.set_topic(topic, aged(age)).unwrap();
        let append_round = |_| {
            fill(&store, "clicks", 1);
            put(&store, Message::new("audit", "kept").key("k"))
        };
        let kept: Vec<Receipt> = (0..20).map(append_round).collect();
        let held = store.scan_all().next().unwrap().unwrap();
        let bytes = held.as_bytes().to_vec();
        eventually("the log is thinned", || log_space(dir.path()) < 10 * SEGMENT);
        // The store's own age goes by whole segments.
        let most = if store_age.is_some() { 2 * SEGMENT / 2000 } else { 0 };
        // A reader that is overtaken by expiry fails, so this waits by the queue's bounds.
        eventually("the clicks expire", || {
            let bounds = store.reader("clicks", 0, Start::Earliest).unwrap().bounds().unwrap();
            bounds.end.0 - bounds.start.0 <= most
        });
        assert_eq!(held.as_bytes(), bytes);
        let scanned = records(&store).into_iter().filter(|it| it.topic() == "audit").collect();
        for found in [read_all(&store, "audit"), scanned, store.find("audit", "k", .., 99).unwrap()] {
            assert!(found.iter().map(Record::offset).eq(kept.iter().map(|it| it.offset)));
            assert!(found.iter().all(|it| store.find_id(it.id()).unwrap().body() == b"kept"));
        }
        let next = put(&store, Message::new("clicks", "next")).queue_offset;
        assert_eq!(next, Some(QueueOffset(20 * (SEGMENT / 2000))));
        store.close().unwrap();
        assert_sound(dir.path());
    }
}

#[test]
fn a_message_leaves_every_read_at_its_age_while_its_segment_is_still_open() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    let receipt = put(&store, Message::new("t", "old").key("k"));
    let id = store.read(receipt.offset).unwrap().id();
    let mut reader = store.reader("t", 0, Start::Earliest).unwrap();
    let mut subscription = store.subscribe_log(LogOffset(0)).unwrap();
    let jobs = store.work_queue("g", "t", WorkOptions::default()).unwrap();
    store.set_topic("t", aged(MOMENT)).unwrap();
    sleep(SOON);
    assert_eq!(reader.try_next().unwrap_err().bounds(), Some(QueueOffset(1)..QueueOffset(1)));
    assert!(jobs.try_claim().unwrap().is_none());
    assert!(subscription.try_next().unwrap().is_none());
    for store in [&store, &Store::open_read_only(dir.path(), options()).unwrap()] {
        assert!(records(store).is_empty() && store.find("t", "k", .., 9).unwrap().is_empty());
        assert!(store.read(receipt.offset).is_err() && store.find_id(id).is_err());
        assert_eq!(store.queues().unwrap()[0].min_offset, QueueOffset(1));
    }
}

#[test]
fn a_bound_on_the_size_wins_over_an_age_and_takes_only_messages() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    store.set_topic("audit", aged(YEAR)).unwrap();
    let prepared = store.prepare(Message::new("audit", "undecided")).unwrap().wait().unwrap().offset;
    put(&store, Message::new("audit", "later").deliver_at_ms(i64::MAX / 2));
    store.save_position("g", "audit", 0, QueueOffset(0)).unwrap();
    let count = fill(&store, "audit", 12);
    store.close().unwrap();

    let bounded = options().retention_bytes(3 * SEGMENT);
    let plan = Store::open_read_only(dir.path(), bounded.clone()).unwrap().plan_trim().unwrap();
    let store = Store::open(dir.path(), bounded).unwrap();
    store.trim().unwrap();
    let left = read_all(&store, "audit").len() as u64;
    assert!(left > 0 && log_space(dir.path()) <= 7 * SEGMENT);
    assert_eq!(plan.taken, [("audit".to_owned(), count - left)]);
    assert_eq!((store.stats().waiting, store.position("g", "audit", 0).unwrap()), (1, Some(QueueOffset(0))));
    store.commit(prepared).unwrap().wait().unwrap();
    assert_eq!(read_all(&store, "audit").last().unwrap().body(), b"undecided");
}

#[test]
fn nothing_small_pins_a_log_that_is_kept_until_it_is_consumed() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options().retention_consumed(true)).unwrap();
    for topic in ["%DLQ%g", "quiet", "abandoned"] {
        put(&store, Message::new(topic, topic));
    }
    store.save_position("gone", "abandoned", 0, QueueOffset(0)).unwrap();
    drop(store.prepare(Message::new("busy", "undecided")).unwrap());
    put(&store, Message::new("busy", "later").deliver_at_ms(i64::MAX / 2));
    let count = fill(&store, "busy", 40);
    store.save_position("g", "busy", 0, QueueOffset(count)).unwrap();
    store.trim().unwrap();
    assert!(log_space(dir.path()) < 8 * SEGMENT, "{}", log_space(dir.path()));
    for topic in ["%DLQ%g", "quiet", "abandoned"] {
        assert_eq!(read_all(&store, topic)[0].body(), topic.as_bytes());
    }
    assert_eq!((store.undecided().unwrap().len(), store.stats().waiting), (1, 1));
}

#[test]
fn deleted_topics_leave_no_files_and_their_offsets_are_not_used_again() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    put(&store, Message::new("kept", "a"));
    for topic in (0..30).map(|at| format!("brief{at}")) {
        fill(&store, &topic, 1);
        store.delete_topic(&topic).unwrap();
    }
    store.trim().unwrap();
    let mut paths = paths_under(dir.path());
    paths.retain(|path| path.to_string_lossy().contains("brief"));
    assert!(paths.is_empty() && log_space(dir.path()) < 8 * SEGMENT, "{paths:?}");
    store.close().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    assert_eq!(put(&store, Message::new("brief29", "b")).queue_offset, Some(QueueOffset(SEGMENT / 2000)));
    assert_eq!(records(&store).len(), 2);
}

#[test]
fn a_deleted_topic_leaves_no_files_even_if_nothing_is_worth_thinning() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    fill(&store, "kept", 2);
    put(&store, Message::new("brief", "a"));
    store.delete_topic("brief").unwrap();
    assert_eq!(store.trim().unwrap().thinned, 0);
    assert!(!dir.path().join("consumequeue/brief").exists());
    store.close().unwrap();
    assert_sound(dir.path());
}

#[test]
fn a_topic_that_is_deleted_within_the_first_segment_leaves_no_files_once_the_log_has_rolled() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    put(&store, Message::new("brief", "a"));
    store.delete_topic("brief").unwrap();
    store.trim().unwrap();
    fill(&store, "kept", 2);
    assert_eq!(store.trim().unwrap().thinned, 0);
    assert!(!dir.path().join("consumequeue/brief").exists());
    store.close().unwrap();
    assert_sound(dir.path());
}

#[test]
fn erasure_reaches_every_copy_of_a_message_and_spares_the_others() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    let secret = || Message::new("people", "SECRET body").key("SECRET-key").property("p", "SECRET value");
    // This one goes to a segment that is freed for reuse.
    put(&store, secret());
    fill(&store, "other", 2);
    store.trim_before(LogOffset(SEGMENT)).unwrap();

    put(&store, secret());
    let jobs = store.work_queue("g", "people", WorkOptions::default().max_attempts(1)).unwrap();
    jobs.claim().unwrap().fail("no good").unwrap().wait().unwrap();
    assert_eq!(read_all(&store, "%DLQ%g")[0].body(), b"SECRET body");
    put(&store, Message::new("%DLQ%g", "another topic's"));
    put(&store, Message::new("%RETRY%g", "SECRET again").property("RETRY_TOPIC", "people"));
    put(
        &store,
        Message::new("%RETRY%g", "SECRET later")
            .property("RETRY_TOPIC", "people")
            .deliver_at_ms(i64::MAX / 2),
    );
    put(&store, secret().deliver_at_ms(i64::MAX / 2));
    drop(store.cancel(put(&store, secret().deliver_at_ms(i64::MAX / 2)).offset).unwrap());
    drop(store.roll_back(store.prepare(secret()).unwrap().wait().unwrap().offset).unwrap());
    drop(store.prepare(secret()).unwrap());
    fill(&store, "other", 1);
    put(&store, secret());
    let others = read_all(&store, "other").len();

    store.erase_topic("people").unwrap();
    assert_eq!(files_with(dir.path(), "SECRET"), [""; 0].map(std::path::PathBuf::from));
    assert_eq!((read_all(&store, "other").len(), read_all(&store, "%DLQ%g").len()), (others, 1));
    assert!(read_all(&store, "%RETRY%g").is_empty() && store.undecided().unwrap().is_empty());
    assert_eq!((store.stats().waiting, store.stats().pending_erasures), (0, 0));
    assert_eq!(store.erase_topic("never").unwrap_err().kind(), ErrorKind::NotFound);
    put(&store, Message::new("people", "anew"));
    store.close().unwrap();
    assert_sound(dir.path());
    assert!(files_with(dir.path(), "SECRET").is_empty());
    assert_eq!(read_all(&Store::open(dir.path(), options()).unwrap(), "people").len(), 1);
}

#[test]
fn erasure_reaches_the_retries_that_fall_due_meanwhile() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    let now_ms = store.read(put(&store, Message::new("people", "SECRET")).offset).unwrap().store_ms();
    for at in 0..1500 {
        let retry = Message::new("%RETRY%g", "SECRET").property("RETRY_TOPIC", "people");
        drop(store.append(retry.deliver_at_ms(now_ms + at)).unwrap());
    }
    store.erase_topic("people").unwrap();
    assert!(files_with(dir.path(), "SECRET").is_empty() && store.stats().waiting == 0);
}

#[test]
fn segments_that_have_nothing_left_share_one_mapping() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options().segment_size(4096)).unwrap();
    put(&store, Message::new("kept", "a"));
    (0..200).for_each(|_| _ = put(&store, Message::new("gone", &[0; 3000])));
    store.delete_topic("gone").unwrap();
    store.trim().unwrap();
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    assert!((1..20).contains(&maps.matches(dir.path().to_str().unwrap()).count()));
}

#[test]
fn erasure_covers_what_a_repair_has_put_in_quarantine() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    put(&store, Message::new("people", "SECRET one"));
    let damaged = put(&store, Message::new("people", "damage: SECRET two"));
    fill(&store, "other", 1);
    store.close().unwrap();
    let path = dir.path().join("commitlog/00000000000000000000");
    let mut bytes = std::fs::read(&path).unwrap();
    bytes[damaged.offset.0 as usize + 88] ^= 1;
    std::fs::write(&path, bytes).unwrap();
    Store::repair(dir.path(), options()).unwrap();
    assert!(!files_with(&dir.path().join("uringlog.quarantine"), "SECRET").is_empty());

    Store::open(dir.path(), options()).unwrap().erase_topic("people").unwrap();
    assert!(files_with(dir.path(), "SECRET").is_empty());
}

#[test]
fn erasure_covers_what_a_recovery_has_cut_off_beyond_the_logs_end() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    put(&store, Message::new("people", "SECRET one"));
    let piece = dir.path().join(format!("uringlog.quarantine/20260101000000000/log-{:020}", 3 * SEGMENT));
    std::fs::create_dir_all(piece.parent().unwrap()).unwrap();
    std::fs::write(piece, "SECRET two").unwrap();
    store.erase_topic("people").unwrap();
    assert!(files_with(dir.path(), "SECRET").is_empty());
}

#[test]
fn damage_in_one_segment_does_not_keep_an_erasure_from_the_others() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    let damaged = put(&store, Message::new("other", "to be damaged"));
    fill(&store, "other", 2);
    put(&store, Message::new("people", "SECRET"));
    store.close().unwrap();
    let first = std::fs::File::options().write(true).open(dir.path().join("commitlog/00000000000000000000"));
    first.unwrap().write_all_at(b"?", damaged.offset.0 + 90).unwrap();

    let store = Store::open(dir.path(), options()).unwrap();
    assert_eq!(store.erase_topic("people").unwrap_err().kind(), ErrorKind::Damaged);
    assert!(files_with(dir.path(), "SECRET").is_empty());
    assert_eq!(store.stats().pending_erasures, 1);
}

#[test]
fn a_damaged_filler_does_not_keep_an_erasure_from_later_segments() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    let thinned = put(&store, Message::new("earlier", &[1; 500]));
    fill(&store, "other", 2);
    store.erase_topic("earlier").unwrap();
    put(&store, Message::new("people", "SECRET"));
    store.close().unwrap();
    let first = std::fs::File::options().write(true).open(dir.path().join("commitlog/00000000000000000000"));
    first.unwrap().write_all_at(b"?", thinned.offset.0 + 45).unwrap();

    let store = Store::open(dir.path(), options()).unwrap();
    assert_eq!(store.erase_topic("people").unwrap_err().kind(), ErrorKind::Damaged);
    assert!(files_with(dir.path(), "SECRET").is_empty());
}

#[test]
fn a_backup_copies_nothing_of_a_deleted_topic() {
    let (dir, copy) = (tempdir().unwrap(), tempdir().unwrap());
    let store = Store::open(dir.path(), options()).unwrap();
    put(&store, Message::new("kept", "a"));
    put(&store, Message::new("people", "SECRET"));
    put(&store, Message::new("people", "SECRET").deliver_at_ms(i64::MAX / 2));
    store.delete_topic("people").unwrap();
    store.backup(copy.path(), |_, _| {}).unwrap();
    assert!(files_with(copy.path(), "SECRET").is_empty());
    assert_sound(copy.path());
    assert_eq!(records(&Store::open(copy.path(), options()).unwrap()).len(), 1);
}

#[test]
fn a_backup_is_open_to_no_more_users_than_its_store() {
    use std::os::unix::fs::PermissionsExt;

    let (dir, elsewhere) = (tempdir().unwrap(), tempdir().unwrap());
    std::fs::set_permissions(dir.path(), std::fs::Permissions::from_mode(0o700)).unwrap();
    let copy = elsewhere.path().join("copy");
    Store::open(dir.path(), options()).unwrap().backup(&copy, |_, _| {}).unwrap();
    assert_eq!(copy.metadata().unwrap().permissions().mode() & 0o777, 0o700);
}

#[test]
fn a_compacted_topic_is_a_table_and_its_readers_step_over_the_gaps() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    put(&store, Message::new("t", "no key"));
    put(&store, Message::new("t", "first").key("deleted"));
    let mut reader = store.reader("t", 0, Start::At(QueueOffset(1))).unwrap();
    let mut latest = BTreeMap::new();
    for at in 0..10_000 {
        let key = format!("k{}", at % 7);
        drop(store.append(Message::new("t", &at.to_string()).key(&key)).unwrap());
        latest.insert(key, at + 2);
    }
    put(&store, Message::new("t", "").key("deleted"));
    let compacted = TopicSettings::default().compact(true);
    store.set_topic("t", compacted).unwrap();
    store.trim().unwrap();
    assert!(log_space(dir.path()) < 8 * SEGMENT);

    let mut offsets = Vec::from_iter(latest.into_values().chain([0, 10_002]));
    offsets.sort_unstable();
    let read = || Vec::from_iter(read_all(&store, "t").iter().map(|it| it.queue_offset().0));
    assert_eq!(read(), offsets);
    assert_eq!(reader.try_next().unwrap().unwrap().queue_offset().0, offsets[1]);
    let from_a_gap = store.reader("t", 0, Start::At(QueueOffset(5000))).unwrap().next_batch(99, usize::MAX);
    assert_eq!(from_a_gap.unwrap().len(), 8);
    assert_eq!(store.find_newest("t", "k3", .., 1).unwrap()[0].body(), b"9999");

    store.set_topic("t", compacted.tombstone_age(MOMENT)).unwrap();
    offsets.pop();
    eventually("the deleted key goes", || store.trim().is_ok() && read() == offsets);
    assert!(store.find("t", "deleted", .., 9).unwrap().is_empty());
    assert_eq!(put(&store, Message::new("t", "next")).queue_offset, Some(QueueOffset(10_003)));
    store.close().unwrap();
    assert_sound(dir.path());
}

#[test]
fn a_deleted_key_is_not_found_although_its_segment_is_not_worth_thinning() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    store.set_topic("t", TopicSettings::default().compact(true).tombstone_age(MOMENT)).unwrap();
    for (key, body) in [("stays", "a"), ("deleted", "b"), ("deleted", "")] {
        put(&store, Message::new("t", body).key(key));
    }
    fill(&store, "other", 2);
    eventually("the key goes", || store.trim().is_ok() && read_all(&store, "t").len() == 1);
    assert!(store.find("t", "deleted", .., 9).unwrap().is_empty());
    assert!(store.find_newest("t", "deleted", .., 1).unwrap().is_empty());
    assert_eq!(store.find("t", "stays", .., 9).unwrap().len(), 1);
}

#[test]
fn a_prepared_message_is_no_value_of_its_key() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    store.set_topic("t", TopicSettings::default().compact(true).tombstone_age(MOMENT)).unwrap();
    let value = |key| store.find_newest("t", key, .., 1).unwrap().pop().map(|it| it.body().to_vec());
    let prepare =
        |key, body| put(&store, Message::new("t", body).key(key).transaction(Transaction::Prepared)).offset;
    put(&store, Message::new("t", "old").key("stays"));
    let doubtful = prepare("stays", "new");
    assert_eq!(value("stays").unwrap(), b"old");
    store.roll_back(doubtful).unwrap().wait().unwrap();
    assert_eq!(value("stays").unwrap(), b"old");

    store.commit(prepare("deleted", "committed")).unwrap().wait().unwrap();
    assert_eq!(value("deleted").unwrap(), b"committed");
    put(&store, Message::new("t", "").key("deleted"));
    fill(&store, "other", 2);
    eventually("the key goes", || store.trim().is_ok() && read_all(&store, "t").len() == 1);
    assert_eq!(value("deleted"), None);
}

#[test]
fn a_standby_can_copy_a_log_that_has_been_erased_from() {
    let (dir, other) = (tempdir().unwrap(), tempdir().unwrap());
    let store = Store::open(dir.path(), options()).unwrap();
    for _ in 0..3 {
        put(&store, Message::new("kept", "a"));
        fill(&store, "people", 1);
    }
    store.erase_topic("people").unwrap();
    let standby = Replica::open(other.path(), options()).unwrap();
    while standby.end() < store.stats().written {
        standby.append_raw(standby.end(), &store.read_raw(standby.end(), 20_000).unwrap().bytes).unwrap();
    }
    standby.acknowledge(standby.sync().unwrap()).unwrap();
    let offsets = |store: &Store| Vec::from_iter(records(store).iter().map(Record::offset));
    assert!(offsets(standby.store()) == offsets(&store) && offsets(&store).len() == 3);
    drop(standby);
    assert_sound(other.path());
}
