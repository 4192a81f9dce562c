//! A broker's tables in `config/`: reading them, and writing them as a broker reads them.

use std::collections::BTreeMap;
use std::path::{Path, PathBuf};

use bytes::Buf;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::format::names;
use crate::io::Disk;
use crate::rocketmq::remoting::lenient::{self, Lenient};
use crate::rocketmq::topics::{Forbidden, Group, Topic};
use crate::{Error, ErrorKind, Result};

pub const DIR: &str = "config";
pub const POSITIONS: &str = "consumerOffset.json";
pub const TOPICS: &str = "topics.json";
pub const GROUPS: &str = "subscriptionGroup.json";
pub const DELAYS: &str = "delayOffset.json";
pub const TIMERS: &str = "timercheck";
/// The RocksDB database in which a broker can index the timers and transactions of its log.
pub const MESSAGE_DATABASE: &str = "rocksdbstore";

/// The positions of one group in one topic, by queue. The key is `TOPIC@GROUP`.
pub type Positions = BTreeMap<String, BTreeMap<u32, u64>>;

/// What a broker's files say.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Tables {
    pub positions: Positions,
    pub topics: BTreeMap<String, Topic>,
    pub groups: BTreeMap<String, Group>,
    #[serde(default)]
    pub forbidden: Forbidden,
    /// By delay level, the offset of the first message that it has not delivered.
    pub delays: BTreeMap<u32, u64>,
    /// `None` if it has never run a timer wheel.
    pub timers: Option<TimerProgress>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct TimerProgress {
    /// The wheel has delivered the messages whose time is before this,
    pub read_ms: i64,
    /// of those before this offset in their queue.
    pub enqueued: u64,
}

impl Tables {
    pub fn read(disk: &Disk) -> Result<Self> {
        let mut tables = Self::default();
        for (key, queues) in read_json(disk, POSITIONS)?.member("offsetTable").members() {
            tables.positions.insert(key.to_owned(), by_number(queues));
        }
        for (name, config) in read_json(disk, TOPICS)?.member("topicConfigTable").members() {
            let lacks = || {
                unreadable(disk, TOPICS, format_args!("topic {name:.255} lacks its queue counts or its perm"))
            };
            if names::check_stored_topic(name).is_ok() {
                tables.topics.insert(name.to_owned(), Topic::from_config(config).ok_or_else(lacks)?);
            }
        }
        let groups = read_json(disk, GROUPS)?;
        for (name, config) in groups.member("subscriptionGroupTable").members() {
            tables.groups.insert(name.to_owned(), Group(config.clone()));
        }
        for (group, topics) in groups.member("forbiddenTable").members() {
            for (topic, bits) in topics.members() {
                let what = format!("what group {group:.255} is forbidden in topic {topic:.255} is no number");
                let bits = bits.convert().ok_or_else(|| unreadable(disk, GROUPS, what))?;
                tables.forbidden.entry(group.to_owned()).or_default().insert(topic.to_owned(), bits);
            }
        }
        tables.delays = by_number(read_json(disk, DELAYS)?.member("offsetTable"));
        if let Some(bytes) = read(disk, TIMERS)? {
            let field = |at: usize| bytes.get(at..).and_then(|mut rest| rest.try_get_i64().ok()).unwrap_or(0);
            tables.timers =
                Some(TimerProgress { read_ms: field(0), enqueued: field(16).min(field(24)).max(0) as u64 });
        }
        Ok(tables)
    }

    pub fn position(&self, topic: &str, group: &str, queue: u32) -> Option<u64> {
        self.positions.get(&format!("{topic}@{group}"))?.get(&queue).copied()
    }

    /// Replaces the tables in the broker's files, each durably. Whatever else a file holds stays.
    pub fn write(&self, disk: &Disk) -> Result<()> {
        let topics: Map<_, _> =
            self.topics.iter().map(|(name, topic)| (name.clone(), topic.to_config(name))).collect();
        let groups: Map<_, _> =
            self.groups.iter().map(|(name, group)| (name.clone(), group.to_config(name))).collect();
        write_table(disk, TOPICS, "topicConfigTable", topics.into())?;
        write_table(disk, GROUPS, "subscriptionGroupTable", groups.into())?;
        write_table(disk, GROUPS, "forbiddenTable", json!(self.forbidden))?;
        write_table(disk, POSITIONS, "offsetTable", json!(self.positions))?;
        write_table(disk, DELAYS, "offsetTable", json!(self.delays))?;
        let Some(TimerProgress { read_ms, enqueued }) = self.timers else { return Ok(()) };
        // The second field is how much of the timer log is flushed.
        let mut page = [read_ms, 0, enqueued as i64, enqueued as i64].map(i64::to_be_bytes).concat();
        page.resize(4096, 0);
        disk.replace(&path(disk, TIMERS), &page)
    }
}

/// A file's JSON, or null if there is none. As a broker does, it turns to the `.bak` copy if the file is missing or bad.
pub fn read_json(disk: &Disk, name: &str) -> Result<Value> {
    let parse = |name: &str| -> Result<Option<Value>> {
        let bytes = read(disk, name)?.filter(|bytes| !bytes.trim_ascii().is_empty());
        bytes.map(|bytes| lenient::parse(&bytes).map_err(|cause| unreadable(disk, name, cause))).transpose()
    };
    match parse(name) {
        Ok(Some(value)) => Ok(value),
        first => match parse(&format!("{name}.bak")) {
            Ok(Some(value)) => Ok(value),
            second => first.and(second).map(|_| Value::Null),
        },
    }
}

/// Whether this directory of the store has a RocksDB database that has been written to.
pub fn has_database(disk: &Disk, dir: &str) -> Result<bool> {
    let dir = disk.path(dir);
    Ok(disk.is_dir(&dir) && disk.list(&dir)?.iter().any(|name| holds_data(disk, &dir.join(name))))
}

/// Whether a file of a RocksDB database is a table, or a log of writes that is not empty.
pub fn holds_data(disk: &Disk, path: &Path) -> bool {
    path.extension().is_some_and(|extension| extension == "sst" || extension == "log")
        && disk.len(path).is_ok_and(|len| len > Some(0))
}

fn write_table(disk: &Disk, name: &str, member: &str, table: Value) -> Result<()> {
    let mut content = read_json(disk, name)?.as_object().cloned().unwrap_or_default();
    content.insert(member.to_owned(), table);
    disk.replace(&path(disk, name), format!("{:#}", Value::from(content)).as_bytes())
}

fn read(disk: &Disk, name: &str) -> Result<Option<Vec<u8>>> {
    disk.read_if_exists(&path(disk, name))
}

/// An object of offsets by number. A negative offset stands for none.
fn by_number(object: &Value) -> BTreeMap<u32, u64> {
    object.members().filter_map(|(number, offset)| Some((number.parse().ok()?, offset.convert()?))).collect()
}

fn path(disk: &Disk, name: &str) -> PathBuf {
    disk.path(DIR).join(name)
}

fn unreadable(disk: &Disk, name: &str, cause: impl std::fmt::Display) -> Error {
    let text = format!("cannot take over {}: {cause}", path(disk, name).display());
    Error::new(ErrorKind::Unsupported, text)
}
