//! Making a thinned log one that a broker reads rightly.
//!
//! A broker cannot step over a queue entry without also skipping the live ones after it in that segment. So a topic with gaps
//! is appended again, and what it had before expires. If that is cut short, some of its messages are there twice.

use crate::{Position, QueueOffset, Result, Start, Store};

/// Returns how many messages it has appended again.
pub fn close(store: &Store) -> Result<u64> {
    store.remove_dead_messages()?;
    let mut count = 0;
    let topics = store.topics_with_gaps()?;
    for topic in &topics {
        count += append_again(store, topic)?;
    }
    if !topics.is_empty() {
        store.remove_dead_messages()?;
    }
    for (topic, _) in store.topics()?.iter().filter(|(_, settings)| settings.has_own_retention()) {
        tracing::warn!("a broker applies its own retention to topic {topic}, and not that topic's settings");
    }
    Ok(count)
}

/// Appends a topic's messages again, and moves its groups to the copies of those that they have yet to read.
fn append_again(store: &Store, topic: &str) -> Result<u64> {
    let begun_at = store.stats().written;
    let positions = store.positions()?;
    let mut moved = Vec::new();
    let mut count = 0;
    for queue in store.queues()?.iter().filter(|queue| queue.topic == topic) {
        let mut groups =
            Vec::from_iter(positions.iter().filter(|it| it.topic == topic && it.queue == queue.queue));
        let mut next = queue.max_offset;
        let mut reader = store.reader(topic, queue.queue, Start::Earliest)?;
        while let Some(record) = reader.try_next()?.filter(|record| record.queue_offset() < queue.max_offset)
        {
            let reached = groups.extract_if(.., |saved| saved.position <= record.queue_offset());
            moved.extend(reached.map(|saved| Position::new(&saved.group, topic, queue.queue, next)));
            drop(store.append(record.to_message())?);
            next = QueueOffset(next.0 + 1);
            count += 1;
        }
        moved.extend(groups.iter().map(|saved| Position::new(&saved.group, topic, queue.queue, next)));
    }
    store.save_positions(&moved)?;
    store.expire_topic(topic, begun_at)?;
    Ok(count)
}
