//! What readers read from: the log, its queues and index, and in a read-only store, the tail that follows a writer.

use std::fmt;
use std::sync::Arc;

use super::ReadOnlyTail;
use crate::log::Log;
use crate::state::State;
use crate::{Error, Result};

/// Every handle to a store shares one, and so does every reader and scan. Dropping it closes the store.
pub struct Source {
    state: Arc<State>,
    origin: Origin,
}

/// Where new records come from.
enum Origin {
    /// A writer in this process, which is closed when this value is dropped.
    Writer {
        _keep_open: Box<dyn Send + Sync>,
    },
    ReadOnly(Arc<ReadOnlyTail>),
}

impl Source {
    /// For a store that this process writes to. `keep_open` is dropped when the last handle or reader is.
    pub fn of_writer(state: Arc<State>, keep_open: Box<dyn Send + Sync>) -> Self {
        Self { state, origin: Origin::Writer { _keep_open: keep_open } }
    }

    pub fn read_only(state: Arc<State>, tail: ReadOnlyTail) -> Self {
        Self { state, origin: Origin::ReadOnly(Arc::new(tail)) }
    }

    pub fn log(&self) -> &Log {
        self.state.log()
    }

    pub fn state(&self) -> &Arc<State> {
        &self.state
    }

    /// Whether no more records can come.
    pub fn has_ended(&self) -> bool {
        let offsets = &self.log().offsets;
        offsets.is_stopped() || !offsets.process().is_current()
    }

    /// The error for a reader that finds that no more records can come.
    pub fn end_error(&self) -> Error {
        self.log().offsets.check().err().unwrap_or_else(Error::closed)
    }

    /// The end of what readers may see. It covers every append whose ticket was ready before this call.
    pub fn visible_end(&self) -> Result<u64> {
        let log = self.log();
        log.offsets.process().check()?;
        if let Some(tail) = self.tail() {
            tail.refresh()?;
        } else if !log.waits_for_sync {
            // Such a ticket is ready at once, although its record may still be in the write path's buffers.
            log.offsets.in_file().wait(log.offsets.written().get(), None);
        }
        Ok(log.visible().get())
    }

    /// As [`visible_end`](Self::visible_end), and the tables have then got there.
    pub fn end_with_tables(&self) -> Result<u64> {
        if self.tail().is_none() {
            return self.catch_up();
        }
        let end = self.visible_end()?;
        self.state.catch_up_tables(end).map(|()| end)
    }

    /// Dispatches up to the visible end, and returns that.
    pub fn catch_up(&self) -> Result<u64> {
        let end = self.visible_end()?;
        self.state.catch_up(end)?;
        Ok(end)
    }

    /// Fails if a read-only store ends where it does because the log is damaged there.
    pub fn check_end(&self) -> Result<()> {
        self.damage().map_or(Ok(()), Err)
    }

    /// The damage at which a read-only store ends, if there is any.
    pub fn damage(&self) -> Option<Error> {
        self.tail().and_then(|tail| tail.damage())
    }

    /// Makes sure that new records are noticed without a read. A reader calls it before it waits.
    pub fn watch(&self) -> Result<()> {
        self.log().offsets.process().check()?;
        self.tail().map_or(Ok(()), ReadOnlyTail::watch)
    }

    /// Ends a read-only store's watching, and its readers' waits.
    pub fn stop_watching(&self) {
        if let Some(tail) = self.tail() {
            tail.close();
        }
    }

    fn tail(&self) -> Option<&Arc<ReadOnlyTail>> {
        match &self.origin {
            Origin::Writer { .. } => None,
            Origin::ReadOnly(tail) => Some(tail),
        }
    }
}

impl Drop for Source {
    fn drop(&mut self) {
        if self.log().offsets.process().is_current() {
            self.stop_watching();
        } else {
            // A forked child has no thread to join.
            std::mem::forget(self.tail().cloned());
        }
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Store").field("log", &self.log().segments.dir()).finish_non_exhaustive()
    }
}
