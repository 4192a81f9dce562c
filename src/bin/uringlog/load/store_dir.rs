//! Where a run's store goes, and how large it may grow.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use uringlog::Options;

use crate::{Usage, host};

#[derive(Debug)]
pub struct StoreDir {
    pub path: PathBuf,
    /// The bytes of log that the run may keep.
    pub budget: u64,
    /// Removes a scratch store when dropped.
    scratch: Option<TempDir>,
}

impl StoreDir {
    /// A new directory in `parent`, which is removed when this is dropped.
    pub fn scratch(parent: &Path) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("uringlog-scratch-").tempdir_in(parent);
        let scratch =
            scratch.with_context(|| format!("cannot make a scratch store in {}", parent.display()))?;
        Self::new(scratch.path().to_owned(), Some(scratch))
    }

    /// The directory that the user named. It must be empty or missing, and stays after the run.
    pub fn kept(dir: &Path) -> Result<Self> {
        if fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some()) {
            bail!(Usage(format!("{} is not empty; --dir takes an empty or a new directory", dir.display())));
        }
        fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        Self::new(dir.to_owned(), None)
    }

    fn new(dir: PathBuf, scratch: Option<TempDir>) -> Result<Self> {
        static WARN_OF_TMPFS: std::sync::Once = std::sync::Once::new();
        let stat = rustix::fs::statfs(&dir).with_context(|| format!("cannot examine {}", dir.display()))?;
        if host::filesystem(stat.f_type as u32).0 == host::TMPFS {
            WARN_OF_TMPFS.call_once(|| {
                tracing::warn!(
                    "the store is on tmpfs, where syncs mean nothing: these figures say nothing of a disk"
                );
            });
        }
        let free = stat.f_bavail.saturating_mul(stat.f_bsize as u64);
        // Some filesystems report no size at all.
        let budget = if stat.f_blocks == 0 { 1 << 30 } else { free / 2 };
        Ok(Self { path: dir, budget, scratch })
    }

    pub fn is_scratch(&self) -> bool {
        self.scratch.is_some()
    }

    /// Shrinks the segments of a scratch store so that several fit its budget, and none is above `largest`.
    /// If `options` set a segment size of their own, it stays.
    pub fn fit_segment_size(&self, options: Options, largest: u64) -> Options {
        let size = options.segment_size;
        if !self.is_scratch() || size != Options::default().segment_size {
            return options;
        }
        // An eighth of the budget, rounded down to a power of two, and at least 64 KiB.
        let fitting = 1 << (self.budget / 8).max(64 << 10).ilog2();
        options.segment_size(size.min(largest).min(fitting))
    }
}
