//! Loading the queues and the index when a store is opened.
//!
//! Dispatch resumes from the catalog if the files match it. Otherwise it starts from the log's first record.

use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::index::{self, IndexDir};
use super::queue::{self, QueueDir};
use super::tables::Tables;
use super::{Lists, PositionFiles, State, Topics};
use crate::format::catalog::{Catalog, QueueFiles};
use crate::format::index::Shape;
use crate::format::snapshot::Snapshot;
use crate::format::state;
use crate::io::Disk;
use crate::log::{Cursor, FilePair, Log, Offsets, RecoveryScan};
use crate::mapped::{Prefetcher, Segments};
use crate::sync::Watermark;
use crate::{Error, ErrorKind, Options, Result};

/// The name of the catalog's pair of files.
pub const CATALOG: &str = "uringlog.catalog";
/// The name of the pair of files with the tables' snapshot.
pub const TABLES: &str = "uringlog.tables";
/// How many bytes of queue files, and how many of index files, have their checksums tested at each open.
/// Damage in older files is found by the read that meets it.
const CHECK_BUDGET: u64 = 16 << 20;

/// The catalog's files, and the catalog if they hold a valid one.
pub fn read_catalog(disk: &Disk) -> Result<(FilePair, Option<Catalog>)> {
    let (catalog_files, payload) = FilePair::load(disk, &disk.path(CATALOG))?;
    Ok((catalog_files, payload.as_deref().and_then(Catalog::decode)))
}

/// What the last checkpoint saved. It must be read before the log is, so that beside a writer it is not ahead of that.
#[derive(Debug)]
pub struct Checkpoint {
    pub catalog: Option<Catalog>,
    pub snapshot: Option<Vec<u8>>,
}

impl Checkpoint {
    /// Also returns the files of the catalog, and those of the snapshot.
    pub fn read(disk: &Disk) -> Result<(Self, [FilePair; 2])> {
        // The snapshot is saved first and read last, so it is never the older of the two.
        let (catalog_files, catalog) = read_catalog(disk)?;
        let (table_files, snapshot) = FilePair::load(disk, &disk.path(TABLES))?;
        Ok((Self { catalog, snapshot }, [catalog_files, table_files]))
    }
}

/// The result of [`State::load`].
#[derive(Debug)]
pub struct Loaded {
    pub state: State,
    /// Whether dispatch starts from the log's first record.
    pub rebuilding: bool,
    /// The damage to a queue or index file that forces the rebuild, if that is the reason.
    pub damage: Option<Error>,
    /// Whether the tables' snapshot was ahead of the log.
    pub truncated_tables: bool,
    /// Set if the index files' shape is not known. They can then be neither written nor verified.
    pub unknown_shape: Option<Error>,
}

impl State {
    /// For a store that is only read, and so sees only what is durable.
    pub fn load_read_only(
        disk: &Disk,
        scan: &RecoveryScan,
        checkpoint: Checkpoint,
        options: &Options,
    ) -> Result<Loaded> {
        let log = Log::new(&scan.segments, Offsets::new(scan.end, false), true);
        Self::load(log, disk.clone(), scan, checkpoint, options)
    }

