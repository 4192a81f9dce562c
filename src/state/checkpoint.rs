//! Moving queue entries and keys from memory to their files.
//!
//! Invariant: the catalog is saved last, after the tables' snapshot, and covers only acknowledged records. A crash at any earlier step
//! leaves the old catalog, from which dispatch arrives at the same entries again.

use std::collections::BTreeSet;
use std::sync::Arc;
use std::sync::atomic::Ordering;

use super::State;
use super::index;
use super::queue::{self, Queue, Unsynced};
use crate::clock::Clock;
use crate::format::catalog::{Catalog, QueueFiles};
use crate::format::index::Key;
use crate::format::meta::BrokerCheckpoint;
use crate::format::thinning::Thinning;
use crate::io::Io;
use crate::log::FilePair;
use crate::{ErrorKind, Result};

/// Queues are written this many at a time. Each batch frees its memory, which lets held-back appends go on.
const QUEUE_BATCH: usize = 256;

/// The tables' snapshot is saved again once the log has grown by this many times its size. Until then, recovery reads
/// the changes from the log.
const LOG_PER_SNAPSHOT: u64 = 8;
/// A snapshot of up to this size is saved with each checkpoint.
const SMALL_SNAPSHOT: u64 = 16 << 10;

/// What a checkpoint is for, which says what it may leave for later.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Purpose {
    Routine,
    /// Recovery must not need the log before this offset.
    Deleting(u64),
    /// It leaves nothing.
    Closing,
}

/// Takes checkpoints. A store that is open for writing has one.
#[derive(Debug)]
pub struct Checkpointer {
    state: Arc<State>,
    catalog_files: FilePair,
    table_files: FilePair,
    /// The version of the tables that the saved snapshot has, if that can be trusted.
    tables_version: Option<u64>,
    /// The end of the state records that the catalog says the snapshot must cover.
    tables_end: u64,
    /// The saved snapshot has all the state records before this log offset.
    tables_from: u64,
    /// The size of the last snapshot that this process has saved.
    snapshot_len: u64,
    /// As the saved catalog has it.
    thinning: Thinning,
    clock: Clock,
    /// The offset that the saved catalog covers; 0 while it is incomplete.
    offset: u64,
    /// While a rebuild is under way, the log offset at which it ends.
    rebuild_until: Option<u64>,
    /// Whether the index files may hold more than the catalog says.
    index_ahead: bool,
    /// Whether the saved catalog lists the files of deleted topics that have expired.
    has_other_files: bool,
    /// The buffer that the last checkpoint emptied, for dispatch to fill next. Growing a new one each time would
    /// fragment the heap.
    spare_keys: Vec<Key>,
}

impl Checkpointer {
    pub fn new(state: Arc<State>, files: [FilePair; 2], clock: Clock, rebuilding: bool) -> Self {
        let [mut catalog_files, mut table_files] = files;
        table_files.set_slack((state.log.segments.size() / 16).min(64 << 10));
        let tables_end = state.tables().end();
        // On a full disk, retention must be able to save the next offsets of new queues, at about 40 bytes each.
        catalog_files.set_slack((state.log.segments.size() / 16).min(512 << 10));
        let offset = if rebuilding { 0 } else { state.dispatched.get() };
        let rebuild_until = rebuilding.then(|| state.log.offsets.acknowledged().get());
        let tables_from = if state.tables().version() == 0 { offset } else { 0 };
        let thinning = state.thinning().clone();
        Self {
            thinning,
            state,
            catalog_files,
            table_files,
            tables_version: Some(0),
            tables_end,
            tables_from,
            snapshot_len: 0,
            clock,
            offset,
            rebuild_until,
            index_ahead: true,
            has_other_files: false,
            spare_keys: Vec::new(),
        }
    }

    /// Has `state` take over what this one's own state has, and takes its checkpoints from now on.
    #[cfg(feature = "replication")]
    pub fn hand_state_to(self, state: &Arc<State>) -> Result<Self> {
        state.adopt(&self.state)?;
        Ok(Self { state: Arc::clone(state), ..self })
    }

