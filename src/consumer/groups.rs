//! Named consumer groups, whose positions survive a crash.

use crate::store::{Reader, Start, Store};
use crate::{GroupPosition, QueueOffset, Result};

impl Store {
    /// A reader that goes on where the group last saved its position in this queue, or else at `start`.
    ///
    /// If retention has overtaken the group, the reader begins at the first message left, with a warning.
    /// [`group_reader_strict`](Self::group_reader_strict) gives an error instead.
    ///
    /// # Errors
    /// As [`reader`](Self::reader). A group's name follows the rules for a topic's, and may have 255 bytes.
    pub fn group_reader(&self, group: &str, topic: &str, queue: u32, start: Start) -> Result<Reader> {
        let Some(saved) = self.position(group, topic, queue)? else {
            return self.reader(topic, queue, start);
        };
        let mut reader = self.reader(topic, queue, Start::Earliest)?;
        let bounds = reader.bounds()?;
        let position = saved.clamp(bounds.start, bounds.end);
        if position != saved {
            tracing::warn!(
                "group {group} was at offset {saved} of queue {topic}/{queue}, which is gone; it goes on at {position}"
            );
        }
        reader.seek(Start::At(position))?;
        Ok(reader)
    }

    /// As [`group_reader`](Self::group_reader), but it never skips a message.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange), with the queue's bounds, if the saved position has expired.
    /// To go on from there, save a position within them. Otherwise as `group_reader`.
    pub fn group_reader_strict(&self, group: &str, topic: &str, queue: u32, start: Start) -> Result<Reader> {
        let saved = self.position(group, topic, queue)?;
        self.reader(topic, queue, saved.map_or(start, Start::At))
    }

    /// The position that the group last saved in this queue.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an illegal name, or an I/O error.
    pub fn position(&self, group: &str, topic: &str, queue: u32) -> Result<Option<QueueOffset>> {
        Ok(self.0.positions.load(group, topic, queue)?.map(QueueOffset))
    }

    /// Durably saves the offset of the next message for the group to read: a [`Reader::position`].
    ///
    /// This is the one change that a read-only store can make. It takes a sync, so save after a batch.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange) for a position beyond the queue's end, from which the group
    /// would skip messages. Otherwise as [`position`](Self::position).
    pub fn save_position(&self, group: &str, topic: &str, queue: u32, position: QueueOffset) -> Result<()> {
        let offsets = &self.0.log.offsets;
        let mut reader = self.reader(topic, queue, Start::Latest)?;
        if position > reader.position() {
            // The caller may know of messages that are appended and not yet acknowledged.
            offsets.make_durable(offsets.written.get())?;
            reader.seek(Start::At(position))?;
        }
        // A position must not outlive the messages before it, whose offsets a power cut would free for reuse.
        offsets.make_durable(self.0.log.visible().get())?;
        self.0.positions.save(group, topic, queue, position.0)
    }

    /// Every saved position, in order of group, topic and queue.
    ///
    /// # Errors
    /// As [`queues`](Self::queues).
    pub fn positions(&self) -> Result<Vec<GroupPosition>> {
        self.0.catch_up()?;
        let mut positions = self.0.positions.list()?;
        for saved in &mut positions {
            let Some(queue) = self.0.derived.queue(&saved.topic, saved.queue) else { continue };
            let bounds = queue.bounds(self.0.log.segments.start())?;
            saved.lag = bounds.end.saturating_sub(saved.position.0.max(bounds.start));
        }
        Ok(positions)
    }
}
