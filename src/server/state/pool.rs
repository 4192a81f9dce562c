//! A fixed number of threads for calls that may block.
//!
//! All threads start with the pool, so it keeps working while the host has no thread to spare.

use std::collections::VecDeque;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, Condvar, Mutex, PoisonError};
use std::{fmt, thread};

use tokio::sync::oneshot;

use crate::sync::lock;
use crate::{Error, ErrorKind, Result};

type Job = Box<dyn FnOnce() + Send>;

/// Dropping it ends its threads, without waiting for them.
pub struct Pool {
    shared: Arc<Shared>,
    threads: Vec<thread::JoinHandle<()>>,
}

#[derive(Default)]
struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

#[derive(Default)]
struct Queue {
    jobs: VecDeque<Job>,
    is_closed: bool,
}

impl Pool {
    pub fn start(name: &str, threads: usize) -> Result<Self> {
        let mut pool = Self { shared: Arc::default(), threads: Vec::new() };
        for _ in 0..threads {
            let shared = Arc::clone(&pool.shared);
            pool.threads.push(start_thread(name, move || shared.run_jobs())?);
        }
        Ok(pool)
    }

    /// Runs `work` on one of the threads. If it panics, the panic continues in the calling task.
    /// If the future is dropped before a thread is free, the work is skipped.
    pub async fn run<T: Send + 'static>(&self, work: impl FnOnce() -> T + Send + 'static) -> T {
        let (sender, receiver) = oneshot::channel();
        let job = move || {
            if !sender.is_closed() {
                let outcome = catch_unwind(AssertUnwindSafe(work));
                // The caller may have gone meanwhile.
                let _ = sender.send(outcome);
            }
        };
        lock(&self.shared.queue).jobs.push_back(Box::new(job));
        self.shared.changed.notify_one();
        let outcome = receiver.await.expect("the pool runs every job whose caller still waits");
        outcome.unwrap_or_else(|panic| resume_unwind(panic))
    }

    /// Ends the threads, and waits for the jobs that they are running. No job may be added afterwards.
    pub fn join(&mut self) {
        self.close();
        for thread in self.threads.drain(..) {
            // A job's panic is caught, so the thread has none to report.
            let _ = thread.join();
        }
    }

    fn close(&self) {
        lock(&self.shared.queue).is_closed = true;
        self.shared.changed.notify_all();
    }
}

/// Starts one of the server's threads, and names it `serve-NAME`.
pub fn start_thread<T: Send + 'static>(
    name: &str,
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<thread::JoinHandle<T>> {
    thread::Builder::new().name(format!("serve-{name}")).spawn(work).map_err(|cause| {
        let text = format!("cannot start the server's threads; check ulimit -u and pids.max: {cause}");
        Error::new(ErrorKind::Io, text)
    })
}

impl Shared {
    fn run_jobs(&self) {
        while let Some(job) = self.next_job() {
            job();
        }
    }

    /// Waits for a job. `None` once the pool has been dropped.
    fn next_job(&self) -> Option<Job> {
        let is_idle = |queue: &mut Queue| queue.jobs.is_empty() && !queue.is_closed;
        let mut queue =
            self.changed.wait_while(lock(&self.queue), is_idle).unwrap_or_else(PoisonError::into_inner);
        queue.jobs.pop_front()
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.close();
    }
}

impl fmt::Debug for Pool {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Pool").finish_non_exhaustive()
    }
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
    use futures_lite::future::{block_on, poll_once};
    let mut pool = Pool::start("test", 1).unwrap();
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
