//! The store's calls for topics: their settings, their deletion and their erasure.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use super::Store;
use super::thinning::Thinner;
use super::write::Batch;
use crate::format::broker_topics::is_system;
use crate::format::record::View;
use crate::format::state::{self, Change};
use crate::format::{names, origin, validate};
use crate::io::Io;
use crate::log::{Cursor, Quarantine};
use crate::sync::deadline_after;
use crate::{Error, ErrorKind, IoBackend, Result, TopicSettings};

/// An erasure that waits for the log's owner looks this often whether it can go on.
const ERASURE_PAUSE: Duration = Duration::from_millis(20);
/// By this time the store has noticed the room that an erasure has made on a full disk.
const ROOM_NOTICED: Duration = Duration::from_secs(3);

impl Store {
    /// Durably replaces a topic's settings. The topic need not exist yet. Its age and compaction apply to the messages that
    /// it has too, and its compression to the later ones.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for settings that make no sense, which change nothing. Otherwise as
    /// [`append`](Self::append).
    pub fn set_topic(&self, topic: &str, settings: TopicSettings) -> Result<()> {
        check_settings(topic, settings)?;
        self.change_durably(Change::TopicSettings { topic, settings })
    }

    /// A topic's settings.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for an illegal topic, or an I/O error from reading a read-only store.
    pub fn topic_settings(&self, topic: &str) -> Result<TopicSettings> {
        names::check_stored_topic(topic)?;
        self.source().end_with_tables()?;
        Ok(self.source().state().topics().settings(topic))
    }

    /// Every topic that has a queue or settings of its own, in order of their names.
    ///
    /// # Errors
    /// As [`queues`](Self::queues).
    pub fn topics(&self) -> Result<Vec<(String, TopicSettings)>> {
        let queues = self.queues()?;
        let defaults = queues.into_iter().map(|queue| (queue.topic, TopicSettings::default()));
        let tables = self.source().state().tables();
        let own = tables.topics.settings().map(|(name, settings)| (name.to_owned(), settings));
        let mut all = BTreeMap::from_iter(defaults);
        all.extend(own);
        Ok(all.into_iter().collect())
    }

    /// Durably deletes a topic: its messages, those that are undecided or wait for their time, its settings, and all positions in it.
    ///
    /// No read shows them again, and their space comes back in the background. If the topic is used again, its queues go on at
    /// their next offsets, so that no offset ever names two messages.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is nothing to delete. Otherwise as [`append`](Self::append).
    pub fn delete_topic(&self, topic: &str) -> Result<()> {
        if !self.begin_deletion(topic)? {
            return Err(Error::no_topic(topic));
        }
        self.record_deletion(topic)
    }

    /// Deletes a topic, and blocks until no file of this store has the bodies, keys or properties of its messages. That covers
    /// their retries and dead letters, and the quarantine. It reads the whole log. Each replica follows in its own time, and
    /// counts the erasure in [`Stats::pending_erasures`](crate::Stats::pending_erasures) until then.
    ///
    /// # Errors
    /// As [`delete_topic`](Self::delete_topic), but a topic that has been deleted before can be erased.
    /// [`Damaged`](ErrorKind::Damaged) and [`NoSpace`](ErrorKind::NoSpace) leave the erasure ordered, and the store keeps trying.
    pub fn erase_topic(&self, topic: &str) -> Result<()> {
        self.discard_copies(topic)?;
        if !self.begin_deletion(topic)? && !self.has_traces_of(topic)? {
            return Err(Error::no_topic(topic));
        }
        // If it has been deleted before, its last copies may have come after that.
        self.record_deletion(topic)?;
        self.order_erasure(topic)?;
        self.await_erasures()
    }

    /// As [`delete_topic`](Self::delete_topic), whether or not the store has anything of it. It does not wait for an erasure.
    #[cfg(feature = "server")]
    pub(crate) fn delete_any_topic(&self, topic: &str, erases: bool) -> Result<()> {
        if erases {
            self.discard_copies(topic)?;
        }
        self.begin_deletion(topic)?;
        self.record_deletion(topic)?;
        if erases { self.order_erasure(topic) } else { Ok(()) }
    }

    /// Discards a topic's undecided and timed messages. Says whether the topic had those, or has anything else.
    fn begin_deletion(&self, topic: &str) -> Result<bool> {
        names::check_stored_topic(topic)?;
        let state = self.writer()?.state();
        self.settle()?;
        let had_unfinished = self.discard_unfinished(|message, _| message.topic() == topic)?;
        let queues = state.topics().get(topic).map_or_else(Vec::new, |it| state.queues_of(topic, &it));
        Ok(had_unfinished
            || queues.iter().any(|queue| queue.exists())
            || state.topics().settings(topic) != TopicSettings::default()
            || state.positions()?.iter().any(|saved| saved.topic == topic))
    }

