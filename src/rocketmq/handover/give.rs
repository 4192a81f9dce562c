//! Handing a store back to a broker.
//!
//! First each piece of waiting work moves into a broker's own queue, by one append. Then the broker's files are
//! written to say that its work begins there. If this is cut short, or no broker runs, the next take-over finds that work.

use std::time::Duration;

use super::Terms;
use super::broker_files::{self, Tables, TimerProgress};
use super::last_seen::LastSeen;
use super::queues::{
    CHECKER_GROUP, DECISION_TOPIC, HALF_TOPIC, REAL_QUEUE, REAL_TOPIC, ROCKSDB_DECISION_TOPIC, TIMER_TOPIC,
};
use super::report::Moved;
use super::{timers, transactions};
use crate::clock::Clock;
use crate::format::broker_topics::TAKE_OVER_GROUP;
use crate::format::entry::{DELAY_SECONDS, SCHEDULE_TOPIC};
use crate::format::properties::UNIQ_KEY;
use crate::format::record::View;
use crate::io::{Disk, Io};
use crate::rocketmq::OwnedBatch;
use crate::rocketmq::delays::{self, TIMER_OUT};
use crate::rocketmq::topics::{self, MAX_QUEUES, RETRY_PREFIX, is_system};
use crate::{IoBackend, Message, Result, Start, Store, Transaction, WorkStats};

/// A broker's wheel can be this much early, since it rounds times down.
const WHEEL_PRECISION_MS: i64 = 1000;

/// The store must have been taken over, so that all work in a broker's queues is ours.
pub fn hand_back(store: &Store, terms: &Terms<'_>, timer_wheel: Option<bool>) -> Result<Moved> {
    let disk = store.disk();
    let mut io = Io::new(disk.clone(), IoBackend::Syscall)?;
    io.create_dirs(&disk.path(broker_files::DIR))?;
    let mut tables = Tables::read(disk)?;
    let uses_wheel = timer_wheel.unwrap_or(tables.timers.is_some());
    let had_timers = store.reader(TIMER_TOPIC, 0, Start::Earliest)?.bounds()?.end.0 > 0;
    let mut moved = Moved::default();
    let mut seen = LastSeen::read(disk)?;
    seen.handed_back_before = store.stats().written.0;

    skip_taken_work(store, &mut tables, uses_wheel)?;
    give_waiting(store, terms, uses_wheel, &mut moved)?;
    give_transactions(store, &mut moved)?;
    store.flush()?;
    give_settings(store, terms, &mut tables, &mut moved)?;

    seen.handed_back_until = store.stats().written.0;
    seen.write(disk)?;
    close_rocksdb_transactions(store)?;
    if tables.timers.is_some() {
        clear_wheel(disk, &mut io)?;
    }
    if had_timers {
        clear_database(disk, &mut io)?;
    }
    tables.write(disk)?;
    // The count of messages stays as it was, so that a later take-over looks for the work that has been handed over.
    seen.tables = Tables::read(disk)?;
    seen.write(disk)?;
    Ok(moved)
}

/// Makes the tables say that the broker's own queues are done as far as we have taken them.
fn skip_taken_work(store: &Store, tables: &mut Tables, uses_wheel: bool) -> Result<()> {
    let end = |topic: &str| store.reader(topic, 0, Start::Latest).map(|reader| reader.position().0);
    let queues = store.queues()?;
    super::popped::skip_taken(tables, &queues);
    for queue in queues.iter().filter(|queue| queue.topic == SCHEDULE_TOPIC) {
        tables.delays.insert(queue.queue + 1, queue.max_offset.0);
    }
    for topic in [HALF_TOPIC, DECISION_TOPIC] {
        tables.positions.entry(format!("{topic}@{CHECKER_GROUP}")).or_default().insert(0, end(topic)?);
    }
    if uses_wheel || tables.timers.is_some() {
        let read_ms = Clock::default().now_ms() / WHEEL_PRECISION_MS * WHEEL_PRECISION_MS;
        tables.timers = Some(TimerProgress { read_ms, enqueued: end(TIMER_TOPIC)? });
    }
    Ok(())
}