    /// `scan` is the recovery scan that found `log`.
    pub fn load(
        log: Log,
        disk: Disk,
        scan: &RecoveryScan,
        checkpoint: Checkpoint,
        options: &Options,
    ) -> Result<Loaded> {
        let Checkpoint { catalog, snapshot } = checkpoint;
        let externally_modified = scan.externally_modified;
        let log_start = log.segments.start();
        let log_end = log.visible().get();
        let mut usable = catalog.as_ref().filter(|catalog| {
            catalog.complete
                && !externally_modified
                && log_start <= catalog.tables_from
                && catalog.offset <= log_end
        });
        let mut damage = None;
        if let Some(catalog) = usable
            && let Err(error) = check_files(&disk, catalog, &log.segments)
        {
            if error.kind() != ErrorKind::Damaged {
                return Err(error);
            }
            damage = Some(error);
            usable = None;
        }

        let topics = Arc::new(Topics::new(options.clock.clone()));
        let needed_end = catalog.as_ref().map_or(0, |catalog| catalog.tables_end);
        let mut snapshot = snapshot.as_deref().and_then(Snapshot::decode).unwrap_or_default();
        if snapshot.end < needed_end && usable.take().is_some() {
            let what = "it is missing, or older than the catalog";
            damage = Some(Error::damaged(&disk.path(format!("{TABLES}.0")), what));
        }
        // The log has all rows that are still live, and a snapshot this old may have some that are not.
        if snapshot.end < needed_end.min(log_start) {
            snapshot = Snapshot::default();
        }
        let mut tables = Tables::new(Arc::clone(&topics), snapshot);
        let truncated_tables = tables.end() > log_end;
        if truncated_tables {
            usable = None;
            tables.truncate(log_end);
        }

        match usable.map_or(Ok(()), |catalog| bring_up_to_date(&mut tables, &log, catalog)) {
            Err(error) if error.kind() == ErrorKind::Damaged => (damage, usable) = (Some(error), None),
            applied => applied?,
        }

        let addresses = if usable.is_some() { Vec::new() } else { queue::addresses(&disk)? };
        let sizes = match &catalog {
            // A broker may have been given other sizes since our catalog was written.
            Some(catalog) if !externally_modified => FileSizes::of(catalog),
            _ => FileSizes::infer(&disk, &addresses, catalog.as_ref(), options)?,
        };
        let FileSizes { queue_file_size, shape, unknown_shape } = sizes;

        let start = usable.map_or(log_start, |catalog| catalog.offset);
        let state = Self {
            index: IndexDir::new(&disk, shape),
            dispatched: Watermark::new(start),
            checkpoint_requests: Watermark::new(0),
            wakeups: Watermark::new(0),
            urgent: Watermark::new(0),
            timer_wakeups: Watermark::new(0),
            tailing_readers: AtomicUsize::new(0),
            found_damage: AtomicBool::new(false),
            pending_limit: options.pending_limit,
            position_files: PositionFiles::new(disk.clone(), options.io),
            prefetcher: Prefetcher::new(disk.clone(), options.io),
            topics,
            thinning: Mutex::default(),
            tables: Mutex::new(tables),
            tables_seen: Mutex::new(0),
            lists: Mutex::new(Lists { cursor: Cursor::new(start), ..Lists::default() }),
            log,
            disk,
            queue_file_size,
            checked_from: scan.start,
        };
        state.log.segments.mappings().set_max_body(options.max_message_size);
        let mut thinning = catalog.as_ref().map(|catalog| catalog.thinning.clone()).unwrap_or_default();
        thinning.clamp(log_start, log_end);
        if usable.is_none() {
            // New queue files have no marks.
            thinning.topics.values_mut().for_each(|progress| progress.compacted_before = 0);
        }
        state.set_thinning(thinning);
        match usable {
            Some(catalog) => state.resume(catalog),
            None => state.keep_next_offsets(&addresses, catalog.as_ref())?,
        }
        Ok(Loaded { state, rebuilding: usable.is_none(), damage, truncated_tables, unknown_shape })
    }

    /// Starts from what the catalog says that the files hold.
    fn resume(&self, catalog: &Catalog) {
        let mut lists = self.lists();
        for (topic, id, stored) in &catalog.queues {
            self.add_queue(&mut lists.queues, topic, *id, stored.clone());
        }
        lists.index_files.clone_from(&catalog.index);
        lists.undecided = catalog.undecided.iter().copied().collect();
    }

    /// Starts each queue after its expired entries, so that one with no record left keeps its next offset.
    fn keep_next_offsets(&self, addresses: &[(String, u32)], catalog: Option<&Catalog>) -> Result<()> {
        let queues = &mut self.lists().queues;
        let log_start = self.log.segments.start();
        let live_from = |topic: &str| log_start.max(self.thinning().expired_before(topic));
        let mut start_at = |topic: &str, id: u32, end: u64, last_offset: u64| {
            if queues.get(topic, id).is_none_or(|queue| queue.contents().end() < end) {
                self.add_queue(
                    queues,
                    topic,
                    id,
                    QueueFiles { start: end, end, last_offset, ..QueueFiles::default() },
                );
            }
        };
        if let Some(catalog) = catalog {
            for (topic, id, stored) in &catalog.queues {
                if stored.last_offset < live_from(topic) {
                    start_at(topic, *id, stored.end, stored.last_offset);
                }
            }
        }
        for (topic, id) in addresses {
            let dir = self.queue_dir(topic, *id);
            let from = live_from(topic);
            let end = if from == 0 { 0 } else { queue::expired_end(&dir, self.queue_file_size, from)? };
            let last = if end == 0 { None } else { dir.read(end - 1, 1)?.pop() };
            // A void entry does not say where its record was.
            start_at(
                topic,
                *id,
                end,
                last.map_or(0, |last| if last.is_void() { from - 1 } else { last.offset }),
            );
        }
        Ok(())
    }

