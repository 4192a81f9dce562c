//! Checking positions and producers' numbers against the state and what is pending.

use super::pending::Pending;
use crate::format::names;
use crate::format::state::{self, Content, NumberedAppend};
use crate::log::{Cursor, Sequencer};
use crate::state::{FilePosition, State, later_position};
use crate::{Error, ErrorKind, LogOffset, Message, MessageId, Position, QueueOffset, Receipt, Result};

/// The positions of an append. Each conditional one has with it what a read-only store has saved in its place.
pub struct Conditions<'a>(Vec<(Position<'a>, Option<FilePosition>)>);

impl<'a> Conditions<'a> {
    /// Fails unless each position has legal names. It reads files, so call it outside the locks.
    pub fn of(state: &State, positions: &[Position<'a>]) -> Result<Self> {
        let with_file = |&position: &Position<'a>| {
            let Position { group, topic, queue, expected, .. } = position;
            names::check_position(group, topic, queue)?;
            let in_file = expected.map(|_| state.position_files().load(group, topic, queue)).transpose()?;
            Ok((position, in_file.flatten()))
        };
        positions.iter().map(with_file).collect::<Result<_>>().map(Self)
    }

    /// Fails if a position is past its queue's end, or its group does not stand where it expects.
    pub fn check(
        &self,
        state: &State,
        sequencer: &Sequencer,
        pending: &Pending,
        has_output: bool,
    ) -> Result<()> {
        for &(Position { topic, queue, offset, .. }, _) in &self.0 {
            let end = sequencer.queue_end(topic, queue);
            if offset.0 > end {
                let log_start = state.log().segments.start();
                let bounds = state.queue(topic, queue).map(|queue| queue.bounds(log_start)).transpose()?;
                return Err(Error::out_of_range(
                    topic,
                    queue,
                    offset.0,
                    bounds.map_or(0, |it| it.start)..end,
                ));
            }
        }
        self.0.iter().filter(|(position, _)| position.expected.is_some()).try_for_each(
            |&(position, in_file)| {
                let in_log =
                    pending.position(&state.tables(), position.group, position.topic, position.queue);
                position.check_expected(later_position(in_log, in_file), has_output)
            },
        )
    }
}

/// Fails unless a receipt for the `first` append with their number would be true of these messages.
pub fn check_retry(
    state: &State,
    pending: &Pending,
    messages: &[Message<'_>],
    digest: u32,
    first: NumberedAppend,
) -> Result<()> {
    let stored = match first.content {
        Content::Digest(stored) => Some(stored),
        Content::Unknown => state.digest_in_log(first),
        Content::Cancelled => None,
    };
    let is_deleted =
        |topic: &&str| pending.deletes(topic, first.offset) || state.topics().is_deleted(topic, first.offset);
    let why = if stored.is_some_and(|stored| stored != digest) {
        "was used for a different message".to_owned()
    } else if let Some(topic) = messages.iter().map(|message| message.topic).find(is_deleted) {
        format!("was stored, but the topic {topic} has been deleted since")
    } else if state.has_lost_a_part(first) {
        "was stored, but a repair has lost a part of that append".to_owned()
    } else if first.content == Content::Cancelled {
        "was stored, but the timed message has been cancelled since".to_owned()
    } else {
        return Ok(());
    };
    let (producer, sequence) = messages.first().and_then(|first| first.number).unwrap_or_default();
    let text = format!("sequence number {sequence} of producer {producer:?} {why}");
    Err(Error::new(ErrorKind::Conflict, text).at(first.offset))
}

/// The receipt that a numbered append got.
pub fn receipt_of(state: &State, sequencer: &Sequencer, append: NumberedAppend) -> Receipt {
    // It may have been stored under another address, and its id names that one.
    let log = state.log();
    let mut cursor = Cursor::default();
    let is_visible = append.offset < log.visible().get();
    let stored = is_visible.then(|| cursor.at(&log.segments, append.offset).ok()).flatten();
    let store_host = stored.map_or(sequencer.store_host(), |found| found.view.store_host());
    // Format 2 has the queue offset 0 for a timed message.
    let is_timed = stored.is_some_and(|found| state::is_state(found.view));
    Receipt {
        offset: LogOffset(append.offset),
        end: LogOffset(append.offset + u64::from(append.len)),
        queue_offset: append.queue_offset.filter(|_| !is_timed).map(QueueOffset),
        id: MessageId::new(store_host, append.offset),
        store_ms: append.store_ms,
    }
}