    /// The log offset that the saved catalog covers.
    pub fn offset(&self) -> u64 {
        self.offset
    }

    /// Where recovery would begin to read the log.
    pub fn needed_from(&self) -> u64 {
        self.offset.min(self.tables_from)
    }

    /// Whether the saved catalog lacks something that must be there before any more is removed.
    pub fn lacks_expiry(&self) -> bool {
        let now = self.state.thinning();
        self.has_other_files
            || now.state_before > self.thinning.state_before
            || now.erased_before != self.thinning.erased_before
            || now.topics.iter().any(|(topic, it)| it.expired_before > self.thinning.expired_before(topic))
    }

    pub fn is_rebuilding(&self) -> bool {
        self.rebuild_until.is_some()
    }

    /// Whether a checkpoint at `offset` would change anything.
    pub fn is_behind(&self, offset: u64, purpose: Purpose) -> bool {
        let has_unchained =
            || self.state.lists().index_files.last().is_some_and(|last| !last.unchained().is_empty());
        offset > self.needed_from()
            || (purpose == Purpose::Closing && has_unchained())
            || self.is_rebuilding()
            || self.index_ahead
            || self.has_other_files
            || self.thinning != *self.state.thinning()
            || self.tables_version != Some(self.state.tables().version())
            || self.state.found_damage.load(Ordering::Relaxed)
    }

    /// Dispatches a recovered log, with a checkpoint whenever memory fills. On a full disk, all stays in memory.
    pub fn replay(&mut self, io: &mut Io) -> Result<()> {
        let state = Arc::clone(&self.state);
        let end = state.log.offsets.acknowledged().get();
        let mut has_room = true;
        loop {
            state.step_towards(end)?;
            let reached = state.dispatched.get();
            let ends_rebuild = reached >= end && self.is_rebuilding();
            if has_room && (state.needs_checkpoint() || ends_rebuild) {
                match self.checkpoint(io, reached, Purpose::Routine, |_| Ok(())) {
                    Err(error) if error.kind() == ErrorKind::NoSpace => has_room = false,
                    other => other?,
                }
            }
            if reached >= end {
                state.update_lag_limit(&state.lists());
                return Ok(());
            }
        }
    }

    /// Saves a catalog that has only each queue's next offset, as of `offset`. It is marked as incomplete, so the
    /// next open rebuilds the files.
    pub fn save_next_offsets(&mut self, io: &mut Io, offset: u64) -> Result<()> {
        self.offset = 0;
        self.save_catalog(io, self.next_offsets(offset))
    }

    fn save_catalog(&mut self, io: &mut Io, mut catalog: Catalog) -> Result<()> {
        let deleted = if self.has_other_files { self.state.deleted_queues() } else { Vec::new() };
        let addresses = BTreeSet::from_iter(deleted.iter().map(|queue| (&queue.topic, queue.id)));
        for (topic, id, stored) in &mut catalog.queues {
            if addresses.contains(&(&*topic, *id)) {
                stored.keep_only_end();
            }
        }
        self.catalog_files.save(io, &catalog.encode())?;
        // Only now, or a topic that is used again would get new files while the saved catalog lists the old.
        deleted.iter().for_each(|queue| queue.contents().stored.keep_only_end());
        self.thinning = catalog.thinning;
        self.has_other_files = false;
        Ok(())
    }

    /// The catalog that [`save_next_offsets`](Self::save_next_offsets) saves.
    pub fn next_offsets(&self, offset: u64) -> Catalog {
        let mut catalog = self.catalog(offset, false);
        for (topic, id, stored) in &mut catalog.queues {
            let Some(queue) = self.state.queue(topic, *id) else { continue };
            let contents = queue.contents();
            let pending = &contents.pending[..contents.pending_before(offset)];
            let last_offset = pending.last().map_or(stored.last_offset, |last| last.offset);
            *stored = QueueFiles {
                start: 0,
                end: stored.end + pending.len() as u64,
                last_offset,
                files: Vec::new(),
            };
        }
        catalog
    }

