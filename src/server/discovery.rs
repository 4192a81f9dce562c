//! Finds the topics and queues that get messages from the embedding program, or from a timer, and are in no route.
//!
//! Listing the store's queues takes time if there are many. So it is done only after such appends, and after a topic has
//! lost queues.

use std::cell::Cell;

use super::shared::{ServeResult, Shared, Work};
use crate::{LogOffset, Store};

#[derive(Debug, Default)]
pub struct TopicDiscovery {
    /// How many messages the program and the timers had appended at the last look.
    appended_by_program: Cell<u64>,
    /// Whether that count had changed at the last look.
    had_changed: Cell<bool>,
    /// An offset that those messages lie before. `None` once a listing has covered them all.
    unlisted_until: Cell<Option<LogOffset>>,
}

impl TopicDiscovery {
    pub async fn run_once(&self, shared: &Shared) -> ServeResult<()> {
        let store = shared.store.direct();
        let by_server = shared.appender.appended() - shared.appender.timed();
        let by_program = store.stats().appended.wrapping_sub(by_server);
        let has_changed = self.appended_by_program.replace(by_program) != by_program;
        let has_shrunk = shared.topics.has_shrunk.take();
        // An append is counted just before the written offset covers it, so each change is looked at twice.
        if self.had_changed.replace(has_changed) || has_changed || has_shrunk {
            self.unlisted_until.set(Some(store.stats().written));
        }
        let Some(unlisted_until) = self.unlisted_until.get() else { return Ok(()) };

        let list = |store: &Store| {
            let dispatched = store.stats().dispatched;
            Ok((dispatched, store.queues()?))
        };
        let (dispatched, queues) = shared.store.run(Work::List, list).await?;
        shared.route_to(&queues);
        // A message that had not been dispatched may be missing from the listing. Then the next call lists again.
        if dispatched >= unlisted_until {
            self.unlisted_until.set(None);
        }
        Ok(())
    }
}
