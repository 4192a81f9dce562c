//! Stepping through the log's records, and reading one by its offset.

use std::sync::Arc;

use super::Record;
use super::parse::{damage, empty_until, missing, parse_at};
use crate::format::filler;
use crate::format::record::{Defect, View};
use crate::mapped::{MappedFile, Segments};
use crate::{Error, ErrorKind, Result};

/// A cursor that steps across a multiple of this is taken to be reading sequentially, which is worth readahead.
const SEQUENTIAL_STEP: u64 = 1 << 20;

/// A position in the log. It keeps hold of its segment, so that neighbouring reads need no lookup.
///
/// It steps over what thinning has emptied, also from the middle of that.
#[derive(Debug, Default)]
pub struct Cursor {
    pub offset: u64,
    stops_at_fillers: bool,
    file: Option<Arc<MappedFile>>,
}

/// A record whose structure is sound, and whose checksum has not been tested.
#[derive(Clone, Copy)]
pub struct UncheckedRecord<'a> {
    pub view: View<'a>,
    file: &'a Arc<MappedFile>,
}

impl<'a> UncheckedRecord<'a> {
    /// Tests the checksum.
    #[inline(always)]
    pub fn checked(self) -> Result<View<'a>> {
        self.view.check().map_err(|defect| damage(self.file, self.view.offset(), defect))
    }

    /// Tests the checksum, and makes a [`Record`] that keeps the segment mapped.
    #[inline(always)]
    pub fn record(self) -> Result<Record> {
        Ok(Record::new(self.file, self.checked()?))
    }
}

impl Cursor {
    pub fn new(offset: u64) -> Self {
        Self { offset, ..Self::default() }
    }

    /// One that also gives the fillers that thinning has left.
    pub fn with_fillers(offset: u64) -> Self {
        Self { offset, stops_at_fillers: true, file: None }
    }

    /// One at the start of this very mapping, even if another has taken its place.
    pub fn within(file: &Arc<MappedFile>) -> Self {
        Self { offset: file.start(), stops_at_fillers: false, file: Some(Arc::clone(file)) }
    }

    /// The next record that starts before `end`. On an error the cursor stays where the fault is.
    pub fn next(&mut self, segments: &Segments, end: u64) -> Result<Option<UncheckedRecord<'_>>> {
        let layout = loop {
            if self.offset >= end {
                return Ok(None);
            }
            let Self { offset, stops_at_fillers, .. } = *self;
            let file = self.segment_at(segments, offset)?;
            self.offset = match parse_at(file, offset) {
                Ok(Some(view)) if stops_at_fillers || !view.is_thinned() => break view.layout(),
                Ok(Some(filler)) => filler.end(),
                Ok(None) => file.end(),
                Err(defect) => empty_until(file, offset).ok_or_else(|| damage(file, offset, defect))?,
            };
        };
        let offset = self.offset;
        self.offset += layout.size() as u64;
        if offset / SEQUENTIAL_STEP != self.offset / SEQUENTIAL_STEP {
            segments.expect_run(self.offset);
        }
        let Some(file) = &self.file else { return Ok(None) };
        Ok(Some(UncheckedRecord { view: View::new(file.bytes_from(offset), layout), file }))
    }

    /// As [`next`](Self::next), with the record's checksum tested.
    pub fn next_checked(&mut self, segments: &Segments, end: u64) -> Result<Option<View<'_>>> {
        match self.next(segments, end)? {
            Some(found) if found.view.is_thinned() && filler::is_intact(found.view) => Ok(Some(found.view)),
            found => found.map(UncheckedRecord::checked).transpose(),
        }
    }

    /// The record that starts exactly at `offset`. If retention or thinning has removed it, that is `NotFound`.
    #[inline(always)]
    pub fn at(&mut self, segments: &Segments, offset: u64) -> Result<UncheckedRecord<'_>> {
        let file = self.segment_at(segments, offset)?;
        match parse_at(file, offset) {
            Ok(Some(view)) if !view.is_thinned() => Ok(UncheckedRecord { view, file }),
            parsed => Err(absence(file, offset, parsed.err().unwrap_or(Defect::Magic))),
        }
    }

    /// The intact record at `offset`, for a caller that does not know whether one starts there.
    #[cfg(feature = "replication")]
    pub fn probe(&mut self, segments: &Segments, offset: u64) -> Option<View<'_>> {
        parse_at(self.segment_at(segments, offset).ok()?, offset).ok()??.check().ok()
    }

    /// Has the processor fetch a record that will be read soon, if that lies in the cursor's current segment.
    #[inline]
    pub fn prefetch(&self, offset: u64, len: usize) {
        if let Some(file) = &self.file {
            file.prefetch_lines(offset, len);
        }
    }

    /// The segment that holds `offset`, which the cursor keeps for the next read.
    #[inline]
    fn segment_at(&mut self, segments: &Segments, offset: u64) -> Result<&Arc<MappedFile>> {
        // It is not enough that the offset is in the kept segment's range. The last segment is mapped anew when
        // appends resume, and the old mapping does not show the new bytes.
        if self.file.as_ref().is_none_or(|file| file.bytes_from(offset).is_empty()) {
            self.file = segments.get(offset);
        }
        self.file.as_ref().ok_or_else(|| missing(segments, offset))
    }
}

/// The error for an offset in a segment that has no record there.
#[cold]
fn absence(file: &MappedFile, offset: u64, defect: Defect) -> Error {
    if empty_until(file, offset).is_none() {
        return damage(file, offset, defect);
    }
    let text = format!("no record starts at log offset {offset}; if one did, it has expired or been removed");
    Error::new(ErrorKind::NotFound, text).at(offset)
}
