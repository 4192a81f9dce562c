//! What can be written.

use crate::format::snapshot::Timer;
use crate::format::state::Change;
use crate::log::Run;
use crate::{LogOffset, Message, Position};

/// One append. A crash keeps all of it or none.
#[derive(Clone, Copy)]
pub enum Batch<'a> {
    /// A user's messages, and the positions that are saved with them.
    Messages(&'a [Message<'a>], &'a [Position<'a>]),
    /// Changes to the tables that depend on nothing.
    Changes(&'a [Change<'a>]),
    /// Cancels the timed message that was appended at this offset.
    Cancel(LogOffset),
    /// Ends a timer, with the message that takes its place, if any. It gives `Conflict` if the timer has ended.
    EndTimer(Timer, Option<&'a Message<'a>>),
    /// Writes a timer again, with the record of its message. It gives `Conflict` if the timer has ended.
    MoveTimer(Timer, &'a [u8]),
    /// Writes again some of the rows whose records lie before this log offset. It gives `Conflict` if each of those
    /// has a change pending.
    MoveRows(u64),
    /// Closes the segment that ends at this log offset, although it is not full.
    Roll(u64),
    /// Bytes that a replica's owner keeps in the log, whether or not the store takes other appends.
    #[cfg(feature = "replication")]
    Note(&'a [u8]),
    /// Another log's records, as they are.
    Copy(&'a Run<'a>),
}
