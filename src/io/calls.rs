//! Requests for callers that have nothing else to do meanwhile. Each call returns when its requests are complete.

use std::ops::Range;
use std::path::{Path, PathBuf};

use super::file::pieces;
use super::ring::DEPTH;
use super::{Access, Data, File, Io, Request, Span};
use crate::{IoBackend, Result};

/// The tag of these requests. Callers that submit their own use others.
const TAG: u64 = u64::MAX;

impl Io {
    /// Runs one request, and gives it back for the sake of its buffer.
    pub fn run(&mut self, request: Request) -> Result<Request> {
        self.submit(TAG, request);
        let completion = self.complete_tagged(TAG)?;
        completion.result.map(|()| completion.request)
    }

    /// Runs requests side by side where the backend can. After a failure it starts no more.
    pub fn run_all(&mut self, requests: impl IntoIterator<Item = Request>) -> Result<()> {
        let mut requests = requests.into_iter().peekable();
        while requests.peek().is_some() {
            let mut submitted = 0;
            for request in requests.by_ref().take(DEPTH) {
                self.submit(TAG, request);
                submitted += 1;
            }
            let mut result = Ok(());
            for _ in 0..submitted {
                result = result.and(self.complete_tagged(TAG)?.result);
            }
            result?;
        }
        Ok(())
    }

    /// Reserves blocks for a range that holds no data yet.
    pub fn allocate(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        match self.run(Request::Allocate { file: file.clone(), range: range.clone() }) {
            Err(error) if error.raw_os_error() == Some(libc::EOPNOTSUPP) => {
                file.write_zeros(range.clone())?;
                self.sync_file(file)?;
                file.drop_cache_from(range.start);
                Ok(())
            }
            other => other.map(drop),
        }
    }

    /// Writes zeros over a range, in aligned pieces of `step` bytes, which is at most 2 MiB.
    pub fn fill(&mut self, file: &File, range: Range<u64>, step: u64) -> Result<()> {
        self.run_all(pieces(range, step).map(|piece| Request::Write {
            file: file.clone(),
            offset: piece.start,
            data: Data::Zeros((piece.end - piece.start) as usize),
        }))
    }

    /// The request that makes a range of a file durable. Only the ring can leave the rest of the file alone.
    pub fn sync_request(&self, file: &File, range: Range<u64>) -> Request {
        let span = if self.backend() == IoBackend::Uring { Span::of(range) } else { Span::WHOLE_FILE };
        Request::SyncData { file: file.clone(), span }
    }

    pub fn sync_range(&mut self, file: &File, range: Range<u64>) -> Result<()> {
        self.run(self.sync_request(file, range)).map(drop)
    }

    pub fn sync_file(&mut self, file: &File) -> Result<()> {
        self.sync_files(std::slice::from_ref(file))
    }

    /// Syncs that run side by side share journal commits.
    pub fn sync_files(&mut self, files: &[File]) -> Result<()> {
        self.run_all(
            files.iter().map(|file| Request::SyncData { file: file.clone(), span: Span::WHOLE_FILE }),
        )
    }

    pub fn sync_dir(&mut self, path: &Path) -> Result<()> {
        let dir = self.disk().open(path, Access::Read)?;
        self.run(Request::SyncDir { dir }).map(drop)
    }

    pub fn sync_dirs(&mut self, paths: &[PathBuf]) -> Result<()> {
        for batch in paths.chunks(DEPTH) {
            let dirs: Vec<File> =
                batch.iter().map(|path| self.disk().open(path, Access::Read)).collect::<Result<_>>()?;
            self.run_all(dirs.into_iter().map(|dir| Request::SyncDir { dir }))?;
        }
        Ok(())
    }

    /// Creates a directory and its missing parents, and makes each new name durable.
    pub fn create_dirs(&mut self, path: &Path) -> Result<()> {
        let Some(parent) = path.parent().filter(|_| !self.disk().is_dir(path)) else { return Ok(()) };
        self.create_dirs(parent)?;
        self.disk().create_dir(path)?;
        self.sync_dir(parent)
    }
}
