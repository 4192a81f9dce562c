//! What a broker has in flight, or is set up to do, that we cannot carry on.

use super::broker_files::{self, Tables};
use crate::rocketmq::remoting::lenient::Lenient;
use crate::rocketmq::topics::{MAX_QUEUES, RETRY_PREFIX};
use crate::{QueueInfo, Result, Store};

const REVIVE_PREFIX: &str = "rmq_sys_REVIVE_LOG_";
const REVIVE_GROUP: &str = "CID_RMQ_SYS_REVIVE_GROUP";
/// The directories in which a broker can keep state in RocksDB, and what that is.
const IN_ROCKSDB: [(&str, &str); 6] = [
    ("config/consumerOffsets", "positions"),
    ("config/topics", "topics"),
    ("config/subscriptionGroups", "groups"),
    ("config/metadata", "positions, topics and groups"),
    ("config/rdb", "positions, topics and groups"),
    ("kvStore", "pop consumers' state"),
];

/// One phrase for each kind.
pub fn find(store: &Store, tables: &Tables, queues: &[QueueInfo]) -> Result<Vec<String>> {
    let disk = store.disk();
    let lag = |queue: &QueueInfo, group: &str| {
        let position = tables.position(&queue.topic, group, queue.queue).unwrap_or(0);
        queue.max_offset.0.saturating_sub(position.max(queue.min_offset.0))
    };
    let revivals = queues.iter().filter(|queue| queue.topic.starts_with(REVIVE_PREFIX));
    let pop_retries = queues.iter().filter_map(|queue| Some(lag(queue, pop_group(tables, &queue.topic)?)));
    let table =
        |name: &str, member: &str| broker_files::read_json(disk, name).map(|it| it.member(member).clone());
    let modes = table("messageRequestMode.json", "messageRequestModeMap")?;
    let modes = modes.members().flat_map(|(_, groups)| groups.members());
    let pop_groups = modes.filter(|(_, mode)| mode.field::<String>("mode").as_deref() == Some("POP"));
    let counts = [
        (
            revivals.map(|queue| lag(queue, REVIVE_GROUP)).sum(),
            "records of popped messages that may not be acknowledged",
        ),
        (pop_retries.sum(), "messages that wait to be popped again"),
        (pop_groups.count() as u64, "subscriptions that are set to pop"),
        (
            table("topicQueueMapping.json", "topicQueueMappingInfoMap")?.members().count() as u64,
            "static topics",
        ),
        (
            table("tieredStoreMetadata.json", "topicMetadataTable")?.members().count() as u64,
            "topics whose older messages may be in tiered storage",
        ),
    ];
    let mut found: Vec<String> = counts
        .into_iter()
        .filter(|(count, _)| *count > 0)
        .map(|(count, what)| format!("{count} {what}"))
        .collect();
    for (name, topic) in &tables.topics {
        if let Some(attribute) = topic.unsupported_attribute() {
            found.push(format!("the attribute {attribute} of topic {name}"));
        }
        if topic.read_queues.max(topic.write_queues) > MAX_QUEUES {
            found.push(format!("the queues of topic {name} beyond the first {MAX_QUEUES}"));
        }
    }
    for (dir, what) in IN_ROCKSDB {
        if broker_files::has_database(disk, dir)? {
            found.push(format!("{what} in RocksDB, in {dir}"));
        }
    }
    Ok(found)
}

/// The group whose pop consumers retry through this topic. It is named `%RETRY%GROUP_TOPIC` or `%RETRY%GROUP+TOPIC`.
fn pop_group<'a>(tables: &Tables, topic: &'a str) -> Option<&'a str> {
    let name = topic.strip_prefix(RETRY_PREFIX).filter(|name| !tables.groups.contains_key(*name))?;
    let by_underscore = || {
        let mut splits = name.match_indices('_').map(|(at, _)| (&name[..at], &name[at + 1..]));
        splits.find(|(group, topic)| tables.groups.contains_key(*group) && tables.topics.contains_key(*topic))
    };
    name.split_once('+').or_else(by_underscore).map(|(group, _)| group)
}
