//! commonware-storage's segmented journal of variable items, with a section for each segment. It is the crate's
//! leanest journal for messages of any size: the contiguous one also writes a journal of offsets.
//!
//! The journal lives in one of commonware's runtimes, on a thread of its own. A lone producer hands that thread
//! its whole loop, so that it pays for no hand-off.

use std::num::NonZeroUsize;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Instant;

use commonware_runtime::buffer::paged::{CacheRef, page_size};
use commonware_runtime::{BLOB_PAGE_SIZE, IoBuf, Runner, iouring, tokio};
use commonware_storage::Context;
use commonware_storage::journal::segmented::variable::{Config, Journal};

use crate::group_commit::{GroupCommit, Writer};
use crate::{Failure, Load, Peer};

/// Nothing is read, so the cache is small.
const CACHED_PAGES: NonZeroUsize = NonZeroUsize::new(32).unwrap();

struct Log {
    jobs: Sender<Job>,
    committed: Receiver<Result<u64, Failure>>,
}

/// Commits of `count` messages: one, and then more until `end`.
struct Job {
    body: IoBuf,
    count: u64,
    end: Instant,
}

/// `io` names the runtime, which is `tokio` or `uring`.
pub fn open(load: &Load) -> Result<Box<dyn Peer>, Failure> {
    let (jobs, inbox) = channel();
    let (outbox, committed) = channel();
    let ours = load.clone();
    thread::spawn(move || {
        let (load, outbox) = (&ours, &outbox);
        let outcome = match load.io.as_str() {
            "tokio" => tokio::Runner::new(tokio::Config::new().with_storage_directory(&load.dir))
                .start(|context| serve(context, load, inbox, outbox)),
            "uring" => {
                let config = iouring::Config::new().with_worker_threads(1).with_storage_directory(&load.dir);
                iouring::Runner::new(config).start(|context| serve(context, load, inbox, outbox))
            }
            other => Err(format!("commonware has no io={other}").into()),
        };
        if let Err(error) = outcome {
            outbox.send(Err(error)).ok();
        }
    });
    committed.recv()??;
    Ok(Box::new(GroupCommit::new(load, Log { jobs, committed })))
}

/// Answers once when the journal is open, and then once for each job.
async fn serve(
    context: impl Context,
    load: &Load,
    inbox: Receiver<Job>,
    outbox: &Sender<Result<u64, Failure>>,
) -> Result<(), Failure> {
    // The buffer holds the largest commit, so that each commit is a single write.
    let largest = load.threads * load.in_flight as usize * load.size;
    let config = Config {
        partition: "log".into(),
        compression: None,
        codec_config: (..).into(),
        page_cache: CacheRef::new(page_size(BLOB_PAGE_SIZE), CACHED_PAGES),
        write_buffer: (2 * (largest + BLOB_PAGE_SIZE as usize)).try_into()?,
    };
    let mut journal = Journal::<_, IoBuf>::init(context, config).await?;
    outbox.send(Ok(0))?;
    let kept = load.retain.div_ceil(load.segment);
    let (mut section, mut offset) = (0, 0);
    for job in inbox {
        let mut committed = 0;
        while committed == 0 || Instant::now() < job.end {
            if offset >= load.segment {
                section += 1;
                if kept > 0 && section > kept {
                    (journal, _) = journal.prune(section - kept).await?;
                }
            }
            for _ in 0..job.count {
                (journal, offset, _) = journal.append(section, &job.body).await?;
            }
            journal = journal.sync(section).await?;
            committed += job.count;
        }
        outbox.send(Ok(committed))?;
    }
    Ok(())
}

impl Writer for Log {
    fn commit(&mut self, body: &[u8], count: u64) -> Result<(), Failure> {
        self.commit_until(body, count, Instant::now()).map(drop)
    }

    fn commit_until(&mut self, body: &[u8], count: u64, end: Instant) -> Result<u64, Failure> {
        self.jobs.send(Job { body: body.to_vec().into(), count, end })?;
        self.committed.recv()?
    }
}
