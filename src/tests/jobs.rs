//! Work queues under a clock that the test sets. `jobs_model.rs` has the seeded workload.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::thread;
use std::time::Duration;

use futures_lite::future::{block_on, poll_once};
use tempfile::{TempDir, tempdir};

use super::support::*;
use crate::{ErrorKind, Job, LogOffset, Message, Options, QueueOffset, Start, Store, WorkOptions, WorkQueue};

pub const SECOND: Duration = Duration::from_secs(1);

pub fn open(options: Options) -> (Store, Arc<Clock>, TempDir) {
    let dir = tempdir().unwrap();
    // Warming can hold an append back, and a job that is dropped does not wait for that.
    let options = Options { skips_syncs: true, ..options.warm(crate::Warm::Off) };
    let (options, clock) = Clock::attach(options, 1000);
    (Store::open(dir.path(), options).unwrap(), clock, dir)
}

pub fn queue(store: &Store, options: WorkOptions) -> WorkQueue {
    store.work_queue("g", "t", options).unwrap()
}

fn text(job: &Job) -> &str {
    str::from_utf8(job.body()).unwrap()
}

pub fn next(queue: &WorkQueue) -> Job {
    queue.try_claim().unwrap().unwrap()
}

/// Acknowledges all that can be claimed, and returns the bodies.
pub fn drain(queue: &WorkQueue) -> Vec<String> {
    let mut bodies = Vec::new();
    loop {
        let jobs = queue.claim_many(100, Duration::ZERO).unwrap();
        if jobs.is_empty() {
            return bodies;
        }
        bodies.extend(jobs.iter().map(|job| text(job).to_owned()));
        drop(queue.ack_all(jobs, &[]).unwrap());
    }
}

pub fn counts(store: &Store) -> [u64; 4] {
    store.flush().unwrap();
    let stats = store.work_queues().unwrap().remove(0);
    [stats.ready, stats.claimed, stats.delayed, stats.dead]
}

fn rows(store: &Store) -> usize {
    store.settle().unwrap();
    store.source().state().tables().jobs.rows()
}

#[test]
fn a_late_acknowledgement_counts_until_another_worker_has_the_job() {
    let (store, clock, _dir) = open(small());
    let queue = queue(&store, WorkOptions::default().lease(SECOND));
    ["a", "b"].into_iter().for_each(|body| _ = put(&store, body));
    let (a, b) = (next(&queue), next(&queue));
    clock.set(1999);
    assert!(queue.try_claim().unwrap().is_none());
    clock.set(2000);
    let again = next(&queue);
    assert_eq!((text(&again), again.attempt()), ("a", 2));
    assert_eq!(a.ack_with(&[Message::new("out", "a")]).unwrap_err().kind(), ErrorKind::Conflict);
    b.ack().unwrap().wait().unwrap();
    assert_eq!((counts(&store), bodies(&store).len()), ([0, 1, 0, 0], 2));
    assert_eq!(store.work_queues().unwrap()[0].oldest_age, Some(SECOND));
}

#[test]
fn a_dropped_job_backs_off_further_each_time_and_dies_with_its_last_error() {
    let (store, clock, _dir) = open(small());
    let other = store.work_queue("other", "t", WorkOptions::default()).unwrap();
    let queue = queue(&store, WorkOptions::default().max_attempts(4).back_off(SECOND, 3 * SECOND));
    store.append(Message::new("t", "a").tag("x").key("k").property("p", "é")).unwrap().wait().unwrap();
    for due in [2000, 4000, 7000] {
        drop(next(&queue));
        clock.set(due - 1);
        assert!(queue.try_claim().unwrap().is_none());
        assert_eq!(counts(&store), [0, 0, 1, 0]);
        clock.set(due);
    }
    next(&queue).fail("坏\u{1}news").unwrap().wait().unwrap();
    assert_eq!(counts(&store), [0, 0, 0, 1]);
    let letter = queue.dead_letters().unwrap().next().unwrap().unwrap();
    assert_eq!((letter.error(), letter.attempts()), (Some("坏\u{FFFD}news"), 4));
    assert_eq!(other.put_back(&letter).unwrap_err().kind(), ErrorKind::InvalidInput);

    queue.put_back(&letter).unwrap().wait().unwrap();
    assert_eq!(queue.put_back(&letter).unwrap_err().kind(), ErrorKind::Conflict);
    assert_eq!((counts(&store), queue.dead_letters().unwrap().count()), ([1, 0, 0, 0], 0));
    let job = next(&queue);
    let record = job.record();
    assert_eq!(
        (job.attempt(), record.tag(), record.keys().next(), record.property("p")),
        (1, Some("x"), Some("k"), Some("é"))
    );
    assert_eq!(drain(&other), ["a"]);
}

