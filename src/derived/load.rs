//! Starting from the catalog if the files bear it out, and otherwise from the log's first record.

use std::sync::atomic::{AtomicBool, AtomicUsize};
use std::sync::{Arc, Mutex};

use super::{Derived, State};
use crate::derived::index::{self, IndexDir};
use crate::derived::queue::{self, QueueDir};
use crate::format::catalog::{Catalog, QueueFiles};
use crate::format::index::Shape;
use crate::io::Disk;
use crate::log::FilePair;
use crate::log::{Cursor, Log, Offsets, RecoveryScan};
use crate::sync::Watermark;
use crate::{Error, ErrorKind, Options, Result};

pub const CATALOG: &str = "uringlog.catalog";
/// How many bytes of queue files, and how many of index files, have their checksums tested at each open.
/// Damage in older files is found by the read that meets it.
const CHECK_BUDGET: u64 = 16 << 20;

pub fn read_catalog(disk: &Disk) -> Result<(FilePair, Option<Catalog>)> {
    let (catalog_files, payload) = FilePair::load(disk, &disk.path(CATALOG))?;
    Ok((catalog_files, payload.as_deref().and_then(Catalog::decode)))
}

#[derive(Debug)]
pub struct Loaded {
    pub derived: Derived,
    /// Whether dispatch starts from the log's first record.
    pub rebuilding: bool,
    /// The damage to a queue or index file that forces the rebuild, if that is the reason.
    pub damage: Option<Error>,
    /// Set if the index files' shape is not known. They can then be neither written nor verified.
    pub unknown_shape: Option<Error>,
}

impl Derived {
    /// For a store that is only read, and so sees only what is durable.
    pub fn load_read_only(
        disk: &Disk,
        scan: &RecoveryScan,
        catalog: Option<Catalog>,
        options: &Options,
    ) -> Result<Loaded> {
        let offsets = Arc::new(Offsets::new(scan.end, false));
        let log = Log { segments: Arc::clone(&scan.segments), offsets, waits_for_sync: true };
        Self::load(log, disk.clone(), scan, catalog, options)
    }

    /// `scan` is the recovery scan that found `log`.
    pub fn load(
        log: Log,
        disk: Disk,
        scan: &RecoveryScan,
        catalog: Option<Catalog>,
        options: &Options,
    ) -> Result<Loaded> {
        let externally_modified = scan.externally_modified;
        let log_start = log.segments.start();
        let log_end = log.visible().get();
        let usable = catalog.as_ref().filter(|catalog| {
            catalog.complete && !externally_modified && (log_start..=log_end).contains(&catalog.offset)
        });
        let damage = match usable.map(|catalog| check_files(&disk, catalog, log_start)) {
            Some(Err(error)) if error.kind() != ErrorKind::Damaged => return Err(error),
            checked => checked.and_then(Result::err),
        };
        let usable = usable.filter(|_| damage.is_none());

        let addresses = if usable.is_some() { Vec::new() } else { queue::addresses(&disk)? };
        // A broker may have been given other sizes since our catalog was written.
        let ours = catalog.as_ref().filter(|_| !externally_modified);
        let queue_file_size = match ours {
            Some(catalog) => catalog.queue_file_size,
            None => (queue::infer_file_size(&disk, &addresses)?
                .or(catalog.as_ref().map(|catalog| catalog.queue_file_size)))
            .unwrap_or(options.rounded_queue_file_size()),
        };
        let shape = match ours {
            Some(catalog) => Ok(catalog.shape),
            None => infer_shape(&disk, catalog.as_ref().map(|catalog| catalog.shape), options.index_shape())?,
        };

        let start = usable.map_or(log_start, |catalog| catalog.offset);
        let derived = Self {
            index: IndexDir::new(&disk, shape.clone().unwrap_or(Shape::DEFAULT)),
            dispatched: Watermark::new(start),
            checkpoint_requests: Watermark::new(0),
            wakeups: Watermark::new(0),
            tailing_readers: AtomicUsize::new(0),
            found_damage: AtomicBool::new(false),
            pending_limit: options.pending_limit,
            state: Mutex::new(State { cursor: Cursor::new(start), ..State::default() }),
            log,
            disk,
            queue_file_size,
            checked_from: scan.start,
        };
        match usable {
            Some(catalog) => derived.resume(catalog),
            None => derived.keep_next_offsets(&addresses, catalog.as_ref())?,
        }
        Ok(Loaded { derived, rebuilding: usable.is_none(), damage, unknown_shape: shape.err() })
    }

