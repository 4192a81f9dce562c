//! The one operation that discards damaged data, and only when told to.
//!
//! Whatever it overwrites is durably in the quarantine first. If it is cut short, it can be run again.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::derived;
use crate::derived::queue::{self, QueueDir};
use crate::format::catalog::Catalog;
use crate::format::names::offset_name;
use crate::io::{Access, Disk, Io, local_time_digits};
use crate::log::{self, Holes, Manifest, RecoveryScan};
use crate::store::{Store, locate, open};
use crate::{Error, LogOffset, Options, QueueOffset, Result};

const QUARANTINE: &str = "uringlog.quarantine";

/// What a repair did, or would do.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Repair {
    /// The damage. If there is none, nothing is done; if there is any, the queues and the index are rebuilt.
    pub problems: Vec<Error>,
    /// The stretches of log that hold no intact record.
    pub lost_log: Vec<Range<LogOffset>>,
    /// The topic, queue and offsets of the messages that were there, as far as they can be told.
    /// Readers step over them. Those at a queue's end are given to new messages.
    pub lost_messages: Vec<(String, u32, Range<QueueOffset>)>,
    /// Where the removed bytes were put. `None` for a plan, and when there was no damage.
    pub quarantine: Option<PathBuf>,
}

impl Store {
    /// Says what [`repair`](Self::repair) would do to the store in `dir`, and changes nothing.
    ///
    /// # Errors
    /// As [`verify`](Self::verify).
    pub fn plan_repair(dir: impl AsRef<Path>, options: Options) -> Result<Repair> {
        let disk = Disk::new(options.faults.clone());
        Ok(Plan::make(&disk, &locate::existing(&disk, dir.as_ref())?, &options)?.report)
    }

    /// Makes the damaged store in `dir` sound. Every intact record stays at its offset, also when the rest
    /// of its batch is lost.
    ///
    /// # Errors
    /// [`Locked`](crate::ErrorKind::Locked) if the store is open for writing, or the I/O error that stopped it.
    pub fn repair(dir: impl AsRef<Path>, options: Options) -> Result<Repair> {
        let disk = Disk::new(options.faults.clone());
        let root = locate::existing(&disk, dir.as_ref())?;
        let mut io = Io::new(disk.clone(), options.io)?;
        let lock = locate::lock(&disk, &root)?;
        let mut plan = Plan::make(&disk, &root, &options)?;
        locate::check_tail_is_free(&disk, &root, &plan.scan)?;
        if plan.report.problems.is_empty() {
            return Ok(plan.report);
        }
        plan.quarantine(&mut io, &root)?;
        plan.apply(&mut io, &root)?;

        let options =
            Options { retention_age: None, retention_bytes: None, delete_when_full: false, ..options };
        open::with_lock(io, root, lock, options)?.close().map(|()| plan.report)
    }
}

struct Plan {
    report: Repair,
    manifest: Manifest,
    scan: RecoveryScan,
    holes: Holes,
}

impl Plan {
    fn make(disk: &Disk, root: &Path, options: &Options) -> Result<Self> {
        let mut report = Repair {
            problems: Store::verify_located(disk.clone(), root.to_owned(), options.clone(), |_, _| {})?
                .problems,
            ..Repair::default()
        };
        let manifest = Manifest::read(disk, root)?;
        let scan = RecoveryScan::run(disk, root, &manifest, options.segment_size)?;
        if report.problems.is_empty() {
            return Ok(Self { report, manifest, scan, holes: Holes::default() });
        }

        let (log_start, catalog) = (scan.segments.start(), derived::read_catalog(disk, root)?.1);
        let mut next: BTreeMap<(String, u32), u64> = BTreeMap::new();
        let mut lose = |(topic, queue): (String, u32), before: Option<u64>, to: u64| -> Result<()> {
            let from = before.map_or_else(
                || first_live(disk, root, catalog.as_ref(), (&topic, queue), log_start),
                |from| Ok(Some(from)),
            )?;
            report.lost_messages.extend(
                from.filter(|&from| from < to).map(|from| (topic, queue, QueueOffset(from)..QueueOffset(to))),
            );
            Ok(())
        };
        let holes = log::find_holes(disk, &scan, &manifest, |view| {
            log::check_supported(view)?;
            if !view.transaction().is_queued() {
                return Ok(());
            }
            let address = (view.topic().to_owned(), view.queue());
            lose(address.clone(), next.insert(address, view.queue_offset() + 1), view.queue_offset())
        })?;
        for (topic, queue, stored) in
            catalog.iter().flat_map(|catalog| &catalog.queues).filter(|(.., it)| it.last_offset >= log_start)
        {
            let address = (topic.clone(), *queue);
            lose(address.clone(), next.get(&address).copied(), stored.end)?;
        }

        let known_end = manifest.mark().map_or(0, |mark| mark.offset);
        let cut = scan
            .damage
            .as_ref()
            .filter(|damage| known_end > holes.end || damage.offset() >= Some(LogOffset(holes.end)));
        let lost = holes
            .inner
            .iter()
            .map(|(hole, _)| hole.clone())
            .chain(cut.map(|_| holes.end..known_end.max(holes.end + 1)));
        report.lost_log = lost.map(|range| LogOffset(range.start)..LogOffset(range.end)).collect();
        Ok(Self { report, manifest, scan, holes })
    }