#[test]
fn dead_letters_can_be_dealt_with_in_any_order() {
    let (store, _, _dir) = open(small());
    let queue = queue(&store, WorkOptions::default().max_attempts(1));
    for body in ["a", "b", "c", "d"] {
        put(&store, body);
        next(&queue).fail("").unwrap().wait().unwrap();
    }
    let letters = Vec::from_iter(queue.dead_letters().unwrap().map(Result::unwrap));
    for (at, left) in [(2, "abd"), (1, "ad"), (0, "d"), (3, "")] {
        queue.put_back(&letters[at]).unwrap().wait().unwrap();
        let listed = queue.dead_letters().unwrap().map(|it| it.unwrap().record().body()[0] as char);
        assert_eq!((&*String::from_iter(listed), counts(&store)[3]), (left, left.len() as u64));
    }
    assert_eq!((drain(&queue).concat(), rows(&store)), ("cbad".into(), 0));
}

#[test]
fn a_dead_letter_that_does_not_fit_loses_its_error_before_its_job() {
    let (store, clock, _dir) = open(small().segment_size(4096));
    let queue = queue(&store, WorkOptions::default().max_attempts(1));
    put(&store, [0; 3500]);
    next(&queue).fail("e".repeat(900)).unwrap().wait().unwrap();
    assert_eq!(queue.dead_letters().unwrap().next().unwrap().unwrap().error(), Some(&*"e".repeat(20)));
    put(&store, [0; 3900]);
    next(&queue).fail("e".repeat(900)).unwrap().wait().unwrap();
    clock.set(10_000);
    assert_eq!(next(&queue).attempt(), 2);
}

#[test]
fn a_stuck_job_takes_one_row_however_many_pass_it_or_wait_behind_it() {
    let (store, _, dir) = open(small().segment_size(1 << 20));
    let options = WorkOptions::default().ordered(true);
    let key =
        |number: usize| if number.is_multiple_of(2) { "stuck".into() } else { format!("k{}", number % 7) };
    for number in 0..6000 {
        drop(store.append(Message::new("t", &number.to_string()).key(&key(number))).unwrap());
    }
    store.flush().unwrap();
    let stuck = next(&queue(&store, options.clone()));
    assert_eq!(drain(&queue(&store, options.clone())).len(), 3000);
    assert_eq!((rows(&store), counts(&store)), (1, [2999, 1, 0, 0]));
    stuck.release().unwrap().wait().unwrap();
    store.close().unwrap();

    let store = Store::open(dir.path(), inspecting()).unwrap();
    let expected = Vec::from_iter((0..6000).step_by(2).map(|number| number.to_string()));
    assert_eq!(drain(&queue(&store, options)), expected);
    assert_eq!((rows(&store), store.position("g", "t", 0).unwrap()), (0, Some(QueueOffset(6000))));
}

#[test]
fn retention_by_consumption_keeps_each_unfinished_job() {
    let (store, _, _dir) = open(small().retention_consumed(true));
    let queue = queue(&store, WorkOptions::default());
    let receipts = Vec::from_iter((0..100).map(|_| put(&store, [b'x'; 1000])));
    store.save_position("fast", "t", 0, QueueOffset(100)).unwrap();
    assert_eq!(store.trim().unwrap().min_offset, LogOffset(0));
    let mut jobs = queue.claim_many(60, Duration::ZERO).unwrap();
    let stuck = jobs.remove(50);
    drop(queue.ack_all(jobs, &[]).unwrap());
    drain(&queue);
    assert_eq!(store.trim().unwrap().min_offset.0, receipts[50].offset.0 / SEGMENT * SEGMENT);
    drop(stuck.ack().unwrap());
    assert!(store.trim().unwrap().min_offset > receipts[80].offset);
}

