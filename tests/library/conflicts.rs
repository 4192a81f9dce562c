//! What must be refused rather than stored twice, dropped or skipped: a second instance of a pipeline, a number that
//! is used again, and a gap that retention has made.

use std::time::Duration;

use crate::common::records;
use tempfile::{TempDir, tempdir};
use uringlog::{
    ErrorKind, Flush, LogOffset, Message, Options, Position, QueueOffset, Receipt, Replica, Result, Start,
    Store, Subscription,
};

fn options() -> Options {
    Options::for_tests().segment_size(64 << 10)
}

fn with_input(queues: u32, each: u32) -> (TempDir, Store) {
    let dir = tempdir().unwrap();
    let store = Store::open(dir.path(), options()).unwrap();
    for at in 0..queues * each {
        append(&store, Message::new("in", &at.to_string()).queue(at % queues)).unwrap();
    }
    (dir, store)
}

fn append(store: &Store, message: Message<'_>) -> Result<Receipt> {
    store.append(message)?.wait()
}

fn subscribe(store: &Store) -> Subscription {
    store.subscribe_group("g", "in", Start::Earliest).unwrap()
}

/// Processes one message as the documented pipeline does. Says whether there was one.
fn process(store: &Store, input: &mut Subscription) -> Result<bool> {
    let Some(record) = input.try_next()? else { return Ok(false) };
    store.append_atomic(&[Message::new("out", record.body())], &input.positions("g"))?.wait().map(|_| true)
}

fn output(store: &Store) -> Vec<Vec<u8>> {
    let mut bodies: Vec<_> =
        records(store).iter().filter(|it| it.topic() == "out").map(|it| it.body().to_vec()).collect();
    bodies.sort();
    bodies
}

fn kind<T>(result: Result<T>) -> ErrorKind {
    result.map(drop).unwrap_err().kind()
}

fn expire_all(store: &Store) {
    (0..3).for_each(|_| _ = append(store, Message::new("filler", &[0; 40_000])).unwrap());
    store.trim_before(LogOffset(u64::MAX)).unwrap();
}

#[test]
fn instances_of_a_pipeline_that_race_give_each_output_once() {
    let (_dir, store) = with_input(4, 50);
    std::thread::scope(|scope| {
        for _ in 0..3 {
            scope.spawn(|| {
                let mut input = subscribe(&store);
                loop {
                    match process(&store, &mut input) {
                        Ok(true) => {}
                        Ok(false) => break,
                        Err(error) => {
                            assert_eq!(error.kind(), ErrorKind::Conflict);
                            input = subscribe(&store);
                        }
                    }
                }
            });
        }
    });
    let mut expected: Vec<_> = (0..200).map(|at| at.to_string().into_bytes()).collect();
    expected.sort();
    assert_eq!(output(&store), expected);
}

#[test]
fn the_second_instance_is_refused_and_writes_nothing() {
    let (dir, store) = with_input(2, 3);
    let reader = Store::open_read_only(dir.path(), options()).unwrap();
    let [mut first, mut second, mut elsewhere] = [&store, &store, &reader].map(subscribe);
    process(&store, &mut first).unwrap();
    assert_eq!(kind(process(&store, &mut second)), ErrorKind::Conflict);
    assert_eq!(kind(store.save_positions(&second.positions("g"))), ErrorKind::Conflict);
    elsewhere.try_next().unwrap().unwrap();
    assert_eq!(kind(reader.save_positions(&elsewhere.positions("g"))), ErrorKind::Conflict);
    assert_eq!(output(&store).len(), 1);
    process(&store, &mut first).unwrap();

    // A move by an operator counts too, also one that a read-only store has saved.
    for mover in [&store, &reader] {
        let mut input = subscribe(&store);
        mover.move_group("g", "in", Start::Earliest).unwrap();
        assert_eq!(kind(process(&store, &mut input)), ErrorKind::Conflict);
        let mut input = subscribe(&store);
        (0..2).for_each(|_| assert!(process(&store, &mut input).unwrap()));
    }
}

#[test]
fn the_first_save_covers_every_queue_and_later_ones_those_that_moved() {
    let (_dir, store) = with_input(3, 2);
    let mut input = subscribe(&store);
    let record = input.try_next().unwrap().unwrap();
    let positions = input.positions("g");
    assert_eq!(positions.len(), 3);
    // A refusal leaves what they expect as it was.
    let too_large = Message::new("out", &[0; 100_000]);
    assert_eq!(kind(store.append_atomic(&[too_large], &positions)), ErrorKind::InvalidInput);
    assert_eq!(input.positions("g").len(), 3);
    let made = [Message::new("out", record.body())];
    store.append_atomic(&made, &positions).unwrap().wait().unwrap();
    assert_eq!(kind(store.append_atomic(&made, &positions)), ErrorKind::Conflict);
    store.save_positions(&positions).unwrap();
    assert_eq!(input.positions("g"), []);

    let record = input.try_next().unwrap().unwrap();
    assert_eq!(input.positions("g"), [Position::new("g", "in", record.queue(), QueueOffset(1))]);
    assert_eq!(input.positions("another").len(), 3);
}

