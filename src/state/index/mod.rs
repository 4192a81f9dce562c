//! The key index: from a topic and key to the records that may have it.
//!
//! New keys wait in memory, and a checkpoint adds them to the files in bulk. They stay `unchained` until there are
//! enough to `chain`. Nothing is mapped, and only the pages that keys touch are written, so a file occupies little more than its keys.

mod chain;
mod lookup;
mod slots;
mod unchained;
mod write;

use std::path::PathBuf;
use std::sync::Mutex;

pub use lookup::Query;

use self::unchained::Unchained;
use crate::format::catalog::IndexFile;
use crate::format::index::{HEADER_LEN, Header, Link, Shape};
use crate::format::names::parse_digits;
use crate::io::{Access, Disk, File};
use crate::mapped::Segments;
use crate::{Error, Result};

pub const DIR: &str = "index";

/// The index's directory. It keeps no file open.
#[derive(Debug)]
pub struct IndexDir {
    disk: Disk,
    path: PathBuf,
    pub shape: Shape,
    /// It is filled by the first lookup that needs it.
    unchained: Mutex<Unchained>,
}

impl IndexDir {
    pub fn new(disk: &Disk, shape: Shape) -> Self {
        Self { disk: disk.clone(), path: disk.path(DIR), shape, unchained: Mutex::default() }
    }

    pub fn path_of(&self, name: u64) -> PathBuf {
        self.path.join(format!("{name:017}"))
    }

    /// The files' names, oldest first.
    pub fn list(&self) -> Result<Vec<u64>> {
        Ok(self.disk.list(&self.path)?.iter().filter_map(|name| parse_digits(name, 17)).collect())
    }

    /// The length of the longest file. A crash can leave an empty one.
    pub fn file_len(&self) -> Result<Option<u64>> {
        let mut longest = None;
        for name in self.list()? {
            let len = self.disk.len(&self.path_of(name))?;
            longest = longest.max(len.filter(|&len| len > 0));
        }
        Ok(longest)
    }

    /// Opens an index file. One that is missing or has the wrong length is damage.
    pub fn open(&self, name: u64, access: Access) -> Result<File> {
        let path = self.path_of(name);
        let len = self.shape.file_len();
        match self.disk.open_if_exists(&path, access)? {
            Some(file) if file.len()? == len => Ok(file),
            _ => Err(Error::damaged(&path, format_args!("it is missing, or does not have {len} bytes"))),
        }
    }

    pub fn header(file: &File) -> Result<Header> {
        Ok(Header::decode(&mut file.read_vec(0..HEADER_LEN)?.as_slice()).unwrap_or_default())
    }

    /// Reads the entries with the numbers `from..to`.
    pub fn links(&self, file: &File, from: u32, to: u32) -> Result<Vec<Link>> {
        Ok(Link::decode_all(&file.read_vec(self.shape.link_at(from)..self.shape.link_at(to))?).collect())
    }

    /// Checks that the live files are there, and the checksums of the newest as far as `budget` bytes go.
    pub fn check(&self, files: &[IndexFile], segments: &Segments, budget: &mut u64) -> Result<()> {
        for (age, known) in files.iter().rev().enumerate() {
            let is_newest = age == 0;
            if !is_newest && segments.lacks(known.covers()) {
                continue;
            }
            let file = self.open(known.name, Access::Read)?;
            let links = self.shape.link_at(1)..self.shape.link_at(known.chained.next);
            let header = Self::header(&file)?;
            // The newest file may be ahead of the catalog.
            let mut sound = header == known.chained || (is_newest && header.next > known.chained.next);
            Unchained::of(known).read(self, &file, known)?;
            let left = budget.checked_sub(links.end - links.start);
            if let Some(left) = left {
                *budget = left.saturating_sub(file.allocated()?.min(links.start));
                sound &= file.crc(links)? == known.links_crc;
            }
            if left.is_some() || is_newest {
                sound &= self.rewind_slots(&file, known.chained.next, false)? == known.slots_sum;
            }
            if !sound {
                return Err(Error::damaged(file.path(), "its header or checksums do not match"));
            }
        }
        Ok(())
    }
}
