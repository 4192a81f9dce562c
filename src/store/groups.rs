//! The store's calls for consumer groups and their positions.

use super::{Store, open};
use crate::format::names::{self, MAX_GROUP};
use crate::format::state::Change;
use crate::store::read::Groups;
use crate::{
    Error, ErrorKind, GroupPosition, Position, QueueOffset, Reader, Result, Start, Subscription, Ticket,
};

/// In a state record, a position takes at most this many bytes besides its names.
const POSITION_LEN: usize = 22;

impl Store {
    /// As [`subscribe`](Self::subscribe), from where the group last saved its positions. `start` is for a group that
    /// has none in this topic. Save [`Subscription::positions`] to keep the group's place.
    ///
    /// # Errors
    /// As `subscribe`, also for an illegal group.
    pub fn subscribe_group(&self, group: &str, topic: &str, start: Start) -> Result<Subscription> {
        self.await_group(group)?;
        Subscription::of_topic(self.source(), Some(group), topic, start)
    }

    /// A reader that goes on where the group last saved its position in this queue, or else at `start`.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange), with the queue's bounds, if retention has deleted messages that
    /// the group had not read. To go on, save a position within them. Otherwise as [`reader`](Self::reader). A group's
    /// name follows the rules for a topic's, and may have 255 bytes.
    pub fn group_reader(&self, group: &str, topic: &str, queue: u32, start: Start) -> Result<Reader> {
        self.await_group(group)?;
        Groups { source: self.source() }.reader(group, topic, queue, start)
    }

    /// The position that the group last saved in this queue, of those that are acknowledged.
    ///
    /// # Errors
    /// [`InvalidInput`](crate::ErrorKind::InvalidInput) for an illegal name, or an I/O error.
    pub fn position(&self, group: &str, topic: &str, queue: u32) -> Result<Option<QueueOffset>> {
        Groups { source: self.source() }.position(group, topic, queue)
    }

    /// Durably saves the offset of the next message for the group to read: a [`Reader::position`].
    ///
    /// This is the one change that a read-only store can make. It waits for a sync, so save after a batch.
    ///
    /// # Errors
    /// [`OutOfRange`](crate::ErrorKind::OutOfRange) for a position beyond the queue's end, from which the group
    /// would skip messages. [`Closed`](ErrorKind::Closed) or [`Failed`](ErrorKind::Failed) once the store has stopped.
    /// Otherwise as [`position`](Self::position).
    pub fn save_position(&self, group: &str, topic: &str, queue: u32, position: QueueOffset) -> Result<()> {
        self.save_positions(&[Position::new(group, topic, queue, position)])
    }

