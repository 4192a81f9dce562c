//! A stored message, read in place.

use std::borrow::Cow;
use std::net::SocketAddr;
use std::sync::{Arc, OnceLock};
use std::{fmt, io};

use crate::format::packing;
use crate::format::properties::{self, KEYS, TAGS};
use crate::format::record::{Layout, View};
use crate::mapped::MappedFile;
use crate::{Error, ErrorKind, LogOffset, Message, MessageId, QueueOffset, Result, Transaction};

/// A message in the log, whose checksum has been verified.
///
/// Its parts are borrowed from the mapped segment. The record keeps that mapping alive, also after the
/// segment is deleted or the store closed, so the segment's disk space returns only when it is dropped.
#[derive(Clone)]
pub struct Record {
    file: Arc<MappedFile>,
    offset: u64,
    layout: Layout,
    /// `None` unless the body is packed. It is unpacked when it is first asked for.
    unpacked: Option<Arc<OnceLock<Option<Vec<u8>>>>>,
}

impl Record {
    /// `view` must be of a record in `file`.
    #[inline]
    pub(crate) fn new(file: &Arc<MappedFile>, view: View<'_>) -> Self {
        let unpacked = packing::is_packed(view.sys_flag()).then(Arc::default);
        Self { file: Arc::clone(file), offset: view.offset(), layout: view.layout(), unpacked }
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

    /// The body. One that its producer or its topic has packed is unpacked, and kept with the record. If that fails, this is the
    /// body as stored, and [`try_body`](Self::try_body) says why.
    #[inline]
    pub fn body(&self) -> &[u8] {
        self.unpacked.as_ref().and_then(|_| self.unpack_once()).unwrap_or(self.stored_body())
    }

    /// As [`body`](Self::body), but it keeps nothing, and fails where that gives up.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if it would exceed the store's
    /// [`max_message_size`](crate::Options::max_message_size()). [`Unsupported`](ErrorKind::Unsupported) if it is marked as
    /// packed, but is in no format that this build can unpack.
    pub fn try_body(&self) -> Result<Cow<'_, [u8]>> {
        if self.unpacked.is_none() {
            return Ok(Cow::Borrowed(self.stored_body()));
        }
        let limit = self.file.max_body() as usize;
        packing::unpack(self.stored_sys_flag(), self.stored_body(), limit).map(Cow::Owned).map_err(|cause| {
            let text = format!("the body at log offset {} cannot be unpacked: {cause}", self.offset);
            let is_too_long = cause.kind() == io::ErrorKind::FileTooLarge;
            Error::new(if is_too_long { ErrorKind::InvalidInput } else { ErrorKind::Unsupported }, text)
                .at(self.offset)
        })
    }

    fn unpack_once(&self) -> Option<&[u8]> {
        self.unpacked.as_ref()?.get_or_init(|| self.try_body().ok().map(Cow::into_owned)).as_deref()
    }

    /// The body as stored, packed or not. [`stored_sys_flag`](Self::stored_sys_flag) says how.
    #[inline]
    pub fn stored_body(&self) -> &[u8] {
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

    /// RocketMQ's `sysFlag`, as it goes with [`body`](Self::body): without the marks of a body that has been unpacked.
    pub fn sys_flag(&self) -> u32 {
        let stored = self.stored_sys_flag();
        self.unpack_once().map_or(stored, |_| packing::plain_flag(stored))
    }

    /// RocketMQ's `sysFlag`, as stored.
    pub fn stored_sys_flag(&self) -> u32 {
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
            .field("body_len", &self.stored_body().len())
            .finish_non_exhaustive()
    }
}
