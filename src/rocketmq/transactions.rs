//! The properties by which a message begins a transaction. They must not begin another when it is sent again.

use super::batch::{OwnedBatch, OwnedMessage};
use crate::{Record, Transaction};

/// The producer group that decides the transaction.
pub const GROUP: &str = "PGROUP";
/// How long its producer has to decide by itself.
pub const IMMUNITY: &str = "CHECK_IMMUNITY_TIME_IN_SECONDS";
/// `true` asks for a transaction.
pub const IS_PREPARED: &str = "TRAN_MSG";

/// The copy that commits a prepared record, as consumers get it.
pub fn committed_copy(prepared: &Record) -> OwnedBatch {
    let mut copy = OwnedBatch::copy_of(prepared.view());
    copy.transaction = Transaction::Committed(prepared.offset());
    copy.messages.iter_mut().for_each(remove_request);
    copy
}

/// Whether a message that a producer of this group sends begins a transaction.
pub fn is_requested(message: &OwnedMessage, sender: Option<&str>) -> bool {
    if !message.property(IS_PREPARED).is_some_and(|value| value.eq_ignore_ascii_case("true")) {
        return false;
    }
    // A record that the library or an earlier release has committed keeps its properties. But a producer that begins a
    // transaction names its own group.
    let is_anothers = sender.is_some_and(|sender| message.property(GROUP) != Some(sender));
    !(message.was_pulled() && is_anothers)
}

pub fn remove_request(message: &mut OwnedMessage) {
    if message.property(IS_PREPARED).is_some() {
        message.remove_properties(|name| [IS_PREPARED, IMMUNITY].contains(&name));
    }
}
