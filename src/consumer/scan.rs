//! Reading the whole log in order.

use std::sync::Arc;

use super::Source;
use crate::log::{self, Cursor};
use crate::{Error, ErrorKind, Record, Result};

/// The records of the log, in order.
/// From [`Store::scan_strict`](crate::Store::scan_strict) or [`Store::scan`](crate::Store::scan).
///
/// It yields prepared and rolled-back records too, but no timed message that is still waiting. After an error it ends.
#[derive(Debug)]
pub struct Scan {
    source: Arc<Source>,
    cursor: Cursor,
    /// Fixed when a strict scan is made, and otherwise by the first call of `next`.
    end: Option<u64>,
    /// Whether an offset outside the log is an error. Otherwise an expired one means the log's start.
    strict: bool,
    done: bool,
}

impl Scan {
    pub(crate) fn new(source: &Arc<Source>, from: u64) -> Self {
        Self { source: Arc::clone(source), cursor: Cursor::new(from), end: None, strict: false, done: false }
    }

    pub(crate) fn strict(source: &Arc<Source>, from: u64) -> Result<Self> {
        let mut scan = Self { strict: true, ..Self::new(source, from) };
        match scan.begin() {
            Ok(_) => Ok(scan),
            Err(error) => Err(scan.explain(error)),
        }
    }

    /// Checks where the scan starts, and returns where it ends.
    fn begin(&mut self) -> Result<u64> {
        let source = &*self.source;
        let end = source.end_with_deletions()?;
        let start = source.log().segments.start();
        if !self.strict {
            self.cursor.offset = self.cursor.offset.max(start);
        } else if self.cursor.offset > source.log().offsets.written().get() {
            return Err(source.damage().unwrap_or_else(|| self.out_of_range()));
        }
        if self.cursor.offset < end {
            log::check_start(&source.log().segments, self.cursor.offset)?;
        }
        self.end = Some(end);
        Ok(end)
    }

    fn step(&mut self) -> Result<Option<Record>> {
        let end = match self.end {
            Some(end) => end,
            None => self.begin()?,
        };
        let source = &*self.source;
        while let Some(found) = self.cursor.next(&source.log().segments, end)? {
            let record = found.record()?;
            if source.derived().topics().is_visible(found.view) {
                return Ok(Some(record));
            }
        }
        source.damage().map_or(Ok(None), Err)
    }

    /// The next record, which may have been appended since the scan began. After `None`, more can come.
    pub(super) fn next_or_later(&mut self) -> Result<Option<Record>> {
        if let Some(record) = self.step().map_err(|error| self.explain(error))? {
            return Ok(Some(record));
        }
        self.end = Some(self.source.end_with_deletions()?);
        self.step().map_err(|error| self.explain(error))
    }

    /// Goes on in the store that has taken this one's place.
    pub(super) fn move_to(&mut self, source: &Arc<Source>) {
        *self = Self { strict: self.strict, ..Self::new(source, self.cursor.offset) };
    }

    /// A strict scan reports an offset that has expired as out of range.
    fn explain(&self, error: Error) -> Error {
        let has_expired = self.cursor.offset < self.source.log().segments.start();
        if self.strict && has_expired && error.kind() == ErrorKind::NotFound {
            self.out_of_range()
        } else {
            error
        }
    }

    fn out_of_range(&self) -> Error {
        let log = self.source.log();
        Error::outside_log(self.cursor.offset, log.segments.start()..log.visible().get())
    }
}

impl Iterator for Scan {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        if self.done {
            return None;
        }
        let item = self.step().map_err(|error| self.explain(error)).transpose();
        self.done = !matches!(item, Some(Ok(_)));
        item
    }
}
