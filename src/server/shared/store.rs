//! Calls the store from the network thread, without making that thread wait for the disk.

use std::cell::OnceCell;

use tokio_util::sync::CancellationToken;

use super::error::{ServeError, ServeResult};
use super::line::Line;
use super::pool::Pool;
use crate::server::net::Warnings;
use crate::{Error, ErrorKind, Receipt, Result, Store, Ticket};

const READ_THREADS: usize = 8;
const LOOKUP_THREADS: usize = 4;
const JOB_THREADS: usize = 4;

/// The kinds of call to the store. Each has threads of its own, so that a slow call holds up only its own kind.
#[derive(Clone, Copy, Debug)]
pub enum Work {
    /// Short reads, which consumers and producers wait for. Above all these are pulls.
    Read,
    /// Lookups by key, time or id, which may be long or go to a cold part of the log.
    Lookup,
    /// Listings of the whole store: metrics, queues and undecided transactions.
    List,
    /// Saving positions and topics, which waits for syncs.
    Save,
    /// Claiming and acknowledging jobs, which may read the log and wait for room in it.
    Jobs,
}

/// The store, with a pool of threads for each kind of [`Work`].
#[derive(Debug)]
pub struct AsyncStore {
    store: Store,
    /// In the order of [`Work`].
    pools: Vec<Pool>,
    stopping: CancellationToken,
    /// The error that has stopped the server, if one has.
    failure: OnceCell<Error>,
    warnings: Warnings,
}

impl AsyncStore {
    pub fn start(store: Store, stopping: CancellationToken, warnings: Warnings) -> Result<Self> {
        Ok(Self {
            store,
            pools: vec![
                Pool::start("read", READ_THREADS)?,
                Pool::start("lookup", LOOKUP_THREADS)?,
                Pool::start("list", 1)?,
                Pool::start("save", 1)?,
                Pool::start("jobs", JOB_THREADS)?,
            ],
            stopping,
            failure: OnceCell::new(),
            warnings,
        })
    }

    /// The store itself, only for calls that never wait for the disk.
    pub fn direct(&self) -> &Store {
        &self.store
    }

    /// Runs `call` on one of the threads for its kind of work.
    pub async fn run<T: Send + 'static>(
        &self,
        work: Work,
        call: impl FnOnce(&Store) -> Result<T> + Send + 'static,
    ) -> ServeResult<T> {
        let store = self.store.clone();
        self.pools[work as usize].run(move || call(&store)).await.map_err(|error| self.report(error))
    }

    /// The calls of this kind that wait for a thread.
    pub fn line(&self, work: Work) -> &Line {
        &self.pools[work as usize].line
    }

    /// Waits until the store has acknowledged an append.
    pub async fn acknowledged(&self, ticket: Ticket) -> ServeResult<Receipt> {
        ticket.await.map_err(|error| self.report(error))
    }

    /// Every error from the store passes through here. Trouble with the disk is logged. If the store has failed or
    /// has been closed, the server stops, since only reopening the store helps.
    pub fn report(&self, error: Error) -> ServeError {
        match error.kind() {
            ErrorKind::Failed | ErrorKind::Closed => {
                self.failure.get_or_init(|| error.clone());
                self.stopping.cancel();
            }
            ErrorKind::Damaged | ErrorKind::Io => self.warnings.warn(&error),
            _ => {}
        }
        ServeError::Store(error)
    }

    /// Gives the error that has stopped the server, if one has.
    pub fn check(&self) -> Result<()> {
        self.failure.get().cloned().map_or(Ok(()), Err)
    }
}

impl Drop for AsyncStore {
    /// A running job holds a clone of the store, which would keep that open after the server has stopped.
    fn drop(&mut self) {
        self.pools.drain(..).for_each(Pool::join);
    }
}
