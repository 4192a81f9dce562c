//! Checking every record, and holding the queue and index files against the log.

use std::path::{Path, PathBuf};

use super::verify_index::IndexCheck;
use super::{Store, locate, open};
use crate::derived::{self, Derived};
use crate::format::entry::Entry;
use crate::format::properties::Lookup;
use crate::format::record::View;
use crate::io::Disk;
use crate::log::{Cursor, Ledger, Survey};
use crate::queue::{self, QueueDir};
use crate::queue_map::QueueMap;
use crate::sync::Progress;
use crate::{Error, ErrorKind, Options, Result};

const MAX_PROBLEMS: usize = 100;
const READ_AHEAD: u64 = 64;

/// What [`Store::verify`] found.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Verification {
    /// Records whose checksum matched.
    pub records: u64,
    /// Queue entries that agree with their records.
    pub queue_entries: u64,
    /// Index entries that agree with their records.
    pub index_entries: u64,
    /// The damage, of which the first 100 pieces and the first in each file are listed. Empty for a sound store.
    pub problems: Vec<Error>,
}

impl Verification {
    /// Keeps damage for the report, and passes on any other error.
    pub(super) fn note(&mut self, checked: Result<()>) -> Result<()> {
        match checked {
            Err(error) if error.kind() == ErrorKind::Damaged => {
                let is_new = |known: &Error| known.path() != error.path() || known.offset() != error.offset();
                if self.problems.len() < MAX_PROBLEMS && self.problems.iter().all(is_new) {
                    self.problems.push(error);
                }
                Ok(())
            }
            other => other,
        }
    }
}

impl Store {
    /// Checks every checksum, queue entry and index entry of the store in `dir`, and changes nothing.
    /// `progress` is told how many of how many bytes of log have been checked.
    ///
    /// It works beside a writer and after a crash. Entries that recovery would add are not missed.
    ///
    /// # Errors
    /// Damage is in the result. An error means that the check could not be made.
    pub fn verify(
        dir: impl AsRef<Path>,
        options: Options,
        progress: impl FnMut(u64, u64),
    ) -> Result<Verification> {
        let disk = Disk::new(options.faults.clone());
        let root = locate::existing(&disk, dir.as_ref())?;
        Self::verify_located(disk, root, options, progress)
    }

    pub(super) fn verify_located(
        disk: Disk,
        root: PathBuf,
        options: Options,
        mut progress: impl FnMut(u64, u64),
    ) -> Result<Verification> {
        options.validate()?;
        let (_, catalog) = derived::read_catalog(&disk, &root)?;
        let survey = Survey::take(&disk, &root, &Ledger::read(&disk, &root)?, options.segment_size)?;
        let ours = catalog.clone().filter(|catalog| catalog.complete && !survey.visited);
        // Files that a crash caught in mid-rebuild say nothing: the next open starts that again.
        let half_built = !survey.clean && catalog.as_ref().is_some_and(|catalog| !catalog.complete);
        let loaded =
            open::load(&disk, &root, &survey, Progress::new(survey.end, false), true, catalog, &options)?;
        loaded.unknown_shape.map_or(Ok(()), Err)?;

        // The files must have the entries of all records before this offset.
        let covered =
            ours.as_ref().map_or(if survey.clean { survey.end } else { 0 }, |catalog| catalog.offset);
        let mut report = Verification::default();
        let mut queues = QueueCheck {
            derived: &loaded.derived,
            covered,
            strict: ours.is_none() && !half_built,
            queues: QueueMap::default(),
        };
        let mut index = IndexCheck::new(
            &loaded.derived,
            ours.map(|catalog| catalog.index).or(half_built.then(Vec::new)),
            covered,
        )?;

        let (segments, start) = (&survey.segments, survey.segments.start());
        let (mut cursor, mut log_is_whole) = (Cursor::new(start), survey.damage.is_none());
        loop {
            let view = match cursor.next_checked(segments, survey.end) {
                Ok(Some(view)) => view,
                Ok(None) => break,
                Err(damage) => {
                    let from = damage.offset().map_or(survey.end, |offset| offset.0) + 1;
                    report.note(Err(damage))?;
                    cursor.offset = survey.next_intact(&disk, from)?.map_or(survey.end, |(offset, _)| offset);
                    index.skip_to(cursor.offset, &mut report)?;
                    log_is_whole = false;
                    continue;
                }
            };
            report.records += 1;
            if report.records % 4096 == 0 {
                progress(view.offset() - start, survey.end - start);
            }
            let lookup = Lookup::of(view.properties());
            queues.check(view, lookup, &mut report)?;
            index.check(view, lookup, &mut report)?;
        }
        index.finish(survey.clean && log_is_whole, &mut report)?;
        if survey.clean && log_is_whole {
            queues.check_ends(&mut report)?;
        }
        survey.damage.into_iter().chain(loaded.damage).try_for_each(|damage| report.note(Err(damage)))?;
        // What a writer's retention removed during the check is no damage.
        if disk.len(&segments.path(start))?.is_none() {
            report.problems.retain(|problem| {
                problem.offset().is_some() || problem.path().is_some_and(|path| disk.identity(path).is_some())
            });
        }
        progress(survey.end - start, survey.end - start);
        Ok(report)
    }
}

