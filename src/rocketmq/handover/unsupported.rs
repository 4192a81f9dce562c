//! What a broker has in flight, or is set up to do, that we cannot carry on.

use super::broker_files::{self, Tables};
use crate::rocketmq::remoting::lenient::Lenient;
use crate::rocketmq::topics::MAX_QUEUES;
use crate::{Result, Store};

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
pub fn find(store: &Store, tables: &Tables) -> Result<Vec<String>> {
    let disk = store.disk();
    let table =
        |name: &str, member: &str| broker_files::read_json(disk, name).map(|it| it.member(member).clone());
    let modes = table("messageRequestMode.json", "messageRequestModeMap")?;
    let modes = modes.members().flat_map(|(_, groups)| groups.members());
    let pop_groups = modes.filter(|(_, mode)| mode.field::<String>("mode").as_deref() == Some("POP"));
    let counts = [
        (pop_groups.count() as u64, "subscriptions of classic clients that are set to pop"),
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
