//! What all connections share. One thread runs them all, so none of it needs a lock.

use std::cell::{Cell, RefCell};
use std::collections::HashMap;
use std::fmt::Display;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio_util::sync::CancellationToken;
use uringlog::{ErrorKind, Message, Store, Ticket};

use super::ServeArgs;
use super::appender::{AppendError, Appender};
use super::codes::status;
use super::directory::Directory;
use super::locks::Locks;
use super::members::{ConnectionId, Members};
use super::pacer::Pacer;
use super::peer::Peer;
use super::pool::Pool;
use super::positions::Positions;
use super::requests::{Refusal, Reply};
use super::tls::Tls;
use super::topics::Topics;

const READ_THREADS: usize = 8;
const LOOKUP_THREADS: usize = 4;
/// Peers can cause warnings, so there is at most one in this time.
const WARNING_PAUSE: Duration = Duration::from_millis(200);

/// Each kind of call to the store has threads of its own, so that a slow one holds up only its own kind.
#[derive(Debug)]
pub struct Pools {
    /// Short reads, which consumers and producers wait for. Above all these are pulls.
    pub reads: Pool,
    /// Lookups by key, time or id, which may be long or go to a cold part of the log.
    pub lookups: Pool,
    /// Listings of the whole store: metrics and undecided transactions.
    pub listings: Pool,
    /// Saving positions, which waits for syncs.
    pub saves: Pool,
}

#[derive(Debug)]
pub struct Node {
    pub args: ServeArgs,
    pub store: Store,
    pub max_body: u64,
    /// As advertised.
    pub address: SocketAddr,
    pub name: String,
    pub tls: Tls,
    pub topics: Topics,
    pub positions: Positions,
    pub locks: Locks,
    pub members: Members,
    pub peers: RefCell<HashMap<ConnectionId, Rc<Peer>>>,
    pub pools: Pools,
    /// For work that grows with the number of connections or groups.
    pub group_pacer: Pacer,
    /// For reading and handling large amounts of input.
    pub input_pacer: Pacer,
    pub started: Instant,
    pub stopping: CancellationToken,
    pub requests: Cell<u64>,
    pub refusals: Cell<u64>,
    appender: Appender,
    quiet_until: Cell<Instant>,
}

impl Node {
    pub fn new(
        args: ServeArgs,
        store: Store,
        directory: Directory,
        max_body: u64,
        address: SocketAddr,
        tls: Tls,
        on_ring: bool,
    ) -> anyhow::Result<Self> {
        let from_address = || {
            format!("uringlog-{address}").replace(|character: char| !character.is_ascii_alphanumeric(), "-")
        };
        Ok(Self {
            name: args.name.clone().unwrap_or_else(from_address),
            topics: Topics::load(&args, &store, directory)?,
            positions: Positions::load(&store)?,
            locks: Locks::default(),
            members: Members::default(),
            peers: RefCell::default(),
            pools: Pools {
                reads: Pool::start("read", READ_THREADS)?,
                lookups: Pool::start("lookup", LOOKUP_THREADS)?,
                listings: Pool::start("list", 1)?,
                saves: Pool::start("save", 1)?,
            },
            group_pacer: Pacer::new(on_ring),
            input_pacer: Pacer::new(on_ring),
            started: Instant::now(),
            stopping: CancellationToken::new(),
            requests: Cell::new(0),
            refusals: Cell::new(0),
            appender: Appender::new(store.clone()),
            quiet_until: Cell::new(Instant::now()),
            args,
            store,
            max_body,
            address,
            tls,
        })
    }

    /// Runs `work` on a thread of `pool`, so that a slow disk does not hold up the network thread.
    pub async fn on_store<T: Send + 'static>(
        &self,
        pool: &Pool,
        work: impl FnOnce(&Store) -> uringlog::Result<T> + Send + 'static,
    ) -> Reply<T> {
        let store = self.store.clone();
        pool.run(move || work(&store)).await.map_err(|error| self.refusal(&error))
    }

    /// Takes a place in the log, and awaits room for it under back-pressure.
    pub async fn append(&self, messages: &[Message<'_>]) -> Reply<Ticket> {
        self.appender.append(messages, &self.input_pacer).await.map_err(|error| match error {
            AppendError::Store(error) => self.refusal(&error),
            AppendError::TimedOut { waited } => Refusal::new(
                status::SYSTEM_BUSY,
                format_args!("the store had no room for {} s; nothing was written", waited.as_secs()),
            ),
        })
    }

    /// A store that has failed takes the server down, since only reopening it helps.
    pub fn refusal(&self, error: &uringlog::Error) -> Refusal {
        let code = match error.kind() {
            ErrorKind::InvalidInput => status::MESSAGE_ILLEGAL,
            ErrorKind::WouldBlock | ErrorKind::SegmentTimeout => status::SYSTEM_BUSY,
            ErrorKind::NoSpace | ErrorKind::Closed | ErrorKind::Failed => status::SERVICE_NOT_AVAILABLE,
            _ => status::SYSTEM_ERROR,
        };
        match error.kind() {
            ErrorKind::Failed => self.stopping.cancel(),
            ErrorKind::Damaged | ErrorKind::Io => self.warn(error),
            _ => {}
        }
        Refusal::new(code, error)
    }

    pub fn warn(&self, text: impl Display) {
        let now = Instant::now();
        if now >= self.quiet_until.get() {
            self.quiet_until.set(now + WARNING_PAUSE);
            tracing::warn!("{text}");
        }
    }

    /// Sleeps, and returns false at once if the server is stopping.
    pub async fn pause(&self, time: Duration) -> bool {
        self.stopping.run_until_cancelled(tokio::time::sleep(time)).await.is_some()
    }
}

pub fn now_ms() -> i64 {
    jiff::Timestamp::now().as_millisecond()
}
