//! A stored message, read in place.

use std::fmt;
use std::net::SocketAddr;
use std::sync::Arc;

use crate::format::properties::{self, KEYS, TAGS};
use crate::format::record::{Layout, View};
use crate::mapped::MappedFile;
use crate::{LogOffset, Message, MessageId, QueueOffset, Transaction};

/// A message in the log, whose checksum has been verified.
///
/// Its parts are borrowed from the mapped segment. The record keeps that mapping alive, also after the
/// segment is deleted or the store closed, so the segment's disk space returns only when it is dropped.
#[derive(Clone)]
pub struct Record {
    file: Arc<MappedFile>,
    offset: u64,
    layout: Layout,
}

impl Record {
    /// `view` must be of a record in `file`.
    #[inline]
    pub(crate) fn new(file: &Arc<MappedFile>, view: View<'_>) -> Self {
        Self { file: Arc::clone(file), offset: view.offset(), layout: view.layout() }
    }

    #[inline]
    pub(crate) fn view(&self) -> View<'_> {
        View::new(self.file.bytes_from(self.offset), self.layout)
    }

    /// Where the record starts in the log.
    #[inline]
    pub fn offset(&self) -> LogOffset {
        LogOffset(self.offset)
    }

    /// The whole record as stored, which is also RocketMQ's wire form of it.
    #[inline]
    pub fn as_bytes(&self) -> &[u8] {
        self.view().bytes()
    }

    /// RocketMQ's offset message id.
    pub fn id(&self) -> MessageId {
        MessageId::new(self.store_host(), self.offset)
    }

    /// The topic.
    pub fn topic(&self) -> &str {
        self.view().topic()
    }

    /// The queue within the topic.
    pub fn queue(&self) -> u32 {
        self.view().queue()
    }

    /// The position in the queue. It is 0 for prepared and rolled-back records, which have none.
    #[inline]
    pub fn queue_offset(&self) -> QueueOffset {
        QueueOffset(self.view().queue_offset())
    }

    /// The body as stored. One that the producer compressed is not unpacked.
    #[inline]
    pub fn body(&self) -> &[u8] {
        self.view().body()
    }

    /// The tag, if there is one.
    pub fn tag(&self) -> Option<&str> {
        self.property(TAGS)
    }

    /// The keys, in the order given.
    pub fn keys(&self) -> impl Iterator<Item = &str> {
        properties::split_keys(self.property(KEYS).unwrap_or_default())
    }

    /// The value of one property. If a name was given twice, the last counts.
    pub fn property(&self, name: &str) -> Option<&str> {
        properties::get(self.view().properties(), name)
    }

    /// All properties but the tag, the keys and the store's own bookkeeping, in stored order.
    pub fn properties(&self) -> impl Iterator<Item = (&str, &str)> {
        properties::of_user(self.view().properties())
    }

    /// The application's own number.
    pub fn flag(&self) -> i32 {
        self.view().flag()
    }

    /// RocketMQ's `sysFlag`.
    pub fn sys_flag(&self) -> u32 {
        self.view().sys_flag()
    }

    /// The record's part in a transaction.
    pub fn transaction(&self) -> Transaction {
        self.view().transaction()
    }

    /// When the producer made the message, in Unix milliseconds.
    pub fn born_ms(&self) -> i64 {
        self.view().born_ms()
    }

    /// The producer's address.
    pub fn born_host(&self) -> SocketAddr {
        self.view().born_host()
    }

    /// When the message was appended, in Unix milliseconds. It does not fall, even if the clock does.
    pub fn store_ms(&self) -> i64 {
        self.view().store_ms()
    }

    /// The store's address.
    pub fn store_host(&self) -> SocketAddr {
        self.view().store_host()
    }

    /// A message with this record's content, to append again. It takes no part in a transaction.
    pub fn to_message(&self) -> Message<'_> {
        self.view().to_message()
    }

    /// How often the message has been redelivered.
    pub fn redeliveries(&self) -> i32 {
        self.view().redeliveries()
    }
}

impl fmt::Debug for Record {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Record")
            .field("offset", &self.offset)
            .field("topic", &self.topic())
            .field("queue", &self.queue())
            .field("queue_offset", &self.queue_offset().0)
            .field("body_len", &self.body().len())
            .finish_non_exhaustive()
    }
}