#[test]
fn jobs_that_retention_takes_do_not_hold_up_the_rest() {
    let (store, clock, _dir) = open(small());
    let queue = queue(&store, WorkOptions::default().ordered(true));
    let send = |body: &str| store.append(Message::new("t", body).key("k")).unwrap().wait().unwrap();
    send("taken");
    next(&queue).forget();
    (0..40).for_each(|_| _ = send(&"x".repeat(1000)));
    assert!(queue.try_claim().unwrap().is_none());
    let last = send("last");
    let left = store.reader("t", 0, Start::Latest).unwrap().position().0;
    store.trim_before(last.offset).unwrap();
    let left = left - store.queues().unwrap()[0].min_offset.0;
    clock.set(100_000);
    let done = drain(&queue);
    assert_eq!((done.len() as u64, done.last().unwrap().as_str(), counts(&store)), (left, "last", [0; 4]));
}

#[test]
fn a_repair_that_loses_a_claim_loses_no_job() {
    let (store, _, dir) = open(small());
    let working = queue(&store, WorkOptions::default());
    let last = ["a", "b"].map(|body| put(&store, body))[1];
    next(&working).forget();
    assert_eq!(drain(&working), ["b"]);
    store.close().unwrap();
    overwrite(&segment_path(dir.path(), 0), last.end.0 + 90, b"damage");
    ["0", "1"]
        .iter()
        .for_each(|it| _ = std::fs::remove_file(dir.path().join(format!("uringlog.tables.{it}"))));
    Store::repair(dir.path(), small()).unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    assert_eq!(drain(&queue(&store, WorkOptions::default())), ["a", "b"]);
}

#[test]
fn moving_or_deleting_the_group_or_the_topic_ends_the_leases() {
    let (store, _, _dir) = open(small());
    let queue = queue(&store, WorkOptions::default());
    ["a", "b"].into_iter().for_each(|body| _ = put(&store, body));
    let changes: [(&dyn Fn(), &[&str]); 3] = [
        (&|| drop(store.move_group("g", "t", Start::At(QueueOffset(1))).unwrap()), &["b", "c"]),
        (&|| store.delete_group("g").unwrap(), &["a", "b", "c", "c"]),
        (&|| store.delete_topic("t").unwrap(), &[]),
    ];
    for (change, expected) in changes {
        put(&store, "c");
        let job = next(&queue);
        change();
        assert_eq!(job.ack().unwrap_err().kind(), ErrorKind::Conflict);
        assert_eq!(drain(&queue), expected);
    }
}

#[test]
fn a_position_that_a_read_only_store_has_saved_counts() {
    let (store, _, dir) = open(small());
    ["a", "b", "c"].into_iter().for_each(|body| _ = put(&store, body));
    drain(&queue(&store, WorkOptions::default()));
    store.close().unwrap();
    let beside = Store::open_read_only(dir.path(), small()).unwrap();
    assert_eq!(beside.work_queue("g", "t", WorkOptions::default()).unwrap_err().kind(), ErrorKind::ReadOnly);
    beside.save_position("g", "t", 0, QueueOffset(1)).unwrap();
    for expected in [&["b", "c"][..], &[]] {
        let store = Store::open(dir.path(), small()).unwrap();
        assert_eq!(drain(&queue(&store, WorkOptions::default())), expected);
    }
}

#[test]
fn claims_are_limited_and_the_refusal_says_so() {
    let (store, _, _dir) = open(small());
    let queue = queue(&store, WorkOptions::default().max_open(2));
    ["a", "b", "c"].into_iter().for_each(|body| _ = put(&store, body));
    let mut jobs = queue.claim_many(10, Duration::ZERO).unwrap();
    let error = queue.try_claim().unwrap_err();
    assert!(
        error.kind() == ErrorKind::WouldBlock && error.to_string().contains("has 2 unfinished jobs"),
        "{error}"
    );
    thread::scope(|scope| {
        let waiting = scope.spawn(|| text(&queue.claim().unwrap()).to_owned());
        drop(jobs.pop().unwrap().ack().unwrap());
        assert_eq!(waiting.join().unwrap(), "c");
    });
}

#[test]
fn a_filter_and_a_skipped_backlog_count_as_done() {
    let (store, _, _dir) = open(small());
    let send =
        |tag: &str, id| store.append(Message::new("t", tag).tag(tag).queue(id)).unwrap().wait().unwrap();
    (0..300).for_each(|id| _ = send("paid", id));
    let queue =
        queue(&store, WorkOptions::default().skip_backlog(true).filter("paid || sent".parse().unwrap()));
    [("other", 0), ("sent", 300), ("other", 1)].into_iter().for_each(|(tag, id)| _ = send(tag, id));
    assert_eq!((drain(&queue), counts(&store)), (vec!["sent".to_owned()], [0; 4]));
}

