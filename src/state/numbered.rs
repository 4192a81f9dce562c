//! Recognising the retry of a numbered append.
//!
//! The table of producers is bounded. So the state record of such an append also has a key, by which the index finds
//! the producers that the table has forgotten, for as long as their appends are in the log.

use std::ops::ControlFlow;

use crc32fast::Hasher;

use super::State;
use super::index::Query;
use super::tables::{self, FirstRecord, Place};
use crate::format::index::key_hash;
use crate::format::state::{self, Change, NumberedAppend};
use crate::log::Cursor;
use crate::{ErrorKind, Message, Result};

/// The key of a producer's state records. Its name itself may hold what a key cannot.
pub fn producer_key(producer: &str) -> String {
    format!("{:08x}", crc32fast::hash(producer.as_bytes()))
}

/// A checksum of what makes these messages the same as others. It leaves out the times and the hosts, which a retry
/// may work out anew, and the order of properties, which may come from a hash map.
pub fn digest<'a>(messages: impl IntoIterator<Item = &'a Message<'a>>) -> u32 {
    let of_message = |message: &Message<'_>| {
        let pairs =
            message.properties.iter().map(|(name, value)| crc_of([name.as_bytes(), value.as_bytes()]));
        let keys = crc_of(message.keys.iter().map(|key| key.as_bytes()));
        let numbers = [message.queue, message.flag as u32, keys, pairs.fold(0, u32::wrapping_add)];
        let numbers = numbers.map(u32::to_be_bytes);
        crc_of([message.topic.as_bytes(), message.tag.as_bytes(), message.body, numbers.as_flattened()])
    };
    // The log has an append's timed messages after its others, so their order is left out too.
    messages.into_iter().map(of_message).fold(0, u32::wrapping_add)
}

fn crc_of<'a>(parts: impl IntoIterator<Item = &'a [u8]>) -> u32 {
    let mut hasher = Hasher::new();
    for part in parts {
        hasher.update(&(part.len() as u32).to_be_bytes());
        hasher.update(part);
    }
    // A CRC is linear, so sums of plain ones would often hide a swap between two messages.
    hasher.finalize().wrapping_mul(0x9E37_79B1).rotate_left(15)
}

impl State {
    /// A forgotten producer's last append, and then those before it down to `sequence`, as far as the log has them.
    /// Dispatch must have passed them.
    pub fn recall(&self, name: &str, sequence: u64) -> Result<Vec<NumberedAppend>> {
        let segments = &self.log.segments;
        let hash = key_hash(state::TOPIC, &producer_key(name));
        let mut found = Vec::new();
        let mut look_at = |offset: u64| -> Result<bool> {
            let mut cursor = Cursor::default();
            let view = cursor.at(segments, offset)?.checked()?;
            if state::is_state(view)
                && let Some(&Change::Numbered { producer, sequence: theirs, back, content }) =
                    tables::decode(view.body(), offset)?.last()
                && producer == name
                && let Some(first) = FirstRecord::at(segments, offset.saturating_sub(back))
            {
                // Only the last and the one that is asked for are of use.
                found.truncate(1);
                found.push(Place::of(view).numbered(theirs, back, content, first));
                return Ok(theirs <= sequence);
            }
            Ok(false)
        };
        let mut outcome = Ok(());
        self.newest_candidates(Query { hash, from: 0, store_ms: i64::MIN..=i64::MAX }, |offset| {
            match look_at(offset) {
                Ok(false) => return ControlFlow::Continue(()),
                Err(error) if error.kind() != ErrorKind::NotFound => outcome = Err(error),
                // It has expired, and an earlier append of another topic may not have.
                Err(_) => return ControlFlow::Continue(()),
                Ok(true) => {}
            }
            ControlFlow::Break(())
        })?;
        outcome.map(|()| found)
    }

    /// Whether a repair has replaced one of its records.
    pub fn has_lost_a_part(&self, append: NumberedAppend) -> bool {
        let end = self.log.visible().get().min(append.offset + u64::from(append.len));
        let mut cursor = Cursor::new(append.offset);
        while let Ok(Some(found)) = cursor.next(&self.log.segments, end) {
            if found.view.is_lost() {
                return true;
            }
        }
        false
    }

    /// The digest of an append that a store of format 2 made, if its records can still be read.
    pub fn digest_in_log(&self, append: NumberedAppend) -> Option<u32> {
        let end = append.offset + u64::from(append.len);
        let mut cursor = Cursor::new(append.offset);
        let mut sum: u32 = 0;
        while let Some(view) = cursor.next_checked(&self.log.segments, end).ok()? {
            let message = if state::is_state(view) { state::waiting_message(view) } else { Some(view) };
            sum = sum.wrapping_add(digest(&message.map(|view| view.to_message())));
        }
        Some(sum)
    }
}
