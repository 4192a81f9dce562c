//! A broker's own queues: their names, and reading them.

pub use crate::format::broker_topics::{HALF_TOPIC, ROCKSDB_HALF_TOPIC, TIMER_TOPIC, WORK_TOPICS};
pub use crate::format::origin::REAL_TOPIC;
use crate::format::properties::MOVED;
use crate::{QueueOffset, Record, Result, Start, Store};

/// Each of its messages lists queue offsets in [`HALF_TOPIC`] that have been decided.
pub const DECISION_TOPIC: &str = "RMQ_SYS_TRANS_OP_HALF_TOPIC";
/// The group under which a broker keeps its place in those two.
pub const CHECKER_GROUP: &str = "CID_RMQ_SYS_TRANS";
/// Lists what has been decided in [`ROCKSDB_HALF_TOPIC`].
pub const ROCKSDB_DECISION_TOPIC: &str = "RMQ_SYS_ROCKSDB_TRANS_OP_HALF_TOPIC";

pub const HALF_TOPICS: [&str; 2] = [HALF_TOPIC, ROCKSDB_HALF_TOPIC];
pub const DECISION_TOPICS: [&str; 2] = [DECISION_TOPIC, ROCKSDB_DECISION_TOPIC];
/// With [`REAL_TOPIC`], where a message in one of these topics is to go.
pub const REAL_QUEUE: &str = "REAL_QID";

/// Visits a queue's messages from an offset on, or from the first that is left.
///
/// It passes over those that `put` has copied from a store in which they were finished.
pub fn for_each(
    store: &Store,
    topic: &str,
    queue: u32,
    from: u64,
    mut visit: impl FnMut(Record) -> Result<()>,
) -> Result<()> {
    let mut reader = store.reader(topic, queue, Start::Earliest)?;
    let bounds = reader.bounds()?;
    reader.seek(Start::At(QueueOffset(from).clamp(bounds.start, bounds.end)))?;
    while let Some(record) = reader.try_next()? {
        if record.property(MOVED) != Some("finished") {
            visit(record)?;
        }
    }
    Ok(())
}
