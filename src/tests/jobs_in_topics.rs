//! Work queues on topics that expire, are deleted, or lie in a thinned log.

use std::sync::atomic::Ordering;
use std::time::Duration;

use super::jobs::{SECOND, counts, drain, next, open, queue};
use super::support::*;
use crate::{Message, Store, TopicSettings, WorkOptions};

const HOUR: Duration = Duration::from_secs(3600);

fn append(store: &Store, body: &str) {
    store.append(Message::new("t", body).key("k")).unwrap().wait().unwrap();
}

#[test]
fn a_job_that_expires_in_its_back_off_holds_up_no_other() {
    for options in [WorkOptions::default().ordered(true), WorkOptions::default().max_open(1)] {
        let (store, clock, _dir) = open(tiny());
        store.set_topic("t", TopicSettings::default().retention_age(10 * SECOND)).unwrap();
        let queue = queue(&store, options.back_off(HOUR, HOUR));
        append(&store, "old");
        next(&queue).fail("no").unwrap().wait().unwrap();
        clock.set(9000);
        append(&store, "new");
        assert!(!queue.try_claim().is_ok_and(|job| job.is_some()));
        clock.set(12_000);
        assert_eq!(drain(&queue), ["new"]);
    }
}

#[test]
fn a_worker_that_waits_notices_that_the_job_before_its_next_has_expired() {
    let dir = tempfile::tempdir().unwrap();
    let store = Store::open(dir.path(), tiny()).unwrap();
    let queue = queue(&store, WorkOptions::default().ordered(true).back_off(HOUR, HOUR));
    append(&store, "old");
    next(&queue).fail("no").unwrap().wait().unwrap();
    store.set_topic("t", TopicSettings::default().retention_age(6 * SECOND)).unwrap();
    std::thread::sleep(5 * SECOND);
    append(&store, "new");
    assert_eq!(queue.claim_many(1, 20 * SECOND).unwrap()[0].body(), b"new");
}

#[test]
fn jobs_that_were_put_back_are_deleted_with_their_topic() {
    let (store, _, _dir) = open(tiny());
    let queue = queue(&store, WorkOptions::default().max_attempts(1));
    for body in ["claimed again", "untouched"] {
        append(&store, body);
        next(&queue).fail("no").unwrap().wait().unwrap();
    }
    for letter in Vec::from_iter(queue.dead_letters().unwrap()) {
        queue.put_back(&letter.unwrap()).unwrap().wait().unwrap();
    }
    next(&queue).release().unwrap().wait().unwrap();
    assert_eq!(counts(&store), [2, 0, 0, 0]);
    store.delete_topic("t").unwrap();
    assert_eq!(counts(&store), [0; 4]);
    assert!(drain(&queue).is_empty());
}

#[test]
fn a_rebuild_from_a_thinned_log_alone_repeats_no_job() {
    let (store, clock, dir) = open(tiny());
    let options = WorkOptions::default().back_off(HOUR, HOUR);
    let jobs = queue(&store, options.clone());
    let fill = |topic| (0..SEGMENT / 500).for_each(|_| drop(store.append(Message::new(topic, &[7; 1000]))));
    let expire = |topic| {
        store.flush().unwrap();
        store.set_topic(topic, TopicSettings::default().retention_age(SECOND)).unwrap();
        clock.0.fetch_add(10_000, Ordering::Relaxed);
        store.trim().unwrap();
    };
    append(&store, "stuck");
    next(&jobs).fail("no").unwrap().wait().unwrap();
    ["first", "second", "third"].into_iter().for_each(fill);
    // The group's position is written again among the third topic's messages.
    expire("first");
    ["third", "kept"].into_iter().for_each(fill);
    // A record that stays says that it is there.
    expire("second");
    fill("kept");
    append(&store, "done");
    assert_eq!(drain(&jobs), ["done"]);
    expire("third");
    drop((jobs, store));
    for name in ["uringlog.tables.0", "uringlog.tables.1"] {
        std::fs::remove_file(dir.path().join(name)).unwrap();
    }
    let (options_of_store, _) = Clock::attach(tiny(), 60_000);
    let store = Store::open(dir.path(), options_of_store).unwrap();
    assert_eq!(drain(&queue(&store, options)), [""; 0]);
    assert_eq!(counts(&store), [0, 0, 1, 0]);
}
