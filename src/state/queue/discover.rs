//! What the queue directories say when there is no catalog to trust.

use super::{DIR, QueueDir, partition_point};
use crate::Result;
use crate::format::catalog::{MAX_QUEUE_OFFSET, is_queue_file_size};
use crate::format::entry::ENTRY_LEN;
use crate::format::names;
use crate::io::Disk;

/// Light message queues list other topics' records, and are a broker's own affair.
const LIGHT_QUEUE_PREFIX: &str = "%LMQ%";

/// The topic and id of every queue that has a directory. Other names are left alone.
pub fn addresses(disk: &Disk) -> Result<Vec<(String, u32)>> {
    let mut found = Vec::new();
    for topic in disk.list(&disk.path(DIR))? {
        if topic.starts_with(LIGHT_QUEUE_PREFIX) {
            continue;
        }
        let dir = disk.path(DIR).join(&topic);
        if names::check_stored_topic(&topic).is_err() || !disk.is_dir(&dir) {
            tracing::warn!("ignoring {dir:?}, which is no topic");
            continue;
        }
        for name in disk.list(&dir)? {
            match name.parse().ok().filter(|id: &u32| id.to_string() == name && *id <= names::MAX_QUEUE_ID) {
                Some(id) if disk.is_dir(&dir.join(&name)) => found.push((topic.clone(), id)),
                _ => tracing::warn!("ignoring {:?}, which is no queue", dir.join(name)),
            }
        }
    }
    Ok(found)
}

/// The queue file size, taken from the longest file whose name is a multiple of its length.
pub fn infer_file_size(disk: &Disk, addresses: &[(String, u32)]) -> Result<Option<u64>> {
    let mut longest = None;
    for dir in addresses.iter().map(|(topic, id)| disk.path(DIR).join(topic).join(id.to_string())) {
        for name in disk.list(&dir)? {
            let Some(start) = names::parse_offset_name(&name) else { continue };
            if let Some(len) = disk.len(&dir.join(name))?
                && is_queue_file_size(len)
                && start.is_multiple_of(len)
            {
                longest = longest.max(Some(len));
            }
        }
    }
    Ok(longest)
}

/// The queue offset after the last entry whose record has expired. The log cannot tell that any more.
pub fn expired_end(dir: &QueueDir, file_size: u64, log_start: u64) -> Result<u64> {
    let has_expired =
        |at: u64| Ok(dir.read(at, 1)?.first().is_some_and(|entry| entry.has_expired(log_start)));
    for start in dir.list()?.into_iter().rev().filter(|&start| start < MAX_QUEUE_OFFSET / 2) {
        if has_expired(start)? {
            return partition_point(start..start + file_size / ENTRY_LEN, has_expired);
        }
    }
    Ok(0)
}
