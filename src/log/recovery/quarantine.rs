//! The quarantine, which keeps what recovery cuts off and what a repair overwrites.

use std::ops::Range;
use std::path::{Path, PathBuf};

use crate::clock::Clock;
use crate::format::names::{offset_name, parse_offset_name};
use crate::io::{Access, File, Io};
use crate::mapped::Segments;
use crate::{ErrorKind, Result};

const DIR: &str = "uringlog.quarantine";

/// One directory of the quarantine. It is made when there is first something to keep.
#[derive(Debug)]
pub struct Quarantine {
    dir: PathBuf,
    files: Vec<PathBuf>,
}

impl Quarantine {
    /// The directory is named after the time. It is always a new one, so that nothing kept earlier is overwritten.
    pub fn new(io: &Io, clock: &Clock) -> Self {
        let dir_at = |time: u64| io.disk().path(DIR).join(time.to_string());
        let mut time = clock.now_as_digits();
        while !io.disk().list(&dir_at(time)).unwrap_or_default().is_empty() {
            time += 1;
        }
        Self { dir: dir_at(time), files: Vec::new() }
    }

    /// Durably removes all that has been kept of the log before an offset. Torn bytes do not tell whose they are.
    pub fn erase_before(io: &mut Io, offset: u64) -> Result<()> {
        let disk = io.disk().clone();
        let root = disk.path(DIR);
        for dir in disk.list(&root)?.iter().map(|time| root.join(time)).filter(|dir| disk.is_dir(dir)) {
            for name in disk.list(&dir)? {
                let start = name.strip_prefix("log-").or(name.strip_prefix("excess-"));
                if start.and_then(parse_offset_name).is_some_and(|start| start < offset) {
                    disk.remove(&dir.join(name))?;
                }
            }
            io.sync_dir(&dir)?;
        }
        Ok(())
    }

    pub fn dir(&self) -> &Path {
        &self.dir
    }

    pub fn is_empty(&self) -> bool {
        self.files.is_empty()
    }

    /// Keeps the part of a range of the log that lies in the segment at `start`, in a file named after its offset.
    pub fn keep_log(
        &mut self,
        io: &mut Io,
        segments: &Segments,
        start: u64,
        range: Range<u64>,
    ) -> Result<()> {
        let part = range.start.max(start)..range.end.min(start + segments.size());
        if part.is_empty() {
            return Ok(());
        }
        let name = format!("log-{}", offset_name(part.start));
        self.keep(io, &segments.path(start), part.start - start..part.end - start, &name)
    }

    /// Durably keeps a range of a file, unless that holds only zeros. If the disk is full, all that has been kept is
    /// removed again, so call this for everything before the first original is changed.
    pub fn keep(&mut self, io: &mut Io, source: &Path, range: Range<u64>, name: &str) -> Result<()> {
        let kept = self.copy(io, source, range, name);
        if kept.as_ref().is_err_and(|error| error.kind() == ErrorKind::NoSpace) {
            self.files.drain(..).try_for_each(|path| io.disk().remove(&path))?;
            io.disk().remove_empty_dir(&self.dir);
        }
        kept
    }

    fn copy(&mut self, io: &mut Io, source: &Path, range: Range<u64>, name: &str) -> Result<()> {
        if !io.disk().is_file(source) {
            return Ok(());
        }
        let from = io.disk().open(source, Access::Read)?;
        from.no_readahead();
        let mut target: Option<File> = None;
        for piece in from.data_within(range.clone())? {
            let (bytes, _) = from.salvage(piece.clone())?;
            let Some(last) = bytes.iter().rposition(|&byte| byte != 0) else { continue };
            let to = match &target {
                Some(to) => to,
                None => target.insert(self.create(io, name)?),
            };
            to.write_at(piece.start - range.start, &bytes[..=last])?;
        }
        let Some(target) = target else { return Ok(()) };
        io.sync_file(&target)?;
        io.sync_dir(&self.dir)
    }

    fn create(&mut self, io: &mut Io, name: &str) -> Result<File> {
        io.create_dirs(&self.dir)?;
        // An earlier attempt may have made the quarantine, and crashed before it synced the name.
        io.sync_dirs(&[io.disk().root().to_owned(), io.disk().path(DIR)])?;
        let path = self.dir.join(name);
        let file = io.disk().open(&path, Access::Create)?;
        self.files.push(path);
        Ok(file)
    }
}
