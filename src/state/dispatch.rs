//! Following the log into the queues and the index: RocketMQ's ReputMessageService.
//!
//! Anyone may do the work, under one lock. A reader that finds dispatch behind catches it up itself, which
//! is why a message is readable as soon as it is acknowledged. The dispatch thread does it for all other cases.
//!
//! This is the one place where the state changes: in a live store, a follower, recovery and a read-only store. A plain
//! message that was appended in this process comes from the log's feed. Any other record is parsed.

use std::sync::Arc;
use std::sync::atomic::Ordering;
use std::time::Duration;

use super::queue::{Alignment, Queue};
use super::{Lists, State, TransactionRecord};
use crate::format::entry::Entry;
use crate::format::index::{Key, KeyHasher};
use crate::format::properties::Lookup;
use crate::format::record::View;
use crate::format::state;
use crate::log::{self, Cursor, Item};
use crate::sync::{deadline_after, lock, wait_any};
use crate::{Result, Transaction};

/// Appends wait once dispatch is this far behind.
const MAX_LAG: u64 = 16 << 20;
/// The lock is held for this much log at a time. If no reader is tailing, the thread also waits for this much.
const STEP: u64 = 256 << 10;
/// While each round finds this much log, the thread polls on a timer and does not ask to be woken. Waking it
/// would take an append some twenty times as long as the append itself.
const BUSY_BYTES: u64 = 64 << 10;
const POLL_INTERVAL: Duration = Duration::from_millis(2);
/// A checkpoint costs a sync for each queue. So with more queues than this, `pending_limit` is scaled up in
/// proportion to their number. With the default limit, that allows 32 entries in memory for each queue.
const QUEUES_AT_LIMIT: usize = 4 << 10;

/// Stands for a reader that waits at a queue's end. While one exists, each message is dispatched at once.
#[derive(Debug)]
pub struct TailingReader(Arc<State>);

impl TailingReader {
    pub fn new(state: &Arc<State>) -> Self {
        if state.tailing_readers.fetch_add(1, Ordering::Relaxed) == 0 {
            state.wakeups.bump();
        }
        Self(Arc::clone(state))
    }
}

impl Drop for TailingReader {
    fn drop(&mut self) {
        self.0.tailing_readers.fetch_sub(1, Ordering::Relaxed);
    }
}

/// The queues that have got an entry for the log from `from` on.
struct Touched<'a> {
    from: u64,
    queues: &'a mut Vec<Arc<Queue>>,
}

impl Touched<'_> {
    #[inline(always)]
    fn add(&mut self, queue: &Arc<Queue>, entry: Entry) {
        if queue.push(entry).is_none_or(|previous| previous < self.from) {
            self.queues.push(Arc::clone(queue));
        }
    }
}

impl State {
    /// The dispatch thread.
    pub fn run(&self) -> Result<()> {
        let visible = self.log.visible();
        let stopped = self.log.offsets.stopped();
        while stopped.get() == 0 {
            let wakeups = self.wakeups.get();
            let before = self.dispatched.get();
            self.catch_up(visible.get())?;
            let is_busy = self.dispatched.get() - before >= BUSY_BYTES;
            let urgent = self.urgent.get();
            // The next round begins when there are `enough` new bytes, or at the deadline.
            let (enough, deadline) = if self.tailing_readers.load(Ordering::Relaxed) > 0 {
                (1, None)
            } else if is_busy {
                (MAX_LAG / 2, deadline_after(POLL_INTERVAL))
            } else if urgent > self.dispatched.get() {
                (1, None)
            } else {
                (STEP, None)
            };
            // Appends stop at the lag limit, and only dispatch can raise it. So the thread must wake there too.
            let dispatched = self.dispatched.get();
            let target = self.log.offsets.lag_limit().get().clamp(dispatched + 1, dispatched + enough);
            let more_urgent = if enough == STEP { (&self.urgent, urgent + 1) } else { (stopped, 1) };
            wait_any([(visible, target), (&self.wakeups, wakeups + 1), more_urgent, (stopped, 1)], deadline);
        }
        Ok(())
    }

    /// Dispatches every record before `end`, which readers must be allowed to see.
    pub fn catch_up(&self, end: u64) -> Result<()> {
        self.log.ensure(end <= self.log.visible().get(), "only what readers may see is dispatched")?;
        while self.dispatched.get() < end {
            self.step_towards(end)?;
        }
        Ok(())
    }

    /// Dispatches a little, and so takes little memory.
    pub(super) fn step_towards(&self, end: u64) -> Result<()> {
        let mut touched = Vec::new();
        let mut lists = self.lists();
        let until = end.min(lists.cursor.offset + STEP);
        let result = self.dispatch(&mut lists, until, &mut touched);
        let reached = lists.cursor.offset;
        self.dispatched.advance(reached);
        self.update_lag_limit(&lists);
        drop(lists);
        for queue in &touched {
            queue.notify(reached);
        }
        result
    }

    /// Applies the state records before `end`, and does no other dispatching. A read-only store that only scans the
    /// log needs this, to know of deletions. It stops at damage, which the scan then meets too.
    pub fn catch_up_tables(&self, end: u64) -> Result<()> {
        let segments = &self.log.segments;
        let mut seen = lock(&self.tables_seen);
        let mut cursor = Cursor::new(self.dispatched.get().max(*seen).max(segments.start()));
        while let Ok(Some(found)) = cursor.next(segments, end) {
            if state::is_state(found.view) {
                let Ok(view) = found.checked() else { break };
                self.apply_changes(view)?;
            }
            *seen = found.view.end();
        }
        Ok(())
    }

