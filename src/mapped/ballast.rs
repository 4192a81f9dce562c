//! Space that is held back, so that a store on a full disk can still make room.
//!
//! Thinning a segment takes blocks for the copy. On a copy-on-write filesystem, even overwriting a small file takes one, as
//! the store must before it deletes a segment.

use crate::Result;
use crate::io::{Access, Disk, Overwrites};

const NAME: &str = "uringlog.ballast";
const LEN: u64 = 1 << 20;

/// Gives the space back.
pub fn release_ballast(disk: &Disk) -> Result<()> {
    let path = disk.path(NAME);
    if disk.is_file(&path) { disk.remove(&path) } else { Ok(()) }
}

/// Where overwriting takes no blocks, the space stays held until a copy needs it. Otherwise another program might take it first.
pub fn release_ballast_for_overwrites(disk: &Disk) -> Result<()> {
    if disk.is_file(&disk.path(NAME)) && copies_on_write(disk)? { release_ballast(disk) } else { Ok(()) }
}

/// How much space is held.
pub fn ballast_len(disk: &Disk) -> Result<u64> {
    Ok(disk.len(&disk.path(NAME))?.unwrap_or(0))
}

fn copies_on_write(disk: &Disk) -> Result<bool> {
    Ok(disk.open(disk.root(), Access::Read)?.overwrites()? == Overwrites::ByCopy)
}

/// Takes the space, if the filesystem or a store that `may_thin` needs that, and it has not been taken.
pub fn take_ballast(disk: &Disk, may_thin: bool) -> Result<()> {
    let path = disk.path(NAME);
    let is_needed = may_thin || copies_on_write(disk)?;
    if !is_needed || disk.len(&path)? == Some(LEN) {
        return Ok(());
    }
    // Zeros would be compressed away.
    let words = (0..LEN / 4).map(|number| crc32fast::hash(&number.to_be_bytes()).wrapping_mul(0x9E37_79B1));
    let bytes: Vec<u8> = words.flat_map(u32::to_be_bytes).collect();
    disk.open(&path, Access::Create)?.write_at(0, &bytes)
}
