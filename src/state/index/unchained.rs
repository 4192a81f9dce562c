//! The entries at the end of the newest index file, which no slot leads to yet. A lookup searches their hashes in memory.

use std::ops::Range;

use crc32fast::Hasher;

use super::IndexDir;
use crate::format::catalog::IndexFile;
use crate::format::index::{Header, LINK_LEN, Link};
use crate::io::File;
use crate::sync::lock;
use crate::{Error, Result};

/// Where one of this many entries has the hash, all of them are read.
const BLOCK: usize = 256;
const READ_STEP: usize = 16 << 10;

/// The hashes of the first of those entries.
#[derive(Debug, Default)]
pub(super) struct Unchained {
    name: u64,
    after: Header,
    pub hashes: Vec<u32>,
    crc: u32,
}

impl Unchained {
    /// None has been read yet.
    pub fn of(known: &IndexFile) -> Self {
        Self { name: known.name, after: known.chained, hashes: Vec::new(), crc: 0 }
    }

    /// Reads the hashes that are still missing, and checks them.
    pub fn read(&mut self, dir: &IndexDir, file: &File, known: &IndexFile) -> Result<()> {
        let missing = self.after.next + self.hashes.len() as u32..known.header.next;
        if missing.is_empty() {
            return Ok(());
        }
        self.hashes.reserve_exact(missing.len());
        let mut crc = Hasher::new_with_initial(self.crc);
        let mut bytes = Vec::new();
        for first in missing.clone().step_by(READ_STEP) {
            let end = missing.end.min(first + READ_STEP as u32);
            file.read_into(dir.shape.link_at(first)..dir.shape.link_at(end), &mut bytes)?;
            // Chaining may have begun, and written this field.
            for link in bytes.as_chunks_mut::<{ LINK_LEN as usize }>().0 {
                link[Link::PREVIOUS_AT..].fill(0);
            }
            crc.update(&bytes);
            self.hashes.extend(Link::decode_all(&bytes).map(|link| link.hash));
        }
        self.crc = crc.finalize();
        if self.crc != known.unchained_crc {
            return Err(Error::damaged(file.path(), "the checksum of its newest entries does not match"));
        }
        Ok(())
    }
}

impl IndexDir {
    /// The numbers of some unchained entries, in order. All that have this hash are among them.
    pub(super) fn unchained_blocks(
        &self,
        file: &File,
        known: &IndexFile,
        hash: u32,
    ) -> Result<Vec<Range<u32>>> {
        let numbers = known.unchained();
        if numbers.is_empty() {
            return Ok(Vec::new());
        }
        let mut cached = lock(&self.unchained);
        if (cached.name, cached.after) != (known.name, known.chained) {
            *cached = Unchained::of(known);
        }
        cached.read(self, file, known).inspect_err(|_| *cached = Unchained::default())?;
        let blocks = numbers.clone().step_by(BLOCK).zip(cached.hashes.chunks(BLOCK));
        let with_hash = blocks.filter(|(_, hashes)| hashes.contains(&hash));
        Ok(with_hash.map(|(first, _)| first..numbers.end.min(first + BLOCK as u32)).collect())
    }
}
