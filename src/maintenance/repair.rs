//! The one operation that discards damaged data, and only when told to.
//!
//! Whatever it overwrites is durably in the quarantine first. If it is cut short, it can be run again.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;
use std::path::{Path, PathBuf};

use super::verify;
use crate::clock::Clock;
use crate::derived;
use crate::derived::queue::{self, QueueDir};
use crate::format::catalog::Catalog;
use crate::format::names::offset_name;
use crate::io::{Access, Disk, Io};
use crate::log::{self, Holes, Manifest, RecoveryScan};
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

/// What is wrong with a store, and how to mend it.
pub struct RepairPlan {
    report: Repair,
    manifest: Manifest,
    scan: RecoveryScan,
    holes: Holes,
}

impl RepairPlan {
    /// Reads the whole store, and changes nothing.
    pub fn make(disk: &Disk, options: &Options) -> Result<Self> {
        let mut report = Repair { problems: verify(disk, options, |_, _| {})?.problems, ..Repair::default() };
        let manifest = Manifest::read(disk)?;
        let scan = RecoveryScan::run(disk, &manifest, options.segment_size)?;
        if report.problems.is_empty() {
            return Ok(Self { report, manifest, scan, holes: Holes::default() });
        }

        let (log_start, catalog) = (scan.segments.start(), derived::read_catalog(disk)?.1);
        let mut next: BTreeMap<(String, u32), u64> = BTreeMap::new();
        let mut lose = |(topic, queue): (String, u32), before: Option<u64>, to: u64| -> Result<()> {
            let from = before.map_or_else(
                || first_live(disk, catalog.as_ref(), (&topic, queue), log_start),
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

    pub fn scan(&self) -> &RecoveryScan {
        &self.scan
    }

    pub fn into_report(self) -> Repair {
        self.report
    }

    pub fn has_problems(&self) -> bool {
        !self.report.problems.is_empty()
    }

    /// Mends the log. The store must be locked, and its next open rebuilds the queues and the index.
    pub fn carry_out(&mut self, io: &mut Io, clock: &Clock) -> Result<()> {
        self.quarantine(io, clock)?;
        self.mend_log(io)
    }

    /// Copies each hole, what lies past the end or past a segment's size, and each damaged queue or index file.
    fn quarantine(&mut self, io: &mut Io, clock: &Clock) -> Result<()> {
        let (disk, segments) = (io.disk().clone(), &self.scan.segments);
        let dir = disk.path(QUARANTINE).join(clock.now_as_digits().to_string());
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
                path.strip_prefix(disk.root()).unwrap_or(path).to_string_lossy().replace('/', "-"),
            )?;
        }
        io.sync_dir(&dir)?;
        self.report.quarantine = Some(dir);
        Ok(())
    }

    fn mend_log(&mut self, io: &mut Io) -> Result<()> {
        let (segments, size, end) = (&self.scan.segments, self.scan.segments.size(), self.holes.end);
        if let (mut catalog_files, Some(catalog)) = derived::read_catalog(io.disk())? {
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
                    log::fill_hole(&file, start..start + size, part, *store_ms)?;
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
        self.manifest.opened(io, size, log::mark_at(segments, end), self.holes.last_store_ms)
    }
}

/// A queue's first offset that has not expired, if the files or the log's start tell it.
fn first_live(
    disk: &Disk,
    catalog: Option<&Catalog>,
    (topic, id): (&str, u32),
    log_start: u64,
) -> Result<Option<u64>> {
    let Some(size) = catalog.map(|catalog| catalog.queue_file_size).filter(|_| log_start > 0) else {
        return Ok((log_start == 0).then_some(0));
    };
    let dir = QueueDir::new(disk, topic, id, size);
    let first_file = dir.list()?.first().copied();
    queue::expired_end(&dir, size, log_start).map(|end| first_file.map(|first| end.max(first)))
}
