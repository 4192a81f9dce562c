//! What the server needs of a store beyond the public API.

use std::collections::BTreeMap;
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use super::write::{Batch, Packed};
use super::{Store, read};
use crate::format::state::{self, Change};
use crate::{
    Compression, GroupPosition, Message, MessageId, QueueOffset, Receipt, Record, Result, TopicSettings,
    Transaction,
};

impl Store {
    /// Whether the last append that was held back waited for a segment, and not for a sync or for dispatch.
    pub(crate) fn lacks_segment(&self) -> bool {
        self.writer().is_ok_and(|writer| writer.sequencer().back_pressure().lacks_segment())
    }

    /// How long it takes to get the append lock now.
    pub(crate) fn wait_for_append_lock(&self) -> Result<Duration> {
        let began = Instant::now();
        self.writer()?.sequencer().own_end();
        Ok(began.elapsed())
    }

    /// The ids of the messages of a batch that has this receipt.
    pub(crate) fn ids_of(&self, messages: &[Message<'_>], receipt: &Receipt) -> Result<Vec<MessageId>> {
        let sequencer = self.writer()?.sequencer();
        // The topic's setting may have changed since. Packing gives the same bytes each time, so the end tells which it had.
        let current = messages.first().map(|first| self.settings_now(first.topic).compress);
        for &compression in current.iter().chain(Compression::ALL) {
            let packed = Packed::with(messages, |_| compression);
            let mut ids = Vec::new();
            let mut offset = receipt.offset.0;
            for (count, message) in (1..).zip(&*packed.apply(messages)) {
                ids.push(MessageId::new(sequencer.store_host(), offset));
                offset += sequencer.record_len(message, count < messages.len());
            }
            if offset == receipt.end.0 {
                return Ok(ids);
            }
        }
        Ok(vec![receipt.id])
    }

    /// As [`find_newest`](Self::find_newest), without the prepared messages.
    pub(crate) fn find_delivered(
        &self,
        topic: &str,
        key: &str,
        store_ms: RangeInclusive<i64>,
        limit: usize,
    ) -> Result<Vec<Record>> {
        let is_kept = |record: &Record| record.transaction() != Transaction::Prepared;
        read::find_newest(self.source(), topic, key, store_ms, limit, is_kept)
    }

    /// A topic's settings, as far as they have been applied. It never waits.
    pub(crate) fn settings_now(&self, topic: &str) -> TopicSettings {
        self.source().state().topics().settings(topic)
    }

    /// Whether the topic has ever been deleted. It never waits.
    pub(crate) fn was_deleted(&self, topic: &str) -> bool {
        self.source().state().topics().deleted_before(topic) > 0
    }

    /// The positions that these groups have saved in these topics through the log. Their lag is left at 0.
    pub(crate) fn positions_in_log(
        &self,
        groups_and_topics: &[(String, String)],
    ) -> Result<Vec<GroupPosition>> {
        self.source().end_with_tables()?;
        let tables = self.source().state().tables();
        let mut found = Vec::new();
        for (group, topic) in groups_and_topics {
            for (&queue, saved) in tables.positions.of_topic(group, topic) {
                let position = QueueOffset(saved.position);
                found.push(GroupPosition {
                    group: group.clone(),
                    topic: topic.clone(),
                    queue,
                    position,
                    lag: 0,
                });
            }
        }
        Ok(found)
    }

    /// The server's settings that are in the log.
    pub(crate) fn settings(&self) -> Result<BTreeMap<String, Vec<u8>>> {
        let source = self.source();
        source.end_with_tables()?;
        let tables = source.state().tables();
        Ok(tables.settings().map(|(key, value)| (key.to_owned(), value.to_vec())).collect())
    }

    /// Durably changes settings, in order and in as few records as they fit. An empty value removes one.
    pub(crate) fn save_settings<'a>(&self, changes: impl Iterator<Item = (&'a str, &'a [u8])>) -> Result<()> {
        let changes: Vec<Change<'_>> = changes.map(|(key, value)| Change::Setting { key, value }).collect();
        let len_of = |change: &Change<'_>| state::encode(std::slice::from_ref(change)).len();
        let parts = self.writer()?.appender().split_to_fit(&changes, len_of);
        // A later part must not be kept if an earlier one is lost.
        parts.into_iter().try_for_each(|part| self.await_durable([self.write(Batch::Changes(part))?]))
    }

    /// The tag code in a record's queue entry. For a broker's delayed message, it is the time of delivery.
    pub(crate) fn tag_code(&self, record: &Record) -> Result<Option<i64>> {
        let Some(queue) = self.source().state().queue(record.topic(), record.queue()) else {
            return Ok(None);
        };
        Ok(queue.entries(record.queue_offset().0, 1)?.first().map(|entry| entry.code))
    }
}
