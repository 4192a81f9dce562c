//! What the queues of one topic share: their list, a notification for any of them, and the topic's deletion.

use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use crate::format::record::View;
use crate::format::state;
use crate::sync::{Watermark, lock};

#[derive(Debug)]
pub struct Topic {
    /// The log offset up to which dispatch had got when it last added to one of the queues.
    pub notifications: Watermark,
    /// The ids of the queues, in the order in which they appeared.
    pub queues: Mutex<Vec<u32>>,
    /// Stored with `Release`, before the deletion's ticket can be ready.
    deleted_before: AtomicU64,
}

impl Topic {
    /// The topic's records before this log offset are deleted. To readers they are as good as expired.
    pub fn deleted_before(&self) -> u64 {
        self.deleted_before.load(Ordering::Acquire)
    }
}

#[derive(Debug, Default)]
pub struct Topics {
    by_name: Mutex<HashMap<Box<str>, Arc<Topic>>>,
    /// No topic's records are deleted from this log offset on. It lets most lookups skip the lock.
    last_deletion: AtomicU64,
}

impl Topics {
    pub fn get(&self, name: &str) -> Option<Arc<Topic>> {
        lock(&self.by_name).get(name).cloned()
    }

    /// The topic, or an empty one to wait on.
    pub fn get_or_add(&self, name: &str) -> Arc<Topic> {
        let mut by_name = lock(&self.by_name);
        let topic = by_name.entry(name.into()).or_insert_with(|| {
            let queues = Mutex::default();
            Arc::new(Topic { notifications: Watermark::new(0), queues, deleted_before: AtomicU64::new(0) })
        });
        Arc::clone(topic)
    }

    pub fn delete_before(&self, name: &str, offset: u64) {
        self.get_or_add(name).deleted_before.store(offset, Ordering::Release);
        self.last_deletion.fetch_max(offset, Ordering::AcqRel);
    }

    /// The topic's records before this log offset are deleted.
    pub fn deleted_before(&self, name: &str) -> u64 {
        lock(&self.by_name).get(name).map_or(0, |topic| topic.deleted_before())
    }

    /// Whether a record of this topic at this log offset is deleted.
    pub fn is_deleted(&self, name: &str, offset: u64) -> bool {
        offset < self.last_deletion.load(Ordering::Acquire) && offset < self.deleted_before(name)
    }

    /// Whether a record is one that users see: it is not the store's own, and has not been deleted.
    pub fn is_visible(&self, view: View<'_>) -> bool {
        !view.is_filler() && !state::is_state(view) && !self.is_deleted(view.topic(), view.offset())
    }
}
