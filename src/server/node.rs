//! What all connections share. One thread runs them all, so none of it needs a lock.

use std::cell::{Cell, RefCell};
use std::fmt::Display;
use std::net::SocketAddr;
use std::rc::Rc;
use std::time::{Duration, Instant};

use tokio::sync::Semaphore;
use tokio_util::sync::CancellationToken;
use uringlog::{ErrorKind, Store};

use super::ServeArgs;
use super::codes::status;
use super::locks::Locks;
use super::peer::Peer;
use super::positions::Positions;
use super::requests::{Refusal, Reply};
use super::tls::Tls;
use super::topics::Topics;

/// Threads for the calls that may wait for the disk.
const BLOCKING_THREADS: usize = 16;
/// Peers can cause warnings, so there is at most one in this time.
const WARNING_PAUSE: Duration = Duration::from_millis(200);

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
    pub peers: RefCell<Vec<Rc<Peer>>>,
    pub started: Instant,
    pub stopping: CancellationToken,
    pub requests: Cell<u64>,
    pub refusals: Cell<u64>,
    threads: Semaphore,
    quiet_until: Cell<Instant>,
}

impl Node {
    pub fn new(
        args: ServeArgs,
        store: Store,
        max_body: u64,
        address: SocketAddr,
        tls: Tls,
    ) -> anyhow::Result<Self> {
        let from_address = || {
            format!("uringlog-{address}").replace(|character: char| !character.is_ascii_alphanumeric(), "-")
        };
        Ok(Self {
            name: args.name.clone().unwrap_or_else(from_address),
            topics: Topics::load(&args, &store)?,
            positions: Positions::load(&store)?,
            locks: Locks::default(),
            peers: RefCell::default(),
            started: Instant::now(),
            stopping: CancellationToken::new(),
            requests: Cell::new(0),
            refusals: Cell::new(0),
            threads: Semaphore::new(BLOCKING_THREADS),
            quiet_until: Cell::new(Instant::now()),
            args,
            store,
            max_body,
            address,
            tls,
        })
    }

    /// Runs `work` on another thread, so that a slow disk holds up no connection but the one that waits for it.
    pub async fn on_store<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Store) -> uringlog::Result<T> + Send + 'static,
    ) -> Reply<T> {
        let (_thread, store) = (self.threads.acquire().await, self.store.clone());
        match tokio::task::spawn_blocking(move || work(&store)).await {
            Ok(result) => result.map_err(|error| self.refusal(&error)),
            Err(cause) => Err(Refusal::new(status::SYSTEM_ERROR, cause)),
        }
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
