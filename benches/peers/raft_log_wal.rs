//! raft-log, for durable cases. A producer appends and asks for a flush under a mutex, and waits outside it. The
//! log's worker covers many flushes with one sync, and answers each through its callback.

use std::io;
use std::sync::mpsc::{SyncSender, sync_channel};
use std::sync::{Arc, Mutex};
use std::time::Instant;

use raft_log::api::raft_log_writer::RaftLogWriter;
use raft_log::{Config, RaftLog, Types};

use crate::{Failure, Load, Peer, repeat};

const TERM: u64 = 1;

pub struct Log {
    load: Load,
    log: Mutex<RaftLog<Bodies>>,
}

#[derive(Debug, Clone, PartialEq, Eq, Default)]
struct Bodies;

impl Types for Bodies {
    /// The term and the index.
    type LogId = (u64, u64);
    type LogPayload = Vec<u8>;
    type Vote = (u64, u64);
    type UserData = String;
    type Callback = SyncSender<io::Result<()>>;

    fn log_index(id: &Self::LogId) -> u64 {
        id.1
    }

    fn payload_size(payload: &Self::LogPayload) -> u64 {
        payload.len() as u64
    }
}

impl Log {
    pub fn open(load: &Load) -> Result<Self, Failure> {
        if !load.durable {
            return Err("raft-log runs only durable cases".into());
        }
        let mut config = Config::new(load.dir.display());
        config.wal.chunk_max_size = Some(load.segment as usize);
        config.wal.flush_batch_wait = Some(load.batch_wait);
        Ok(Self { load: load.clone(), log: Mutex::new(RaftLog::open(Arc::new(config))?) })
    }
}

impl Peer for Log {
    fn produce(&self, _: usize, body: &[u8], end: Instant) -> Result<u64, Failure> {
        let flushes = self.load.flushes.clamp(1, self.load.in_flight);
        let group = self.load.in_flight / flushes;
        let (callback, flushed) = sync_channel(flushes as usize);
        let mut pending = 0;
        let count = repeat(true, end, || {
            let mut log = self.log.lock().map_err(|_| "poisoned")?;
            let next = Bodies::next_log_index(log.log_state().last());
            log.append((next..next + group).map(|index| ((TERM, index), body.to_vec())))?;
            log.flush(true, Some(callback.clone()))?;
            drop(log);
            pending += 1;
            if pending == flushes {
                flushed.recv()??;
                pending -= 1;
            }
            Ok(group)
        })?;
        for _ in 0..pending {
            flushed.recv()??;
        }
        Ok(count)
    }

    /// It purges a segment's worth at a time. The next flush removes the files.
    fn trim(&self) -> Result<(), Failure> {
        let mut log = self.log.lock().map_err(|_| "poisoned")?;
        let first = Bodies::next_log_index(log.log_state().purged());
        let keep_from =
            Bodies::next_log_index(log.log_state().last()).saturating_sub(self.load.retained_messages());
        if keep_from > first + self.load.segment / self.load.size as u64 {
            log.purge((TERM, keep_from - 1))?;
        }
        Ok(())
    }
}
