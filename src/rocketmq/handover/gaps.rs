//! Making a thinned log one that a broker reads rightly.
//!
//! A broker cannot step over a queue entry without also skipping the live ones after it in that segment. So a topic with gaps
//! is appended again, and what it had before expires. If that is cut short, some of its messages are there twice.

use std::collections::BTreeMap;

use crate::{GroupPosition, Position, QueueOffset, Reader, Result, Start, Store};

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

/// Appends a topic's messages again in the order of the log, and moves its groups to the copies of those that they have yet to read.
fn append_again(store: &Store, topic: &str) -> Result<u64> {
    let begun_at = store.stats().written;
    let positions = store.positions()?;
    let mut queues = Vec::new();
    // Each queue's next message, by its log offset.
    let mut heads = BTreeMap::new();
    for info in store.queues()?.iter().filter(|info| info.topic == topic) {
        let mut reader = store.reader(topic, info.queue, Start::Earliest)?;
        heads.extend(reader.try_next()?.map(|record| (record.offset(), (queues.len(), record))));
        let groups = positions.iter().filter(|it| it.topic == topic && it.queue == info.queue).collect();
        queues.push(Copying { reader, groups, next: info.max_offset });
    }
    let mut moved = Vec::new();
    let mut count = 0;
    while let Some((_, (index, record))) = heads.pop_first().filter(|(offset, _)| *offset < begun_at) {
        let Copying { reader, groups, next } = &mut queues[index];
        let reached = groups.extract_if(.., |saved| saved.position <= record.queue_offset());
        moved.extend(reached.map(|saved| Position::new(&saved.group, topic, saved.queue, *next)));
        drop(store.append(record.to_message())?);
        next.0 += 1;
        count += 1;
        heads.extend(reader.try_next()?.map(|record| (record.offset(), (index, record))));
    }
    for Copying { groups, next, .. } in &queues {
        moved.extend(groups.iter().map(|saved| Position::new(&saved.group, topic, saved.queue, *next)));
    }
    store.save_positions(&moved)?;
    store.expire_topic(topic, begun_at)?;
    Ok(count)
}

/// A queue whose messages are being appended again.
struct Copying<'a> {
    reader: Reader,
    /// The groups that have not been moved yet.
    groups: Vec<&'a GroupPosition>,
    /// The queue offset of the next copy.
    next: QueueOffset,
}