#[test]
fn a_save_that_was_lost_with_the_lead_fails_the_next() {
    let (dir, store) = with_input(2, 2);
    store.save_positions(&subscribe(&store).positions("g")).unwrap();
    store.close().unwrap();
    let replica = Replica::open(dir.path(), options()).unwrap();
    let store = replica.store();
    let end = replica.end();
    let mut input = subscribe(store);
    replica.lead(true);
    input.try_next().unwrap().unwrap();
    let lost = store.append_atomic(&[Message::new("out", "lost")], &input.positions("g")).unwrap();
    replica.truncate(end).unwrap();
    assert_eq!(kind(lost.wait()), ErrorKind::OutcomeUnknown);
    replica.lead(true);
    for reads in [0, 1] {
        (0..reads).for_each(|_| _ = input.try_next().unwrap().unwrap());
        let again = store.append_atomic(&[Message::new("out", "again")], &input.positions("g"));
        assert_eq!(kind(again), ErrorKind::Conflict);
    }
}

#[test]
fn a_pipeline_goes_on_after_its_topic_is_deleted() {
    let (_dir, store) = with_input(1, 1);
    let mut input = subscribe(&store);
    process(&store, &mut input).unwrap();
    store.delete_topic("in").unwrap();
    append(&store, Message::new("in", "new")).unwrap();
    assert!(process(&store, &mut input).unwrap());
    assert_eq!(store.position("g", "in", 0).unwrap(), Some(QueueOffset(2)));
}

#[test]
fn what_expired_in_a_queue_that_appeared_later_is_reported() {
    let (_dir, store) = with_input(1, 1);
    let mut running = subscribe(&store);
    process(&store, &mut running).unwrap();
    append(&store, Message::new("in", "missed").queue(5)).unwrap();
    expire_all(&store);
    append(&store, Message::new("in", "left").queue(5)).unwrap();
    for mut input in [running, subscribe(&store), store.subscribe_group("g", "in", Start::Latest).unwrap()] {
        assert_eq!(input.try_next().unwrap_err().bounds(), Some(QueueOffset(1)..QueueOffset(2)));
        assert_eq!(input.try_next().unwrap().unwrap().body(), b"left");
    }
    let mut new_group = store.subscribe_group("new", "in", Start::Earliest).unwrap();
    assert_eq!(new_group.try_next().unwrap().unwrap().body(), b"left");
}

#[test]
fn a_closed_store_saves_no_position() {
    let (dir, store) = with_input(1, 1);
    let reader = Store::open_read_only(dir.path(), options()).unwrap();
    for store in [&store, &reader] {
        store.close().unwrap();
        assert_eq!(kind(store.save_position("g", "in", 0, QueueOffset(1))), ErrorKind::Closed);
        assert_eq!(kind(store.move_group("g", "in", Start::Latest)), ErrorKind::Closed);
    }
    assert_eq!(Store::open(dir.path(), options()).unwrap().positions().unwrap(), []);
}

#[test]
fn a_reader_is_told_when_the_store_is_deleted_and_made_anew() {
    for (messages, deleted) in [(0, ""), (3, ""), (3, "commitlog"), (0, "commitlog")] {
        let (dir, store) = with_input(1, messages);
        store.close().unwrap();
        let reader = Store::open_read_only(dir.path(), options()).unwrap();
        let mut input = reader.subscribe("in", Start::Latest).unwrap();
        std::fs::remove_dir_all(dir.path().join(deleted)).unwrap();
        if deleted.is_empty() {
            append(&Store::open(dir.path(), options()).unwrap(), Message::new("in", "anew")).unwrap();
        }
        let error = input.next_timeout(Duration::from_secs(30)).unwrap_err();
        assert!(error.to_string().contains("deleted or replaced"), "{error}");
    }
}

