//! Stepping through the log's records, and reading one by its offset.

use std::sync::Arc;

use super::Record;
use crate::format::record::{self, Defect, View};
use crate::mapped::{MappedFile, Segments};
use crate::{Error, ErrorKind, Result};

/// A cursor that steps across a multiple of this is taken to be reading on.
const RUN: u64 = 1 << 20;

/// A position in the log. It keeps hold of its segment, so that neighbouring reads need no lookup.
#[derive(Debug, Default)]
pub struct Cursor {
    pub offset: u64,
    file: Option<Arc<MappedFile>>,
}

/// A record whose structure is sound, and whose checksum has not been tested.
#[derive(Clone, Copy)]
pub struct Found<'a> {
    pub view: View<'a>,
    file: &'a Arc<MappedFile>,
}

impl<'a> Found<'a> {
    pub fn checked(self) -> Result<View<'a>> {
        self.view.check().map_err(|defect| damage(self.file, self.view.offset(), defect))
    }

    #[inline]
    pub fn record(self) -> Result<Record> {
        Ok(Record::new(self.file, self.checked()?))
    }
}

impl Cursor {
    pub fn new(offset: u64) -> Self {
        Self { offset, file: None }
    }

    /// The next record that starts before `end`. On an error the cursor stays where the fault is.
    pub fn next(&mut self, segments: &Segments, end: u64) -> Result<Option<Found<'_>>> {
        let layout = loop {
            if self.offset >= end {
                return Ok(None);
            }
            let offset = self.offset;
            let file = self.hold(segments, offset)?;
            match parse_at(file, offset).map_err(|defect| damage(file, offset, defect))? {
                Some(view) => break view.layout(),
                None => self.offset = file.end(),
            }
        };
        let offset = self.offset;
        self.offset += layout.size() as u64;
        if offset / RUN != self.offset / RUN {
            segments.expect_run(self.offset);
        }
        Ok(self.file.as_ref().map(|file| Found { view: View::new(file.bytes_from(offset), layout), file }))
    }

    /// As [`next`](Self::next), with the record's checksum tested.
    pub fn next_checked(&mut self, segments: &Segments, end: u64) -> Result<Option<View<'_>>> {
        self.next(segments, end)?.map(Found::checked).transpose()
    }

    /// The record that starts exactly at `offset`.
    #[inline]
    pub fn at(&mut self, segments: &Segments, offset: u64) -> Result<Found<'_>> {
        let file = self.hold(segments, offset)?;
        let view = parse_at(file, offset).and_then(|view| view.ok_or(Defect::Magic));
        Ok(Found { view: view.map_err(|defect| damage(file, offset, defect))?, file })
    }

    /// Says which record will be read soon. Only one in the segment at hand gains from it.
    pub fn expect(&self, offset: u64, len: usize) {
        self.file.as_ref().inspect(|file| file.prefetch_lines(offset, len));
    }

    #[inline]
    fn hold(&mut self, segments: &Segments, offset: u64) -> Result<&Arc<MappedFile>> {
        // The test is for bytes, not for the range, as the last segment is mapped anew when appends resume.
        let file = match self.file.take() {
            Some(file) if !file.bytes_from(offset).is_empty() => file,
            _ => segments.get(offset).ok_or_else(|| missing(segments, offset))?,
        };
        Ok(self.file.insert(file))
    }
}

pub(super) fn parse_at(file: &MappedFile, offset: u64) -> Result<Option<View<'_>>, Defect> {
    record::parse(file.bytes_from(offset), offset, (file.end() - offset) as usize)
}

pub(super) fn damage(file: &MappedFile, offset: u64, defect: Defect) -> Error {
    let position = offset - file.start();
    Error::damaged(
        file.path(),
        format_args!("at log offset {offset} (byte {position} of the file): {defect}"),
    )
    .at(offset)
}

pub(super) fn missing(segments: &Segments, offset: u64) -> Error {
    let (start, size) = (segments.start(), segments.size());
    if offset < start {
        Error::new(ErrorKind::NotFound, format!("log offset {offset} has expired; the log starts at {start}"))
    } else {
        let what =
            format!("it should hold log offset {offset}, but is missing or does not have {size} bytes");
        Error::damaged(&segments.path(offset), what)
    }
    .at(offset)
}
