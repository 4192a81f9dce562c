//! The topics, and how many queues each has.
//!
//! They are kept in a file beside the store's. One that the file lacks is made up from the store's queues, so no
//! message depends on it.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, watch};
use uringlog::{Message, Store};

use super::ServeArgs;
use super::codes::status;
use super::requests::{Refusal, Reply};

pub const RETRY_PREFIX: &str = "%RETRY%";
pub const DEAD_PREFIX: &str = "%DLQ%";
/// The topic whose route a producer takes for one that has none yet.
pub const TEMPLATE: &str = "TBW102";
/// Where the messages of transactions go that nobody decides.
pub const ABANDONED: &str = "TRANS_CHECK_MAX_TIME_TOPIC";
pub const MAX_QUEUES: u32 = 1024;
/// A backup knows this name too.
const FILE: &str = "uringlog.topics.json";
const VERSION: u32 = 1;
/// A broker gives these a meaning of its own.
const RESERVED: [&str; 4] = [TEMPLATE, "SCHEDULE_TOPIC_XXXX", "RMQ_SYS_TRANS_", "rmq_sys_"];

/// The bits of `perm`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    Inherit = 1,
    Write = 2,
    Read = 4,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Topic {
    pub read_queues: u32,
    pub write_queues: u32,
    pub perm: u32,
}

#[derive(Debug, Serialize, Deserialize)]
struct Saved {
    version: u32,
    topics: BTreeMap<String, Topic>,
}

#[derive(Debug)]
pub struct Topics {
    all: RefCell<BTreeMap<String, Topic>>,
    /// Counts the changes.
    pub changes: watch::Sender<u64>,
    /// The count that the file has.
    saved: Cell<u64>,
    saving: Mutex<()>,
    path: PathBuf,
    queues: u32,
    retry_queues: u32,
    limit: usize,
}

impl Topics {
    pub fn load(args: &ServeArgs, store: &Store) -> anyhow::Result<Self> {
        let path = args.dir.join(FILE);
        let saved = read(&path).with_context(|| {
            format!("cannot use {}; without it, topics are made up from the queues", path.display())
        })?;
        let mut topics = Self {
            all: RefCell::default(),
            changes: watch::Sender::new(0),
            saved: Cell::new(0),
            saving: Mutex::new(()),
            path,
            queues: args.queues,
            retry_queues: (args.retry_delays.len() as u32).clamp(1, MAX_QUEUES),
            limit: args.max_topics,
        };
        let mut all = BTreeMap::new();
        for queue in store.queues()? {
            let topic = all.entry(queue.topic.clone()).or_insert_with(|| topics.fresh(&queue.topic));
            topic.read_queues = topic.read_queues.max((queue.queue + 1).min(MAX_QUEUES));
        }
        all.retain(|name, _| check_name(name).is_ok());
        all.extend(saved);
        *topics.all.get_mut() = all;
        Ok(topics)
    }

    pub fn all(&self) -> Ref<'_, BTreeMap<String, Topic>> {
        self.all.borrow()
    }

    pub fn template(&self) -> Topic {
        let topic = self.fresh(TEMPLATE);
        Topic { perm: topic.perm | Access::Inherit as u32, ..topic }
    }

    /// The topic as it is, or as its first use would make it.
    pub fn peek(&self, name: &str) -> Reply<Topic> {
        let known = self.all.borrow().get(name).copied();
        known.map_or_else(|| self.check_new(name).map(|()| self.fresh(name)), Ok)
    }

    /// Checks that a queue may be used so.
    pub fn check(&self, name: &str, queue: u32, access: Access) -> Reply<Topic> {
        let topic = self.peek(name)?;
        let queues = if access == Access::Write { topic.write_queues } else { topic.read_queues };
        if topic.perm & access as u32 == 0 {
            return Err(Refusal::new(
                status::NO_PERMISSION,
                format_args!("the permissions of topic {name} forbid this"),
            ));
        }
        if queue >= queues {
            return Err(Refusal::error(format_args!(
                "topic {name} has {queues} queues, so there is no queue {queue}"
            )));
        }
        Ok(topic)
    }

    /// As [`check`](Self::check), and it creates the topic if need be.
    pub fn open(&self, name: &str, queue: u32, access: Access) -> Reply<Topic> {
        let topic = self.check(name, queue, access)?;
        if !self.all.borrow().contains_key(name) {
            self.set(name, topic)?;
        }
        Ok(topic)
    }

    pub fn set(&self, name: &str, topic: Topic) -> Reply<()> {
        self.peek(name)?;
        self.all.borrow_mut().insert(name.to_owned(), topic);
        self.changes.send_modify(|count| *count += 1);
        Ok(())
    }

    /// Makes the changes so far durable.
    pub async fn save(&self) -> Reply<()> {
        let _saving = self.saving.lock().await;
        let changes = *self.changes.borrow();
        if changes != self.saved.get() {
            let (path, saved) =
                (self.path.clone(), Saved { version: VERSION, topics: self.all.borrow().clone() });
            let written = tokio::task::spawn_blocking(move || replace(&path, &saved))
                .await
                .unwrap_or_else(|cause| Err(cause.into()));
            written.map_err(|cause| {
                Refusal::error(format_args!("cannot write {}: {cause}", self.path.display()))
            })?;
            self.saved.set(changes);
        }
        Ok(())
    }

    fn check_new(&self, name: &str) -> Reply<()> {
        check_name(name)?;
        // Ordinary topics must not crowd out those that keep failed messages.
        let limit = match name {
            ABANDONED => usize::MAX,
            _ if name.starts_with(RETRY_PREFIX) || name.starts_with(DEAD_PREFIX) => {
                self.limit.saturating_mul(3)
            }
            _ => self.limit,
        };
        if self.all.borrow().len() >= limit {
            let text = format!("topic {name} cannot be created: --max-topics is {}", self.limit);
            return Err(Refusal::new(status::TOPIC_NOT_EXIST, text));
        }
        Ok(())
    }

    fn fresh(&self, name: &str) -> Topic {
        let queues = match name {
            _ if name.starts_with(RETRY_PREFIX) => self.retry_queues,
            _ if name.starts_with(DEAD_PREFIX) => 1,
            _ => self.queues,
        };
        Topic { read_queues: queues, write_queues: queues, perm: Access::Read as u32 | Access::Write as u32 }
    }
}

fn check_name(name: &str) -> Reply<()> {
    if RESERVED
        .iter()
        .any(|reserved| name == *reserved || reserved.ends_with('_') && name.starts_with(reserved))
    {
        return Err(Refusal::unsupported(status::NO_PERMISSION, format_args!("the system topic {name}")));
    }
    Message::new(name, b"").validate().map_err(|error| Refusal::new(status::TOPIC_NOT_EXIST, error))
}

fn read(path: &Path) -> anyhow::Result<BTreeMap<String, Topic>> {
    let saved: Saved = match fs::read(path) {
        Err(cause) if cause.kind() == io::ErrorKind::NotFound => return Ok(BTreeMap::new()),
        bytes => serde_json::from_slice(&bytes?)?,
    };
    ensure!(
        saved.version == VERSION,
        "it has format version {}, and this release knows {VERSION}",
        saved.version
    );
    Ok(saved.topics)
}

fn replace(path: &Path, saved: &Saved) -> io::Result<()> {
    let next = path.with_extension("new");
    let mut file = File::create(&next)?;
    file.write_all(&serde_json::to_vec_pretty(saved)?)?;
    file.sync_data()?;
    fs::rename(&next, path)?;
    path.parent().map_or(Ok(()), |dir| File::open(dir)?.sync_all())
}
