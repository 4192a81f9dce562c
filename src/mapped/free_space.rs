//! How much of the filesystem must stay free.

use std::path::Path;

use crate::io::Disk;
use crate::{Error, ErrorKind, Options, Result};

/// Unless the options say otherwise, this much stays free, or a twentieth of a small filesystem.
const DEFAULT_RESERVE: u64 = 64 << 20;

#[derive(Clone, Copy, Debug)]
pub struct FreeSpace {
    min_bytes: Option<u64>,
    min_percent: u8,
}

impl FreeSpace {
    pub fn new(options: &Options) -> Self {
        Self { min_bytes: options.min_free_bytes, min_percent: options.min_free_percent }
    }

    /// How many bytes must be freed on the filesystem of `path`, before `needed` more can be written.
    pub fn shortfall(self, disk: &Disk, path: &Path, needed: u64) -> Result<u64> {
        let space = disk.space(path)?;
        // Some filesystems report no size at all.
        if space.total == 0 {
            return Ok(0);
        }
        Ok(needed.saturating_add(self.reserve(space.total)).saturating_sub(space.free))
    }

    /// How much must stay free on a filesystem of this size.
    pub fn reserve(self, total: u64) -> u64 {
        let by_bytes = self.min_bytes.unwrap_or(DEFAULT_RESERVE.min(total / 20));
        by_bytes.max(total / 100 * u64::from(self.min_percent))
    }

    /// Fails with `NoSpace` unless `needed` more bytes can be written.
    pub fn check(self, disk: &Disk, path: &Path, needed: u64) -> Result<()> {
        let short = self.shortfall(disk, path, needed)?;
        if short == 0 {
            return Ok(());
        }
        let text = format!("no space left for {}: the disk needs {short} more free bytes", path.display());
        Err(Error::new(ErrorKind::NoSpace, text))
    }
}
