//! The state, which is all that is computed from the acknowledged log: the queues, the key index, undecided
//! transactions and the tables.
//!
//! Each is what the catalog says is in the files, plus what dispatch has added in memory since. So a
//! read-only store, which cannot write files, is the same thing with a longer tail in memory.
//!
//! `load` reads it, `dispatch` changes it, and `checkpoint` saves it. Only `expiry` is each copy's own business.

#[cfg(feature = "replication")]
mod adopt;
mod candidates;
mod checkpoint;
mod dispatch;
mod expiry;
pub mod index;
mod load;
mod numbered;
mod position_files;
mod positions;
pub mod queue;
pub mod tables;
mod tidy;
mod topics;

use std::collections::BTreeSet;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
use std::sync::{Arc, Mutex, MutexGuard};

pub use checkpoint::{Checkpointer, Purpose};
pub use dispatch::TailingReader;
pub use load::{CATALOG, Checkpoint, TABLES, read_catalog};
pub use numbered::{digest, producer_key};
pub use position_files::{FilePosition, PositionFiles};
pub use positions::{GroupPosition, later_position};
pub use topics::{Topic, Topics};

use self::index::IndexDir;
use self::queue::{Queue, QueueDir};
use self::tables::Tables;
use crate::format::catalog::{IndexFile, QueueFiles};
use crate::format::index::Key;
use crate::format::snapshot::Timer;
use crate::format::thinning::Thinning;
use crate::io::Disk;
use crate::log::{Cursor, Log, QueueMap};
use crate::mapped::Prefetcher;
use crate::sync::{Watermark, lock};
use crate::{Error, Record, Result};

/// A store's queues, index and undecided transactions. Dispatch adds to them, and checkpoints save them.
#[derive(Debug)]
pub struct State {
    log: Log,
    disk: Disk,
    /// The length of each queue file, in bytes.
    queue_file_size: u64,
    index: IndexDir,
    dispatched: Watermark,
    checkpoint_requests: Watermark,
    /// Counts the times that a first tailing reader has appeared, which wakes the dispatch thread.
    wakeups: Watermark,
    /// The log before this offset is dispatched as soon as readers may see it.
    urgent: Watermark,
    /// Counts the times that the earliest timer has changed.
    timer_wakeups: Watermark,
    /// Readers that want to hear of each new message at once. `wakeups` publishes a rise from zero.
    tailing_readers: AtomicUsize,
    /// Set once a read has found a queue or index file damaged. It guards no other data, so `Relaxed` is enough.
    found_damage: AtomicBool,
    /// This process has written or checked the records from this log offset on, so dispatch skips their checksums.
    checked_from: u64,
    /// How many entries or keys may wait in memory before a checkpoint is asked for.
    pending_limit: usize,
    position_files: PositionFiles,
    prefetcher: Arc<Prefetcher>,
    topics: Arc<Topics>,
    /// No other lock is taken while it is held, but those of `topics`.
    thinning: Mutex<Thinning>,
    /// It is locked after `lists`.
    tables: Mutex<Tables>,
    /// A read-only store's tables can be ahead of dispatch. They have seen the log up to here.
    tables_seen: Mutex<u64>,
    lists: Mutex<Lists>,
}

/// What the dispatch lock guards.
#[derive(Debug, Default)]
struct Lists {
    /// The next record to dispatch.
    cursor: Cursor,
    /// The store time of the last record that has been parsed.
    parsed_ms: i64,
    queues: QueueMap<Arc<Queue>>,
    /// The queues by the sequencer's numbers for them, as far as those are known.
    numbered_queues: Vec<Option<Arc<Queue>>>,
    /// Queue entries that are only in memory.
    pending_entries: usize,
    index_files: Vec<IndexFile>,
    /// The keys that a checkpoint is writing to the files, in log order. It shares them, so lookups still see them.
    older_keys: Arc<Vec<Key>>,
    /// The keys after `older_keys`, in log order.
    keys: Vec<Key>,
    /// The log offsets of the prepared records that were undecided at the last checkpoint.
    undecided: BTreeSet<u64>,
    /// The records since then that prepare or decide a transaction, in log order.
    transaction_records: Vec<TransactionRecord>,
}

/// A record that prepares, commits or rolls back a transaction.
#[derive(Debug)]
struct TransactionRecord {
    offset: u64,
    /// The log offset of the prepared record that it decides. `None` if it is a prepared record itself.
    decides: Option<u64>,
}

impl Lists {
    /// How many entries, keys or transaction records wait for a checkpoint, whichever are the most.
    fn pending(&self) -> usize {
        let keys = self.older_keys.len() + self.keys.len();
        self.pending_entries.max(keys).max(self.transaction_records.len())
    }

    fn undecided_before(&self, end: u64) -> BTreeSet<u64> {
        let mut undecided = self.undecided.clone();
        for record in self.transaction_records.iter().take_while(|record| record.offset < end) {
            match record.decides {
                Some(prepared) => undecided.remove(&prepared),
                None => undecided.insert(record.offset),
            };
        }
        undecided
    }

