//! Allocating, warming, writing and syncing, on the ring or by syscall.
//!
//! Each thread has an [`Io`] of its own. The kernel gives each submitting thread its own pool of workers,
//! so one thread's allocation never queues ahead of another's sync.

use std::fmt;
use std::io;
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Once;

use memmap2::{Advice, MmapRaw};

use super::ring::{self, Request, Ring};
use super::{Access, Disk, File, Op, ZEROS, sys};
use crate::{Error, ErrorKind, IoBackend, Result};

const WHOLE_FILE: Range<u64> = 0..u64::MAX;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Populate {
    Read,
    Write,
}

pub struct Io {
    disk: Disk,
    /// Never `Auto`.
    backend: IoBackend,
    ring: Option<Ring>,
}

impl fmt::Debug for Io {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Io({})", self.backend)
    }
}

impl Io {
    pub fn new(disk: Disk, wanted: IoBackend) -> Result<Self> {
        static SAY_FALLBACK: Once = Once::new();
        let (backend, ring) = match wanted {
            IoBackend::Syscall | IoBackend::Msync => (wanted, None),
            IoBackend::Auto | IoBackend::Uring => match Ring::new() {
                Ok(ring) => (IoBackend::Uring, Some(ring)),
                Err(cause) if wanted == IoBackend::Auto => {
                    SAY_FALLBACK.call_once(|| {
                        tracing::warn!("io_uring is unavailable ({cause}); falling back to syscalls")
                    });
                    (IoBackend::Syscall, None)
                }
                Err(cause) => {
                    let text = format!(
                        "io_uring is unavailable ({cause}); the auto and syscall backends work without it"
                    );
                    return Err(Error::new(ErrorKind::Unsupported, text));
                }
            },
        };
        Ok(Self { disk, backend, ring })
    }

    /// One more for another thread. `wanted` is what this one was made with.
    pub fn another(&self, wanted: IoBackend) -> Result<Self> {
        Self::new(self.disk.clone(), if self.ring.is_some() { wanted } else { self.backend })
    }

    pub fn disk(&self) -> &Disk {
        &self.disk
    }

    pub fn backend(&self) -> IoBackend {
        self.backend
    }

    /// Trades processor time for latency while waiting for the ring.
    pub fn set_spinning(&mut self, spinning: bool) {
        self.ring.iter_mut().for_each(|ring| ring.spinning = spinning);
    }