struct QueueCheck<'a> {
    derived: &'a Derived,
    covered: u64,
    /// Whether entries beyond `covered` must be right if they are there. Our own may be torn by a crash.
    strict: bool,
    queues: QueueMap<Ahead>,
}

/// One queue's next entries, last first.
struct Ahead {
    dir: QueueDir,
    next: u64,
    entries: Vec<Entry>,
}

impl QueueCheck<'_> {
    fn dir(&self, topic: &str, id: u32) -> QueueDir {
        QueueDir::new(&self.derived.disk, &self.derived.root, topic, id, self.derived.queue_file_size)
    }

    fn check(&mut self, view: View<'_>, lookup: Lookup<'_>, report: &mut Verification) -> Result<()> {
        let (topic, id, at, required) =
            (view.topic(), view.queue(), view.queue_offset(), view.offset() < self.covered);
        if !view.transaction().is_queued() || !required && !self.strict {
            return Ok(());
        }
        crate::log::check_supported(view)?;
        if self.queues.get(topic, id).is_none() {
            self.queues.insert(topic, id, Ahead { dir: self.dir(topic, id), next: at, entries: Vec::new() });
        }
        let Some(ahead) = self.queues.get_mut(topic, id) else { return Ok(()) };
        if ahead.next != at || ahead.entries.is_empty() {
            ahead.entries = ahead.dir.read(at, READ_AHEAD)?;
            ahead.entries.reverse();
        }
        ahead.next = at + 1;
        let (found, expected) = (ahead.entries.pop().unwrap_or_default(), Entry::of(view, lookup.tag));
        let code = if self.strict && !found.code_is_hash(topic) || !expected.code_is_hash(topic) {
            found.code
        } else {
            expected.code
        };
        if found == (Entry { code, ..expected }) {
            report.queue_entries += 1;
        } else if (required || found.is_present())
            && report.problems.len() < MAX_PROBLEMS
            && !self.is_superseded(view, found)
        {
            report.note(Err(self.describe(view, found)?))?;
        }
        Ok(())
    }

    /// Says why the entry for a record is not the right one.
    fn describe(&self, view: View<'_>, found: Entry) -> Result<Error> {
        let at = view.queue_offset();
        let path = self.dir(view.topic(), view.queue()).file_of(at);
        let record = format!("the record at log offset {}", view.offset());
        let size = self.derived.queue_file_size;
        let what = match self.derived.disk.len(&path)? {
            None => format!("it is missing, and should list {record}"),
            Some(len) if len != size => format!("it has {len} bytes, and should have {size}"),
            Some(_) if found == Entry::default() => format!("entry {at} is empty, and should list {record}"),
            Some(_) => format!("entry {at} does not match {record}"),
        };
        Ok(Error::damaged(&path, what))
    }

    /// Whether the entry is that of a later record with the same queue offset, which a broker can write.
    fn is_superseded(&self, view: View<'_>, entry: Entry) -> bool {
        let address = |view: View<'_>| (view.topic().to_owned(), view.queue(), view.queue_offset());
        let mut cursor = Cursor::default();
        entry.offset > view.offset()
            && cursor
                .at(&self.derived.log.segments, entry.offset)
                .is_ok_and(|later| address(later.view) == address(view))
    }

    /// In a closed store, nothing may follow a queue's last entry.
    fn check_ends(&self, report: &mut Verification) -> Result<()> {
        for (topic, id) in queue::addresses(&self.derived.disk, &self.derived.root)? {
            let Some(Ahead { dir, next, .. }) = self.queues.get(&topic, id) else { continue };
            if dir.read(*next, 1)?.first().is_some_and(|entry| entry.is_present()) {
                report.note(Err(Error::damaged(
                    &dir.file_of(*next),
                    format_args!("entry {next} has no record in the log"),
                )))?;
            }
        }
        Ok(())
    }
}