    /// Lets a read-only store drop from memory what the writer has put in the files since the log offset `known`.
    /// It also learns what has expired. Returns the offset that the files now cover.
    pub fn reload_catalog(&self, known: u64) -> Result<u64> {
        let (_, catalog) = read_catalog(&self.disk)?;
        if let Some(catalog) = &catalog {
            self.set_thinning(catalog.thinning.clone());
        }
        let mut lists = self.lists();
        let fits = |catalog: &Catalog| {
            catalog.complete
                && catalog.queue_file_size == self.queue_file_size
                && catalog.shape == self.index.shape
                && (known..=lists.cursor.offset).contains(&catalog.offset)
        };
        let Some(catalog) = catalog.filter(fits) else { return Ok(known) };
        for (topic, id, stored) in catalog.queues {
            if let Some(queue) = lists.queues.get(&topic, id) {
                queue.contents().mark_stored(stored);
            }
        }
        lists.mark_stored(catalog.offset, catalog.index);
        Ok(catalog.offset)
    }
}

/// Applies the state records that the catalog covers, and the snapshot may not.
fn bring_up_to_date(tables: &mut Tables, log: &Log, catalog: &Catalog) -> Result<()> {
    let mut cursor = Cursor::new(catalog.tables_from);
    while let Some(view) = cursor.next_checked(&log.segments, catalog.offset)? {
        if state::is_state(view) {
            tables.apply(&log.segments, view)?;
        }
    }
    Ok(())
}

/// Fails with `Damaged` if a queue or index file does not match the catalog.
fn check_files(disk: &Disk, catalog: &Catalog, segments: &Segments) -> Result<()> {
    let mut queue_budget = CHECK_BUDGET;
    for (topic, id, stored) in &catalog.queues {
        QueueDir::new(disk, topic, *id, catalog.queue_file_size).check(
            stored,
            segments.start().max(catalog.thinning.expired_before(topic)),
            &mut queue_budget,
        )?;
    }
    let mut index_budget = CHECK_BUDGET;
    IndexDir::new(disk, catalog.shape).check(&catalog.index, segments, &mut index_budget)
}

/// The sizes of a store's queue and index files.
struct FileSizes {
    queue_file_size: u64,
    shape: Shape,
    /// Set if the index files' shape is not known. `shape` is then only RocketMQ's default.
    unknown_shape: Option<Error>,
}

impl FileSizes {
    fn of(catalog: &Catalog) -> Self {
        Self { queue_file_size: catalog.queue_file_size, shape: catalog.shape, unknown_shape: None }
    }

    /// Takes the sizes from the files. Where there are none, it takes the old catalog's, or else the options'.
    fn infer(
        disk: &Disk,
        addresses: &[(String, u32)],
        old: Option<&Catalog>,
        options: &Options,
    ) -> Result<Self> {
        let queue_file_size = match queue::infer_file_size(disk, addresses)? {
            Some(size) => size,
            None => old.map_or(options.rounded_queue_file_size(), |old| old.queue_file_size),
        };
        let known = old.map(|old| old.shape);
        let asked = options.index_shape();
        let Some(len) = IndexDir::new(disk, asked).file_len()? else {
            return Ok(Self { queue_file_size, shape: known.unwrap_or(asked), unknown_shape: None });
        };
        // An index file does not state its shape, so take the first of these that gives its length.
        for shape in known.into_iter().chain([asked, Shape::DEFAULT]) {
            if shape.file_len() == len {
                return Ok(Self { queue_file_size, shape, unknown_shape: None });
            }
        }
        let error = Error::invalid(format!(
            "the files in {} have {len} bytes, which does not tell their shape; give the broker's maxHashSlotNum and \
             maxIndexNum (--config broker.conf, or --index-slots and --index-entries)",
            disk.path(index::DIR).display()
        ));
        Ok(Self { queue_file_size, shape: Shape::DEFAULT, unknown_shape: Some(error) })
    }
}