    /// Copies each hole, what lies past the end or past a segment's size, and each damaged queue or index file.
    fn quarantine(&mut self, io: &mut Io, root: &Path) -> Result<()> {
        let (disk, segments) = (io.disk().clone(), &self.scan.segments);
        let dir = root.join(QUARANTINE).join(local_time_digits(disk.now_ms()).to_string());
        io.create_dirs(&dir)?;
        let mut copy = |path: &Path, range: Range<u64>, name: String| -> Result<()> {
            let Some(from) = disk.open_if_exists(path, Access::Read)?.filter(|_| disk.is_file(path)) else {
                return Ok(());
            };
            let pieces = from.data_within(range.clone())?;
            if !pieces.is_empty() {
                let to = disk.open(&dir.join(name), Access::Create)?;
                pieces
                    .into_iter()
                    .try_for_each(|piece| to.write_at(piece.start - range.start, &from.read_vec(piece)?))?;
                io.sync_file(&to)?;
            }
            Ok(())
        };
        for &start in &self.scan.listed {
            let holes = self
                .holes
                .inner
                .iter()
                .map(|(hole, _)| hole.clone())
                .chain(iter::once(self.holes.end..u64::MAX));
            for part in holes
                .map(|hole| hole.start.max(start)..hole.end.min(start + segments.size()))
                .filter(|part| !part.is_empty())
            {
                copy(
                    &segments.path(start),
                    part.start - start..part.end - start,
                    format!("log-{}", offset_name(part.start)),
                )?;
            }
            copy(&segments.path(start), segments.size()..u64::MAX, format!("excess-{}", offset_name(start)))?;
        }
        for path in self
            .report
            .problems
            .iter()
            .filter_map(Error::path)
            .filter(|path| !path.starts_with(segments.dir()))
        {
            copy(
                path,
                0..u64::MAX,
                path.strip_prefix(root).unwrap_or(path).to_string_lossy().replace('/', "-"),
            )?;
        }
        io.sync_dir(&dir)?;
        self.report.quarantine = Some(dir);
        Ok(())
    }

    fn apply(&mut self, io: &mut Io, root: &Path) -> Result<()> {
        let (segments, size, end) = (&self.scan.segments, self.scan.segments.size(), self.holes.end);
        if let (mut catalog_files, Some(catalog)) = derived::read_catalog(io.disk(), root)? {
            catalog_files.save(io, &Catalog { complete: false, ..catalog }.encode())?;
        }
        self.manifest.begin(io, true)?;
        log::release_spares(io, segments, end)?;
        for start in (segments.start()..=end).step_by(size as usize) {
            let file = io.disk().open(&segments.path(start), Access::Create)?;
            file.set_len(size)?;
            for (hole, store_ms) in &self.holes.inner {
                let part = hole.start.max(start)..hole.end.min(start + size);
                if !part.is_empty() {
                    log::fill(&file, start..start + size, part, *store_ms)?;
                }
            }
            if start == segments.floor(end) {
                file.erase(end - start..size, false)?;
            }
            io.sync_file(&file)?;
        }
        io.sync_dir(segments.dir())?;
        segments.forget_from(0);
        while segments.extend(io.disk())? {}
        self.manifest.forget_hint(io)?;
        self.manifest.opened(io, size, log::mark(segments, end), self.holes.last_store_ms)
    }
}

/// A queue's first offset that has not expired, if the files or the log's start tell it.
fn first_live(
    disk: &Disk,
    root: &Path,
    catalog: Option<&Catalog>,
    (topic, id): (&str, u32),
    log_start: u64,
) -> Result<Option<u64>> {
    let Some(size) = catalog.map(|catalog| catalog.queue_file_size).filter(|_| log_start > 0) else {
        return Ok((log_start == 0).then_some(0));
    };
    let dir = QueueDir::new(disk, root, topic, id, size);
    let first_file = dir.list()?.first().copied();
    queue::expired_end(&dir, size, log_start).map(|end| first_file.map(|first| end.max(first)))
}
