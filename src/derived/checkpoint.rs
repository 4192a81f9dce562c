//! Moving queue entries and keys from memory to their files.
//!
//! Invariant: the catalog is saved last, and covers only durable records. A crash at any earlier step
//! leaves the old catalog, from which dispatch arrives at the same entries again.

use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::Derived;
use crate::Result;
use crate::format::catalog::{Catalog, QueueFiles};
use crate::format::meta::BrokerCheckpoint;
use crate::index;
use crate::io::{Io, Slots};
use crate::queue::{self, Queue, Unsynced};

/// Queues are written this many at a time. Each batch frees its memory, which lets held-back appends go on.
const QUEUE_BATCH: usize = 256;

#[derive(Debug)]
pub struct Checkpointer {
    derived: Arc<Derived>,
    slots: Slots,
    /// The offset that the saved catalog covers; 0 while it is incomplete.
    pub offset: u64,
    /// While a rebuild is under way, the log offset at which it ends.
    rebuild_until: Option<u64>,
    /// Whether the index files may hold more than the catalog says.
    index_ahead: bool,
}

impl Checkpointer {
    pub fn new(derived: Arc<Derived>, mut slots: Slots, rebuilding: bool) -> Self {
        // On a full disk, retention must be able to save the positions of queues that are new: about 40 bytes each.
        slots.slack = (derived.log.segments.size() / 16).min(512 << 10);
        let offset = if rebuilding { 0 } else { derived.dispatched.get() };
        let rebuild_until = rebuilding.then(|| derived.log.progress.durable.get());
        Self { derived, slots, offset, rebuild_until, index_ahead: true }
    }

    pub fn is_rebuilding(&self) -> bool {
        self.rebuild_until.is_some()
    }

    /// Whether a checkpoint at `offset` would change anything.
    pub fn is_behind(&self, offset: u64) -> bool {
        offset > self.offset
            || self.is_rebuilding()
            || self.index_ahead
            || self.derived.suspect.load(Ordering::Relaxed)
    }

    /// Saves only each queue's next offset, as of `offset`, and with that has the next open rebuild the files.
    pub fn save_positions(&mut self, io: &mut Io, offset: u64) -> Result<()> {
        let mut catalog = self.catalog(offset, false);
        for (topic, id, stored) in &mut catalog.queues {
            let Some(queue) = self.derived.queue(topic, *id) else { continue };
            let state = queue.state();
            let pending = &state.pending[..state.pending_before(offset)];
            let last_offset = pending.last().map_or(stored.last_offset, |last| last.offset);
            *stored = QueueFiles {
                start: 0,
                end: stored.end + pending.len() as u64,
                last_offset,
                files: Vec::new(),
            };
        }
        self.offset = 0;
        self.slots.save(io, &catalog.encode())
    }

    /// Makes the files cover all records before `offset`, which must be durable and dispatched.
    pub fn checkpoint(&mut self, io: &mut Io, offset: u64) -> Result<()> {
        let derived = Arc::clone(&self.derived);
        let (rebuilding, finishing) =
            (self.is_rebuilding(), self.rebuild_until.is_some_and(|until| offset >= until));

        // Tidying may remove these while they are empty. They are made again when they are needed.
        for dir in [queue::DIR, index::DIR] {
            derived.disk.release_if_deleted(&derived.root.join(dir));
        }
        for batch in derived.queues().chunks(QUEUE_BATCH) {
            self.write_queues(io, batch, offset, finishing)?;
        }

        let (files, keys) = {
            let state = &mut *derived.state();
            let newer = state.keys.split_off(state.keys.partition_point(|key| key.offset < offset));
            let due = std::mem::replace(&mut state.keys, newer);
            // Older keys are left only by a checkpoint that failed.
            state.older_keys = Arc::new(if state.older_keys.is_empty() {
                due
            } else {
                [&state.older_keys[..], &due].concat()
            });
            (state.index_files.clone(), Arc::clone(&state.older_keys))
        };
        if std::mem::replace(&mut self.index_ahead, true) {
            derived.index.wind_back(io, &files)?;
        }
        let files = derived.index.append(io, files, &keys)?;
        self.index_ahead = false;
        drop(keys);
        {
            let mut state = derived.state();
            state.older_keys = Arc::default();
            state.settle(offset, files);
            derived.pace(&state);
        }

        if rebuilding && !finishing {
            return Ok(());
        }
        let complete = !derived.suspect.load(Ordering::Relaxed);
        self.slots.save(io, &self.catalog(offset, complete).encode())?;
        (self.offset, self.rebuild_until) = (offset, None);
        Ok(())
    }

    /// Durably moves these queues' entries before `offset` to their files.
    fn write_queues(&self, io: &mut Io, queues: &[Arc<Queue>], offset: u64, finishing: bool) -> Result<()> {
        let mut unsynced = Unsynced::default();
        let mut written = Vec::new();
        let mut freed = 0;
        for queue in queues {
            let state = queue.state();
            let mut stored = state.stored.clone();
            let entries = state.pending[..state.pending_before(offset)].to_vec();
            drop(state);
            if !entries.is_empty() || finishing && stored.end > 0 {
                stored = queue.dir.append(io, stored, &entries, self.is_rebuilding(), &mut unsynced)?;
            } else if !finishing {
                continue;
            }
            if finishing {
                queue.dir.trim(io, &stored, &mut unsynced)?;
            }
            freed += entries.len();
            written.push((queue, stored));
        }
        unsynced.sync(io)?;
        for (queue, stored) in written {
            queue.state().settle(stored);
        }
        let mut state = self.derived.state();
        state.pending_entries = state.pending_entries.saturating_sub(freed);
        self.derived.pace(&state);
        Ok(())
    }

    /// Removes the queue and index files behind the log's start. The catalog may go on listing them.
    pub fn expire(&mut self, io: &mut Io) -> Result<()> {
        let (derived, log_start) = (&self.derived, self.derived.log.segments.start());
        for queue in derived.queues() {
            let stored = queue.state().stored.clone();
            if stored.files.len() > 1 {
                let left = queue.dir.expire(io, stored, log_start)?;
                queue.state().settle(left);
            }
        }
        let files = derived.state().index_files.clone();
        let left = derived.index.expire(io, files, log_start)?;
        derived.state().index_files = left;
        Ok(())
    }

    /// What RocketMQ's checkpoint may say once everything is in the files.
    ///
    /// If a broker crashes soon after it takes over, it deletes every index file that is newer than
    /// `index_ms`, and indexes again from the earlier of the other two times.
    pub fn broker_checkpoint(&self, last_store_ms: i64) -> BrokerCheckpoint {
        let files = &self.derived.state().index_files;
        let index_ms = files.iter().rev().nth(1).map_or(0, |full| full.header.last_ms);
        BrokerCheckpoint {
            log_ms: last_store_ms,
            queues_ms: files.last().map_or(last_store_ms, |last| last.header.first_ms),
            index_ms,
        }
    }

    fn catalog(&self, offset: u64, complete: bool) -> Catalog {
        let derived = &self.derived;
        let queues = derived.queues().into_iter().filter_map(|queue| {
            let state = queue.state();
            (state.stored.end > 0 || state.pending_before(offset) > 0)
                .then(|| (queue.topic.clone(), queue.id, state.stored.clone()))
        });
        Catalog {
            queue_file_size: derived.queue_file_size,
            shape: derived.index.shape,
            complete,
            offset,
            undecided: derived.undecided_before(offset).into_iter().collect(),
            queues: queues.collect(),
            index: derived.state().index_files.clone(),
        }
    }
}
