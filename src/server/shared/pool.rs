//! A fixed number of threads for calls that may block.
//!
//! All threads start with the pool, so it keeps working while the host has no thread to spare.

use std::sync::mpsc::{self, Receiver};
use std::{io, thread};

use futures::executor::ThreadPool;
use futures::{FutureExt, future};

use super::line::Line;
use crate::{Error, ErrorKind, Result};

/// Dropping it ends its threads, without waiting for them.
#[derive(Debug)]
pub struct Pool {
    threads: ThreadPool,
    /// Each thread holds a sender for as long as it runs.
    running: Receiver<()>,
    /// The jobs that wait for a thread.
    pub line: Line,
}

impl Pool {
    pub fn start(name: &str, size: usize) -> Result<Self> {
        let (sender, running) = mpsc::channel();
        let mut builder = ThreadPool::builder();
        builder.pool_size(size).name_prefix(format!("serve-{name}-")).before_stop(move |_| _ = &sender);
        Ok(Self { threads: builder.create().map_err(cannot_start)?, running, line: Line::default() })
    }

    /// Runs `work` on one of the threads. If it panics, the panic continues in the calling task.
    /// If the future is dropped before a thread is free, the work is skipped.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (job, outcome) = future::lazy(|_| work()).remote_handle();
        let place = self.line.join();
        self.threads.spawn_ok(async move {
            drop(place);
            job.await
        });
        outcome.await
    }

    /// Ends the threads, and waits for the jobs that they are running.
    pub fn join(self) {
        drop(self.threads);
        while self.running.recv().is_ok() {}
    }
}

/// Starts one of the server's threads, and names it `serve-NAME`.
pub fn start_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<thread::JoinHandle<T>> {
    thread::Builder::new().name(format!("serve-{name}")).spawn(work).map_err(cannot_start)
}

fn cannot_start(cause: io::Error) -> Error {
    Error::new(
        ErrorKind::Io,
        format!("cannot start the server's threads; check ulimit -u and pids.max: {cause}"),
    )
}

#[cfg(test)]
#[tokio::test]
async fn a_panic_reaches_the_caller_and_the_thread_takes_the_next_job() {
    let pool = Pool::start("test", 1).unwrap();
    let outcome = crate::server::net::catch_panic(pool.run(|| panic!("on purpose"))).await;
    assert_eq!(outcome.unwrap_err().to_string(), "panicked: on purpose");
    assert_eq!(pool.run(|| 7).await, 7);
}

#[cfg(test)]
#[test]
fn joining_waits_for_a_job_whose_caller_has_gone() {
    use std::sync::Arc;

    use futures_lite::future::{block_on, poll_once};
    let pool = Pool::start("test", 1).unwrap();
    let (started, has_started) = std::sync::mpsc::channel();
    let held = Arc::new(());
    let clone = Arc::clone(&held);
    let mut call = Box::pin(pool.run(move || {
        started.send(()).unwrap();
        thread::sleep(std::time::Duration::from_millis(50));
        drop(clone);
    }));
    block_on(poll_once(&mut call));
    has_started.recv().unwrap();
    drop(call);
    pool.join();
    assert_eq!(Arc::strong_count(&held), 1);
}