    /// Has the next checkpoint save the tables, which a repair or a recovery may have changed in ways that the log cannot tell.
    pub fn expect_other_changes(&mut self) {
        self.snapshot_len = 0;
    }

    /// Has the next checkpoint save a catalog without the files of deleted topics, although the log has not grown.
    pub fn expect_other_files(&mut self) {
        self.has_other_files = true;
    }

    /// Saves the tables in place of the snapshot that was loaded, if there was one. After a failed sync that may be
    /// only in the page cache, and before a rebuild it may be out of date or ahead of the log.
    pub fn replace_snapshot(&mut self, io: &mut Io) -> Result<()> {
        if self.table_files.has_value() {
            self.tables_version = None;
        }
        self.save_tables(io, |_| Ok(()))
    }

    /// Saves a snapshot of the tables, if they have changed since the last. `before` is called once all that the
    /// snapshot holds is acknowledged.
    pub fn save_tables(&mut self, io: &mut Io, before: impl FnOnce(&mut Io) -> Result<()>) -> Result<()> {
        let tables = self.state.tables();
        let version = Some(tables.version());
        if version == self.tables_version {
            return Ok(());
        }
        // If the save fails, a later catalog still shows that the old snapshot is out of date.
        self.tables_end = tables.end();
        let snapshot = tables.snapshot();
        drop(tables);
        // Under `interval` and `none` the tables are ahead of the syncs, and no snapshot may be.
        self.state.log.offsets.flush_to(self.tables_end)?;
        before(io)?;
        self.table_files.save(io, &snapshot)?;
        self.tables_version = version;
        self.snapshot_len = snapshot.len() as u64;
        Ok(())
    }

    /// Makes the files cover all records before `offset`, which must be acknowledged and dispatched.
    /// `before_tables` goes to [`save_tables`](Self::save_tables).
    pub fn checkpoint(
        &mut self,
        io: &mut Io,
        offset: u64,
        purpose: Purpose,
        before_tables: impl FnOnce(&mut Io) -> Result<()>,
    ) -> Result<()> {
        let state = Arc::clone(&self.state);
        state
            .log
            .ensure(offset <= state.log.offsets.acknowledged().get(), "the files never point past the log")?;
        state
            .log
            .ensure(offset <= state.dispatched.get(), "a checkpoint covers only what has been applied")?;
        let ends_rebuild = self.rebuild_until.is_some_and(|until| offset >= until);

        // An operator may remove these while they are empty. They are made again when they are needed.
        for dir in [queue::DIR, index::DIR] {
            state.disk.release_if_deleted(&state.disk.path(dir));
        }
        for batch in state.queues().chunks(QUEUE_BATCH) {
            self.write_queues(io, batch, offset, ends_rebuild)?;
        }

        self.write_keys(io, offset, purpose)?;

        if self.is_rebuilding() && !ends_rebuild {
            return Ok(());
        }
        let mut tables_from = self.tables_from;
        if self.is_snapshot_due(offset, purpose) {
            self.save_tables(io, before_tables)?;
            tables_from = offset;
        }
        let complete = !state.found_damage.load(Ordering::Relaxed);
        self.save_catalog(io, Catalog { tables_from, ..self.catalog(offset, complete) })?;
        self.offset = offset;
        self.tables_from = tables_from;
        self.rebuild_until = None;
        Ok(())
    }

    fn is_snapshot_due(&self, offset: u64, purpose: Purpose) -> bool {
        let kept_from = match purpose {
            Purpose::Routine => self.state.log.segments.start(),
            Purpose::Deleting(before) => before,
            Purpose::Closing => return true,
        };
        self.tables_version == Some(self.state.tables().version())
            || self.is_rebuilding()
            || self.snapshot_len <= SMALL_SNAPSHOT
            || self.tables_from < kept_from
            || offset - self.tables_from >= LOG_PER_SNAPSHOT * self.snapshot_len
    }

