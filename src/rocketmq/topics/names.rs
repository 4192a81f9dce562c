//! Topic names that have a meaning in RocketMQ.

pub use crate::format::broker_topics::{DEAD_LETTER_PREFIX, RETRY_PREFIX};

/// A producer uses this topic's route for a topic that has none yet.
pub const TEMPLATE: &str = "TBW102";
/// Where the messages of transactions go that nobody decides.
pub const ABANDONED: &str = "TRANS_CHECK_MAX_TIME_TOPIC";
/// Where clients send their traces.
pub const TRACES: &str = "RMQ_SYS_TRACE_TOPIC";
/// A broker keeps these for its own use, so a store that it may take over must not have them.
const SYSTEM_TOPICS: [&str; 2] = [TEMPLATE, "SCHEDULE_TOPIC_XXXX"];
const SYSTEM_PREFIXES: [&str; 3] = ["RMQ_SYS_TRANS_", "RMQ_SYS_ROCKSDB_TRANS_", "rmq_sys_"];

/// Whether this is one of a broker's own topics, which clients here never see.
pub fn is_system(name: &str) -> bool {
    SYSTEM_TOPICS.contains(&name) || SYSTEM_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
