//! Where a message goes after a consumer has failed on it, and when it arrives there.

use super::error::ServeResult;
use super::topics::Topics;
use crate::rocketmq::delays::{self, Levels};
use crate::rocketmq::topics::{Access, DEAD_LETTER_PREFIX, RETRY_PREFIX};
use crate::rocketmq::{OwnedBatch, transactions};

/// The delay level that asks for the dead-letter topic.
pub const DEAD_LETTER_LEVEL: i32 = -1;
/// The first redelivery's level, if the consumer names none. Each later one takes the next.
const FIRST_LEVEL: i32 = 3;

/// Addresses a failed message to the group's dead-letter topic, or after a delay to its retry topic.
///
/// Its count of redeliveries must include the coming one. A `level` of 0 is chosen from that count.
pub fn redirect(
    topics: &Topics,
    delays: &Levels,
    batch: &mut OwnedBatch,
    group: &str,
    level: i32,
    max_retries: Option<i32>,
    now_ms: i64,
) -> ServeResult<()> {
    let max_retries = max_retries.unwrap_or_else(|| topics.group(group).max_retries());
    let is_dead = level < 0 || batch.redeliveries > max_retries;
    let prefix = if is_dead { DEAD_LETTER_PREFIX } else { RETRY_PREFIX };
    batch.topic = [prefix, group].concat();
    let queues = topics.check(&batch.topic, 0, Access::Write)?;
    // Consumers must be able to read the queue, even while an operator is resizing the topic.
    batch.queue = fastrand::u32(..queues.write.min(queues.read).max(1));
    let level = if level == 0 { batch.redeliveries.saturating_add(FIRST_LEVEL - 1) } else { level };
    batch.deliver_at_ms = (!is_dead).then(|| delays.due_ms(level, now_ms));
    for message in &mut batch.messages {
        delays::remove_requests(message);
        transactions::remove_request(message);
    }
    Ok(())
}
