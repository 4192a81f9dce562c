//! The log as raw bytes, which one store reads and another appends.
//!
//! They are the log's own bytes, except that a blank is only its header. A blank goes with the record after it.
//! Fillers are made anew, so that a stretch can begin at any record that thinning has since removed.

use std::fmt::Display;
use std::ops::Range;

use super::{Cursor, check_start, check_supported};
use crate::format::encode;
use crate::format::filler::Filler;
use crate::format::record::{self, BLANK_LEN, View};
use crate::format::state;
use crate::format::sync_stamp::Salt;
use crate::mapped::Segments;
use crate::{Error, LogOffset, Result};

/// A stretch of a log. From [`Store::read_raw`](crate::Store::read_raw).
#[derive(Clone, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct Raw {
    /// Whole appends, for [`Replica::append_raw`](crate::Replica::append_raw). Empty at the log's end.
    pub bytes: Vec<u8>,
    /// Where the next stretch starts. It is further on than the length says if a segment ends in between.
    pub end: LogOffset,
}

/// Adjacent records of one segment, which have been checked.
pub struct Run<'a> {
    /// The end of the run before. If that is not `offset`, blanks lie in between.
    pub after: u64,
    pub offset: u64,
    pub bytes: &'a [u8],
    pub records: Vec<View<'a>>,
}

/// Checks and copies the appends that start in `range`, and stops after the one that brings it to `max_len` bytes.
pub fn read_raw(segments: &Segments, range: Range<u64>, max_len: usize) -> Result<Raw> {
    let mut bytes =
        Vec::with_capacity(max_len.min(range.end.saturating_sub(range.start) as usize).min(4 << 20));
    let mut cursor = Cursor::new(range.start);
    let mut end = range.start;
    while let Some(found) = cursor.next(segments, range.end)? {
        let view = found.checked()?;
        for (_, blank) in blanks(end..segments.floor(view.offset()), segments.size()) {
            bytes.extend(blank);
        }
        let thinned = end.max(segments.floor(view.offset()))..view.offset();
        for filler in Filler::thinned(thinned, view.store_ms(), Salt::of(view.properties())) {
            filler.encode(&mut bytes);
            if bytes.len() >= max_len {
                return Ok(Raw { bytes, end: LogOffset(filler.place.end) });
            }
        }
        bytes.extend_from_slice(view.bytes());
        end = view.end();
        if bytes.len() >= max_len && !view.continues_batch() {
            break;
        }
    }
    Ok(Raw { bytes, end: LogOffset(end) })
}

/// As [`read_raw`], from an offset that a user has given. The log has all its state records within `whole`.
pub fn read_raw_within(segments: &Segments, from: u64, whole: Range<u64>, max_len: usize) -> Result<Raw> {
    let end = whole.end;
    if !(whole.start..=end).contains(&from) {
        return Err(Error::outside_log(from, whole));
    }
    if from < end {
        check_start(segments, from)?;
    }
    read_raw(segments, from..end, max_len)
}

/// The offsets and headers of the blanks that fill the gap between two records.
pub fn blanks(gap: Range<u64>, segment_size: u64) -> impl Iterator<Item = (u64, [u8; BLANK_LEN])> {
    let room = move |at: u64| segment_size - at % segment_size;
    let starts = std::iter::successors(Some(gap.start), move |&at| Some(at + room(at)));
    starts.take_while(move |&at| at < gap.end).map(move |at| (at, encode::blank(room(at) as usize)))
}

/// Checks raw bytes that are to start at the log offset `at`, and cuts them into runs of whole appends.
/// A run has at most `max_run` bytes, unless it is one append.
pub fn check_raw(at: u64, bytes: &[u8], segment_size: u64, max_run: usize) -> Result<Vec<Run<'_>>> {
    let mut runs: Vec<Run<'_>> = Vec::new();
    let mut end = at;
    let mut rest = bytes;
    while !rest.is_empty() {
        let append = next_append(end, &mut rest, segment_size)?;
        end = append.offset + append.bytes.len() as u64;
        match runs.last_mut() {
            Some(last)
                if append.after == append.offset && last.bytes.len() + append.bytes.len() <= max_run =>
            {
                let until = bytes.len() - rest.len();
                last.bytes = &bytes[until - append.bytes.len() - last.bytes.len()..until];
                last.records.extend(append.records);
            }
            _ => runs.push(append),
        }
    }
    Ok(runs)
}

/// Takes any blanks, and then the records of one append.
fn next_append<'a>(after: u64, rest: &mut &'a [u8], segment_size: u64) -> Result<Run<'a>> {
    let mut append = Run { after, offset: after, bytes: rest, records: Vec::new() };
    let mut offset = after;
    loop {
        let room = segment_size - offset % segment_size;
        let parsed = record::parse(rest, offset, room as usize).map_err(|defect| refusal(offset, defect))?;
        let Some(view) = parsed else {
            // A repair can leave a batch that ends at a blank.
            if !append.records.is_empty() {
                break;
            }
            *rest = &rest[BLANK_LEN..];
            offset += room;
            append = Run { offset, bytes: rest, ..append };
            continue;
        };
        check_received(view)?;
        *rest = &rest[view.bytes().len()..];
        offset = view.end();
        append.records.push(view);
        if !view.continues_batch() {
            break;
        }
    }
    append.bytes = &append.bytes[..(offset - append.offset) as usize];
    Ok(append)
}

/// Fails unless a record that has come from another store is intact, and one that this build can work with.
pub fn check_received(view: View<'_>) -> Result<()> {
    view.check().map_err(|defect| refusal(view.offset(), defect))?;
    check_supported(view)?;
    if state::is_state(view) && state::decode(view.body()).is_none() {
        return Err(refusal(
            view.offset(),
            "its state record holds a change that this uringlog does not know",
        ));
    }
    Ok(())
}

fn refusal(offset: u64, why: impl Display) -> Error {
    Error::invalid(format!("the raw bytes for log offset {offset} are no whole append: {why}")).at(offset)
}
