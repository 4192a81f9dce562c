//! Background threads. One that fails or panics stops the store, so that no caller waits for it in vain.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;
use std::thread::{self, JoinHandle};

use crate::log::Offsets;
use crate::{Error, ErrorKind, Result};

const PREFIX: &str = "ul-";

/// The threads of one store. Dropping this ends and joins them.
#[derive(Debug)]
pub struct Workers {
    offsets: Arc<Offsets>,
    threads: Vec<JoinHandle<()>>,
}

impl Workers {
    pub fn new(offsets: Arc<Offsets>) -> Self {
        Self { offsets, threads: Vec::new() }
    }

    pub fn is_current_thread() -> bool {
        thread::current().name().is_some_and(|name| name.starts_with(PREFIX))
    }

    /// `work` must return soon after `Offsets::stop` is reached.
    pub fn spawn(
        &mut self,
        name: &'static str,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Result<()> {
        let offsets = Arc::clone(&self.offsets);
        let run = move || {
            let result = catch_unwind(AssertUnwindSafe(work))
                .unwrap_or_else(|_| Err(Error::new(ErrorKind::Io, format!("the {name} thread panicked"))));
            match result {
                Err(cause) if cause.kind() != ErrorKind::Closed => drop(offsets.fail(cause)),
                _ => {}
            }
        };
        let thread = thread::Builder::new().name(format!("{PREFIX}{name}")).spawn(run);
        self.threads.push(thread.map_err(|cause| {
            Error::new(ErrorKind::Io, format!("cannot start the {name} thread: {cause}"))
        })?);
        Ok(())
    }
}

impl Drop for Workers {
    fn drop(&mut self) {
        // If no thread could be started, the store is as it was, and the caller may try again.
        if self.threads.is_empty() {
            return;
        }
        self.offsets.shut();
        for thread in self.threads.drain(..) {
            // A waker that we run may drop the last handle, and a thread cannot join itself.
            if thread.thread().id() != thread::current().id() {
                // `run` catches every panic, so there is nothing to learn from the result.
                let _ = thread.join();
            }
        }
    }
}
