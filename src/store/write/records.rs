//! The records that a user's append takes if it has a number, a time or positions.

use crate::format::state::{self, Change, Content};
use crate::log::Sequencer;
use crate::state::{digest, producer_key};
use crate::{Error, Message, Position, Result, Transaction};

/// The messages that go to their queues come first. Those that wait for a time follow, each in a state record. One more
/// state record ends the append, if it has a number or positions.
pub struct Records<'a> {
    queued: Vec<Message<'a>>,
    timers: Vec<Vec<u8>>,
    last: Vec<u8>,
    key: Option<String>,
    /// The producer, the sequence number and the digest.
    pub number: Option<(&'a str, u64, u32)>,
}

impl<'a> Records<'a> {
    /// `stored` are the same messages, with their bodies as they are to be stored. A timed one that is due by `due_by_ms` goes straight to its queue.
    pub fn new(
        sequencer: &Sequencer,
        messages: &'a [Message<'a>],
        stored: &'a [Message<'a>],
        positions: &[Position<'_>],
        now_ms: i64,
        due_by_ms: Option<i64>,
    ) -> Result<Self> {
        let number =
            check_number(messages)?.map(|(producer, sequence)| (producer, sequence, digest(messages)));
        let key = number.map(|(producer, ..)| producer_key(producer));
        let mut records = Self { queued: Vec::new(), timers: Vec::new(), last: Vec::new(), key, number };
        for message in stored {
            if message.transaction != Transaction::None {
                return Err(Error::invalid(
                    "a message of a transaction cannot be numbered or timed, or be appended with other messages or positions",
                ));
            }
            match message.deliver_at_ms.filter(|&due_ms| Some(due_ms) > due_by_ms) {
                Some(due_ms) => records.timers.push(timer_body(sequencer, message, due_ms, now_ms)?),
                None => records.queued.push(message.clone()),
            }
        }
        let mut last = Vec::new();
        for &Position { group, topic, queue, offset, .. } in positions {
            Change::Position { group, topic, queue, position: offset.0, saved_at: None }.encode(&mut last);
        }
        if let Some((producer, sequence, digest)) = number {
            let back = records.to_messages().iter().map(|record| sequencer.record_len(record, true)).sum();
            Change::Numbered { producer, sequence, back, content: Content::Digest(digest) }.encode(&mut last);
        }
        Ok(Self { last, ..records })
    }

    /// Ends an append that has no number with these encoded changes too.
    pub fn with_changes(mut self, changes: &[u8]) -> Self {
        self.last.extend_from_slice(changes);
        self
    }

    pub fn to_messages(&self) -> Vec<Message<'_>> {
        let timers = self.timers.iter().map(|body| state::message(body));
        let last = (!self.last.is_empty()).then(|| state::message(&self.last));
        let last = last.map(|record| self.key.iter().fold(record, |record, key| record.key(key)));
        self.queued.iter().cloned().chain(timers).chain(last).collect()
    }
}

/// The body of the state record in which a message waits.
fn timer_body(sequencer: &Sequencer, message: &Message<'_>, due_ms: i64, now_ms: i64) -> Result<Vec<u8>> {
    let record = sequencer.encode_apart(message, now_ms)?;
    let limit = sequencer.max_append().saturating_sub(state::OVERHEAD);
    if record.len() > limit {
        return Err(Error::invalid(format!(
            "the timed message takes {} bytes; the segment size and the maximum message size allow {limit}",
            record.len()
        )));
    }
    Ok(state::encode(&[Change::Timer { due_ms, id: None, message: &record }]))
}

/// The producer and the sequence number of an append, which only its first message may have.
fn check_number<'a>(messages: &[Message<'a>]) -> Result<Option<(&'a str, u64)>> {
    if messages.iter().skip(1).any(|message| message.number.is_some()) {
        return Err(Error::invalid(
            "only the first message may be numbered, and its number stands for the whole append",
        ));
    }
    // A retry must be refused for the same faults as a first attempt, although it is not written.
    let Some(first) = messages.first().filter(|first| first.number.is_some()) else { return Ok(None) };
    first.validate()?;
    Ok(first.number)
}
