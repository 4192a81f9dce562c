//! What the server needs of a store beyond the public API.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;

use super::Store;
use crate::format::state::Change;
use crate::io::Disk;
use crate::{LogOffset, Message, MessageId, Options, Record, Result, consumer};

impl Store {
    /// The store's directory, where the server keeps files of its own.
    pub(crate) fn disk(&self) -> &Disk {
        &self.0.disk
    }

    /// The options that the store was opened with.
    pub(crate) fn options(&self) -> &Options {
        &self.0.options
    }

    /// Whether the last append that was held back waited for a segment, and not for a sync or for dispatch.
    pub(crate) fn lacks_segment(&self) -> bool {
        self.writer().is_ok_and(|writer| writer.sequencer().back_pressure().lacks_segment())
    }

    /// The ids of the messages of a batch that was appended at `first`.
    pub(crate) fn ids_of(&self, messages: &[Message<'_>], first: LogOffset) -> Result<Vec<MessageId>> {
        let writer = self.writer()?;
        let sequencer = writer.sequencer();
        let mut offset = first.0;
        let ids = messages.iter().map(|message| {
            let id = MessageId::new(sequencer.store_host(), offset);
            offset += sequencer.record_len(message, true);
            id
        });
        Ok(ids.collect())
    }

    /// The last `limit` messages that [`find`](Self::find) would give, newest first, without the prepared ones.
    pub(crate) fn find_newest(
        &self,
        topic: &str,
        key: &str,
        store_ms: RangeInclusive<i64>,
        limit: usize,
    ) -> Result<Vec<Record>> {
        consumer::find_newest(&self.source(), topic, key, store_ms, limit)
    }

    /// Whether the topic has ever been deleted. It never waits.
    pub(crate) fn was_deleted(&self, topic: &str) -> bool {
        self.source().derived().topics().deleted_before(topic) > 0
    }

    /// The server's settings that are in the log.
    pub(crate) fn settings(&self) -> BTreeMap<String, Vec<u8>> {
        let source = self.source();
        let tables = source.derived().tables();
        tables.settings().map(|(key, value)| (key.to_owned(), value.to_vec())).collect()
    }

    /// Durably changes settings, in order. An empty value removes one.
    pub(crate) fn save_settings<'a>(&self, changes: impl Iterator<Item = (&'a str, &'a [u8])>) -> Result<()> {
        let writer = self.writer()?;
        let appender = writer.appender();
        for (key, value) in changes {
            drop(appender.blocking(|it| it.table_writer().try_change(Change::Setting { key, value }))?);
        }
        let offsets = &writer.derived().log().offsets;
        offsets.flush_to(offsets.written().get())
    }

    /// The tag code in a record's queue entry. For a broker's delayed message, it is the time of delivery.
    pub(crate) fn tag_code(&self, record: &Record) -> Result<Option<i64>> {
        let Some(queue) = self.source().derived().queue(record.topic(), record.queue()) else {
            return Ok(None);
        };
        Ok(queue.entries(record.queue_offset().0, 1)?.first().map(|entry| entry.code))
    }
}
