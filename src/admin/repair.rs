//! The one operation that discards damaged data, and only when told to.
//!
//! Whatever it overwrites is durably in the quarantine first. If it is cut short, it can be run again.

use std::collections::BTreeMap;
use std::iter;
use std::ops::Range;
use std::path::PathBuf;

use super::verify::verify;
use crate::clock::Clock;
use crate::format::catalog::Catalog;
use crate::format::names::offset_name;
use crate::io::{Access, Disk, Io};
use crate::log::{self, Holes, Manifest, Quarantine, RecoveryScan};
use crate::mapped::end_recycling;
use crate::state;
use crate::state::queue::{self, QueueDir};
use crate::{Error, LogOffset, Options, QueueOffset, Result};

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

        let log_start = scan.segments.start();
        let (_, catalog) = state::read_catalog(disk)?;
        let live_from =
            |topic: &str| log_start.max(catalog.as_ref().map_or(0, |it| it.thinning.expired_before(topic)));
        // For each queue, the queue offset after the last intact record so far, and that record's end.
        let mut next: BTreeMap<(String, u32), (u64, u64)> = BTreeMap::new();
        // The messages that are missing in a queue, and the stretch of the log in which they were.
        let mut gaps = Vec::new();
        let mut note_gap =
            |topic: &str, queue: u32, after: Option<(u64, u64)>, found: u64, offset: u64| -> Result<()> {
                let after = match after {
                    None => first_live(disk, catalog.as_ref(), topic, queue, live_from(topic))?
                        .map(|first| (first, 0)),
                    after => after,
                };
                if let Some((expected, from)) = after.filter(|&(expected, _)| expected < found) {
                    gaps.push((
                        (topic.to_owned(), queue, QueueOffset(expected)..QueueOffset(found)),
                        from..offset,
                    ));
                }
                Ok(())
            };
        let holes = log::find_holes(disk, &scan, &manifest, |view| {
            log::check_supported(view)?;
            let Some(end) = view.queue_end().filter(|_| view.offset() >= live_from(view.topic())) else {
                return Ok(());
            };
            let after = next.insert((view.topic().to_owned(), view.queue()), (end, view.end()));
            note_gap(view.topic(), view.queue(), after, end - 1, view.offset())
        })?;
        // Only the catalog knows of messages that were lost at a queue's end.
        for (topic, queue, stored) in catalog.iter().flat_map(|catalog| &catalog.queues) {
            if stored.last_offset >= live_from(topic) {
                note_gap(topic, *queue, next.get(&(topic.clone(), *queue)).copied(), stored.end, u64::MAX)?;
            }
        }
        report.lost_log = lost_log(&manifest, &scan, &holes);
        // Thinning leaves gaps too.
        let is_lost = |log: &Range<u64>| {
            log.end == u64::MAX
                || report.lost_log.iter().any(|lost| lost.start.0 < log.end && log.start < lost.end.0)
        };
        report.lost_messages =
            gaps.into_iter().filter(|(_, log)| is_lost(log)).map(|(messages, _)| messages).collect();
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
        let disk = io.disk().clone();
        let segments = &self.scan.segments;
        let mut quarantine = Quarantine::new(io, clock);
        for &start in &self.scan.listed {
            let interior = self.holes.interior.iter().map(|(hole, _)| hole.clone());
            for hole in interior.chain(iter::once(self.holes.end..u64::MAX)) {
                quarantine.keep_log(io, segments, start, hole)?;
            }
            let name = format!("excess-{}", offset_name(start));
            quarantine.keep(io, &segments.path(start), segments.size()..u64::MAX, &name)?;
        }
        for path in self.report.problems.iter().filter_map(Error::path) {
            if !path.starts_with(segments.dir()) {
                let name = path.strip_prefix(disk.root()).unwrap_or(path).to_string_lossy().replace('/', "-");
                quarantine.keep(io, path, 0..u64::MAX, &name)?;
            }
        }
        io.create_dirs(quarantine.dir())?;
        self.report.quarantine = Some(quarantine.dir().to_owned());
        Ok(())
    }

    /// Marks the catalog as incomplete, fills the holes, and erases what lies past the log's end.
    fn mend_log(&mut self, io: &mut Io) -> Result<()> {
        debug_assert!(self.report.quarantine.is_some(), "what is overwritten is in the quarantine first");
        let segments = &self.scan.segments;
        let size = segments.size();
        let end = self.holes.end;
        if let (mut catalog_files, Some(catalog)) = state::read_catalog(io.disk())? {
            catalog_files.save(io, &Catalog { complete: false, ..catalog }.encode())?;
        }
        self.manifest.begin(io, true)?;
        log::release_spares(io, segments, end)?;
        for start in (segments.start()..=end).step_by(size as usize) {
            let file = io.disk().open(&segments.path(start), Access::Create)?;
            file.set_len(size)?;
            for (hole, store_ms) in &self.holes.interior {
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
        end_recycling(io, segments.dir())?;
        segments.forget_from(0);
        while segments.extend(io.disk())? {}
        self.manifest.forget_hint(io)?;
        self.manifest.opened(io, size, log::mark_at(segments, end), self.holes.last_store_ms)
    }
}

/// The holes within the log, and the stretch at its end that was lost to damage, if there is one.
fn lost_log(manifest: &Manifest, scan: &RecoveryScan, holes: &Holes) -> Vec<Range<LogOffset>> {
    let mut lost: Vec<Range<LogOffset>> =
        holes.interior.iter().map(|(hole, _)| LogOffset(hole.start)..LogOffset(hole.end)).collect();
    let known_end = manifest.mark().map_or(0, |mark| mark.offset);
    if let Some(damage) = &scan.damage
        && (known_end > holes.end || damage.offset() >= Some(LogOffset(holes.end)))
    {
        lost.push(LogOffset(holes.end)..LogOffset(known_end.max(holes.end + 1)));
    }
    lost
}

/// A queue's first offset that has not expired, if the files or the log's start tell it.
fn first_live(
    disk: &Disk,
    catalog: Option<&Catalog>,
    topic: &str,
    id: u32,
    log_start: u64,
) -> Result<Option<u64>> {
    if log_start == 0 {
        return Ok(Some(0));
    }
    let Some(catalog) = catalog else { return Ok(None) };
    let dir = QueueDir::new(disk, topic, id, catalog.queue_file_size);
    let first_file = dir.list()?.first().copied();
    let expired_end = queue::expired_end(&dir, catalog.queue_file_size, log_start)?;
    Ok(first_file.map(|first| expired_end.max(first)))
}
