//! Where a run's store goes, and how large it may grow.

use std::fs;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail};
use tempfile::TempDir;
use uringlog::Options;

use crate::{Usage, host};

#[derive(Debug)]
pub struct Place {
    pub dir: PathBuf,
    /// The bytes of log that the run may keep.
    pub budget: u64,
    /// Removes a scratch store when dropped.
    scratch: Option<TempDir>,
}

impl Place {
    pub fn scratch(parent: &Path) -> Result<Self> {
        let scratch = tempfile::Builder::new().prefix("uringlog-scratch-").tempdir_in(parent);
        let scratch =
            scratch.with_context(|| format!("cannot make a scratch store in {}", parent.display()))?;
        Self::new(scratch.path().to_owned(), Some(scratch))
    }

    pub fn kept(dir: &Path) -> Result<Self> {
        if fs::read_dir(dir).is_ok_and(|mut entries| entries.next().is_some()) {
            bail!(Usage(format!("{} is not empty; --dir takes an empty or a new directory", dir.display())));
        }
        fs::create_dir_all(dir).with_context(|| format!("cannot create {}", dir.display()))?;
        Self::new(dir.to_owned(), None)
    }

    fn new(dir: PathBuf, scratch: Option<TempDir>) -> Result<Self> {
        static SAY_TMPFS: std::sync::Once = std::sync::Once::new();
        let stat = rustix::fs::statfs(&dir).with_context(|| format!("cannot examine {}", dir.display()))?;
        if host::filesystem(stat.f_type as u32).0 == host::TMPFS {
            SAY_TMPFS.call_once(|| {
                tracing::warn!(
                    "the store is on tmpfs, where syncs mean nothing: these figures say nothing of a disk"
                );
            });
        }
        let free = stat.f_bavail.saturating_mul(stat.f_bsize as u64);
        // Some filesystems report no size at all.
        Ok(Self { dir, budget: if stat.f_blocks == 0 { 1 << 30 } else { free / 2 }, scratch })
    }

    pub fn is_scratch(&self) -> bool {
        self.scratch.is_some()
    }

    /// Unless `options` name a segment size, gives a scratch store one of which several fit the budget,
    /// and that is at most `largest`.
    pub fn fit(&self, options: Options, largest: u64) -> Options {
        let size = options.get_segment_size();
        if !self.is_scratch() || size != Options::default().get_segment_size() {
            return options;
        }
        options.segment_size(size.min(largest).min(1 << (self.budget / 8).max(1 << 16).ilog2()))
    }
}
