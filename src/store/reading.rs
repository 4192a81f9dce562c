//! The store's calls for reading. `read/` does the work.

use std::ops::RangeBounds;

use super::{Store, read};
use crate::{LogOffset, MessageId, Raw, Reader, Record, Result, Scan, Start, Subscription};

impl Store {
    /// A reader of one queue. A queue that has never been written to is empty.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange), with the queue's bounds, for an offset outside them.
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an illegal topic.
    pub fn reader(&self, topic: &str, queue: u32, start: Start) -> Result<Reader> {
        Reader::new(self.source(), topic, queue, start)
    }

    /// Follows all queues of a topic, with those that appear later.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an illegal topic, and for [`Start::At`].
    pub fn subscribe(&self, topic: &str, start: Start) -> Result<Subscription> {
        Subscription::of_topic(self.source(), None, topic, start)
    }

    /// As [`scan`](Self::scan), but it goes on with the records that are appended later.
    ///
    /// # Errors
    /// Those that `scan` yields.
    pub fn subscribe_log(&self, from: LogOffset) -> Result<Subscription> {
        Subscription::of_log(self.source(), from.0)
    }

    /// The record that starts at `offset`.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if no record starts there, and [`Damaged`](crate::ErrorKind::Damaged) if one
    /// should, but cannot be read.
    pub fn read(&self, offset: LogOffset) -> Result<Record> {
        read::read(self.source(), offset.0)
    }

    /// The records from `from`, where one starts, to the log's present end. It never skips a message.
    ///
    /// It yields [`OutOfRange`](crate::ErrorKind::OutOfRange), with [`Error::log_bounds`](crate::Error::log_bounds), if
    /// `from` has expired or lies beyond the end, or if retention overtakes the scan. The end of a deleted segment's
    /// last record counts as expired too. It yields [`NotFound`](crate::ErrorKind::NotFound) if `from` lies inside a record.
    pub fn scan(&self, from: LogOffset) -> Scan {
        Scan::new(self.source(), Some(from.0))
    }

    /// As [`scan`](Self::scan), from the first record that retention has left.
    pub fn scan_all(&self) -> Scan {
        Scan::new(self.source(), None)
    }

    /// The log's bytes from `from`, where an append starts, as far as readers may see. It stops after the append that
    /// brings it to `max_len` bytes. They include the store's own records, so a [`Replica`](crate::Replica) that
    /// appends them gets the positions, producers' numbers and timed messages too.
    ///
    /// # Errors
    /// Those that [`scan`](Self::scan) yields. `from` also counts as expired if thinning has removed state records after it.
    pub fn read_raw(&self, from: LogOffset, max_len: usize) -> Result<Raw> {
        let source = self.source();
        let end = source.visible_end()?;
        let raw = source.state().read_raw(from.0, end, max_len)?;
        if raw.bytes.is_empty() {
            source.check_end()?;
        }
        Ok(raw)
    }

    /// The first `limit` messages of a topic that have exactly this key, or this `UNIQ_KEY` property, and
    /// whose store time lies in `store_ms`. They come oldest first, and the search stops at the last.
    ///
    /// As in RocketMQ, prepared messages are found too, except in a compacted topic; [`Record::transaction`] tells them apart.
    ///
    /// # Errors
    /// [`Damaged`](crate::ErrorKind::Damaged) if a record that may match cannot be read.
    pub fn find(
        &self,
        topic: &str,
        key: &str,
        store_ms: impl RangeBounds<i64>,
        limit: usize,
    ) -> Result<Vec<Record>> {
        read::find_by_key(self.source(), topic, key, store_ms, limit)
    }

    /// As [`find`](Self::find), but the last `limit` such messages, newest first.
    ///
    /// # Errors
    /// As `find`.
    pub fn find_newest(
        &self,
        topic: &str,
        key: &str,
        store_ms: impl RangeBounds<i64>,
        limit: usize,
    ) -> Result<Vec<Record>> {
        read::find_newest(self.source(), topic, key, store_ms, limit, |_| true)
    }

    /// The message that has this id.
    ///
    /// # Errors
    /// As [`read`](Self::read). An id with another store's address is not found.
    pub fn find_id(&self, id: MessageId) -> Result<Record> {
        read::find_by_id(self.source(), id)
    }

    /// The prepared messages that no acknowledged record has decided, oldest first.
    ///
    /// # Errors
    /// [`Damaged`](crate::ErrorKind::Damaged) if one cannot be read.
    pub fn undecided(&self) -> Result<Vec<Record>> {
        read::undecided(self.source())
    }
}
