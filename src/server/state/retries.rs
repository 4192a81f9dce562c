//! Where a message goes after a consumer has failed on it, and how long it waits there.
//!
//! A group's retry topic has a queue for each delay level. So within a queue messages fall due in order, and a
//! pull only has to stop at the first that is not due. No timer is needed, so a crash cannot lose one.

use std::time::Duration;

use super::batch::OwnedBatch;
use super::error::StateResult;
use super::topics::{Access, DEAD_LETTER_PREFIX, RETRY_PREFIX, Topics};

/// The delay level that asks for the dead-letter topic.
pub const DEAD_LETTER_LEVEL: i32 = -1;
const DEFAULT_RETRIES: i32 = 16;
/// The first redelivery's level, if the consumer names none. Each later one takes the next.
const FIRST_LEVEL: i32 = 3;

/// The delay of each level. Level 1 is the first, and has queue 0.
#[derive(Debug)]
pub struct RetryDelays(Vec<Duration>);

impl RetryDelays {
    pub fn new(delays: Vec<Duration>) -> Self {
        Self(delays)
    }

    /// How long after it was stored a message of this queue may be delivered.
    pub fn of_queue(&self, topic: &str, queue: u32) -> Duration {
        if !topic.starts_with(RETRY_PREFIX) {
            return Duration::ZERO;
        }
        self.0.get(queue as usize).or(self.0.last()).copied().unwrap_or_default()
    }
}

/// Addresses a failed message to the group's retry topic or dead-letter topic.
///
/// Its count of redeliveries must include the coming one. A `level` of 0 is chosen from that count.
pub fn redirect(
    topics: &Topics,
    batch: &mut OwnedBatch,
    group: &str,
    level: i32,
    max_retries: Option<i32>,
) -> StateResult<()> {
    let is_dead = level < 0 || batch.redeliveries > max_retries.unwrap_or(DEFAULT_RETRIES);
    let prefix = if is_dead { DEAD_LETTER_PREFIX } else { RETRY_PREFIX };
    batch.topic = [prefix, group].concat();
    let queues = topics.check(&batch.topic, 0, Access::Write)?.write_queues;
    let level = if level == 0 { batch.redeliveries.saturating_add(FIRST_LEVEL - 1) } else { level };
    batch.queue = if is_dead { 0 } else { (level.max(1) as u32).min(queues) - 1 };
    Ok(())
}
