//! What an append asks of the sequencer.

use crate::format::record::BLANK_LEN;
use crate::mapped::Tail;

/// What one append needs of the log.
#[derive(Clone, Copy)]
pub struct Needs {
    pub size: usize,
    /// The lowest log offset that it may get.
    pub from: u64,
    /// False if it has only state records.
    pub has_messages: bool,
    /// Whether it must leave the room that is kept for state records.
    pub leaves_room: bool,
    pub origin: Origin,
}

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Origin {
    /// The store's user, or the store itself. These are taken only in an epoch.
    Store,
    /// The log's owner.
    Owner,
}

impl Needs {
    /// Whether it goes into the next segment. In this one, it must leave room for the blank record that closes it.
    pub fn rolls(self, tail: &Tail) -> bool {
        self.size + BLANK_LEN > tail.room() || tail.offset() < self.from
    }
}
