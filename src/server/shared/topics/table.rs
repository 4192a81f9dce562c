//! The topics and the groups' settings in memory, and the rules for creating a topic.

use std::cell::{Cell, Ref, RefCell};
use std::collections::HashSet;

use tokio::sync::watch;

use super::names::check_name;
use crate::clock::Clock;
use crate::rocketmq::topics::{
    ABANDONED, Access, DEAD_LETTER_PREFIX, Group, MAX_QUEUES, RETRY_PREFIX, Settings, TRACES, Topic,
};
use crate::server::config::Config;
use crate::server::shared::error::{ServeError, ServeResult};
use crate::{QueueInfo, Store};

/// How many topics that do not exist are remembered as having had a route.
const MAX_OFFERED: usize = 4096;

/// Every topic that the server knows, with its queue counts and permissions.
#[derive(Debug)]
pub struct Topics {
    settings: RefCell<Settings>,
    version: watch::Sender<Version>,
    /// Whether a topic has been created or widened by its use since the last save.
    pub(super) is_dirty: Cell<bool>,
    /// Whether a topic has lost queues since the store's were listed. A message may have come meanwhile.
    pub has_shrunk: Cell<bool>,
    /// The topics whose route clients have got before they existed. They must get as many queues as that had.
    offered: RefCell<HashSet<String>>,
    store: Store,
    default_queues: u32,
    auto_create: bool,
    limit: usize,
}

/// It changes only when a topic does. A NameServer takes a new one as a reason to reset what operators have set there.
#[derive(Clone, Copy, Debug)]
pub struct Version {
    pub counter: u64,
    pub time_ms: i64,
}

/// How many queues a topic has.
#[derive(Clone, Copy, Debug)]
pub struct Queues {
    pub read: u32,
    pub write: u32,
}

/// One explicit change. `None` deletes.
#[derive(Clone, Debug)]
pub enum Edit {
    Topic(String, Option<Topic>),
    Group(String, Option<Group>),
    /// Whether a group may read a topic.
    Readable {
        group: String,
        topic: String,
        is_readable: bool,
    },
}

impl Edit {
    pub(super) fn apply(self, settings: &mut Settings) {
        match self {
            Self::Topic(name, Some(topic)) => drop(settings.topics.insert(name, topic)),
            Self::Topic(name, None) => drop(settings.topics.remove(&name)),
            Self::Group(name, Some(group)) => drop(settings.groups.insert(name, group)),
            Self::Group(name, None) => {
                settings.groups.remove(&name);
                settings.forbidden.remove(&name);
            }
            Self::Readable { group, topic, is_readable } => {
                let others = settings.forbidden_bits(&group, &topic) & !(Access::Read as u32);
                let bits = if is_readable { others } else { others | Access::Read as u32 };
                settings.set_forbidden_bits(&group, &topic, bits);
            }
        }
    }
}

impl Topics {
    pub fn new(config: &Config, store: Store, saved: Settings) -> Self {
        Self {
            settings: RefCell::new(saved),
            version: watch::Sender::new(Version { counter: 0, time_ms: Clock::default().now_ms() }),
            is_dirty: Cell::new(false),
            has_shrunk: Cell::new(false),
            offered: RefCell::default(),
            store,
            default_queues: config.queues,
            auto_create: config.auto_create,
            limit: config.max_topics,
        }
    }

