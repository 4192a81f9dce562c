//! Reading the whole log in order.

use std::sync::Arc;

use super::Source;
use crate::log::{self, Cursor};
use crate::{Error, ErrorKind, Record, Result};

/// The records of the log, in order. From [`Store::scan`](crate::Store::scan) or
/// [`Store::scan_all`](crate::Store::scan_all).
///
/// It yields prepared and rolled-back records too, but no timed message that is still waiting. After an error it ends.
#[derive(Debug)]
pub struct Scan {
    source: Arc<Source>,
    cursor: Cursor,
    /// Where it ends, or why it cannot begin.
    end: Result<u64>,
    /// True while a scan of all that is left has read nothing, so that retention cannot overtake it.
    follows_start: bool,
    done: bool,
}

impl Scan {
    /// Without an offset, it begins at the first record left.
    pub(crate) fn new(source: &Arc<Source>, from: Option<u64>) -> Self {
        let cursor = Cursor::new(from.unwrap_or(0));
        let follows_start = from.is_none();
        let mut scan = Self { source: Arc::clone(source), cursor, end: Ok(0), follows_start, done: false };
        scan.end = scan.begin().map_err(|error| scan.explain(error));
        scan
    }

    /// Fails now if the scan cannot begin.
    pub(super) fn checked(self) -> Result<Self> {
        self.end.clone().map(|_| self)
    }

    /// Checks where the scan starts, and returns where it ends.
    fn begin(&self) -> Result<u64> {
        let source = &*self.source;
        let end = source.end_with_tables()?;
        if self.cursor.offset > source.log().offsets.written().get() {
            return Err(source.damage().unwrap_or_else(|| self.out_of_range()));
        }
        if self.cursor.offset < end && !self.follows_start {
            log::check_start(&source.log().segments, self.cursor.offset)?;
        }
        Ok(end)
    }

    fn step(&mut self) -> Result<Option<Record>> {
        let end = self.end.clone()?;
        let source = &*self.source;
        if std::mem::take(&mut self.follows_start) {
            self.cursor.offset = source.log().segments.start();
        }
        while let Some(found) = self.cursor.next(&source.log().segments, end)? {
            let record = found.record()?;
            if source.state().is_visible(found.view) {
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
        self.end = Ok(self.source.end_with_tables()?);
        self.step().map_err(|error| self.explain(error))
    }

    /// An offset that has expired is out of range.
    fn explain(&self, error: Error) -> Error {
        let has_expired = self.cursor.offset < self.source.log().segments.start();
        if has_expired && error.kind() == ErrorKind::NotFound { self.out_of_range() } else { error }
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
