//! raft-engine, with one write for all the entries in flight, and one region for each thread. It recycles the files that it purges.

use std::time::Instant;

use protobuf::well_known_types::BytesValue;
use raft_engine::{Config, Engine, LogBatch, MessageExt, ReadableSize};

use crate::{Failure, Load, Peer, repeat};

pub struct Log {
    load: Load,
    engine: Engine,
}

/// An entry whose first eight bytes are its index.
struct Indexed;

impl MessageExt for Indexed {
    type Entry = BytesValue;

    fn index(entry: &BytesValue) -> u64 {
        entry.value.first_chunk().map_or(0, |index| u64::from_le_bytes(*index))
    }
}

impl Log {
    pub fn open(load: &Load) -> Result<Self, Failure> {
        let mut config = Config {
            dir: load.dir.display().to_string(),
            batch_compression_threshold: ReadableSize(0),
            target_file_size: ReadableSize(load.segment),
            enable_log_recycle: true,
            ..Config::default()
        };
        if load.retain > 0 {
            config.purge_threshold = ReadableSize(load.retain);
            // With files to recycle from the start, even a short run writes only to blocks that exist.
            config.prefill_for_recycle = load.durable;
            config.prefill_limit = load.durable.then_some(ReadableSize(load.retain + load.segment));
        }
        Ok(Self { load: load.clone(), engine: Engine::open(config)? })
    }
}

impl Peer for Log {
    fn produce(&self, thread: usize, body: &[u8], end: Instant) -> Result<u64, Failure> {
        let region = thread as u64 + 1;
        let mut index = self.engine.last_index(region).unwrap_or(0);
        let entry = BytesValue { value: body.to_vec(), ..BytesValue::default() };
        let mut entries = vec![entry; self.load.in_flight as usize];
        let mut batch = LogBatch::default();
        repeat(self.load.durable, end, || {
            for entry in &mut entries {
                index += 1;
                entry.value[..8].copy_from_slice(&index.to_le_bytes());
            }
            batch.add_entries::<Indexed>(region, &entries)?;
            self.engine.write(&mut batch, self.load.durable)?;
            Ok(self.load.in_flight)
        })
    }

    /// A purge copies the live entries out of the older files. So that it has none to copy, each region is first
    /// compacted to its last entry.
    fn trim(&self) -> Result<(), Failure> {
        if self.engine.get_used_size() as u64 <= self.load.retain {
            return Ok(());
        }
        let mut batch = LogBatch::default();
        for region in self.engine.raft_groups() {
            if let Some(index) = self.engine.last_index(region) {
                batch.add_command(region, raft_engine::Command::Compact { index });
            }
        }
        self.engine.write(&mut batch, false)?;
        self.engine.purge_expired_files()?;
        Ok(())
    }
}
