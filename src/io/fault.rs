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
    /// Gives a small file new content, atomically and durably.
    #[cfg(feature = "server")]
    Replace(&'a Path),
    SetLen(&'a Path),
    Allocate(&'a Path),
    Map(&'a Path),
    Warm(&'a Path),
    Write(&'a Path, Range<u64>),
    /// Makes these bytes of a file durable, and its length.
    Sync(&'a Path, Range<u64>),
    /// Makes a directory's entries durable.
    SyncDir(&'a Path),
}

pub trait Faults: fmt::Debug + Send + Sync {
    /// Stands between the store and the kernel. `run` does the real operation.
    fn around(&self, op: Op<'_>, run: &mut dyn FnMut() -> io::Result<()>) -> io::Result<()>;
}

/// Runs operations, through a test's [`Faults`] if there are any.
#[derive(Clone, Debug, Default)]
pub struct Seam(Option<Arc<dyn Faults>>);

impl Seam {
    pub fn new(faults: Option<Arc<dyn Faults>>) -> Self {
        Self(faults)
    }

    pub fn has_faults(&self) -> bool {
        self.0.is_some()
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
        Op::Map(path) => Error::io("map", path, cause),
        Op::Warm(path) => Error::io("warm", path, cause),
        Op::Write(path, _) => Error::io("write", path, cause),
        // The kernel may have dropped the pages, so that a retry would succeed without writing them.
        Op::Sync(path, _) | Op::SyncDir(path) => Error::io("sync", path, cause).fatal(),
    }
}
