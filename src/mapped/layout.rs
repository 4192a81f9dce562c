//! How a write path needs its segments to be opened and mapped.

use std::path::Path;

use super::file::Backing;
use crate::io::{Access, Disk, Overwrites, page_size};
use crate::{Error, ErrorKind, Options, Result, WritePath};

#[derive(Clone, Copy, Debug)]
pub struct Layout {
    pub(super) backing: Backing,
    /// The unit of a direct write. On other write paths it is a page.
    pub block: usize,
    /// Whether appends are stored through a mapping into blocks that a copy of the file may come to share.
    pub(super) may_share: bool,
    /// Where each write takes a new block anyway, recycling a file gains nothing.
    pub overwrites_in_place: bool,
    /// How the lanes are opened.
    pub(super) access: Access,
}

impl Layout {
    /// Checks that the write path can be used. `dir` is the log's directory, which need not exist, and `sample` an
    /// existing file of the store.
    pub fn new(disk: &Disk, dir: &Path, sample: &Path, options: &Options) -> Result<Self> {
        let overwrites =
            disk.open(if disk.is_dir(dir) { dir } else { sample }, Access::Read)?.overwrites()?;
        let backing = match options.write_path {
            // No block can be reserved there, so a store through a mapping would raise SIGBUS once the disk is full.
            WritePath::Mmap if overwrites == Overwrites::ByCopy => Backing::ReadOnly,
            WritePath::Mmap => Backing::File,
            WritePath::Staged => Backing::ReadOnly,
            WritePath::Direct => Backing::Memory,
        };
        let may_share = backing == Backing::File && overwrites == Overwrites::InPlaceUnlessShared;
        let overwrites_in_place = overwrites != Overwrites::ByCopy;
        if backing != Backing::Memory {
            return Ok(Self {
                backing,
                block: page_size(),
                may_share,
                overwrites_in_place,
                access: Access::Write,
            });
        }
        let block = match disk.open(sample, Access::Direct) {
            Err(error) if error.raw_os_error() == Some(libc::EINVAL) => None,
            file => file?.direct_block_size()?,
        };
        let Some(block) = block else {
            let root = disk.root().display();
            let text = format!("the filesystem of {root} has no O_DIRECT; use the write path mmap or staged");
            return Err(Error::new(ErrorKind::Unsupported, text));
        };
        let size = options.segment_size;
        if !size.is_multiple_of(block as u64) {
            return Err(Error::invalid(format!(
                "the direct write path needs a segment size that is a multiple of {block} here, and {size} is not"
            )));
        }
        let access = if options.sync_after_write { Access::Direct } else { Access::Durable };
        Ok(Self { backing, block, may_share, overwrites_in_place, access })
    }

    /// The write path that is really used.
    pub fn write_path(self) -> WritePath {
        match self.backing {
            Backing::File => WritePath::Mmap,
            Backing::ReadOnly => WritePath::Staged,
            Backing::Memory => WritePath::Direct,
        }
    }

    /// Whether appends wait in buffers, where readers cannot see them.
    pub fn has_buffers(self) -> bool {
        self.backing == Backing::ReadOnly
    }

    /// Whether appends go to the process's own memory, and from there to the device.
    pub(super) fn is_direct(self) -> bool {
        self.backing == Backing::Memory
    }
}
