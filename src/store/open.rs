//! Opening a store. A writer takes the lock, then looks without touching, and only then changes anything.

use std::path::{self, Path, PathBuf};
use std::sync::Arc;

use super::{Inner, Writer};
use crate::io::{Disk, Io, Lock};
use crate::log::{self, Cursor, Ledger, Log, Survey};
use crate::queue_map::QueueMap;
use crate::sync::Progress;
use crate::{Error, ErrorKind, Options, Result, WritePath};

pub fn for_writing(dir: &Path, mut options: Options) -> Result<Inner> {
    options.validate()?;
    let disk = Disk::new(options.faults.clone());
    let mut io = Io::new(disk.clone(), options.io)?;
    let root = locate(dir, !options.create)?;
    io.create_dirs(&root)?;
    let lock = Lock::take(&disk, &root)?;

    let mut ledger = Ledger::read(&disk, &root)?;
    let survey = Survey::take(&disk, &root, &ledger, options.segment_size)?;
    survey.damage.clone().map_or(Ok(()), Err)?;
    options.segment_size = survey.segments.size();
    let mut next_offsets = QueueMap::default();
    let mut cursor = Cursor::new(survey.segments.start());
    while let Some(found) = cursor.next(&survey.segments, survey.end)? {
        let view = found.checked()?;
        if view.transaction().is_queued() {
            next_offsets.insert(view.topic(), view.queue(), view.queue_offset() + 1);
        }
    }

    lock.label();
    let recovery = log::recover(&mut io, &mut ledger, &survey)?;
    let progress = Progress::new(survey.end, options.write_path == WritePath::Staged);
    progress.allowance.advance(u64::MAX);
    let log = Log {
        segments: Arc::new(survey.segments),
        progress: Arc::new(progress),
        durable_reads: options.flush.is_durable(),
    };
    let writer = Writer::start(io, lock, ledger, &log, &options, next_offsets, recovery)?;
    Ok(Inner { log, writer: Some(writer), damage: None })
}

pub fn for_reading(dir: &Path, options: &Options) -> Result<Inner> {
    options.validate()?;
    let disk = Disk::new(options.faults.clone());
    let root = locate(dir, true)?;
    let look = || Survey::take(&disk, &root, &Ledger::read(&disk, &root)?, options.segment_size);
    let mut survey = look()?;
    if survey.damage.is_some() {
        // A writer that started, or deleted a segment, in mid-survey can look like damage.
        survey = look()?;
    }
    let log = Log {
        segments: Arc::new(survey.segments),
        progress: Arc::new(Progress::new(survey.end, false)),
        durable_reads: true,
    };
    Ok(Inner { log, writer: None, damage: survey.damage })
}

/// The store's absolute path, which stays right if the process changes directory.
fn locate(dir: &Path, must_exist: bool) -> Result<PathBuf> {
    let root =
        path::absolute(dir).map_err(|cause| Error::invalid(format!("{dir:?} is no usable path: {cause}")))?;
    if root.exists() && !root.is_dir() {
        return Err(Error::invalid(format!("{} is not a directory", root.display())));
    }
    if must_exist && !root.join(log::DIR).is_dir() {
        let text = format!("there is no store in {}: it has no {} directory", root.display(), log::DIR);
        return Err(Error::new(ErrorKind::NotFound, text));
    }
    Ok(root)
}
