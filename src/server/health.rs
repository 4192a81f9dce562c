//! Whether the server can work, for health checks and for a watchdog.

use std::cell::Cell;
use std::convert::Infallible;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use crate::Store;
use crate::sync::lock;

const PERIOD: Duration = Duration::from_millis(250);
/// A disk hangs if no sync has ended for this long, while appends wait for one.
const MAX_SYNC: Duration = Duration::from_secs(10);

/// Tells a watchdog whether a server's network thread is running. From [`Running::heartbeat`](super::Running::heartbeat).
#[derive(Clone, Debug)]
pub struct Heartbeat(Arc<Mutex<Instant>>);

impl Heartbeat {
    pub(super) fn new() -> Self {
        Self(Arc::new(Mutex::new(Instant::now())))
    }

    /// The time since the last beat. They come four times a second, unless that thread is stuck or has ended.
    pub fn age(&self) -> Duration {
        lock(&self.0).elapsed()
    }
}

#[derive(Debug)]
pub struct Health {
    store: Store,
    /// The durable offset, and since when appends have waited for it to rise.
    waiting: Cell<Option<(u64, Instant)>>,
}

impl Health {
    pub fn new(store: Store) -> Self {
        Self { store, waiting: Cell::new(None) }
    }

    /// Beats, and watches the syncs. A node of a cluster watches its disk by itself.
    pub async fn run(&self, heartbeat: &Heartbeat) -> Infallible {
        let offsets = &self.store.source().log().offsets;
        let syncs_at_once = self.store.options().flush.is_durable() && !self.store.is_replica();
        loop {
            let now = Instant::now();
            *lock(&heartbeat.0) = now;
            let durable = offsets.durable().get();
            let waiting = self.waiting.get().filter(|&(known, _)| known == durable).or(Some((durable, now)));
            self.waiting.set(waiting.filter(|_| syncs_at_once && offsets.written().get() > durable));
            tokio::time::sleep(PERIOD).await;
        }
    }

    /// Says why the process cannot work.
    pub fn check(&self) -> Result<(), String> {
        self.store.check_writable().map_err(|error| error.to_string())?;
        match self.waiting.get().map(|(_, since)| since.elapsed()).filter(|waited| *waited > MAX_SYNC) {
            Some(waited) => Err(format!("the disk hangs: no sync has ended for {} s", waited.as_secs())),
            None => Ok(()),
        }
    }

    /// Says why the store takes no appends.
    pub fn check_room(&self) -> Result<(), String> {
        self.check()?;
        self.store.check_room().map_err(|error| error.to_string())
    }
}

/// The page for a check's outcome.
pub fn to_page(outcome: Result<(), String>) -> Result<String, String> {
    outcome.map(|()| "ok\n".to_owned())
}
