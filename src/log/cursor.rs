//! Stepping through the log's records, and reading one by its offset.

use std::sync::Arc;

use super::Record;
use crate::format::record::{self, BLANK_LEN, Defect, View};
use crate::mapped::{MappedFile, Segments};
use crate::{Error, ErrorKind, Result};

/// A cursor that steps across a multiple of this is taken to be reading sequentially, which is worth readahead.
const SEQUENTIAL_STEP: u64 = 1 << 20;

/// A position in the log. It keeps hold of its segment, so that neighbouring reads need no lookup.
#[derive(Debug, Default)]
pub struct Cursor {
    pub offset: u64,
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
        Self { offset, file: None }
    }

    /// The next record that starts before `end`. On an error the cursor stays where the fault is.
    pub fn next(&mut self, segments: &Segments, end: u64) -> Result<Option<UncheckedRecord<'_>>> {
        let layout = loop {
            if self.offset >= end {
                return Ok(None);
            }
            let offset = self.offset;
            let file = self.segment_at(segments, offset)?;
            match parse_at(file, offset).map_err(|defect| damage(file, offset, defect))? {
                Some(view) => break view.layout(),
                None => self.offset = file.end(),
            }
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
        self.next(segments, end)?.map(UncheckedRecord::checked).transpose()
    }

    /// The record that starts exactly at `offset`.
    #[inline(always)]
    pub fn at(&mut self, segments: &Segments, offset: u64) -> Result<UncheckedRecord<'_>> {
        let file = self.segment_at(segments, offset)?;
        match parse_at(file, offset) {
            Ok(Some(view)) => Ok(UncheckedRecord { view, file }),
            Ok(None) => Err(damage(file, offset, Defect::Magic)),
            Err(defect) => Err(damage(file, offset, defect)),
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

/// Parses the settled bytes at `offset`. `None` is a blank.
#[inline(always)]
pub(super) fn parse_at(file: &MappedFile, offset: u64) -> Result<Option<View<'_>>, Defect> {
    let rest = file.bytes_from(offset);
    let known = file.known_readable(offset);
    if known < BLANK_LEN || known < u32::from_be_bytes(record::field(rest, 0)) as usize {
        probe(file, offset, rest)?;
    }
    record::parse(rest, offset, (file.end() - offset) as usize)
}

/// Fails unless the disk can give the record at `offset`, which `rest` starts with.
#[cold]
fn probe(file: &MappedFile, offset: u64, rest: &[u8]) -> Result<(), Defect> {
    let can_read = |len: usize| file.can_read(offset..offset + len.min(rest.len()) as u64);
    if !can_read(BLANK_LEN) {
        return Err(Defect::Unreadable);
    }
    let size = u32::from_be_bytes(record::field(rest, 0)) as usize;
    if record::has_magic(rest) && size <= rest.len() && !can_read(size) {
        return Err(Defect::Unreadable);
    }
    Ok(())
}

/// The error for a defect in the record at `offset`.
#[cold]
pub(super) fn damage(file: &MappedFile, offset: u64, defect: Defect) -> Error {
    file.suspect(offset);
    let position = offset - file.start();
    Error::damaged(
        file.path(),
        format_args!("at log offset {offset} (byte {position} of the file): {defect}"),
    )
    .at(offset)
}

/// The error for an offset whose segment is not there: it has either expired or been lost.
pub(super) fn missing(segments: &Segments, offset: u64) -> Error {
    let start = segments.start();
    if offset < start {
        let text = format!("log offset {offset} has expired; the log starts at {start}");
        return Error::new(ErrorKind::NotFound, text).at(offset);
    }
    let size = segments.size();
    let what = format!("it should hold log offset {offset}, but is missing or does not have {size} bytes");
    Error::damaged(&segments.path(offset), what).at(offset)
}
