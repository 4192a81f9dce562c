//! The positions that are saved without the log, as a read-only store must: a pair of small files for each.
//!
//! No two queues share a file, so consumers in several processes can save theirs without a lock.

use std::collections::{BTreeSet, HashMap};
use std::path::PathBuf;
use std::sync::Mutex;

use bytes::Buf;

use crate::format::names::{self, MAX_GROUP};
use crate::io::{Disk, Io};
use crate::log::FilePair;
use crate::sync::lock;
use crate::{IoBackend, Result};

const DIR: &str = "uringlog.groups";
/// The files' format version. A store of that version can have them beside it, and reads their first field.
const FILE_VERSION: u32 = 1;

/// A group, a topic and a queue.
pub type GroupQueue = (String, String, u32);

/// What one pair of files holds.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FilePosition {
    pub position: u64,
    /// The end of the log as its saver saw it. Format version 1 lacks this, and it is then 0.
    pub seen: u64,
}

#[derive(Debug)]
pub struct PositionFiles {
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

impl PositionFiles {
    pub fn new(disk: Disk, backend: IoBackend) -> Self {
        Self { disk, backend, saver: Mutex::new(None) }
    }

    pub fn load(&self, group: &str, topic: &str, queue: u32) -> Result<Option<FilePosition>> {
        let (_, payload) = FilePair::load(&self.disk, &self.stem(group, topic, queue)?)?;
        let mut reader = payload.as_deref().unwrap_or_default();
        let position = reader.try_get_u64().ok();
        Ok(position.map(|position| FilePosition { position, seen: reader.try_get_u64().unwrap_or(0) }))
    }

    pub fn save(&self, group: &str, topic: &str, queue: u32, saved: FilePosition) -> Result<()> {
        let stem = self.stem(group, topic, queue)?;
        let mut saver = lock(&self.saver);
        let Saver { io, pairs } = match &mut *saver {
            Some(saver) => saver,
            None => {
                saver.insert(Saver { io: Io::new(self.disk.clone(), self.backend)?, pairs: HashMap::new() })
            }
        };
        let files =
            pairs.entry(stem).or_insert_with_key(|stem| FilePair::new(stem).with_version(FILE_VERSION));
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
        files.save(io, [saved.position, saved.seen].map(u64::to_be_bytes).as_flattened())
    }

    /// Durably removes the positions whose group and topic `is_removed` picks.
    pub fn remove(&self, is_removed: impl Fn(&str, &str) -> bool) -> Result<()> {
        let mut positions = self.list()?;
        positions.retain(|((group, topic, _), _)| is_removed(group, topic));
        let mut dirs = BTreeSet::new();
        for ((group, topic, queue), _) in &positions {
            FilePair::load(&self.disk, &self.stem(group, topic, *queue)?)?.0.remove(&self.disk)?;
            dirs.insert(self.disk.path(DIR).join(group).join(topic));
        }
        if !dirs.is_empty() {
            Io::new(self.disk.clone(), self.backend)?.sync_dirs(&Vec::from_iter(dirs))?;
        }
        Ok(())
    }

    pub fn list(&self) -> Result<Vec<(GroupQueue, FilePosition)>> {
        let dirs_in = |dir: PathBuf| -> Result<Vec<String>> {
            let legal =
                |name: &String| names::check_stored_topic(name).is_ok() && self.disk.is_dir(&dir.join(name));
            Ok(self.disk.list(&dir)?.into_iter().filter(legal).collect())
        };
        let mut found = Vec::new();
        let groups = dirs_in(self.disk.path(DIR))?;
        for group in groups.into_iter().filter(|name| names::check_name("group", name, MAX_GROUP).is_ok()) {
            for topic in dirs_in(self.disk.path(DIR).join(&group))? {
                let files = self.disk.list(&self.disk.path(DIR).join(&group).join(&topic))?;
                let mut queues: Vec<u32> =
                    files.iter().filter_map(|name| name.split_once('.')?.0.parse().ok()).collect();
                queues.sort_unstable();
                queues.dedup();
                for queue in queues.into_iter().filter(|&queue| queue <= names::MAX_QUEUE_ID) {
                    let saved = self.load(&group, &topic, queue)?;
                    found.extend(saved.map(|saved| ((group.clone(), topic.clone(), queue), saved)));
                }
            }
        }
        Ok(found)
    }

    /// The path of a position's two files, without their endings. It checks the names first.
    fn stem(&self, group: &str, topic: &str, queue: u32) -> Result<PathBuf> {
        names::check_position(group, topic, queue)?;
        Ok(self.disk.path(DIR).join(group).join(topic).join(queue.to_string()))
    }
}