    pub fn settings(&self) -> Ref<'_, Settings> {
        self.settings.borrow()
    }

    /// Follows the changes.
    pub fn subscribe(&self) -> watch::Receiver<Version> {
        self.version.subscribe()
    }

    /// The topic whose route a producer uses for one that has none yet. There is none if topics are not created so.
    pub fn template(&self) -> Option<Topic> {
        let topic = Topic::with_queues(self.default_queues);
        self.auto_create.then_some(Topic { perm: topic.perm | Access::Inherit as u32, ..topic })
    }

    /// A topic that exists.
    pub fn get(&self, name: &str) -> ServeResult<Topic> {
        self.settings().topics.get(name).cloned().ok_or_else(|| does_not_exist(name))
    }

    /// A group's settings, or the defaults.
    pub fn group(&self, name: &str) -> Group {
        self.settings().groups.get(name).cloned().unwrap_or_default()
    }

    /// Whether no operator has forbidden the group to read the topic.
    pub fn is_readable_by(&self, group: &str, topic: &str) -> bool {
        self.settings().forbidden_bits(group, topic) & Access::Read as u32 == 0
    }

    /// The topic for a route: as it is, or as its first use will create it.
    pub fn offer(&self, name: &str) -> ServeResult<Topic> {
        if let Ok(topic) = self.get(name) {
            return Ok(topic);
        }
        let topic = self.proposed(name, Access::Read)?;
        let mut offered = self.offered.borrow_mut();
        if offered.len() >= MAX_OFFERED {
            offered.clear();
        }
        offered.insert(name.to_owned());
        Ok(topic)
    }

    /// Checks that a queue may be read or written. It creates nothing.
    pub fn check(&self, name: &str, queue: u32, access: Access) -> ServeResult<Queues> {
        let settings = self.settings();
        let proposed;
        let topic = match settings.topics.get(name) {
            Some(topic) => topic,
            None => {
                proposed = self.proposed(name, access)?;
                &proposed
            }
        };
        if topic.perm & access as u32 == 0 {
            return Err(ServeError::Forbidden(format!("the permissions of topic {name} forbid this")));
        }
        // As in a broker, a producer whose route is out of date may still use a queue that is only read.
        let count = if access == Access::Write {
            topic.write_queues.max(topic.read_queues)
        } else {
            topic.read_queues
        };
        if queue >= count && !(topic.may_grow && queue < self.default_queues) {
            return Err(ServeError::Other(format!(
                "topic {name} has {count} queues, so there is no queue {queue}"
            )));
        }
        Ok(Queues { read: topic.read_queues, write: topic.write_queues })
    }

    /// Creates a topic by its first use, in `queue`. Call it after [`check`](Self::check), once the request cannot
    /// fail. A producer may propose a lower count of queues than the server's.
    pub fn create_if_absent(&self, name: &str, queue: u32, proposed_queues: Option<u32>) {
        let is_new = match self.settings().topics.get(name) {
            Some(topic) if topic.may_grow && queue >= topic.write_queues => false,
            Some(_) => return,
            None => true,
        };
        let mut topic = self.default_for(name);
        let was_offered = self.offered.borrow_mut().remove(name);
        if let Some(count) = proposed_queues.filter(|count| (queue + 1..topic.write_queues).contains(count))
            && is_new
            && !was_offered
        {
            topic = Topic { may_grow: true, ..Topic::with_queues(count) };
        }
        self.apply(Edit::Topic(name.to_owned(), Some(topic)));
        self.is_dirty.set(true);
    }

    /// Whether the topic exists, and its route does not let consumers read this queue.
    pub fn hides(&self, name: &str, queue: u32) -> bool {
        self.settings().topics.get(name).is_some_and(|topic| (topic.read_queues..MAX_QUEUES).contains(&queue))
    }

    /// Raises a topic's count of read queues if need be, since consumers must find the messages in this one.
    pub fn uncover(&self, name: &str, queue: u32) {
        if self.hides(name, queue)
            && let Ok(topic) = self.get(name)
        {
            let read_queues = queue + 1;
            tracing::warn!(
                "topic {name} now has {read_queues} read queues, since queue {queue} has unread messages"
            );
            self.apply(Edit::Topic(name.to_owned(), Some(Topic { read_queues, ..topic })));
            self.is_dirty.set(true);
        }
    }

    /// Adds the topics that have queues in the store and are not known yet. The limit on topics does not apply, since
    /// the messages are there already.
    pub fn adopt(&self, queues: &[QueueInfo]) {
        let unlisted = self.settings().unlisted_topics(queues, self.default_queues);
        for (name, topic) in unlisted {
            self.apply(Edit::Topic(name, Some(topic)));
        }
    }

    pub(super) fn apply(&self, edit: Edit) {
        let changes_topic =
            matches!(&edit, Edit::Topic(name, topic) if self.settings().topics.get(name) != topic.as_ref());
        if let Edit::Topic(name, topic) = &edit {
            let count = |topic: Option<&Topic>| topic.map(|topic| topic.read_queues);
            self.has_shrunk
                .update(|had| had || count(topic.as_ref()) < count(self.settings().topics.get(name)));
        }
        edit.apply(&mut self.settings.borrow_mut());
        if changes_topic {
            let time_ms = Clock::default().now_ms();
            self.version.send_modify(|version| *version = Version { counter: version.counter + 1, time_ms });
        }
    }

    /// Checks that an explicit change keeps `settings` within the limits.
    pub(super) fn check_edit(&self, edit: &Edit, settings: &Settings) -> ServeResult<()> {
        match edit {
            Edit::Topic(name, Some(_)) if !settings.topics.contains_key(name) => {
                self.check_new(name, settings.topics.len())
            }
            Edit::Group(name, Some(_))
                if !settings.groups.contains_key(name) && settings.groups.len() >= self.limit =>
            {
                Err(ServeError::Other(format!(
                    "group {name} cannot be set up: --max-topics is {}",
                    self.limit
                )))
            }
            Edit::Readable { group, topic, is_readable: false } => {
                check_name(topic)?;
                let count: usize = settings.forbidden.values().map(|topics| topics.len()).sum();
                if count >= self.limit && settings.forbidden_bits(group, topic) == 0 {
                    let limit = self.limit;
                    let text = format!("no more topics can be forbidden to groups: --max-topics is {limit}");
                    return Err(ServeError::Other(text));
                }
                Ok(())
            }
            _ => Ok(()),
        }
    }

    /// The topic that a first use would create.
    fn proposed(&self, name: &str, access: Access) -> ServeResult<Topic> {
        self.check_new(name, self.settings().topics.len())?;
        // Only a send brings a deleted topic back. Otherwise any consumer that is still running would.
        let stays_deleted = access == Access::Read && self.store.was_deleted(name);
        if (!self.auto_create || stays_deleted) && !is_servers_own(name) {
            return Err(does_not_exist(name));
        }
        Ok(self.default_for(name))
    }

    /// Checks that a topic may be added to `count` others.
    fn check_new(&self, name: &str, count: usize) -> ServeResult<()> {
        check_name(name)?;
        // Ordinary topics must not crowd out those that keep failed messages.
        let limit = if name == ABANDONED {
            usize::MAX
        } else if is_servers_own(name) {
            self.limit.saturating_mul(3)
        } else {
            self.limit
        };
        if count >= limit {
            let text = format!("topic {name} cannot be created: --max-topics is {}", self.limit);
            return Err(ServeError::NoTopic(text));
        }
        Ok(())
    }

    fn default_for(&self, name: &str) -> Topic {
        self.settings().default_topic(name, self.default_queues)
    }
}

/// Whether a topic is created when it is needed, even if ordinary ones are not.
fn is_servers_own(name: &str) -> bool {
    name.starts_with(RETRY_PREFIX)
        || name.starts_with(DEAD_LETTER_PREFIX)
        || [ABANDONED, TRACES].contains(&name)
}

fn does_not_exist(name: &str) -> ServeError {
    ServeError::NoTopic(format!("topic {name} does not exist"))
}
