//! Named consumer groups, whose positions survive a crash.

use std::sync::Arc;

use super::{Reader, Source, Start, live_offsets};
use crate::format::names;
use crate::state::FilePosition;
use crate::{GroupPosition, Position, QueueOffset, Result};

/// The groups of one store.
#[derive(Clone, Copy, Debug)]
pub struct Groups<'a> {
    pub source: &'a Arc<Source>,
}

impl Groups<'_> {
    /// A reader at exactly the group's position.
    pub fn reader(self, group: &str, topic: &str, queue: u32, start: Start) -> Result<Reader> {
        let saved = self.position(group, topic, queue)?;
        Reader::new(self.source, topic, queue, saved.map_or(start, Start::At))
    }

    pub fn position(self, group: &str, topic: &str, queue: u32) -> Result<Option<QueueOffset>> {
        self.source.end_with_tables()?;
        Ok(self.source.state().position(group, topic, queue)?.map(QueueOffset))
    }

    /// Fails unless a position has legal names, is not past its queue's end, and meets its condition.
    fn check(self, position: Position<'_>) -> Result<()> {
        let Position { group, topic, queue, offset, .. } = position;
        names::check_position(group, topic, queue)?;
        let mut reader = Reader::new(self.source, topic, queue, Start::Latest)?;
        if offset > reader.position() {
            reader.seek(Start::At(offset))?;
        }
        if position.expected.is_some() {
            position.check_expected(self.source.state().position(group, topic, queue)?, false)?;
        }
        Ok(())
    }

    /// Durably saves positions without the log, each in files of its own. It checks them all first.
    pub fn save_in_files(self, positions: &[Position<'_>]) -> Result<()> {
        let log = self.source.log();
        // These positions must count as later than any in the log. If the sync fails, those are never shown.
        let _ = log.offsets.flush_to(u64::MAX);
        positions.iter().try_for_each(|&position| self.check(position))?;
        let seen = log.visible().get();
        // The messages before a position must be durable first. Otherwise a power cut could free their offsets
        // for new messages, which the group would then skip.
        log.offsets.flush_to(seen)?;
        for position @ &Position { group, topic, queue, offset, .. } in positions {
            let saved = FilePosition { position: offset.0, seen };
            self.source.state().position_files().save(group, topic, queue, saved)?;
            position.note_accepted();
        }
        Ok(())
    }

    /// Every saved position, with its lag.
    pub fn list(self) -> Result<Vec<GroupPosition>> {
        self.source.catch_up()?;
        let mut positions = self.source.state().positions()?;
        for saved in &mut positions {
            let Some(queue) = self.source.state().queue(&saved.topic, saved.queue) else { continue };
            let bounds = live_offsets(self.source.state(), &queue)?;
            saved.lag = bounds.end.saturating_sub(saved.position.0.max(bounds.start));
        }
        Ok(positions)
    }
}