#[test]
fn a_waiting_claim_wakes_for_a_message_a_back_off_a_lease_and_the_close() {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), small()).unwrap();
    let short = Duration::from_millis(20);
    let queue = queue(&store, WorkOptions::default().lease(short).back_off(short, short));
    let ways: [&(dyn Fn() -> crate::Result<Job> + Sync); 2] =
        [&|| queue.claim(), &|| block_on(queue.claim_async())];
    for claim in ways {
        thread::scope(|scope| {
            let first = scope.spawn(claim);
            thread::sleep(short);
            put(&store, "a");
            drop(first.join().unwrap().unwrap());
        });
        claim().unwrap().forget();
        block_on(claim().unwrap().fail_async("no", None)).unwrap().wait().unwrap();
        let mut job = claim().unwrap();
        assert_eq!(job.attempt(), 4);
        let until_ms = job.lease_until_ms();
        block_on(job.extend_async(60 * SECOND)).unwrap();
        assert!(job.lease_until_ms() > until_ms + 50_000);
        block_on(async { queue.ack_all_async(vec![job], &[]).await?.await }).unwrap();
    }
    thread::scope(|scope| {
        let waiting = ways.map(|claim| scope.spawn(claim));
        thread::sleep(short);
        store.close().unwrap();
        waiting
            .into_iter()
            .for_each(|it| assert_eq!(it.join().unwrap().unwrap_err().kind(), ErrorKind::Closed));
    });
}

#[test]
fn a_job_is_handed_out_only_after_the_sync_and_a_dropped_claim_costs_no_attempt() {
    let dir = tempdir().unwrap();
    // With a sync for each append, giving the job back has to wait for its claim's.
    let (options, gate) = gated(small().flush(crate::Flush::PerAppend), is_log_sync);
    let store = Store::open(dir.path(), options).unwrap();
    let queue = queue(&store, WorkOptions::default());
    let end = put(&store, "a").end;
    gate.shut(true);
    let mut claim = Box::pin(queue.claim_async());
    eventually("the claim is appended", || {
        assert!(block_on(poll_once(&mut claim)).is_none());
        store.stats().written > end
    });
    drop(claim);
    gate.shut(false);
    assert_eq!(next(&queue).attempt(), 1);
}

#[test]
fn what_is_refused_changes_nothing() {
    let dir = tempdir().unwrap();
    let (options, is_full) = failing(small(), libc::ENOSPC, |op| matches!(op, crate::io::Op::Allocate(..)));
    let store = Store::open(dir.path(), options).unwrap();
    let invalid = |group: &str, options| {
        store.work_queue(group, "t", options).unwrap_err().kind() == ErrorKind::InvalidInput
    };
    assert!(invalid("a b", WorkOptions::default()) && invalid(&"g".repeat(123), WorkOptions::default()));
    assert!(
        invalid("g", WorkOptions::default().lease(Duration::ZERO))
            && invalid("g", WorkOptions::default().max_attempts(0))
    );
    for (group, topic) in [("g", "my.jobs"), ("g", "%URINGLOG%"), (&"g".repeat(122), &"t".repeat(126))] {
        assert_eq!(
            store.work_queue(group, topic, WorkOptions::default()).unwrap_err().kind(),
            ErrorKind::InvalidInput
        );
    }
    let queue = queue(&store, WorkOptions::default().back_off(Duration::ZERO, Duration::ZERO));
    put(&store, "a");
    for output in [
        Message::new("no topic", ""),
        Message::new("out", "").numbered("p", 1),
        Message::new("out", &[0; 20_000]),
    ] {
        assert_eq!(next(&queue).ack_with(&[output]).unwrap_err().kind(), ErrorKind::InvalidInput);
    }
    assert_eq!(queue.ack_all(Vec::new(), &[]).unwrap_err().kind(), ErrorKind::InvalidInput);

    // The room that messages leave on a full disk lets the workers go on.
    is_full.store(true, Ordering::SeqCst);
    while store.append(Message::new("filler", &[0; 200])).is_ok() {}
    let job = next(&queue);
    assert_eq!(job.attempt(), 4);
    job.ack().unwrap().wait().unwrap();
    assert_eq!(counts(&store), [0; 4]);
}

