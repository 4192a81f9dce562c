//! The store's calls for reading. `consumer` does the work.

use std::ops::RangeBounds;

use super::Store;
use crate::consumer::{self, Groups};
use crate::{GroupPosition, LogOffset, MessageId, QueueOffset, Reader, Record, Result, Scan, Start};

impl Store {
    /// A reader of one queue. A queue that has never been written to is empty.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange), with the queue's bounds, for an offset outside them.
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an illegal topic.
    pub fn reader(&self, topic: &str, queue: u32, start: Start) -> Result<Reader> {
        Reader::new(&self.0.source, topic, queue, start)
    }

    /// The record that starts at `offset`.
    ///
    /// # Errors
    /// [`NotFound`](crate::ErrorKind::NotFound) if no record starts there, and [`Damaged`](crate::ErrorKind::Damaged) if one
    /// should, but cannot be read.
    pub fn read(&self, offset: LogOffset) -> Result<Record> {
        consumer::read(&self.0.source, offset.0)
    }

    /// The records from `from`, where one starts, to the log's present end. It never skips a message.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange), with [`Error::log_bounds`](crate::Error::log_bounds), if `from` has expired or lies beyond
    /// the end. The scan itself gives that if retention overtakes it. [`NotFound`](crate::ErrorKind::NotFound) if
    /// `from` lies inside a record.
    pub fn scan_strict(&self, from: LogOffset) -> Result<Scan> {
        Scan::strict(&self.0.source, from.0)
    }

    /// As [`scan_strict`](Self::scan_strict), but an offset that has expired, such as 0, stands for the first
    /// record left, and one beyond the end gives no records.
    pub fn scan(&self, from: LogOffset) -> Scan {
        Scan::new(&self.0.source, from.0)
    }

    /// The first `limit` messages of a topic that have exactly this key, or this `UNIQ_KEY` property, and
    /// whose store time lies in `store_ms`. They come oldest first, and the search stops at the last.
    ///
    /// As in RocketMQ, prepared messages are found too; [`Record::transaction`] tells them apart.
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
        consumer::find_by_key(&self.0.source, topic, key, store_ms, limit)
    }

    /// The message that has this id.
    ///
    /// # Errors
    /// As [`read`](Self::read). An id with another store's address is not found.
    pub fn find_id(&self, id: MessageId) -> Result<Record> {
        consumer::find_by_id(&self.0.source, id)
    }

    /// The prepared messages that no acknowledged record has decided, oldest first.
    ///
    /// # Errors
    /// [`Damaged`](crate::ErrorKind::Damaged) if one cannot be read.
    pub fn undecided(&self) -> Result<Vec<Record>> {
        consumer::undecided(&self.0.source)
    }

    /// As [`group_reader`](Self::group_reader), but it never skips a message.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange), with the queue's bounds, if the saved position has expired.
    /// To go on from there, save a position within them. Otherwise as `group_reader`.
    pub fn group_reader_strict(&self, group: &str, topic: &str, queue: u32, start: Start) -> Result<Reader> {
        self.groups().strict_reader(group, topic, queue, start)
    }

    /// A reader that goes on where the group last saved its position in this queue, or else at `start`.
    ///
    /// If retention has overtaken the group, the reader begins at the first message left, with a warning.
    /// [`group_reader_strict`](Self::group_reader_strict) gives an error instead.
    ///
    /// # Errors
    /// As [`reader`](Self::reader). A group's name follows the rules for a topic's, and may have 255 bytes.
    pub fn group_reader(&self, group: &str, topic: &str, queue: u32, start: Start) -> Result<Reader> {
        self.groups().reader(group, topic, queue, start)
    }

    /// The position that the group last saved in this queue.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an illegal name, or an I/O error.
    pub fn position(&self, group: &str, topic: &str, queue: u32) -> Result<Option<QueueOffset>> {
        self.groups().position(group, topic, queue)
    }

    /// Durably saves the offset of the next message for the group to read: a [`Reader::position`].
    ///
    /// This is the one change that a read-only store can make. It takes a sync, so save after a batch.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange) for a position beyond the queue's end, from which the group
    /// would skip messages. Otherwise as [`position`](Self::position).
    pub fn save_position(&self, group: &str, topic: &str, queue: u32, position: QueueOffset) -> Result<()> {
        self.groups().save(group, topic, queue, position)
    }

    /// Every saved position, in order of group, topic and queue.
    ///
    /// # Errors
    /// As [`queues`](Self::queues).
    pub fn positions(&self) -> Result<Vec<GroupPosition>> {
        self.groups().list()
    }

    pub(super) fn groups(&self) -> Groups<'_> {
        Groups { source: &self.0.source, positions: &self.0.positions }
    }
}
