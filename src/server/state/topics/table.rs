//! The topics, and how many queues each has.
//!
//! They are kept in a file beside the store's. One that the file lacks is made up from the store's queues, so no
//! message depends on it.

use std::cell::{Cell, Ref, RefCell};
use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::Arc;

use anyhow::{Context, ensure};
use serde::{Deserialize, Serialize};
use tokio::sync::{Mutex, oneshot, watch};
use uringlog::{Message, Store};

use super::ServeArgs;
use super::codes::status;
use super::directory::Directory;
use super::pool::Pool;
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

/// A change that takes effect only once the file has it.
#[derive(Debug)]
struct Proposal {
    name: String,
    topic: Topic,
    outcome: oneshot::Sender<Reply<()>>,
}

#[derive(Debug)]
pub struct Topics {
    all: RefCell<BTreeMap<String, Topic>>,
    /// Counts the changes.
    pub changes: watch::Sender<u64>,
    /// Whether `all` has topics that the file lacks.
    is_dirty: Cell<bool>,
    proposals: RefCell<Vec<Proposal>>,
    saving: Mutex<()>,
    directory: Arc<Directory>,
    writer: Pool,
    /// The file's path at the start, for messages only.
    path: PathBuf,
    queues: u32,
    retry_queues: u32,
    limit: usize,
}

impl Topics {
    pub fn load(args: &ServeArgs, store: &Store, directory: Directory) -> anyhow::Result<Self> {
        let path = args.dir.join(FILE);
        let saved = read(&directory).with_context(|| {
            format!("cannot use {}; without it, topics are made up from the queues", path.display())
        })?;
        let mut topics = Self {
            all: RefCell::default(),
            changes: watch::Sender::new(0),
            is_dirty: Cell::new(false),
            proposals: RefCell::default(),
            saving: Mutex::new(()),
            directory: Arc::new(directory),
            writer: Pool::start("topics", 1)?,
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
        known.map_or_else(|| self.check_new(name, self.all.borrow().len()).map(|()| self.fresh(name)), Ok)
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

    /// Creates a topic by its first use, which has passed [`check`](Self::check) and can no longer be refused.
    pub fn create_if_absent(&self, name: &str) {
        if !self.all.borrow().contains_key(name) {
            self.insert(name.to_owned(), self.fresh(name));
            self.is_dirty.set(true);
        }
    }

    /// Creates or changes a topic durably. Nobody sees the change before that, nor at all after an error.
    pub async fn set(&self, name: String, topic: Topic) -> Reply<()> {
        self.peek(&name)?;
        let (outcome, receiver) = oneshot::channel();
        self.proposals.borrow_mut().push(Proposal { name, topic, outcome });
        // Proposals share a write, so an earlier call may be the one that decides this proposal.
        let _saving = self.saving.lock().await;
        if receiver.is_empty() {
            // Each proposal is told the outcome.
            let _ = self.write().await;
        }
        receiver.await.map_err(|_| Refusal::error("saving the topics was interrupted"))?
    }

    /// Makes the topics that were created by their first use durable.
    pub async fn save(&self) -> Reply<()> {
        let _saving = self.saving.lock().await;
        if self.is_dirty.get() { self.write().await } else { Ok(()) }
    }

    /// Writes the topics with the waiting proposals, and then applies or refuses those. The caller holds `saving`.
    async fn write(&self) -> Reply<()> {
        let mut topics = self.all.borrow().clone();
        let accepted = self.add_proposals(&mut topics);
        let previous = (!accepted.is_empty()).then(|| self.all.borrow().clone());
        let was_dirty = self.is_dirty.replace(false);
        let directory = Arc::clone(&self.directory);
        let written = self.writer.run(move || replace_or_restore(&directory, topics, previous)).await;
        let written = written
            .map_err(|cause| Refusal::error(format_args!("cannot write {}: {cause}", self.path.display())));
        if written.is_err() && was_dirty {
            self.is_dirty.set(true);
        }
        for Proposal { name, topic, outcome } in accepted {
            if written.is_ok() {
                self.insert(name, topic);
            }
            let _ = outcome.send(written.clone());
        }
        written
    }

    /// Adds the waiting proposals to `topics` and returns them, apart from those that the limit refuses.
    fn add_proposals(&self, topics: &mut BTreeMap<String, Topic>) -> Vec<Proposal> {
        let mut accepted = Vec::new();
        for proposal in self.proposals.take() {
            let is_new = !topics.contains_key(&proposal.name);
            if is_new && let Err(refusal) = self.check_new(&proposal.name, topics.len()) {
                let _ = proposal.outcome.send(Err(refusal));
                continue;
            }
            topics.insert(proposal.name.clone(), proposal.topic);
            accepted.push(proposal);
        }
        accepted
    }

    fn insert(&self, name: String, topic: Topic) {
        self.all.borrow_mut().insert(name, topic);
        self.changes.send_modify(|count| *count += 1);
    }

    /// Checks that a topic may be added to `count` others.
    fn check_new(&self, name: &str, count: usize) -> Reply<()> {
        check_name(name)?;
        // Ordinary topics must not crowd out those that keep failed messages.
        let limit = match name {
            ABANDONED => usize::MAX,
            _ if name.starts_with(RETRY_PREFIX) || name.starts_with(DEAD_PREFIX) => {
                self.limit.saturating_mul(3)
            }
            _ => self.limit,
        };
        if count >= limit {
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

fn read(directory: &Directory) -> anyhow::Result<BTreeMap<String, Topic>> {
    let Some(bytes) = directory.read(FILE)? else { return Ok(BTreeMap::new()) };
    let saved: Saved = serde_json::from_slice(&bytes)?;
    ensure!(
        saved.version == VERSION,
        "it has format version {}, and this release knows {VERSION}",
        saved.version
    );
    Ok(saved.topics)
}

/// If only the directory's sync fails, the file holds `topics` all the same. So after an error it gets `previous`.
fn replace_or_restore(
    directory: &Directory,
    topics: BTreeMap<String, Topic>,
    previous: Option<BTreeMap<String, Topic>>,
) -> io::Result<()> {
    let replaced = replace(directory, topics);
    if replaced.is_err()
        && let Some(previous) = previous
    {
        // The first error is the one to report.
        let _ = replace(directory, previous);
    }
    replaced
}

fn replace(directory: &Directory, topics: BTreeMap<String, Topic>) -> io::Result<()> {
    let bytes = serde_json::to_vec_pretty(&Saved { version: VERSION, topics })?;
    directory.replace(FILE, &bytes)
}
