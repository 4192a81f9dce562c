//! A network server that lets RocketMQ's producers and consumers use a [`Store`]. It needs the feature `server`.
//!
//! The server runs on threads of its own, and the program goes on using the store beside it.
//!
//! ```
//! use uringlog::server::{Config, Server};
//! use uringlog::{Message, Options, Store};
//! # fn main() -> Result<(), Box<dyn std::error::Error>> {
//! # let dir = tempfile::tempdir()?;
//! # let options = Options::default().segment_size(1 << 20);
//!
//! let server = Server::bind(Config::default().listen("127.0.0.1:0".parse()?))?;
//! let store = Store::open(dir.path(), options.store_host(server.advertised_addr()))?;
//! let running = server.start(store.clone())?;
//!
//! store.append(Message::new("orders", b"two coffees"))?.wait()?; // consumers can pull this
//!
//! running.stop()?;
//! store.close()?;
//! # Ok(())
//! # }
//! ```
//!
//! # Sharing the store with clients
//!
//! - **Messages** pass both ways at once.
//! - **A topic** or a queue that the program creates is in the routes, and registered with NameServers, within about a
//!   second. Permissions and [`Config::max_topics`] bind clients only.
//! - **A position** that the program saves is served to the clients that start afterwards. Clients' positions reach the
//!   store within about a second. The program is no member of a group, so it must not share one with running clients.
//! - **A transaction** that the program prepares is the program's to decide, unless its `PGROUP` property names a
//!   producer group. The server then checks it with that group, as it does a client's.

// Each of `net`, `shared`, `handlers` and `router` uses only those before it. `serving` and `wiring` put them together,
// `replicated` does so for a node of a cluster, and the other files are settings and background tasks.
mod background;
mod claim;
mod config;
mod discovery;
mod handlers;
mod handover;
mod health;
mod memory_limit;
mod metrics;
mod net;
mod notify;
mod overtaken;
mod registration;
#[cfg(feature = "replication")]
mod replicated;
mod router;
mod running;
mod serving;
mod shared;
mod tasks;
mod transaction_checks;
mod wiring;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::mpsc;

pub use crate::rocketmq::handover::Moved;
pub use claim::is_served;
pub use config::{Config, Tls};
pub use handover::{hand_back, take_over};
pub use health::Heartbeat;
pub use running::{ReloadHandle, Running, StopHandle};

use crate::certificates::Watched;
use crate::io::Claim;
use crate::{Error, ErrorKind, Result, Store};
use net::TlsAcceptor;
use shared::access::Accounts;
use shared::{Identity, start_thread};
use wiring::Bound;

/// A server that has its sockets, and is not serving yet. Clients that connect now wait until it is started.
///
/// Binding is a step of its own because a store is opened with the server's address, which for port 0 is known
/// only afterwards.
#[derive(Debug)]
pub struct Server {
    bound: Bound,
    local_addr: SocketAddr,
    metrics_addr: Option<SocketAddr>,
}

impl Server {
    /// Checks the settings, reads the files for TLS and the accounts, and binds the sockets.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) for a bad setting, for a certificate, key or accounts file that cannot
    /// be used, or for an address that would be [open to anyone](Config::listen).
    /// [`Io`](ErrorKind::Io) if an address cannot be listened on.
    pub fn bind(config: Config) -> Result<Self> {
        config.validate()?;
        let tls = TlsAcceptor::load(config.tls.as_ref())?;
        let accounts = Accounts::watch(&config.accounts)?;
        let (listener, local_addr) = listen(config.listen)?;
        let (metrics_listener, metrics_addr) = config.metrics.map(listen).transpose()?.unzip();
        let identity = Identity::new(&config, local_addr);
        let vip_listener = config.vip_port.then(|| listen_below(local_addr)).flatten();
        let bound = Bound {
            config,
            identity,
            heartbeat: Heartbeat::new(),
            tls,
            accounts,
            listener,
            vip_listener,
            metrics_listener,
        };
        Ok(Self { bound, local_addr, metrics_addr })
    }

    /// The address that the server listens on.
    pub fn local_addr(&self) -> SocketAddr {
        self.local_addr
    }

    /// The address that clients are told to use. Open the store with this as its
    /// [`store_host`](crate::Options::store_host).
    pub fn advertised_addr(&self) -> SocketAddr {
        self.bound.identity.address
    }

    /// The address that serves the metrics and the health checks, if [`Config::metrics`] was set.
    pub fn metrics_addr(&self) -> Option<SocketAddr> {
        self.metrics_addr
    }

    /// The broker name, unless the store [has one](Self::name_for).
    pub fn name(&self) -> &str {
        &self.bound.identity.name
    }

    /// The broker name under which it would serve a lone store. Without [`Config::name`], a cluster makes one up and
    /// keeps it in its log, so that a backup or a detached node has it too.
    ///
    /// # Errors
    /// As [`Store::positions`].
    pub fn name_for(&self, store: &Store) -> Result<String> {
        let saved = if self.bound.config.name.is_none() { shared::saved_name(store)? } else { None };
        Ok(saved.unwrap_or_else(|| self.name().to_owned()))
    }

    /// A handle by which any thread can have the accounts and the certificates read again, also after the start.
    pub fn reload_handle(&self) -> ReloadHandle {
        let Bound { accounts, tls, .. } = &self.bound;
        ReloadHandle::new(accounts.iter().map(Watched::reload).chain(tls.reload()).cloned().collect())
    }

