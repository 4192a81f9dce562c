//! Telling a work queue that something else has changed its group's jobs, so that its own copy of them is stale.

use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Weak};

use foldhash::HashMap;

use crate::format::state::Change;
use crate::sync::Watermark;

#[derive(Debug)]
pub struct Watcher {
    pub group: String,
    pub topics: [String; 3],
    /// Counts the reasons for a waiting worker to look again, other than new messages.
    pub changes: Watermark,
    /// It is changed and relied on only under the overlay's lock, so `Relaxed` is enough.
    is_stale: AtomicBool,
}

impl Watcher {
    pub fn new(group: &str, topics: [String; 3]) -> Arc<Self> {
        Arc::new(Self { group: group.to_owned(), topics, changes: Watermark::new(0), is_stale: true.into() })
    }

    pub fn is_stale(&self) -> bool {
        self.is_stale.load(Ordering::Relaxed)
    }

    /// Says whether it was stale before.
    pub(super) fn set_stale(&self, is_stale: bool) -> bool {
        self.is_stale.swap(is_stale, Ordering::Relaxed)
    }
}

#[derive(Debug, Default)]
pub struct Watchers {
    by_group: HashMap<String, Vec<Weak<Watcher>>>,
    /// Those that have become stale. Their workers are woken once the overlay's lock is released.
    pub to_wake: Vec<Arc<Watcher>>,
}

impl Watchers {
    pub fn add(&mut self, watcher: &Arc<Watcher>) {
        self.by_group.retain(|_, all| {
            all.retain(|other| other.strong_count() > 0 && other.as_ptr() != Arc::as_ptr(watcher));
            !all.is_empty()
        });
        self.by_group.entry(watcher.group.clone()).or_default().push(Arc::downgrade(watcher));
    }

    pub fn note(&mut self, change: &Change<'_>) {
        match *change {
            Change::Position { group, topic, saved_at: None, .. } | Change::Jobs { group, topic, .. } => {
                self.mark(Some(group), Some(topic))
            }
            Change::GroupDeleted { group } => self.mark(Some(group), None),
            Change::TopicDeleted { topic, before: None } => self.mark(None, Some(topic)),
            _ => {}
        }
    }

    /// Marks those of a group and a topic as stale. `None` stands for any.
    pub fn mark(&mut self, group: Option<&str>, topic: Option<&str>) {
        let of_group = group.and_then(|group| self.by_group.get(group));
        let of_all = group.is_none().then(|| self.by_group.values()).into_iter().flatten();
        for watcher in of_all.chain(of_group).flatten().filter_map(Weak::upgrade) {
            if topic.is_none_or(|topic| watcher.topics.iter().any(|own| own == topic))
                && !watcher.set_stale(true)
            {
                self.to_wake.push(watcher);
            }
        }
    }
}
