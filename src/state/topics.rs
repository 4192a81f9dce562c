//! What the queues of one topic share: their list, a notification for any of them, and which messages readers may see.
//!
//! The offsets are stored with `Release`, before a deletion's ticket can be ready or thinning can remove a record.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering};
use std::sync::{Arc, Mutex};

use foldhash::HashMap;

use crate::clock::Clock;
use crate::format::record::View;
use crate::sync::{Watermark, lock};
use crate::{Compression, TopicSettings};

#[derive(Debug)]
pub struct Topic {
    /// The log offset up to which dispatch had got when it last added to one of the queues.
    pub notifications: Watermark,
    /// The ids of the queues, in the order in which they appeared.
    pub queues: Mutex<Vec<u32>>,
    settings: Mutex<TopicSettings>,
    deleted_before: AtomicU64,
    expired_before: AtomicU64,
    doubtful_before: AtomicU64,
}

impl Topic {
    fn new() -> Self {
        Self {
            notifications: Watermark::new(0),
            queues: Mutex::default(),
            settings: Mutex::default(),
            deleted_before: AtomicU64::new(0),
            expired_before: AtomicU64::new(0),
            doubtful_before: AtomicU64::new(0),
        }
    }

    pub fn settings(&self) -> TopicSettings {
        *lock(&self.settings)
    }

    /// The topic's records before this log offset are deleted. To readers they are as good as expired.
    pub fn deleted_before(&self) -> u64 {
        self.deleted_before.load(Ordering::Acquire)
    }

    /// Its messages before this log offset have expired, although their segments may still be in the log.
    pub fn expired_before(&self) -> u64 {
        self.expired_before.load(Ordering::Acquire)
    }

    /// The later of those two.
    pub fn hidden_before(&self) -> u64 {
        self.deleted_before().max(self.expired_before())
    }

    /// Only a record before this log offset can be hidden, or too old.
    #[inline]
    pub fn doubtful_before(&self) -> u64 {
        self.doubtful_before.load(Ordering::Acquire)
    }
}

#[derive(Debug, Default)]
pub struct Topics {
    by_name: Mutex<HashMap<Box<str>, Arc<Topic>>>,
    /// The highest that any topic has had. It lets most lookups skip the lock.
    doubtful_before: AtomicU64,
    /// Whether any topic has had its bodies packed. It does the same for appends, and guards no other data.
    has_packing: AtomicBool,
    clock: Clock,
}

impl Topics {
    pub fn new(clock: Clock) -> Self {
        Self { clock, ..Self::default() }
    }

    pub fn get(&self, name: &str) -> Option<Arc<Topic>> {
        lock(&self.by_name).get(name).cloned()
    }

    /// The topic, or an empty one to wait on.
    pub fn get_or_add(&self, name: &str) -> Arc<Topic> {
        Arc::clone(lock(&self.by_name).entry(name.into()).or_insert_with(|| Arc::new(Topic::new())))
    }

    /// The topics that `is_wanted` accepts, in no order.
    pub fn matching(&self, is_wanted: impl Fn(&Topic) -> bool) -> Vec<(String, Arc<Topic>)> {
        let by_name = lock(&self.by_name);
        let wanted = by_name.iter().filter(|(_, topic)| is_wanted(topic));
        wanted.map(|(name, topic)| (name.to_string(), Arc::clone(topic))).collect()
    }

    pub fn delete_before(&self, name: &str, offset: u64) {
        self.change(name, |topic, _| topic.deleted_before.store(offset, Ordering::Release));
    }

    pub(super) fn expire_before(&self, name: &str, offset: u64) {
        self.change(name, |topic, _| topic.expired_before.store(offset, Ordering::Release));
    }

    pub(super) fn configure(&self, name: &str, new: TopicSettings) {
        self.has_packing.fetch_or(new.compress != Compression::None, Ordering::Relaxed);
        self.change(name, |_, settings| *settings = new);
    }

    fn change(&self, name: &str, change: impl FnOnce(&Topic, &mut TopicSettings)) {
        let topic = self.get_or_add(name);
        let mut settings = lock(&topic.settings);
        change(&topic, &mut settings);
        let doubtful_before = if settings.retention_age.is_some() { u64::MAX } else { topic.hidden_before() };
        topic.doubtful_before.store(doubtful_before, Ordering::Release);
        self.doubtful_before.fetch_max(doubtful_before, Ordering::AcqRel);
    }

    pub fn settings(&self, name: &str) -> TopicSettings {
        lock(&self.by_name).get(name).map(|topic| topic.settings()).unwrap_or_default()
    }

    /// False if no topic has its bodies packed.
    #[inline]
    pub fn may_pack(&self) -> bool {
        self.has_packing.load(Ordering::Relaxed)
    }

    /// The topic's records before this log offset are deleted.
    pub fn deleted_before(&self, name: &str) -> u64 {
        lock(&self.by_name).get(name).map_or(0, |topic| topic.deleted_before())
    }

    /// Whether a record of this topic at this log offset is deleted.
    pub fn is_deleted(&self, name: &str, offset: u64) -> bool {
        offset < self.doubtful_before.load(Ordering::Acquire) && offset < self.deleted_before(name)
    }

    /// The topic's messages that were stored at this time or before are too old. `None` if it has no age of its own.
    pub fn cutoff_ms(&self, topic: &Topic) -> Option<i64> {
        let age = topic.settings().retention_age.filter(|_| self.clock.is_trusted())?;
        Some(self.clock.now_ms().saturating_sub(age.as_millis() as i64))
    }

    /// Whether a message has expired, or been deleted.
    pub fn is_hidden(&self, view: View<'_>) -> bool {
        let is_hidden = |topic: Arc<Topic>| {
            view.offset() < topic.hidden_before() || Some(view.store_ms()) <= self.cutoff_ms(&topic)
        };
        view.offset() < self.doubtful_before.load(Ordering::Acquire)
            && self.get(view.topic()).is_some_and(is_hidden)
    }
}
