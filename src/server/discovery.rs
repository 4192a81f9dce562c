//! Finds the topics that the embedding program creates by appending to the store itself.
//!
//! Listing the store's queues takes time if there are many. So it is done only after appends that were not the
//! server's, or were timed. Otherwise a server that has the store to itself never does it.

use std::cell::Cell;

use super::state::{State, StateResult, Work};
use crate::{LogOffset, Store};

#[derive(Debug, Default)]
pub struct TopicDiscovery {
    /// How many messages the program had appended at the last look.
    appended_by_program: Cell<u64>,
    /// Whether that count had changed at the last look.
    had_changed: Cell<bool>,
    /// An offset that those messages lie before. `None` once a listing has covered them all.
    unlisted_until: Cell<Option<LogOffset>>,
}

impl TopicDiscovery {
    pub async fn run_once(&self, state: &State) -> StateResult<()> {
        let store = state.store.direct();
        let by_program = store.stats().appended.wrapping_sub(state.appender.appended());
        let has_changed = self.appended_by_program.replace(by_program) != by_program;
        // An append is counted just before the written offset covers it, so each change is looked at twice.
        if self.had_changed.replace(has_changed) || has_changed {
            self.unlisted_until.set(Some(store.stats().written));
        }
        let Some(unlisted_until) = self.unlisted_until.get() else { return Ok(()) };

        let list = |store: &Store| {
            let dispatched = store.stats().dispatched;
            Ok((dispatched, store.queues()?))
        };
        let (dispatched, queues) = state.store.run(Work::List, list).await?;
        state.topics.adopt(&queues);
        // A message that had not been dispatched may be missing from the listing. Then the next call lists again.
        if dispatched >= unlisted_until {
            self.unlisted_until.set(None);
        }
        Ok(())
    }
}
