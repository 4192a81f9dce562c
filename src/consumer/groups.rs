//! Named consumer groups, whose positions survive a crash.

use std::sync::Arc;

use super::{Reader, Source, Start};
use crate::derived::Positions;
use crate::{GroupPosition, QueueOffset, Result};

/// The groups of one store.
#[derive(Clone, Copy, Debug)]
pub struct Groups<'a> {
    pub source: &'a Arc<Source>,
    pub positions: &'a Positions,
}

impl Groups<'_> {
    /// A reader at the group's position, or at the nearest offset that the queue still holds.
    pub fn reader(self, group: &str, topic: &str, queue: u32, start: Start) -> Result<Reader> {
        let Some(saved) = self.position(group, topic, queue)? else {
            return Reader::new(self.source, topic, queue, start);
        };
        let mut reader = Reader::new(self.source, topic, queue, Start::Earliest)?;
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

    /// A reader at exactly the group's position.
    pub fn strict_reader(self, group: &str, topic: &str, queue: u32, start: Start) -> Result<Reader> {
        let saved = self.position(group, topic, queue)?;
        Reader::new(self.source, topic, queue, saved.map_or(start, Start::At))
    }

    pub fn position(self, group: &str, topic: &str, queue: u32) -> Result<Option<QueueOffset>> {
        Ok(self.positions.load(group, topic, queue)?.map(QueueOffset))
    }

    /// Durably saves the group's position, which must not be past the queue's end.
    pub fn save(self, group: &str, topic: &str, queue: u32, position: QueueOffset) -> Result<()> {
        let log = self.source.log();
        let mut reader = Reader::new(self.source, topic, queue, Start::Latest)?;
        if position > reader.position() {
            // The caller may know of messages that are appended and not yet acknowledged.
            log.offsets.flush_to(log.offsets.written().get())?;
            reader.seek(Start::At(position))?;
        }
        // The messages before the position must be durable first. Otherwise a power cut could free their offsets
        // for new messages, which the group would then skip.
        log.offsets.flush_to(log.visible().get())?;
        self.positions.save(group, topic, queue, position.0)
    }

    /// Every saved position, with its lag.
    pub fn list(self) -> Result<Vec<GroupPosition>> {
        self.source.catch_up()?;
        let mut positions = self.positions.list()?;
        for saved in &mut positions {
            let Some(queue) = self.source.derived().queue(&saved.topic, saved.queue) else { continue };
            let bounds = queue.bounds(self.source.log().segments.start())?;
            saved.lag = bounds.end.saturating_sub(saved.position.0.max(bounds.start));
        }
        Ok(positions)
    }
}