    /// Forgets what the sequencer has handed over, before it goes on at another end with new numbers for the queues.
    pub fn clear_feed(&self) {
        let mut lists = self.lists();
        self.log.feed.clear();
        lists.numbered_queues.clear();
    }

    fn apply_changes(&self, view: View<'_>) -> Result<()> {
        let mut tables = self.tables();
        let next_due_ms = tables.timers.next_due_ms();
        tables.apply(&self.log.segments, view)?;
        if tables.timers.next_due_ms() != next_due_ms {
            self.timer_wakeups.bump();
        }
        Ok(())
    }

    /// Whether so much waits in memory that a checkpoint is due.
    pub fn needs_checkpoint(&self) -> bool {
        let lists = self.lists();
        lists.pending() >= self.limit(&lists)
    }

    /// Lets appends run ahead of dispatch, by less and less as memory fills up before a checkpoint.
    ///
    /// A checkpoint is asked for at the limit. From 1.5 times the limit the lag that is allowed shrinks, and
    /// at 2.5 times it is none. So when a checkpoint is slow, appends slow down to its pace and do not stop.
    pub(super) fn update_lag_limit(&self, lists: &Lists) {
        let pending = lists.pending();
        let limit = self.limit(lists);
        if pending >= limit {
            self.checkpoint_requests.bump();
        }
        let headroom = (limit * 5 / 2).saturating_sub(pending).min(limit);
        let lag = MAX_LAG * headroom as u64 / limit as u64;
        self.log.offsets.lag_limit().advance(lists.cursor.offset + lag);
    }

    /// How many entries or keys may wait in memory before a checkpoint is due.
    fn limit(&self, lists: &Lists) -> usize {
        self.pending_limit.max(self.pending_limit * lists.queues.len() / QUEUES_AT_LIMIT)
    }

    /// Dispatches the records that start before `until`. The queues that get entries are added to `touched`.
    fn dispatch(&self, lists: &mut Lists, until: u64, touched: &mut Vec<Arc<Queue>>) -> Result<()> {
        let mut touched = Touched { from: lists.cursor.offset, queues: touched };
        while lists.cursor.offset < until {
            if !self.take_fed(lists, until, &mut touched) && !self.parse_next(lists, until, &mut touched)? {
                break;
            }
        }
        Ok(())
    }

    /// Dispatches the next records by their items, for as long as those follow each other. Says whether there were any.
    fn take_fed(&self, lists: &mut Lists, until: u64, touched: &mut Touched<'_>) -> bool {
        let Lists { cursor, queues, numbered_queues, pending_entries, keys, .. } = lists;
        let start = cursor.offset;
        cursor.offset = self.log.feed.take(start, keys, |Item { entry, queue, .. }| {
            if entry.offset >= until {
                return false;
            }
            let number = queue as usize;
            if let Some(Some(queue)) = numbered_queues.get(number) {
                touched.add(queue, entry);
            } else {
                // The first item of each queue is looked up by the names in its record.
                let Ok(record) = cursor.at(&self.log.segments, entry.offset) else { return false };
                let queue = self.get_or_add_queue(queues, record.view.topic(), record.view.queue());
                numbered_queues.resize(numbered_queues.len().max(number + 1), None);
                touched.add(numbered_queues[number].insert(queue), entry);
            }
            *pending_entries += 1;
            true
        });
        cursor.offset > start
    }

    /// Dispatches the next record by its bytes. On an error the cursor stays before it. It also does so, and this is false,
    /// while a long gap in the record's queue is being filled.
    #[inline(never)]
    fn parse_next(&self, lists: &mut Lists, until: u64, touched: &mut Touched<'_>) -> Result<bool> {
        let Lists { cursor, queues, pending_entries, keys, transaction_records, parsed_ms, .. } = lists;
        let Some(record) = cursor.next(&self.log.segments, until)? else { return Ok(true) };
        let view = record.view;
        let store_ms = view.store_ms();
        *parsed_ms = store_ms;
        let offset = view.offset();
        let checked =
            if offset < self.checked_from { record.checked().and_then(log::check_supported) } else { Ok(()) };
        let is_state = state::is_state(view);
        if let Err(error) = checked.and_then(|()| if is_state { self.apply_changes(view) } else { Ok(()) }) {
            cursor.offset = offset;
            return Err(error);
        }
        let topic = view.topic();
        let transaction = view.transaction();
        let lookup = Lookup::of(view.properties());
        if let Some(queue_end) = view.queue_end() {
            let entry = Entry::of(view, lookup.tag);
            let queue = self.get_or_add_queue(queues, topic, view.queue());
            let mut alignment = queue.align(queue_end - 1, entry);
            if let Alignment::Filled(count) = alignment {
                *pending_entries += count;
                if queue.contents().end() < queue_end - 1 {
                    cursor.offset = offset;
                    return Ok(false);
                }
                touched.queues.push(Arc::clone(&queue));
                alignment = Alignment::Ready;
            }
            if alignment == Alignment::Ready {
                touched.add(&queue, if transaction.is_queued() { entry } else { entry.gone() });
                *pending_entries += 1;
            }
        }
        // The state record that ends a numbered append has its producer's key.
        if is_state || !matches!(transaction, Transaction::RolledBack(_)) {
            let hasher = KeyHasher::new(topic);
            keys.extend(lookup.indexed_keys().map(|key| Key { hash: hasher.hash(key), offset, store_ms }));
        }
        match transaction {
            _ if is_state => {}
            Transaction::None => {}
            Transaction::Prepared => transaction_records.push(TransactionRecord { offset, decides: None }),
            Transaction::Committed(prepared) | Transaction::RolledBack(prepared) => {
                transaction_records.push(TransactionRecord { offset, decides: Some(prepared.0) });
            }
        }
        Ok(true)
    }
}
