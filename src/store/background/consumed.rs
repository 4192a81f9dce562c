//! How far all consumer groups have got in each queue.

use std::collections::HashMap;

use crate::Result;
use crate::state::State;
use crate::state::queue::Queue;
use crate::store::jobs::copy_topics;

/// The positions by topic, group and queue.
///
/// A group reads a topic if it has a position in any of its queues. Where it has none, it has passed nothing. The
/// messages of a topic that no group reads have not been consumed either. A group with a work queue also reads its dead letters
/// and its retry topics.
#[derive(Debug, Default)]
pub struct Consumers(HashMap<String, HashMap<String, HashMap<u32, u64>>>);

impl Consumers {
    pub fn read(state: &State) -> Result<Self> {
        let mut all = Self::default();
        for saved in state.positions()? {
            let queues = all.0.entry(saved.topic).or_default().entry(saved.group).or_default();
            queues.insert(saved.queue, saved.position.0);
        }
        for (group, topic) in copy_topics(state) {
            all.0.entry(topic).or_default().entry(group).or_default();
        }
        Ok(all)
    }

    /// The first queue offset that some group has not passed.
    pub fn slowest(&self, queue: &Queue) -> u64 {
        let groups = self.0.get(&queue.topic).into_iter().flat_map(HashMap::values);
        groups.map(|queues| queues.get(&queue.id).copied().unwrap_or(0)).min().unwrap_or(0)
    }
}
