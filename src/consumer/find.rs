//! Looking messages up by key and by id.

use std::ops::{Bound, ControlFlow, RangeBounds, RangeInclusive};

use crate::derived::index::Query;
use crate::format::index::key_hash;
use crate::format::properties::Lookup;
use crate::log::Cursor;
use crate::store::Store;
use crate::{Error, ErrorKind, LogOffset, MessageId, Record, Result, Transaction};

impl Store {
    /// The first `limit` messages of a topic that have exactly this key, or this `UNIQ_KEY` property, and
    /// whose store time lies in `store_ms`. They come oldest first, and the search stops at the last.
    ///
    /// As in RocketMQ, prepared messages are found too; [`Record::transaction`] tells them apart.
    ///
    /// # Errors
    /// [`Damaged`](ErrorKind::Damaged) if a record that may match cannot be read.
    pub fn find(
        &self,
        topic: &str,
        key: &str,
        store_ms: impl RangeBounds<i64>,
        limit: usize,
    ) -> Result<Vec<Record>> {
        self.0.catch_up()?;
        self.0.damage().map_or(Ok(()), Err)?;
        let wanted = |record: &Result<Record>| match record {
            Ok(record) => {
                record.topic() == topic
                    && store_ms.contains(&record.store_ms())
                    && !matches!(record.transaction(), Transaction::RolledBack(_))
                    && Lookup::of(record.view().properties()).indexed_keys().any(|has| has == key)
            }
            // It expired meanwhile.
            Err(error) => error.kind() != ErrorKind::NotFound,
        };
        if limit == 0 {
            return Ok(Vec::new());
        }
        let mut cursor = Cursor::default();
        let mut found = Vec::new();
        let query = Query { hash: key_hash(topic, key), from: 0, store_ms: enclosing(&store_ms) };
        let searched = self.0.derived.candidates(query, |offset| {
            let record = cursor.at(&self.0.log.segments, offset).and_then(|at| at.record());
            if !wanted(&record) {
                return ControlFlow::Continue(());
            }
            let is_last = record.is_err() || found.len() + 1 >= limit;
            found.push(record);
            if is_last { ControlFlow::Break(()) } else { ControlFlow::Continue(()) }
        });
        let indexed = searched.and_then(|()| found.into_iter().collect::<Result<Vec<Record>>>());
        match indexed {
            // If it is the log that is damaged, the scan says so.
            Err(damage) if damage.kind() == ErrorKind::Damaged => {
                let found: Vec<Record> =
                    self.scan(LogOffset(0)).filter(wanted).take(limit).collect::<Result<_>>()?;
                self.0.derived.suspect(&damage);
                Ok(found)
            }
            indexed => indexed,
        }
    }

    /// The message that has this id.
    ///
    /// # Errors
    /// As [`read`](Self::read). An id with another store's address is not found.
    pub fn find_id(&self, id: MessageId) -> Result<Record> {
        Some(self.read(id.offset())?).filter(|record| record.id() == id).ok_or_else(|| {
            Error::new(ErrorKind::NotFound, format!("the id {id} names another store's address"))
        })
    }
}

/// A closed range that holds all of `times`.
fn enclosing(times: &impl RangeBounds<i64>) -> RangeInclusive<i64> {
    let value = |bound: Bound<&i64>, unbounded: i64| match bound {
        Bound::Included(&time) | Bound::Excluded(&time) => time,
        Bound::Unbounded => unbounded,
    };
    value(times.start_bound(), i64::MIN)..=value(times.end_bound(), i64::MAX)
}