fn give_waiting(store: &Store, terms: &Terms<'_>, uses_wheel: bool, moved: &mut Moved) -> Result<()> {
    let mut too_distant = 0;
    for waiting in store.waiting()? {
        let waiting = waiting?;
        let Some(view) = waiting.message() else { continue };
        let level = level_for(terms.delay_levels, waiting.due_ms().saturating_sub(Clock::default().now_ms()));
        let (copy, count) = match level {
            _ if uses_wheel => {
                let time_ms = waiting.due_ms().saturating_add(WHEEL_PRECISION_MS - 1);
                let time_ms = time_ms / WHEEL_PRECISION_MS * WHEEL_PRECISION_MS;
                (park(view, TIMER_TOPIC, 0, Some((TIMER_OUT, time_ms))), &mut moved.timers)
            }
            Some(level) => (
                park(view, SCHEDULE_TOPIC, level - 1, Some((delays::LEVEL, level.into()))),
                &mut moved.delayed,
            ),
            None => {
                too_distant += 1;
                continue;
            }
        };
        *count += u64::from(!view.topic().starts_with(RETRY_PREFIX));
        moved.retries += u64::from(view.topic().starts_with(RETRY_PREFIX));
        copy.to_messages().into_iter().try_for_each(|message| store.replace_waiting(&waiting, message))?;
    }
    if too_distant > 0 {
        moved
            .left_behind
            .push(format!("{too_distant} timed messages that no usable delay level makes wait long enough"));
    }
    Ok(())
}

/// The first level that waits long enough. A queue entry states the default's delay for its level, and a broker
/// delivers at once if that is longer than its own.
fn level_for(levels: &[Duration], wait_ms: i64) -> Option<u32> {
    let usable = |(level, default): (&Duration, u64)| {
        let stated = Duration::from_secs(default);
        stated <= *level && stated.as_millis() as i64 >= wait_ms
    };
    levels.iter().zip(DELAY_SECONDS).position(usable).map(|index| index as u32 + 1)
}

fn give_transactions(store: &Store, moved: &mut Moved) -> Result<()> {
    let mut without_group = 0;
    for record in store.undecided()? {
        if record.property("PGROUP").is_none() {
            without_group += 1;
            continue;
        }
        // One record both ends our transaction and begins the broker's.
        let transaction = Transaction::Committed(record.offset());
        let copy = OwnedBatch { transaction, ..park(record.view(), HALF_TOPIC, 0, None) };
        drop(store.append_batch(&copy.to_messages())?);
        moved.transactions += 1;
    }
    if without_group > 0 {
        moved.left_behind.push(format!("{without_group} undecided transactions that name no producer group"));
    }
    Ok(())
}

/// Notes the transactions that a broker has indexed in RocksDB as decided, since we have taken them.
fn close_rocksdb_transactions(store: &Store) -> Result<()> {
    for half in transactions::open_in_rocksdb(store)? {
        let (Some(topic), Some(key)) = (half.property(REAL_TOPIC), half.property(UNIQ_KEY)) else { continue };
        let offset = half.offset().to_string();
        let decision = Message::new(ROCKSDB_DECISION_TOPIC, &[0])
            .tag("d")
            .property(transactions::DECIDES, &offset)
            .property(REAL_TOPIC, topic)
            .property("__transactionId__", key);
        drop(store.append(decision)?);
    }
    store.flush()
}

/// A copy of a message for one of a broker's own queues, which notes where it is to go.
fn park(view: View<'_>, topic: &str, queue: u32, time: Option<(&str, i64)>) -> OwnedBatch {
    let mut copy = OwnedBatch { topic: topic.to_owned(), queue, ..OwnedBatch::copy_of(view) };
    for message in &mut copy.messages {
        delays::remove_requests(message);
        // A broker would act on these, although they are from an earlier life of the message.
        message.remove_properties(|name| {
            [REAL_TOPIC, REAL_QUEUE, timers::RECALLS].contains(&name)
                || timers::COPY_MARKS.contains(&name)
                || transactions::COPY_MARKS.contains(&name)
        });
        message.set_property_if_absent(REAL_TOPIC, view.topic());
        message.set_property_if_absent(REAL_QUEUE, view.queue());
        if let Some((name, value)) = time {
            message.set_property_if_absent(name, value);
        }
    }
    copy
}

