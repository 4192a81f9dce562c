//! walrus-rust, with one topic. A batch ends with a sync of its file whatever the schedule, and so does each full
//! block. So the schedule is `NoFsync` and a commit ends with a batch, whose one sync covers the whole commit.
//! `SyncEach` would make each message of a batch an `O_SYNC` write.
//!
//! Nothing is deleted: walrus deletes only a file of 1,000 MiB that has been read to its end.

use std::env;

use walrus_rust::{FsyncSchedule, ReadConsistency, Walrus};

use crate::group_commit::{GroupCommit, Writer};
use crate::{Failure, Load, Peer};

const TOPIC: &str = "bench-0";
/// walrus refuses a longer batch.
const LONGEST_BATCH: u64 = 2000;

struct Log {
    walrus: Walrus,
    /// The most messages of a commit that go into its batch. The others are appended singly before it. With 0,
    /// the schedule is `SyncEach`.
    batched: u64,
}

/// `io` is `mmap`, `uring` for batches through a ring, `pwrite` for single appends before a batch of one, or
/// `osync` for single appends that each sync.
///
/// # Safety
///
/// The process must have no other thread, because this sets environment variables.
pub unsafe fn open(load: &Load) -> Result<Box<dyn Peer>, Failure> {
    // SAFETY: The caller guarantees that no other thread can read the environment.
    unsafe {
        env::set_var("WALRUS_DATA_DIR", &load.dir);
        env::set_var("WALRUS_QUIET", "1");
    }
    let (schedule, batched) = match load.io.as_str() {
        "mmap" | "uring" => (FsyncSchedule::NoFsync, LONGEST_BATCH),
        "pwrite" => (FsyncSchedule::NoFsync, 1),
        "osync" => (FsyncSchedule::SyncEach, 0),
        other => return Err(format!("walrus has no io={other}").into()),
    };
    if load.io == "mmap" {
        walrus_rust::disable_fd_backend();
    }
    let walrus = Walrus::with_consistency_and_schedule(ReadConsistency::StrictlyAtOnce, schedule)?;
    Ok(Box::new(GroupCommit::new(load, Log { walrus, batched })))
}

impl Writer for Log {
    fn commit(&mut self, body: &[u8], count: u64) -> Result<(), Failure> {
        let batched = count.min(self.batched);
        for _ in batched..count {
            self.walrus.append_for_topic(TOPIC, body)?;
        }
        if batched > 0 {
            self.walrus.batch_append_for_topic(TOPIC, &vec![body; batched as usize])?;
        }
        Ok(())
    }
}
