//! Reading the whole log in order.

use super::Store;
use crate::log::Cursor;
use crate::{Record, Result};

/// The records of the log, in order. From [`Store::scan`].
///
/// It yields prepared and rolled-back records too. After an error it ends.
#[derive(Debug)]
pub struct Scan {
    store: Store,
    cursor: Cursor,
    /// Fixed by the first call of `next`.
    end: Option<u64>,
    done: bool,
}

impl Scan {
    pub(super) fn new(store: Store, from: u64) -> Self {
        Self { store, cursor: Cursor::new(from), end: None, done: false }
    }

    fn step(&mut self) -> Result<Option<Record>> {
        let inner = &*self.store.0;
        let end = match self.end {
            Some(end) => end,
            None => {
                let end = inner.visible_end()?;
                self.cursor.offset = self.cursor.offset.max(inner.log.segments.start());
                *self.end.insert(end)
            }
        };
        while let Some(found) = self.cursor.next(&inner.log.segments, end)? {
            let record = found.record()?;
            if !found.view.is_filler() {
                return Ok(Some(record));
            }
        }
        inner.damage().map_or(Ok(None), Err)
    }
}

impl Iterator for Scan {
    type Item = Result<Record>;

    fn next(&mut self) -> Option<Self::Item> {
        let item = if self.done { None } else { self.step().transpose() };
        self.done = !matches!(item, Some(Ok(_)));
        item
    }
}
