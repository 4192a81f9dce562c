//! How much of the log all consumer groups have passed.

use std::collections::HashMap;

use crate::Result;
use crate::state::State;
use crate::store::jobs::copy_topics;

/// The log offset of the first message before `end` that some group has not passed, or else `end`.
///
/// A group reads a topic if it has a position in any of its queues. Where it has none, it has passed nothing. The
/// messages of a topic that no group reads have not been consumed either. A group with a work queue also reads its dead letters
/// and its retry topics.
pub fn consumed_before(state: &State, end: u64) -> Result<u64> {
    state.catch_up(end)?;
    let positions = state.positions()?;
    let of_work_queues = copy_topics(state);
    let mut topics: HashMap<&str, HashMap<&str, HashMap<u32, u64>>> = HashMap::new();
    for saved in &positions {
        let queues = topics.entry(&saved.topic).or_default().entry(&saved.group).or_default();
        queues.insert(saved.queue, saved.position.0);
    }
    for (group, topic) in &of_work_queues {
        topics.entry(topic).or_default().entry(group).or_default();
    }
    let mut before = end;
    for queue in state.queues() {
        let groups = topics.get(queue.topic.as_str()).into_iter().flat_map(HashMap::values);
        let slowest = groups.map(|queues| queues.get(&queue.id).copied().unwrap_or(0)).min().unwrap_or(0);
        let first = slowest.max(queue.bounds(state.log().segments.start())?.start);
        if let Some(entry) = queue.entries(first, 1)?.first() {
            before = before.min(entry.offset);
        }
    }
    Ok(before)
}