    /// As [`save_position`](Self::save_position), for any number of them. In a store that is open for writing they
    /// share one sync with each other and with appends. In a read-only store each takes its own.
    ///
    /// A crash may keep only some. [`append_atomic`](Self::append_atomic) keeps all or none.
    ///
    /// # Errors
    /// As `save_position`, and [`Conflict`](ErrorKind::Conflict) for a [subscription's](Subscription::positions) that
    /// another has moved. If one is refused, none is saved.
    pub fn save_positions(&self, positions: &[Position<'_>]) -> Result<()> {
        match self.append_positions(positions) {
            Ok(tickets) => self.await_durable(tickets),
            Err(error) => self.save_in_files(positions, error),
        }
    }

    /// As [`save_positions`](Self::save_positions), awaited on any executor. Only where that saves them in files, as a
    /// read-only store does, does it block.
    ///
    /// # Errors
    /// As `save_positions`.
    pub async fn save_positions_async(&self, positions: &[Position<'_>]) -> Result<()> {
        let append = async {
            for part in self.parts_of(positions)? {
                let ticket = self.append_atomic_async(&[], part).await?;
                self.source().log().offsets.flush_to_async(ticket.offset().0 + 1).await?;
                ticket.await?;
            }
            Ok(())
        };
        append.await.or_else(|error| self.save_in_files(positions, error))
    }

    /// Saves positions without the log, if the reason why that has refused them allows it.
    fn save_in_files(&self, positions: &[Position<'_>], refusal: Error) -> Result<()> {
        // The log keeps room for positions. Consumers must be able to go on even when that is used up, since only they
        // can let retention make more.
        let reasons = [ErrorKind::ReadOnly, ErrorKind::NoSpace, ErrorKind::SegmentTimeout, ErrorKind::Io];
        // A position in a file would stay on this node.
        if self.is_replica() || !reasons.contains(&refusal.kind()) {
            return Err(refusal);
        }
        let source = self.source();
        if source.has_ended() {
            return Err(source.end_error());
        }
        open::check_is_lone(self.disk())?;
        Groups { source }.save_in_files(positions)
    }

    /// Moves a group in every queue of a topic: to either end, or to a time. Returns the new positions.
    ///
    /// Readers that are open stay where they are, so stop the group's consumers first.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if the topic has no queue, and [`OutOfRange`](ErrorKind::OutOfRange) if an
    /// offset lies outside one. Otherwise as [`save_positions`](Self::save_positions).
    pub fn move_group(&self, group: &str, topic: &str, to: Start) -> Result<Vec<GroupPosition>> {
        names::check_position(group, topic, 0)?;
        let mut moved = Vec::new();
        for queue in self.queues()?.into_iter().filter(|queue| queue.topic == topic) {
            let position = self.reader(topic, queue.queue, to)?.position();
            let lag = queue.max_offset.0.saturating_sub(position.0);
            moved.push(GroupPosition {
                group: group.into(),
                topic: queue.topic,
                queue: queue.queue,
                position,
                lag,
            });
        }
        if moved.is_empty() {
            return Err(Error::no_topic(topic));
        }
        let positions = moved.iter().map(|saved| Position::new(group, topic, saved.queue, saved.position));
        self.save_positions(&Vec::from_iter(positions))?;
        Ok(moved)
    }

    /// Durably deletes all positions of a group.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if it has none. Otherwise as [`append`](Self::append).
    pub fn delete_group(&self, group: &str) -> Result<()> {
        names::check_name("group", group, MAX_GROUP)?;
        let writer = self.writer()?;
        let state = writer.state();
        self.settle()?;
        if !state.positions()?.iter().any(|saved| saved.group == group) {
            return Err(Error::new(ErrorKind::NotFound, format!("there is no group {group}")));
        }
        self.move_positions_to_log(|found, _| found == group)?;
        self.await_durable([self.append_change(Change::GroupDeleted { group })?])
    }

    /// Removes the files of some groups' positions in some topics, and keeps the positions. A deletion does this first,
    /// so that no crash brings back an old position from a file.
    pub(super) fn move_positions_to_log(&self, matches: impl Fn(&str, &str) -> bool) -> Result<()> {
        let writer = self.writer()?;
        let state = writer.state();
        self.settle()?;
        let mut in_files = Vec::new();
        for ((group, topic, queue), _) in state.position_files().list()? {
            if matches(&group, &topic)
                && let Some(offset) = state.position(&group, &topic, queue)?
            {
                in_files.push((group, topic, queue, QueueOffset(offset)));
            }
        }
        let positions =
            in_files.iter().map(|(group, topic, queue, offset)| Position::new(group, topic, *queue, *offset));
        self.await_durable(self.append_positions(&Vec::from_iter(positions))?)?;
        state.position_files().remove(matches)
    }

    /// Every saved position, in order of group, topic and queue.
    ///
    /// # Errors
    /// As [`queues`](Self::queues).
    pub fn positions(&self) -> Result<Vec<GroupPosition>> {
        Groups { source: self.source() }.list()
    }

    fn append_positions(&self, positions: &[Position<'_>]) -> Result<Vec<Ticket>> {
        self.parts_of(positions)?.into_iter().map(|part| self.append_atomic(&[], part)).collect()
    }

    /// Divides positions among as few records as they fit. It fails if one would be refused after others have gone in.
    fn parts_of<'a>(&self, all: &'a [Position<'a>]) -> Result<Vec<&'a [Position<'a>]>> {
        let writer = self.writer()?;
        writer.state().log().offsets.check_epoch()?;
        if self.source().has_ended() {
            return Err(self.source().end_error());
        }
        let len_of = |position: &Position<'_>| position.group.len() + position.topic.len() + POSITION_LEN;
        let parts = writer.appender().split_to_fit(all, len_of);
        if parts.len() > 1 {
            writer.appender().check_positions(all)?;
        }
        Ok(parts)
    }

    /// A consumer that begins while its last save is under way would read those messages again.
    fn await_group(&self, group: &str) -> Result<()> {
        match self.writer() {
            Ok(writer) if self.source().log().offsets.check_epoch().is_ok() => {
                writer.appender().await_group(group)
            }
            _ => Ok(()),
        }
    }

    /// Blocks until appends are acknowledged and durable, whatever the flush strategy.
    pub(super) fn await_durable(&self, tickets: impl IntoIterator<Item = Ticket>) -> Result<()> {
        tickets.into_iter().try_for_each(|ticket| {
            self.source().log().offsets.flush_to(ticket.offset().0 + 1)?;
            ticket.wait().map(drop)
        })
    }
}
