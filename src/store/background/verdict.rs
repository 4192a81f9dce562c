//! Working out how far each topic has expired, and so how much of the log nobody needs.

use std::collections::HashMap;

use super::consumed::Consumers;
use crate::Result;
use crate::state::queue::Queue;
use crate::state::{State, Topic};
use crate::store::read::{first_record_from, live_offsets};

/// All numbers are log offsets, before which something may go.
#[derive(Debug, Default)]
pub struct Verdict {
    /// For the topics that follow the store's age.
    pub aged: u64,
    /// For every topic, whatever its settings.
    pub forced: u64,
    /// No queue has a message before this that must stay.
    pub deletable: u64,
    /// The highest that any topic has.
    pub highest: u64,
    /// How many messages `forced` takes from each topic whose own settings would keep them.
    pub taken: Vec<(String, u64)>,
    /// For the topics that differ from the store.
    by_topic: HashMap<String, u64>,
}

impl Verdict {
    /// For all topics alike.
    pub fn uniform(aged: u64, forced: u64) -> Self {
        let before = aged.max(forced);
        Self { aged, forced, deletable: before, highest: before, ..Self::default() }
    }

    /// Takes account of the topics' own settings and their deletions, and if asked, of what has been consumed.
    /// The log must be dispatched up to `end`.
    pub fn by_topic(mut self, state: &State, deletes_consumed: bool, end: u64) -> Result<Self> {
        let segments = &state.log().segments;
        let start = segments.start();
        let last = segments.floor(end.saturating_sub(1));
        let store_wide = self.highest.max(start);
        let differs =
            |topic: &Topic| topic.settings().has_own_retention() || topic.expired_before() > store_wide;
        if last <= start || (!deletes_consumed && state.topics().matching(differs).is_empty()) {
            return Ok(self);
        }
        let consumers = deletes_consumed.then(|| Consumers::read(state)).transpose()?;
        self.highest = if deletes_consumed { last } else { store_wide };
        let mut first_kept = end;
        for (name, topic) in state.topics().matching(|_| true) {
            let settings = topic.settings();
            let is_own = settings.has_own_retention();
            let consumers = consumers.as_ref().filter(|_| !is_own);
            let mut before = if is_own { self.forced } else { store_wide }.max(topic.expired_before());
            let goes_by_messages = settings.retention_age.is_some() || consumers.is_some();
            if goes_by_messages || (is_own && self.forced > start) || first_kept >= start + segments.size() {
                let queues = state.queues_of(&name, &topic);
                let mut first = end;
                let mut taken = 0;
                for queue in &queues {
                    let (offset, skipped) = first_kept_in(state, queue, consumers, before)?;
                    first = first.min(offset.unwrap_or(end));
                    taken += skipped;
                }
                first_kept = first_kept.min(first);
                if goes_by_messages {
                    before = before.max(segments.floor(first).min(last));
                }
                if is_own && taken > 0 {
                    self.taken.push((name.clone(), taken));
                }
            }
            self.highest = self.highest.max(before);
            self.by_topic.insert(name, before);
        }
        self.taken.sort_unstable();
        self.deletable = first_kept.min(self.highest);
        Ok(self)
    }

    pub fn of_topic(&self, name: &str) -> u64 {
        self.by_topic.get(name).copied().unwrap_or(self.aged.max(self.forced))
    }
}

/// The log offset of a queue's first message that must stay, which is not before `from`. Also counts those that only `from` lets go.
fn first_kept_in(
    state: &State,
    queue: &Queue,
    consumers: Option<&Consumers>,
    from: u64,
) -> Result<(Option<u64>, u64)> {
    let wanted =
        live_offsets(state, queue)?.start.max(consumers.map_or(0, |consumers| consumers.slowest(queue)));
    let is_known = from <= state.log().segments.start().max(queue.shared.hidden_before());
    let kept = if is_known { wanted } else { wanted.max(queue.first_from(from)?) };
    Ok((first_record_from(state, queue, kept)?.map(|offset| offset.max(from)), kept - wanted))
}
