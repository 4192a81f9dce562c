//! The topics in memory, and the rules for creating one.

use std::cell::{Cell, Ref, RefCell};

use tokio::sync::watch;

use super::names::{ABANDONED, DEAD_LETTER_PREFIX, RETRY_PREFIX, TEMPLATE, check_name};
use super::topic::{Access, Topic, TopicMap};
use crate::QueueInfo;
use crate::server::config::{Config, MAX_QUEUES};
use crate::server::state::error::{StateError, StateResult};

/// Every topic that the server knows, with its queue counts and permissions.
#[derive(Debug)]
pub struct Topics {
    all: RefCell<TopicMap>,
    /// Counts the changes.
    version: watch::Sender<u64>,
    /// Whether a topic has been created by its first use since the file was written.
    pub(super) is_dirty: Cell<bool>,
    default_queues: u32,
    retry_queues: u32,
    limit: usize,
}

impl Topics {
    pub fn new(config: &Config, saved: TopicMap) -> Self {
        Self {
            all: RefCell::new(saved),
            version: watch::Sender::new(0),
            is_dirty: Cell::new(false),
            default_queues: config.queues,
            retry_queues: (config.retry_delays.len() as u32).clamp(1, MAX_QUEUES),
            limit: config.max_topics,
        }
    }

    pub fn all(&self) -> Ref<'_, TopicMap> {
        self.all.borrow()
    }

    /// Follows the count of changes.
    pub fn subscribe(&self) -> watch::Receiver<u64> {
        self.version.subscribe()
    }

    /// The settings of [`TEMPLATE`].
    pub fn template(&self) -> Topic {
        let topic = self.default_for(TEMPLATE);
        Topic { perm: topic.perm | Access::Inherit as u32, ..topic }
    }

    /// The topic as it is, or as its first use would create it.
    pub fn get_or_default(&self, name: &str) -> StateResult<Topic> {
        let all = self.all.borrow();
        if let Some(topic) = all.get(name) {
            return Ok(*topic);
        }
        self.check_new(name, all.len())?;
        Ok(self.default_for(name))
    }

    /// Checks that a queue may be read or written, and returns its topic. It creates nothing.
    pub fn check(&self, name: &str, queue: u32, access: Access) -> StateResult<Topic> {
        let topic = self.get_or_default(name)?;
        if topic.perm & access as u32 == 0 {
            return Err(StateError::Forbidden(format!("the permissions of topic {name} forbid this")));
        }
        let queues = if access == Access::Write { topic.write_queues } else { topic.read_queues };
        if queue >= queues {
            return Err(StateError::Other(format!(
                "topic {name} has {queues} queues, so there is no queue {queue}"
            )));
        }
        Ok(topic)
    }

    /// Creates a topic by its first use. Call it after [`check`](Self::check), once the request cannot fail.
    pub fn create_if_absent(&self, name: &str) {
        if !self.all.borrow().contains_key(name) {
            debug_assert!(check_name(name).is_ok(), "the name has been checked");
            self.insert(name.to_owned(), self.default_for(name));
            self.is_dirty.set(true);
        }
    }

    /// Adds the topics that have queues in the store and are not known yet. Each gets enough read queues to cover
    /// them. The limit on topics does not apply, since the messages are there already.
    pub fn adopt(&self, queues: &[QueueInfo]) {
        // The store lists its queues in order of topic and id.
        for of_one_topic in queues.chunk_by(|a, b| a.topic == b.topic) {
            let Some(QueueInfo { topic: name, queue: highest, .. }) = of_one_topic.last() else { continue };
            if self.all.borrow().contains_key(name) || check_name(name).is_err() {
                continue;
            }
            let mut topic = self.default_for(name);
            topic.read_queues = topic.read_queues.max((highest + 1).min(MAX_QUEUES));
            self.insert(name.clone(), topic);
        }
    }

    pub(super) fn insert(&self, name: String, topic: Topic) {
        self.all.borrow_mut().insert(name, topic);
        self.version.send_modify(|version| *version += 1);
    }

    /// Checks that a topic may be added to `count` others.
    pub(super) fn check_new(&self, name: &str, count: usize) -> StateResult<()> {
        check_name(name)?;
        // Ordinary topics must not crowd out those that keep failed messages.
        let limit = if name == ABANDONED {
            usize::MAX
        } else if name.starts_with(RETRY_PREFIX) || name.starts_with(DEAD_LETTER_PREFIX) {
            self.limit.saturating_mul(3)
        } else {
            self.limit
        };
        if count >= limit {
            let text = format!("topic {name} cannot be created: --max-topics is {}", self.limit);
            return Err(StateError::NoTopic(text));
        }
        Ok(())
    }

    fn default_for(&self, name: &str) -> Topic {
        let queues = if name.starts_with(RETRY_PREFIX) {
            self.retry_queues
        } else if name.starts_with(DEAD_LETTER_PREFIX) {
            1
        } else {
            self.default_queues
        };
        Topic { read_queues: queues, write_queues: queues, perm: Access::Read as u32 | Access::Write as u32 }
    }
}
