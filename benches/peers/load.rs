//! What a run is asked to do, from `name=value` words. The Java peers take the same words.

use std::collections::HashMap;
use std::path::PathBuf;
use std::time::Duration;

use crate::Failure;

#[derive(Clone)]
pub struct Load {
    pub dir: PathBuf,
    pub durable: bool,
    /// Bytes in each body.
    pub size: usize,
    pub threads: usize,
    pub in_flight: u64,
    pub segment: u64,
    /// Bytes of log to keep. With 0, nothing is deleted.
    pub retain: u64,
    /// Messages in the backlog.
    pub read: u32,
    pub warmup: Duration,
    pub duration: Duration,
    /// How long raft-log's worker, or the leader of a group commit, waits for more messages to share a sync.
    pub batch_wait: Duration,
    /// For raft-log: into how many flushes the messages in flight are divided.
    pub flushes: u64,
    /// For SQLite: the bytes in a page.
    #[cfg(feature = "sqlite")]
    pub page_size: u32,
    /// For commonware, RocksDB and walrus: how they write. Their files list the ways.
    #[cfg(any(feature = "commonware", feature = "rocksdb", feature = "walrus"))]
    pub io: String,
    /// For RocksDB: whether a memtable is a vector and not a skip list.
    #[cfg(feature = "rocksdb")]
    pub vector: bool,
}

impl Load {
    /// A number that is not given is 0.
    pub fn parse(words: impl Iterator<Item = String>) -> Result<Self, Failure> {
        let mut values = HashMap::new();
        for word in words {
            let (name, value) = word.split_once('=').ok_or_else(|| format!("{word} is not NAME=VALUE"))?;
            values.insert(name.to_owned(), value.to_owned());
        }
        let text = |name: &str| values.get(name).map_or("0", String::as_str);
        Ok(Self {
            dir: values.get("dir").ok_or("dir is missing")?.into(),
            durable: text("durable") == "1",
            size: text("size").parse()?,
            threads: text("threads").parse()?,
            in_flight: text("inflight").parse()?,
            segment: text("segment").parse()?,
            retain: text("retain").parse()?,
            read: text("read").parse()?,
            warmup: Duration::try_from_secs_f64(text("warmup").parse()?)?,
            duration: Duration::try_from_secs_f64(text("seconds").parse()?)?,
            batch_wait: Duration::from_micros(text("batch_wait_us").parse()?),
            flushes: text("flushes").parse()?,
            #[cfg(feature = "sqlite")]
            page_size: text("page_size").parse()?,
            #[cfg(any(feature = "commonware", feature = "rocksdb", feature = "walrus"))]
            io: values.get("io").cloned().unwrap_or_default(),
            #[cfg(feature = "rocksdb")]
            vector: text("vector") == "1",
        })
    }

    /// How many bodies fit into the retained size.
    pub fn retained_messages(&self) -> u64 {
        self.retain / self.size as u64
    }
}
