//! Marks: an offset, with a checksum of the bytes before it that shows later whether the log is still the same.

use crate::format::meta::Mark;
use crate::mapped::{MappedFile, Segments};

/// How many bytes the checksum covers.
const ANCHOR_LEN: u64 = 32;

/// The mark for an offset in the log as it is now.
pub fn mark_at(segments: &Segments, offset: u64) -> Mark {
    mark_in(segments.get(offset).as_deref(), offset)
}

/// As [`mark_at`], given the segment that holds the offset.
pub fn mark_in(file: Option<&MappedFile>, offset: u64) -> Mark {
    // At a segment's start, the bytes before are undefined and may have expired, so none are covered.
    let mut buffer = Vec::new();
    let bytes = file
        .filter(|file| offset < file.end())
        .and_then(|file| file.copy(offset.saturating_sub(ANCHOR_LEN)..offset, &mut buffer));
    Mark { offset, anchor: crc32fast::hash(bytes.unwrap_or_default()) }
}