    fn is_undecided(&self, offset: u64) -> bool {
        let later =
            &self.transaction_records[self.transaction_records.partition_point(|it| it.offset < offset)..];
        let is_prepared =
            self.undecided.contains(&offset) || later.first().is_some_and(|it| it.offset == offset);
        is_prepared && later.iter().all(|record| record.decides != Some(offset))
    }

    /// Drops from memory what the files now hold: all before `offset`.
    fn mark_stored(&mut self, offset: u64, index_files: Vec<IndexFile>) {
        self.undecided = self.undecided_before(offset);
        self.transaction_records.retain(|record| record.offset >= offset);
        self.older_keys =
            Arc::new(self.older_keys.iter().filter(|key| key.offset >= offset).copied().collect());
        self.keys.drain(..self.keys.partition_point(|key| key.offset < offset));
        self.index_files = index_files;
        self.pending_entries = self.queues.values().map(|queue| queue.contents().pending.len()).sum();
    }
}

impl State {
    pub fn log(&self) -> &Log {
        &self.log
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    pub fn index(&self) -> &IndexDir {
        &self.index
    }

    pub fn topics(&self) -> &Topics {
        &self.topics
    }

    pub fn tables(&self) -> MutexGuard<'_, Tables> {
        lock(&self.tables)
    }

    /// After a replay, the store time of the log's last record, if no checkpoint has covered that.
    pub fn replayed_ms(&self) -> i64 {
        self.lists().parsed_ms
    }

    pub fn prefetcher(&self) -> &Arc<Prefetcher> {
        &self.prefetcher
    }

    pub fn position_files(&self) -> &PositionFiles {
        &self.position_files
    }

    /// Every record before this offset is in its queue and in the index.
    pub fn dispatched(&self) -> &Watermark {
        &self.dispatched
    }

    /// Counts the times that dispatch has asked for a checkpoint, to free memory.
    pub fn checkpoint_requests(&self) -> &Watermark {
        &self.checkpoint_requests
    }

    /// Raise it to have dispatch apply a record as soon as readers may see it.
    pub fn urgent(&self) -> &Watermark {
        &self.urgent
    }

    pub fn timer_wakeups(&self) -> &Watermark {
        &self.timer_wakeups
    }

    /// The first timer whose record is at or after a log offset.
    pub fn next_timer(&self, from: u64) -> Option<Timer> {
        self.tables().timers.iter_from(from).next()
    }

    /// A timer's state record.
    pub fn timer_record(&self, timer: Timer) -> Result<Record> {
        Cursor::default().at(&self.log.segments, timer.at)?.record()
    }

    /// The directory of a queue, which need not exist.
    pub fn queue_dir(&self, topic: &str, id: u32) -> QueueDir {
        QueueDir::new(&self.disk, topic, id, self.queue_file_size)
    }

    pub fn queue(&self, topic: &str, id: u32) -> Option<Arc<Queue>> {
        self.lists().queues.get(topic, id).cloned()
    }

    /// The queue, or an empty one to wait on. That gets no files until it has a message.
    pub fn queue_or_empty(&self, topic: &str, id: u32) -> Arc<Queue> {
        self.get_or_add_queue(&mut self.lists().queues, topic, id)
    }

    /// Every queue, in order of topic and id.
    pub fn queues(&self) -> Vec<Arc<Queue>> {
        let mut queues: Vec<Arc<Queue>> = self.lists().queues.values().cloned().collect();
        queues.sort_unstable_by(|a, b| (&a.topic, a.id).cmp(&(&b.topic, b.id)));
        queues
    }

    /// The prepared records before `end` that no record before `end` decides.
    pub fn undecided_before(&self, end: u64) -> BTreeSet<u64> {
        let mut undecided = self.lists().undecided_before(end);
        undecided.split_off(&self.log.segments.start())
    }

    /// Notes that a read met a damaged file and used the log, so that the next open rebuilds them all.
    pub fn report_damage(&self, damage: &Error) {
        if !self.found_damage.swap(true, Ordering::Relaxed) {
            tracing::warn!("{damage}; reading from the log instead");
        }
    }

    fn get_or_add_queue(&self, queues: &mut QueueMap<Arc<Queue>>, topic: &str, id: u32) -> Arc<Queue> {
        match queues.get(topic, id) {
            Some(queue) => Arc::clone(queue),
            None => self.add_queue(queues, topic, id, QueueFiles::default()),
        }
    }

    fn add_queue(
        &self,
        queues: &mut QueueMap<Arc<Queue>>,
        topic: &str,
        id: u32,
        stored: QueueFiles,
    ) -> Arc<Queue> {
        let shared = self.topics.get_or_add(topic);
        if queues.get(topic, id).is_none() {
            lock(&shared.queues).push(id);
        }
        let queue = Arc::new(Queue::new(topic, id, shared, self.queue_dir(topic, id), stored));
        queues.insert(topic, id, Arc::clone(&queue));
        queue
    }

    fn lists(&self) -> MutexGuard<'_, Lists> {
        lock(&self.lists)
    }
}
