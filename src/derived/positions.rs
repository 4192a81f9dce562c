//! Consumer groups' positions: a pair of small files for each group and queue.
//!
//! No two queues share a file, so consumers in several processes can save theirs without a lock.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::Mutex;

use bytes::Buf;

use crate::format::names::{self, MAX_RETRY_TOPIC};
use crate::io::{Disk, Io};
use crate::log::FilePair;
use crate::sync::lock;
use crate::{IoBackend, QueueOffset, Result};

const DIR: &str = "uringlog.groups";
const MAX_GROUP: usize = 255;

/// Where a consumer group stands in one queue.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct GroupPosition {
    /// The group's name.
    pub group: String,
    /// The topic.
    pub topic: String,
    /// The queue within the topic.
    pub queue: u32,
    /// The next message for the group to read.
    pub position: QueueOffset,
    /// How many messages the queue holds from there on.
    pub lag: u64,
}

/// The saved positions of a store's consumer groups.
#[derive(Debug)]
pub struct Positions {
    disk: Disk,
    backend: IoBackend,
    /// Made by the first save.
    saver: Mutex<Option<Saver>>,
}

/// What saving needs, and loading does not.
#[derive(Debug)]
struct Saver {
    io: Io,
    /// The pairs that have been saved to, by their stems.
    pairs: HashMap<PathBuf, FilePair>,
}

impl Positions {
    pub fn new(disk: Disk, backend: IoBackend) -> Self {
        Self { disk, backend, saver: Mutex::new(None) }
    }

    pub fn load(&self, group: &str, topic: &str, queue: u32) -> Result<Option<u64>> {
        let (_, payload) = FilePair::load(&self.disk, &self.stem(group, topic, queue)?)?;
        Ok(payload.and_then(|payload| payload.as_slice().try_get_u64().ok()))
    }

    pub fn save(&self, group: &str, topic: &str, queue: u32, position: u64) -> Result<()> {
        let stem = self.stem(group, topic, queue)?;
        let mut saver = lock(&self.saver);
        let Saver { io, pairs } = match &mut *saver {
            Some(saver) => saver,
            None => {
                saver.insert(Saver { io: Io::new(self.disk.clone(), self.backend)?, pairs: HashMap::new() })
            }
        };
        let files = pairs.entry(stem).or_insert_with_key(|stem| FilePair::new(stem));
        // Another process may have saved since we did, and an operator may have removed the group's folder.
        files.reload(&self.disk)?;
        if !files.both_durable() {
            let mut dir = self.disk.root().to_owned();
            for name in [DIR, group, topic] {
                self.disk.create_dir(&dir.join(name))?;
                io.sync_dir(&dir)?;
                dir.push(name);
            }
        }
        files.save(io, &position.to_be_bytes())
    }

    /// Every saved position. Its lag is left at 0, since only the queues can tell that.
    pub fn list(&self) -> Result<Vec<GroupPosition>> {
        let dirs_in = |dir: PathBuf| -> Result<Vec<String>> {
            let legal = |name: &String| {
                names::check_name("name", name, MAX_GROUP).is_ok() && self.disk.is_dir(&dir.join(name))
            };
            Ok(self.disk.list(&dir)?.into_iter().filter(legal).collect())
        };
        let mut found = Vec::new();
        for group in dirs_in(self.disk.path(DIR))? {
            for topic in dirs_in(self.disk.path(DIR).join(&group))? {
                let files = self.disk.list(&self.disk.path(DIR).join(&group).join(&topic))?;
                let mut queues: Vec<u32> =
                    files.iter().filter_map(|name| name.split_once('.')?.0.parse().ok()).collect();
                queues.sort_unstable();
                queues.dedup();
                for queue in queues.into_iter().filter(|&queue| queue <= names::MAX_QUEUE_ID) {
                    let Some(position) = self.load(&group, &topic, queue)?.map(QueueOffset) else { continue };
                    found.push(GroupPosition {
                        group: group.clone(),
                        topic: topic.clone(),
                        queue,
                        position,
                        lag: 0,
                    });
                }
            }
        }
        Ok(found)
    }

    /// The path of a position's two files, without their endings. It checks the names first.
    fn stem(&self, group: &str, topic: &str, queue: u32) -> Result<PathBuf> {
        names::check_name("group", group, MAX_GROUP)?;
        names::check_queue(topic, queue, MAX_RETRY_TOPIC)?;
        Ok(self.disk.path(DIR).join(group).join(topic).join(queue.to_string()))
    }
}