fn give_settings(store: &Store, terms: &Terms<'_>, tables: &mut Tables, moved: &mut Moved) -> Result<()> {
    let mut settings = topics::storage::read(store)?.settings;
    settings.topics.extend(settings.unlisted_topics(&store.queues()?, terms.queues));
    // Where we have had to cut a count of queues, the broker gets its own back.
    for (name, ours) in &mut settings.topics {
        let Some(theirs) = tables.topics.get(name) else { continue };
        for (count, before) in
            [(&mut ours.read_queues, theirs.read_queues), (&mut ours.write_queues, theirs.write_queues)]
        {
            if *count == MAX_QUEUES {
                *count = before.max(MAX_QUEUES);
            }
        }
    }
    tables.topics.retain(|name, _| is_system(name));
    tables.topics.extend(settings.topics);
    tables.groups = settings.groups;
    tables.forbidden = settings.forbidden;
    tables.positions.retain(|key, _| key.split_once('@').is_some_and(|(topic, _)| is_system(topic)));
    for saved in store.positions()?.into_iter().filter(|saved| saved.group != TAKE_OVER_GROUP) {
        let offsets = tables.positions.entry(format!("{}@{}", saved.topic, saved.group)).or_default();
        offsets.insert(saved.queue, saved.position.0);
        // A broker that creates no groups by itself must know this one.
        tables.groups.entry(saved.group).or_default();
        moved.positions += 1;
    }
    // A work queue takes all of a queue in which it has no position. A broker would begin at that queue's end.
    let queues = store.queues()?;
    for WorkStats { group, topic, .. } in store.work_queues()? {
        let offsets = tables.positions.entry(format!("{topic}@{group}")).or_default();
        for queue in queues.iter().filter(|queue| queue.topic == topic) {
            offsets.entry(queue.queue).or_insert(queue.min_offset.0);
        }
    }
    moved.topics = tables.topics.keys().filter(|name| !is_system(name)).count() as u64;
    moved.groups = tables.groups.len() as u64;
    Ok(())
}

/// The wheel still lists the messages that we have taken. Without it, a broker builds a new one from its queue.
fn clear_wheel(disk: &Disk, io: &mut Io) -> Result<()> {
    let log = disk.path("timerlog");
    let names = disk.list(&log)?;
    for name in &names {
        disk.remove(&log.join(name))?;
    }
    if !names.is_empty() {
        io.sync_dir(&log)?;
    }
    // Some brokers keep copies of the wheel, each with an offset after its name.
    for name in disk.list(disk.root())?.iter().filter(|name| name.starts_with("timerwheel")) {
        disk.remove(&disk.path(name))?;
    }
    for name in ["timermetrics", "timermetrics.bak"] {
        disk.remove(&disk.path(broker_files::DIR).join(name))?;
    }
    io.sync_dir(disk.root())
}

/// As with the wheel, for a broker that keeps its timers in RocksDB. It builds that database from the log too.
fn clear_database(disk: &Disk, io: &mut Io) -> Result<()> {
    if !broker_files::has_database(disk, broker_files::MESSAGE_DATABASE)? {
        return Ok(());
    }
    let dir = disk.path(broker_files::MESSAGE_DATABASE);
    let mut paths: Vec<_> = disk.list(&dir)?.iter().map(|name| dir.join(name)).collect();
    // The data goes last, so that a run which is cut short leaves the next one a database to remove.
    paths.sort_by_key(|path| broker_files::holds_data(disk, path));
    for path in paths.iter().filter(|path| disk.is_file(path)) {
        disk.remove(path)?;
    }
    io.sync_dir(&dir)
}
