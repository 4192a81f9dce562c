//! Space that is held back on a copy-on-write filesystem.
//!
//! There, even overwriting a small file takes a new block. So without this, a store on a full disk could not save what
//! it must before it deletes a segment.

use crate::Result;
use crate::io::{Access, Disk, Overwrites};

const NAME: &str = "uringlog.ballast";
const LEN: u64 = 1 << 20;

/// Gives the space back.
pub fn release_ballast(disk: &Disk) -> Result<()> {
    let path = disk.path(NAME);
    if disk.is_file(&path) { disk.remove(&path) } else { Ok(()) }
}

/// Takes the space, if the filesystem needs that and it has not been taken.
pub fn take_ballast(disk: &Disk) -> Result<()> {
    let path = disk.path(NAME);
    if disk.open(disk.root(), Access::Read)?.overwrites()? != Overwrites::ByCopy
        || disk.len(&path)? == Some(LEN)
    {
        return Ok(());
    }
    // Zeros would be compressed away.
    let words = (0..LEN / 4).map(|number| crc32fast::hash(&number.to_be_bytes()).wrapping_mul(0x9E37_79B1));
    let bytes: Vec<u8> = words.flat_map(u32::to_be_bytes).collect();
    disk.open(&path, Access::Create)?.write_at(0, &bytes)
}
