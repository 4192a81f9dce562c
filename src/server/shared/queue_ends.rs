//! The highest end seen of each queue. An end never moves back, so a position up to it needs no further check.

use std::cell::RefCell;
use std::collections::HashMap;

use crate::QueueOffset;

/// Empty queues are left out, so this has no more entries than the store has queues.
#[derive(Debug, Default)]
pub struct QueueEnds(RefCell<HashMap<String, HashMap<u32, QueueOffset>>>);

impl QueueEnds {
    /// The queue ends here or later.
    pub fn get(&self, topic: &str, queue: u32) -> QueueOffset {
        let topics = self.0.borrow();
        let end = topics.get(topic).and_then(|queues| queues.get(&queue));
        end.copied().unwrap_or(QueueOffset(0))
    }

    pub fn advance(&self, topic: &str, queue: u32, end: QueueOffset) {
        if end > self.get(topic, queue) {
            self.0.borrow_mut().entry(topic.to_owned()).or_default().insert(queue, end);
        }
    }
}
