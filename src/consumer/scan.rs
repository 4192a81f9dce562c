//! Reading the whole log in order.

use crate::log::{self, Cursor};
use crate::store::Store;
use crate::{Error, ErrorKind, Record, Result};

/// The records of the log, in order. From [`Store::scan_strict`] or [`Store::scan`].
///
/// It yields prepared and rolled-back records too. After an error it ends.
#[derive(Debug)]
pub struct Scan {
    store: Store,
    cursor: Cursor,
    /// Fixed when a strict scan is made, and otherwise by the first call of `next`.
    end: Option<u64>,
    strict: bool,
    done: bool,
}

impl Scan {
    pub(crate) fn new(store: Store, from: u64) -> Self {
        Self { store, cursor: Cursor::new(from), end: None, strict: false, done: false }
    }

    pub(crate) fn strict(store: Store, from: u64) -> Result<Self> {
        let mut scan = Self { strict: true, ..Self::new(store, from) };
        match scan.begin() {
            Ok(_) => Ok(scan),
            Err(error) => Err(scan.explain(error)),
        }
    }

    /// Checks where the scan starts, and returns where it ends.
    fn begin(&mut self) -> Result<u64> {
        let inner = &*self.store.0;
        let end = inner.visible_end()?;
        let start = inner.log.segments.start();
        if !self.strict {
            self.cursor.offset = self.cursor.offset.max(start);
        } else if self.cursor.offset > inner.log.offsets.written.get() {
            return Err(inner.damage().unwrap_or_else(|| self.out_of_range()));
        }
        if self.cursor.offset < end {
            log::check_start(&inner.log.segments, self.cursor.offset)?;
        }
        self.end = Some(end);
        Ok(end)
    }

    fn step(&mut self) -> Result<Option<Record>> {
        let end = self.end.map_or_else(|| self.begin(), Ok)?;
        let inner = &*self.store.0;
        while let Some(found) = self.cursor.next(&inner.log.segments, end)? {
            let record = found.record()?;
            if !found.view.is_filler() {
                return Ok(Some(record));
            }
        }
        inner.damage().map_or(Ok(None), Err)
    }

    /// A strict scan reports an offset that has expired as out of range.
    fn explain(&self, error: Error) -> Error {
        let has_expired = self.cursor.offset < self.store.0.log.segments.start();
        if self.strict && has_expired && error.kind() == ErrorKind::NotFound {
            self.out_of_range()
        } else {
            error
        }
    }

    fn out_of_range(&self) -> Error {
        let log = &self.store.0.log;
        Error::outside_log(self.cursor.offset, log.segments.start()..log.visible().get())
    }
}

impl Iterator for Scan {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        let item =
            if self.done { None } else { self.step().map_err(|error| self.explain(error)).transpose() };
        self.done = !matches!(item, Some(Ok(_)));
        item
    }
}