    /// Carries out the erasures that have been ordered, on the caller's thread.
    fn await_erasures(&self) -> Result<()> {
        let writer = self.writer()?;
        let mut first_refused = None;
        loop {
            match writer.with_thinner(Thinner::erase) {
                Ok(true) => return Ok(()),
                Ok(false) => {}
                Err(error) if error.is_passing() => {}
                Err(error) if error.kind() == ErrorKind::NoSpace => {
                    if first_refused.get_or_insert_with(Instant::now).elapsed() >= ROOM_NOTICED {
                        return Err(error);
                    }
                }
                Err(error) => return Err(error),
            }
            self.source().log().offsets.stopped().wait(1, deadline_after(ERASURE_PAUSE));
        }
    }

    /// Whether a topic that does not exist has ever had a message: one that is deleted, was rolled back, or was cancelled.
    fn has_traces_of(&self, topic: &str) -> Result<bool> {
        if self.source().state().topics().deleted_before(topic) > 0 {
            return Ok(true);
        }
        let log = self.source().log();
        let mut cursor = Cursor::new(log.segments.start());
        while let Some(found) = cursor.next(&log.segments, log.visible().get())? {
            let timed = state::is_state(found.view).then(|| state::waiting_message(found.view)).flatten();
            if origin::topics_of(timed.unwrap_or(found.view)).any(|found| found == topic) {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Cancels the retries of a topic's messages. One that was delivered after the deletion would pass for a new message's.
    fn discard_copies(&self, topic: &str) -> Result<()> {
        names::check_stored_topic(topic)?;
        self.settle()?;
        self.discard_unfinished(|message, _| origin::topics_of(message).any(|found| found == topic)).map(drop)
    }

    /// Has every copy of the log erase a topic that has just been deleted.
    fn order_erasure(&self, topic: &str) -> Result<()> {
        let before = self.source().state().topics().deleted_before(topic);
        self.discard_unfinished(|message, offset| {
            offset < before && origin::topics_of(message).any(|found| found == topic)
        })?;
        // What a recovery has cut off may lie beyond the order's own offset.
        Quarantine::erase_before(&mut Io::new(self.disk().clone(), IoBackend::Syscall)?, u64::MAX)?;
        self.change_durably(Change::TopicErased { topic, before, ordered_at: None })
    }

    fn record_deletion(&self, topic: &str) -> Result<()> {
        self.move_positions_to_log(|_, found| found == topic)?;
        self.change_durably(Change::TopicDeleted { topic, before: None })
    }

    fn change_durably(&self, change: Change<'_>) -> Result<()> {
        self.await_durable([self.append_change(change)?])?;
        // A reader that is under way learns of the change without catching up.
        self.source().catch_up().map(drop)
    }

    /// Rolls back the undecided messages that match, and cancels such timed ones. Says whether there were any. `matches` is
    /// also given the log offset at which a message was appended.
    fn discard_unfinished(&self, matches: impl Fn(View<'_>, u64) -> bool) -> Result<bool> {
        let mut count = 0;
        for prepared in self.undecided()?.iter().filter(|it| matches(it.view(), it.offset().0)) {
            count += unless_gone(self.roll_back(prepared.offset()))?.map_or(0, |_| 1);
        }
        let writer = self.writer()?;
        let state = writer.state();
        let mut from = 0;
        while let Some(timer) = state.next_timer(from) {
            let record = match state.timer_record(timer) {
                // Its topic cannot be told, and it is never delivered.
                Err(error) if error.kind() == ErrorKind::Damaged => None,
                record => unless_gone(record)?,
            };
            let waiting = record.as_ref().and_then(|record| state::waiting_message(record.view()));
            if waiting.is_some_and(|waiting| matches(waiting, timer.id)) {
                writer.appender().write_if_due(Batch::EndTimer(timer, None))?;
                count += 1;
            }
            from = timer.at + 1;
        }
        Ok(count > 0)
    }
}

/// Fails for settings that a topic cannot have.
pub fn check_settings(topic: &str, settings: TopicSettings) -> Result<()> {
    validate::check_topic(topic)?;
    settings.validate()?;
    if is_system(topic) {
        return Err(Error::invalid(format!(
            "{topic} is one of a RocketMQ broker's own topics, and takes no settings"
        )));
    }
    if settings.compact && origin::holds_failures(topic) {
        return Err(Error::invalid(format!(
            "{topic} holds retries or dead letters, which compaction would lose"
        )));
    }
    Ok(())
}

/// `None` for a message that has been decided or moved meanwhile.
fn unless_gone<T>(result: Result<T>) -> Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}
