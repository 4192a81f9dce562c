//! Reading one queue for the store's own purposes. Unlike a `Reader` it never dispatches, which would run wakers under a lock.

use std::sync::Arc;

use super::ages::live_offsets;
use super::resolve::{Resolved, Resolver};
use crate::format::entry::Entry;
use crate::state::State;
use crate::state::queue::Queue;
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
        let start = live_offsets(state, &self.queue)?.start;
        let skipped = start.saturating_sub(self.position);
        if skipped > 0 {
            self.jump_to(start);
        }
        Ok(skipped)
    }

    /// Moves past the messages that are gone. Returns the log offset of the next, if that has been dispatched.
    pub fn peek(&mut self, state: &State) -> Result<Option<u64>> {
        loop {
            match self.buffered.as_slice().first() {
                Some(entry) if entry.is_gone() => self.advance(),
                Some(entry) => return Ok(Some(entry.offset)),
                None => {
                    let entries = self.queue.entries(self.position, READ_AHEAD)?;
                    if entries.is_empty() {
                        return Ok(None);
                    }
                    if entries.len() as u64 == READ_AHEAD {
                        let present = entries.iter().filter(|entry| entry.is_present() && !entry.is_gone());
                        let records = present.map(|entry| entry.offset..entry.offset + u64::from(entry.size));
                        state.prefetcher().expect(&state.log().segments, records, true);
                    }
                    self.buffered = entries.into_iter();
                }
            }
        }
    }

    /// The next message and its queue offset. `None` at the end, and if retention or thinning has just taken it.
    pub fn next(&mut self, state: &State) -> Result<Option<(u64, Record)>> {
        self.peek(state)?;
        let Some(&entry) = self.buffered.as_slice().first() else { return Ok(None) };
        match Resolver::default().resolve(state, &self.queue, self.position, entry)? {
            Resolved::Found(offset, record) => {
                if offset == self.position {
                    self.advance()
                } else {
                    self.jump_to(offset + 1)
                }
                return Ok(Some((offset, record)));
            }
            Resolved::Gone => self.advance(),
            Resolved::Expired => _ = self.skip_expired(state)?,
        }
        Ok(None)
    }

    fn advance(&mut self) {
        self.buffered.next();
        self.position += 1;
    }
}