    /// Durably moves the keys before `offset` to the index files.
    fn write_keys(&mut self, io: &mut Io, offset: u64, purpose: Purpose) -> Result<()> {
        let state = &self.state;
        let (files, keys) = {
            let lists = &mut *state.lists();
            let mut newer = std::mem::take(&mut self.spare_keys);
            newer.extend(lists.keys.drain(lists.keys.partition_point(|key| key.offset < offset)..));
            let mut due = std::mem::replace(&mut lists.keys, newer);
            // Older keys are left only by a checkpoint that failed.
            if !lists.older_keys.is_empty() {
                due = [&lists.older_keys[..], &due].concat();
            }
            lists.older_keys = Arc::new(due);
            (lists.index_files.clone(), Arc::clone(&lists.older_keys))
        };
        if self.index_ahead {
            state.index.undo_unfinished(io, &files)?;
        }
        // This stays set if the append fails.
        self.index_ahead = true;
        let mut files = state.index.append(io, &self.clock, files, &keys)?;
        if purpose == Purpose::Closing {
            state.index.chain_all(io, &mut files)?;
        }
        self.index_ahead = false;

        let mut lists = state.lists();
        lists.older_keys = Arc::default();
        self.spare_keys = Arc::into_inner(keys).unwrap_or_default();
        self.spare_keys.shrink_to(self.spare_keys.len() * 4);
        self.spare_keys.clear();
        lists.mark_stored(offset, files);
        state.update_lag_limit(&lists);
        Ok(())
    }

    /// Durably moves these queues' entries before `offset` to their files.
    fn write_queues(
        &self,
        io: &mut Io,
        queues: &[Arc<Queue>],
        offset: u64,
        ends_rebuild: bool,
    ) -> Result<()> {
        let mut unsynced = Unsynced::default();
        let mut written = Vec::new();
        let mut freed = 0;
        for queue in queues {
            let contents = queue.contents();
            let mut stored = contents.stored.clone();
            let entries = contents.pending[..contents.pending_before(offset)].to_vec();
            drop(contents);
            if !entries.is_empty() || (ends_rebuild && queue.exists()) {
                queue.contents().is_removed = false;
                stored = queue.dir.append(io, stored, &entries, self.is_rebuilding(), &mut unsynced)?;
            } else if !ends_rebuild {
                queue.contents().shrink_if_idle();
                continue;
            }
            if ends_rebuild {
                queue.dir.trim(io, &stored, &mut unsynced)?;
            }
            freed += entries.len();
            written.push((queue, stored));
        }
        unsynced.sync(io)?;
        for (queue, stored) in written {
            queue.contents().mark_stored(stored);
        }
        let mut lists = self.state.lists();
        lists.pending_entries = lists.pending_entries.saturating_sub(freed);
        self.state.update_lag_limit(&lists);
        Ok(())
    }

    /// What RocketMQ's checkpoint may say once everything is in the files.
    ///
    /// If a broker crashes soon after it takes over, it deletes every index file that is newer than
    /// `index_ms`, and indexes again from the earlier of the other two times.
    pub fn broker_checkpoint(&self, last_store_ms: i64) -> BrokerCheckpoint {
        let files = &self.state.lists().index_files;
        let index_ms = files.iter().rev().nth(1).map_or(0, |full| full.header.last_ms);
        BrokerCheckpoint {
            log_ms: last_store_ms,
            queues_ms: files.last().map_or(last_store_ms, |last| last.header.first_ms),
            index_ms,
        }
    }

    /// The catalog for the files as they are now. It leaves out the queues that have never had a message.
    fn catalog(&self, offset: u64, complete: bool) -> Catalog {
        let state = &self.state;
        let queues = state.queues().into_iter().filter_map(|queue| {
            let contents = queue.contents();
            (contents.stored.end > 0 || contents.pending_before(offset) > 0)
                .then(|| (queue.topic.clone(), queue.id, contents.stored.clone()))
        });
        let thinning = state.thinning().clone();
        let index = state.lists().index_files.clone();
        Catalog {
            queue_file_size: state.queue_file_size,
            shape: state.index.shape,
            complete,
            offset,
            undecided: state.undecided_before(offset).into_iter().collect(),
            queues: queues.collect(),
            index,
            tables_end: self.tables_end,
            tables_from: offset,
            thinning,
        }
    }
}