#[test]
fn many_threads_do_each_job_once_and_each_key_in_order() {
    let (store, _, _dir) = open(small().segment_size(1 << 20));
    let done = std::sync::Mutex::new(vec![Vec::new(); 20]);
    thread::scope(|scope| {
        for _ in 0..8 {
            scope.spawn(|| {
                let Ok(queue) = store.work_queue("g", "t", WorkOptions::default().ordered(true)) else {
                    return;
                };
                while let Ok(job) = queue.claim() {
                    let number: usize = text(&job).parse().unwrap();
                    done.lock().unwrap()[number % 20].push(number);
                    drop(job.ack());
                }
            });
        }
        for number in 0..4000 {
            let (body, key) = (number.to_string(), (number % 20).to_string());
            drop(store.append(Message::new("t", &body).key(&key).queue(number % 3)).unwrap());
        }
        eventually("all are done", || done.lock().unwrap().iter().map(Vec::len).sum::<usize>() >= 4000);
        store.close().unwrap();
    });
    for (key, numbers) in done.into_inner().unwrap().into_iter().enumerate() {
        assert_eq!(numbers, Vec::from_iter((key..4000).step_by(20)));
    }
}

#[test]
fn a_topic_that_is_made_anew_has_no_backlog_to_skip() {
    let (store, _, _dir) = open(small());
    put(&store, "old");
    let queue = queue(&store, WorkOptions::default().skip_backlog(true));
    store.delete_topic("t").unwrap();
    put(&store, "new");
    assert_eq!(drain(&queue), ["new"]);
}

#[test]
fn the_oldest_dead_letter_takes_the_rows_of_all_later_ones_with_it() {
    let (store, _, _dir) = open(small().segment_size(4096));
    let queue = queue(&store, WorkOptions::default().max_attempts(1));
    for _ in 0..200 {
        put(&store, "a");
        drop(next(&queue).fail("no").unwrap());
    }
    store.flush().unwrap();
    let letters = Vec::from_iter(queue.dead_letters().unwrap().map(Result::unwrap));
    letters.iter().rev().for_each(|letter| drop(queue.discard(letter).unwrap()));
    assert_eq!((rows(&store), store.position("g", "%DLQ%g", 0).unwrap()), (0, Some(QueueOffset(200))));
}

#[test]
fn retention_by_consumption_keeps_a_groups_copies_whoever_else_has_read_them() {
    let (store, _, _dir) = open(small().retention_consumed(true));
    let queue = queue(&store, WorkOptions::default().max_attempts(1));
    let fill_and_trim = |read: &str| {
        store.save_position("ops", read, 0, QueueOffset(1)).unwrap();
        for _ in 0..50 {
            let end = store
                .append(Message::new("other", &[0; 1000]))
                .unwrap()
                .wait()
                .unwrap()
                .queue_offset
                .unwrap();
            store.save_position("ops", "other", 0, QueueOffset(end.0 + 1)).unwrap();
        }
        store.trim().unwrap()
    };
    put(&store, "a");
    next(&queue).fail("no").unwrap().wait().unwrap();
    fill_and_trim("%DLQ%g");
    queue.put_back(&queue.dead_letters().unwrap().next().unwrap().unwrap()).unwrap().wait().unwrap();
    assert!(fill_and_trim("%RETRY%g_t").min_offset > LogOffset(0));
    assert_eq!(drain(&queue), ["a"]);
}

#[test]
fn a_refused_acknowledgement_fails_its_job_with_the_reason_and_costs_the_others_nothing() {
    let (store, clock, _dir) = open(small());
    let queue = queue(&store, WorkOptions::default().max_attempts(1).lease(SECOND));
    ["late", "in time"].into_iter().for_each(|body| _ = put(&store, body));
    let late = next(&queue);
    clock.set(1500);
    let jobs = vec![next(&queue), late];
    clock.set(2000);
    assert!(queue.try_claim().unwrap().is_none());
    assert_eq!(queue.ack_all(jobs, &[]).unwrap_err().kind(), ErrorKind::Conflict);
    let refusal = next(&queue).ack_with(&[Message::new("t", "").expect_offset(QueueOffset(9))]).unwrap_err();
    store.flush().unwrap();
    let errors =
        Vec::from_iter(queue.dead_letters().unwrap().map(|it| it.unwrap().error().unwrap().to_owned()));
    assert_eq!(errors, ["its lease ended".to_owned(), refusal.to_string()]);
}