#[test]
fn a_used_number_gives_a_receipt_only_for_the_same_message() {
    let dir = tempdir().unwrap();
    let plain = |topic, body| Message::new(topic, body).numbered("p", 1).key("k").property("a", "1");
    let same = || plain("t", "first").property("b", "2");
    let mut store = Store::open(dir.path(), options()).unwrap();
    let first = append(&store, same()).unwrap();
    for step in 0..3 {
        let reordered =
            Message::new("t", "first").numbered("p", 1).key("k").property("b", "2").property("a", "1");
        assert_eq!(append(&store, reordered.born_ms(5)).unwrap(), first);
        let others = [
            plain("t", "other").property("b", "2"),
            plain("u", "first").property("b", "2"),
            plain("t", "first").property("b", "3"),
            same().queue(1),
            same().tag("x"),
            same().key("x"),
            same().flag(1),
        ];
        for other in others {
            let error = append(&store, other).unwrap_err();
            assert!(
                error.kind() == ErrorKind::Conflict && error.to_string().contains("different"),
                "{error}"
            );
        }
        assert_eq!(kind(store.append_batch(&[same(), Message::new("t", "more")])), ErrorKind::Conflict);
        if step == 1 {
            expire_all(&store);
        }
        store.close().unwrap();
        store = Store::open(dir.path(), options()).unwrap();
    }
}

#[test]
fn a_retry_is_refused_once_its_message_is_cancelled_or_deleted() {
    let dir = tempdir().unwrap();
    let timed = |sequence| Message::new("later", "x").deliver_at_ms(i64::MAX / 2).numbered("p", sequence);
    let deleted = || Message::new("gone", "x").numbered("q", 1);
    let mut store = Store::open(dir.path(), options()).unwrap();
    let [cancelled, waiting] = [1, 2].map(|sequence| append(&store, timed(sequence)).unwrap());
    assert_eq!(waiting.queue_offset, None);
    store.cancel(cancelled.offset).unwrap().wait().unwrap();
    append(&store, deleted()).unwrap();
    store.delete_topic("gone").unwrap();
    for _ in 0..2 {
        assert_eq!(kind(append(&store, timed(1))), ErrorKind::Conflict);
        assert_eq!(append(&store, timed(2)).unwrap(), waiting);
        assert_eq!(kind(append(&store, deleted())), ErrorKind::Conflict);
        store.close().unwrap();
        store = Store::open(dir.path(), options()).unwrap();
    }
}

#[test]
fn a_producer_is_known_while_its_last_append_is_in_the_log() {
    let dir = tempdir().unwrap();
    let options = Options::for_tests().flush(Flush::None);
    let message = |sequence| Message::new("t", "x").numbered("quiet", sequence);
    let mut store = Store::open(dir.path(), options.clone()).unwrap();
    let receipts = [2, 4, 6].map(|sequence| append(&store, message(sequence)).unwrap());
    for producer in 0..74_000 {
        append(&store, Message::new("t", "x").numbered(&producer.to_string(), 1)).unwrap();
    }
    for _ in 0..2 {
        assert_eq!(store.last_sequence("quiet").unwrap(), Some(6));
        assert_eq!(store.last_sequence("new").unwrap(), None);
        assert_eq!([2, 4, 6].map(|sequence| append(&store, message(sequence)).unwrap()), receipts);
        for refused in [message(1), message(5), message(6).tag("other")] {
            assert_eq!(kind(append(&store, refused)), ErrorKind::Conflict);
        }
        store.close().unwrap();
        store = Store::open(dir.path(), options.clone()).unwrap();
    }
    assert_eq!(append(&store, message(7)).unwrap().queue_offset, Some(QueueOffset(74_003)));
    store.close().unwrap();
    assert!(Store::verify(dir.path(), options, |_, _| {}).unwrap().problems.is_empty());
}

#[test]
fn a_subscription_without_a_group_overwrites_only_what_was_saved_before_it_began() {
    let (_dir, store) = with_input(2, 3);
    process(&store, &mut subscribe(&store)).unwrap();
    assert_eq!(subscribe(&store).positions("g").len(), 2);
    let [mut first, mut second] = [(); 2].map(|()| store.subscribe("in", Start::Earliest).unwrap());
    (0..3).for_each(|_| assert!(process(&store, &mut first).unwrap()));
    assert_eq!(kind(process(&store, &mut second)), ErrorKind::Conflict);
}

#[test]
fn the_retry_of_a_batch_that_a_repair_has_lost_in_part_is_refused() {
    let (dir, store) = with_input(0, 0);
    let batch = [Message::new("t", "one").numbered("p", 1), Message::new("t", "two")];
    store.append_batch(&batch).unwrap().wait().unwrap();
    store.close().unwrap();
    let segment = dir.path().join(format!("commitlog/{:020}", 0));
    let mut bytes = std::fs::read(&segment).unwrap();
    let at = bytes.windows(3).position(|it| it == b"two").unwrap();
    bytes[at] ^= 1;
    std::fs::write(&segment, bytes).unwrap();
    Store::repair(dir.path(), options()).unwrap();
    assert_eq!(kind(Store::open(dir.path(), options()).unwrap().append_batch(&batch)), ErrorKind::Conflict);
}
