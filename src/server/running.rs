//! The handles to a server that has been started.

use std::thread::JoinHandle;

use tokio_util::sync::CancellationToken;

use super::health::Heartbeat;
use crate::certificates::Reload;
use crate::io::Process;
use crate::{Error, ErrorKind, Result};

/// A server that is serving. From [`Server::start`](super::Server::start).
///
/// Dropping it stops the server and waits for that, as [`stop`](Self::stop) does, but can only log an error.
#[derive(Debug)]
#[must_use = "dropping it stops the server"]
pub struct Running {
    /// The network thread. `None` once it has been joined.
    thread: Option<JoinHandle<Result<()>>>,
    stop: StopHandle,
    heartbeat: Heartbeat,
    uses_io_uring: bool,
    process: Process,
}

/// Stops a server from any thread. It is cheap to clone, and dropping it does nothing.
#[derive(Clone, Debug)]
pub struct StopHandle {
    pub(super) stopping: CancellationToken,
    /// Cancelling it cancels `stopping` too.
    pub(super) hurrying: CancellationToken,
}

/// Has a server read its accounts and certificates again. From [`Server::reload_handle`](super::Server::reload_handle).
#[derive(Clone, Debug)]
pub struct ReloadHandle(Vec<Reload>);

impl Running {
    pub(super) fn new(
        thread: JoinHandle<Result<()>>,
        stop: StopHandle,
        heartbeat: Heartbeat,
        uses_io_uring: bool,
    ) -> Self {
        Self { thread: Some(thread), stop, heartbeat, uses_io_uring, process: Process::current() }
    }

    /// Whether the sockets use io_uring. Otherwise they use epoll.
    pub fn uses_io_uring(&self) -> bool {
        self.uses_io_uring
    }

    /// A handle by which another thread can feed a watchdog.
    pub fn heartbeat(&self) -> Heartbeat {
        self.heartbeat.clone()
    }

    /// A handle by which another thread can stop the server while this one is in [`wait`](Self::wait).
    pub fn stop_handle(&self) -> StopHandle {
        self.stop.clone()
    }

    /// Stops the server, and blocks until it has left its NameServers, answered the open requests, and saved its
    /// topics and positions. The store stays open.
    ///
    /// A node of a cluster first hands over the lead. It then passes requests on while clients are connected that may
    /// still have a route to it, which is for up to 33 s.
    ///
    /// # Errors
    /// As [`wait`](Self::wait).
    pub fn stop(self) -> Result<()> {
        self.process.check()?;
        self.stop.stop();
        self.wait()
    }

    /// Blocks until the server has stopped, through a [`StopHandle`] or because it cannot go on.
    ///
    /// # Errors
    /// [`Failed`](ErrorKind::Failed) if the store or one of the server's background tasks has failed, and
    /// [`Closed`](ErrorKind::Closed) if the store was closed first. [`Io`](ErrorKind::Io) if the last topics or
    /// positions could not be saved.
    pub fn wait(mut self) -> Result<()> {
        self.process.check()?;
        self.thread.take().map_or(Ok(()), join)
    }
}

/// Waits for the network thread, and returns its result.
pub fn join(thread: JoinHandle<Result<()>>) -> Result<()> {
    thread
        .join()
        .unwrap_or_else(|_| Err(Error::new(ErrorKind::Failed, "the server's network thread panicked")))
}

impl Drop for Running {
    fn drop(&mut self) {
        if !self.process.is_current() {
            // A forked child has no thread to join.
            return std::mem::forget(self.thread.take());
        }
        self.stop.stop();
        if let Some(thread) = self.thread.take()
            && let Err(error) = join(thread)
        {
            tracing::error!("the server did not stop cleanly: {error}");
        }
    }
}

impl StopHandle {
    pub(super) fn new() -> Self {
        let hurrying = CancellationToken::new();
        Self { stopping: hurrying.child_token(), hurrying }
    }

    /// Makes the server begin to stop, and returns at once. Further calls do nothing.
    pub fn stop(&self) {
        self.stopping.cancel();
    }

    /// As [`stop`](Self::stop), but a node of a cluster does not wait for clients to learn of the new leader.
    pub fn stop_now(&self) {
        self.hurrying.cancel();
    }
}

impl ReloadHandle {
    pub(super) fn new(reloads: Vec<Reload>) -> Self {
        Self(reloads)
    }

    /// Has the files read now, and returns at once. The server also reads them by itself, within a few seconds of a
    /// change. If they are invalid, it logs a warning and keeps what it has.
    pub fn reload(&self) {
        self.0.iter().for_each(Reload::request);
    }
}
