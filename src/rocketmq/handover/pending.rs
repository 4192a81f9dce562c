//! Finding a broker's work in flight: the records in its own topics that it has not finished with.

use std::collections::BTreeSet;

use super::broker_files::Tables;
use super::queues::for_each;
use super::{popped, timers, transactions};
use crate::format::entry::SCHEDULE_TOPIC;
use crate::{LogOffset, QueueInfo, Result, Store};

/// The log offsets of the records that are still to be delivered or decided. Those of one queue are in its order.
/// The timers that are notes of pops come apart.
pub fn find(
    store: &Store,
    tables: &Tables,
    queues: &[QueueInfo],
) -> Result<(BTreeSet<LogOffset>, Vec<LogOffset>)> {
    let mut pending = BTreeSet::new();
    for queue in queues.iter().filter(|queue| queue.topic == SCHEDULE_TOPIC) {
        let delivered = tables.delays.get(&(queue.queue + 1)).copied().unwrap_or(0);
        for_each(store, SCHEDULE_TOPIC, queue.queue, delivered, |record| {
            pending.insert(record.offset());
            Ok(())
        })?;
    }
    let mut pop_notes = Vec::new();
    for timer in timers::find(store, tables)? {
        if popped::is_note(&store.read(timer)?) {
            pop_notes.push(timer);
        } else {
            pending.insert(timer);
        }
    }
    pop_notes.sort_unstable();
    pending.extend(transactions::find(store, tables)?);
    Ok((pending, pop_notes))
}
