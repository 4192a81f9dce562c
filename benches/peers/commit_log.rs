//! commitlog under a mutex. It cannot delete old segments, so each segment is a log in a directory of its own.

use std::collections::VecDeque;
use std::fs;
use std::path::PathBuf;
use std::sync::Mutex;
use std::time::Instant;

use commitlog::message::HEADER_SIZE;
use commitlog::{CommitLog, LogOptions};

use crate::{Failure, Load, Peer, repeat};

pub struct Log {
    load: Load,
    segments: Mutex<Segments>,
}

struct Segments {
    /// Oldest first.
    logs: VecDeque<(PathBuf, CommitLog)>,
    created: u64,
    /// How many more messages the newest log takes.
    room: u64,
}

impl Log {
    pub fn open(load: &Load) -> Result<Self, Failure> {
        let segments = Segments { logs: VecDeque::new(), created: 0, room: 0 };
        Ok(Self { load: load.clone(), segments: Mutex::new(segments) })
    }

    fn roll(&self, segments: &mut Segments) -> Result<(), Failure> {
        let dir = self.load.dir.join(segments.created.to_string());
        segments.created += 1;
        segments.room = self.load.segment / (self.load.size + HEADER_SIZE) as u64;
        let mut options = LogOptions::new(&dir);
        options.index_max_items(segments.room as usize + 1);
        segments.logs.push_back((dir, CommitLog::new(options)?));
        Ok(())
    }
}

impl Peer for Log {
    fn produce(&self, _: usize, body: &[u8], end: Instant) -> Result<u64, Failure> {
        repeat(false, end, || {
            let mut segments = self.segments.lock().map_err(|_| "poisoned")?;
            if segments.room == 0 {
                self.roll(&mut segments)?;
            }
            segments.room -= 1;
            let (_, log) = segments.logs.back_mut().ok_or("no segment is open")?;
            log.append_msg(body).map_err(|error| error.to_string())?;
            Ok(1)
        })
    }

    fn trim(&self) -> Result<(), Failure> {
        let mut segments = self.segments.lock().map_err(|_| "poisoned")?;
        let kept = (self.load.retain / self.load.segment).max(1) as usize;
        let excess = segments.logs.len().saturating_sub(kept);
        let expired: Vec<_> = segments.logs.drain(..excess).collect();
        drop(segments);
        for (dir, log) in expired {
            drop(log);
            fs::remove_dir_all(dir)?;
        }
        Ok(())
    }
}