    /// Starts the server's threads, and returns once they are serving `store`.
    ///
    /// It first does what [`take_over`] does.
    /// The server never closes the store; it only drops this clone when it stops. It stops by itself if the store
    /// fails or is closed.
    ///
    /// # Errors
    /// [`InvalidInput`](ErrorKind::InvalidInput) if the store's [`store_host`](crate::Options::store_host) is not
    /// the [advertised address](Self::advertised_addr): a client finds a message by the address in its id.
    /// [`ReadOnly`](ErrorKind::ReadOnly), [`Closed`](ErrorKind::Closed) or [`Failed`](ErrorKind::Failed) if the
    /// store cannot be written, and [`Locked`](ErrorKind::Locked) if it has a server already.
    /// [`Unsupported`](ErrorKind::Unsupported) if the saved topics are in no format that
    /// this release knows, if a broker's work would be [left behind](Config::leave_behind),
    /// or if the store demands [`IoBackend::Uring`](crate::IoBackend::Uring) and the sockets
    /// cannot use it. [`Io`](ErrorKind::Io) if a thread cannot be started. Otherwise as [`Store::positions`].
    pub fn start(mut self, store: Store) -> Result<Running> {
        let claim = self.claim(&store)?;
        if store.is_replica() {
            return Err(Error::invalid("the store is a replica, which only `Server::start_node` can serve"));
        }
        handover::prepare(&store, &self.bound.config)?;
        self.bound.identity.name = self.name_for(&store)?;
        launch(claim, self.bound.heartbeat.clone(), move |stop, on_ready| {
            let serve = async |host, listeners| {
                wiring::serve_alone(host, listeners, &store, stop.stopping, on_ready).await
            };
            wiring::run(self.bound, &store, serve)
        })
    }

    /// As [`start`](Self::start), for one node of a cluster. Every node needs a server. Each
    /// takes requests, and passes them on unless it leads. Stop the server before the node is closed.
    ///
    /// # Errors
    /// As `start`. What that finds in the saved topics or a broker's files stops the server when it first leads.
    #[cfg(feature = "replication")]
    pub fn start_node(self, node: crate::replication::Node) -> Result<Running> {
        let store = node.store().clone();
        let claim = self.claim(&store)?;
        launch(claim, self.bound.heartbeat.clone(), move |stop, on_ready| {
            let serve =
                async |host, listeners| replicated::serve_node(host, listeners, node, stop, on_ready).await;
            wiring::run(self.bound, &store, serve)
        })
    }

    fn claim(&self, store: &Store) -> Result<Option<Claim>> {
        store.check_writable()?;
        let store_host = store.options().store_host;
        let advertised = self.advertised_addr();
        if store_host != advertised {
            return Err(Error::invalid(format!(
                "the store's store_host is {store_host}; for message ids to work it must be the advertised address, {advertised}"
            )));
        }
        claim::take(store)
    }
}

/// Starts the network thread, and waits until it says that it is ready, and whether its sockets use io_uring.
fn launch(
    claim: Option<Claim>,
    heartbeat: Heartbeat,
    run: impl FnOnce(StopHandle, Box<dyn FnOnce(bool)>) -> Result<()> + Send + 'static,
) -> Result<Running> {
    let stop = StopHandle::new();
    let (ready_sender, ready) = mpsc::channel();
    let on_ready = move |uses_io_uring| {
        // This function is waiting for it, so it cannot fail.
        let _ = ready_sender.send(uses_io_uring);
    };
    let thread_stop = stop.clone();
    let thread = start_thread("net", move || {
        let _claim = claim;
        run(thread_stop, Box::new(on_ready))
    })?;
    match ready.recv() {
        Ok(uses_io_uring) => Ok(Running::new(thread, stop, heartbeat, uses_io_uring)),
        // The thread ended before it was ready, and its result says why.
        Err(_) => Err(running::join(thread).err().unwrap_or_else(Error::closed)),
    }
}

/// Returns the socket, and the address that it got.
fn listen(address: SocketAddr) -> Result<(TcpListener, SocketAddr)> {
    let bind = || -> io::Result<_> {
        let listener = TcpListener::bind(address)?;
        listener.set_nonblocking(true)?;
        let local = listener.local_addr()?;
        Ok((listener, local))
    };
    bind().map_err(|cause| Error::new(ErrorKind::Io, format!("cannot listen on {address}: {cause}")))
}

/// Listens on the port that RocketMQ calls the VIP channel. Few clients need it, so it is no error if it is taken.
fn listen_below(main: SocketAddr) -> Option<TcpListener> {
    let port = main.port().checked_sub(2).filter(|&port| port > 0)?;
    let listening = listen(SocketAddr::new(main.ip(), port));
    listening
        .inspect_err(|error| tracing::info!("{error}; clients up to 4.4 need it"))
        .ok()
        .map(|(listener, _)| listener)
}

/// Feeds untrusted bytes to the parsers of frames, of a broker's JSON and of accounts.
#[cfg(any(test, fuzzing))]
pub(crate) fn exercise(bytes: &[u8]) {
    crate::rocketmq::remoting::frame::exercise(bytes);
    crate::rocketmq::remoting::lenient::exercise(bytes);
    shared::access::exercise(bytes);
}