    fn resume(&self, catalog: &Catalog) {
        let mut state = self.state();
        for (topic, id, stored) in &catalog.queues {
            self.add_queue(&mut state.queues, topic, *id, stored.clone());
        }
        state.index_files.clone_from(&catalog.index);
        state.undecided = catalog.undecided.iter().copied().collect();
    }

    /// Starts each queue after its expired entries, so that one with no record left keeps its next offset.
    fn keep_next_offsets(&self, addresses: &[(String, u32)], catalog: Option<&Catalog>) -> Result<()> {
        let (queues, log_start) = (&mut self.state().queues, self.log.segments.start());
        let expired = catalog
            .iter()
            .flat_map(|catalog| &catalog.queues)
            .filter(|(.., old)| old.last_offset < log_start);
        let known = expired.map(|(topic, id, old)| Ok((topic, *id, old.end)));
        let found = addresses.iter().map(|(topic, id)| {
            let dir = QueueDir::new(&self.disk, topic, *id, self.queue_file_size);
            Ok((
                topic,
                *id,
                if log_start == 0 { 0 } else { queue::expired_end(&dir, self.queue_file_size, log_start)? },
            ))
        });
        for position in known.chain(found) {
            let (topic, id, end): (&String, u32, u64) = position?;
            if queues.get(topic, id).is_none_or(|queue| queue.state().end() < end) {
                self.add_queue(queues, topic, id, QueueFiles { start: end, end, ..QueueFiles::default() });
            }
        }
        Ok(())
    }

    /// Lets a follower drop from memory what the writer has put in the files since `known`.
    /// Returns the offset that the files now cover.
    pub fn adopt_catalog(&self, known: u64) -> Result<u64> {
        let (_, catalog) = read_catalog(&self.disk)?;
        let mut state = self.state();
        let fits = |catalog: &Catalog| {
            (catalog.complete, catalog.queue_file_size, catalog.shape)
                == (true, self.queue_file_size, self.index.shape)
                && (known..=state.cursor.offset).contains(&catalog.offset)
        };
        let Some(catalog) = catalog.filter(fits) else { return Ok(known) };
        for (topic, id, stored) in catalog.queues {
            state.queues.get(&topic, id).inspect(|queue| queue.state().settle(stored));
        }
        state.settle(catalog.offset, catalog.index);
        Ok(catalog.offset)
    }
}

fn check_files(disk: &Disk, catalog: &Catalog, log_start: u64) -> Result<()> {
    let mut budget = CHECK_BUDGET;
    for (topic, id, stored) in &catalog.queues {
        QueueDir::new(disk, topic, *id, catalog.queue_file_size).check(stored, log_start, &mut budget)?;
    }
    IndexDir::new(disk, catalog.shape).check(&catalog.index, log_start, &mut { CHECK_BUDGET })
}

/// The first shape that gives the files' length: the one we knew, the one asked for, or RocketMQ's default.
fn infer_shape(disk: &Disk, known: Option<Shape>, asked: Shape) -> Result<Result<Shape>> {
    let Some(len) = IndexDir::new(disk, asked).file_len()? else {
        return Ok(Ok(known.unwrap_or(asked)));
    };
    Ok(known.into_iter().chain([asked, Shape::DEFAULT]).find(|shape| shape.file_len() == len).ok_or_else(|| {
        Error::invalid(format!(
            "the files in {} have {len} bytes, which does not tell their shape; give the broker's maxHashSlotNum and \
             maxIndexNum (--config broker.conf, or --index-catalog_files and --index-entries)",
            disk.path(index::DIR).display()
        ))
    }))
}
