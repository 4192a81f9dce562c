//! Reading one queue under the board's lock. Unlike a `Reader` it never dispatches, since that would run wakers.

use std::sync::Arc;

use crate::format::entry::Entry;
use crate::state::State;
use crate::state::queue::Queue;
use crate::store::read::Resolver;
use crate::{Record, Result};

const READ_AHEAD: u64 = 256;

#[derive(Debug)]
pub struct Scanner {
    pub queue: Arc<Queue>,
    position: u64,
    /// The entries from `position` on.
    buffered: std::vec::IntoIter<Entry>,
}

impl Scanner {
    pub fn new(queue: Arc<Queue>, position: u64) -> Self {
        Self { queue, position, buffered: Vec::new().into_iter() }
    }

    pub fn position(&self) -> u64 {
        self.position
    }

    pub fn jump_to(&mut self, position: u64) {
        self.position = position;
        self.buffered = Vec::new().into_iter();
    }

    /// Moves past the messages that have expired or been deleted, and counts them.
    pub fn skip_expired(&mut self, state: &State) -> Result<u64> {
        let start = self.queue.bounds(state.log().segments.start())?.start;
        let skipped = start.saturating_sub(self.position);
        if skipped > 0 {
            self.jump_to(start);
        }
        Ok(skipped)
    }

    /// The log offset of the next message, if that has been dispatched.
    pub fn peek(&mut self, state: &State) -> Result<Option<u64>> {
        if self.buffered.as_slice().is_empty() {
            let entries = self.queue.entries(self.position, READ_AHEAD)?;
            if entries.len() as u64 == READ_AHEAD {
                let present = entries.iter().filter(|entry| entry.is_present());
                let records = present.map(|entry| entry.offset..entry.offset + u64::from(entry.size));
                state.prefetcher().expect(&state.log().segments, records, true);
            }
            self.buffered = entries.into_iter();
        }
        Ok(self.buffered.as_slice().first().map(|entry| entry.offset))
    }

    /// The next message and its queue offset. `None` at the end, and if retention has just taken it.
    pub fn next(&mut self, state: &State) -> Result<Option<(u64, Record)>> {
        self.peek(state)?;
        let Some(&entry) = self.buffered.as_slice().first() else { return Ok(None) };
        let found = Resolver::default().resolve(state, &self.queue, self.position, entry)?;
        match found {
            Some((offset, _)) if offset == self.position => {
                self.buffered.next();
                self.position += 1;
            }
            // A repair lost the messages in between.
            Some((offset, _)) => self.jump_to(offset + 1),
            None => _ = self.skip_expired(state)?,
        }
        Ok(found)
    }
}
