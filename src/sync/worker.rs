//! Background threads. If one fails or panics, their owner is stopped, so that no caller waits for ever.

use std::fmt::Debug;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle, ThreadId};

use crate::{Error, ErrorKind, Result};

/// The owner of a set of threads, through which they are stopped.
pub trait Stoppable: Debug + Send + Sync {
    /// Tells the threads to end, and ends every wait for them.
    fn stop(&self);

    /// As `stop`, because of an error. Returns the error that waiters get.
    fn fail(&self, cause: Error) -> Error;
}

/// A set of threads. Dropping it ends and joins them.
#[derive(Debug)]
pub struct Workers {
    owner: Arc<dyn Stoppable>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub fn new(owner: Arc<dyn Stoppable>) -> Self {
        Self { owner, threads: Vec::new() }
    }

    pub fn thread_ids(&self) -> Vec<ThreadId> {
        self.threads.iter().map(|thread| thread.thread().id()).collect()
    }

    /// Starts a thread named `ul-NAME`. `work` must return soon after the owner is stopped.
    pub fn spawn(
        &mut self,
        name: &'static str,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let owner = Arc::clone(&self.owner);
        let run = move || {
            let result = catch_unwind(AssertUnwindSafe(work))
                .unwrap_or_else(|_| Err(Error::new(ErrorKind::Io, format!("the {name} thread panicked"))));
            if let Err(cause) = result
                && cause.kind() != ErrorKind::Closed
            {
                owner.fail(cause);
            }
        };
        let thread = thread::Builder::new()
            .name(format!("ul-{name}"))
            .spawn(run)
            .map_err(|cause| Error::new(ErrorKind::Io, format!("cannot start the {name} thread: {cause}")))?;
        self.threads.push(thread);
        Ok(())
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // If no thread could be started, the owner is as it was, and the caller may try again.
        if self.threads.is_empty() {
            return;
        }
        self.owner.stop();
        for thread in self.threads.drain(..) {
            // One of these threads may run a waker that drops the last handle, and it cannot join itself.
            if thread.thread().id() != thread::current().id() {
                // `run` catches every panic, so there is nothing to learn from the result.
                let _ = thread.join();
            }
        }
    }
}
