//! Reading records for as long as they are whole, to find where the log ends.

use std::sync::Arc;

use super::guard::first_salt;
use crate::format::catalog::MAX_QUEUE_OFFSET;
use crate::format::names;
use crate::format::properties::{self, MULTI_DISPATCH};
use crate::format::record::{self, Defect, View};
use crate::format::record_crc::{self, Presence};
use crate::format::sync_stamp::Salt;
use crate::io::Disk;
use crate::log::parse::{damage, missing};
use crate::log::record_copy::{RecordCopy, salt_before};
use crate::mapped::{MappedFile, Segments, read_marker};
use crate::{Error, ErrorKind, Result};

/// How far ahead of a long walk the log is read into the page cache.
const PREFETCH: u64 = 2 << 20;

/// The outcome of reading records for as long as they are whole.
#[derive(Debug)]
pub struct Walk {
    /// The end of the last whole append.
    pub end: u64,
    pub last_store_ms: i64,
    /// Whether a record lacked the record CRC, which means that another program wrote it.
    pub saw_record_without_crc: bool,
    /// Why the walk stopped, at or after `end`.
    pub fault: Error,
    /// Whether that was a block which the disk cannot read.
    pub is_unreadable: bool,
}

/// Reads and checks records from `start`, the start of an append, until one is not whole or an append ends at or
/// after `until`. It reads copies, so it is safe beside a writer.
pub fn walk(disk: &Disk, segments: &Segments, start: u64, until: u64) -> Result<Walk> {
    let marker = read_marker(disk, segments.dir())?;
    let mut copy = RecordCopy::new(marker.map(|marker| marker.from));
    let salted_from = marker.and_then(|marker| marker.salted_from());
    let guarded = salted_from.and_then(|_| segments.get(start));
    let mut salt = guarded.and_then(|file| salt_before(&file, start).or_else(|| first_salt(&file).ok()?));
    let mut segment: Option<Arc<MappedFile>> = None;
    let mut offset = start;
    let mut end = start;
    let mut last_store_ms = 0;
    let mut saw_record_without_crc = false;
    let mut in_batch = false;
    let mut is_unreadable = false;
    let mut prefetched = start;
    let fault = loop {
        if offset >= until && !in_batch {
            break Error::outside_log(offset, start..until);
        }
        if segment.as_ref().is_none_or(|file| offset >= file.end()) {
            segment = segments.get(offset);
        }
        let Some(file) = &segment else { break missing(segments, offset) };
        // Readahead is off near the tail. A short walk, as a read-only store makes, is not worth a syscall.
        if offset > prefetched + PREFETCH / 32 {
            prefetched = offset + PREFETCH / 2;
            file.prefetch(offset..offset + PREFETCH);
        }
        let view = match copy.checked(file, offset, file.end()) {
            Ok(Some(view)) => view,
            Ok(None) => {
                offset = file.end();
                continue;
            }
            Err(defect) => {
                is_unreadable = defect == Defect::Unreadable;
                break damage(file, offset, defect);
            }
        };
        let salt_before = std::mem::replace(&mut salt, Salt::of(view.properties()));
        let is_salted = salt.is_some() && (salt == salt_before || offset == file.start());
        if !is_salted && salted_from.is_some_and(|from| offset >= from) {
            break damage(file, offset, Defect::Salt);
        }
        offset = view.end();
        check_supported(view)?;
        saw_record_without_crc |= record_crc::presence(view.properties()) != Presence::Whole;
        let starts_append = !in_batch;
        in_batch = view.continues_batch();
        if !in_batch {
            end = view.end();
            last_store_ms = view.store_ms();
        } else if starts_append {
            // A blank before the batch stays, whatever becomes of the batch.
            end = view.offset();
        }
    };
    // A blank record is whole by itself, so outside a batch the log reaches to where the walk stopped.
    if !in_batch && let Some(stopped_at) = fault.offset() {
        end = stopped_at.0;
    }
    debug_assert!(start <= end && end <= offset, "the log ends within what was read");
    Ok(Walk { end, last_store_ms, saw_record_without_crc, fault, is_unreadable })
}

/// Fails for a record that a broker can write, but that uringlog cannot put in a queue.
pub fn check_supported(view: View<'_>) -> Result<()> {
    let what = if view.sys_flag() & record::INNER_BATCH != 0 {
        "is an inner batch (sysFlag 0x80)".to_owned()
    } else if properties::get(view.properties(), MULTI_DISPATCH).is_some() {
        format!("is listed in light message queues ({MULTI_DISPATCH})")
    } else if view.queue_offset() >= MAX_QUEUE_OFFSET {
        format!("has the queue offset {}", view.queue_offset() as i64)
    } else if let Err(error) = names::check_stored_queue(view.topic(), view.queue()) {
        format!("has an illegal address ({error})")
    } else {
        return Ok(());
    };
    let text = format!("the record at log offset {} {what}, which uringlog does not support", view.offset());
    Err(Error::new(ErrorKind::Unsupported, text).at(view.offset()))
}
