//! Looking messages up by key and by id.

use std::ops::RangeBounds;

use super::Store;
use crate::format::index::key_hash;
use crate::format::properties::Lookup;
use crate::log::Cursor;
use crate::{Error, ErrorKind, LogOffset, MessageId, Record, Result, Transaction};

impl Store {
    /// The first `limit` messages of a topic that have exactly this key, or this `UNIQ_KEY` property, and
    /// whose store time lies in `store_ms`. They come oldest first.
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
        let mut cursor = Cursor::default();
        let indexed = self.0.derived.candidates(key_hash(topic, key)).and_then(|offsets| {
            offsets
                .into_iter()
                .map(|offset| cursor.at(&self.0.log.segments, offset)?.record())
                .filter(wanted)
                .take(limit)
                .collect()
        });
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