    /// Reserves blocks for a range that holds no data yet.
    pub fn allocate(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        let result = self.disk.seam().run(Op::Allocate(file.path()), || match &mut self.ring {
            Some(ring) => ring.run(Request::Allocate(file.raw(), range.clone())).map(drop),
            None => sys::fallocate(file.raw(), range.clone()),
        });
        match result {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                file.write_zeros(range.clone())?;
                self.sync_file(file)?;
                file.drop_cache_from(range.start);
                Ok(())
            }
            other => other,
        }
    }

    /// Faults in a range of a mapping, which must start on a page boundary.
    pub fn populate(&mut self, path: &Path, map: &MmapRaw, range: Range<usize>, how: Populate) -> Result<()> {
        self.disk.seam().run(Op::Warm(path), || match (&mut self.ring, how) {
            (Some(ring), _) => {
                ring.run(Request::Populate(map, range.clone(), how == Populate::Write)).map(drop)
            }
            (None, Populate::Read) => map.advise_range(Advice::PopulateRead, range.start, range.len()),
            (None, Populate::Write) => map.advise_range(Advice::PopulateWrite, range.start, range.len()),
        })
    }

    pub fn write(&mut self, file: &File, offset: u64, bytes: &[u8]) -> Result<()> {
        let Some(ring) = &mut self.ring else { return file.write_at(offset, bytes) };
        self.disk.seam().run(Op::Write(file.path(), offset..offset + bytes.len() as u64), || {
            let mut done = 0;
            while done < bytes.len() {
                match ring.run(Request::Write(file.raw(), offset + done as u64, &bytes[done..]))? {
                    0 => return Err(io::ErrorKind::WriteZero.into()),
                    written => done += written,
                }
            }
            Ok(())
        })
    }

    /// Writes zeros over a range, in aligned pieces of `step` bytes, which is at most 2 MiB.
    pub fn fill(&mut self, file: &File, range: Range<u64>, step: u64) -> Result<()> {
        let starts = (range.start - range.start % step..range.end).step_by(step as usize);
        let mut pieces = starts
            .map(|start| start.max(range.start)..range.end.min(start + step))
            .filter(|piece| !piece.is_empty())
            .map(|piece| (piece.start, &ZEROS[..(piece.end - piece.start) as usize]))
            .peekable();
        let Some(ring) = &mut self.ring else {
            return pieces.try_for_each(|(at, zeros)| file.write_at(at, zeros));
        };
        self.disk.seam().run(Op::Write(file.path(), range.clone()), || {
            // A short write only leaves a page cold, and the file holds zeros there in any case.
            let mut result = Ok(());
            while pieces.peek().is_some() && result.is_ok() {
                let batch = pieces
                    .by_ref()
                    .take(ring::DEPTH)
                    .map(|(at, zeros)| Request::Write(file.raw(), at, zeros));
                ring.run_all(batch, |_, done| done.map_or_else(|cause| result = Err(cause), drop))?;
            }
            result
        })
    }

    /// Makes a range of a file durable. Only the ring can leave the rest of the file alone.
    pub fn sync_range(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.disk.seam().run(Op::Sync(file.path(), range.clone()), || match &mut self.ring {
            Some(ring) => ring.run(Request::SyncData(file.raw(), Some(range.clone()))).map(drop),
            None => file.raw().sync_data(),
        })
    }

    /// As [`sync_range`](Self::sync_range), but the `Msync` backend goes through `map`, a mapping of `file`.
    ///
    /// The kernel reports a writeback error once for each open file, and a mapping counts as the one that it
    /// was made from. So only the owner of `file` may call this; anyone else would use up its error.
    pub fn sync_mapped(&mut self, file: &File, map: &MmapRaw, range: Range<u64>) -> Result<()> {
        if self.backend != IoBackend::Msync {
            return self.sync_range(file, range);
        }
        self.disk.seam().run(Op::Sync(file.path(), range.clone()), || {
            map.flush_range(range.start as usize, (range.end - range.start) as usize)
        })
    }

    pub fn sync_file(&mut self, file: &File) -> Result<()> {
        self.disk.seam().run(Op::Sync(file.path(), WHOLE_FILE), || match &mut self.ring {
            Some(ring) => ring.run(Request::SyncData(file.raw(), None)).map(drop),
            None => file.raw().sync_data(),
        })
    }

    /// Syncs several files, side by side where the backend can, so that they share journal commits.
    pub fn sync_files(&mut self, files: &[File]) -> Result<()> {
        match self.ring.as_mut().filter(|_| !self.disk.seam().has_faults()) {
            Some(ring) => sync_side_by_side(ring, files, |file| Request::SyncData(file.raw(), None)),
            None => files.iter().try_for_each(|file| self.sync_file(file)),
        }
    }

    /// As [`sync_files`](Self::sync_files), for directories.
    pub fn sync_dirs(&mut self, paths: &[PathBuf]) -> Result<()> {
        let Some(ring) = self.ring.as_mut().filter(|_| !self.disk.seam().has_faults()) else {
            return paths.iter().try_for_each(|path| self.sync_dir(path));
        };
        for batch in paths.chunks(ring::DEPTH) {
            let dirs: Vec<File> =
                batch.iter().map(|path| self.disk.open(path, Access::Read)).collect::<Result<_>>()?;
            sync_side_by_side(ring, &dirs, |dir| Request::SyncAll(dir.raw()))?;
        }
        Ok(())
    }

    pub fn sync_dir(&mut self, path: &Path) -> Result<()> {
        let dir = self.disk.open(path, Access::Read)?;
        self.disk.seam().run(Op::SyncDir(path), || match &mut self.ring {
            Some(ring) => ring.run(Request::SyncAll(dir.raw())).map(drop),
            None => dir.raw().sync_all(),
        })
    }

    /// Creates a directory and its missing parents, and makes each new name durable.
    pub fn create_dirs(&mut self, path: &Path) -> Result<()> {
        let Some(parent) = path.parent().filter(|_| !self.disk.is_dir(path)) else { return Ok(()) };
        self.create_dirs(parent)?;
        self.disk.create_dir(path)?;
        self.sync_dir(parent)
    }
}

fn sync_side_by_side(ring: &mut Ring, files: &[File], request: fn(&File) -> Request<'_>) -> Result<()> {
    for batch in files.chunks(ring::DEPTH) {
        let mut failed = None;
        let ran = ring.run_all(batch.iter().map(request), |at, result| {
            if let Err(cause) = result {
                failed = Some((at, cause));
            }
        });
        if let Some((at, cause)) = failed.or(ran.err().map(|cause| (0, cause))) {
            return Err(Error::io("sync", batch[at].path(), &cause).fatal());
        }
    }
    Ok(())
}
