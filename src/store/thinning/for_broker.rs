//! What handing a thinned store back needs. A broker knows neither a topic's age nor a gap in a queue.

use std::sync::Arc;

use super::Thinner;
use crate::format::origin;
use crate::log::Cursor;
use crate::state::queue::Queue;
use crate::state::{State, Topic};
use crate::store::Store;
use crate::store::read::{first_record_from, live_offsets};
use crate::{LogOffset, Result};

impl Store {
    /// Removes every message from the log that no read shows, and has every later append go beyond the first segment.
    pub(crate) fn remove_dead_messages(&self) -> Result<()> {
        let writer = self.writer()?;
        let state = writer.state();
        let segments = &state.log().segments;
        self.settle()?;
        writer.with_thinner(Thinner::compact_now)?;
        let end = self.source().catch_up()?;
        for (name, topic) in state.topics().matching(|topic| topic.settings().retention_age.is_some()) {
            let mut first = end;
            let mut has_old = false;
            for queue in state.queues_of(&name, &topic) {
                let start = live_offsets(state, &queue)?.start;
                has_old |= start > queue.bounds(segments.start())?.start;
                first = first.min(first_record_from(state, &queue, start)?.unwrap_or(end));
            }
            if has_old {
                self.expire_topic(&name, LogOffset(first))?;
            }
        }
        let has_dead = |topic: &Topic| topic.hidden_before() > segments.start() || topic.settings().compact;
        if state.topics().matching(has_dead).is_empty() && state.pending_erasures() == 0 {
            return Ok(());
        }
        let until = segments.floor(end.saturating_sub(1)) + segments.size();
        writer.with_thinner(|thinner| {
            thinner.erase()?;
            thinner.close_before(until)?;
            writer.with_maintenance(|maintenance| maintenance.expire_deleted())?;
            thinner.remove_messages(until, |survey| survey.removes_messages)
        })?;
        writer.with_maintenance(|maintenance| maintenance.remove_expired_files())
    }

    /// Lets a topic's messages before a log offset expire.
    pub(crate) fn expire_topic(&self, topic: &str, before: LogOffset) -> Result<()> {
        self.settle()?;
        self.writer()?.with_maintenance(|maintenance| maintenance.expire_topic(topic, before.0, 0))
    }

    /// The topics that a broker would read wrongly, once [`remove_dead_messages`](Self::remove_dead_messages) has run.
    pub(crate) fn topics_with_gaps(&self) -> Result<Vec<String>> {
        let state = self.source().state();
        let queues: Vec<Arc<Queue>> = state.queues();
        let mut topics = Vec::new();
        for queue in queues.iter().filter(|queue| queue.exists()) {
            if topics.last() != Some(&queue.topic) && has_gap(state, queue)? {
                topics.push(queue.topic.clone());
            }
        }
        Ok(topics)
    }
}

fn has_gap(state: &State, queue: &Queue) -> Result<bool> {
    let segments = &state.log().segments;
    let mut at = queue.bounds(segments.start())?.start;
    let first_stored = queue.dir.first_stored(&queue.contents().stored);
    // See `Entry::void`.
    let is_in_first_segment =
        queue.entries(at, 1)?.first().is_some_and(|first| first.offset < segments.size());
    if is_in_first_segment && at > first_stored && queue.shared.hidden_before() > 0 {
        return Ok(true);
    }
    // A repair leaves a few entries that lead to the next message, which a broker then delivers again. That is not worth a copy.
    let may_have_many = queue.shared.settings().compact || origin::holds_failures(&queue.topic);
    let is_empty =
        |offset: u64| !Cursor::default().at(segments, offset).is_ok_and(|found| !found.view.is_filler());
    while let entries @ [_, ..] = &queue.entries(at, 16 << 10)?[..] {
        if entries.iter().any(|entry| entry.is_gone() && (may_have_many || is_empty(entry.offset))) {
            return Ok(true);
        }
        at += entries.len() as u64;
    }
    Ok(false)
}
