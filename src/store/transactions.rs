//! Two-phase messages, in RocketMQ's record states.
//!
//! A decision is a new record that names the prepared one. A commit carries the whole message again, and
//! that copy is what consumers get.

use std::slice;

use super::{Store, Writer};
use crate::log::{Attempt, Cursor};
use crate::sync::lock;
use crate::{Error, ErrorKind, LogOffset, Message, Record, Result, Ticket, Transaction};

impl Store {
    /// Appends a message that consumers do not see until it is committed. The receipt's offset names it.
    ///
    /// Retention stops at the oldest prepared message, so decide each one.
    ///
    /// # Errors
    /// As [`append`](Self::append).
    pub fn prepare(&self, message: Message<'_>) -> Result<Ticket> {
        self.append(message.transaction(Transaction::Prepared))
    }

    /// Delivers the prepared message at this offset.
    ///
    /// # Errors
    /// [`NotFound`](ErrorKind::NotFound) if there is none, or it has been decided already. Otherwise as
    /// [`append`](Self::append), which leaves it undecided.
    pub fn commit(&self, prepared: LogOffset) -> Result<Ticket> {
        let record = self.prepared(prepared)?;
        self.append(record.to_message().transaction(Transaction::Committed(prepared)))
    }

    /// Discards the prepared message at this offset.
    ///
    /// # Errors
    /// As [`commit`](Self::commit).
    pub fn roll_back(&self, prepared: LogOffset) -> Result<Ticket> {
        let record = self.prepared(prepared)?;
        self.append(
            Message::new(record.topic(), b"")
                .queue(record.queue())
                .transaction(Transaction::RolledBack(prepared)),
        )
    }

    /// The prepared messages that no acknowledged record has decided, oldest first.
    ///
    /// # Errors
    /// [`Damaged`](ErrorKind::Damaged) if one cannot be read.
    pub fn undecided(&self) -> Result<Vec<Record>> {
        let offsets = self.0.derived.undecided_before(self.0.catch_up()?);
        let mut cursor = Cursor::default();
        let records = offsets.into_iter().map(|offset| cursor.at(&self.0.log.segments, offset)?.record());
        // One that was decided meanwhile may have expired.
        records
            .filter(|record| !record.as_ref().is_err_and(|error| error.kind() == ErrorKind::NotFound))
            .collect()
    }

    fn prepared(&self, offset: LogOffset) -> Result<Record> {
        if !lock(&self.writer()?.undecided).contains(&offset.0) {
            return Err(not_undecided(offset));
        }
        self.0.log.offsets.in_file().wait(offset.0 + 1, None);
        self.0.log.offsets.check()?;
        Cursor::default().at(&self.0.log.segments, offset.0)?.record()
    }
}

impl Writer {
    pub(super) fn attempt_transactional(&self, message: &Message<'_>) -> Result<Attempt> {
        let mut undecided = lock(&self.undecided);
        let decides = match message.transaction {
            Transaction::Committed(prepared) | Transaction::RolledBack(prepared) => Some(prepared),
            _ => None,
        };
        if let Some(prepared) =
            decides.filter(|prepared| *prepared != Transaction::ELSEWHERE && !undecided.contains(&prepared.0))
        {
            return Err(not_undecided(prepared));
        }
        let attempt = self.sequencer.try_append(slice::from_ref(message))?;
        if let Attempt::Appended(receipt) = attempt {
            match decides {
                Some(prepared) => undecided.remove(&prepared.0),
                None => undecided.insert(receipt.offset.0),
            };
        }
        Ok(attempt)
    }
}

fn not_undecided(offset: LogOffset) -> Error {
    let text =
        format!("there is no undecided transaction at log offset {offset}; it may have been decided already");
    Error::new(ErrorKind::NotFound, text).at(offset.0)
}
