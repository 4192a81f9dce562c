//! The topics in which a RocketMQ broker keeps its work in flight, and its consumers' failures.

use super::entry::SCHEDULE_TOPIC;

pub const TIMER_TOPIC: &str = "rmq_sys_wheel_timer";
/// Holds the prepared messages of transactions.
pub const HALF_TOPIC: &str = "RMQ_SYS_TRANS_HALF_TOPIC";
/// Takes its place under `transRocksDBEnable`.
pub const ROCKSDB_HALF_TOPIC: &str = "RMQ_SYS_ROCKSDB_TRANS_HALF_TOPIC";
/// The topics whose messages wait for a time or for a decision.
pub const WORK_TOPICS: [&str; 4] = [SCHEDULE_TOPIC, TIMER_TOPIC, HALF_TOPIC, ROCKSDB_HALF_TOPIC];
/// This group's positions in those say how far their messages have been taken over. No client may see or use it.
pub const TAKE_OVER_GROUP: &str = "CID_RMQ_SYS_URINGLOG";
pub const RETRY_PREFIX: &str = "%RETRY%";
pub const DEAD_LETTER_PREFIX: &str = "%DLQ%";
/// A producer uses this topic's route for a topic that has none yet.
pub const TEMPLATE: &str = "TBW102";
/// Where the messages of transactions go that nobody decides.
pub const ABANDONED: &str = "TRANS_CHECK_MAX_TIME_TOPIC";
/// A broker keeps these for its own use, so a store that it may take over must not have them.
const SYSTEM_TOPICS: [&str; 2] = [TEMPLATE, SCHEDULE_TOPIC];
const SYSTEM_PREFIXES: [&str; 3] = ["RMQ_SYS_TRANS_", "RMQ_SYS_ROCKSDB_TRANS_", "rmq_sys_"];

/// Whether this is one of a broker's own topics, which clients here never see.
pub fn is_system(name: &str) -> bool {
    SYSTEM_TOPICS.contains(&name) || SYSTEM_PREFIXES.iter().any(|prefix| name.starts_with(prefix))
}
