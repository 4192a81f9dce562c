//! The seam where tests fail, delay and observe I/O. Every change to a file passes through it.

use std::ops::Range;
use std::path::Path;
use std::sync::Arc;
use std::{fmt, io};

use crate::{Error, Result};

/// An operation about to reach the kernel.
#[derive(Clone, Debug)]
#[cfg_attr(not(test), expect(dead_code, reason = "only tests look inside"))]
pub enum Op<'a> {
    Open(&'a Path),
    /// Opens a file, and creates it if it is missing.
    Create(&'a Path),
    CreateDir(&'a Path),
    Remove(&'a Path),
    /// Gives a file a name that is free, in the same directory.
    Rename(&'a Path, &'a Path),
    /// The same for a name that another file has, which loses it.
    Supplant(&'a Path, &'a Path),
    /// Gives a file a second name.
    Link(&'a Path, &'a Path),
    /// Gives a small file new content, atomically and durably.
    #[cfg(feature = "server")]
    Replace(&'a Path),
    SetLen(&'a Path),
    Allocate(&'a Path),
    Map(&'a Path),
    Warm(&'a Path),
    Write(&'a Path, Range<u64>),
    /// A write whose bytes are durable when it completes.
    WriteDurably(&'a Path, Range<u64>),
    /// Makes these bytes of a file durable, and its length.
    Sync(&'a Path, Range<u64>),
    /// Makes a directory's entries durable.
    SyncDir(&'a Path),
}

pub trait Faults: fmt::Debug + Send + Sync {
    /// Stands between the store and a plain syscall, which `run` makes.
    fn around(&self, op: Op<'_>, run: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()>;

    /// Sees a request before the kernel does. Returns a number for it, and an error if it is to fail unrun.
    /// `unused` is a number that no open request of this thread has.
    fn submit(&self, op: Op<'_>, unused: u64) -> (u64, io::Result<()>) {
        (unused, self.around(op, &mut || Ok(())))
    }

    /// Chooses which of `ready` completed requests the store learns of next. `None` holds them all back for now.
    fn choose(&self, _ready: usize) -> Option<usize> {
        Some(0)
    }

    /// Sees a request's result just before the store does.
    fn complete(&self, _op: Op<'_>, _number: u64, result: io::Result<()>) -> io::Result<()> {
        result
    }
}

/// Runs operations, through a test's [`Faults`] if there are any.
#[derive(Clone, Debug, Default)]
pub struct Seam(Option<Arc<dyn Faults>>);

impl Seam {
    pub fn new(faults: Option<Arc<dyn Faults>>) -> Self {
        Self(faults)
    }

    pub(super) fn submit(&self, op: Op<'_>, unused: u64) -> (u64, io::Result<()>) {
        self.0.as_ref().map_or((unused, Ok(())), |faults| faults.submit(op, unused))
    }

    pub(super) fn choose(&self, ready: usize) -> Option<usize> {
        match &self.0 {
            _ if ready == 0 => None,
            Some(faults) => faults.choose(ready),
            None => Some(0),
        }
    }

    pub(super) fn complete(&self, op: Op<'_>, number: u64, mut result: io::Result<()>) -> Result<()> {
        if let Some(faults) = &self.0 {
            result = faults.complete(op.clone(), number, result);
        }
        result.map_err(|cause| describe(op, &cause))
    }

    /// Runs one operation. If it fails, the error says what was being done to which file.
    pub fn run<T>(&self, op: Op<'_>, mut run: impl FnMut() -> io::Result<T>) -> Result<T> {
        let Some(faults) = &self.0 else {
            return run().map_err(|cause| describe(op, &cause));
        };
        let mut value = None;
        let ran = faults.around(op.clone(), &mut || run().map(|result| value = Some(result)));
        ran.and_then(|()| value.ok_or_else(|| io::Error::other("the operation was not run")))
            .map_err(|cause| describe(op, &cause))
    }
}

fn describe(op: Op<'_>, cause: &io::Error) -> Error {
    match op {
        Op::Open(path) => Error::io("open", path, cause),
        Op::Create(path) | Op::CreateDir(path) => Error::io("create", path, cause),
        Op::Remove(path) => Error::io("remove", path, cause),
        // Each attempt writes a new file, so a failed sync spoils nothing for the next.
        #[cfg(feature = "server")]
        Op::Replace(path) => Error::io("write", path, cause),
        Op::SetLen(path) | Op::Allocate(path) => Error::io("allocate", path, cause),
        Op::Rename(path, _) | Op::Supplant(path, _) => Error::io("rename", path, cause),
        Op::Link(path, _) => Error::io("link", path, cause),
        Op::Map(path) => Error::io("map", path, cause),
        Op::Warm(path) => Error::io("warm", path, cause),
        Op::Write(path, _) => Error::io("write", path, cause),
        Op::WriteDurably(path, _) => Error::io("write", path, cause).fatal(),
        // The kernel may have dropped the pages, so that a retry would succeed without writing them.
        Op::Sync(path, _) | Op::SyncDir(path) => Error::io("sync", path, cause).fatal(),
    }
}
