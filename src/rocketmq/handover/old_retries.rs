//! Upgrading the retry topics of a store that has a queue for each delay level, in which pulls waited.
//!
//! Each retry that its group has not passed becomes a timed message, in one append with the group's new position.
//! So the upgrade can be cut short and repeated.

use super::Terms;
use crate::rocketmq::delays::Levels;
use crate::rocketmq::topics::{self, RETRY_PREFIX};
use crate::{Position, QueueInfo, Result, Start, Store};

pub fn upgrade(store: &Store, terms: &Terms<'_>) -> Result<()> {
    let saved = topics::storage::read(store)?;
    if saved.has_timed_retries {
        return Ok(());
    }
    let mut settings = saved.settings;
    let delays = Levels(terms.retry_delays.to_vec());
    for QueueInfo { topic, queue, min_offset, max_offset, .. } in store.queues()? {
        let Some(group) = topic.strip_prefix(RETRY_PREFIX).filter(|group| !group.is_empty()) else {
            continue;
        };
        let Ok(position) = store.position(group, &topic, queue) else { continue };
        let from = position.unwrap_or(min_offset).clamp(min_offset, max_offset);
        let mut reader = store.reader(&topic, queue, Start::At(from))?;
        while let Some(record) = reader.next_batch_before(max_offset, 1, usize::MAX)?.pop() {
            let due_ms = delays.due_ms(queue as i32 + 1, record.store_ms());
            let retry = record.to_message().queue(0).deliver_at_ms(due_ms);
            drop(store.append_atomic(&[retry], &[Position::new(group, &topic, queue, reader.position())])?);
        }
    }
    store.flush()?;
    for (_, topic) in settings.topics.iter_mut().filter(|(name, _)| name.starts_with(RETRY_PREFIX)) {
        topic.read_queues = 1;
        topic.write_queues = 1;
    }
    topics::storage::write(store, settings)
}
